"""The cells of one column: an Arrow array of text, of one native type, or of mixed text and numbers.

Values that Arrow cannot store, such as decoded images, are in a NumPy array.
"""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo.readers.formats import encoded_images
from zoo.utils.formatting import escape_surrogates

Cells = Any  # pa.Array, or any array that accepts an array of row indices
TEXT_TYPE = pa.large_string()
# For a sheet or JSON column with both texts and numbers. `data.decimal` does not apply to the stored numbers.
MIXED_TYPE = pa.struct([("text", TEXT_TYPE), ("number", pa.float64())])
DATE_ARRAY_TYPES = (pa.TimestampArray, pa.Date32Array, pa.Date64Array)


def arrow_to_numpy(array: pa.Array) -> np.ndarray:
    """Return `array` as a NumPy array, with a copy only if its type or its nulls require one."""
    return array.to_numpy(zero_copy_only=False)


def match_regex(texts: pa.Array, pattern: str) -> np.ndarray:
    """Return a boolean mask of the `texts` that contain a match of the RE2 `pattern`."""
    return arrow_to_numpy(pc.match_substring_regex(texts, pattern))


def format_cell(value: object) -> str:
    """Return `value` formatted as in a CSV file, with "" for a missing value."""
    if isinstance(value, str):
        return value
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    if isinstance(value, list | tuple | np.ndarray):
        return json.dumps([format_cell(item) for item in value], ensure_ascii=False)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None or str(value) in ("<NA>", "NaT") else str(value)


def to_text_cells(texts: Iterable[str] | pa.Array) -> pa.Array:
    """Return `texts` as an array of TEXT_TYPE, stripped of whitespace and with "" in place of null."""
    array = texts.cast(TEXT_TYPE) if isinstance(texts, pa.Array) else pa.array(texts, TEXT_TYPE)
    return pc.utf8_trim_whitespace(array.fill_null("") if array.null_count else array)


def is_pandas_type(arrow_type: pa.DataType) -> bool:
    """Return whether `arrow_type` is the extension type of pandas' periods or intervals."""
    return getattr(arrow_type, "extension_name", "").startswith("pandas.")


def to_python_values(array: pa.Array) -> list:
    """Return `array.to_pylist()`, but with pandas' own scalars for periods and intervals."""
    if pa.types.is_dictionary(array.type) and is_pandas_type(array.type.value_type):
        array = array.dictionary.take(array.indices)
    if not is_pandas_type(array.type):
        return array.to_pylist()
    values = iter(array.drop_null().to_pandas())
    return [next(values) if is_valid else None for is_valid in arrow_to_numpy(array.is_valid())]


def cells_from_arrow(array: pa.Array | pa.ChunkedArray, is_legacy: bool = False) -> pa.Array:
    """Return a column's cells. Numbers, booleans, dates and images stay typed; the rest is text.

    `is_legacy` selects the rules before `MinVersion.TYPED_COLUMNS`, which read a period or an interval as
    its storage type, round a decimal to float64 and keep the binary expansion of a float16.
    """
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if isinstance(array, (pa.DoubleArray, pa.IntegerArray, pa.BooleanArray, *DATE_ARRAY_TYPES)):
        return array
    dtype = array.type
    if pa.types.is_dictionary(dtype):
        return _fill_null_text(cells_from_arrow(array.dictionary, is_legacy).take(array.indices))
    if dtype in (pa.string(), TEXT_TYPE, pa.string_view()):
        return to_text_cells(array)
    if dtype == pa.float32() or (is_legacy and pa.types.is_decimal(dtype)):
        return array.cast(TEXT_TYPE).cast(pa.float64())  # through text: 0.1, not 0.10000000149
    if dtype == pa.float16() and not is_legacy:
        return pa.array(arrow_to_numpy(array).astype(str).astype(np.float64), from_pandas=True)
    if pa.types.is_decimal(dtype):  # the text keeps the digits that float64 drops
        texts = array.cast(TEXT_TYPE)
        return _build_mixed_array(to_text_cells(texts), texts.cast(pa.float64()))
    if (images := encoded_images.parse_arrow_images(array)) is not None:
        return images
    if dtype == pa.duration("ns") and not is_legacy:  # Python's timedelta has microseconds
        array = array.cast(pa.duration("us"), safe=False)
    return to_text_cells(list(map(format_cell, array.to_pylist() if is_legacy else to_python_values(array))))


def _build_mixed_array(texts: pa.Array, numbers: pa.Array) -> pa.Array:
    return pa.StructArray.from_arrays([texts, numbers], fields=list(MIXED_TYPE))


def _fill_null_text(cells: pa.Array) -> pa.Array:
    if cells.type == MIXED_TYPE:
        texts, numbers = cells.flatten()
        return _build_mixed_array(texts.fill_null(""), numbers)
    return cells.fill_null("") if cells.type == TEXT_TYPE else cells


def cells_from_python(values: Sequence[Any]) -> Cells:
    """Return the cells of a column of Python objects, which may have different types."""
    types = set(map(type, values))
    if any(hasattr(cls, "__array_interface__") for cls in types) and any(map(_is_image, values)):
        return to_object_array(values)
    if types & {bytes, dict} and (images := encoded_images.parse_python_images(values)) is not None:
        return images
    if types == {float}:
        return pa.array(values, pa.float64())
    if types == {int} and max(map(abs, values)) < 2**63:
        return pa.array(values, pa.int64())
    try:
        texts = pa.array([format_cell(value).strip() for value in values], TEXT_TYPE)
    except UnicodeEncodeError:  # a file name may contain surrogates
        return to_object_array(values)
    if not (numeric_types := {cls for cls in types if issubclass(cls, int | float | np.number)} - {bool}):
        return texts
    numbers = [float(str(value)) if type(value) in numeric_types else None for value in values]
    return _build_mixed_array(texts, pa.array(numbers, pa.float64()))


def _is_image(value: object) -> bool:
    return len(getattr(value, "__array_interface__", {}).get("shape", ())) > 1


def to_object_array(values: Sequence[Any]) -> np.ndarray:
    """Return a 1-D object array of `values`, even if they are sequences themselves."""
    return np.fromiter(values, object, len(values))


def is_numeric_array(cells: Cells) -> bool:
    """Return whether `cells` has an integer or floating-point Arrow type."""
    return isinstance(cells, pa.FloatingPointArray | pa.IntegerArray)


def get_stored_numbers(cells: Cells) -> np.ndarray | None:
    """Return the cells that are stored as numbers, with NaN for the others, or None if the type has no numbers."""
    if isinstance(cells, pa.StructArray) and cells.type == MIXED_TYPE:
        cells = cells.field("number")
    return arrow_to_numpy(cells).astype(np.float64, copy=False) if is_numeric_array(cells) else None


def cast_to_text(cells: Cells) -> pa.Array:
    """Return `cells` as an array of TEXT_TYPE, formatted as by `format_cell`."""
    if not isinstance(cells, pa.Array):
        return to_text_cells([escape_surrogates(cell) if isinstance(cell, str) else "<image>" for cell in cells])
    if cells.type == TEXT_TYPE:
        return cells
    if cells.type == MIXED_TYPE:
        return cells.field("text")
    if encoded_images.is_image_array(cells):
        return encoded_images.format_image_cells(cells)
    if pa.types.is_integer(cells.type):
        return to_text_cells(cells)
    encoded = cells.dictionary_encode(null_encoding="encode")
    return to_text_cells(list(map(format_cell, encoded.dictionary.to_pylist()))).take(encoded.indices)


def take_cells(cells: Cells, indices: np.ndarray | slice) -> Cells:
    """Return `cells[indices]`, for any type of column."""
    return cells[indices] if isinstance(indices, slice) or isinstance(cells, np.ndarray) else cells.take(indices)


def concat_cells(chunks: list[pa.Array]) -> pa.Array:
    """Concatenate the chunks of a column. Their types may differ, as they can in a JSON file."""
    if any(map(encoded_images.is_image_array, chunks)):
        chunks = list(map(_cast_to_images, chunks))
    if len({chunk.type for chunk in chunks}) > 1:
        chunks = list(map(_cast_to_mixed, chunks))
    return pa.concat_arrays(chunks)


def _cast_to_images(cells: pa.Array) -> pa.Array:
    return cells if encoded_images.is_image_array(cells) else encoded_images.wrap_image_paths(cast_to_text(cells))


def _cast_to_mixed(cells: pa.Array) -> pa.Array:
    stored = get_stored_numbers(cells)
    numbers = pa.nulls(len(cells), pa.float64()) if stored is None else pa.array(stored)
    return _build_mixed_array(cast_to_text(cells), numbers)
