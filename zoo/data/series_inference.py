"""Inferring the `Series` feature of a training table. All but its covariates depend only on the timestamps."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from zoo.errors import ZooError
from zoo.preprocessing import Columns, Series
from zoo.preprocessing.features.column_types import infer_column_kind, is_numeric
from zoo.preprocessing.series.covariates import find_static_columns
from zoo.preprocessing.series.rows import SeriesRows
from zoo.readers import Table
from zoo.readers.parsing.dates import infer_date_format
from zoo.readers.parsing.frequency import DAY, WEEK, YEAR
from zoo.readers.parsing.numbers import infer_number_format

MIN_TRAINING_LENGTH = 8
WINDOW_HORIZONS, WINDOW_SEASONS, MIN_WINDOW_LENGTH = 4, 3, 24
MAX_SEASON = 2016  # a week in steps of five minutes
MAX_HISTORY_LENGTH = 1024  # unless the network's own context is longer
HARMONICS = {DAY: 2, WEEK: 3, YEAR: 2}  # of the calendar inputs, by period


def infer_series(
    table: Table, time: str, series: list[str], target: str, horizon: int, season: int | None
) -> tuple[Series, SeriesRows]:
    """Return the feature without its covariates, and the parsed rows. The arguments are the data options."""
    time, target, *series = (table.names[table.get_column_index(name)] for name in (time, target, *series))
    if len({time, target, *series}) < 2 + len(series):
        raise ZooError("`data.time`, `data.series` and `data.target` must name different columns.")
    if reserved := {time, *series} & {"prediction", "prediction_low", "prediction_high"}:
        raise ZooError(f"{min(reserved)!r} is also an output column. Rename it in {table.source_name}.")
    is_date = not is_numeric(table, time) or infer_column_kind(table, time) == "date"
    time_format: Any = infer_date_format(table, time) if is_date else infer_number_format(table, time, "")
    feature = Series(time, series, target, time_format, infer_number_format(table, target, ""))
    rows = feature.parse_rows(table)
    frequency = rows.infer_frequency(is_date)
    if time_format.get("time_zone") and frequency.duration < DAY:  # local times repeat when daylight saving ends
        feature = replace(feature, time_format=time_format | {"time_zone": "UTC"})
        rows = feature.parse_rows(table)
    rows.validate_times(frequency)

    counts = np.bincount(rows.codes, ~np.isnan(rows.values)).astype(int)
    if (length := int(counts.max())) < (min_length := max(MIN_TRAINING_LENGTH, 2 * horizon, 2 * (season or 0))):
        raise ZooError(
            f"{table.source_name}: the history is too short for `data.horizon={horizon}`"
            f"{f' and `data.season={season}`' if season else ''}. Training needs a series with {min_length:,} values, "
            f"but the longest, {rows.format_all_series(counts.argmax()[None])}, has {length:,}."
        )
    seasons = [count for count in frequency.seasons if (season or 1) < count <= min(MAX_SEASON, length // 2)]
    seasons = [season, *seasons] if season else seasons or [1]
    window_length = max(WINDOW_HORIZONS * horizon, WINDOW_SEASONS * seasons[0], MIN_WINDOW_LENGTH)
    window_length = min(window_length, max(length // 2, seasons[0]))
    context_length = max(window_length, seasons[-1] * (2 if length > 3 * seasons[-1] else 1) + seasons[0])
    calendar_periods = [
        period / harmonic
        for period, count in HARMONICS.items()
        for harmonic in range(1, count + 1)
        # With fewer than two cycles, the network could memorize dates.
        if 1.9 * frequency.duration < period / harmonic and 2 * period <= length * frequency.duration
    ]
    return replace(
        feature,
        frequency_fields=asdict(frequency),
        horizon=horizon,
        seasons=seasons,
        calendar_periods=calendar_periods,
        window_length=window_length,
        context_length=context_length,
        history_length=max(context_length, min(2 * length, MAX_HISTORY_LENGTH)),
    ), rows


def fit_covariates(feature: Series, columns: Columns, rows: SeriesRows, indices: np.ndarray) -> Series:
    """Return `feature` with `columns` as its covariates, fitted on the rows at `indices`."""
    if not columns.kinds:
        return feature
    columns = columns.fit(rows.table, indices)
    static_columns = find_static_columns(columns, rows.table.take(indices), rows.codes.take(indices))
    return replace(feature, covariate_fields=columns.to_dict()[columns.type_name], static_columns=static_columns)
