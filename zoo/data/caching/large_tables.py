"""Reading a table of any size. A small one stays in memory, and a large one is spilled to the cache."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from zoo.data.caching.memory_mapped import append_rows
from zoo.data.caching.redaction import Redaction
from zoo.errors import ZooError
from zoo.preprocessing.features.text import iter_text_chunks
from zoo.readers import MinVersion, ReadOptions, Table, is_frame, iter_table_chunks, read_table
from zoo.readers.cells import to_text_cells
from zoo.readers.disk_column import DiskColumn
from zoo.readers.multi_file import list_table_files, validate_single_split
from zoo.readers.out_of_core import get_max_loaded_rows
from zoo.readers.table import concat_tables
from zoo.readers.table_reader import read_aligned_chunks
from zoo.storage.cache import get_or_build_entry
from zoo.utils.console import ProgressReporter

MAX_IN_MEMORY_BYTES = 192 * 2**20  # a larger table is spilled, and fitted on a subsample of half this size


def read_full_table(
    source: Any, required_columns: Sequence[str], read_options: ReadOptions, redaction: Redaction
) -> Table:
    """Return all rows of `source`. `redaction` applies if the table is spilled to disk."""
    if is_frame(source) or read_options.version < MinVersion.CHUNKED_TABLES:
        return read_table(source, required_columns, read_options)
    files = list_table_files(source)
    validate_single_split(source, files)
    return _collect_chunks(read_aligned_chunks(source, files, required_columns, read_options), files, redaction)


def build_text_table(
    columns: list[tuple[str, Iterable[str]]],
    source_name: str,
    row_unit: str,
    files: list[Path],
    read_options: ReadOptions,
) -> Table:
    """Return a table of `columns`: pairs of a name and equally many texts, which are read lazily from `files`."""

    def iter_chunks() -> Iterator[Table]:
        names = [name for name, _ in columns]
        row_count = 0
        for chunk in zip(*(iter_text_chunks(texts) for _, texts in columns), strict=True):
            row_numbers = np.arange(len(chunk[0])) + row_count + 1
            row_count += len(row_numbers)
            yield Table(source_name, names, list(map(to_text_cells, chunk)), row_numbers, read_options, row_unit)
        if not row_count:
            raise ZooError(f"{source_name} has no rows.")

    return _collect_chunks(iter_chunks(), files, None)


def _collect_chunks(chunks: Iterator[Table], files: list[Path], redaction: Redaction | None) -> Table:
    """Concatenate `chunks` in memory, or spill them all to disk once they exceed MAX_IN_MEMORY_BYTES."""
    buffered, byte_count = [], 0
    for chunk in chunks:
        buffered.append(replace(chunk))  # the copy has an empty `Table.cache`
        byte_count += sum(cells.nbytes for cells in chunk.cells)
        if byte_count > MAX_IN_MEMORY_BYTES:
            header = replace(buffered[0], cells=[])
            buffered_chunks = (buffered.pop(0) for _ in range(len(buffered)))  # frees each chunk after writing
            return _spill_to_disk(header, chain(buffered_chunks, chunks), files, redaction)
    return concat_tables(buffered)


def _spill_to_disk(header: Table, chunks: Iterator[Table], files: list[Path], redaction: Redaction | None) -> Table:
    """Write `chunks` to the cache, and return `header` with memory-mapped columns."""

    def fill_entry(directory: Path) -> None:
        with (directory / "cells.arrows").open("wb") as sink, ProgressReporter("Reading", None) as progress:
            for chunk in chunks:  # one Arrow stream per chunk, because their dtypes may differ
                cells = (redaction.redact_columns(chunk) if redaction else chunk).cells
                batch = pa.record_batch(cells, list(map(str, range(len(cells)))))
                with pa.ipc.new_stream(sink, batch.schema) as writer:
                    writer.write_batch(batch)
                append_rows(directory / "places.npy", chunk.row_numbers)
                progress.update(progress.completed + len(chunk), f"{progress.completed + len(chunk):,} rows")
        (directory / "unreadable.json").write_text(json.dumps(header.metadata.column_errors), "utf-8")

    version = header.names, header.read_options, redaction
    directory = get_or_build_entry(("cells", files[0], len(files)), files, fill_entry, version)
    header.metadata.column_errors |= json.loads((directory / "unreadable.json").read_bytes())
    mapped_file = pa.memory_map(str(directory / "cells.arrows"))
    batches = []
    while mapped_file.tell() < mapped_file.size():
        batches += list(pa.ipc.open_stream(mapped_file))
    offsets = np.cumsum([0, *map(len, batches)])
    max_loaded_rows = max(1, int(offsets[-1] * MAX_IN_MEMORY_BYTES / 2 / mapped_file.size()))
    columns = zip(*(batch.columns for batch in batches), strict=True)
    cells = [DiskColumn(list(arrays), offsets, max_loaded_rows) for arrays in columns]
    return replace(header, cells=cells, row_numbers=np.asarray(np.load(directory / "places.npy", "r")))


def iter_with_progress(table: Table, topic: str) -> Iterator[Table]:
    """Yield the chunks of `table`, with a progress bar labeled `topic` if there are several."""
    if get_max_loaded_rows(table) >= len(table):
        yield table
        return
    with ProgressReporter(topic, len(table)) as progress:
        for chunk in iter_table_chunks(table):
            yield chunk
            progress.advance(len(chunk))


def map_chunks(function: Callable[[Table], np.ndarray], table: Table, topic: str) -> np.ndarray:
    """Apply `function` to each chunk of `table`, and concatenate the results."""
    return np.concatenate(list(map(function, iter_with_progress(table, topic))))
