"""The input of forecasting: a long table, whose rows are the steps of one or more series."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from zoo.errors import ZooError
from zoo.preprocessing.arrays import BatchIndexable, EncodedInputs
from zoo.preprocessing.features.base import ColumnSchema, Feature, Occlusion, TableChunk
from zoo.preprocessing.features.columns import Columns
from zoo.preprocessing.prediction_columns import PredictionColumns
from zoo.preprocessing.series.covariates import count_inputs, encode_covariates
from zoo.preprocessing.series.panel import Panel, WindowArray
from zoo.preprocessing.series.rows import SeriesRows, format_times, parse_labels, parse_times
from zoo.readers import FileSet, ReadOptions, Table, is_frame, read_table
from zoo.readers.parsing.frequency import Frequency
from zoo.readers.parsing.numbers import NumberFormat, parse_numbers
from zoo.utils.formatting import format_count, format_list
from zoo.utils.log import log_warning

MIN_HISTORY_LENGTH = 3
MAX_MAGNITUDE = 1e18  # its square is finite in float32


@dataclass(frozen=True)
class Series(Feature):
    """Time series in a long table. A sample is one series at one origin.

    A network's `forward` receives three float32 arrays, with NaN for missing values:
    `history` (batch, history_length, 1 + covariates) has the target in its own units, then the covariates;
    `future` (batch, horizon, covariates + calendar inputs) has what is known about the steps to forecast;
    `static` (batch, 2 + static inputs) starts with the scale of MASE, and 1 if no earlier value is negative.

    Args:
        time_column: The column of dates or integers.
        series_columns: The columns that identify a series. Empty if the table is one series.
        target_column: The column to forecast.
        time_format: The `DateFormat` of dates, or the `NumberFormat` of integers.
        target_format: How the target is parsed.
        frequency_fields: The fields of the `Frequency`.
        horizon: The number of steps to forecast.
        seasons: The lengths of the seasonal cycles in steps, shortest first. `[1]` if there is none.
        calendar_periods: The periods of the calendar's sine and cosine inputs, in milliseconds.
        window_length: The number of latest steps that the network reads in full.
        context_length: The number of latest steps in which the network looks up seasonal lags.
        history_length: The number of latest steps that a pretrained model reads.
        covariate_fields: The fields of the `Columns` of all other inputs, if there are any.
        static_columns: Those of them that are constant within each series.
    """

    type_name: ClassVar = "Series"
    dynamic_axes: ClassVar = {"history": {0: "batch"}, "future": {0: "batch"}, "static": {0: "batch"}}
    input_help: ClassVar = "a CSV, TSV, JSON, Parquet or xlsx file with the history of each series"
    has_independent_rows: ClassVar = False

    time_column: str
    series_columns: list[str]
    target_column: str
    time_format: dict[str, Any]
    target_format: NumberFormat
    frequency_fields: dict[str, Any] = field(default_factory=dict)
    horizon: int = 1
    seasons: list[int] = field(default_factory=list)
    calendar_periods: list[float] = field(default_factory=list)
    window_length: int = 0
    context_length: int = 0
    history_length: int = 0
    covariate_fields: dict[str, Any] | None = None
    static_columns: list[str] = field(default_factory=list)

    @cached_property
    def frequency(self) -> Frequency:
        return Frequency(**self.frequency_fields)

    @cached_property
    def covariates(self) -> Columns | None:
        return Columns(**self.covariate_fields) if self.covariate_fields else None

    @property
    def dynamic_columns(self) -> list[str]:
        """The covariates that change over time."""
        return [name for name in self.covariates.kinds if name not in self.static_columns] if self.covariates else []

    @property
    def input_sizes(self) -> tuple[int, int, int]:
        """The number of dynamic covariate inputs, of calendar inputs, and of static inputs."""
        dynamic, static = (count_inputs(self.covariates, self.static_columns, flag) for flag in (False, True))
        return dynamic, 1 + 2 * len(self.calendar_periods), static

    @cached_property
    def schema(self) -> dict[str, ColumnSchema]:
        time = ColumnSchema("number", 1) if self.frequency.unit == "integer" else ColumnSchema("date", "2024-01-01")
        target = ColumnSchema("number", 1.0, decimal=self.target_format["decimal"])
        schema = dict.fromkeys(self.series_columns, ColumnSchema("category", "A"))
        schema |= {self.time_column: time, self.target_column: target}
        return schema | (self.covariates.schema if self.covariates else {})

    @property
    def drift_keys(self) -> list[tuple[str, str]]:
        return self.covariates.drift_keys if self.covariates else []

    @property
    def required_types(self) -> list[type]:
        return [Series, Columns]

    def iter_drift_warnings(self, drift_counts: np.ndarray, row_count: int) -> Iterator[tuple[str, str]]:
        if self.covariates:  # future rows need not repeat the static columns, so missing values are expected
            yield from (
                item for item in self.covariates.iter_drift_warnings(drift_counts, row_count) if item[0] != "Missing"
            )

    def iter_occlusions(self, table: Table, arrays: dict[str, np.ndarray]) -> Iterator[Occlusion]:
        raise ZooError("`explain` does not apply to forecasts.")

    def iter_tables(self, source: Any, carry: list[str], read_options: ReadOptions) -> Iterator[TableChunk]:
        """Yield all of `source` as one table, because a series' rows may be anywhere in it."""
        if carry:
            raise ZooError("`carry` does not apply to forecasts, whose rows are future steps and not input rows.")
        if not (is_frame(source) or isinstance(source, str | Path | FileSet)):
            raise ZooError("This model takes a history: pass a file, a data frame, or a list with a dict for each row.")
        yield read_table(source, self.required_columns, replace(read_options, carry=self.series_columns)), {}

    def parse_rows(self, table: Table) -> SeriesRows:
        """Return the series, time and target of each row of `table`."""
        values = parse_numbers(table, self.target_column, self.target_format, "")
        if len(invalid_rows := np.flatnonzero(abs(values) > MAX_MAGNITUDE)):
            raise table.build_cell_error(self.target_column, invalid_rows, f"exceeds {MAX_MAGNITUDE:g}.")
        times = parse_times(table, self.time_column, self.time_format)
        return SeriesRows(table, *parse_labels(table, self.series_columns), times, values)

    def build_panel(self, *parts: SeriesRows) -> tuple[Panel, np.ndarray]:
        """Return the rows of all `parts` on one grid, whose `rows` count through them, and the last's drift counts."""
        indices: dict[tuple, int] = {}
        arrays = []
        for part in parts:
            codes = np.take([indices.setdefault(label, len(indices)) for label in part.labels], part.codes)
            dynamic, static, drift_counts = encode_covariates(self.covariates, self.static_columns, part.table)
            arrays.append((codes, part.times, np.column_stack([part.values.astype(np.float32), dynamic]), static))
        codes, times, channels, static = map(np.concatenate, zip(*arrays, strict=True))
        panel = Panel.from_rows(codes, times, channels, static, self.frequency, self.horizon, self.seasons[0])
        return panel, drift_counts

    def build_windows(self, panel: Panel, origins: np.ndarray, history_length: int) -> dict[str, BatchIndexable]:
        """Return the network's inputs at `origins`."""
        functions = {
            "history": partial(panel.get_history, length=history_length),
            "future": partial(self._get_future, panel),
            "static": partial(self._get_static, panel),
        }
        return {name: WindowArray(function, origins) for name, function in functions.items()}

    def _get_future(self, panel: Panel, origins: np.ndarray) -> np.ndarray:
        positions = origins[:, None] + np.arange(self.horizon)
        cycles = panel.times.take(positions)[..., None] / np.array(self.calendar_periods)
        angles = (2 * np.pi * (cycles - np.floor(cycles))).astype(np.float32)
        distances = np.broadcast_to(np.linspace(-1, 1, self.horizon, dtype=np.float32), positions.shape)[..., None]
        return np.concatenate(
            [panel.channels.take(positions, 0)[..., 1:], distances, np.sin(angles), np.cos(angles)], 2
        )

    def _get_static(self, panel: Panel, origins: np.ndarray) -> np.ndarray:
        return np.concatenate([panel.statistics.take(origins, 0), panel.static.take(panel.series.take(origins), 0)], 1)

    def encode(self, table: Table) -> EncodedInputs:
        """Return one sample for each series, whose origin follows its last target value."""
        rows = self.parse_rows(table)
        rows.validate_times(self.frequency)
        self.validate_history(rows)
        panel, drift_counts = self.build_panel(rows)
        if self.dynamic_columns:
            future_rows = panel.rows.take(panel.ends[:, None] + np.arange(self.horizon))
            if len(codes := np.flatnonzero((future_rows < 0).any(1))):
                log_warning(
                    "Covariates",
                    f"{format_list(self.dynamic_columns)} are unknown for some future steps of {len(codes):,} series, "
                    f"so their forecasts are less accurate than the backtest's. Add "
                    f"{format_count(self.horizon, 'row')} with an empty {self.target_column!r} to each series",
                )
        get_keys = partial(self.get_key_columns, table, panel, panel.rows.take(panel.ends - 1), panel.ends)
        arrays = self.build_windows(panel, panel.ends, self.history_length)
        return EncodedInputs(arrays, drift_counts, sample_count=len(panel.ends), get_key_columns=get_keys)

    def validate_history(self, rows: SeriesRows) -> None:
        """Raise ZooError if a series has no target value, and warn if one has less than a season of them."""
        counts = np.bincount(rows.codes, ~np.isnan(rows.values))
        if len(codes := np.flatnonzero(counts == 0)):
            raise ZooError(
                f"{rows.table.source_name}: the history is too short, as {self.target_column!r} has no value in "
                f"{rows.format_all_series(codes)}. Add earlier rows, or remove these."
            )
        min_length = max(MIN_HISTORY_LENGTH, self.seasons[0])
        if len(codes := np.flatnonzero(counts < min_length)):
            log_warning(
                "History",
                f"too short to be reliable, with fewer than {min_length} values: {rows.format_all_series(codes)}",
            )

    def get_key_columns(
        self, table: Table, panel: Panel, rows: np.ndarray, origins: np.ndarray, samples: np.ndarray
    ) -> PredictionColumns:
        """Return the series and the time of each step of `samples`. Each has an origin, and a row in `table`."""
        series_rows = np.repeat(rows.take(samples), self.horizon)
        columns = {}
        for name in self.series_columns:
            source_values = table.source_columns.get(table.names[table.get_column_index(name)])
            columns[name] = (table.get_text(name) if source_values is None else source_values).take(
                pa.array(series_rows)
            )
        times = panel.times.take(origins.take(samples)[:, None] + np.arange(self.horizon)).ravel()
        return columns | {self.time_column: format_times(times, table, self.time_column, self.time_format)}

    def create_example_inputs(self, count: int, length: int, rng: np.random.Generator) -> dict[str, Any]:
        covariate_count, calendar_size, static_size = self.input_sizes
        history = rng.normal(size=(count, self.history_length, 1 + covariate_count))
        history[:, :-1][rng.random(history[:, :-1].shape) < 0.1] = np.nan
        future = rng.normal(size=(count, self.horizon, covariate_count + calendar_size))
        static = np.column_stack([np.ones(count), np.arange(count) % 2, rng.normal(size=(count, static_size))])
        arrays = {"history": history, "future": future, "static": static}
        return {name: array.astype(np.float32) for name, array in arrays.items()}

    def __str__(self) -> str:
        description = f"series in steps of {self.frequency}"
        if self.seasons != [1]:
            description += f", with seasons of {' and '.join(map(str, self.seasons))} steps"
        if self.dynamic_columns:
            description += f"; known in advance: {format_list(self.dynamic_columns)}"
        return description + (f"; static: {format_list(self.static_columns)}" if self.static_columns else "")
