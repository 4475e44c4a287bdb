"""Parsing categories, class labels and booleans, with tolerance for typos."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection

import numpy as np

from zoo.readers.parsing.missing_values import get_missing_markers, get_missing_sentinels, mask_missing_values
from zoo.readers.table import Table, cache_in_table
from zoo.readers.versions import MinVersion
from zoo.utils.scalars import ONE_ZERO, YES_NO, parse_bool

BOOLEAN_SPELLINGS = (YES_NO, ("y", "n"), ("t", "f"))
INTEGRAL_FLOAT = re.compile(r"(-?\d+)[.,]00?")
PLAIN_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
TYPO_RATIO = 5  # the canonical name is at least this many times as frequent as a typo


@cache_in_table
def factorize_column(table: Table, name: str) -> tuple[list[str], np.ndarray]:
    """Return a column's distinct texts, and each row's index into them."""
    encoded = table.dictionary_encode(name)
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def normalize_label(text: str) -> str:
    """Return a label in NFC form, with "3.0" as "3". pandas writes integers so in a column with missing values."""
    match = INTEGRAL_FLOAT.fullmatch(text)
    return match[1] if match else unicodedata.normalize("NFC", text)


def parse_categories(table: Table, name: str, keep_na: bool = False) -> tuple[list[str], np.ndarray]:
    """Return `factorize_column` with each text normalized, and "" for a missing value. Labels may then repeat.

    With `keep_na`, "NA" is a category.
    """
    texts, codes = factorize_column(table, name)
    read_options = table.read_options
    markers = set(get_missing_markers(read_options))
    sentinels = get_missing_sentinels(read_options) if read_options.version >= MinVersion.MISSING_SENTINELS else []

    def parse_label(text: str) -> str:
        is_marker = text.lower() in markers and not (keep_na and text == "NA")
        is_sentinel = sentinels and PLAIN_NUMBER.fullmatch(text) and float(text.replace(",", ".")) in sentinels
        return "" if is_marker or is_sentinel else normalize_label(text)

    return list(map(parse_label, texts)), codes


def is_na_category(table: Table, name: str) -> bool:
    """Return whether the column has codes such as "EU" and "AS", among which "NA" is not a missing value."""
    codes = set(factorize_column(table, name)[0]) - {"NA", ""}
    return len(codes) > 1 and all(re.fullmatch("[A-Z]{2,4}", code) for code in codes) and 2 in map(len, codes)


def fold_category(name: str) -> str:
    """Return `name` without the differences that count as typos: case, spacing, width and a trailing period."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold().rstrip(".") or name


class CategoryMatcher:
    """Maps typos, and numeric codes that lost their leading zeros, to the known category names."""

    def __init__(self, known_names: Collection[str]) -> None:
        self.names_by_key: dict[str, list[str]] = {}
        for name in known_names:
            self.names_by_key.setdefault(self._get_key(name), []).append(name)
        self.known_names = set(known_names)

    @staticmethod
    def _get_key(name: str) -> str:
        return (name.lstrip("0") or "0") if name.isdecimal() else fold_category(name)

    def resolve_name(self, name: str) -> str:
        """Return the known name that `name` matches, or `name` itself unless there is exactly one."""
        matches = [name] if name in self.known_names else self.names_by_key.get(self._get_key(name), [])
        return matches[0] if len(matches) == 1 else name


def count_canonical_names(names: list[str], codes: np.ndarray) -> Counter[str]:
    """Return the row count of each of `names`, given each row's index. Typos count toward the canonical name."""
    counts: Counter[str] = Counter()
    for name, count in zip(names, np.bincount(codes, minlength=len(names)).tolist(), strict=True):
        counts[name] += count
    canonical_names: dict[str, str] = {}
    for name, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        canonical = canonical_names.setdefault(fold_category(name), name)
        if canonical != name and _is_typo(name, count, canonical, counts[canonical]):
            counts[canonical] += counts.pop(name)
    return +counts  # drops zero counts


def _is_typo(name: str, count: int, canonical: str, canonical_count: int) -> bool:
    if TYPO_RATIO * count > canonical_count:
        return False
    if count < 5 or name.casefold() != canonical.casefold():
        return True
    # Case distinguishes short symbols such as MW and mW, and rarely longer words.
    return len(name) > 3 and 20 * count <= canonical_count


def parse_booleans(table: Table, name: str) -> np.ndarray:
    """Return a column as 0.0 and 1.0, with NaN for missing values. Raise CellError for any other cell."""
    texts, codes = factorize_column(table, name)
    booleans = [parse_bool(fold_category(normalize_label(text)), ONE_ZERO, *BOOLEAN_SPELLINGS) for text in texts]
    values = np.array(booleans, float)[codes]  # None becomes NaN
    return mask_missing_values(table, name, values, "is neither true nor false (1 or 0, yes or no).")
