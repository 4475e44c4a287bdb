"""A column that is memory-mapped from the cache."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from zoo.readers.cells import concat_cells


@dataclass(frozen=True)
class DiskColumn:
    """A column in memory-mapped chunks. `take` loads up to `max_loaded_rows` rows, and otherwise returns a view."""

    chunks: list[pa.Array]
    offsets: np.ndarray  # the first row index of each chunk, then the total row count
    max_loaded_rows: int  # the number of table rows that fit in memory
    row_indices: np.ndarray | None = None  # the rows of this view; None for all rows

    def __len__(self) -> int:
        return int(self.offsets[-1]) if self.row_indices is None else len(self.row_indices)

    def __getitem__(self, row_slice: slice) -> "pa.Array | DiskColumn":
        return self.take(np.arange(*row_slice.indices(len(self))))

    def take(self, indices: np.ndarray) -> "pa.Array | DiskColumn":
        view = replace(self, row_indices=indices if self.row_indices is None else self.row_indices[indices])
        return view if len(indices) > self.max_loaded_rows else view.to_arrow()

    def to_arrow(self) -> pa.Array:
        """Load the rows into one Arrow array."""
        if (indices := self.row_indices) is None:
            return concat_cells(self.chunks)
        if (np.diff(indices) < 0).any():
            sorted_indices, inverse = np.unique(indices, return_inverse=True)
            return replace(self, row_indices=sorted_indices).to_arrow().take(inverse)
        bounds = indices.searchsorted(self.offsets)
        chunk_indices = np.flatnonzero(np.diff(bounds))
        arrays = [self.chunks[i].take(indices[bounds[i] : bounds[i + 1]] - self.offsets[i]) for i in chunk_indices]
        return concat_cells(arrays or [self.chunks[0][:0]])
