"""The ensemble members that are fitted once, before the MLPs train: boosted trees and kernel regressions.

Their weights are buffers. `zoo.models.initialization` fits them.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from zoo.networks.tabular.column_layers import get_category_offsets, get_column_bounds
from zoo.preprocessing import Columns

MIN_ROW_COUNT = 150  # fewer rows cannot determine the groups' weights in the average
UNUSED_LOGIT = -30.0  # gives a group no weight
FIXED_POINT_UNIT = 2**-16


def to_fixed_point(x: Tensor) -> Tensor:
    """Return `x` as multiples of FIXED_POINT_UNIT, which casting a network to half precision does not round."""
    return (x.double() / FIXED_POINT_UNIT).round().long()


class PrefittedGroup(nn.Module):
    """One member for each fold."""

    uses_link: bool  # whether the outputs precede the inverse link, or are logits or standardized targets

    def predict_members(self, numbers: Tensor, dense: Tensor, codes: Tensor, members: slice) -> Tensor:
        """Return the mean output of `members`: (batch, outputs)."""
        raise NotImplementedError

    def forward(self, numbers: Tensor, dense: Tensor, codes: Tensor, folds: Tensor | None) -> Tensor:
        """Return the mean of all members, or for a row with a fold, the output of the member that held it out."""
        if folds is None:
            return self.predict_members(numbers, dense, codes, slice(None))
        outputs = []
        for fold in folds.unique().tolist():
            rows, members = folds == fold, slice(None) if fold < 0 else slice(fold, fold + 1)
            outputs.append(self.predict_members(numbers[rows], dense[rows], codes[rows], members))
        return torch.cat(outputs)[folds.argsort(stable=True).argsort()]


class ObliviousTrees(PrefittedGroup):
    """Sums of decision trees in which all nodes of a level share one split, so that a leaf's index is a bit pattern.

    Attributes:
        categories: Each member's mean targets for each category: (categories, statistics × members).
        features: The row of `build_features` that each split tests: (depth, members, trees).
        thresholds: A larger value sets the level's bit: (depth, members, trees).
        leaves: (members, trees, outputs, 2 ** depth).
    """

    uses_link = True
    MAX_ROW_COUNT, MAX_OUTPUT_COUNT = 50_000, 12
    MAX_DEPTH = 8  # leaf indices must be exact in bfloat16
    MAX_STATISTIC_COUNT = 4  # per categorical column

    def __init__(self, columns: Columns, output_count: int, member_count: int, tree_count: int, depth: int) -> None:
        super().__init__()
        offsets, category_count = get_category_offsets(columns)
        self.statistic_count = min(self.MAX_STATISTIC_COUNT, max(1, output_count - 1))
        lower, upper = get_column_bounds(columns)
        self.offsets = nn.Buffer(offsets, persistent=False)
        self.missing_values = nn.Buffer(2 * lower - upper - 1, persistent=False)  # below all training values
        self.categories = nn.Buffer(torch.zeros(category_count, self.statistic_count * member_count))
        self.features = nn.Buffer(torch.zeros(depth, member_count, tree_count, dtype=torch.long))
        self.thresholds = nn.Buffer(torch.zeros(depth, member_count, tree_count))
        self.leaves = nn.Buffer(torch.zeros(member_count, tree_count, output_count, 2**depth))

    def build_features(self, numbers: Tensor, codes: Tensor) -> Tensor:
        """Return the numbers, the codes, which are frequency ranks, and the target statistics: (features, batch)."""
        features = [torch.where(numbers.isnan(), self.missing_values, numbers)] if numbers.size(1) else []
        if codes.size(1):
            features += [codes, self.categories[codes + self.offsets].flatten(1)]
        return torch.cat([x.to(self.thresholds.dtype).T for x in features]).contiguous()

    def predict_members(self, numbers: Tensor, dense: Tensor, codes: Tensor, members: slice) -> Tensor:
        x = self.build_features(numbers, codes)
        leaves = self.leaves[members]
        features, thresholds = self.features[:, members].flatten(1), self.thresholds[:, members].flatten(1)
        indices = x.index_select(0, features[0]).gt_(thresholds[0, :, None])  # (members × trees, batch)
        for level in range(1, len(features)):
            indices = x.index_select(0, features[level]).gt_(thresholds[level, :, None]).add_(indices, alpha=2)
        values = leaves.flatten(0, 1).gather(2, indices.long()[:, None].expand(-1, leaves.size(2), -1))
        return values.sum(0).T / len(leaves)


def compute_matern_kernel(x: Tensor, centers: Tensor) -> Tensor:
    """Return the Matérn 3/2 kernel, (..., rows, centers), of two sets of points with the features last."""
    norms = x.square().sum(-1)[..., None] + centers.square().sum(-1)[..., None, :]
    distances = norms.sub_(x @ centers.mT, alpha=2).clamp_min(1e-12).sqrt()
    return (1 + distances) * (-distances).exp()


class KernelRegression(PrefittedGroup):
    """Sparse Gaussian process regressions. Each has its own length scale for every column.

    A last, additional member is fitted to all rows. It replaces the mean of the others, at a fraction of the cost.

    Attributes:
        scales: The inverse length scales: (members, 1, features).
        centers: Random averages of neighboring training rows, multiplied by `scales`: (members, centers, features).
        weights: (members, centers, outputs). They are large and of both signs, so they and `centers` are fixed point.
    """

    uses_link = False
    MAX_ROW_COUNT, MAX_OUTPUT_COUNT = 5_000, 100
    MAX_CATEGORY_COUNT = 32  # per column; rarer categories get no indicator
    MAX_CENTER_ELEMENTS = 2**18  # per member; a wide table gets fewer centers
    INDICATOR_SCALE = 0.7

    def __init__(
        self, columns: Columns, dense_size: int, output_count: int, member_count: int, center_count: int
    ) -> None:
        super().__init__()
        counts = [min(len(names), self.MAX_CATEGORY_COUNT) for names in columns.categories.values()]
        indicators = [(column, code + 1) for column, count in enumerate(counts) for code in range(count)]
        indicator_columns, indicator_codes = torch.tensor(indicators, dtype=torch.long).view(-1, 2).T
        self.indicator_columns = nn.Buffer(indicator_columns.clone(), persistent=False)
        self.indicator_codes = nn.Buffer(indicator_codes.clone(), persistent=False)
        member_count += 1
        feature_count = dense_size + len(indicators)
        center_count = min(center_count, 2 * columns.row_count, self.MAX_CENTER_ELEMENTS // max(1, feature_count) + 1)
        self.scales = nn.Buffer(torch.zeros(member_count, 1, feature_count))
        self.centers = nn.Buffer(torch.zeros(member_count, center_count, feature_count, dtype=torch.int32))
        self.weights = nn.Buffer(torch.zeros(member_count, center_count, output_count, dtype=torch.long))
        self.bias = nn.Buffer(torch.zeros(member_count, 1, output_count))

    def build_features(self, dense: Tensor, codes: Tensor) -> Tensor:
        """Return the dense features and the category indicators: (batch, features)."""
        if not len(self.indicator_codes):
            return dense.float()
        indicators = (codes.index_select(1, self.indicator_columns) == self.indicator_codes) * self.INDICATOR_SCALE
        return torch.cat([dense.float(), indicators.float()], 1) if dense.size(1) else indicators.float()

    def predict_members(self, numbers: Tensor, dense: Tensor, codes: Tensor, members: slice) -> Tensor:
        members = slice(-1, None) if members == slice(None) else members
        # The cancellation in the sum needs float64, which MPS lacks.
        device = torch.device("cpu") if dense.is_mps else dense.device
        tensors = self.build_features(dense, codes), *(x[members] for x in (self.scales, self.centers, self.weights))
        features, scales, centers, weights = (x.to(device).double() for x in tensors)
        kernel = compute_matern_kernel(features * scales, centers.mul_(FIXED_POINT_UNIT))
        outputs = kernel @ weights * FIXED_POINT_UNIT
        return (outputs.float().to(dense.device) + self.bias[members])[0]


class PrefittedGroups(nn.Module):
    """The prefitted groups that suit a table's size, and the logits of their weights in the ensemble's average."""

    def __init__(
        self,
        columns: Columns,
        dense_size: int,
        output_count: int,
        member_count: int,
        tree_count: int,
        tree_depths: Sequence[int],
        center_count: int,
    ) -> None:
        super().__init__()

        def is_supported(group_class: type[ObliviousTrees | KernelRegression]) -> bool:
            has_suitable_rows = MIN_ROW_COUNT <= columns.row_count <= group_class.MAX_ROW_COUNT
            return has_suitable_rows and member_count > 1 and output_count <= group_class.MAX_OUTPUT_COUNT

        self.groups = nn.ModuleList()
        if tree_count and is_supported(ObliviousTrees):
            tree_count = min(tree_count, columns.row_count)
            self.groups.extend(ObliviousTrees(columns, output_count, member_count, tree_count, x) for x in tree_depths)
        if center_count and is_supported(KernelRegression):
            self.groups.append(KernelRegression(columns, dense_size, output_count, member_count, center_count))
        self.logits = nn.Buffer(torch.full((len(self.groups), 1, 1), UNUSED_LOGIT))  # until the first validation

    def forward(self, numbers: Tensor, dense: Tensor, codes: Tensor, folds: Tensor | None, link: nn.Module) -> Tensor:
        """Return each group's logits or standardized targets: (groups, batch, outputs)."""
        outputs = []
        for group in cast(list[PrefittedGroup], self.groups):
            output = group(numbers, dense, codes, folds).to(self.logits.dtype)
            outputs.append(link(output) if group.uses_link else output)
        return torch.stack(outputs)
