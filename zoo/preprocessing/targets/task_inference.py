"""Inference of the task and the target type from a table."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from zoo.errors import ZooError
from zoo.preprocessing.features.column_types import is_numeric
from zoo.preprocessing.targets.base import Target
from zoo.preprocessing.targets.classes import ClassTarget
from zoo.preprocessing.targets.labels import MultiLabelTarget, is_list_column
from zoo.preprocessing.targets.multi_numeric import MultiNumericTarget
from zoo.preprocessing.targets.numeric import NumericTarget
from zoo.readers import Table
from zoo.utils.log import log_info

Task = Literal["classes", "multilabel", "regression"]
MAX_INTEGER_CLASSES = 10
CLASS_NAME_PATTERN = re.compile(r"(?i)(label|class|category|topic|intent|type)s?[\W_]?(id|code|idx)?$")


def infer_target(table: Table, columns: Sequence[str], task: Task | None, separator: str | None) -> Target:
    """Return the unfitted target for `columns`. If `task` is None, it is inferred from their values."""
    if len(columns) > 1 and not separator and (task == "regression" or (not task and _are_numbers(table, columns))):
        return replace(MultiNumericTarget.infer(table, columns), column_names=list(columns))
    if len(columns) > 1 or separator:
        if task not in (None, "multilabel"):
            raise ZooError(f"`data.task={task}` takes one target column, with one value per row.")
        task = "multilabel"
    task = task or _infer_task(table, columns[0])
    target: Target
    if task == "multilabel":
        target = MultiLabelTarget.infer(table, columns, separator)
    else:
        target = (ClassTarget if task == "classes" else NumericTarget).infer(table, columns[0])
    return replace(target, column_names=list(columns))


def _are_numbers(table: Table, columns: Sequence[str]) -> bool:
    """Return whether several target columns are numbers, and not the 0 or 1 of a label each."""
    if not all(is_numeric(table, name) for name in columns):
        return False
    values, _ = MultiNumericTarget.infer(table, columns).read_values(table, columns)
    return not np.isin(values[~np.isnan(values)], (0, 1)).all()


def _infer_task(table: Table, name: str) -> Task:
    if not is_numeric(table, name):
        return "multilabel" if is_list_column(table, name) else "classes"
    if table.is_categorical(name):
        return "classes"
    values, is_missing = NumericTarget.infer(table, name).read_values(table, [name])
    distinct = np.unique(values[~is_missing])
    if len(distinct) <= 2:
        return "classes"
    if (distinct != distinct.round()).any():
        return "regression"
    task: Task = "classes" if _are_class_codes(distinct, len(values), name) else "regression"
    if len(distinct) <= 1000:
        other_task = "regression" if task == "classes" else "classes"
        evidence = f"{name!r} has {len(distinct)} integer values from {distinct[0]:g} to {distinct[-1]:g}"
        log_info("Task", f"{task}, as {evidence}. To override: `data.task={other_task}`")
    return task


def _are_class_codes(distinct: np.ndarray, row_count: int, name: str) -> bool:
    """Return whether integers look like class codes: dense, evenly spaced, or with equally many digits."""
    is_dense = np.ptp(distinct) < max(20, 2 * len(distinct))
    is_regular = len(set(np.diff(distinct))) == 1 or len({len(f"{value:.0f}") for value in distinct}) == 1
    if len(distinct) <= MAX_INTEGER_CLASSES:
        return bool(is_dense or is_regular)
    # Integers from 0 to 40 may be classes or counts, so they are classes only if the column name suggests it.
    return bool(CLASS_NAME_PATTERN.search(name) and (is_dense or is_regular) and row_count >= 2 * len(distinct))
