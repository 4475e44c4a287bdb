"""The tensors of one step, and copying them to a device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Return `values` on `device`. Copies to CUDA use pinned memory, so that they do not wait for queued kernels."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass
class Batch:
    """One process's shard of a global batch."""

    inputs: dict[str, Tensor]
    targets: Tensor | None
    indices: np.ndarray  # of the samples within their dataset
    loss_weight: float  # makes the mean of the processes' losses equal the mean over the global batch
    seed: int  # for all randomness in this step, so that a resumed run reproduces it
    references: np.ndarray | None = None
    folds: Tensor | None = None
    weights: Tensor | None = None  # of the samples, from `data.sample_weight`

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `function` applied to each tensor."""
        inputs = {name: function(tensor) for name, tensor in self.inputs.items()}
        optional_tensors = self.targets, self.folds, self.weights
        targets, folds, weights = (None if tensor is None else function(tensor) for tensor in optional_tensors)
        return replace(self, inputs=inputs, targets=targets, folds=folds, weights=weights)

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        """Return a copy on `device`. Lightning passes `non_blocking`, but copies to CUDA never block."""
        return self.map(partial(to_device, device=torch.device(device)))

    def bind_folds(self, network: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Return `network` with `folds` bound: an ensemble then uses only the members not trained on these rows."""
        return network if self.folds is None else partial(network, folds=self.folds)


AugmentFn = Callable[[Batch], Batch]
