"""A small convolutional network."""

from collections.abc import Sequence

from torch import Tensor, nn

from zoo.networks.base import Dropout, Network, Normalise
from zoo.networks.view_averaging import TTAMode, ViewAveraging
from zoo.preprocessing import Images

MAX_FEATURE_MAP_SIZE = 7


def build_conv_block(in_channels: int, out_channels: int, pool: bool) -> nn.Sequential:
    """Return a 3 × 3 convolution, optional max pooling, BatchNorm and ReLU."""
    conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    # Pooling first leaves BatchNorm and ReLU a quarter of the elements.
    pooling = nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity()
    return nn.Sequential(conv, pooling, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class ResidualBlock(nn.Sequential):
    """Two convolutions with a skip connection."""

    def __init__(self, channels: int) -> None:
        super().__init__(*(build_conv_block(channels, channels, pool=False) for _ in range(2)))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class ConvNet(Network):
    """Stages of `depth` convolutions. The first halves the height and the width, and later pairs are residual."""

    def __init__(
        self,
        images: Images,
        output_count: int,
        /,
        widths: Sequence[int],
        dropout: float,
        depth: int = 2,
        global_pooling: bool = False,
        tta: TTAMode = "none",
        **_: object,
    ) -> None:
        super().__init__()
        self.average_views = ViewAveraging(images, tta)
        self.normalise = Normalise(images.mean, images.std)
        widths = list(widths)
        # Larger images get more stages, so that the head stays small.
        while max(images.height, images.width) > MAX_FEATURE_MAP_SIZE * 2 ** len(widths):
            widths.append(widths[-1])
        layers: list[nn.Module] = []
        channels, height, width = images.channels, images.height, images.width
        for out_channels in widths:
            layers.append(build_conv_block(channels, out_channels, pool=True))
            if depth % 2 == 0:
                layers.append(build_conv_block(out_channels, out_channels, pool=False))
            layers += [ResidualBlock(out_channels) for _ in range((depth - 1) // 2)]
            channels, height, width = out_channels, -(-height // 2), -(-width // 2)
        self.stem = layers[0]
        self.blocks = nn.Sequential(*layers[1:])
        self.dropout = Dropout(dropout)
        self.global_pooling = global_pooling
        self.head = nn.Linear(channels if global_pooling else channels * height * width, output_count)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.average_views(self.compute_outputs, pixels)

    def compute_outputs(self, pixels: Tensor) -> Tensor:
        x = self.blocks(self.stem(self.normalise(pixels)))  # (batch, channels, height, width)
        x = x.mean((2, 3)) if self.global_pooling else x.permute(0, 2, 3, 1).flatten(1)
        return self.head(self.dropout(x))  # (batch, outputs)
