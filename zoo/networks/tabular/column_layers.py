"""Input layers for tables.

They take `numbers`, (batch, numeric columns), centered on the medians and with NaN for missing values,
and `codes`, (batch, categorical columns).
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag, linear

from zoo.preprocessing import Columns, Target

NUMERIC_EMBEDDING_SIZE = 8
CATEGORY_EMBEDDING_SIZE = 16
MIN_FLAGS_FOR_LOOKUP = 256  # from this count, a binary search is faster than comparing with every value


def get_column_bounds(columns: Columns) -> Tensor:
    """Return each numeric column's minimum and maximum in the training data: (2, columns)."""
    return torch.tensor([[edges[index] for edges in columns.edges] for index in (0, -1)])


def get_category_offsets(columns: Columns) -> tuple[Tensor, int]:
    """Return each categorical column's first row in one shared embedding table, and that table's row count."""
    ends = torch.tensor([0, *(len(categories) + 1 for categories in columns.categories.values())]).cumsum(0)
    return ends[:-1].clone(), int(ends[-1])  # a copy, as torch.export cannot save an empty view


def fill_missing(numbers: Tensor) -> Tensor:
    """Return `numbers` with NaN replaced by 0, the median."""
    return numbers.masked_fill(numbers.isnan(), 0)


class PiecewiseLinearEncoding(nn.Module):
    """Encodes a number as the fraction of each quantile bin that it covers, plus a missing-value flag.

    The median encodes as zeros, and values outside the training range saturate.
    """

    def __init__(self, edges: list[list[float]]) -> None:
        super().__init__()
        shape = len(edges), max(map(len, edges), default=1) - 1  # (columns, bins)
        starts, widths = torch.zeros(shape), torch.full(shape, torch.inf)  # padding bins encode as 0
        for column, column_edges in enumerate(map(torch.tensor, edges)):
            starts[column, : len(column_edges) - 1] = column_edges[:-1]
            widths[column, : len(column_edges) - 1] = column_edges.diff()
        self.starts = nn.Buffer(starts, persistent=False)
        self.widths = nn.Buffer(widths, persistent=False)
        self.median_encoding = nn.Buffer((starts < 0).float(), persistent=False)

    def forward(self, numbers: Tensor) -> Tensor:
        """Map (batch, columns) to (batch, columns, bins + 1)."""
        is_missing = numbers.isnan()[..., None]
        fractions = (numbers[..., None].masked_fill(is_missing, 0) - self.starts).div_(self.widths)
        return torch.cat([fractions.clamp_(0, 1).sub_(self.median_encoding), is_missing.to(fractions.dtype)], 2)


class ColumnEmbedding(nn.Module):
    """Concatenates a learned embedding of each column: (batch, output_size)."""

    def __init__(self, columns: Columns) -> None:
        super().__init__()
        self.bins = PiecewiseLinearEncoding(columns.edges)
        numeric_count, bin_count = self.bins.starts.shape
        offsets, category_count = get_category_offsets(columns)
        self.offsets = nn.Buffer(offsets, persistent=False)
        self.output_size = NUMERIC_EMBEDDING_SIZE * numeric_count + CATEGORY_EMBEDDING_SIZE * len(offsets)
        # All bins of a column get the same initial weights, so its embedding starts out linear in the quantile.
        slopes = 2 * torch.randn(numeric_count, 1, NUMERIC_EMBEDDING_SIZE)
        slopes /= torch.tensor([len(edges) for edges in columns.edges]).view(numeric_count, 1, 1)
        # Optimizers and sharding reject empty parameters.
        self.numbers = nn.Parameter(slopes.repeat(1, bin_count + 1, 1)) if numeric_count else None
        # Zero-initialized, so that a category absent from the training data has no effect.
        self.categories = nn.Parameter(torch.zeros(category_count, CATEGORY_EMBEDDING_SIZE)) if category_count else None

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        embeddings = []
        if self.numbers is not None:
            encoded = self.bins(numbers).to(self.numbers.dtype)  # (batch, columns, bins + 1)
            embeddings.append(torch.einsum("bcn,cnv->bcv", encoded, self.numbers).flatten(1))
        if self.categories is not None:
            embeddings.append(embedding(codes + self.offsets, self.categories).flatten(1))
        return torch.cat([x.to(embeddings[0].dtype) for x in embeddings], 1)


class WhitenedLogFeatures(nn.Module):
    """ZCA-whitened logarithms of the numeric columns: (batch, columns).

    The ratio of two correlated columns, such as rooms and households, is a small difference between their bin
    encodings. After the logarithm and whitening, it has unit scale.
    """

    MAX_COLUMNS, MAX_FIT_ROWS = 256, 50_000
    SCALE, MAX_Z_SCORE = 0.5, 4
    RIDGE = 0.01  # limits the amplification of low-variance directions

    def __init__(self, columns: Columns) -> None:
        super().__init__()
        self.output_size = len(columns.edges)
        self.bounds = nn.Buffer(get_column_bounds(columns), persistent=False)
        medians = torch.tensor(columns.medians)
        is_positive = (self.bounds[0] + medians >= 0) & (medians > 1e-30 * self.bounds[1].clamp_min(1))
        # The factor 1.02 keeps the logarithm of a raw 0 finite. An entry of 0 marks a column that stays linear.
        self.inverse_medians = nn.Buffer(torch.where(is_positive, 1 / (1.02 * medians), 0), persistent=False)
        self.mean = nn.Buffer(torch.zeros(self.output_size))
        self.deviation = nn.Buffer(torch.ones(self.output_size))
        self.whitening = nn.Buffer(torch.eye(self.output_size))

    @classmethod
    def is_supported(cls, columns: Columns) -> bool:
        """Return whether there are between 2 and MAX_COLUMNS numeric columns."""
        return 2 <= len(columns.edges) <= cls.MAX_COLUMNS

    def _log_transform(self, numbers: Tensor) -> Tensor:
        x = fill_missing(numbers).clamp(self.bounds[0], self.bounds[1])
        return torch.where(self.inverse_medians > 0, (x * self.inverse_medians).log1p(), x)

    def fit(self, numbers: Tensor) -> None:
        """Fit the mean, the standard deviation and the whitening matrix to training rows."""
        logs = self._log_transform(numbers).double()
        std, mean = torch.std_mean(logs, 0)
        std = std.where(std > 1e-30, 1)
        eigenvalues, eigenvectors = torch.linalg.eigh(((logs - mean) / std).T.cov())
        self.mean.copy_(mean)
        self.deviation.copy_(std)
        self.whitening.copy_(eigenvectors * (eigenvalues + self.RIDGE).rsqrt() @ eigenvectors.T)

    def forward(self, numbers: Tensor) -> Tensor:
        standardized = (self._log_transform(numbers) - self.mean) / self.deviation
        whitened = standardized.to(self.whitening.dtype) @ self.whitening
        return whitened.clamp(-self.MAX_Z_SCORE, self.MAX_Z_SCORE) * self.SCALE


class FrequentValueFlags(nn.Module):
    """One indicator for each frequent numeric value, such as a list price: (batch, flags).

    Such a value can have an effect that nearby values lack. The flags bypass the hidden layers, which could
    use them to memorize rows.
    """

    SCALE = 5  # raises the effective learning rate of the flags' weights

    def __init__(self, columns: Columns) -> None:
        super().__init__()
        flag_columns = [column for column, values in enumerate(columns.common_values) for _ in values]
        flag_values = [value for values in columns.common_values for value in values]
        self.column_indices = nn.Buffer(torch.tensor(flag_columns, dtype=torch.long), persistent=False)  # (flags,)
        self.values = nn.Buffer(torch.tensor(flag_values), persistent=False)  # (flags,)
        self.output_size = len(flag_values)
        # Lookup tables for `apply_weight`: each column's values, sorted and padded, and their flag indices.
        shape = len(columns.common_values), 1 + max(map(len, columns.common_values), default=0)
        padded_values, flag_indices = torch.full(shape, torch.inf), torch.zeros(shape, dtype=torch.long)
        for column, values in enumerate(columns.common_values):
            padded_values[column, : len(values)] = torch.tensor(values)
            flag_indices[column, : len(values)] = torch.nonzero(self.column_indices == column)[:, 0]
        sorted_values, order = padded_values.sort()
        self.sorted_values = nn.Buffer(sorted_values, persistent=False)
        self.flag_indices = nn.Buffer(flag_indices.gather(1, order), persistent=False)

    def forward(self, numbers: Tensor) -> Tensor:
        x = numbers.gather(1, self.column_indices.expand(numbers.size(0), -1))
        return x.eq_(self.values).mul_(self.SCALE)  # in-place operations take a third of the time

    def apply_weight(self, numbers: Tensor, weight: Tensor) -> Tensor:
        """Return `self(numbers) @ weight.T`, by binary search if there are many flags. ONNX has no such operator."""
        if self.training or self.output_size < MIN_FLAGS_FOR_LOOKUP or torch.compiler.is_exporting():
            return linear(self(numbers).to(weight.dtype), weight)
        numbers = numbers.T.contiguous()  # (columns, batch)
        matches = torch.searchsorted(self.sorted_values, numbers).clamp_max(self.sorted_values.size(1) - 1)
        flags = (self.sorted_values.gather(1, matches) == numbers).to(weight.dtype) * self.SCALE
        flag_indices = self.flag_indices.gather(1, matches).T  # (batch, columns)
        return embedding_bag(flag_indices, weight.T.contiguous(), mode="sum", per_sample_weights=flags.T)


class LinearExtrapolation(nn.Module):
    """A linear correction to a numeric target for values outside the training range: (batch, 1).

    The bin encodings saturate there. The correction grows up to a distance of (maximum − minimum) from the range.
    """

    MAX_COLUMNS, MAX_FIT_ROWS = 256, 20_000
    MIN_ROWS_PER_COLUMN = 8
    RIDGE = 1e-3  # distributes a slope over collinear columns
    MIN_T_STATISTIC = 3  # a slope within this many standard errors of zero is dropped

    def __init__(self, columns: Columns) -> None:
        super().__init__()
        self.bounds = nn.Buffer(get_column_bounds(columns), persistent=False)
        max_distance = self.bounds[1] - self.bounds[0]
        for name, (_, feature_slice) in columns.layout.items():
            if columns.kinds[name] == "date":  # extrapolate the timestamp, but not the cyclic features after it
                max_distance[feature_slice][1:] = 0
        self.max_distance = nn.Buffer(max_distance, persistent=False)
        self.slopes = nn.Buffer(torch.zeros_like(self.bounds))  # (2, columns): below and above the range

    @staticmethod
    def is_supported(columns: Columns, target: Target) -> bool:
        """Return whether the target and at least one column are numeric."""
        return bool(columns.edges) and target.is_numeric

    def fit(self, numbers: Tensor, targets: Tensor) -> None:
        """Fit a ridge regression with a hinge at each column's median, and shrink the insignificant slopes."""
        self.slopes.zero_()
        numbers = numbers.nan_to_num(0)
        targets = targets.double() - targets.double().mean()
        # Select the columns that correlate most with the target.
        centered = numbers - numbers.mean(0)
        correlations = (targets.float() @ centered / centered.norm(dim=0)).nan_to_num(0).abs()
        column_count = min(self.MAX_COLUMNS, max(1, len(numbers) // self.MIN_ROWS_PER_COLUMN))
        selected = correlations.argsort(descending=True, stable=True)[:column_count]
        numbers = numbers[:, selected].double()
        hinges = torch.cat([numbers.clamp_max(0), numbers.clamp_min(0)], 1)  # (rows, 2 × columns)
        std, mean = torch.std_mean(hinges, 0, correction=0)
        std = std.where(std > 1e-30, torch.inf)
        hinges = (hinges - mean) / std
        gram = hinges.T @ hinges
        inverse = (gram + self.RIDGE * len(hinges) * torch.eye(len(gram))).inverse()
        slopes = inverse @ (targets @ hinges)
        residual_variance = (targets - hinges @ slopes).square().sum() / max(1, len(hinges) - len(gram) - 1)
        slope_variances = residual_variance * (inverse @ gram @ inverse).diagonal()
        shrinkage = (1 - self.MIN_T_STATISTIC**2 * slope_variances / slopes.square()).nan_to_num(0).clamp(0, 1)
        self.slopes[:, selected] = (shrinkage * slopes / std).view(2, -1).to(self.slopes.dtype)

    def forward(self, numbers: Tensor) -> Tensor:
        x = fill_missing(numbers)
        excess = (x - x.clamp(self.bounds[0], self.bounds[1])).clamp(-self.max_distance, self.max_distance)
        return (excess * torch.where(excess < 0, self.slopes[0], self.slopes[1])).sum(1, keepdim=True)


class MultiTargetExtrapolation(nn.ModuleList):
    """A `LinearExtrapolation` for each of several numeric targets: (batch, targets)."""

    MAX_FIT_ROWS = LinearExtrapolation.MAX_FIT_ROWS

    def fit(self, numbers: Tensor, targets: Tensor) -> None:
        for layer, column in zip(self, targets.T, strict=True):
            cast(LinearExtrapolation, layer).fit(numbers, column)

    def forward(self, numbers: Tensor) -> Tensor:
        return torch.cat([layer(numbers) for layer in self], 1)


def create_extrapolation(columns: Columns, target: Target) -> LinearExtrapolation | MultiTargetExtrapolation:
    """Return the extrapolation layer for a numeric `target`."""
    layers = [LinearExtrapolation(columns) for _ in range(target.output_size)]
    return layers[0] if len(layers) == 1 else MultiTargetExtrapolation(layers)
