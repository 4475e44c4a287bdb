"""`trainer.strategy=fsdp`: torch's `fully_shard`, block by block, on GPUs or CPU processes."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer

from zoo.errors import ZooError
from zoo.utils import compat
from zoo.utils.sharding import gather_full_tensor, load_full_state_dict, shard_like

# Their updates need unsharded matrices, or all parameters at once.
UNSHARDABLE_OPTIMIZERS = (torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.SparseAdam)


class ShardedStrategy(ModelParallelStrategy):
    """FSDP with ordinary checkpoints: a single file of unsharded tensors."""

    lightning_module: Any  # a ZooModule
    # Restore the single-file checkpoint handling that ModelParallelStrategy overrides.
    lightning_restore_optimizer = True
    save_checkpoint = Strategy.save_checkpoint
    load_checkpoint = Strategy.load_checkpoint

    def __init__(self) -> None:
        super().__init__(tensor_parallel_size=1, save_distributed_checkpoint=False)

    def setup_environment(self) -> None:
        compat.shard_over_all_processes(self)
        super().setup_environment()

    def setup(self, trainer: Trainer) -> None:
        model = self.lightning_module
        if layer_sync := compat.get_layer_sync(self):
            layer_sync.apply(model)
        _disable_rnn_flattening(model.network)
        # The network is on the CPU. Each block moves to the device only as it is sharded. The remaining
        # parameters, including tied weights, form the root unit.
        mesh = self.device_mesh["data_parallel"]
        for unit in (*model.network.repeated_blocks(), model.network):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        if model.is_generative:  # each decoding step gathers weights, so all ranks must stop together
            model.objective.reduce_all = self.reduce_boolean_decision
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # no loss writes to the logits
        super().setup(trainer)
        for optimizer in self.optimizers:
            if isinstance(optimizer, UNSHARDABLE_OPTIMIZERS):
                raise ZooError(f"`optimizer={type(optimizer).__name__}` does not work with fsdp. Use AdamW or ddp.")

    def _gather_state(self, value: Any) -> Any:
        """Return `value` with its tensors gathered one at a time to rank zero's CPU, and None on the other ranks."""
        if isinstance(value, dict):
            return {key: self._gather_state(item) for key, item in value.items()}
        if not isinstance(value, Tensor):
            return value
        tensor = gather_full_tensor(value)
        return tensor.cpu() if self.is_global_zero else None

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._gather_state(self.lightning_module.state_dict())

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._gather_state(optimizer.state_dict())

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        load_full_state_dict(self.lightning_module, checkpoint["state_dict"])

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (optimizer,), (state_dict,) = self.optimizers, checkpoint["optimizer_states"]
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for index, state in state_dict["state"].items():
            for key, value in state.items():
                if isinstance(value, Tensor) and value.shape == weights[index].shape:
                    state[key] = shard_like(value, weights[index])
        optimizer.load_state_dict(state_dict)


def _disable_rnn_flattening(network: nn.Module) -> None:
    """Stop cuDNN from moving a recurrent layer's weights into one buffer of its own.

    Each all-gather writes to the original memory, so the layer would never see an update.
    """
    for module in network.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters = lambda: None  # type: ignore[method-assign]
            warnings.filterwarnings("ignore", "RNN module weights are not part of single")


def validate_fsdp_options(precision: object, callbacks: list) -> None:
    """Raise if `precision` or one of the `callbacks` does not work with fsdp."""
    if str(precision).startswith(("16", "64")) and precision != "16-true":
        raise ZooError(
            f"`trainer.precision={precision}` does not work with fsdp. Use bf16-mixed or 32-true, "
            "or `trainer.strategy=ddp`."
        )
    for callback in callbacks:
        if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
            raise ZooError(
                f"{type(callback).__name__} does not work with fsdp. Remove it, or use `trainer.strategy=ddp`."
            )
