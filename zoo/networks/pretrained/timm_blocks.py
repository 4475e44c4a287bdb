"""Finding the blocks of a timm backbone from timm's parameter groups."""

from collections.abc import Iterator
from typing import Any

from torch import nn

CONTAINER_TYPES = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def get_parameter_depths(backbone: Any) -> dict[str, int]:
    """Return each parameter's group index, from 0 for the stem. Parameters that timm does not match come last."""
    from timm.models import group_parameters

    if not hasattr(backbone, "group_matcher"):
        return {}
    return group_parameters(backbone, backbone.group_matcher(coarse=False), reverse=True)


def get_blocks_by_depth(backbone: nn.Module) -> dict[int, nn.Module]:
    """Return the block with the most parameters at each depth, from the input to the output."""
    depths = get_parameter_depths(backbone)

    def iter_blocks(parent: nn.Module, prefix: str) -> Iterator[tuple[int, nn.Module]]:
        for name, module in parent.named_children():
            path = prefix + name
            module_depths = {depths.get(key, 0) for key, _ in module.named_parameters(path)}
            if len(module_depths) > 1 or isinstance(module, CONTAINER_TYPES):
                yield from iter_blocks(module, f"{path}.")
            elif any(module_depths) and any(map(str.isdigit, path)):  # excludes the stem, final norm and pooling
                yield module_depths.pop(), module

    # The largest block sorts last, and so replaces the others at its depth.
    return dict(
        sorted(iter_blocks(backbone, ""), key=lambda item: (item[0], sum(p.numel() for p in item[1].parameters())))
    )


def get_top_parameter_names(backbone: nn.Module, fraction: float) -> set[str]:
    """Return the names of the parameters in the top `fraction` of the blocks, and in the layers above them."""
    names = [name for name, _ in backbone.named_parameters()]
    if fraction == 1:
        return set(names)
    block_depths = list(get_blocks_by_depth(backbone))
    if not (block_count := round(fraction * len(block_depths))):
        return set()
    depths = get_parameter_depths(backbone)
    min_depth = block_depths[-block_count]
    # Filter by order too: timm gives unmatched stem parameters, such as register tokens, the greatest depth.
    first_index = next(index for index, name in enumerate(names) if depths[name] == min_depth)
    return {name for name in names[first_index:] if depths[name] >= min_depth}
