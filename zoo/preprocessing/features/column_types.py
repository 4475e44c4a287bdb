"""Inference of the kind of each column of a table."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np

from zoo.errors import ZooError
from zoo.readers import Table, fold_name
from zoo.readers.cells import is_numeric_array, match_regex
from zoo.readers.formats.encoded_images import is_image_array
from zoo.readers.parsing.categories import BOOLEAN_SPELLINGS, factorize_column, fold_category
from zoo.readers.parsing.dates import DATE_PATTERN, TIME_OR_DURATION, is_date_column
from zoo.readers.parsing.missing_values import SHEET_ERRORS, get_missing_mask
from zoo.readers.parsing.numbers import coerce_numbers, get_numeric_mask, parse_plain_numbers
from zoo.readers.parsing.numeric_dates import parse_numeric_date
from zoo.readers.parsing.words import count_words
from zoo.utils.formatting import format_list
from zoo.utils.log import log_info, log_warning
from zoo.utils.scalars import parse_bool

ColumnKind = Literal["number", "category", "boolean", "date", "time"]
UnusableKind = Literal["ID", "index", "constant", "free text", "lists", "binary", "images"]
ID_NAME_PATTERN = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_])|[a-z]I[dD]$")
INDEX_NAME_PATTERN = re.compile(r"(?i)(^|[\W_])(key|index)$|^unnamed|^column \d|^__index_level")
# Matched against a name in lower case, with spaces between its words.
DATE_NAME_PATTERN = re.compile(
    r"(?<!to )\b(date|datetime|timestamp|dob|birthday|birthdate|fecha)\b|datum\b|日期|日付"
    r"|^(day|week|month|time|created|updated)$|ed (at|on)$| dt$"
)
DOTTED_DATE_PATTERN = re.compile(r"(0[1-9]|[12]\d|3[01])\.(0[1-9]|1[0-2])\.\d\d")  # 10.03.04, but not 18.00.00
MIN_VALUE_COUNT = 20  # in a smaller column, distinct values do not indicate an ID


def select_columns(
    table: Table, declared_kinds: Mapping[str, ColumnKind], included: Sequence[str], excluded: Sequence[str]
) -> dict[str, ColumnKind]:
    """Return the kind of each input column, sorted by name so that the table's column order has no effect.

    The arguments are the options `data.types`, `data.include` and `data.exclude`.
    """

    def resolve_name(name: str) -> str:
        return table.names[table.get_column_index(name)]

    declared_kinds = {resolve_name(name): kind for name, kind in declared_kinds.items()}
    if invalid := set(declared_kinds.values()) - set(get_args(ColumnKind)):
        raise ZooError(f"`data.types` takes {format_list(get_args(ColumnKind))}, not {format_list(invalid)}.")
    excluded_names = set(map(resolve_name, excluded))
    kinds: dict[str, ColumnKind] = {}
    skipped = []
    for name in map(resolve_name, included or table.names):
        if name in excluded_names:
            continue
        kind: Any = declared_kinds.get(name) or infer_column_kind(table, name)
        if kind in get_args(ColumnKind):
            kinds[name] = kind
        elif included:
            kinds[name] = "number" if get_numeric_mask(table, name).all() else "category"
        else:
            skipped.append(f"{name} ({kind})")
        _warn_sheet_errors(table, name)
    if skipped:
        hint = "To keep one, set its type with `data.types`"
        if any(entry.endswith(("(free text)", "(images)")) for entry in skipped):
            hint += ". To read texts and images: `config=multimodal`"
        log_warning("Left out", f"{format_list(skipped, 30)}. {hint}")
    for kind in get_args(ColumnKind):
        if names := [name for name in kinds if kinds[name] == kind]:
            log_info(kind.capitalize(), format_list(names, 30))
    return {name: kinds[name] for name in sorted(kinds, key=fold_name)}


def _warn_sheet_errors(table: Table, name: str) -> None:
    if parse_plain_numbers(table, name) is not None or is_date_column(table, name):
        return
    texts, codes = factorize_column(table, name)
    if error_codes := [code for code, text in enumerate(texts) if text[:1] == "#" and text.lower() in SHEET_ERRORS]:
        count = np.isin(codes, error_codes).sum()
        log_warning("Missing", f"{name}, where {count:,} cells hold an error such as {texts[error_codes[0]]}")


def infer_column_kind(table: Table, name: str) -> ColumnKind | UnusableKind:
    """Return the kind of the column `name`, or why it is unusable as a tabular input."""
    if name in table.metadata.index_columns:
        return "index"
    if isinstance(table[name], np.ndarray) or is_image_array(table[name]):
        return "images"
    if _has_numeric_dates(table, name):
        return "date"
    if is_numeric(table, name):
        kind = _infer_numeric_kind(table, name)
        return "category" if kind == "number" and table.is_categorical(name) else kind
    texts, codes = factorize_column(table, name)
    codes = codes[~get_missing_mask(table, name)]
    distinct = [texts[code] for code in np.flatnonzero(np.bincount(codes))]
    if len(texts) < 2 or len(codes) < 2:
        return "constant"
    booleans = (parse_bool(fold_category(text), *BOOLEAN_SPELLINGS) for text in distinct)
    if len(distinct) < MIN_VALUE_COUNT and set(booleans) == {True, False}:
        return "boolean"
    if is_date_column(table, name):
        return "date"
    is_mostly_unique = len(codes) >= MIN_VALUE_COUNT and len(distinct) > len(codes) / 2
    if ID_NAME_PATTERN.search(name) and is_mostly_unique:
        return "ID"
    is_time = _match_pattern(texts, TIME_OR_DURATION)
    if _has_few_mismatches(is_time[codes], codes) and not all(map(DOTTED_DATE_PATTERN.fullmatch, distinct)):
        return "time"
    is_date = _match_pattern(texts, DATE_PATTERN)
    if is_date[codes].mean() > 0.1:  # spreadsheet cells that lost their date format are serial numbers
        is_date |= ~np.isnan(list(map(parse_numeric_date, texts)))
    if _has_few_mismatches(is_date[codes], codes):
        return "date"
    mean_word_count = np.mean([count_words(text) for text in distinct[:: 1 + len(distinct) // 1000]])
    if not (is_mostly_unique or (mean_word_count > 8 and len(distinct) > 100)):
        return "category"
    if all(text[0] + text[-1] in ("[]", "{}") for text in distinct[:1000]):
        return "lists"
    if np.mean(["\\x" in text for text in distinct[:1000]]) > 0.5:
        return "binary"
    return "free text" if mean_word_count >= 2 else "ID"


def _has_numeric_dates(table: Table, name: str) -> bool:
    """Return whether a column has spreadsheet serials or YYYYMMDD numbers.

    Other numeric columns can have such values too, so the column name must match DATE_NAME_PATTERN.
    """
    words = re.sub(r"[\W_\d]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower()
    if not DATE_NAME_PATTERN.search(words) or is_date_column(table, name) or table.is_categorical(name):
        return False
    values = table.get_text(name).filter(~get_missing_mask(table, name)).unique().to_pylist()
    has_numbers = any(not math.isnan(parse_numeric_date(text)) for text in values[:1000])
    is_date = (not math.isnan(parse_numeric_date(text)) or DATE_PATTERN.match(text) for text in values)
    return has_numbers and len(values) > 1 and all(is_date)


def _match_pattern(texts: list[str], pattern: re.Pattern) -> np.ndarray:
    return np.array([len(text) < 60 and pattern.match(text) is not None for text in texts])


def is_numeric(table: Table, name: str) -> bool:
    """Return whether a column holds numbers. Codes with leading zeros, such as 01234, are not numbers."""
    if is_date_column(table, name):
        return False
    if (values := parse_plain_numbers(table, name)) is None:
        is_present = ~get_missing_mask(table, name)
        is_number = get_numeric_mask(table, name)[is_present]
        codes = factorize_column(table, name)[1][is_present]
        has_numbers = bool(is_number.any()) and _has_few_mismatches(is_number, codes)
    else:
        has_numbers = bool(np.isfinite(values).any())
        if is_numeric_array(table[name]) or (abs(np.modf(values[:1000])[0]) > 0).any():  # typed, or fractional
            return has_numbers
    return has_numbers and not match_regex(table.get_text(name), r"^0\d+$").any()


def _infer_numeric_kind(table: Table, name: str) -> ColumnKind | UnusableKind:
    values = coerce_numbers(table, name)
    present = values[~np.isnan(values)]
    if len(present) < 2 or (len(present) == len(values) and present.min() == present.max()):
        return "constant"
    if (present != present.round()).any():
        return "number"
    is_exact = abs(present).max() <= 2**53  # float64 rounds larger integers
    distinct_count = len(np.unique(present) if is_exact else factorize_column(table, name)[0])
    is_mostly_unique = len(present) >= MIN_VALUE_COUNT and distinct_count > len(present) / 2
    if is_mostly_unique and distinct_count == len(present):
        is_counter = np.ptp(present) < 1.5 * distinct_count * table.subsample_factor
        is_sorted = (np.diff(present) > 0).all()
        is_index = INDEX_NAME_PATTERN.search(name) and (is_sorted or INDEX_NAME_PATTERN.match(name))
        if is_counter or is_index:
            return "ID"
    if ID_NAME_PATTERN.search(name):
        return "ID" if is_mostly_unique else "category"
    return "number"


def _has_few_mismatches(is_match: np.ndarray, codes: np.ndarray) -> bool:
    """Return whether the cells that do not match a format are typos, and not a sign of a categorical column."""
    fraction = is_match.mean()
    distinct_matches, distinct_others = (np.count_nonzero(np.bincount(codes[mask])) for mask in (is_match, ~is_match))
    if (~is_match).sum() <= max(1, 0.02 * len(is_match)):
        return bool(fraction > 0.5 and (fraction == 1 or distinct_matches > 1))
    return bool(distinct_matches > MIN_VALUE_COUNT and fraction > (0.5 if distinct_others <= 3 else 0.9))
