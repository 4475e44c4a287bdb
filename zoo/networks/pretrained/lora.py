"""Low-rank adaptation (LoRA) of a pretrained network.

peft adds the adapters for training. A checkpoint stores them unmerged, so that its run resumes exactly. A network
without adapters merges them as it loads that checkpoint, so prediction and exports do not need peft.
"""

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Any

from torch import Tensor, nn

from zoo.errors import ZooError

LR_FACTOR = 10  # the adapters' best learning rate is about this multiple of that of full fine-tuning
DOWN_SUFFIX, UP_SUFFIX = ".lora_A.default.weight", ".lora_B.default.weight"  # peft's names


def validate_lora_options(rank: int) -> None:
    """Raise ZooError unless `add_adapters` can run with `rank`."""
    if rank < 1:
        raise ZooError(f"`model.lora_rank` must be 1 or more, not {rank}.")
    if not find_spec("peft"):
        raise ZooError("`model.finetune=lora` requires another package: pip install peft")


def has_adapters(module: nn.Module) -> bool:
    return any(name.endswith(DOWN_SUFFIX) for name, _ in module.named_parameters())


def add_adapters(module: nn.Module, blocks: Iterable[nn.Module], rank: int) -> None:
    """Add an adapter to each trainable linear or convolutional layer in `blocks`, and freeze the rest of `module`."""
    from peft import LoraConfig, inject_adapter_in_model

    layers = {layer for block in blocks for layer in block.modules() if _is_adaptable(layer)}
    if not (names := [name for name, layer in module.named_modules() if layer in layers]):
        raise ZooError("`model.finetune=lora` found no linear or convolutional layer to train in this backbone.")
    # With lora_alpha equal to the rank, the update's scale is 1, so `merge_adapters` needs no configuration.
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=names), module)


def _is_adaptable(layer: Any) -> bool:
    # Subclasses are excluded: they may transform their weight, which a merged update would then also be.
    is_dense = type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
    return is_dense and layer.weight.requires_grad


def merge_adapters(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `state_dict` for the network without adapters, with each update added to its layer's weight."""
    merged = dict(state_dict)
    for layer in [key.removesuffix(DOWN_SUFFIX) for key in state_dict if key.endswith(DOWN_SUFFIX)]:
        down, up = merged.pop(layer + DOWN_SUFFIX), merged.pop(layer + UP_SUFFIX)
        weight = merged.pop(f"{layer}.base_layer.weight")  # (outputs, inputs, *kernel)
        merged[f"{layer}.weight"] = weight + (up.flatten(1) @ down.flatten(1)).reshape(weight.shape)
        if (bias := merged.pop(f"{layer}.base_layer.bias", None)) is not None:
            merged[f"{layer}.bias"] = bias
    return merged


def merge_adapters_on_load(network: nn.Module, state_dict: dict[str, Tensor], *_: Any) -> None:
    """Merge the adapters in `state_dict`, unless `network` has its own. This is a `load_state_dict` pre-hook."""
    if not has_adapters(network):
        merged = merge_adapters(state_dict)
        state_dict.clear()
        state_dict.update(merged)
