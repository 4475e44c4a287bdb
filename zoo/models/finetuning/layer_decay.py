"""Layer-wise learning rate decay: the blocks near the input, whose features are the most general, change least."""

from collections import defaultdict

from zoo.networks.base import Network
from zoo.optim.factory import ParameterGroups


def apply_layer_decay(groups: ParameterGroups, network: Network, decay: float) -> ParameterGroups:
    """Return `groups` split by block, each with `decay` times the learning rate of the next block."""
    factors = _compute_lr_factors(network, decay)
    split_groups = []
    for group in groups:
        names_by_factor = defaultdict(list)
        for name in group["param_names"]:
            names_by_factor[group["lr_factor"] * factors[name]].append(name)
        split_groups += [group | {"param_names": names, "lr_factor": key} for key, names in names_by_factor.items()]
    return split_groups


def _compute_lr_factors(network: Network, decay: float) -> dict[str, float]:
    """Return each parameter's factor. One outside the blocks gets that of the preceding block, if there is any."""
    blocks = network.repeated_blocks()
    depths = {weight: depth for depth, block in enumerate(blocks, 1) for weight in block.parameters()}
    factors, depth = {}, 0
    for name, weight in network.named_parameters():
        depth = depths.get(weight, depth)
        factors[name] = decay ** (len(blocks) - depth)
    return factors
