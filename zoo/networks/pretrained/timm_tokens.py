"""Features from the class token and the patch tokens of a timm vision transformer.

The class token describes the main object. The patch tokens add texture and context, which matter most for images that
differ from those of pretraining.
"""

import inspect
from typing import Any

import torch
from torch import Tensor


def has_token_features(backbone: Any) -> bool:
    """Return whether `backbone` pools by a class token, and can return the tokens of its blocks."""
    if getattr(backbone, "global_pool", None) != "token" or not hasattr(backbone, "forward_intermediates"):
        return False
    return "return_prefix_tokens" in inspect.signature(backbone.forward_intermediates).parameters


def extract_token_features(backbone: Any, x: Tensor, block_count: int) -> Tensor:
    """Return the class token and the mean patch token of the last blocks: (batch, block_count × 2 × width)."""
    outputs = backbone.forward_intermediates(
        x, block_count, return_prefix_tokens=True, norm=True, output_fmt="NLC", intermediates_only=True
    )
    return torch.cat([vector for patches, prefix in outputs for vector in (prefix[:, 0], patches.mean(1))], 1)
