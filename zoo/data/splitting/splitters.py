"""Splitters in the style of scikit-learn's cross-validators, which yield arrays of row indices."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from zoo.errors import ZooError
from zoo.utils.formatting import format_count

DEFAULT_FRACTION = 0.1
DEFAULT_MAX_SIZE = 5000
MAX_CANDIDATES = 1_000_000
MIN_CANDIDATE_GROUPS = 1000

HeldOutIndices = dict[str, np.ndarray]  # ascending row indices, by split name


@dataclass(frozen=True)
class SplitInputs:
    """The row attributes that a splitter may use. Each array but `indices` has one value per dataset row."""

    indices: np.ndarray  # the rows to split, in ascending order
    groups: np.ndarray  # int64, equal for rows that must stay in one split
    strata: np.ndarray  # class codes, or bins of the target


class Splitter(ABC):
    """A strategy that holds rows out of training, once or once per fold."""

    @abstractmethod
    def split(self, inputs: SplitInputs) -> Iterator[HeldOutIndices]:
        """Yield the held-out row indices of each fold. All other rows are that fold's training set."""


@dataclass(frozen=True)
class StratifiedGroupHoldOut(Splitter):
    """Holds out about `sizes[name]` rows for each split name, in whole groups and in the strata's proportions.

    Every stratum keeps at least one group for training.
    """

    sizes: dict[str, int]
    seed: int

    def split(self, inputs: SplitInputs) -> Iterator[HeldOutIndices]:
        indices = subsample_candidates(inputs.groups, inputs.indices, sum(self.sizes.values()), self.seed)
        strata = inputs.strata[indices]
        order, row_groups, group_sizes, group_strata = _shuffle_groups(inputs.groups[indices], strata, self.seed)

        # Reserve each stratum's last group for training.
        is_reserved = np.zeros(len(order), bool)
        reverse_order: np.ndarray = order[::-1]
        _, last_indices = np.unique(group_strata[reverse_order], return_index=True)
        is_reserved[reverse_order[last_indices]] = True
        # A stratum may occur only in groups whose first row is of another stratum.
        uncovered_rows = np.flatnonzero(~np.isin(strata, strata[is_reserved[row_groups]]))
        is_reserved[row_groups[uncovered_rows[np.unique(strata[uncovered_rows], return_index=True)[1]]]] = True

        available = order[~is_reserved[order]]
        held_out = {}
        for name, size in self.sizes.items():
            if not len(available):
                raise ZooError(
                    f"There are too few distinct samples to split a {name} set from {len(indices):,} rows.\n"
                    f"Add data, or set `data.{name}_fraction=0`"
                )
            candidates = available[group_sizes[available] <= max(size, group_sizes[available].min())]
            selected = candidates[: max(1, np.searchsorted(group_sizes[candidates].cumsum(), size, "right"))]
            held_out[name] = indices[np.isin(row_groups, selected)]
            available = available[~np.isin(available, selected)]
        yield held_out


@dataclass(frozen=True)
class StratifiedGroupKFold(Splitter):
    """Holds out each of `fold_count` stratified folds as "test". Folds have similar sizes and whole groups."""

    fold_count: int
    seed: int

    def split(self, inputs: SplitInputs) -> Iterator[HeldOutIndices]:
        indices = inputs.indices
        order, row_groups, group_sizes, _ = _shuffle_groups(inputs.groups[indices], inputs.strata[indices], self.seed)
        midpoints = group_sizes[order].cumsum() - group_sizes[order] / 2
        group_folds = np.empty(len(order), np.int64)
        group_folds[order] = midpoints * self.fold_count // len(indices)
        for fold in range(self.fold_count):
            yield {"test": indices[group_folds[row_groups] == fold]}


def split_latest_rows(times: np.ndarray, indices: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    """Return about `sizes[0]` of the latest `indices`, then about `sizes[1]` of those before them, and so on.

    Rows with equal times stay together. Those with the earliest time or with none are never returned.
    """
    remaining = indices.compress(~np.isnan(times.take(indices)))
    periods = []
    for size in sizes:
        remaining_times = times.take(remaining)
        if not len(candidates := np.sort(remaining_times[remaining_times > remaining_times.min(initial=np.inf)])):
            raise ZooError(
                f"`data.time` has too few distinct values to hold out {format_count(len(sizes), 'period')}. "
                "For a shuffled split, set `data.time=none`"
            )
        is_selected = remaining_times >= candidates[-min(size, len(candidates))]
        periods.append(remaining[is_selected])
        remaining = remaining[~is_selected]
    return periods


def compute_held_out_size(row_count: int, fraction: float | None) -> int:
    """Return the number of rows to hold out. A `fraction` of None means a tenth, up to DEFAULT_MAX_SIZE."""
    if fraction is None:
        return min(compute_held_out_size(row_count, DEFAULT_FRACTION), DEFAULT_MAX_SIZE)
    return max(1, round(row_count * fraction)) if fraction else 0


def subsample_candidates(groups: np.ndarray, indices: np.ndarray, held_out_count: int, seed: int) -> np.ndarray:
    """Return `indices`, or random whole groups of them if there are millions: splitting takes 100 bytes per row."""
    if (factor := len(indices) // max(MAX_CANDIDATES, 2 * held_out_count)) < 2:
        return indices
    hashes = groups[indices].view(np.uint64)
    hashes *= np.random.default_rng(seed).integers(2**63, dtype=np.uint64) | np.uint64(1)
    hashes >>= np.uint64(32)
    sample = indices[hashes < 2**32 // factor]
    is_sufficient = len(sample) > 1.5 * held_out_count and len(np.unique(groups[sample])) >= MIN_CANDIDATE_GROUPS
    return sample if is_sufficient else indices


def _shuffle_groups(groups: np.ndarray, strata: np.ndarray, seed: int) -> tuple[np.ndarray, ...]:
    """Shuffle the groups so that every slice of their order is a stratified sample.

    Returns:
        The shuffled group numbers, each row's group number, each group's size, and each group's stratum, which is
        that of its first row.
    """
    rng = np.random.default_rng(seed)
    _, row_groups, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    first_rows = np.full(len(group_sizes), len(groups))
    np.minimum.at(first_rows, row_groups, np.arange(len(groups)))
    group_strata = strata[first_rows].astype(np.min_scalar_type(strata.max()))  # small integers sort in linear time

    # Sort the groups by stratum, and randomly within each stratum.
    order = rng.random(len(groups))[first_rows].argsort()
    order = order[group_strata[order].argsort(kind="stable")]

    # Spread each stratum's groups evenly from 0 to 1, and interleave the strata by that position.
    is_stratum_start = np.append(True, group_strata[order][1:] != group_strata[order][:-1])
    stratum_indices = is_stratum_start.cumsum() - 1
    sizes = group_sizes[order]
    offsets = sizes.cumsum() - sizes
    offsets -= offsets[is_stratum_start][stratum_indices]
    jitter = rng.random(is_stratum_start.sum())[stratum_indices]
    positions = (offsets + jitter) / np.bincount(stratum_indices, sizes)[stratum_indices]
    return order[positions.argsort(kind="stable")], row_groups, group_sizes, group_strata
