"""Occlusion of a table's columns. A wide table takes O(log(column count)) forward passes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from zoo.preprocessing.features.base import Occlusion
from zoo.readers import Table

MAX_EXHAUSTIVE_COLUMNS = 256
GROUP_COUNT = 64  # in each round of the search
BRANCH_COUNT = 4  # subgroups of each selected group


def occlude_columns(
    table: Table,
    arrays: dict[str, np.ndarray],
    layout: dict[str, tuple[str, slice]],
    replacements: dict[str, np.ndarray],
) -> Iterator[Occlusion]:
    """Yield an occlusion of each column or, in a wide table, of each row's most influential ones.

    The search occludes groups of columns, and subdivides those with the largest effects in either
    direction. `replacements` has the values that replace each column: (copies, column's inputs).
    """
    names = list(layout)
    copy_count = len(replacements[names[0]])
    # For each array: the column index of each of its inputs, and their replacement values.
    column_indices: dict[str, Any] = {}
    values: dict[str, Any] = {}
    for key in dict.fromkeys(key for key, _ in layout.values()):
        indices = [index for index, name in enumerate(names) if layout[name][0] == key]
        blocks = [replacements[names[index]] for index in indices]
        column_indices[key] = np.repeat(indices, [block.shape[1] for block in blocks])
        values[key] = np.hstack(blocks).astype(arrays[key].dtype)

    def replace_group(rows: np.ndarray, offsets: np.ndarray, stride: int) -> dict:
        """Return copies of `rows`, replacing the columns for which `index % stride == offsets[row]`."""
        occluded = {}
        for key, indices in column_indices.items():
            mask: Any = indices % stride == offsets.take(rows).reshape(-1, 1, 1)  # (rows, 1, inputs)
            original: Any = arrays[key].take(rows, 0)
            occluded[key] = np.where(mask, values[key], original[:, None]).reshape(-1, len(indices))
        return occluded

    rows = np.arange(len(table))
    stride = len(names) if len(names) <= MAX_EXHAUSTIVE_COLUMNS else GROUP_COUNT
    groups: np.ndarray = np.arange(stride)[:, None].repeat(len(rows), 1)  # offsets: (groups, rows)
    while stride < len(names):
        effects: list[np.ndarray] = []
        for offsets in groups:
            yield Occlusion(rows, [], replace_group(rows, offsets, stride), copy_count, effects.append)
        ranked: np.ndarray = np.take_along_axis(groups, np.argsort(effects, 0), 0)
        count_per_sign = GROUP_COUNT // BRANCH_COUNT // 2
        selected = np.vstack([ranked[:count_per_sign], ranked[-count_per_sign:]])
        groups = np.vstack([selected + branch * stride for branch in range(BRANCH_COUNT)])
        stride *= BRANCH_COUNT
    for offsets in groups:
        if len(valid_rows := np.flatnonzero(offsets < len(names))):  # larger offsets are out of range
            labels = [_format_cell(table, names[offsets[row]], row) for row in valid_rows.tolist()]
            yield Occlusion(valid_rows, labels, replace_group(valid_rows, offsets, stride), copy_count)


def _format_cell(table: Table, name: str, row: int) -> str:
    return f"{name} = {table.get_text(name)[row].as_py().strip() or 'missing'}"
