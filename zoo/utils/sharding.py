"""Conversions between sharded DTensors and full tensors. Unsharded tensors pass through unchanged."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """Return the full value of `tensor`. This is a collective operation: every process must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(tensor: Tensor, template: Tensor) -> Tensor:
    """Return this process's shard of `tensor`, which every process holds in full, placed like `template`."""
    if not isinstance(template, DTensor):
        return tensor
    return distribute_tensor(tensor.contiguous(), template.device_mesh, template.placements, src_data_rank=None)


def load_full_state_dict(module: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    """Load an unsharded `state_dict` into a possibly sharded `module`."""
    templates = module.state_dict()
    module.load_state_dict({key: shard_like(value, templates[key]) for key, value in state_dict.items()})
