"""Copying data to an accelerator without blocking the host."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from zoo.batching.batch import Batch
from zoo.preprocessing import BatchIndexable, RaggedArray

MAX_DEVICE_MEMORY_FRACTION = 1 / 8  # of free GPU memory, per dataset
TRANSFER_CHUNK_SIZE = 2**26  # bytes in host memory at a time


def get_memory_budget(device: torch.device) -> float:
    """Return the number of bytes that one dataset may occupy on `device`; 0 unless it is CUDA."""
    return MAX_DEVICE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def get_byte_count(array: BatchIndexable, rows: np.ndarray) -> int:
    """Return the size of `array[rows]` as a `DeviceArray`."""
    if isinstance(array, RaggedArray):
        return 8 * int(array.lengths[rows].sum() + 2 * len(rows))  # int64 values and spans
    return array[rows[:1]].nbytes * len(rows)


@dataclass(frozen=True)
class DeviceArray:
    """Rows of a dense or ragged array, stored on a device."""

    values: Tensor  # for a ragged array, its concatenated sequences
    lengths: np.ndarray | None = None  # of the sequences; on the host, to size a batch without synchronizing
    spans: Tensor | None = None  # (rows, 2): each sequence's start and length

    @classmethod
    def from_array(cls, array: BatchIndexable, rows: np.ndarray, device: torch.device) -> Self:
        """Copy `array[rows]` to `device`, in chunks of about TRANSFER_CHUNK_SIZE."""
        chunks = np.array_split(rows, min(len(rows), 1 + get_byte_count(array, rows) // TRANSFER_CHUNK_SIZE))
        if not isinstance(array, RaggedArray):
            return cls(torch.cat([torch.from_numpy(array[chunk]).to(device) for chunk in chunks]))
        values = torch.cat([torch.from_numpy(array.gather_flat(chunk)).to(device) for chunk in chunks])
        lengths = array.lengths[rows]
        spans = np.stack([lengths.cumsum() - lengths, lengths], 1)
        return cls(values, lengths, torch.from_numpy(spans).to(device))

    def take_rows(self, indices: np.ndarray, device_indices: Tensor) -> Tensor:
        """Return the rows at `indices`, with sequences right-padded with 0. `device_indices` is their device copy."""
        if self.lengths is None or self.spans is None:
            return self.values[device_indices]
        positions = torch.arange(self.lengths[indices].max(), device=device_indices.device)
        starts, lengths = self.spans[device_indices].split(1, 1)  # (batch, 1) each
        return self.values[(starts + positions).clamp_max(len(self.values) - 1)] * (positions < lengths)


def prefetch_to_device(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Yield `batches` on `device`, while a thread fetches the next one and copies it on a separate CUDA stream."""
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def fetch_next_batch() -> tuple[Batch, torch.cuda.Event | None] | None:
        if (batch := next(batches, None)) is None:
            return None
        if stream is None:
            return batch.to(device), None
        with torch.cuda.stream(stream):
            return batch.to(device), stream.record_event()

    def record_stream(tensor: Tensor) -> Tensor:
        tensor.record_stream(torch.cuda.current_stream(device))  # stops the allocator from reusing its memory early
        return tensor

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(fetch_next_batch)
        while fetched := future.result():
            future = pool.submit(fetch_next_batch)
            batch, copy_event = fetched
            if copy_event is not None:
                torch.cuda.current_stream(device).wait_event(copy_event)
                batch = batch.map(record_stream)
            yield batch
