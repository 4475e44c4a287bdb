"""Finding the columns in which later data is expected to have new values: dates, counters and IDs."""

import re

import numpy as np

from zoo.evaluation.drift_histograms import UNSEEN, Signal
from zoo.preprocessing.features.column_types import ID_NAME_PATTERN, MIN_VALUE_COUNT

MIN_CORRELATION = 0.995  # of a counter with the time or the row number
MAX_RELATIVE_DISORDER = 0.2  # 1 for shuffled values, and 0 for sorted ones
MAX_ID_CATEGORIES = 100  # an ID with fewer values, such as a store's, is an ordinary category
# These are matched against a name in lower case, with spaces between its words.
CALENDAR_UNITS = "year|yr|quarter|season|month|mnth|week|period"
CALENDAR_NAME_PATTERN = re.compile(rf"\b({CALENDAR_UNITS}|day|date|time|timestamp|epoch)\b")
COUNTER_NAME_PATTERN = re.compile(r"\b(id|key|index|number|num|no|nr|seq|sequence|serial|batch|timestamp)$")


def is_sequential(signal: Signal, time_axes: list[np.ndarray]) -> bool:
    """Return whether a column is a counter, an ID or a part of a date.

    Args:
        signal: The column's training values, in the order of the file.
        time_axes: The same rows' values in each date column.
    """
    words = re.sub(r"[\W_\d]+|(?<=[a-z])(?=[A-Z])", " ", signal.name).strip().lower()
    if re.fullmatch(CALENDAR_UNITS, words):
        return True
    is_numeric = signal.categories is None
    is_present = np.isfinite(signal.values) & (is_numeric or signal.values != UNSEEN)
    values = signal.values[is_present]
    if ID_NAME_PATTERN.search(signal.name) and not is_numeric:
        is_sparse = len(values) < 0.9 * np.isfinite(signal.values).sum()  # many IDs occur only once
        if is_sparse or len(signal.categories or ()) > MAX_ID_CATEGORIES:
            return True
    if len(values) < MIN_VALUE_COUNT or values.min() == values.max():
        return False
    time_axes = [times[is_present] for times in time_axes]
    has_counter_name = COUNTER_NAME_PATTERN.search(words) is not None
    if is_numeric:
        is_integer = np.allclose(values, values.round(), rtol=0, atol=1e-3)
        distinct_fraction = len(np.unique(values)) / len(values)
        # A table may be sorted by a measurement, so only integers with many values count as row numbers.
        row_numbers = [np.flatnonzero(is_present)] if is_integer and distinct_fraction > 0.1 else []
        if any(_is_linear(values, axis) for axis in (*time_axes, *row_numbers)):
            return True
        if has_counter_name and is_integer and distinct_fraction > 0.9:
            return True
    if not (has_counter_name or CALENDAR_NAME_PATTERN.search(words)):
        return False
    orderings = [values, *(values[np.argsort(times, kind="stable")] for times in time_axes)]
    return min(_compute_disorder(ordered, is_numeric) for ordered in orderings) < MAX_RELATIVE_DISORDER


def _is_linear(values: np.ndarray, axis: np.ndarray) -> bool:
    values, axis = values[np.isfinite(axis)], axis[np.isfinite(axis)]
    if len(values) < MIN_VALUE_COUNT or not (np.ptp(values) and np.ptp(axis)):
        return False
    return bool(abs(np.corrcoef(values, axis)[0, 1]) > MIN_CORRELATION)


def _compute_disorder(values: np.ndarray, is_numeric: bool) -> float:
    """Return how often adjacent categories differ, or numbers move against their trend, relative to shuffled rows."""
    change_probability = 1 - ((np.unique_counts(values).counts / len(values)) ** 2).sum()
    steps = np.diff(values)
    change_fraction = 2 * min(np.mean(steps < 0), np.mean(steps > 0)) if is_numeric else np.mean(steps != 0)
    return float(change_fraction / change_probability)
