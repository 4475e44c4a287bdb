"""Conversion between a target's values and their text, by a dtype name that a checkpoint stores.

A dtype name is Arrow's, such as "int64" or "timestamp[us, tz=UTC]", or else "period[M]" or
"interval[double, right]" for those pandas types.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa

from zoo.readers.cells import cast_to_text, cells_from_arrow, format_cell, is_pandas_type
from zoo.readers.parsing.categories import normalize_label
from zoo.readers.parsing.dates import parse_hours
from zoo.utils.scalars import parse_bool

STRING_DTYPE = "string"
PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
PLAIN_FLOAT = re.compile(r"-?[0-9]+(\.[0-9]+)?")
# Keyed by the prefix of a dtype name. Arrow parses the other types itself.
PARSERS: dict[str, Callable[[str], Any]] = {
    "decimal": Decimal,
    "date": lambda text: date.fromisoformat(text.removesuffix(" 00:00:00")),
    "time32": time.fromisoformat,
    "time64": time.fromisoformat,
    "duration": lambda text: timedelta(hours=parse_hours(text)),
}
PARSE_ERRORS = (ValueError, TypeError, ArithmeticError, ImportError, pa.ArrowException)


def get_dtype_name(arrow_type: pa.DataType) -> str:
    """Return the dtype name of `arrow_type`'s values, or STRING_DTYPE if they are predicted as text."""
    if pa.types.is_dictionary(arrow_type):
        return get_dtype_name(arrow_type.value_type)
    if is_pandas_type(arrow_type):
        if hasattr(arrow_type, "freq"):
            return f"period[{arrow_type.freq}]"
        return f"interval[{arrow_type.subtype}, {arrow_type.closed}]"
    is_typed = pa.types.is_primitive(arrow_type) or pa.types.is_decimal(arrow_type)
    is_typed = is_typed and not (pa.types.is_null(arrow_type) or pa.types.is_interval(arrow_type))
    return str(arrow_type) if is_typed or arrow_type in (pa.binary(), pa.large_binary()) else STRING_DTYPE


def infer_dtype_name(texts: Iterable[str]) -> str:
    """Return the dtype name that all `texts` are literals of. Codes such as "007" and "1.10" are text."""
    if not (texts := list(texts)):
        return STRING_DTYPE
    if all(parse_bool(text) is not None for text in texts):
        return "bool"
    if all(map(PLAIN_INTEGER.fullmatch, texts)):
        low, high = min(map(Decimal, texts)), max(map(Decimal, texts))
        if low >= -(2**63) and high < 2**63:
            return "int64"
        return "uint64" if low >= 0 and high < 2**64 else STRING_DTYPE
    are_floats = all(PLAIN_FLOAT.fullmatch(text) and format_cell(float(text)) == text for text in texts)
    return "double" if are_floats else STRING_DTYPE


def parse_values(texts: Sequence[str], dtype: str) -> pa.Array | None:
    """Return `texts` as an array of `dtype`, or None if any of them is not a value of it."""
    try:
        return _parse_values(list(map(normalize_label, texts)), dtype)
    except PARSE_ERRORS:
        return None


def _parse_values(texts: list[str], dtype: str) -> pa.Array:
    if dtype.startswith("period["):
        import pandas

        return pa.array(pandas.PeriodIndex(texts, freq=dtype[len("period[") : -1]).array)
    if match := re.fullmatch(r"interval\[(.+), (\w+)\]", dtype):
        import pandas

        endpoints = zip(*(text[1:-1].split(", ") for text in texts), strict=True)
        left, right = (_parse_values(list(map(normalize_label, side)), match[1]).to_pandas() for side in endpoints)
        return pa.array(pandas.arrays.IntervalArray.from_arrays(left, right, match[2]))
    arrow_type = _parse_arrow_type(dtype)
    if parse := next((PARSERS[prefix] for prefix in PARSERS if dtype.startswith(prefix)), None):
        return pa.array(list(map(parse, texts)), arrow_type)
    return pa.array(texts, pa.string()).cast(arrow_type)


def _parse_arrow_type(dtype: str) -> pa.DataType:
    if match := re.fullmatch(r"timestamp\[(\w+), tz=(.+)\]", dtype):
        return pa.timestamp(match[1], match[2])
    if match := re.fullmatch(r"(decimal\d+)\((\d+), (-?\d+)\)", dtype):
        return getattr(pa, match[1])(int(match[2]), int(match[3]))
    return pa.type_for_alias(dtype)


def format_values(values: pa.Array) -> list[str]:
    """Return `values` formatted as the table reader does, with "" for a missing one."""
    return cast_to_text(cells_from_arrow(values)).to_pylist()


def normalize_names(names: Sequence[str], dtype: str | None) -> list[str]:
    """Return each name as the canonical text of its value in `dtype`: "true" becomes "True".

    A name that is not a value of `dtype` is returned unchanged.
    """
    if dtype is None or dtype == STRING_DTYPE or not names:
        return list(names)
    if (values := parse_values(names, dtype)) is not None:
        return [normalize_label(text) or name for name, text in zip(names, format_values(values), strict=True)]
    if len(names) == 1:
        return list(names)
    middle = len(names) // 2  # bisect to isolate the names that do not parse
    return normalize_names(names[:middle], dtype) + normalize_names(names[middle:], dtype)
