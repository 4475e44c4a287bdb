"""Training with a user's loss function, and scoring it."""

import inspect
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zoo.errors import ZooError

CUSTOM_LOSS_SCORE = "custom_loss"


class CustomLoss:
    """A function of (outputs, targets), or its class, as per-sample losses of the network's raw outputs.

    A numeric target is converted to its original units, and the loss is rescaled to those of a standardized target, for
    which the learning rates and penalties are set.
    """

    def __init__(self, loss: Any, target: Any, output_count: int) -> None:
        if not callable(loss):
            raise ZooError(f"`model.loss` must be a function or a loss module, not {loss!r}.")
        self.function: Any = loss() if inspect.isclass(loss) else deepcopy(loss)
        if hasattr(self.function, "reduction"):
            self.function.reduction = "none"
        elif inspect.isroutine(loss) and "reduction" in inspect.signature(loss).parameters:
            self.function = partial(loss, reduction="none")
        self.target, self.scale = target, 1.0
        self.is_reduced = False  # whether the function returns one value for the whole batch
        self._validate_function(output_count)

    def __call__(self, output: Tensor, targets: Tensor) -> Tensor:
        """Return each sample's training loss: (batch,)."""
        return self._compute_losses(output, targets) / self.scale

    def build_scorer(self, outputs: dict[str, np.ndarray]) -> Any:
        """Return a function from each sample's count to the mean loss, in the function's own units."""
        with torch.no_grad():
            losses = self._compute_losses(*map(torch.from_numpy, (outputs["output"], outputs["target"]))).numpy()
        return lambda counts: {CUSTOM_LOSS_SCORE: float(losses @ counts / counts.sum())}

    def _compute_losses(self, output: Tensor, targets: Tensor) -> Tensor:
        if isinstance(self.function, nn.Module):
            self.function.to(output.device)  # such as its class weights
        arguments = self._convert_arguments(output, targets)
        if self.is_reduced:  # folds, sample weights and confidence intervals need each sample's loss
            return torch.vmap(self.function)(*(tensor[:, None] for tensor in arguments))
        return self.function(*arguments).reshape(len(output), -1).mean(1)

    def _convert_arguments(self, output: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if not self.target.is_numeric:
            return output, targets if self.target.is_multiclass else targets.float()
        return self._to_original_units(output.squeeze(1)), self._to_original_units(targets.float())

    def _to_original_units(self, values: Tensor) -> Tensor:
        values = values * self.target.std + self.target.mean
        return values if self.target.log_shift is None else values.exp() - self.target.log_shift

    def _validate_function(self, output_count: int) -> None:
        """Run the function on example outputs, to learn whether it reduces them and, for a number, its scale."""
        output = torch.zeros(3, output_count, requires_grad=True)
        if self.target.is_numeric:
            targets = torch.tensor([0.0, -1.0, 1.0])
        else:
            targets = torch.tensor([0, 1, 1]) if self.target.is_multiclass else torch.eye(3, output_count)
        try:
            self.is_reduced = self.function(*self._convert_arguments(output, targets)).ndim == 0
            losses = self._compute_losses(output, targets)
        except Exception as error:  # from the user's code
            arguments = self._convert_arguments(output, targets)
            shapes = " and ".join(f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in arguments)
            raise ZooError(f"`model.loss` fails on outputs and targets of {shapes}: {error}") from error
        if not losses.requires_grad:
            raise ZooError("`model.loss` must be differentiable in its first argument, the outputs.")
        excess = float((losses[1:].mean() - losses[0]).detach().abs())  # for an error of one standard deviation
        if self.target.is_numeric and 0 < excess < np.inf:
            self.scale = excess
