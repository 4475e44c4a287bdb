"""Gradient clipping and the optimizer step, as one graph for all batch shapes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer

from zoo.models.capture import graphs
from zoo.optim import MuonAdamW


def is_capturable(optimizer: Optimizer) -> bool:
    """Return whether `optimizer` keeps its step counts on the device, and accepts a tensor as its learning rate."""
    return type(optimizer) in (Adam, AdamW, MuonAdamW) and all(group["fused"] for group in optimizer.param_groups)


class UpdateGraph:
    """Updates the weights by replaying a graph that reads the learning rates from tensors.

    A graph holds all other hyperparameters as constants. After one of them changes, the next update runs eagerly,
    which also creates any missing optimizer state, and the one after it is captured. Between updates the optimizer
    has only Python numbers, so that schedulers and checkpoints are the same as in an eager run.
    """

    def __init__(self, optimizer: Optimizer, clip_gradients: Callable[[], None], device: torch.device) -> None:
        self.optimizer, self.clip_gradients, self.device = optimizer, clip_gradients, device
        self.pool = graphs.GraphPool(device)
        self.signature: Any = None
        self.replay: Callable[[], None] | None = None

    def update_weights(self) -> None:
        """Clip the current gradients, and apply them."""
        groups = self.optimizer.param_groups
        signature = list(map(_get_group_signature, groups))
        if is_changed := signature != self.signature:
            self.signature, self.replay = signature, None
            self.pool.reset_memory()
            self.learning_rates = [torch.zeros((), dtype=torch.float32, device=self.device) for _ in groups]
        for learning_rate, group in zip(self.learning_rates, groups, strict=True):
            learning_rate.fill_(group["lr"])
        if is_changed:
            with self.pool.use_stream():
                self._run_update(is_capturing=False)
            return
        self.replay = self.replay or self.pool.capture_graph(partial(self._run_update, is_capturing=True))
        self.replay()

    def _run_update(self, is_capturing: bool) -> None:
        groups = self.optimizer.param_groups
        originals = [{key: group[key] for key in ("lr", "capturable")} for group in groups]
        for group, learning_rate in zip(groups, self.learning_rates, strict=True):
            group.update(lr=learning_rate, capturable=is_capturing)
        try:
            self.clip_gradients()
            self.optimizer.step()
        finally:
            for group, original in zip(groups, originals, strict=True):
                group.update(original)


def _get_group_signature(group: dict[str, Any]) -> dict[str, Any]:
    """Return the constants of a graph that updates `group`: its hyperparameters, and its tensors' addresses."""
    addresses = [None if x.grad is None else (x.data_ptr(), x.grad.data_ptr()) for x in group["params"]]
    return group | {"lr": None, "params": addresses}
