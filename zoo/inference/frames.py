"""Returning predictions in memory: as rows, or as a data frame of the input's kind."""

from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from typing import Any

import pyarrow as pa

from zoo.errors import ZooError
from zoo.preprocessing import Feature, PredictionColumns, to_rows
from zoo.preprocessing.chunks import EncodedChunk, is_series_row

PredictChunks = Callable[[Iterator[EncodedChunk]], Iterable[PredictionColumns]]


def collect_predictions(
    predict: PredictChunks, chunks: Iterator[EncodedChunk], source: Any, feature: Feature, as_frame: bool
) -> Any:
    """Return the predictions for `chunks`, which were read from `source`, as a list of dicts or as a frame."""
    if not as_frame:
        return [row for columns in predict(chunks) for row in to_rows(columns)]
    libraries = {cls.__module__.partition(".")[0] for cls in type(source).__mro__}
    if libraries.isdisjoint({"polars", "pyarrow"}) and not find_spec("pandas"):
        raise ZooError("For this input, `as_frame` returns a pandas DataFrame. Run: pip install pandas")
    positions: list[int] = []  # in `source`; unreadable images have no prediction

    def record_positions(chunk: EncodedChunk) -> EncodedChunk:
        positions.extend(chunk.table.row_numbers[chunk.rows].tolist())
        return chunk

    tables = [pa.table(columns) for columns in predict(map(record_positions, chunks))]
    table = pa.concat_tables(tables, promote_options="permissive") if tables else pa.table({"prediction": []})
    if "pyarrow" in libraries:
        return table
    if "polars" in libraries:
        import polars

        return polars.from_arrow(table)
    frame = table.to_pandas(integer_object_nulls=True)  # float64 would round large IDs
    if "pandas" not in libraries or not feature.has_independent_rows:
        return frame
    if is_series_row(source, feature):
        return frame.set_axis([source.name])
    return frame.set_axis(source.index if len(frame) == len(source) else source.index[positions])
