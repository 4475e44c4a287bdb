"""The markers of a missing value."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo.readers.cells import TEXT_TYPE, arrow_to_numpy, get_stored_numbers, is_numeric_array
from zoo.readers.options import ReadOptions
from zoo.readers.table import Table, cache_in_table
from zoo.readers.versions import MinVersion

MISSING_MARKERS = ("", "na", "n/a", "#n/a", "n.a.", "nan", "null", "?", "\\n", "<na>", "nat")
SHEET_ERRORS = ("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!")
# These are missing only among numbers, dates and booleans. "None" is a valid category.
TYPED_MISSING_MARKERS = ("none", "-", "--", "–", "—", ".", "missing")


def get_missing_markers(read_options: ReadOptions) -> list[str]:
    """Return the lowercase markers that mean a missing value in a column of any type."""
    errors = SHEET_ERRORS if read_options.version >= MinVersion.SHEET_CELLS else ()
    return [*MISSING_MARKERS, *errors, *(marker.lower() for marker in read_options.gaps or [])]


def get_missing_sentinels(read_options: ReadOptions) -> list[float]:
    """Return the markers in `data.gaps` that are numbers, such as -999, as floats."""
    numbers = []
    for marker in read_options.gaps or []:
        with suppress(ValueError):
            numbers.append(float(marker.replace(",", ".")))
    return numbers


def match_missing_markers(texts: pa.Array, read_options: ReadOptions) -> np.ndarray:
    """Return a mask of the `texts` that mean a missing value among numbers, dates or booleans."""
    markers = pa.array([*get_missing_markers(read_options), *TYPED_MISSING_MARKERS], TEXT_TYPE)
    return arrow_to_numpy(pc.is_in(pc.utf8_lower(texts), markers))


@cache_in_table
def get_missing_mask(table: Table, name: str) -> np.ndarray:
    """Return a mask of the missing values in a column of numbers, dates or booleans."""
    if is_numeric_array(table[name]) and (values := get_stored_numbers(table[name])) is not None:
        return np.isnan(values) | np.isin(values, get_missing_sentinels(table.read_options))
    encoded = table.dictionary_encode(name)
    return match_missing_markers(encoded.dictionary, table.read_options)[encoded.indices.to_numpy()]


def mask_missing_values(table: Table, name: str, values: np.ndarray, problem: str) -> np.ndarray:
    """Return a column's parsed `values` with NaN for its missing cells. Any other NaN raises CellError(`problem`)."""
    is_missing = get_missing_mask(table, name)
    if len(invalid_indices := np.flatnonzero(np.isnan(values) & ~is_missing)):
        raise table.build_cell_error(name, invalid_indices, problem)
    return np.where(is_missing, np.nan, values)
