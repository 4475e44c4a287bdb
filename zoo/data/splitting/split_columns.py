"""Reading the group column that constrains a split, and dropping rows without a target."""

from dataclasses import replace

import numpy as np

from zoo.data.caching.large_tables import map_chunks
from zoo.data.caching.redaction import hash_column
from zoo.data.raw_dataset import RawDataset
from zoo.errors import ZooError
from zoo.readers import Table
from zoo.utils.formatting import format_count
from zoo.utils.log import log_warning


def read_groups(table: Table, name: str) -> np.ndarray:
    """Return a hash of each value of column `name`, or 0 where it is missing."""
    return map_chunks(lambda chunk: hash_column(chunk, name), table, "Grouping")


def group_by_id(dataset: RawDataset, name: str) -> RawDataset:
    """Return `dataset` grouped by column `name`. A row with no value is a group of its own."""
    hashes = read_groups(dataset.table, name)
    return replace(dataset, groups=np.where(hashes == 0, dataset.keys, hashes), group_column=name)


def drop_missing_targets(table: Table, is_missing: np.ndarray) -> Table:
    """Return `table` without the rows whose target `is_missing`, and log a warning that lists them."""
    if is_missing.all():
        raise ZooError(f"No row of {table.source_name} has a target.")
    if not len(rows := np.flatnonzero(is_missing)):
        return table
    log_warning(
        "Left out", f"{format_count(len(rows), 'row')} of {table.source_name} with no target: {table.format_rows(rows)}"
    )
    return table.take(np.flatnonzero(~is_missing))
