"""The input features that all members of a tabular ensemble share. They have no trainable parameters."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from zoo.networks.tabular.column_layers import (
    PiecewiseLinearEncoding,
    WhitenedLogFeatures,
    get_category_offsets,
    get_column_bounds,
)
from zoo.preprocessing import Columns

FOURIER_FREQUENCIES = (0.5, 1, 1.6, 2.5, 4)
SOFT_CLIP_LIMIT = 3  # the asymptote of the scaled numbers


class TabularFeatures(NamedTuple):
    """The output of `TabularInputEncoder`."""

    dense: Tensor  # (batch, dense_size): scaled numbers, then whitened logarithms
    bins: Tensor  # (batch, numeric columns, bins + 1)
    fourier: Tensor  # (batch, numeric columns, 2 × frequencies + 1)
    category_indices: Tensor  # (batch, categorical columns): rows of the shared embedding table
    category_scales: Tensor  # (batch, categorical columns, 1)


class TabularInputEncoder(nn.Module):
    """Computes scaled numbers, piecewise linear and Fourier encodings, and category embedding indices."""

    MAX_FIT_ROWS = 50_000

    def __init__(self, columns: Columns, ratios: bool) -> None:
        super().__init__()
        self.bins = PiecewiseLinearEncoding(columns.edges)
        self.ratios = WhitenedLogFeatures(columns) if ratios and WhitenedLogFeatures.is_supported(columns) else None
        self.dense_size = len(columns.edges) * (2 if self.ratios else 1)
        offsets, category_count = get_category_offsets(columns)
        bin_scale = torch.tensor([len(edges) ** -0.5 for edges in columns.edges]).view(-1, 1)
        self.bounds = nn.Buffer(get_column_bounds(columns), persistent=False)
        self.bin_scale = nn.Buffer(bin_scale, persistent=False)
        self.frequencies = nn.Buffer(torch.tensor(FOURIER_FREQUENCIES), persistent=False)
        self.offsets = nn.Buffer(offsets, persistent=False)
        self.scale = nn.Buffer(torch.ones(len(columns.edges)))
        self.category_scale = nn.Buffer(torch.zeros(category_count, 1))

    def fit(self, numbers: Tensor) -> None:
        """Fit each column's scale, from its interquartile range and standard deviation, and the whitening."""
        if not numbers.size(1):
            return
        x = numbers.nan_to_num(0)
        lower, upper = x.sort(0).values[[len(x) // 4, 3 * len(x) // 4]]  # quartiles
        std = x.double().std(0).float()
        scale = torch.where(upper > lower, (upper - lower + std) / 2, 2 * std)
        self.scale.copy_(scale.where(scale > 1e-30, 1))
        if self.ratios:
            self.ratios.fit(numbers)

    def compute_category_fractions(self, codes: Tensor) -> Tensor:
        """Return the fraction of the rows that have each category: (categories, 1)."""
        counts = (codes + self.offsets).flatten().bincount(minlength=len(self.category_scale))
        return counts[:, None] / len(codes)

    def forward(self, numbers: Tensor, codes: Tensor) -> TabularFeatures:
        is_missing = numbers.isnan()
        x = numbers.masked_fill(is_missing, 0).clamp(self.bounds[0], self.bounds[1])  # (batch, columns)
        x = (x / self.scale).clamp(-100, 100)
        x = x * (1 + (x / SOFT_CLIP_LIMIT).square()).rsqrt()
        angles = x[..., None] * self.frequencies  # (batch, columns, frequencies)
        amplitudes = self.frequencies.rsqrt() / 3
        missing_flags = is_missing[..., None].to(angles.dtype)
        fourier = torch.cat([angles.sin() * amplitudes, (angles.cos() - 1) * amplitudes, missing_flags], 2)
        dense = torch.cat([x, self.ratios(numbers)], 1) if self.ratios else x
        indices = codes + self.offsets
        scales = self.category_scale[indices] if len(self.offsets) else indices  # empty without categories
        return TabularFeatures(dense, self.bins(numbers) * self.bin_scale, fourier, indices, scales)
