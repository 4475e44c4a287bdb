"""What the fitters of a tabular ensemble's prefitted members share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from zoo.networks.tabular.ensemble import InverseLink
from zoo.objectives import Objective


@dataclass(frozen=True)
class FoldData:
    """Training rows, of which each member holds out one fold."""

    numbers: Tensor
    dense: Tensor  # the scaled numbers
    codes: Tensor
    targets: Tensor
    sample_weights: Tensor  # (rows,), with a mean of about 1
    is_held_out: Tensor  # (members, rows)
    link: InverseLink
    objective: Objective
    generator: torch.Generator

    def get_target_columns(self) -> Tensor:
        """Return the indicators of the classes or labels, or the standardized numbers: (rows, outputs)."""
        if self.objective.target.is_multiclass:
            return one_hot(self.targets, self.objective.output_count).float()
        return self.targets.float().view(len(self.targets), -1)


def minimize_loss(compute_loss: Callable[[Tensor], Tensor], initial: Tensor, iteration_count: int = 15) -> Tensor:
    """Return the vector that minimizes `compute_loss`, by L-BFGS from `initial`."""
    parameters = initial.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [parameters], max_iter=iteration_count, tolerance_change=1e-3, line_search_fn="strong_wolfe"
    )

    def compute_gradient() -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss(parameters)
        loss.backward()
        return loss.detach()

    optimizer.step(compute_gradient)
    return parameters.detach()
