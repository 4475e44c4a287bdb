"""Arrays in .npy files, written in chunks and memory-mapped for reading."""

from pathlib import Path
from typing import Any

import numpy as np


class MemoryMappedArray:
    """Selected rows of a memory-mapped .npy file. It pickles as its path, so workers receive no copy of the data."""

    def __init__(self, path: Path, rows: np.ndarray | None = None) -> None:
        self.path, self.rows = path, rows
        self.array = np.asarray(np.load(path, mmap_mode="r"))

    def __len__(self) -> int:
        return len(self.array if self.rows is None else self.rows)

    def take(self, indices: np.ndarray) -> "MemoryMappedArray":
        return MemoryMappedArray(self.path, indices if self.rows is None else self.rows[indices])

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self.array[indices if self.rows is None else self.rows[indices]]

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryMappedArray, (self.path, self.rows)


def append_rows(path: Path, rows: np.ndarray) -> None:
    """Append `rows` to a .npy file, creating it if needed. NumPy pads the header so that the row count can grow."""
    if not path.exists():
        np.save(path, np.ascontiguousarray(rows))
        return
    with path.open("rb+") as file:
        np.lib.format.read_magic(file)
        (row_count, *row_shape), _, dtype = np.lib.format.read_array_header_1_0(file)
        header = {"descr": dtype.str, "fortran_order": False, "shape": (row_count + len(rows), *row_shape)}
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header)
        file.seek(0, 2)
        file.write(rows.astype(dtype, copy=False).tobytes())
