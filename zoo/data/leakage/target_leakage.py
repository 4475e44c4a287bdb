"""Detection of target leakage: input columns that determine the target."""

import numpy as np

from zoo.utils.formatting import format_list

MIN_ROWS, MAX_ROWS = 40, 10_000
MAX_ERROR_RATIO = 0.02  # a column leaks if it leaves less than this fraction of the baseline error


def find_target_leakage(columns: dict[str, np.ndarray], targets: np.ndarray, is_regression: bool) -> list[str]:
    """Return a message for each suspected leak. `columns` hold numbers (floats) or category codes (integers)."""
    if len(targets) < MIN_ROWS:
        return []
    rows = np.random.default_rng(0).permutation(len(targets))[:MAX_ROWS]
    columns = {name: column[rows] for name, column in columns.items()}
    targets = targets[rows]
    baseline_error = _compute_neighbor_error(targets, is_regression)
    messages = [
        f"{name!r} alone nearly determines the target"
        for name, column in columns.items()
        if _compute_neighbor_error(targets[column.argsort(kind="stable")], is_regression)
        < MAX_ERROR_RATIO * baseline_error
    ]
    if is_regression and not messages and (names := _find_linear_terms(columns, targets)):
        return [f"the target is a weighted sum of {format_list(map(repr, names))}"]
    return messages


def _compute_neighbor_error(targets: np.ndarray, is_regression: bool) -> float:
    """Return the error of predicting each target from the previous one."""
    if is_regression:
        return float(np.mean(np.diff(targets) ** 2))
    # Even a perfect order has one change between each class and the next.
    return max(0, int((np.diff(targets) != 0).sum()) - len(np.unique(targets)) + 1) / len(targets)


def _find_linear_terms(columns: dict[str, np.ndarray], targets: np.ndarray) -> list[str]:
    """Return the names of the numeric columns of which `targets` is an exact linear combination, if it is one."""
    numeric = {name: np.nan_to_num(column) for name, column in columns.items() if column.dtype.kind == "f"}
    numeric = {name: column for name, column in numeric.items() if column.std() > 0}
    if not 0 < len(numeric) < min(200, len(targets) / 5):
        return []
    inputs = np.stack([(column - column.mean()) / column.std() for column in numeric.values()], 1)
    targets = (targets - targets.mean()) / targets.std()
    weights = np.linalg.lstsq(inputs, targets)[0]
    if np.mean((inputs @ weights - targets) ** 2) > 1e-6:
        return []
    return [name for name, weight in zip(numeric, weights, strict=True) if abs(weight) > 1e-3]
