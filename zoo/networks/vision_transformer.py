"""A small vision transformer, to train from scratch."""

from collections.abc import Sequence
from itertools import pairwise, starmap

import torch
from torch import Tensor, nn

from zoo.networks.base import EncoderBlock, Network, Normalise
from zoo.networks.view_averaging import TTAMode, ViewAveraging
from zoo.preprocessing import Images


def build_stem_stage(in_channels: int, out_channels: int) -> nn.Sequential:
    """Return a convolution stage that halves the height and the width."""
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU())


class VisionTransformer(Network):
    """A convolutional stem, overlapping patch embeddings, transformer blocks and mean pooling."""

    prediction_batch_size = 256

    def __init__(
        self,
        images: Images,
        output_count: int,
        /,
        stem: Sequence[int],
        patch_size: int | None,
        width: int,
        depth: int,
        heads: int,
        mlp_ratio: float,
        dropout: float,
        tta: TTAMode = "none",
        **_: object,
    ) -> None:
        super().__init__()
        blocks = [EncoderBlock(width, heads, mlp_ratio, dropout) for _ in range(depth)]
        self.average_views = ViewAveraging(images, tta)
        self.normalise = Normalise(images.mean, images.std)
        channels = [images.channels, *stem]
        self.stem = nn.Sequential(*starmap(build_stem_stage, pairwise(channels)))
        patch_size = patch_size or min(16, max(4, max(images.height, images.width) // 4))
        # The image size and the patch size after the stem's downsampling.
        map_height, map_width, stride = (
            -(-size // 2 ** len(stem)) for size in (images.height, images.width, patch_size)
        )
        row_count, column_count = -(-map_height // stride), -(-map_width // stride)
        overlap = stride // 3
        # Pad the last patches to full size.
        bottom, right = row_count * stride - map_height, column_count * stride - map_width
        self.embed = nn.Sequential(
            nn.ZeroPad2d((overlap, overlap + right, overlap, overlap + bottom)),
            nn.Conv2d(channels[-1], width, stride + 2 * overlap, stride),
        )
        self.positions = nn.Parameter(0.2 * torch.randn(row_count * column_count, width))
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, output_count)

    def repeated_blocks(self) -> list[nn.Module]:
        return [*self.stem, self.embed, *self.blocks][1:]  # without the input layer, which Muon must not optimize

    def forward(self, pixels: Tensor) -> Tensor:
        return self.average_views(self.compute_outputs, pixels)

    def compute_outputs(self, pixels: Tensor) -> Tensor:
        x = self.stem(self.normalise(pixels))  # (batch, channels, height, width)
        x = self.embed(x).flatten(2).mT  # (batch, patches, width)
        x = self.blocks(x + self.positions.to(x.dtype))
        return self.head(self.norm(x).mean(1))  # (batch, outputs)
