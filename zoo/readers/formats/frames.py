"""Converting data frames, and other columns that have dtypes, to tables."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from zoo.errors import ZooError
from zoo.readers.cells import TEXT_TYPE, cells_from_arrow, cells_from_python
from zoo.readers.options import ReadOptions
from zoo.readers.table import FileMetadata, Table, fold_name
from zoo.readers.versions import MinVersion

CONVERSION_ERRORS = (pa.ArrowException, UnicodeError, TypeError, ValueError, OverflowError)
# The Arrow type for the most common sets of Python types, because Arrow's type inference is slow.
ARROW_TYPES = {frozenset([str]): TEXT_TYPE, frozenset([float]): pa.float64(), frozenset([int]): pa.int64()}
NULL_TYPE_NAMES = ("NoneType", "NAType", "NaTType")


def is_frame(source: object) -> bool:
    """Return whether `source` is a data frame, a dict of columns or a list of rows as dicts."""
    are_rows = isinstance(source, list) and source and isinstance(source[0], dict)
    # Test the class, because reading a LazyFrame's `columns` resolves its query.
    return bool(are_rows) or isinstance(source, dict) or hasattr(type(source), "columns")


def collect_frame(source: Any) -> Any:
    """Return the result of a Polars LazyFrame, or any other `source` unchanged."""
    return source.collect() if is_frame(source) and hasattr(type(source), "collect") else source


def resolve_column_keys(frame: Any, keys: Any) -> Any:
    """Return `keys`, with each key of a pandas MultiIndex replaced by its column's name.

    One key gives a list of one name, as a string would be split at its commas.
    """
    if hasattr(keys, "tolist"):  # an array or an Index of names
        keys = keys.tolist()
    is_pandas = is_frame(frame) and hasattr(type(frame), "reset_index")
    if keys is None or not is_pandas or frame.columns.inferred_type != "mixed":
        return keys
    prefix = keys if isinstance(keys, tuple) else (keys,)
    tuple_keys = (key for key in frame.columns if isinstance(key, tuple))
    if matches := [str(key) for key in tuple_keys if key[: len(prefix)] == prefix]:
        return matches
    if not isinstance(keys, list | tuple):
        return keys
    resolved = (resolve_column_keys(frame, key) for key in keys)
    return [name for names in resolved for name in (names if isinstance(names, list) else [names])]


def list_frame_columns(frame: Any) -> list[tuple[Any, Any]]:
    """Return the key and the values of each column of `frame`, without a pandas index."""
    if isinstance(frame, list):
        keys = dict.fromkeys(key for row in frame for key in row)
        return [(key, [row.get(key) for row in frame]) for key in keys]
    if isinstance(frame, dict):
        is_row = not all(map(_is_column, frame.values()))
        if is_row and any(map(_is_column, frame.values())):
            raise ZooError("The dict mixes columns with single values. For one row, pass a list: [row].")
        return [(key, [value] if is_row else value) for key, value in frame.items()]
    if hasattr(frame, "reset_index"):  # pandas
        return list(frame.items())
    names = getattr(frame, "column_names", None) or frame.columns
    is_unique = len(set(names)) == len(names)
    return [(name, frame[name] if is_unique else []) for name in names]


def table_from_frame(frame: Any, read_options: ReadOptions) -> Table:
    """Convert a pandas, Polars or Arrow frame, a dict of columns, a row as a dict, or a list of such rows."""
    frame = collect_frame(frame)
    metadata = FileMetadata()
    columns = list_frame_columns(frame)
    if hasattr(frame, "reset_index"):  # pandas. Named index levels become columns, for `carry` and for splitting
        levels = [name for name in frame.index.names if name and name not in frame.columns]
        columns = [*((level, frame.index.get_level_values(level)) for level in levels), *columns]
        metadata.index_columns = list(map(str, levels))
    names = [str(key) for key, _ in columns]
    arrays = [column for _, column in columns]
    if len(set(names)) < len(names) or len(set(map(len, arrays))) > 1:
        raise ZooError("The data frame's columns must have different names and equal lengths.")
    row_numbers = np.arange(len(arrays[0]) if arrays else 0)
    return build_typed_table("the data frame", names, arrays, row_numbers, read_options, metadata)


def _is_column(value: object) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes)


def build_typed_table(
    source_name: str,
    names: list[str],
    columns: Iterable[Any],
    row_numbers: np.ndarray,
    read_options: ReadOptions,
    metadata: FileMetadata,
) -> Table:
    """Return a table of `columns`, which are arrays or lists. Their dtypes are recorded in `metadata`."""
    table = Table(source_name, names, [], row_numbers, read_options, metadata=metadata)
    carried_names = set(map(fold_name, read_options.carry))
    is_legacy = read_options.version < MinVersion.TYPED_COLUMNS
    for name, column in zip(names, columns, strict=True):
        if getattr(column, "ndim", 1) > 2:
            table.cells.append(np.asarray(column))  # images
            continue
        is_carried = bool(carried_names) and fold_name(name) in carried_names
        use_objects = is_legacy and _has_object_dtype(column)
        array = convert_to_arrow(column) if is_carried or not use_objects else None
        if array is None or use_objects:
            table.cells.append(cells_from_python(list(column)))
        else:
            table.cells.append(cells_from_arrow(array, is_legacy))
        if array is not None and array.null_count < len(array):
            metadata.dtypes.setdefault(name, array.type)
        if array is not None and is_carried:
            table.source_columns[name] = _cast_view_types(array)
    return table


def _has_object_dtype(column: Any) -> bool:
    is_arrow = isinstance(column, pa.Array | pa.ChunkedArray)
    is_object = str(getattr(column, "dtype", "object")).lower() == "object"
    return not is_arrow and (is_object or getattr(column, "ndim", 1) > 1)


def convert_to_arrow(column: Any) -> pa.Array | None:
    """Return `column` as one Arrow array, or None if no single Arrow type holds its values."""
    if isinstance(column, list) or _has_object_dtype(column):
        return _convert_objects(list(column))
    try:
        if not isinstance(column, pa.Array | pa.ChunkedArray):
            column = column.to_arrow() if hasattr(column, "to_arrow") else pa.array(column)
    except CONVERSION_ERRORS:  # such as pandas' sparse columns and Polars' Int128
        return _convert_objects(list(column))
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _convert_objects(values: Sequence[Any]) -> pa.Array | None:
    """Return `values` as an Arrow array, or None if Arrow would coerce them: True to 1.0, or to one time zone."""
    types = {cls for cls in set(map(type, values)) if cls.__name__ not in NULL_TYPE_NAMES}
    if len(types) > 1 and all(value != value for value in values if type(value) is float):
        types.discard(float)  # NaN is pandas' missing value in a column of any type
    if (len(types) > 1 and types != {int, float}) or dict in types:
        return None
    has_timestamps = any(issubclass(cls, datetime) for cls in types)
    if has_timestamps and len({str(value.tzinfo) for value in values if type(value) in types}) > 1:
        return None
    try:
        array = pa.array(values, ARROW_TYPES.get(frozenset(types)), from_pandas=True)
    except CONVERSION_ERRORS:
        return None
    return array if isinstance(array, pa.Array) else None


def _cast_view_types(array: pa.Array) -> pa.Array:
    """Cast a string or binary view to its large type, because Arrow's `take` does not support views."""
    plain_types = {"string_view": TEXT_TYPE, "binary_view": pa.large_binary()}
    return array.cast(plain_types[str(array.type)]) if str(array.type) in plain_types else array
