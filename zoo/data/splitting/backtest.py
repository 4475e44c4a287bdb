"""The plan and the results of a backtest: periods of rows, each predicted by a model of the rows before it."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from zoo.data.raw_dataset import RawDataset
from zoo.data.splitting import splitters
from zoo.errors import ZooError

MAX_ROWS_FOR_TWO_PERIODS = 1000  # with more rows, "val" and "test" have one period each
HELD_OUT_GROUP_FRACTION = 0.2  # of the groups that have rows both before and in a period


@dataclass(frozen=True, eq=False)
class Backtest:
    """The scored rows of each period and, once its models are trained, their predictions. It holds no input values."""

    origins: list[float]  # the time at which each period starts, in ascending order
    split_names: list[str]  # "val" or "test", for each period
    train_sizes: list[int]  # the number of rows before each origin
    rows: np.ndarray  # the indices of the scored rows, in ascending order. The other arrays have one entry for each
    periods: np.ndarray  # indices into the lists above
    is_seen: np.ndarray  # whether an identical input precedes the origin
    predictions: np.ndarray | None = None  # probabilities, or numbers in the target's units: (rows, outputs)
    val_scores: dict[str, float] = field(default_factory=dict)
    val_intervals: list[dict[str, Any]] = field(default_factory=list)  # prediction intervals that "test" did not fit
    importance: dict[str, float] = field(default_factory=dict)  # of each column, in the last period

    def select_split(self, split_name: str) -> Self:
        """Return a copy with only the rows of "val" or "test"."""
        mask = (np.array(self.split_names) == split_name).take(self.periods)
        arrays: Any = {name: value[mask] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **arrays)

    def get_period_rows(self, period: int) -> np.ndarray:
        """Return the indices of the rows that are scored in `period`."""
        return self.rows[self.periods == period]

    def get_train_mask(self, dataset: RawDataset, period: int) -> np.ndarray:
        """Return whether the model of `period` may train on each row of `dataset`."""
        return _get_train_mask(dataset, self.origins[period], self.get_period_rows(period))

    def to_dict(self) -> dict[str, Any]:
        """Return the fields with tensors in place of arrays, which `torch.load` accepts with `weights_only`."""
        return {name: torch.tensor(item) if isinstance(item, np.ndarray) else item for name, item in vars(self).items()}

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        """Return the backtest that `to_dict` serialized."""
        arrays: dict[str, Any] = {name: item.cpu().numpy() for name, item in state.items() if torch.is_tensor(item)}
        return cls(**state | arrays)


def compute_periods(times: np.ndarray, fractions: dict[str, float | None]) -> list[tuple[str, int]]:
    """Return the split name and the row count of each period, latest first. A fraction of None is a tenth per period.

    A small dataset gets two periods per split, because the score of a few rows in one period is noisy.
    """
    has_few_ties = np.unique_counts(times).counts.max() <= splitters.DEFAULT_FRACTION * len(times)
    count = 2 if len(times) <= MAX_ROWS_FOR_TWO_PERIODS and has_few_ties else 1
    return [
        (name, max(1, round(len(times) * (fraction / count if fraction else splitters.DEFAULT_FRACTION))))
        for name, fraction in fractions.items()
        for _ in range(count if fraction != 0 else 0)
    ]


def plan_backtest(
    dataset: RawDataset, indices: np.ndarray, periods: list[tuple[str, int]], seed: int, max_size: int | None = None
) -> Backtest:
    """Return a backtest without results.

    Args:
        indices: The rows that may be scored.
        periods: The split name and the row count of each period, latest first.
        max_size: The maximum number of scored rows per period. A longer period is subsampled.
    """
    assert dataset.times is not None
    rng = np.random.default_rng(seed)
    origins, train_sizes = [], []
    row_periods, is_seen = np.full(len(dataset), -1, np.int16), np.zeros(len(dataset), bool)
    period_rows = splitters.split_latest_rows(dataset.times, indices, [size for _, size in periods])
    for period, rows in enumerate(reversed(period_rows)):
        origins.append(origin := float(dataset.times.take(rows).min()))
        rows = rng.permutation(_select_held_out_groups(dataset, origin, rows, rng))[:max_size]
        is_train = _get_train_mask(dataset, origin, rows)
        if not is_train.any() or (dataset.target.is_numeric and not np.ptp(dataset.targets[is_train], 0).all()):
            raise ZooError(
                f"Too few distinct targets precede the latest rows of {dataset.time_column!r} to train a model on. "
                "Add earlier rows, or set `data.time=none`"
            )
        train_sizes.append(int(is_train.sum()))
        row_periods[rows], is_seen[rows] = period, np.isin(dataset.keys[rows], dataset.keys[is_train])
    rows = np.flatnonzero(row_periods >= 0)
    return Backtest(origins, [name for name, _ in periods[::-1]], train_sizes, rows, row_periods[rows], is_seen[rows])


def _select_held_out_groups(
    dataset: RawDataset, origin: float, rows: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return those of `rows` whose group starts after `origin`, or is among a random fraction of the other groups.

    Holding out every group in `rows` could leave nothing to train on.
    """
    if dataset.groups is None or dataset.times is None:
        return rows
    groups: np.ndarray = dataset.groups[rows]
    recurring = rng.permutation(np.intersect1d(groups, dataset.groups[dataset.times < origin]))
    return rows[~np.isin(groups, recurring[max(1, round(HELD_OUT_GROUP_FRACTION * len(recurring))) :])]


def _get_train_mask(dataset: RawDataset, origin: float, scored_rows: np.ndarray) -> np.ndarray:
    """Return whether each row precedes `origin`, and shares no group with `scored_rows`."""
    assert dataset.times is not None
    is_past = dataset.times < origin  # false for a missing time
    return is_past if dataset.groups is None else is_past & ~np.isin(dataset.groups, dataset.groups[scored_rows])
