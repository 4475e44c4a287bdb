"""Building parameter groups, optimizers and learning rate schedulers."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn, optim
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from zoo.errors import ZooError
from zoo.networks.base import Network

OptimizerFactory = Callable[[Iterable], Optimizer]
SchedulerFactory = Callable[[Optimizer], LRScheduler]
ParameterGroups = list[dict[str, Any]]  # with "param_names" in place of "params"


class ReduceLROnPlateau(lr_scheduler.ReduceLROnPlateau):
    """torch's ReduceLROnPlateau, with the name of the validation metric to monitor.

    Example:
        >>> model = zoo.models.MLP(lr_scheduler=partial(ReduceLROnPlateau, monitor="val_accuracy", mode="max"))
    """

    def __init__(self, optimizer: Optimizer, monitor: str | None = None, **options: Any) -> None:
        """
        Args:
            optimizer: The optimizer whose learning rate is reduced.
            monitor: The metric to monitor. By default val_loss or, in `max` mode, the task's main metric.
        """
        super().__init__(optimizer, **options)
        self.monitor = monitor


def build_parameter_groups(network: Network, backbone_lr_factor: float) -> ParameterGroups:
    """Group the trainable parameters by learning rate, by weight decay, and by whether Muon applies ("inner")."""
    head_weights = set(network.head.parameters())
    inner_weights = {
        module.weight
        for block in network.repeated_blocks()
        for module in block.modules()
        if isinstance(module, nn.Linear | nn.Conv2d)
    }
    names_by_key = defaultdict(list)
    # Sorted by name, so that stored optimizer state matches its parameters under any strategy.
    for name, weight in sorted(network.named_parameters()):
        if weight.requires_grad:
            has_decay = weight.ndim > 1 and not name.endswith(("positions", "pos_embed", "_token"))
            factor = 1.0 if weight in head_weights else backbone_lr_factor
            names_by_key[factor, has_decay, weight in inner_weights].append(name)
    return [
        {"param_names": names, "lr_factor": factor, "inner": is_inner} | ({} if has_decay else {"weight_decay": 0.0})
        for (factor, has_decay, is_inner), names in sorted(names_by_key.items(), reverse=True)
    ]


def build_optimizer(factory: OptimizerFactory, network: Network, groups: ParameterGroups) -> Optimizer:
    """Return an optimizer in which each group's learning rate is scaled by its "lr_factor"."""
    param_groups = [
        {"params": [(name, network.get_parameter(name)) for name in group["param_names"]]}
        | {key: group[key] for key in ("lr_factor", "inner", "weight_decay") if key in group}
        for group in groups
    ]
    try:
        optimizer = factory(param_groups)
    except (TypeError, ValueError) as error:
        raise ZooError(f"`optimizer` cannot train this model: {error}") from error
    for group in optimizer.param_groups:
        group["lr"] *= group["lr_factor"]
        # Set per group, because Lightning rejects gradient clipping for an optimizer built with fused=True.
        if isinstance(optimizer, optim.Adam) and group["fused"] is None:
            group["fused"] = not (group["foreach"] or group["differentiable"])
    return optimizer


def align_state_strides(optimizer: Optimizer) -> None:
    """Give each loaded state tensor the memory layout of its parameter, as the fused kernels assume."""
    for weight, state in optimizer.state.items():
        for key, value in state.items():
            if torch.is_tensor(value) and value.shape == weight.shape and value.stride() != weight.stride():
                state[key] = torch.empty_like(weight).copy_(value)


def build_linear_scheduler(
    optimizer: Optimizer, total_steps: float, warmup: float, to_position: Callable[[int], float] = float
) -> dict[str, Any]:
    """Return Lightning's scheduler config for linear warmup over the fraction `warmup`, then linear decay to zero.

    `to_position` maps a step to its position among `total_steps`, for a run whose length is revised.
    """
    if total_steps == math.inf:
        raise ZooError(
            "The default learning rate schedule needs a finite number of steps. Set `trainer.max_epochs` or "
            "`trainer.max_steps`, or choose an `lr_scheduler`."
        )
    warmup_steps = max(1, round(warmup * total_steps))
    decay_steps = max(1, total_steps - warmup_steps + 1)

    def compute_factor(step: int) -> float:
        position = to_position(step)
        return max(0, min((position + 1) / warmup_steps, (total_steps - position) / decay_steps))

    return {"scheduler": lr_scheduler.LambdaLR(optimizer, compute_factor), "interval": "step"}


def build_scheduler(factory: SchedulerFactory, optimizer: Optimizer, interval: str | None) -> dict[str, Any]:
    """Return Lightning's scheduler config for a scheduler that the user chose."""
    try:
        scheduler = factory(optimizer)
    except (TypeError, ValueError) as error:
        raise ZooError(f"`lr_scheduler` cannot be created: {error}") from error
    is_cyclic = isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)
    if is_cyclic and len({group["lr"] for group in optimizer.param_groups}) == 1:
        _restore_lr_factors(scheduler)
    config = {"scheduler": scheduler, "interval": interval or ("step" if is_cyclic else "epoch")}
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        # Lightning requires a monitor, although ZooModule steps this scheduler itself.
        config |= {"monitor": "train_loss", "strict": False}
    return config


def _restore_lr_factors(scheduler: LRScheduler) -> None:
    """Reapply each group's "lr_factor", after a cyclic scheduler has given all groups the same learning rate."""
    for index, group in enumerate(scheduler.optimizer.param_groups):
        for key in group.keys() & {"lr", "initial_lr", "max_lr", "min_lr"}:
            group[key] *= group["lr_factor"]
        scheduler.base_lrs[index] *= group["lr_factor"]
        if isinstance(scheduler, lr_scheduler.CyclicLR):
            scheduler.max_lrs[index] *= group["lr_factor"]
