"""Random shifts, flips and resized crops of uint8 images: (batch, height, width, channels)."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from zoo.batching import to_device

MAX_CROP_ASPECT_RATIO = 4 / 3  # relative to the image's


def shift_and_flip_images(images: Tensor, rng: np.random.Generator, max_shift: float, flip: bool) -> Tensor:
    """Shift each image by up to `max_shift` of its size with replicate padding, and flip it with probability 0.5.

    Both transforms run as one gather.
    """
    batch_size, height, width, _ = images.shape
    rows, columns = (np.tile(np.arange(size), (batch_size, 1)) for size in (height, width))
    if max_shift:
        for coordinates, size in ((rows, height), (columns, width)):
            max_pixels = max(1, int(size * max_shift))
            coordinates += rng.integers(2 * max_pixels + 1, size=(batch_size, 1)) - max_pixels
            coordinates.clip(0, size - 1, out=coordinates)
    if flip:
        is_flipped = rng.random(batch_size) < 0.5
        columns[is_flipped] = columns[is_flipped, ::-1]
    rows = width * (rows + height * np.arange(batch_size)[:, None])
    row_offsets, column_offsets = to_device(np.hstack([rows, columns]), images.device).split([height, width], 1)
    pixel_indices = row_offsets[:, :, None] + column_offsets[:, None]
    return images.flatten(0, 2).index_select(0, pixel_indices.flatten()).view(images.shape)


def sample_crop_boxes(rng: np.random.Generator, count: int, min_area: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the top left corners and the sizes of random boxes, as (count, 2) fractions of the width and height."""
    areas = rng.uniform(min_area, 1, (count, 1))
    # A box of area A fits in the image if its aspect ratio is from A to 1 / A.
    ratios = np.minimum(MAX_CROP_ASPECT_RATIO, 1 / areas) ** rng.uniform(-1, 1, (count, 1))
    sizes = np.sqrt(areas * np.hstack([ratios, 1 / ratios]))
    return rng.random((count, 2)) * (1 - sizes), sizes


def crop_and_resize_images(images: Tensor, rng: np.random.Generator, min_area: float, flip: bool) -> Tensor:
    """Apply RandomResizedCrop, and flip each image with probability 0.5. Both run as one bilinear resampling."""
    batch_size, height, width, _ = images.shape
    corners, sizes = sample_crop_boxes(rng, batch_size, min_area)
    centers = 2 * corners + sizes - 1  # `grid_sample` spans an image from -1 to 1
    if flip:
        sizes[rng.random(batch_size) < 0.5, 0] *= -1
    x, y = (
        centers[:, [axis]] + sizes[:, [axis]] * ((2 * np.arange(size) + 1) / size - 1)
        for axis, size in enumerate((width, height))
    )
    device_x, device_y = to_device(np.hstack([x, y]).astype(np.float32), images.device).split([width, height], 1)
    grid = torch.stack(torch.broadcast_tensors(device_x[:, None], device_y[:, :, None]), 3)
    crops = grid_sample(images.permute(0, 3, 1, 2).float(), grid, padding_mode="border", align_corners=False)
    return torch.empty_like(images).copy_(crops.round_().permute(0, 2, 3, 1))
