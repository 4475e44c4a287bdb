"""The encoded arrays that a network reads."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np


class BatchIndexable(Protocol):
    """Encoded values that return a whole batch when indexed with an array of row indices."""

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class RaggedArray:
    """Variable-length sequences in one flat array. Indexing returns a batch, right-padded with zeros."""

    values: BatchIndexable
    lengths: np.ndarray
    starts: np.ndarray

    @classmethod
    def from_lengths(cls, values: BatchIndexable, lengths: np.ndarray) -> Self:
        """Return the sequences of these `lengths`, which are consecutive in `values`."""
        return cls(values, lengths, lengths.cumsum() - lengths)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        mask = np.arange(self.lengths[rows].max()) < self.lengths[rows, None]
        padded = np.zeros(mask.shape, np.int64)
        padded[mask] = self.gather_flat(rows)
        return padded

    def gather_flat(self, rows: np.ndarray) -> np.ndarray:
        """Return the sequences at `rows`, concatenated without padding."""
        lengths = self.lengths[rows]
        shifts = np.repeat(self.starts[rows] - (lengths.cumsum() - lengths), lengths)
        return self.values[shifts + np.arange(len(shifts))].astype(np.int64)


@dataclass(frozen=True)
class EncodedInputs:
    """The rows of a table, encoded as a network's inputs."""

    arrays: dict[str, BatchIndexable]  # by input name, in the order of the network's arguments
    drift_counts: np.ndarray  # of inputs unlike the training data; `Feature.drift_keys` names each count
    unreadable: dict[int, str] = field(default_factory=dict)  # error messages of the omitted rows, by row index
    # Only if samples are not the table's rows: their number, and the output columns that identify some of them.
    sample_count: int | None = None
    get_key_columns: Callable[[np.ndarray], dict[str, Any]] | None = None

    @property
    def lengths(self) -> np.ndarray | None:
        """Each row's token count, or None if there is no text input."""
        return get_sequence_lengths(self.arrays)


def get_sequence_lengths(arrays: dict[str, BatchIndexable]) -> np.ndarray | None:
    """Return the lengths of the first `RaggedArray` in `arrays`, or None if there is none."""
    return next((array.lengths for array in arrays.values() if isinstance(array, RaggedArray)), None)


def hash_contents(contents: Iterable[bytes]) -> np.ndarray:
    """Return a 64-bit hash of each item, as an int64 array."""
    digests = b"".join(hashlib.sha256(content).digest()[:8] for content in contents)
    return np.frombuffer(digests, "<i8").copy()
