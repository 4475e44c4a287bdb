"""The result of the read stage: a dataset that is not yet split, fitted or encoded."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any, Self

import numpy as np

from zoo.preprocessing import Feature, Target
from zoo.readers import Table
from zoo.utils.formatting import format_path


@dataclass(frozen=True)
class RawDataset:
    """The rows of one source, such as `data.train`. Every array has one entry per row."""

    table: Table
    inputs: Feature  # how to read the input columns; possibly not fitted yet
    target: Target  # how to read the target columns; possibly not fitted yet
    targets: np.ndarray
    keys: np.ndarray  # hashes, which are equal for identical inputs
    fingerprint: str  # see `compute_fingerprint`
    cache_key: str = ""  # identifies this source's cache entries; if empty, the fingerprint does
    groups: np.ndarray | None = None  # a hash of each row's group, or 0 if it has none
    times: np.ndarray | None = None  # the values of `time_column`, or NaN where a detected column has none
    weights: np.ndarray | None = None  # those of `data.sample_weight`, which are all positive
    signatures: np.ndarray | None = None  # perceptual hashes, which are similar for near-duplicate images
    paths: np.ndarray | None = None  # each row's image file
    group_column: str = ""  # the detected ID column that `groups` came from; empty with `data.group`
    time_column: str = ""  # that of `data.time`, or the detected one
    groups_similar_rows: bool = True  # whether near-duplicate table rows stay in one split
    is_held_out: bool = False  # whether these are the rows that the model's own split held out

    def __len__(self) -> int:
        return len(self.table)

    @property
    def source_name(self) -> str:
        return self.table.source_name

    def take(self, rows: np.ndarray) -> Self:
        """Return the subset with these row indices, and a fingerprint of its own."""
        arrays: Any = {name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        fingerprint = compute_fingerprint(rows, [self.fingerprint])
        return replace(self, table=self.table.take(rows), fingerprint=fingerprint, **arrays)

    def get_row_locations(self, rows: np.ndarray) -> dict[str, list]:
        """Return output columns that locate `rows` in the source: image paths, or files and row numbers."""
        if self.paths is not None:
            return {"path": list(map(format_path, self.paths[rows]))}
        return self.table.locate_rows(rows)

    def format_time_range(self, rows: np.ndarray) -> str:
        """Return the earliest and the latest time of `rows`, as the source spells them."""
        assert self.times is not None
        times = self.times.take(rows)
        extremes = self.table.take(rows.take([np.argmin(times), np.argmax(times)]))
        texts = (text.removesuffix(" 00:00:00") for text in extremes.get_strings(self.time_column))
        return " to ".join(dict.fromkeys(texts))

    def get_previews(self, rows: np.ndarray) -> list:
        """Return the inputs of `rows` for display in a report."""
        return self.inputs.get_previews(self.table.take(rows)) if len(rows) else []


def compute_fingerprint(keys: np.ndarray, labels: Iterable[str]) -> str:
    """Return a hash of the input `keys` and the `labels`, in order. It does not depend on where the data is stored."""
    digest = hashlib.sha256(keys.ravel().data)
    separator = ""
    for chunk in batched(labels, 10_000):
        digest.update((separator + "\0".join(chunk)).encode(errors="surrogatepass"))
        separator = "\0"
    return digest.hexdigest()
