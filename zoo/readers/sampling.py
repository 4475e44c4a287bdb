"""Sampling the rows of a table in one pass over its chunks."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from zoo.readers.table import Table, concat_tables


def sample_rows(chunks: Iterable[Table], sample_size: int) -> Table:
    """Return a uniform, reproducible sample of at most `sample_size` rows, in their original order.

    Each row gets a random key, and the rows with the smallest keys are kept.
    """
    rng = np.random.default_rng(0)
    row_count = 0
    sample: Table | None = None
    keys: np.ndarray = np.empty(0)
    for chunk in chunks:
        row_count += len(chunk)
        keys = np.append(keys, rng.random(len(chunk)))
        is_kept = keys <= np.partition(keys, min(sample_size, len(keys)) - 1)[:sample_size].max()
        old_indices, new_indices = map(np.flatnonzero, np.split(is_kept, [-len(chunk)]))
        keys = keys[is_kept]
        new_rows = chunk.take(new_indices)
        sample = concat_tables([sample.take(old_indices), new_rows]) if sample else new_rows
    assert sample is not None  # the readers raise an error for a table without rows
    return replace(sample, subsample_factor=row_count / len(sample))
