"""Converting a matrix, or a tuple of inputs, targets and optional sample weights, to a dict of columns."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from zoo.errors import ZooError
from zoo.readers.formats.frames import collect_frame, is_frame, list_frame_columns
from zoo.readers.table import fold_name

# The column names of a tuple's items, unless an option names them.
TEXT_COLUMN, TARGET_COLUMN, WEIGHT_COLUMN = "text", "y", "sample_weight"


def to_array(values: Any) -> Any:
    """Return a tensor or a sparse matrix as a NumPy array, and any other `values` unchanged."""
    if hasattr(type(values), "detach"):
        return values.detach().cpu().numpy()
    return values.toarray() if hasattr(type(values), "toarray") else values


def is_matrix(values: Any) -> bool:
    """Return whether `values` has one row of scalars per sample, as a 2-D array or a list of 1-D sequences does."""
    if isinstance(values, list):
        return bool(values) and isinstance(values[0], list | tuple | np.ndarray) and np.ndim(values[0]) == 1
    return getattr(values, "ndim", None) == 2 and not is_frame(values)


def split_matrix(matrix: Any) -> list[np.ndarray]:
    """Return the columns of `matrix`. Raise ZooError if its rows have different lengths."""
    if isinstance(matrix, list):
        if len(set(map(len, matrix))) > 1:
            raise ZooError("The rows of an array must have equal lengths.")
        if not isinstance(matrix[0], np.ndarray):  # objects, so that a string does not convert the numbers to text
            matrix = np.array(matrix, object)
    return list(np.ascontiguousarray(np.asarray(to_array(matrix)).T))


def frame_from_matrix(matrix: Any) -> dict[str, Any]:
    """Return the columns of `matrix`, named x0, x1 and so on."""
    return {f"x{index}": column for index, column in enumerate(split_matrix(matrix))}


def count_matrix_columns(names: Sequence[str]) -> int:
    """Return the number of leading `names` that `frame_from_matrix` would have given."""
    return next((index for index, name in enumerate(names) if name != f"x{index}"), len(names))


def infer_target_names(targets: Any) -> list[str]:
    """Return the column names for `targets`: those of a frame or a Series, or else y, or y0, y1 and so on."""
    if is_frame(targets):
        return [str(name) for name, _ in list_frame_columns(targets)]
    if is_matrix(targets) and (column_count := len(split_matrix(targets))) > 1:
        return [f"{TARGET_COLUMN}{index}" for index in range(column_count)]
    name = getattr(targets, "name", None)
    return [name if name and isinstance(name, str) else TARGET_COLUMN]


def frame_from_tuple(
    arrays: tuple, input_column: str | None, target_names: Sequence[str], weight_column: str | None
) -> dict[str, Any]:
    """Return `arrays`, which is (inputs, targets) or (inputs, targets, weights), as a dict of columns.

    The inputs are a frame, a matrix, or the texts or images of `input_column`. Rows are matched by position.
    """
    validate_tuple(arrays)
    inputs, targets, *weights = map(to_array, map(collect_frame, arrays))
    if is_frame(inputs):
        columns = list_frame_columns(inputs)
    else:
        columns = list(frame_from_matrix(inputs).items()) if is_matrix(inputs) else [(input_column, inputs)]
    names = list(target_names) or infer_target_names(targets)
    added = list(zip(names, _split_targets(targets, names), strict=True))
    added += [(weight_column or WEIGHT_COLUMN, values) for values in weights]
    frame = {str(TEXT_COLUMN if name is None else name): values for name, values in columns}
    if len(frame) < len(columns):
        raise ZooError("The input columns must have different names.")
    input_names, row_count = set(map(fold_name, frame)), len(columns[0][1]) if columns else 0
    for name, values in added:
        if fold_name(name) in input_names:
            raise ZooError(f"The inputs have a column {name!r}, which is also the name of the targets or the weights.")
        if len(values) != row_count:
            raise ZooError(f"The inputs have {row_count:,} samples, but {name!r} has {len(values):,} values.")
    return frame | dict(added)


def validate_tuple(arrays: tuple) -> None:
    """Raise ZooError unless `arrays` has two or three items, each of which has one value per sample."""
    is_scalar = (
        isinstance(item, str | os.PathLike) or not (is_frame(item) or hasattr(item, "__len__")) for item in arrays
    )
    if len(arrays) not in (2, 3) or any(is_scalar):
        raise ZooError("A tuple must be (inputs, targets) or (inputs, targets, weights), with one value per sample.")


def _split_targets(targets: Any, names: list[str]) -> list[Any]:
    """Return a column for each of `names`. With one name, a row of a matrix is one sample's list of labels."""
    if is_frame(targets):
        columns = [values for _, values in list_frame_columns(targets)]
    else:
        is_column = len(names) == 1 and getattr(targets, "shape", ())[1:] != (1,)
        columns = split_matrix(targets) if is_matrix(targets) and not is_column else [targets]
    if len(columns) != len(names):
        raise ZooError(f"The targets have {len(columns)} columns, but `data.target` names {len(names)}.")
    return columns
