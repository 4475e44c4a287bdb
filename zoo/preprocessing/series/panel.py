"""All series on one regular grid, and the windows around its origins.

An origin is the position in the grid of the first step to forecast. Its history is everything before it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from zoo.readers.parsing.frequency import Frequency


@dataclass(frozen=True)
class Panel:
    """The series, concatenated. Each runs from its first value to one horizon after its last. NaN is missing."""

    channels: np.ndarray  # (positions, 1 + covariates): the target, then the covariates that change over time
    times: np.ndarray  # (positions,)
    steps: np.ndarray  # (positions,): step numbers, which are comparable between series
    rows: np.ndarray  # (positions,): the index of the source row, or -1
    series: np.ndarray  # (positions,): the index of the series
    statistics: np.ndarray  # (positions, 2): see `compute_statistics`
    starts: np.ndarray  # (series,): the position of the first value
    ends: np.ndarray  # (series,): the position after the last value
    static: np.ndarray  # (series, static inputs)

    @classmethod
    def from_rows(
        cls,
        codes: np.ndarray,
        times: np.ndarray,
        channels: np.ndarray,
        static: np.ndarray,
        frequency: Frequency,
        horizon: int,
        season: int,
    ) -> Self:
        """Arrange rows by their series `codes` and `times`. A series with no target value is omitted."""
        steps = frequency.to_steps(times)[0]
        order = np.lexsort((steps, codes))
        observed = order.compress(~np.isnan(channels[:, 0].take(order)))
        kept_codes, first_indices, counts = np.unique(codes.take(observed), return_index=True, return_counts=True)
        first_rows, last_rows = observed.take(first_indices), observed.take(first_indices + counts - 1)
        lengths = steps.take(last_rows) - steps.take(first_rows) + 1
        starts = np.append(0, (lengths + horizon).cumsum()[:-1])
        series = np.repeat(np.arange(len(starts)), lengths + horizon)
        offsets = np.arange(len(series)) - starts.take(series)

        kept_rows = np.flatnonzero(np.isin(codes, kept_codes))
        row_series = kept_codes.searchsorted(codes.take(kept_rows))
        row_offsets = steps.take(kept_rows) - steps.take(first_rows).take(row_series)
        is_inside = (row_offsets >= 0) & (row_offsets < lengths.take(row_series) + horizon)
        rows = np.full(len(series), -1)
        rows[(starts.take(row_series) + row_offsets)[is_inside]] = kept_rows[is_inside]
        grid = np.where(rows[:, None] >= 0, channels.take(rows, 0), np.nan).astype(np.float32)
        grid_times = frequency.add_steps(times.take(last_rows).take(series), offsets - lengths.take(series) + 1)
        statistics = np.concatenate([compute_statistics(values, season) for values in np.split(grid[:, 0], starts[1:])])
        grid_steps = steps.take(first_rows).take(series) + offsets
        first_static = _get_first_values(static.take(observed, 0), first_indices)
        return cls(grid, grid_times, grid_steps, rows, series, statistics, starts, starts + lengths, first_static)

    def get_history(self, origins: np.ndarray, length: int) -> np.ndarray:
        """Return the `length` steps before each origin, with NaN before the series: (origins, length, channels)."""
        positions = origins[:, None] + np.arange(-length, 0)
        history = self.channels.take(positions, 0, mode="clip")
        history[positions < self.starts.take(self.series.take(origins))[:, None]] = np.nan
        return history

    def get_targets(self, origins: np.ndarray, horizon: int, stop_step: float = np.inf) -> np.ndarray:
        """Return the values from each origin on, with NaN from the step number `stop_step`: (origins, horizon)."""
        positions = origins[:, None] + np.arange(horizon)
        return np.where(self.steps.take(positions) < stop_step, self.channels[:, 0][positions], np.float32(np.nan))

    def find_origins(self, context_length: int, horizon: int) -> np.ndarray:
        """Return the origins that have a value in their last `context_length` steps, and one in their horizon."""
        counts = np.append(0, ~np.isnan(self.channels[:, 0])).cumsum()  # of the values before each position
        origins = np.flatnonzero(np.arange(len(self.series)) < self.ends.take(self.series))
        context_starts = np.maximum(origins - context_length, self.starts.take(self.series.take(origins)))
        before, current, after = counts.take(context_starts), counts.take(origins), counts.take(origins + horizon)
        return origins[(before < current) & (current < after)]


@dataclass(frozen=True)
class WindowArray:
    """One window for each of `origins`. They overlap, so a batch of them is computed only when it is indexed."""

    compute_windows: Callable[[np.ndarray], np.ndarray]
    origins: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.compute_windows(self.origins[rows])


def compute_statistics(values: np.ndarray, season: int) -> np.ndarray:
    """Return two statistics of the values before each position: the scale of MASE, and 1 if none is negative.

    The scale is the mean absolute seasonal difference. Where that is undefined or 0, it is the mean absolute
    difference between steps, or else a tenth of the mean absolute value, or else 1.
    """
    scales = np.ones(len(values))
    for lag, terms in ((0, values / 10), (1, np.diff(values)), (season, values[season:] - values[:-season])):
        means = np.nancumsum(abs(terms[:-1]), dtype=float) / np.maximum(1, np.cumsum(~np.isnan(terms[:-1])))
        scales[lag + 1 :] = np.where(means > 0, means, scales[lag + 1 :])
    return np.stack([scales, np.append(True, np.cumsum(values[:-1] < 0) == 0)], 1).astype(np.float32)


def _get_first_values(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return each column's first value that is not NaN in each segment of rows, or 0 if there is none."""
    if not values.shape[1]:
        return values[: len(starts)]
    indices = np.where(np.isnan(values), len(values), np.arange(len(values), dtype=np.int32)[:, None])
    padded = np.append(values, np.zeros_like(values[:1]), 0)
    return np.take_along_axis(padded, np.minimum.reduceat(indices, starts), 0)
