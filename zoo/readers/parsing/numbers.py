"""Parsing numbers with either decimal mark, thousands separators, and currency and percent signs.

"Mark" always means the decimal mark, "." or ",".
"""

import re
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo.errors import ZooError
from zoo.readers.cells import MIXED_TYPE, TEXT_TYPE, arrow_to_numpy, get_stored_numbers, is_numeric_array, match_regex
from zoo.readers.parsing.missing_values import get_missing_sentinels, match_missing_markers
from zoo.readers.table import Table, cache_in_table
from zoo.readers.versions import MinVersion

SPACES = " \u00a0\u202f\u2009"
CURRENCY_SYMBOLS = "$€£¥₹"
# An integer, with or without thousands separators, for each decimal mark.
INTEGER_PATTERNS = {
    ".": rf"(\d+|[1-9]\d{{0,2}}([,'’{SPACES}]\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}})",
    ",": rf"(\d+|[1-9]\d{{0,2}}([.'’{SPACES}]\d{{3}})+)",
}
NUMBER_PATTERNS = {
    mark: rf"^[+-]?({integer}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$" for mark, integer in INTEGER_PATTERNS.items()
}
OTHER_MARK = {".": ",", ",": "."}
AMBIGUOUS_NUMBER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # 1,234 or 1.234
COMMON_MISSING_MARKERS = pc.SetLookupOptions(pa.array(["", "NA", "N/A", "?", "null", "NULL"], TEXT_TYPE))
# NFKC normalization would also read 10² as 102.
FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
MAX_MAGNITUDE = 1e30


class NumberFormat(TypedDict):
    """How a column's text is parsed as numbers. It is inferred from the training data, and stored in the checkpoint."""

    decimal: str | None  # None if the training data did not determine it; it is then inferred per file
    has_thousands: bool  # whether the training data had commas as thousands separators
    percent: int  # the divisor of a cell with a percent sign: 100, or 1 if the column's unit is percent
    max_fraction: float | None  # in a column of percentages, the largest valid value without a percent sign


@dataclass(frozen=True)
class NumberTexts:
    """The distinct texts of a column, and the marks with which each is a number. Masks have one entry per text."""

    codes: np.ndarray  # each row's index into `texts`
    texts: pa.Array
    stripped: pa.Array  # `texts` without currency and percent signs, and with a leading ASCII minus
    is_number: dict[str, np.ndarray]  # for each mark, a mask of the valid numbers; False for missing values
    is_missing: np.ndarray

    def match_only_mark(self, mark: str) -> np.ndarray:
        """Return a mask of the texts that are numbers with `mark`, and not with the other mark."""
        return self.is_number[mark] & ~self.is_number[OTHER_MARK[mark]]

    def match_ambiguous(self) -> np.ndarray:
        """Return a mask of the texts such as 1,234, whose value depends on the mark."""
        return match_regex(self.stripped, AMBIGUOUS_NUMBER) & ~self.is_missing

    def find_indices(self, mask: np.ndarray) -> np.ndarray:
        """Return the indices of the rows whose text is in `mask`."""
        return np.flatnonzero(mask[self.codes])

    def parse_values(self, mark: str) -> np.ndarray:
        """Return each text's value with `mark`, or else with the other mark, or else NaN."""
        values = np.full(len(self.texts), np.nan)
        other_mark = OTHER_MARK[mark]
        for decimal, mask in ((other_mark, self.match_only_mark(other_mark)), (mark, self.is_number[mark])):
            digits = pc.replace_substring_regex(self.stripped.filter(mask), rf"[^\d{decimal}eE+-]", "")
            values[mask] = pc.replace_substring(digits, ",", ".").cast(pa.float64()).to_numpy()
        return values


@cache_in_table
def _get_number_texts(table: Table, name: str) -> NumberTexts:
    if (stored := get_stored_numbers(table[name])) is None:
        encoded = table.dictionary_encode(name)
    else:  # cells that are stored as numbers need no parsing
        encoded = pc.if_else(np.isnan(stored), table.get_text(name), "").dictionary_encode()
    texts = encoded.dictionary
    if table.read_options.version >= MinVersion.UNSPACED_SCRIPTS and match_regex(texts, "[\uff10-\uff19]").any():
        texts = pa.array([text.translate(FULL_WIDTH_TO_ASCII) for text in texts.to_pylist()], TEXT_TYPE)
    stripped = pc.replace_substring_regex(texts, rf"[{SPACES}]?[{CURRENCY_SYMBOLS}%][{SPACES}]?", "")
    stripped = pc.replace_substring_regex(stripped, r"^\((.+)\)$", r"-\1")  # accounting notation: (12) is -12
    stripped = pc.replace_substring_regex(pc.replace_substring(stripped, "−", "-"), "^(.+)-$", r"-\1")
    is_missing = match_missing_markers(texts, table.read_options)
    is_number = {mark: match_regex(stripped, pattern) & ~is_missing for mark, pattern in NUMBER_PATTERNS.items()}
    return NumberTexts(encoded.indices.to_numpy(), texts, stripped, is_number, is_missing)


@cache_in_table
def parse_plain_numbers(table: Table, name: str) -> np.ndarray | None:
    """Return a column that has a numeric type or only float literals as float64, or else None.

    This is the fast path.
    """
    if is_numeric_array(cells := table[name]):
        return get_stored_numbers(cells)
    texts = table.get_text(name)
    try:
        if len(texts) > 1000:
            _cast_to_float(texts[:100])  # fail early, as a failing cast is slow
        return arrow_to_numpy(_cast_to_float(texts))
    except pa.ArrowInvalid:
        return None


def _cast_to_float(texts: pa.Array) -> pa.Array:
    is_missing = pc.is_in(texts, options=COMMON_MISSING_MARKERS)
    return (pc.if_else(is_missing, None, texts) if is_missing.true_count else texts).cast(pa.float64())


def _is_stored_numeric(table: Table, name: str) -> bool:
    """Return whether every non-empty cell is stored as a number, so that no text needs parsing."""
    cells = table[name]
    if isinstance(cells, pa.StructArray) and cells.type == MIXED_TYPE:
        return cells.field("number").null_count == pc.equal(cells.field("text"), "").true_count
    return is_numeric_array(cells)


def _has_decimal_point(texts: pa.Array) -> bool | None:
    """Return whether some float literal in `texts` has an unambiguous decimal point, or None if none has a point."""
    head = [text for text in texts[:20].to_pylist() if "." in text]  # usually decides it without a full scan
    if not all(re.match(AMBIGUOUS_NUMBER, text) for text in head):
        return True
    if not (point_count := len(head) if len(texts) <= 20 else pc.match_substring(texts, ".").true_count):
        return None
    return len(texts) > 20 and point_count > pc.match_substring_regex(texts, AMBIGUOUS_NUMBER).true_count


def get_numeric_mask(table: Table, name: str) -> np.ndarray:
    """Return a mask of the cells that are finite numbers."""
    return np.isfinite(coerce_numbers(table, name))


def coerce_numbers(table: Table, name: str) -> np.ndarray:
    """Return a column as float64, with NaN for every cell that is not a number. The mark is guessed if ambiguous."""
    if (values := parse_plain_numbers(table, name)) is not None:
        return values
    numbers = _get_number_texts(table, name)
    values = numbers.parse_values(_infer_column_mark(table, name) or ".")
    return _merge_stored_numbers(table, name, values[numbers.codes])


def _merge_stored_numbers(table: Table, name: str, parsed: np.ndarray) -> np.ndarray:
    """Return the cells that are stored as numbers, and `parsed` for the others."""
    stored = get_stored_numbers(table[name])
    return parsed if stored is None else np.where(np.isnan(stored), parsed, stored)


def _infer_column_mark(table: Table, name: str) -> str | None:
    """Return the mark of most of a column's unambiguous cells, or None if it has none."""
    if _is_stored_numeric(table, name):
        return None
    if parse_plain_numbers(table, name) is not None and get_stored_numbers(table[name]) is None:
        return "." if _has_decimal_point(table.get_text(name)) else None
    numbers = _get_number_texts(table, name)
    counts = {mark: len(numbers.find_indices(numbers.match_only_mark(mark))) for mark in NUMBER_PATTERNS}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


@cache_in_table
def _infer_file_mark(table: Table) -> str | None:
    """Return the mark on which the first rows of all columns agree, or None."""
    head = table.take(slice(1000))
    marks = {_infer_column_mark(head, name) for name in head.readable_names} - {None}
    return marks.pop() if len(marks) == 1 else None


def _infer_decimal_mark(table: Table, name: str) -> str | None:
    """Return the mark from the column's cells or else from the other columns, or None if no value depends on it."""
    if _is_stored_numeric(table, name):
        return None
    if mark := _infer_column_mark(table, name) or _infer_file_mark(table):
        return mark
    if parse_plain_numbers(table, name) is not None and _has_decimal_point(table.get_text(name)) is None:
        return None
    numbers = _get_number_texts(table, name)
    if not (is_ambiguous := numbers.match_ambiguous()).any():
        return None
    # 1.234 defaults to a decimal point, except with semicolons or euros, which suggest a thousands separator.
    has_no_default = match_regex(numbers.texts, ",")
    if table.read_options.version >= MinVersion.DECIMAL_HINTS:
        has_no_default = has_no_default | match_regex(numbers.texts, "€") | (table.metadata.separator == ";")
    if len(indices := numbers.find_indices(is_ambiguous & has_no_default)):
        problem = "may have a decimal mark or a thousands separator.\nSet `data.decimal=,` or `data.decimal=.`"
        raise table.build_cell_error(name, indices[:1], problem)
    return "."


def infer_number_format(table: Table, name: str, remedy: str = "") -> NumberFormat:
    """Infer a column's format from all its rows. `remedy` is appended to the error for an invalid cell."""
    mark = table.read_options.decimal or _infer_decimal_mark(table, name)
    number_format = NumberFormat(decimal=mark, has_thousands=False, percent=100, max_fraction=None)
    if parse_plain_numbers(table, name) is None:
        numbers = _get_number_texts(table, name)
        if mark and (has_other_mark := numbers.match_only_mark(OTHER_MARK[mark])).any():
            raise _build_number_error(table, name, numbers.find_indices(has_other_mark), remedy)
        number_format["has_thousands"] = bool(match_regex(numbers.stripped, ",").any()) and mark == "."
        values = numbers.parse_values(mark or ".")
        if len(fractions := values[match_regex(numbers.texts, "%") & np.isfinite(values)] / 100):
            return number_format | {"max_fraction": max(1.0, 2 * float(abs(fractions).max()))}
    magnitudes = abs(coerce_numbers(table, name)[:: 1 + len(table) // 10_000])
    magnitudes = magnitudes[magnitudes > 0]
    # If the values are like 12 and 80 rather than 0.12 and 0.8, a later "50%" means 50.
    return number_format | {"percent": 1} if len(magnitudes) and np.median(magnitudes) > 3 else number_format


def parse_numbers(table: Table, name: str, number_format: NumberFormat, remedy: str = "") -> np.ndarray:
    """Return a column as float64, with NaN for missing values.

    Any other cell that is not a number raises CellError, with `remedy` appended to its message.
    """
    read_options = table.read_options
    values = parse_plain_numbers(table, name)
    if not (is_stored := _is_stored_numeric(table, name)):
        mark = read_options.decimal or number_format["decimal"] or table.metadata.decimal.get(name)
        if mark := mark or _infer_decimal_mark(table, name):
            table.metadata.decimal[name] = mark
            _validate_decimal_mark(table, name, mark, number_format)
        if values is None or mark == "," or read_options.gaps:
            numbers = _get_number_texts(table, name)
            values = numbers.parse_values(mark or ".")
            if len(invalid_indices := numbers.find_indices(np.isnan(values) & ~numbers.is_missing)):
                raise _build_number_error(table, name, invalid_indices, remedy)
            values[match_regex(numbers.texts, "%")] /= number_format["percent"]
            values = _merge_stored_numbers(table, name, values[numbers.codes])
    assert values is not None
    if read_options.gaps and (is_stored or read_options.version >= MinVersion.MISSING_SENTINELS):
        values = np.where(np.isin(values, get_missing_sentinels(read_options)), np.nan, values)
    if len(invalid_indices := (abs(values) >= MAX_MAGNITUDE).nonzero()[0]):
        raise _build_number_error(table, name, invalid_indices, remedy)
    if number_format["max_fraction"] and len(indices := np.flatnonzero(abs(values) > number_format["max_fraction"])):
        problem = "has no percent sign, and is too large for a fraction.\nAdd one."
        if len(invalid_indices := indices[~match_regex(table.get_text(name).take(indices), "%")]):
            raise table.build_cell_error(name, invalid_indices, problem)
    return values


def _validate_decimal_mark(table: Table, name: str, mark: str, number_format: NumberFormat) -> None:
    """Raise CellError if the file has an ambiguous cell such as 1.234, and also numbers with the unexpected mark.

    The two may be in different columns or chunks, so the evidence accumulates in `table.metadata`.
    """
    metadata = table.metadata
    if mark == "." and parse_plain_numbers(table, name) is not None:
        if name in metadata.confirmed_columns or (has_mark := _has_decimal_point(table.get_text(name))) is None:
            return
        has_other_mark, is_ambiguous = False, not has_mark
    else:
        numbers = _get_number_texts(table, name)
        has_mark = bool(numbers.match_only_mark(mark).any())
        has_other_mark = bool(numbers.match_only_mark(OTHER_MARK[mark]).any())
        is_ambiguous = bool(numbers.match_ambiguous().any())
        allows_commas = number_format["has_thousands"] or table.read_options.decimal or not number_format["decimal"]
        if mark == "." and metadata.separator == ";" and not (has_mark or allows_commas):
            has_other_mark |= bool(match_regex(numbers.stripped, r"\d,\d").any())
    metadata.has_other_mark |= has_other_mark
    if has_mark and not has_other_mark:
        metadata.confirmed_columns.add(name)
        metadata.ambiguous_columns.pop(name, None)
    elif is_ambiguous and (has_other_mark or name not in metadata.confirmed_columns):
        metadata.ambiguous_columns.setdefault(name, (table, mark))
    if metadata.has_other_mark and metadata.ambiguous_columns:
        name, (chunk, mark) = next(iter(metadata.ambiguous_columns.items()))
        numbers = _get_number_texts(chunk, name)
        problem = (
            f"is ambiguous: the expected decimal mark is {mark!r}, but this file also uses {OTHER_MARK[mark]!r}.\n"
            f"Use one mark throughout the file, or set `data.decimal={OTHER_MARK[mark]}`"
        )
        raise chunk.build_cell_error(name, numbers.find_indices(numbers.match_ambiguous())[:1], problem)


def _build_number_error(table: Table, name: str, indices: np.ndarray, remedy: str) -> ZooError:
    value = table.get_text(name)[indices[0]].as_py()
    markers = ",".join([*(table.read_options.gaps or []), value])
    hint = "" if "," in value or len(value) > 40 else f", or treat it as a missing value: `data.gaps={markers}`"
    return table.build_cell_error(name, indices, f"is not a number in the column's format.\nCorrect it{hint}{remedy}")
