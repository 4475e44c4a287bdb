"""Finding and reading the column that holds the time of each observation."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np

from zoo.data.caching.redaction import is_hashed
from zoo.data.raw_dataset import RawDataset
from zoo.errors import ZooError
from zoo.preprocessing import Columns, Feature
from zoo.preprocessing.features.column_types import infer_column_kind
from zoo.readers import Table, load_columns, subsample_table
from zoo.readers.parsing import dates
from zoo.readers.parsing.numbers import infer_number_format, parse_numbers
from zoo.utils.log import discard_message, redirect_logs

NO_TIME = "none"
MIN_ROW_COUNT = 50
MAX_MISSING_FRACTION = 0.05
MAX_TIE_FRACTION = 0.25  # of the rows that have the most frequent date
MIN_SORTED_FRACTION = 0.9  # of the changes between adjacent rows. It allows series that follow one another
MAX_UNSORTED_DAYS = 25 * 365  # irregular dates in no order that span more are taken for birth dates
KIND_SAMPLE_SIZE = 1000
# Both are matched against a name in lower case, with spaces between its words.
ATTRIBUTE_NAME_PATTERN = re.compile(
    r"birth|geburt|geboorte|naissance|nacimiento|nascimento|nascita|生年|出生|expir|anniversar"
    r"|\b(dob|d o b|bday|born|built|founded|established|hired?|since|until|due|maturity)\b"
)
EVENT_NAME_PATTERN = re.compile(
    r"^(date|day|week|month|time|datetime|timestamp|ds)$|\b(order|transaction|event|sales?|sold|created|observ\w+)\b"
)


def assign_times(dataset: RawDataset, name: str, is_required: bool) -> RawDataset:
    """Return `dataset` with the times in column `name`. Unless `is_required`, it may be absent or incomplete."""
    if not is_required:
        times = _read_optional_times(dataset.table, name, dataset.inputs) if name else None
        return dataset if times is None else replace(dataset, times=times, time_column=name)
    times = _read_times(dataset.table, name, dataset.inputs)
    if len(missing := np.flatnonzero(np.isnan(times))):
        raise dataset.table.build_cell_error(
            name, missing, "is missing, and `data.time` requires a value in every row."
        )
    return replace(dataset, times=times, time_column=name)


def is_interleaved(train: RawDataset, table: Table, name: str) -> bool:
    """Return whether most rows of `table` precede the latest tenth of `train`, so that they are not its future."""
    train_times, times = (_read_times(rows, name, train.inputs) for rows in (train.table, table))
    return bool(np.mean(times < np.nanquantile(train_times, 0.9)) > 0.5)


def _read_times(table: Table, name: str, inputs: Feature) -> np.ndarray:
    """Return the dates, times or numbers in column `name` as floats, with NaN for a missing value."""
    table, columns = load_columns(table, [name]), inputs.get_component(Columns)
    if columns and columns.kinds.get(name) == "date":  # its format is stored
        return columns.parse_column(table, name)
    if (kind := infer_column_kind(table, name)) == "time":
        return dates.parse_times(table, name)
    if kind == "date" or dates.is_date_column(table, name):
        return dates.parse_dates(table, name, dates.infer_date_format(table, name))
    return parse_numbers(table, name, infer_number_format(table, name))


def _read_optional_times(table: Table, name: str, inputs: Feature) -> np.ndarray | None:
    """Return the result of `_read_times`, or None if the column is absent or unreadable."""
    with suppress(ZooError), redirect_logs(discard_message):
        return _read_times(table, name, inputs)
    return None


def detect_time_column(dataset: RawDataset, target_columns: list[str]) -> str:
    """Return the name of the date column that is most likely the time of the observations, or ""."""
    if len(dataset) < MIN_ROW_COUNT or not (names := _find_date_columns(dataset, target_columns)):
        return ""
    table, ranks = subsample_table(dataset.table)[0], {}
    for name in names:
        words = re.sub(r"[\W_\d]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower()
        if ATTRIBUTE_NAME_PATTERN.search(words):
            continue
        times = _read_optional_times(table, name, dataset.inputs)
        if times is None or np.isnan(times).mean() > MAX_MISSING_FRACTION:
            continue
        times = times[~np.isnan(times)]
        distinct, counts = np.unique_counts(times)
        if counts.max() > MAX_TIE_FRACTION * len(times):
            continue
        steps, gaps = np.diff(times), np.diff(np.sort(distinct))
        is_sorted = max((steps > 0).sum(), (steps < 0).sum()) >= MIN_SORTED_FRACTION * np.count_nonzero(steps)
        # Series have equal gaps, such as months or working days, and about as many rows at each time.
        is_regular = np.mean(abs(gaps / np.median(gaps) - 1) < 0.15) > 0.75 and counts.std() < 0.25 * counts.mean()
        is_event = EVENT_NAME_PATTERN.search(words) is not None
        if is_sorted or is_regular or np.ptp(np.quantile(times, [0.05, 0.95])) <= MAX_UNSORTED_DAYS:
            ranks[name] = is_sorted, is_event, np.median(times)  # an entity's dates precede its observations
    return max(ranks, key=ranks.__getitem__, default="")


def _find_date_columns(dataset: RawDataset, target_columns: list[str]) -> list[str]:
    """Return the date columns, whether they are inputs or not. The redacted columns of a large table are omitted."""
    table, columns = dataset.table, dataset.inputs.get_component(Columns)
    names = [name for name, kind in columns.kinds.items() if kind == "date"] if columns else []
    used_indices = set(map(table.get_column_index, (*dataset.inputs.required_columns, *target_columns)))
    if unused_names := [name for name in table.readable_names if table.get_column_index(name) not in used_indices]:
        sample = table.take(np.arange(0, len(table), 1 + len(table) // KIND_SAMPLE_SIZE))
        for name in unused_names:
            with suppress(ZooError):
                if not is_hashed(sample[name]) and infer_column_kind(sample, name) == "date":
                    names.append(name)
    return names
