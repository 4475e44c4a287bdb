"""The plain Lightning baseline's networks for 28×28 images."""

from torch import nn


def build_mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))


def build_tiny_cnn() -> nn.Module:
    def build_stage(in_channels: int, out_channels: int) -> list[nn.Module]:
        conv = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        return [conv, nn.BatchNorm2d(out_channels), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*build_stage(1, 32), *build_stage(32, 64), nn.Flatten(), nn.Linear(64 * 7 * 7, 10))


def build_vit() -> nn.Module:
    from timm.models import VisionTransformer

    return VisionTransformer(
        img_size=28, patch_size=4, in_chans=1, num_classes=10,
        embed_dim=64, depth=6, num_heads=4, mlp_ratio=2,
    )  # fmt: skip
