"""Predictions as named columns, and their conversion to Python and JSON rows."""

import math
from datetime import date, time
from itertools import repeat
from typing import Any

import pyarrow as pa

from zoo.readers.cells import format_cell, to_python_values

PredictionColumns = dict[str, Any]  # each column is a list, or an Arrow array if it must keep its dtype


def to_rows(columns: PredictionColumns) -> list[dict[str, Any]]:
    """Return a dict of Python values for each row."""
    values = (column if isinstance(column, list) else to_python_values(column) for column in columns.values())
    return list(map(dict, map(zip, repeat(list(columns)), zip(*values, strict=True))))  # faster than a comprehension


def to_json_rows(columns: PredictionColumns) -> list[dict[str, Any]]:
    """Return a dict for each row, with values that `json.dumps` accepts."""
    return to_rows({name: to_json_values(column) for name, column in columns.items()})


def to_json_values(column: pa.Array | list) -> list:
    """Return a column's values for JSON: dates in ISO 8601, other non-JSON types as their text."""
    if isinstance(column, list):
        return column
    return list(map(_to_json_value, to_python_values(column)))


def _to_json_value(value: Any) -> Any:
    match value:
        case None | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else None
        case list() | tuple():
            return list(map(_to_json_value, value))
        case dict():
            return {key: _to_json_value(item) for key, item in value.items()}
        case date() | time():
            return value.isoformat()
    return format_cell(value)
