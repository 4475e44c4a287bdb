"""Cache entries for a table: its encoded arrays, its fitted tokenizers and its held-out rows."""

import json
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from zoo.data.caching.large_tables import iter_with_progress
from zoo.data.caching.memory_mapped import MemoryMappedArray, append_rows
from zoo.data.caching.redaction import Redaction
from zoo.data.raw_dataset import RawDataset, compute_fingerprint
from zoo.preprocessing import BatchIndexable, DataSpec, EncodedInputs, RaggedArray
from zoo.readers import FileMetadata, ReadOptions, Table, fold_name, iter_table_chunks
from zoo.storage.cache import get_or_build_entry
from zoo.utils.files import compute_digest

MAX_CACHED_VERSIONS = 8  # so that folds, and runs with other options, do not evict each other's entries


def encode_to_cache(raw_dataset: RawDataset) -> EncodedInputs:
    """Return the encoded inputs as memory-mapped arrays. On a cache miss, they are encoded in chunks."""

    def fill_entry(directory: Path) -> None:
        drift_counts = []
        for encoded in map(raw_dataset.inputs.encode, iter_with_progress(raw_dataset.table, "Encoding")):
            for name, array in encoded.arrays.items():
                append_rows(directory / f"{name}.npy", np.asarray(getattr(array, "values", array)))
                if isinstance(array, RaggedArray):
                    append_rows(directory / f"{name}.lengths.npy", array.lengths)
            drift_counts.append(encoded.drift_counts)
        np.save(directory / "unusual.npy", np.sum(drift_counts, 0))

    directory = _get_dataset_cache(raw_dataset, "inputs", None, fill_entry)
    arrays: dict[str, BatchIndexable] = {}
    for name in raw_dataset.inputs.dynamic_axes:
        arrays[name] = MemoryMappedArray(directory / f"{name}.npy")
        if (lengths_file := directory / f"{name}.lengths.npy").is_file():
            arrays[name] = RaggedArray.from_lengths(arrays[name], np.load(lengths_file))
    return EncodedInputs(arrays, np.load(directory / "unusual.npy"))


def get_cached_data_spec(raw_dataset: RawDataset, rows: np.ndarray, fit_spec: Callable[[], DataSpec]) -> DataSpec:
    """Return the result of `fit_spec`, cached for these training `rows`, because training a tokenizer is slow."""

    def fill_entry(directory: Path) -> None:
        (directory / "description.json").write_text(json.dumps(fit_spec().to_dict()), "utf-8")

    version = raw_dataset.target, compute_digest(rows.tobytes())
    directory = _get_dataset_cache(raw_dataset, "description", version, fill_entry)
    return DataSpec.from_dict(json.loads((directory / "description.json").read_bytes()))


def _get_dataset_cache(
    raw_dataset: RawDataset, entry_name: str, version: object, fill_entry: Callable[[Path], None]
) -> Path:
    """Return a cache directory that is rebuilt if the dataset's contents, its feature or `version` change."""
    fingerprint = raw_dataset.fingerprint
    for column in raw_dataset.inputs.case_insensitive_columns:  # row keys ignore case, but tokens may not
        texts = (text for chunk in iter_table_chunks(raw_dataset.table) for text in chunk.get_strings(column))
        fingerprint = compute_fingerprint(raw_dataset.keys, chain([fingerprint], texts))
    identity = raw_dataset.cache_key or fingerprint, entry_name
    return get_or_build_entry(identity, [], fill_entry, (fingerprint, raw_dataset.inputs, version), MAX_CACHED_VERSIONS)


def get_cached_rows(
    identity: object, files: list[Path], read_options: ReadOptions, redaction: Redaction, read_rows: Callable[[], Table]
) -> Table:
    """Return the required columns and the group column of `read_rows()`, which is called again if `files` change."""

    def fill_entry(directory: Path) -> None:
        table = read_rows()
        folded_names = map(fold_name, (*redaction.required, redaction.group_column))
        indices = {index for name in folded_names for index in table.column_indices.get(name, [])}
        names = [name for name in table.readable_names if table.get_column_index(name) in indices]
        table = redaction.redact_columns(replace(table, names=names, cells=[table[name] for name in names]))
        batch = pa.record_batch([table.row_numbers, *(table[name] for name in names)], ["", *names])
        with (directory / "rows.arrow").open("wb") as sink, pa.ipc.new_file(sink, batch.schema) as writer:
            writer.write_batch(batch)
        metadata = table.source_name, table.row_unit, table.metadata.separator
        (directory / "table.json").write_text(json.dumps(metadata), "utf-8")

    directory = get_or_build_entry(("rows", identity), files, fill_entry, (read_options, redaction))
    source_name, row_unit, separator = json.loads((directory / "table.json").read_bytes())
    batch = pa.ipc.open_file((directory / "rows.arrow").read_bytes()).get_batch(0)
    row_numbers, *cells = batch.columns
    metadata = FileMetadata(separator, files)
    return Table(source_name, batch.schema.names[1:], cells, row_numbers.to_numpy(), read_options, row_unit, metadata)
