"""Reading and encoding a prediction input one chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from zoo.errors import ZooError
from zoo.prediction_options import PredictionOptions
from zoo.preprocessing.arrays import EncodedInputs
from zoo.preprocessing.data_spec import DataSpec
from zoo.preprocessing.explanations import ForwardFunction, compute_explanations
from zoo.preprocessing.features.base import Feature
from zoo.preprocessing.prediction_columns import PredictionColumns
from zoo.readers import ReadOptions, Table, fold_name
from zoo.utils.formatting import format_count, format_list
from zoo.utils.log import log_warning

MAX_OUTPUT_CELLS = 2**22  # per chunk


class UnreadableImagesError(ZooError):
    """An input has images that cannot be decoded. The message lists them all."""


@dataclass(frozen=True)
class EncodedChunk:
    """The rows of a prediction input whose output is computed and written together."""

    encoded: EncodedInputs
    rows: np.ndarray  # indices into `encoded.arrays` and `table`
    carried_columns: PredictionColumns  # copied to the output, with a value for each of `rows`
    table: Table

    def build_output_columns(
        self, data_spec: DataSpec, output: np.ndarray, options: PredictionOptions, forward: ForwardFunction
    ) -> PredictionColumns:
        """Return the carried and predicted columns for `output`. `forward` is called only for explanations."""
        arrays = self.encoded.arrays
        output, embeddings = (output["output"], output["embedding"]) if options.embeddings else (output, None)
        columns = data_spec.target.get_typed_predictions(output, options)
        if options.interval:
            columns |= data_spec.target.compute_intervals(output, options.interval, arrays, self.rows)
        if options.explain:
            table = self.table.take(self.rows)
            columns["explanation"] = compute_explanations(data_spec, table, arrays, self.rows, options, forward)
        if embeddings is not None:
            offsets = np.arange(len(embeddings) + 1) * embeddings.shape[1]
            columns["embedding"] = pa.ListArray.from_arrays(offsets, embeddings.ravel())
        if duplicates := self.carried_columns.keys() & columns.keys():
            raise ZooError(f"`carry`: {format_list(duplicates)} is also an output column. Rename it in the input.")
        key_columns = self.encoded.get_key_columns(self.rows) if self.encoded.get_key_columns else {}
        return self.carried_columns | key_columns | columns


def iter_encoded_chunks(
    feature: Feature, source: Any, carry: list[str], read_options: ReadOptions, skip_unreadable: bool, output_size: int
) -> Iterator[EncodedChunk]:
    """Yield `source` in chunks whose output, at `output_size` values per row, fits in MAX_OUTPUT_CELLS.

    Unreadable images and data drift are reported after the last chunk.
    """
    drift_counts: Any = 0
    row_count = 0
    errors: dict[str, str] = {}  # by image location
    chunk_size = max(1, MAX_OUTPUT_CELLS // output_size)
    source = [source.to_dict()] if is_series_row(source, feature) else source
    for table, carried in feature.iter_tables(source, carry, replace(read_options, version=feature.reader_version)):
        encoded = feature.encode(table)
        for row, error in sorted(encoded.unreadable.items()):
            path = str(carried["path"][row]) if "path" in carried else None
            errors[format_image_location(table, row, path)] = error
        if encoded.unreadable:
            readable = np.delete(np.arange(len(table)), list(encoded.unreadable))
            table = table.take(readable)
            carried = {
                name: [values[row] for row in readable] if isinstance(values, list) else values.take(readable)
                for name, values in carried.items()
            }
        drift_counts += encoded.drift_counts
        row_count += len(table)
        if errors and not skip_unreadable:
            continue  # only decode the remaining images, so that one error lists all the unreadable ones
        sample_count = encoded.sample_count or len(table)
        for start in range(0, sample_count, chunk_size):
            stop = min(start + chunk_size, sample_count)
            carried_slice = {name: values[start:stop] for name, values in carried.items()}
            yield EncodedChunk(encoded, np.arange(start, stop), carried_slice, table)
    report_unreadable(errors, skip_unreadable and row_count > 0, "skip_unreadable")
    if row_count:
        for topic, message in feature.iter_drift_warnings(drift_counts, row_count):
            log_warning(topic, message)


def is_series_row(source: Any, feature: Feature) -> bool:
    """Return whether `source` is one row of a pandas frame, and not a Series of texts or images."""
    if not (hasattr(type(source), "to_dict") and getattr(source, "ndim", None) == 1):
        return False
    if not feature.scalar_kind:
        return True
    keys = source.index if source.index.dtype.kind == "O" else ()
    return fold_name(feature.required_columns[0]) in (fold_name(str(key)) for key in keys)


def format_image_location(table: Table, row: int, path: str | None) -> str:
    """Return an image's location for a message: its path, and its row number if it comes from a table."""
    if table.row_unit in ("file", "sample", "image"):
        return path or f"image {table.row_numbers[row]}"
    location = f"{table.source_name}, {table.format_rows(np.array([row]))}"
    return f"{location}, {path}" if path else location


def report_unreadable(errors: dict[str, str], skip: bool, option_name: str) -> None:
    """Raise UnreadableImagesError for any `errors`, which are keyed by image, or only warn if `skip`."""
    if not errors:
        return
    lines = "".join(f"\n  {location}: {error}" for location, error in errors.items())
    summary = f"{format_count(len(errors), 'image')} could not be read:{lines}"
    if not skip:
        raise UnreadableImagesError(f"{summary}\nRepair or convert them, or skip them: `{option_name}=true`")
    log_warning("Left out", summary)
