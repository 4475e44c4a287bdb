"""A timm backbone as an image encoder."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from zoo.errors import ZooError
from zoo.networks.base import Normalise, select_attention_kernel
from zoo.networks.pretrained.encoder import Encoder
from zoo.networks.pretrained.pooling import replace_adaptive_pooling
from zoo.networks.pretrained.timm_blocks import get_blocks_by_depth, get_top_parameter_names
from zoo.networks.pretrained.timm_grid import extract_grid_features, get_grid_input_size, prune_for_grid
from zoo.networks.pretrained.timm_source import BackboneSource
from zoo.networks.pretrained.timm_tokens import extract_token_features, has_token_features
from zoo.networks.view_averaging import TTAMode, ViewAveraging
from zoo.preprocessing import Images
from zoo.storage.hub import format_error_cause
from zoo.utils import compat

PHOTO_BACKBONE = "vit_small_patch14_dinov2.lvd142m"


class TimmEncoder(Encoder):
    """A timm backbone without its classifier, from uint8 pixels to features.

    With `pretrained`, it loads the pretrained weights. Otherwise a checkpoint provides the weights and `record`, its
    `zoo.backbone` entry, and nothing is downloaded. The other arguments are options of `zoo.models.ResNet`.
    """

    backbone: Any

    def __init__(
        self,
        images: Images,
        pretrained: bool,
        record: dict[str, Any] | None,
        /,
        backbone: str,
        input_size: int | None,
        weights: str | None,
        freeze_batchnorm: bool = True,
        two_stages: bool = False,
        small_grey: bool = True,
        tta: TTAMode = "none",
        token_blocks: int = 0,
        drop_path: float = 0.0,
        **_: object,
    ) -> None:
        super().__init__()
        self.source = BackboneSource.from_name(backbone) if pretrained else BackboneSource.from_record(backbone, record)
        size = input_size or self.source.image_size
        grid_input_size = get_grid_input_size(self.source.architecture, images, size) if small_grey else None
        size = grid_input_size or size
        self.normalise = Normalise(self.source.pretrained_cfg["mean"], self.source.pretrained_cfg["std"])
        self.average_views = ViewAveraging(images, tta)
        self.resize_to = None if (images.height, images.width) == (size, size) else size
        options = {"drop_path_rate": drop_path} if drop_path else {}  # not all architectures accept it
        if pretrained:
            self.source, self.backbone = self.source.load_pretrained(size, weights, **options)
        else:
            self.backbone = self.source.create_model(size, **options)
        self.freeze_batchnorm, self.two_stages = freeze_batchnorm, two_stages
        if two_stages and not hasattr(self.backbone, "forward_intermediates"):
            raise ZooError(f"`model.backbone={backbone}` exposes no intermediate stages. Add `model.two_stages=false`.")
        self.grid_stages = prune_for_grid(self.backbone) if grid_input_size else []
        self.token_blocks = 0
        if token_blocks and not self.grid_stages and has_token_features(self.backbone):
            self.token_blocks, self.has_uniform_feature_scale = min(token_blocks, len(self.backbone.blocks)), True
        replace_adaptive_pooling(self.backbone)
        self.backbone.eval()  # keeps the dummy image out of the BatchNorm statistics
        try:
            with torch.no_grad():
                self.output_size = self.extract_features(torch.zeros(1, 3, size, size)).size(1)
        except (AssertionError, RuntimeError, ValueError) as error:
            raise ZooError(
                f"`model.backbone={backbone}` fails on images of {size} pixels: {format_error_cause(error)}\n"
                f"Set `model.input_size={self.source.image_size}`, the size that it was pretrained on."
            ) from error
        self.attention_layers = [module for module in self.backbone.modules() if hasattr(module, "fused_attn")]

    @property
    def batchnorm_layers(self) -> list[Any]:
        return [module for module in self.backbone.modules() if isinstance(module, compat.BatchNorm)]

    def repeated_blocks(self) -> list[nn.Module]:
        return list(get_blocks_by_depth(self.backbone).values())

    def unfreeze_top_blocks(self, fraction: float) -> None:
        trainable_names = get_top_parameter_names(self.backbone, fraction)
        for name, weight in self.backbone.named_parameters():
            weight.requires_grad_(name in trainable_names)
        if self.freeze_batchnorm:
            for norm in self.batchnorm_layers:
                norm.requires_grad_(False)
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self.batchnorm_layers:  # a frozen BatchNorm must not update its running statistics
            norm.train(mode and norm.weight.requires_grad)
        return self

    def extract_features(self, x: Tensor) -> Tensor:
        """Map normalized images, (batch, 3, size, size), to (batch, output_size)."""
        if self.grid_stages:
            return extract_grid_features(self.backbone, x, self.grid_stages)
        if self.token_blocks:
            return extract_token_features(self.backbone, x, self.token_blocks)
        if not self.two_stages:
            return self.backbone(x)
        last_stage, (previous_stage,) = self.backbone.forward_intermediates(x, indices=[-2])
        return torch.cat([self.backbone.forward_head(last_stage), previous_stage.mean((2, 3))], 1)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.average_views(self.encode_pixels, pixels)

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        x = self.normalise(pixels)  # (batch, 3, height, width)
        if self.resize_to:
            x = interpolate(x, (self.resize_to, self.resize_to), mode="bilinear")
        select_attention_kernel(self.attention_layers, x)
        return self.extract_features(x)
