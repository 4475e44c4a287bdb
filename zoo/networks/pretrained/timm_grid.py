"""Spatial grid features from a timm backbone, for small grayscale images such as digits, faces or scans.

The features of a backbone's last stages are specific to photographs. Those of its intermediate stages encode shapes,
and pooling them to a grid, not globally, preserves their spatial layout.
"""

import math
import re
from typing import Any

import torch
from torch import Tensor

from zoo.networks.pretrained.pooling import pool_to_size
from zoo.preprocessing import Images

MAX_IMAGE_SIZE, UPSCALE_FACTOR = 64, 3
GRID_SIZES = (4, 2)  # cells per side, for the stages at 1/2 and at 3/4 of the depth
SUPPORTED_FAMILIES = ["resnet", "vision_transformer"]


def get_grid_input_size(architecture: str, images: Images, max_size: int) -> int | None:
    """Return the input size for grid features, or None if they do not apply to this backbone and these images."""
    from timm.models import is_model_in_modules

    image_size = max(images.height, images.width)
    if images.channels > 1 or image_size > MAX_IMAGE_SIZE or not is_model_in_modules(architecture, SUPPORTED_FAMILIES):
        return None
    patch_match = re.search(r"patch(\d+)", architecture)
    stride = int(patch_match[1]) if patch_match else 16 if "vit" in architecture else 8
    multiple = GRID_SIZES[0] * stride  # so that the grid divides the feature map evenly
    return multiple * min(math.ceil(UPSCALE_FACTOR * image_size / multiple), max(1, max_size // multiple))


def prune_for_grid(backbone: Any) -> list[int]:
    """Remove the layers above the two grid stages, and return the indices of those stages."""
    stages = [len(backbone.feature_info) // 2, 3 * len(backbone.feature_info) // 4]
    backbone.prune_intermediate_layers(stages, prune_norm=True)
    return stages


def extract_grid_features(backbone: Any, x: Tensor, stages: list[int]) -> Tensor:
    """Return the feature maps of `stages`, pooled to GRID_SIZES and concatenated: (batch, features)."""
    feature_maps = backbone.forward_intermediates(x, stages, stop_early=True, intermediates_only=True)
    return torch.cat([grid.flatten(1) for grid in map(pool_to_size, feature_maps, GRID_SIZES)], 1)
