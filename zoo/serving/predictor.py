"""Predicting on the rows of several requests in one batch, with results that are independent of the batching."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from zoo.errors import CellError, ZooError
from zoo.inference import TrainedModel
from zoo.preprocessing import PredictionOptions, to_json_rows
from zoo.preprocessing.chunks import EncodedChunk
from zoo.preprocessing.features.mixed import PLACEHOLDER_IMAGE
from zoo.readers import Table
from zoo.readers.cells import Cells, cells_from_python, to_object_array
from zoo.readers.parsing.dates import DAY_AND_MONTH
from zoo.serving.protocol import RequestError, RequestParser, Row

IMAGE_CHUNK_SIZE = 64  # bounds the memory of decoded images
# By column kind. The readers resolve values such as 1,234 and 01/02/2024 from the table's other rows.
AMBIGUOUS_VALUES = {
    "number": re.compile(r"\d[.,]\d{3}(?!\d)"),
    "date": re.compile(rf"^\s*{DAY_AND_MONTH.pattern}"),
}


@dataclass(frozen=True)
class Predictions:
    """The output rows of one request."""

    rows: list[dict[str, Any]]
    batch_drift_counts: np.ndarray  # one per `Feature.drift_keys`, summed over all requests in the batch


JobResult = Predictions | Exception


class Predictor:
    """Runs a model on parsed requests, and accumulates their drift counts."""

    def __init__(self, model: TrainedModel, parser: RequestParser) -> None:
        self.model, self.parser = model, parser
        self.feature = model.data_spec.inputs
        self.read_options = replace(model.read_options, version=self.feature.reader_version)
        self.drift_counts = np.zeros(len(self.feature.drift_keys), np.int64)
        kinds = parser.column_kinds.items()
        self.ambiguous_patterns = {name: AMBIGUOUS_VALUES[kind] for name, kind in kinds if kind in AMBIGUOUS_VALUES}

    def depends_on_other_rows(self, rows: list[Row]) -> bool:
        """Return whether the parsing or the predictions of `rows` could depend on other rows in the same batch."""
        return not self.feature.has_independent_rows or any(
            isinstance(row[name], str) and pattern.search(row[name])
            for name, pattern in self.ambiguous_patterns.items()
            for row in rows
        )

    def predict_requests(self, requests: list[list[Row]], options: PredictionOptions) -> list[JobResult]:
        """Return each request's predictions or exception. A failed batch is bisected to isolate invalid requests."""
        try:
            batch = self._predict_rows([row for rows in requests for row in rows], options)
        except Exception as error:
            if len(requests) == 1:
                return [error]
        else:
            if len(requests) == 1:  # a forecast has other rows than its request
                return [batch]
            output_rows = iter(batch.rows)
            return [Predictions(list(islice(output_rows, len(rows))), batch.batch_drift_counts) for rows in requests]
        middle = len(requests) // 2
        return self.predict_requests(requests[:middle], options) + self.predict_requests(requests[middle:], options)

    def _predict_rows(self, rows: list[Row], options: PredictionOptions) -> Predictions:
        loop = self.model.create_prediction_loop(options)
        output_rows = []
        drift_counts = np.zeros_like(self.drift_counts)
        for table in self._iter_tables(rows):
            try:
                encoded = self.feature.encode(table)
                if encoded.unreadable:
                    index, cause = min(encoded.unreadable.items())
                    field = self.parser.format_field_path(table.row_numbers[index], self.parser.image_columns[0])
                    raise RequestError(422, f"{cause}.", field)
                samples = np.arange(encoded.sample_count or len(table))
                if len(samples) > (limit := self.parser.max_sample_count) and encoded.sample_count:
                    raise RequestError(413, f"has {len(samples):,} series. The limit is {limit:,}.", "inputs")
                output_rows += to_json_rows(loop.predict_chunk(EncodedChunk(encoded, samples, {}, table)))
            except CellError as error:  # only the first line, as the others suggest flags for reading files
                field = self.parser.format_field_path(table.row_numbers[error.row], error.column)
                raise RequestError(422, error.problem.partition("\n")[0], field) from error
            except ZooError as error:
                raise RequestError(422, str(error)) from error
            drift_counts += encoded.drift_counts.ravel()
        self.drift_counts += drift_counts
        return Predictions(output_rows, drift_counts)

    def label_drift_counts(self, counts: np.ndarray) -> list[dict[str, Any]]:
        """Return the nonzero `counts`, each with its column and kind."""
        pairs = zip(self.feature.drift_keys, counts.tolist(), strict=True)
        return [{"column": column, "kind": kind, "count": count} for (column, kind), count in pairs if kind and count]

    def _iter_tables(self, rows: list[Row]) -> Iterator[Table]:
        names = list(self.parser.column_kinds)
        chunk_size = IMAGE_CHUNK_SIZE if self.parser.image_columns else len(rows)
        for start in range(0, len(rows), chunk_size):
            chunk = rows[start : start + chunk_size]
            columns = [self._build_cells(chunk, name) for name in names]
            yield Table("the request", names, columns, np.arange(len(chunk)) + start, self.read_options)

    def _build_cells(self, rows: list[Row], name: str) -> Cells:
        if name in self.parser.image_columns:
            return to_object_array([io.BytesIO(row[name]) if row[name] else PLACEHOLDER_IMAGE for row in rows])
        return cells_from_python([row[name] for row in rows])

    def warm_up_model(self) -> None:
        """Predict on an example row, so that the slow first forward pass does not delay a request."""
        Image.new("L", (8, 8)).save(image := io.BytesIO(), "PNG")
        row = {name: column.example for name, column in self.feature.schema.items()}
        self.predict_requests([[row | dict.fromkeys(self.parser.image_columns, image.getvalue())]], PredictionOptions())
        self.drift_counts[:] = 0
