"""Replacing unused columns with hashes, so that their values are never written to the cache."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from zoo.preprocessing import hash_contents
from zoo.readers import Table, fold_name
from zoo.readers.cells import Cells
from zoo.readers.parsing.categories import parse_categories
from zoo.readers.parsing.numbers import parse_plain_numbers

HASH_TYPE = pa.binary(8)  # a type that no reader returns


def is_hashed(cells: Cells) -> bool:
    """Return whether `cells` is a redacted column."""
    return isinstance(cells, pa.Array) and cells.type == HASH_TYPE


def hash_column(table: Table, name: str) -> np.ndarray:
    """Return a hash of each cell, or 0 for a missing value. A redacted column gives the same hashes."""
    if is_hashed(cells := table[name]):
        return cells.view(pa.int64()).to_numpy()
    categories, codes = parse_categories(table, name, keep_na=True)
    keys = hash_contents(category.encode() for category in categories)
    hashes: np.ndarray = np.where(np.array(categories, object) == "", 0, keys)[codes]
    return hashes


@dataclass(frozen=True)
class Redaction:
    """A rule for which columns to redact: the group column, those `excluded`, and those not `included`."""

    required: tuple[str, ...]  # the inputs, targets and times, which are never redacted
    included: tuple[str, ...] | None = ()  # None includes all columns
    excluded: tuple[str, ...] = ()
    group_column: str = ""

    def redact_columns(self, table: Table) -> Table:
        """Return `table` with hashes in the redacted columns, or zeros if a column cannot hold IDs."""
        unredacted_names = set(map(fold_name, table.names if self.included is None else self.included))
        unredacted_names -= set(map(fold_name, (*self.excluded, self.group_column)))
        unredacted_names |= set(map(fold_name, self.required))
        cells = list(table.cells)
        readable_names = set(table.readable_names)
        for index, name in enumerate(table.names):
            if fold_name(name) in unredacted_names or is_hashed(cells[index]):
                continue
            is_group = fold_name(name) == fold_name(self.group_column)
            can_hold_ids = name in readable_names and (is_group or not _has_fractions(table, name))
            hashes = hash_column(table, name) if can_hold_ids else np.zeros(len(table), np.int64)
            cells[index] = pa.array(hashes).view(HASH_TYPE)
        return replace(table, cells=cells)


def _has_fractions(table: Table, name: str) -> bool:
    numbers = parse_plain_numbers(table, name)
    return numbers is not None and bool((numbers % 1 > 0).any())
