"""The other columns of a table of series, as standardized numbers."""

import numpy as np

from zoo.preprocessing.features.columns import Columns
from zoo.readers import Table

MAX_DYNAMIC_CATEGORIES, MAX_STATIC_CATEGORIES = 12, 64  # per column; rarer ones are all zeros
MAX_Z_SCORE = 8


def find_static_columns(columns: Columns, table: Table, codes: np.ndarray) -> list[str]:
    """Return the columns that differ between series, but not within one. `codes` holds each row's series."""
    arrays, names = columns.encode(table).arrays, []
    order = np.argsort(codes, kind="stable")
    for name, (key, span) in columns.layout.items():
        values = arrays[key][order][:, span.start]
        is_present = table.get_text(name).take(order).to_numpy(zero_copy_only=False) != ""
        is_present &= ~np.isnan(values)
        changes, is_same_series = np.diff(values[is_present]), np.diff(codes.take(order)[is_present]) == 0
        if changes.any() and not changes[is_same_series].any():
            names.append(name)
    return names


def count_inputs(columns: Columns | None, static_names: list[str], is_static: bool) -> int:
    """Return the width of the static or the dynamic result of `encode_covariates`."""
    if columns is None:
        return 0
    max_categories = MAX_STATIC_CATEGORIES if is_static else MAX_DYNAMIC_CATEGORIES
    return sum(
        span.stop - span.start if key == "numbers" else min(len(columns.categories[name]), max_categories)
        for name, (key, span) in columns.layout.items()
        if (name in static_names) == is_static
    )


def encode_covariates(
    columns: Columns | None, static_names: list[str], table: Table
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the dynamic and the static inputs of each row, with NaN for missing values, and the drift counts."""
    dynamic, static = ([np.empty((len(table), 0), np.float32)] for _ in range(2))
    if columns is None:
        return dynamic[0], static[0], np.zeros(0, np.int64)
    encoded, rows = columns.encode(table), np.arange(len(table))
    numbers, codes = encoded.arrays["numbers"][rows], encoded.arrays["codes"][rows]
    for name, (key, span) in columns.layout.items():
        if key == "numbers":
            ranges = zip(columns.quantile_ranges[span], columns.edges[span], strict=True)
            scales = [(high - low or edges[-1] - edges[0] or 4) / 4 for (low, high), edges in ranges]
            values = (numbers[:, span] / scales).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        else:
            max_categories = MAX_STATIC_CATEGORIES if name in static_names else MAX_DYNAMIC_CATEGORIES
            values = codes[:, span] == 1 + np.arange(min(len(columns.categories[name]), max_categories))
        (static if name in static_names else dynamic).append(values.astype(np.float32))
    return np.concatenate(dynamic, 1), np.concatenate(static, 1), encoded.drift_counts
