"""The rows of a long table, parsed as observations of series, and the checks of their timestamps."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo.errors import ZooError
from zoo.readers import Table
from zoo.readers.parsing import dates
from zoo.readers.parsing.categories import factorize_column, normalize_label
from zoo.readers.parsing.frequency import DAY, Frequency
from zoo.readers.parsing.numbers import parse_numbers
from zoo.readers.parsing.time_zones import get_utc_offsets
from zoo.utils.formatting import format_list

EPOCH_TIME = int(np.datetime64(dates.EPOCH, "ms").astype(np.int64))
# So many nearly equal gaps in a row are another frequency, not missing steps: within a series, or as all of it.
MIN_COARSE_GAPS, MIN_COARSE_SERIES_GAPS = 12, 6
MONTH_LENGTH_TOLERANCE = 0.11
MAX_STEPS_PER_ROW, MIN_STEP_LIMIT = 50, 1_000_000  # bound the memory of the missing steps
ISO_UNITS = {7: "M", 10: "D", 16: "m", 19: "s"}  # by the length of the text

Label = tuple[str, ...]  # a series' value in each of the columns of `data.series`


@dataclass(frozen=True)
class SeriesRows:
    """Each row's series, time and target value, which is NaN if it is missing."""

    table: Table
    labels: list[Label]
    codes: np.ndarray  # indices into `labels`
    times: np.ndarray
    values: np.ndarray

    @cached_property
    def consecutive_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The earlier and the later row of each pair that is adjacent in time within a series."""
        order = np.lexsort((self.times, self.codes))
        is_same_series = np.diff(self.codes.take(order)) == 0
        return order[:-1][is_same_series], order[1:][is_same_series]

    def format_series(self, rows: np.ndarray) -> str:
        """Return the series of the first of `rows`, with the locations of those that belong to it."""
        code = self.codes[rows[0]]
        name = f"series {'/'.join(self.labels[code])!r}" if self.labels[code] else "the series"
        return f"{name} ({self.table.format_rows(rows.compress(self.codes.take(rows) == code))})"

    def format_all_series(self, codes: np.ndarray) -> str:
        """Return the first few series of `codes`, with the locations of their rows."""
        names = [self.format_series(np.flatnonzero(self.codes == code)) for code in codes[:3]]
        return format_list(names) + (f" and {len(codes) - 3:,} more series" if len(codes) > 3 else "")

    def get_step_ranges(self, frequency: Frequency) -> tuple[np.ndarray, np.ndarray]:
        """Return the step numbers of each series' first and last target value."""
        observed = np.flatnonzero(~np.isnan(self.values))
        steps = frequency.to_steps(self.times.take(observed))[0]
        first_steps, last_steps = np.full(len(self.labels), steps.max()), np.full(len(self.labels), steps.min())
        np.minimum.at(first_steps, self.codes.take(observed), steps)
        np.maximum.at(last_steps, self.codes.take(observed), steps)
        return first_steps, last_steps

    def infer_frequency(self, is_date: bool) -> Frequency:
        earlier, later = map(self.times.take, self.consecutive_rows)
        if not (is_distinct := earlier != later).any():
            raise ZooError(
                f"{self.table.source_name}: no series has two distinct times, so the history is too short: "
                f"{self.format_all_series(np.arange(len(self.labels)))}. Check `data.series` and `data.time`."
            )
        return Frequency.infer(earlier[is_distinct], later[is_distinct], is_date)

    def validate_times(self, frequency: Frequency) -> None:
        """Raise ZooError if a series has duplicate timestamps, or steps of another size than `frequency`."""
        earlier, later = self.consecutive_rows
        if (is_duplicate := self.times.take(earlier) == self.times.take(later)).any():
            rows = np.stack([earlier[is_duplicate], later[is_duplicate]], 1).ravel()
            rows = rows.take(np.sort(np.unique(rows, return_index=True)[1]))  # keeps equal times adjacent
            raise ZooError(
                f"{self.table.source_name}: {self.format_series(rows)} has duplicate timestamps. Keep one row for "
                "each time, or name all the columns that identify a series in `data.series`."
            )
        steps, offsets = frequency.to_steps(self.times)
        gaps = steps.take(later) - steps.take(earlier)
        is_irregular = (gaps == 0) | (offsets.take(later) != offsets.take(earlier))
        if (is_irregular := is_irregular | _find_coarse_gaps(gaps, self.codes.take(later))).any():
            raise ZooError(
                f"{self.table.source_name} has mixed frequencies: the step is {frequency}, but not in "
                f"{self.format_series(later[is_irregular])}. Resample that series, or forecast it with another model."
            )
        if gaps.sum() > max(MIN_STEP_LIMIT, MAX_STEPS_PER_ROW * len(self.table)):
            raise ZooError(
                f"{self.table.source_name}: at a step of {frequency}, nearly all steps are missing. The longest gap "
                f"is in {self.format_series(later[[gaps.argmax()]])}. Correct that time, or aggregate the rows."
            )


def _find_coarse_gaps(gaps: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return a mask of the `gaps`, in steps, that are part of a long run of nearly equal ones above 1."""
    if not len(gaps):
        return np.zeros(0, bool)
    continues_run = (abs(np.diff(gaps)) <= MONTH_LENGTH_TOLERANCE * gaps[1:]) & (np.diff(codes) == 0)
    runs = np.append(0, ~continues_run).cumsum()
    run_lengths = np.bincount(runs).take(runs)
    is_whole_series = run_lengths == np.bincount(codes).take(codes)
    return (gaps > 1) & (run_lengths >= np.where(is_whole_series, MIN_COARSE_SERIES_GAPS, MIN_COARSE_GAPS))


def parse_labels(table: Table, columns: list[str]) -> tuple[list[Label], np.ndarray]:
    """Return the distinct values of `columns` in order of appearance, and each row's index into them."""
    labels: list[Label] = [()]
    codes = np.zeros(len(table), np.int64)
    for name in columns:
        texts, text_codes = factorize_column(table, name)
        if "" in texts:
            raise table.build_cell_error(name, np.flatnonzero(text_codes == texts.index("")), "names no series.")
        pairs = pa.array(codes * len(texts) + text_codes).dictionary_encode()
        indices: dict[Label, int] = {}
        pair_codes = [
            indices.setdefault((*labels[pair // len(texts)], normalize_label(texts[pair % len(texts)])), len(indices))
            for pair in pairs.dictionary.to_pylist()
        ]
        labels, codes = list(indices), np.take(pair_codes, pairs.indices.to_numpy())
    return labels, codes


def parse_times(table: Table, name: str, time_format: Any) -> np.ndarray:
    """Return the column `name` as the times of a `Frequency`. `time_format` is a DateFormat or a NumberFormat."""
    if "day_first" in time_format:
        times = np.round(dates.parse_dates(table, name, time_format) * DAY) + EPOCH_TIME
    else:
        times = parse_numbers(table, name, time_format, "")
    if len(invalid_rows := np.flatnonzero(times != np.round(times))):
        raise table.build_cell_error(name, invalid_rows, "is neither a date nor an integer, as `data.time` must be.")
    return times.astype(np.int64)


def format_times(times: np.ndarray, table: Table, name: str, time_format: Any) -> pa.Array:
    """Return `times` in the dtype of the column `name` or, if that is text, in ISO 8601 with the same fields."""
    if "day_first" not in time_format:
        return pa.array(times)
    datetimes, is_utc = times.astype("datetime64[ms]"), time_format.get("time_zone") == "UTC"
    if dates.is_date_column(table, name):
        array, dtype = pa.array(datetimes), table[name].type
        if getattr(dtype, "tz", None) and not is_utc:
            array = pc.assume_timezone(array, dtype.tz, ambiguous="earliest", nonexistent="latest")
        return array.cast(dtype)
    example = table.take(slice(1)).get_strings(name)[0]
    unit: Any = "ms" if (times % 1000).any() else "s" if (times % DAY).any() else "D"
    if unit != "ms" and re.fullmatch(r"\d{4}-\d\d(-\d\d([ T]\d\d:\d\d(:\d\d)?)?)?", example):
        iso_unit = ISO_UNITS[len(example)]
        unit = iso_unit if (datetimes.astype(f"datetime64[{iso_unit}]") == datetimes).all() else unit
    has_offset = is_utc and not np.isnat(get_utc_offsets(table, name)).all()
    texts = pa.array(np.datetime_as_string(datetimes, "s" if has_offset and unit == "D" else unit).tolist())
    if has_offset:
        texts = pc.binary_join_element_wise(texts, "+00:00", "")
    return texts if re.search(r"\dT\d", example) else pc.replace_substring(texts, "T", " ")
