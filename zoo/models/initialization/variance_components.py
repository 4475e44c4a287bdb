"""Estimating how much of a target's variance each block of features explains, by marginal likelihood."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

CHUNK_SIZE, MAX_CHUNKS = 1200, 4  # the likelihood treats chunks of samples as independent, which bounds its cost
MAX_OUTPUTS = 32  # those with the highest variance
ITERATION_COUNT = 20
# The prior of each variance, as a fraction of the target's, and its weight in degrees of freedom.
PRIOR_VARIANCE, PRIOR_WEIGHT = 0.05, 1.0
NOISE_PRIOR_VARIANCE, NOISE_PRIOR_WEIGHT = 0.3, 10.0


def estimate_weight_variances(blocks: Sequence[Tensor], targets: Tensor) -> tuple[list[float], float]:
    """Return the variance of each block's weights, and of the noise, in a linear mixed model of `targets`.

    A block's optimal ridge penalty is the noise variance divided by its weight variance.

    Args:
        blocks: Sparse or dense matrices: (samples, features).
        targets: (samples, outputs). They are scaled to a mean variance of 1.
    """
    targets = targets - targets.mean(0)
    targets = targets[:, targets.square().mean(0).argsort(descending=True, stable=True)[:MAX_OUTPUTS]]
    targets = targets / targets.square().mean().sqrt().clamp_min(1e-12)
    rows = torch.randperm(len(targets), generator=torch.Generator().manual_seed(0))[: CHUNK_SIZE * MAX_CHUNKS]
    chunks = rows.tensor_split(-(-len(rows) // CHUNK_SIZE))
    # For each chunk: (blocks + 1, samples, samples). The last is the identity, for the noise.
    kernels = [
        torch.stack([*(_compute_kernel(block, chunk) for block in blocks), torch.eye(len(chunk))]) for chunk in chunks
    ]
    mean_diagonals = torch.cat([kernel.diagonal(0, 1, 2) for kernel in kernels], 1).mean(1)
    units = torch.where(mean_diagonals > 1e-6, 1 / mean_diagonals, 0)  # a constant block gets the variance 0
    priors = units * torch.tensor([PRIOR_VARIANCE] * len(blocks) + [NOISE_PRIOR_VARIANCE])
    prior_weights = torch.tensor([PRIOR_WEIGHT] * len(blocks) + [NOISE_PRIOR_WEIGHT])
    variances = priors
    for _ in range(ITERATION_COUNT):  # MacKay's fixed-point update: squared weights over degrees of freedom
        squared_weights, degrees_of_freedom = prior_weights * priors, prior_weights
        for kernel, chunk in zip(kernels, chunks, strict=True):
            precision = torch.cholesky_inverse(torch.linalg.cholesky(torch.tensordot(variances, kernel, 1)))
            duals = precision @ (targets[chunk] - targets[chunk].mean(0))  # (samples, outputs)
            products = torch.stack([duals @ duals.t() / duals.size(1), precision]).flatten(1) @ kernel.flatten(1).t()
            squared_weights = squared_weights + variances.square() * products[0]
            degrees_of_freedom = degrees_of_freedom + variances * products[1]
        variances = squared_weights / degrees_of_freedom
    return variances[:-1].tolist(), float(variances[-1])


def _compute_kernel(block: Tensor, rows: Tensor) -> Tensor:
    """Return the inner products of the centered `rows` of `block`: (rows, rows)."""
    selected = block.index_select(0, rows)
    with warnings.catch_warnings(action="ignore"):  # torch warns that CSR support is in beta
        kernel = (selected @ selected.t()).to_dense()
    kernel = kernel - kernel.mean(0)
    return kernel - kernel.mean(1, keepdim=True)
