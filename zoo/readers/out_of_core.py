"""Processing a disk-backed table, which is too large for memory, in chunks or through a subsample."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from zoo.readers.disk_column import DiskColumn
from zoo.readers.table import Table


def get_max_loaded_rows(table: Table) -> int:
    """Return the maximum number of `table`'s rows in memory: all of them, unless it is disk-backed."""
    limits = (cells.max_loaded_rows for cells in table.cells if isinstance(cells, DiskColumn))
    return next(limits, max(1, len(table)))


def iter_table_chunks(table: Table) -> Iterator[Table]:
    """Iterate over a disk-backed table in chunks that are loaded into memory. Any other table is one chunk."""
    if (max_rows := get_max_loaded_rows(table)) >= len(table):
        return iter([table])
    chunk_size = max(1, max_rows // 4)
    return (table.take(slice(start, start + chunk_size)) for start in range(0, len(table), chunk_size))


def subsample_table(table: Table, indices: np.ndarray | None = None) -> tuple[Table, np.ndarray]:
    """Return an in-memory table, and the new indices of the rows at `indices` (by default all rows).

    For a disk-backed table, the result has only a reproducible random subsample of those rows.
    """
    row_count = len(table) if indices is None else len(indices)
    if (max_rows := get_max_loaded_rows(table)) >= len(table):
        return table, np.arange(row_count) if indices is None else indices
    sampled = np.sort(np.random.default_rng(0).choice(row_count, min(max_rows, row_count), replace=False))
    subsample = table.take(sampled if indices is None else indices[sampled])
    return replace(subsample, subsample_factor=row_count / len(subsample)), np.arange(len(subsample))


def load_columns(table: Table, names: Iterable[str]) -> Table:
    """Return `table` with the columns `names` in memory. They and their cached results are freed with that copy."""
    if get_max_loaded_rows(table) < len(table):
        for name in names:
            table = table.with_column(name, table[name])
    return table
