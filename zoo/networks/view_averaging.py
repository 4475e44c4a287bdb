"""Test-time augmentation as a layer, so that validation, prediction, serving and exports all apply it."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from zoo.preprocessing import Images

TTAMode = Literal["none", "flip", "auto", "shift"]
SHIFT_FRACTION = 1 / 32  # of the image's side; at least one pixel


class ViewAveraging(nn.Module):
    """In evaluation mode, averages a function's outputs over flipped and shifted views of the images."""

    def __init__(self, images: Images, mode: TTAMode) -> None:
        super().__init__()
        self.flips = mode == "flip" or (mode != "none" and images.uses_flips)
        self.shifts = mode == "shift"

    def forward(self, function: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
        """Apply `function` to `pixels`, (batch, height, width, channels), one view at a time to bound the memory."""
        if self.training or not (self.flips or self.shifts):
            return function(pixels)
        views = [pixels, pixels.flip(2)] if self.flips else [pixels]
        if self.shifts:
            views += [shift_images(views[0], 1), shift_images(views[-1], -1)]
        return torch.stack([function(view) for view in views]).mean(0)


def shift_images(pixels: Tensor, direction: int) -> Tensor:
    """Shift the images diagonally with replicate padding: up and left if `direction` is 1, or back if it is -1."""
    for axis in (1, 2):
        size = pixels.size(axis)
        indices = torch.arange(size, device=pixels.device) + direction * max(1, int(size * SHIFT_FRACTION))
        pixels = pixels.index_select(axis, indices.clamp(0, size - 1))
    return pixels
