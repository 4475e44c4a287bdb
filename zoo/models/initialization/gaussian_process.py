"""Fitting `KernelRegression`: length scales by marginal likelihood, and then weights by ridge regression."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from zoo.models.initialization.fold_data import FoldData, minimize_loss
from zoo.networks.tabular.prefitted import FIXED_POINT_UNIT, KernelRegression, compute_matern_kernel, to_fixed_point

STEP_COUNT, LEARNING_RATE = 20, 0.3
BATCH_SIZE = 256  # rows per step; the likelihood's cost is cubic in it
LOG_SCALE_PENALTY = 0.15  # pulls the columns' log length scales toward their common value
MIN_NOISE_RATIO = 1e-3  # of the noise variance to the kernel's
NOISE_WEIGHT_RANGE = (1e-3, 10)  # a row's noise variance is divided by its sample weight, within these limits
NEIGHBOR_COUNT = 4  # a center is a random average of this many rows, so that the model does not store the rows
WEIGHT_PENALTY = 1e-5  # keeps the system solvable if centers coincide


class KernelFitter:
    """Fits each member of `kernel` to the rows outside its fold. Classes are fitted by least squares on indicators."""

    def __init__(self, kernel: KernelRegression, data: FoldData) -> None:
        self.kernel, self.data = kernel, data
        self.step_count = STEP_COUNT
        self.features = kernel.build_features(data.dense, data.codes)
        self.targets = data.get_target_columns()
        self.targets = self.targets - self.targets.mean(0)
        self.fold_count = len(data.is_held_out)
        self.member_rows = [torch.nonzero(~is_held_out)[:, 0] for is_held_out in data.is_held_out]
        self.member_rows.append(torch.arange(len(self.targets)))
        member_weights = data.sample_weights * pad(~data.is_held_out, (0, 0, 0, 1), value=True)  # (members, rows)
        self.means = (member_weights @ self.targets / member_weights.sum(1, keepdim=True))[:, None]
        self.weights = torch.zeros(kernel.weights.shape, dtype=torch.float64)
        self.target_std = self.targets.var(0).mean().sqrt().clamp_min(1e-6)
        # The indicators of a categorical column share one length scale.
        dense_size, member_count = data.dense.size(1), self.fold_count
        self.columns = torch.cat([torch.arange(dense_size), dense_size + kernel.indicator_columns])
        self.log_scales = torch.zeros(member_count, 1, dense_size + data.codes.size(1), requires_grad=True)
        # The logarithms of a factor on all scales, of the kernel's variance and of the noise variance.
        self.log_factors = torch.tensor([0, 0.5, -1.5]).view(3, 1, 1, 1).repeat(1, member_count, 1, 1).requires_grad_()
        self.optimizer = torch.optim.Adam([self.log_scales, self.log_factors], betas=(0.8, 0.95))

    def _get_hyperparameters(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return each member's inverse length scales, kernel variance, and ratio of noise variance to that."""
        scale, variance, noise = self.log_factors.exp()
        scales = self.log_scales.exp()[..., self.columns] * scale * self.log_scales.size(2) ** -0.5
        return scales, variance, noise / variance + MIN_NOISE_RATIO

    def run_step(self, index: int) -> None:
        """Raise the marginal likelihood of a batch of each fold member's rows."""
        batch_size = min(BATCH_SIZE, *map(len, self.member_rows))
        generator, fold_rows = self.data.generator, self.member_rows[:-1]
        rows = torch.stack([x[torch.randperm(len(x), generator=generator)[:batch_size]] for x in fold_rows])
        scales, variance, noise_ratio = self._get_hyperparameters()
        x, targets = self.features[rows] * scales, (self.targets[rows] - self.means[:-1]) / self.target_std
        noise = torch.diag_embed(1 / self.data.sample_weights[rows].clamp(*NOISE_WEIGHT_RANGE))
        covariance = variance * (compute_matern_kernel(x, x) + noise_ratio * noise)
        with torch.no_grad():  # the gradient in closed form is several times faster than through the factorization
            factor, errors = torch.linalg.cholesky_ex(covariance)
            inverse = torch.cholesky_inverse(torch.where(errors[:, None, None] > 0, torch.eye(batch_size), factor))
            solution = inverse @ targets
            gradient = (inverse - solution @ solution.mT / targets.size(2)) * (max(1, targets.size(2) - 1) / 2)
        self.optimizer.zero_grad()
        ((covariance * gradient).sum() + LOG_SCALE_PENALTY * self.log_scales.square().sum()).backward()
        self.optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - index / self.step_count)
        self.optimizer.step()

    def fit_group(self) -> None:
        """Fit the hyperparameters, the centers and the weights, and scale the outputs for the training loss."""
        for index in range(self.step_count):
            self.run_step(index)
        outputs = torch.zeros_like(self.targets)
        for member, is_held_out in enumerate(self.data.is_held_out):
            outputs[is_held_out] = self.fit_weights(member)[is_held_out]
        self.fit_weights(self.fold_count)
        outputs, has_fold = outputs / self.target_std, self.data.is_held_out.any(0)
        prior = self.data.link.prior

        def compute_loss(factors: Tensor) -> Tensor:
            logits = factors[0].abs() * outputs + factors[1] * prior + factors[2]
            losses = self.data.objective.compute_sample_losses(logits, self.data.targets) * self.data.sample_weights
            return losses[has_fold].sum() + 0.01 * factors.square().sum()  # finite even if the classes are separable

        scale, prior_factor, offset = minimize_loss(compute_loss, torch.tensor([1.0, 1.0, 0.0]))
        self.kernel.weights.copy_(to_fixed_point(self.weights * scale.abs() / self.target_std))
        self.kernel.bias.copy_(scale.abs() * self.means / self.target_std + prior_factor * prior + offset)

    def _sample_centers(self, x: Tensor) -> Tensor:
        """Return random averages of the nearest neighbors of rows of `x`, which cover those rows evenly."""
        order = torch.randperm(len(x), generator=self.data.generator)
        anchors = x[order[torch.arange(self.kernel.centers.size(1)) % len(x)]]
        neighbors = torch.cdist(anchors, x).topk(min(NEIGHBOR_COUNT, len(x)), largest=False).indices
        weights = torch.rand(*neighbors.shape, 1, generator=self.data.generator).square() + 0.02
        return (weights * x[neighbors]).sum(1) / weights.sum(1)

    @torch.no_grad()
    def fit_weights(self, member: int) -> Tensor:
        """Fit the centers and weights of `member`, and return its predictions for all rows."""
        rows = self.member_rows[member]
        scales, _, noise_ratio = (  # the member without a fold gets the geometric means
            x[member] if member < self.fold_count else x.log().mean(0).exp() for x in self._get_hyperparameters()
        )
        x = self.features * scales
        self.kernel.centers[member] = to_fixed_point(self._sample_centers(x[rows]))
        centers = self.kernel.centers[member].double() * FIXED_POINT_UNIT
        basis = compute_matern_kernel(x.double(), centers)  # (rows, centers)
        weighted_basis = basis[rows] * self.data.sample_weights[rows, None]
        gram = weighted_basis.T @ basis[rows] + noise_ratio * compute_matern_kernel(centers, centers)
        gram.diagonal().add_(WEIGHT_PENALTY)
        weights = torch.linalg.solve(gram, weighted_basis.T @ (self.targets[rows] - self.means[member]).double())
        self.kernel.scales[member] = scales
        self.weights[member] = weights
        return (basis @ weights).float() + self.means[member]
