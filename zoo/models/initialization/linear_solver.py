"""Fitting an L2-regularized linear model on sparse and dense features with L-BFGS."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.objectives import Objective


class DesignMatrix:
    """The columns of a sparse matrix, followed by those of a dense one."""

    def __init__(self, sparse: Tensor, dense: Tensor) -> None:
        with warnings.catch_warnings(action="ignore"):  # torch warns that CSR support is in beta
            self.sparse, self.sparse_transposed = sparse.to_sparse_csr(), sparse.t().to_sparse_csr()
        self.dense = dense

    def multiply(self, weight: Tensor) -> Tensor:
        """Map (columns, outputs) to (samples, outputs)."""
        sparse_count = self.sparse.size(1)
        return self.sparse @ weight[:sparse_count] + self.dense @ weight[sparse_count:]

    def multiply_transposed(self, values: Tensor) -> Tensor:
        """Map (samples, outputs) to (columns, outputs)."""
        return torch.cat([self.sparse_transposed @ values, self.dense.t() @ values])


class LinearFit(NamedTuple):
    """The solution of a `LinearProblem`."""

    weight: Tensor  # (columns, outputs)
    coefficient: float  # of `LinearProblem.predictions`
    output: Tensor  # (samples, outputs)


@dataclass(frozen=True)
class LinearProblem:
    """The model `design @ weight + coefficient * predictions + offsets`, and the data that it is fitted to.

    `predictions` and `offsets`, (samples, outputs), are outputs of other models. The one coefficient is shared
    by all outputs, and is regularized toward 1.
    """

    design: DesignMatrix
    targets: Tensor
    objective: Objective
    predictions: Tensor | None = None
    offsets: Tensor | float = 0.0
    sample_weights: Tensor | float = 1.0

    def solve(
        self, penalties: Tensor, scales: Tensor, max_iterations: int, mask: Tensor | float = 1, tolerance: float = 1e-9
    ) -> LinearFit:
        """Minimize the sum of the sample losses and the L2 penalty.

        Args:
            penalties: Each column's L2 penalty: (columns, 1).
            scales: The diagonal preconditioner: (columns, 1). The solver's variables are `weight / scales`.
            max_iterations: The maximum number of L-BFGS iterations.
            mask: The samples to fit: (samples,). The result has outputs for all samples.
            tolerance: The decrease of the loss per iteration below which the solver stops.
        """
        variables, shift = torch.zeros(len(scales), self.objective.output_count), torch.zeros(())
        predictions = torch.zeros(1) if self.predictions is None else self.predictions
        shift_scale = (1 + predictions.square().sum()).rsqrt()
        solver = torch.optim.LBFGS(
            [variables, shift],
            max_iter=max_iterations,
            tolerance_change=tolerance,
            history_size=6,
            line_search_fn="strong_wolfe",
        )

        def compute_fit() -> LinearFit:
            weight, coefficient = scales * variables, 1 + float(shift_scale * shift)
            output = self.design.multiply(weight) + coefficient * predictions + self.offsets
            return LinearFit(weight, coefficient, output)

        def compute_loss_and_gradients() -> Tensor:
            weight, coefficient, output = compute_fit()
            losses = self.objective.compute_sample_losses(output.requires_grad_(), self.targets)
            loss = (losses * self.sample_weights * mask).sum()
            # The backward pass of the product is explicit, since autograd would transpose the matrix in every call.
            (output_grad,) = torch.autograd.grad(loss, output)
            decay = penalties * weight
            variables.grad = scales * (self.design.multiply_transposed(output_grad) + 2 * decay)
            shift.grad = shift_scale * ((output_grad * predictions).sum() + 2 * (coefficient - 1))
            return loss.detach() + (decay * weight).sum() + (coefficient - 1) ** 2

        solver.step(compute_loss_and_gradients)
        return compute_fit()
