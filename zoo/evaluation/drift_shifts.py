"""The shifts between two histograms: what moved, by how much, and whether that counts as drift."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from zoo.evaluation import drift_statistics as statistics
from zoo.evaluation.drift_histograms import Histogram, Signal
from zoo.utils.formatting import format_list

# Missing values and unseen categories need only this fraction of `min_size`, as the model has no information on them.
UNKNOWN_VALUE_FACTOR = 0.5
MEAN_SIZE_FACTOR = 0.4  # the fraction of normally distributed rows that a small shift moves, per standard deviation
MIN_MINORITY_FRACTION = 0.01  # of the rows, for a separate test of the values other than a dominant one
MAX_CHART_BARS = 10


class Bar(NamedTuple):
    """The fractions of the reference rows and of the new rows that have some values."""

    label: str
    reference: float
    new: float

    def __str__(self) -> str:
        return f"{self.label}: {self.reference:.1%} → {self.new:.1%}"


@dataclass(frozen=True)
class Shift:
    """The result of one test."""

    name: str  # of a column, or "prediction" or "embedding"
    measure: str
    is_input: bool
    p_value: float
    size: float  # the fraction of the rows that moved
    description: str
    bars: Sequence[Bar] = ()
    size_factor: float = 1.0  # multiplies `min_size`
    has_drifted: bool = False

    def to_dict(self) -> dict[str, Any]:
        names = "name", "measure", "is_input", "has_drifted", "size", "p_value", "description"
        return {name: getattr(self, name) for name in names}


def rank_shifts(shifts: Sequence[Shift], significance: float, min_size: float) -> list[Shift]:
    """Return the top shift of each column, of the embedding and of the prediction, with Bonferroni-adjusted p-values.

    Those that drifted come first, by size, with the inputs before the outputs that they move. The sizes of the others
    may be noise, so they are ordered by p-value.
    """

    def get_rank(shift: Shift) -> tuple:
        if shift.has_drifted:
            return 0, not shift.is_input, -shift.size
        return 1, shift.p_value, -shift.size

    judged = []
    for shift in shifts:
        is_significant = shift.p_value * len(shifts) < significance
        judged.append(replace(shift, has_drifted=is_significant and shift.size >= min_size * shift.size_factor))
    top_shifts: dict[tuple[str, bool], Shift] = {}
    for shift in sorted(judged, key=get_rank):
        top_shifts.setdefault((shift.name, shift.is_input), shift)
    return [replace(shift, p_value=min(1.0, shift.p_value * len(shifts))) for shift in top_shifts.values()]


def iter_histogram_shifts(signal: Signal, reference: Histogram, new: Histogram, is_input: bool) -> Iterator[Shift]:
    """Yield the tests of one signal's distribution, missing values and unseen categories."""
    counts = np.array([reference.counts, new.counts], int)  # (2, bins)
    totals = reference.row_count, new.row_count

    def compare_fractions(measure: str, counts: tuple[int, int], is_one_sided: bool) -> Shift:
        bar = Bar(measure, counts[0] / totals[0], counts[1] / totals[1])
        difference = statistics.compare_fractions(counts, totals, is_one_sided)
        return Shift(signal.name, measure, is_input, *difference, str(bar), [bar], UNKNOWN_VALUE_FACTOR)

    if counts.shape[1] > 1 and counts.sum(1).all():
        if reference.edges is None:
            yield _compare_categories(signal, counts, is_input)
        else:
            yield from _compare_numbers(signal, counts, reference.edges, is_input)
    if reference.missing_count or new.missing_count:
        yield compare_fractions("missing", (reference.missing_count, new.missing_count), False)
    if new.unseen_count:
        yield compare_fractions("unseen", (reference.unseen_count + reference.rare_count, new.unseen_count), True)


def _compare_categories(signal: Signal, counts: np.ndarray, is_input: bool) -> Shift:
    assert signal.categories is not None
    bin_count, fractions = counts.shape[1], counts / counts.sum(1, keepdims=True)
    changes = statistics.subtract_fractions(counts).round(9)
    indices = np.lexsort([-changes, -abs(changes)])[:MAX_CHART_BARS].tolist()
    labels = [format_list(filter(None, signal.categories[index::bin_count]), 2) for index in indices]
    bars = [Bar(label, *fractions[:, index].tolist()) for label, index in zip(labels, indices, strict=True) if label]
    return Shift(signal.name, signal.measure, is_input, *statistics.compare_categories(counts), str(bars[0]), bars)


def _compare_numbers(signal: Signal, counts: np.ndarray, edges: list[float], is_input: bool) -> Iterator[Shift]:
    yield _compare_bins(signal.name, signal.measure, counts, edges, is_input)
    # If most rows have one value, such as 0, a change of all the other values moves only few rows.
    mode = int(counts[0].argmax())
    if 0.5 < counts[0, mode] / counts[0].sum() <= 1 - MIN_MINORITY_FRACTION:
        minority_counts = counts * (np.arange(counts.shape[1]) != mode)
        if minority_counts[1].any():
            yield _compare_bins(signal.name, f"{signal.measure} except the mode", minority_counts, edges, is_input)


def _compare_bins(name: str, measure: str, counts: np.ndarray, edges: list[float], is_input: bool) -> Shift:
    fractions = counts / counts.sum(1, keepdims=True)

    def build_bar(start: int, stop: int) -> Bar:
        return Bar(_format_range(edges, start, stop), *fractions[:, start:stop].sum(1).tolist())

    largest = statistics.find_largest_change(counts)
    description = str(build_bar(largest.start, largest.stop)) if largest.stop > largest.start else "no change"
    levels = np.arange(1, MAX_CHART_BARS) / MAX_CHART_BARS
    stops = fractions.mean(0).cumsum().searchsorted(levels) + 1
    bounds = sorted({0, *stops.tolist(), largest.start, largest.stop, len(edges) + 1})
    bars = [bar for start, stop in pairwise(bounds) if (bar := build_bar(start, stop)).reference or bar.new]
    return Shift(name, measure, is_input, *statistics.compare_ordered_bins(counts), description, bars)


def _format_range(edges: list[float], start: int, stop: int) -> str:
    """Return the range of values in the bins from `start` to before `stop`."""
    low, high = (_format_edge(edges, index - 1) if 0 < index <= len(edges) else "" for index in (start, stop))
    if low and high:
        return f"{low} to {high}"
    return f"above {low}" if low else f"up to {high}" if high else "any value"


def _format_edge(edges: list[float], index: int) -> str:
    """Return an edge with as many decimals as tell it apart from its neighbors."""
    gap = min(np.diff(edges[max(0, index - 1) : index + 2]), default=abs(edges[index]) or 1)
    return f"{edges[index]:,.{int(np.clip(1 - np.floor(np.log10(gap)), 0, 12))}f}"
