"""Gradient boosting of `ObliviousTrees`, for all members at once."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from zoo.models.initialization.fold_data import FoldData
from zoo.models.member_losses import compute_member_losses
from zoo.networks.tabular.prefitted import ObliviousTrees

# Each tree merges runs of BIN_STRIDE bins, from a random offset. That is cheap, and all thresholds stay reachable.
EDGE_COUNT, BIN_STRIDE = 240, 15
MERGED_BIN_COUNT = EDGE_COUNT // BIN_STRIDE + 1
COLUMN_CHUNK_SIZE = 256
INNER_FOLD_COUNT, CATEGORY_PRIOR_COUNT = 8, 5  # of the target statistics
ROW_FRACTION, MAX_SAMPLED_ROWS = 0.7, 4096  # on which a tree's splits are chosen
FEATURE_FRACTION, MAX_SAMPLED_FEATURES = 0.5, 32  # the candidates for each split
MAX_SKETCH_SIZE = 2  # the gradients of several outputs are randomly projected to this many, to score the splits
L2_ROW_COUNT = 3  # a leaf shrinks as if it had this many more rows with no gradient
MAX_LEARNING_RATE, MAX_NEWTON_STEP = 0.12, 4
MIN_TREES_AFTER_BEST = 20


def compute_bin_edges(features: Tensor) -> Tensor:
    """Return EDGE_COUNT ascending thresholds for each row of `features`, each halfway between two of its values.

    Half of them follow the quantiles of the distinct values, because most samples may have one value.
    """
    values = features.sort().values
    ranks = torch.cat([torch.zeros_like(values[:, :1]), values.diff() > 0], 1).cumsum(1)  # among the distinct values
    levels = (torch.arange(EDGE_COUNT // 2) + 0.5) / (EDGE_COUNT // 2)
    lower_ranks = torch.cat([ranks[:, (levels * values.size(1)).long()], (levels * ranks[:, -1:]).floor()], 1)
    upper = torch.searchsorted(ranks, lower_ranks.sort().values, right=True).clamp_max(values.size(1) - 1)
    return values.gather(1, upper - 1) / 2 + values.gather(1, upper) / 2


class TreeBooster:
    """Fits `trees` by Newton boosting of the training loss, and stops when the out-of-fold loss no longer falls."""

    def __init__(self, trees: ObliviousTrees, data: FoldData) -> None:
        self.trees, self.data, self.generator = trees, data, data.generator
        member_count, self.step_count, output_count, _ = trees.leaves.shape
        self.learning_rate = min(MAX_LEARNING_RATE, 1.6 * self.step_count**-0.5)
        self.l2_penalty = L2_ROW_COUNT * (2 if data.objective.is_regression else 0.25 / max(1, output_count - 1) ** 0.5)
        self.is_trained_on = (~data.is_held_out).float()  # (members, rows)
        self.outputs = torch.zeros(member_count, output_count, len(data.targets))
        features = trees.build_features(data.numbers, data.codes)
        shared_count = data.numbers.size(1) + data.codes.size(1)
        if data.codes.size(1):
            features[shared_count:] = self._fit_categories()
        # (members, candidates): a member must not split on another's statistics, which include its held-out targets.
        own_features = torch.arange(shared_count, len(features)).view(-1, member_count).T
        self.candidates = torch.cat([torch.arange(shared_count).expand(member_count, -1), own_features], 1)
        self.gains = torch.ones(self.candidates.shape)  # useful features are sampled more often
        self.edges = torch.cat([compute_bin_edges(chunk) for chunk in features.split(COLUMN_CHUNK_SIZE)])
        self.bins = torch.searchsorted(self.edges, features, out_int32=True).to(torch.uint8)  # (features, rows)

    def _fit_categories(self) -> Tensor:
        """Set each category's shrunken mean targets, and return them for the rows: (statistics × members, rows).

        A row's values exclude its inner fold, or the trees would learn to recover its target from them.
        """
        targets = self.data.get_target_columns()
        targets = targets[:, targets.var(0).argsort(descending=True, stable=True)[: self.trees.statistic_count]]
        weights = (self.is_trained_on * self.data.sample_weights).T[:, None]  # (rows, 1, members)
        means = (targets[..., None] * weights).sum(0) / weights.sum(0)
        terms = torch.cat([(targets[..., None] - means) * weights, weights], 1)  # (rows, statistics + 1, members)
        indices = self.data.codes + self.trees.offsets  # (rows, columns)
        inner_folds = torch.randint(INNER_FOLD_COUNT, (len(indices), 1), generator=self.generator)
        sums = terms.new_zeros(len(self.trees.categories), INNER_FOLD_COUNT, *terms.shape[1:])
        for column in (indices * INNER_FOLD_COUNT + inner_folds).T:
            sums.flatten(0, 1).index_add_(0, column, terms)

        def compute_means(x: Tensor) -> Tensor:
            return (x[..., :-1, :] / (x[..., -1:, :] + CATEGORY_PRIOR_COUNT)).flatten(-2)

        self.trees.categories.copy_(compute_means(sums.sum(1)))
        return compute_means(sums.sum(1, keepdim=True) - sums)[indices, inner_folds].flatten(1).T

    def fit_group(self) -> None:
        """Fit the trees up to a little beyond the best out-of-fold loss, as the members' average overfits later."""
        losses = []
        for index in range(self.step_count):
            losses.append(self.run_step(index))
            best_count = losses.index(min(losses))
            if index > 1.3 * best_count + MIN_TREES_AFTER_BEST:
                self.trees.leaves[:, round(1.15 * best_count) :] = 0
                break

    def run_step(self, index: int) -> float:
        """Fit each member's tree `index`. Return the out-of-fold loss without it."""
        loss, gradients, hessians = self._compute_derivatives()
        leaf_indices = self._fit_splits(index, gradients, hessians).long()[:, None].expand_as(gradients)
        zeros = torch.zeros_like(self.trees.leaves[:, index])
        gradient_sums, hessian_sums = (zeros.scatter_add(2, leaf_indices, x) for x in (gradients, hessians))
        steps = (-gradient_sums / (hessian_sums + self.l2_penalty)).clamp(-MAX_NEWTON_STEP, MAX_NEWTON_STEP)
        # A softmax has one redundant output: with two classes, both logits would take the whole step.
        redundancy = 1 - 1 / steps.size(1) if self.data.objective.target.is_multiclass else 1
        self.trees.leaves[:, index] = leaves = self.learning_rate * redundancy * steps
        self.outputs += leaves.gather(2, leaf_indices)
        return loss

    def _compute_derivatives(self) -> tuple[float, Tensor, Tensor]:
        """Return the out-of-fold loss, and the training loss's first and second derivatives at `self.outputs`."""
        outputs = self.outputs.detach().requires_grad_()
        losses = compute_member_losses(self.data.objective, self.data.link, outputs.mT, self.data.targets)
        if self.data.objective.is_regression:  # the sum over the targets, for which `l2_penalty` is scaled
            losses = losses * outputs.size(1)
        is_curved = self.data.objective.is_regression and self.data.objective.options.regression_loss == "mse"
        gradients = torch.autograd.grad(losses, outputs, self.is_trained_on, create_graph=is_curved)[0].contiguous()
        if is_curved:
            (hessians,) = torch.autograd.grad(gradients.sum(), outputs)
        elif self.data.objective.is_regression:
            hessians = 2 * self.is_trained_on[:, None].expand_as(gradients)
        else:  # p × (1 − p) for the log loss, whose gradient is p or p − 1; class weights can make it larger
            hessians = (magnitudes := gradients.abs()) * (1 - magnitudes).clamp_min_(0.05)
        weights = self.data.sample_weights
        loss = float((losses.detach() * weights * self.data.is_held_out).sum())
        return loss, gradients.detach() * weights, hessians * weights

    def _fit_splits(self, index: int, gradients: Tensor, hessians: Tensor) -> Tensor:
        """Choose the splits of tree `index` level by level, and return each row's leaf: (members, rows)."""
        member_count, output_count, row_count = gradients.shape
        rows = torch.randperm(row_count, generator=self.generator)[:MAX_SAMPLED_ROWS][
            : int(ROW_FRACTION * row_count) + 1
        ]
        sketch = gradients[..., rows]
        if output_count > 1:
            size = min(MAX_SKETCH_SIZE, output_count - self.data.objective.target.is_multiclass)
            sketch = normalize(torch.randn(size, output_count, generator=self.generator)) @ sketch
        terms = torch.cat([sketch, hessians[..., rows].mean(1, keepdim=True)], 1)  # (members, sketch + 1, rows)
        variances = (sketch.square().sum((1, 2)) / terms[:, -1].sum(1).add(self.l2_penalty)).clamp_min(1e-30)
        offset = int(torch.randint(BIN_STRIDE, (), generator=self.generator))
        feature_count = min(MAX_SAMPLED_FEATURES, max(3, round(FEATURE_FRACTION * self.candidates.size(1))))
        merged_bins = (torch.arange(EDGE_COUNT + 1) + offset) // BIN_STRIDE
        sampled_bins = merged_bins.to(torch.uint8)[self.bins[:, rows].int()]
        leaves = torch.zeros(member_count, row_count, dtype=torch.uint8)
        for level in range(len(self.trees.features)):
            weights = 1 + self.gains / self.gains.mean(1, keepdim=True)
            sampled = weights.multinomial(min(feature_count, weights.size(1)), generator=self.generator)
            bins = sampled_bins[self.candidates.gather(1, sampled)]  # (members, features, rows)
            gains, splits = self._score_splits(bins, leaves[:, rows], 2**level, terms).flatten(1).max(1, keepdim=True)
            chosen = sampled.gather(1, splits // MERGED_BIN_COUNT)
            self.gains.scatter_add_(1, chosen, (gains / variances[:, None] - 2**level).clamp_min(0))  # beyond chance
            features = self.candidates.gather(1, chosen)[:, 0]
            edges = ((splits[:, 0] % MERGED_BIN_COUNT + 1) * BIN_STRIDE - offset - 1).clamp_max(EDGE_COUNT - 1)
            self.trees.features[level, :, index] = features
            self.trees.thresholds[level, :, index] = self.edges[features, edges]
            leaves = 2 * leaves + (self.bins[features] > edges[:, None].to(torch.uint8))
        return leaves

    def _score_splits(self, bins: Tensor, leaves: Tensor, leaf_count: int, terms: Tensor) -> Tensor:
        """Return the loss reduction of splitting every leaf after each bin: (members, features, bins)."""
        member_count, feature_count, _ = bins.shape
        shape = member_count, terms.size(1), feature_count, -1
        cells = leaves.long()[:, None].add(bins, alpha=leaf_count)
        histograms = terms.new_zeros(*shape[:3], MERGED_BIN_COUNT * leaf_count)
        histograms.scatter_add_(3, cells[:, None].expand(shape), terms[:, :, None].expand(shape))
        left = histograms.unflatten(3, (MERGED_BIN_COUNT, leaf_count)).cumsum(3)
        left_scores, right_scores = (
            x[:, :-1].square().sum(1) / (x[:, -1] + self.l2_penalty) for x in (left, left[:, :, :, -1:] - left)
        )
        scores = (left_scores + right_scores).sum(3)
        return scores - scores[..., -1:]
