"""Moving a checkpoint's per-class weights to their indices in a longer class list."""

from typing import Any

import torch
from torch import Tensor

from zoo.networks.base import Network
from zoo.networks.tabular.ensemble import InverseLink, TabularEnsembleNetwork
from zoo.networks.tabular.members import BIAS_SCALE
from zoo.preprocessing import Target

StateDict = dict[str, Tensor]
# The weights of `BagOfWords` and `SparseLinear` whose last axis is the classes.
LINEAR_MODEL_KEYS = {"bag.weight", "bag.bias"} | {
    f"linear.{name}" for name in ("bag.weight", "bag.bias", "length", "numbers", "categories")
}


def remap_class_weights(network: Network, weights: StateDict, old_target: Target, indices: list[int]) -> StateDict:
    """Return the per-class tensors of `weights`, with old class i at `indices[i]` of `network`."""
    new_weights, mapped = network.state_dict(), {}

    def scatter_classes(old: Tensor, initial: Tensor, axis: int) -> Tensor:
        return initial.index_copy(axis, torch.tensor(indices), old.to(initial.dtype))

    for name, module in network.named_modules():
        if not isinstance(module, TabularEnsembleNetwork):
            continue
        prefix = f"{name}.head.".lstrip(".")
        prior_shift = InverseLink(old_target).prior - module.link.prior[indices]
        for key, value in module.head.state_dict(prefix=prefix).items():
            old, initial = weights[key], torch.zeros_like(value)
            if key.startswith(f"{prefix}deep.") and key.endswith(".bias"):
                # The class prior is added to every output, and has changed.
                old = old + prior_shift / BIAS_SCALE
            if key.endswith(".common"):  # (members × classes, values)
                old = old.unflatten(0, (-1, len(indices)))
                mapped[key] = scatter_classes(old, initial.view(len(old), -1, old.size(2)), 1).flatten(0, 1)
            elif not key.endswith(".group_logits"):
                mapped[key] = scatter_classes(old, initial, -1)
    if "head.weight" in new_weights:
        old, initial = weights["head.weight"], new_weights["head.weight"]
        if logit_count := getattr(getattr(network, "encoder", None), "prediction_feature_count", 0):
            # The last features are the tabular ensemble's logits, so they are per class too.
            features, logits = old.tensor_split([-len(indices)], 1)
            old = torch.cat([features, scatter_classes(logits, logits.new_zeros(len(old), logit_count), 1)], 1)
        mapped["head.weight"] = scatter_classes(old, initial, 0)
        mapped["head.bias"] = scatter_classes(weights["head.bias"], new_weights["head.bias"], 0)
    for key in new_weights.keys() & weights.keys() & LINEAR_MODEL_KEYS:
        if new_weights[key].shape[:-1] == weights[key].shape[:-1]:
            mapped[key] = scatter_classes(weights[key], torch.zeros_like(new_weights[key]), -1)
    return mapped


def merge_bag_of_words(old: StateDict, refitted: StateDict, target: Any, indices: list[int]) -> StateDict:
    """Return bag-of-words weights: `old` for absent classes, `refitted` for new ones, and their mean for the rest."""
    is_present = torch.tensor(target.counts) > 0
    is_in_both = is_present & torch.isin(torch.arange(len(is_present)), torch.tensor(indices))
    merged = {"bag.idf": torch.where(old["bag.idf"] > 0, old["bag.idf"], refitted["bag.idf"])}
    for key in ("bag.weight", "bag.bias"):
        new = refitted[key]
        if target.is_multiclass and is_in_both.any():
            # A softmax determines only the differences between logits, so align their means.
            new = new + (old[key] - new)[..., is_in_both].mean(-1, keepdim=True)
        new = torch.where(is_in_both, (old[key] + new) / 2, new)
        merged[key] = torch.where(is_present, new, old[key])
    return merged
