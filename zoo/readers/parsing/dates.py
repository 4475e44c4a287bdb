"""Parsing dates and times. A date is a float number of days since EPOCH, and a time a float number of hours."""

import re
from datetime import date, datetime, timedelta
from typing import NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from zoo.readers.cells import DATE_ARRAY_TYPES, arrow_to_numpy, get_stored_numbers
from zoo.readers.parsing.categories import factorize_column
from zoo.readers.parsing.missing_values import get_missing_mask, mask_missing_values
from zoo.readers.parsing.numeric_dates import parse_numeric_date
from zoo.readers.parsing.time_zones import UTC_OFFSET, get_utc_offsets, infer_time_zone, to_local_times
from zoo.readers.table import Table, cache_in_table
from zoo.readers.versions import MinVersion
from zoo.utils.log import log_info

EPOCH = datetime(2000, 1, 1)
MONTH_PATTERN = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
TIME_PATTERN = r"((T|,? +)\d\d?[:.]\d\d.{0,22})?"
DAY_AND_MONTH = re.compile(rf"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{{4}}|\d\d){TIME_PATTERN}")
DATE_PATTERN = re.compile(
    rf"(?i)^([a-z]{{3,9}},? )?(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d{{4}}-(0[1-9]|1[0-2])"
    rf"|\d\d?[-/]\d\d?[-/]\d\d(\d\d)?|\d\d?\. ?\d\d?\. ?\d{{4}}|\d\d\.\d\d\.\d\d"
    rf"|(\d\d?(st|nd|rd|th|\.)?[- ]?)?{MONTH_PATTERN}[- ]?(\d\d?(st|nd|rd|th)?,? )?\d\d(\d\d)?){TIME_PATTERN}$"
)
DOTTED_TIME = re.compile(r"(?<=\d\d[ T])(\d\d?)\.(\d\d)(?:\.(\d\d))?$")
# A time of day or a duration: 18:30, 18.30.00, 6:30 PM, "2 days 01:00:00", "2 days", P2DT1H0M0S.
CLOCK_TIME = (
    r"(?:(-?\d+) days?,? \+?)?(\d+)(?::([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?"
    r"|\.([0-5]\d)\.([0-5]\d))(?: ?([ap])m)?"
)
ISO_DURATION = r"P(-?\d+)DT(\d+)H(\d+)M(\d+(?:\.\d+)?)S"
TIME_OR_DURATION = re.compile(rf"(?i)^(?:{CLOCK_TIME}|(-?\d+) days?|{ISO_DURATION})$")
NANOSECOND_DIGITS = r"(\.\d{6})\d+"
MIN_EPOCH_MILLISECONDS, MAX_EPOCH_MILLISECONDS = 1e11, 2.6e14  # the years 1973 and 10209
MILLISECONDS_PER_DAY = 86_400_000
MAX_YEARS_AHEAD = 15  # how far into the future a column's two-digit years may reach


class DateFormat(TypedDict):
    """How a column's text is parsed as dates. It is inferred from the training data, and stored in the checkpoint."""

    day_first: bool | None  # None if the training data did not determine it; it is then inferred per file
    last_year: int  # the latest year that a two-digit year can mean
    # The zone to which timestamps with a UTC offset are converted. If absent, offsets are ignored.
    time_zone: NotRequired[str]


class TwoDigitYearInfo(parser.parserinfo):
    """dateutil's parser settings, with two-digit years in the century that ends at `last_year`."""

    def __init__(self, last_year: int) -> None:
        super().__init__()
        self.last_year = last_year
        self.has_two_digit_year = False

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        if century_specified or year >= 100:
            return year
        self.has_two_digit_year = True
        return self.last_year - (self.last_year - year) % 100


def is_date_column(table: Table, name: str) -> bool:
    """Return whether the column has a date or timestamp Arrow type."""
    return isinstance(table[name], DATE_ARRAY_TYPES)


def infer_date_format(table: Table, name: str) -> DateFormat:
    """Infer the day order, century and time zone of a column from all its rows."""
    date_format = _infer_calendar_format(table, name)
    if table.read_options.version < MinVersion.TIME_ZONES:
        return date_format
    time_zone = getattr(getattr(table[name], "type", None), "tz", None)
    if not time_zone and not np.isnat(offsets := get_utc_offsets(table, name)).all():
        time_zone = infer_time_zone(_to_datetimes(parse_dates(table, name, date_format)), offsets)
    if time_zone:
        log_info("Time zone", f"of {name!r} is {time_zone}. Timestamps in other zones are converted to it")
        date_format["time_zone"] = time_zone
    return date_format


def _infer_calendar_format(table: Table, name: str) -> DateFormat:
    day_first = None if _parse_iso_dates(table, name) is not None else _infer_day_first(table, name)
    day_first = table.read_options.day_first if day_first is None else day_first
    if table.read_options.last_year:
        return DateFormat(day_first=day_first, last_year=table.read_options.last_year)
    year_info = TwoDigitYearInfo(date.today().year)
    values = _parse_local_dates(table, name, day_first, year_info)
    days = np.unique(values[~np.isnan(values)].astype(np.int64))
    dates = np.datetime64(EPOCH, "D") + days.astype("timedelta64[D]")
    years = 1970 + np.unique(dates.astype("datetime64[Y]").astype(int))
    first_year, last_year = years[[0, -1]].tolist() if len(years) else (2000, 2000)
    if year_info.has_two_digit_year:
        first_year, last_year = _infer_year_range(years)
        log_info("Years", f"of {name!r} run from {first_year} to {last_year}. If not, set `data.last_year`")
    return DateFormat(day_first=day_first, last_year=max(last_year, (first_year + last_year) // 2 + 50))


def _infer_year_range(years: np.ndarray) -> tuple[int, int]:
    """Return the shortest range of years that has the last two digits of `years`, ending as late as is plausible."""
    digits = np.unique(years % 100)
    current_year = date.today().year
    steps = np.diff(digits, append=digits[0] + 100)
    length = 100 - int(steps.max())
    latest = current_year if length > 50 else current_year + min(MAX_YEARS_AHEAD, length + 5)
    last_year = latest - (latest - int(digits[steps.argmax()])) % 100
    return (last_year - length, last_year) if length <= 80 else (int(years[0]), int(years[-1]))


def parse_dates(table: Table, name: str, date_format: DateFormat) -> np.ndarray:
    """Return a column as days since EPOCH in the time zone of `date_format`, with NaN for missing values."""
    read_options = table.read_options
    day_first = date_format["day_first"] if read_options.day_first is None else read_options.day_first
    year_info = TwoDigitYearInfo(read_options.last_year or date_format["last_year"])
    values = _parse_local_dates(table, name, day_first, year_info)
    if not (time_zone := date_format.get("time_zone")):
        return values
    offsets = get_utc_offsets(table, name)
    offsets = np.where(np.isnan(_parse_unix_milliseconds(table, name)), offsets, np.timedelta64(0, "s"))
    instants = _to_datetimes(values) - offsets  # NaT where a cell has no offset
    local_times = to_local_times(instants, time_zone)
    is_converted = ~np.isnat(instants) & (local_times - instants != offsets)
    return np.where(is_converted, _to_days(local_times), values)


def _to_days(datetimes: np.ndarray) -> np.ndarray:
    return (datetimes - np.datetime64(EPOCH)) / np.timedelta64(1, "D")


def _to_datetimes(values: np.ndarray) -> np.ndarray:
    microseconds: np.ndarray = np.round(values * (1000 * MILLISECONDS_PER_DAY))
    return np.datetime64(EPOCH) + microseconds.astype("timedelta64[us]")


@cache_in_table
def _parse_unix_milliseconds(table: Table, name: str) -> np.ndarray:
    """Return days since EPOCH for the cells that store Unix milliseconds, as `to_json` writes them, or NaN.

    A small number could be in seconds, so it is accepted only if it is a whole number of days.
    """
    if (stored := get_stored_numbers(table[name])) is None:
        return np.full(len(table), np.nan)
    stored = np.where((stored != 0) & (abs(stored) < MAX_EPOCH_MILLISECONDS), stored, np.nan)
    is_timestamp = (abs(stored) >= MIN_EPOCH_MILLISECONDS) | (stored % MILLISECONDS_PER_DAY == 0)
    return _to_days(np.where(is_timestamp, stored, np.nan).astype("datetime64[ms]"))


@cache_in_table
def _parse_iso_dates(table: Table, name: str) -> np.ndarray | None:
    """Fast path: return the local days of a column that has a date type or is all ISO 8601, or else None."""
    if is_date_column(table, name):
        cells = table[name]
        datetimes = _cast_timestamps(pc.local_timestamp(cells) if getattr(cells.type, "tz", None) else cells)
    else:
        cells = pc.if_else(pc.equal(table.get_text(name), ""), None, table.get_text(name))
        datetimes = _cast_timestamps(cells)
        if datetimes is None and _cast_timestamps(_strip_offsets(cells[:100])) is not None:
            datetimes = _cast_timestamps(_strip_offsets(cells))
    if datetimes is None:
        return None
    values = _to_days(datetimes)
    has_markers = table.read_options.gaps and table.read_options.version >= MinVersion.MISSING_SENTINELS
    return np.where(get_missing_mask(table, name), np.nan, values) if has_markers else values


def _cast_timestamps(cells: pa.Array) -> np.ndarray | None:
    try:
        cells[:100].cast(pa.timestamp("us"), safe=False)  # fail early, as a failing cast is slow
        return arrow_to_numpy(cells.cast(pa.timestamp("us"), safe=False))
    except pa.ArrowInvalid:
        return None


def _strip_offsets(texts: pa.Array) -> pa.Array:
    """Return `texts` without UTC offsets and nanoseconds, which Arrow's cast rejects."""
    texts = pc.replace_substring_regex(texts, UTC_OFFSET, r"\1")
    return pc.replace_substring_regex(texts, NANOSECOND_DIGITS, r"\1")


def _infer_day_first(table: Table, name: str) -> bool | None:
    """Return whether the day precedes the month in the first unambiguous date, or None if there is none."""
    for match in filter(None, map(DAY_AND_MONTH.fullmatch, factorize_column(table, name)[0])):
        if match[2] == "." or max(int(match[1]), int(match[3])) > 12:
            return match[2] == "." or int(match[1]) > 12
    return None


def _parse_local_dates(table: Table, name: str, day_first: bool | None, year_info: TwoDigitYearInfo) -> np.ndarray:
    """Return a column as days since EPOCH, ignoring UTC offsets. If `day_first` is None, it is inferred per file."""
    if (values := _parse_iso_dates(table, name)) is not None:
        return values
    texts, codes = factorize_column(table, name)
    if day_first is None:
        day_first = table.metadata.day_first.get(name, _infer_day_first(table, name))
    if day_first is not None:
        table.metadata.day_first[name] = day_first
    elif len(ambiguous_indices := np.flatnonzero(np.array(list(map(_is_ambiguous_date, texts)))[codes])):
        problem = "may have the day or the month first.\nSet `data.day_first=true` or `data.day_first=false`"
        raise table.build_cell_error(name, ambiguous_indices[:1], problem)
    date_parser = parser.parser(year_info)
    values = np.array([_parse_date(text, bool(day_first), date_parser) for text in texts], float)[codes]
    values = np.where(np.isnan(values), _parse_unix_milliseconds(table, name), values)
    is_missing = get_missing_mask(table, name)
    if len(invalid_indices := np.flatnonzero(np.isnan(values) & ~is_missing)):
        problem = "is not a date in the column's format.\nCorrect it, or leave it blank."
        if not np.isnan(_parse_date(texts[codes[invalid_indices[0]]], not day_first, date_parser)):
            first, expected = ("month", "day") if day_first else ("day", "month")
            problem = (
                f"has the {first} first, and the {expected} is expected.\nCorrect it or, if the "
                f"whole file has that order, set `data.day_first={str(not day_first).lower()}`"
            )
        raise table.build_cell_error(name, invalid_indices, problem)
    return np.where(is_missing, np.nan, values)


def _is_ambiguous_date(text: str) -> bool:
    match = DAY_AND_MONTH.fullmatch(text)
    return match is not None and int(match[1]) != int(match[3])


def _parse_date(text: str, day_first: bool, date_parser: parser.parser) -> float:
    """Return `text` as days since EPOCH, or NaN if it is not a date in the given day order."""
    if not DATE_PATTERN.match(text):
        return parse_numeric_date(text)
    numeric_match = DAY_AND_MONTH.fullmatch(text)
    day_first = numeric_match is not None and (day_first or numeric_match[2] == ".")
    text = DOTTED_TIME.sub(lambda time: ":".join(filter(None, time.groups())), text)
    try:
        parsed = date_parser.parse(text, default=EPOCH, dayfirst=day_first, ignoretz=True)
    except (ValueError, OverflowError):
        return np.nan
    if numeric_match and parsed.day != int(numeric_match[1 if day_first else 3]):  # dateutil swapped day and month
        return np.nan
    return (parsed - EPOCH) / timedelta(days=1)


def parse_times(table: Table, name: str) -> np.ndarray:
    """Return a column of times of day or durations in hours, with NaN for missing values."""
    texts, codes = factorize_column(table, name)
    if table.read_options.version >= MinVersion.MICROSECONDS:  # typed cells have microseconds
        texts = [re.sub(NANOSECOND_DIGITS, r"\1", text) if "." in text else text for text in texts]
    values = np.array(list(map(parse_hours, texts)), float)[codes]
    return mask_missing_values(table, name, values, "is not a time, such as 18:30.\nCorrect it, or leave it blank.")


def parse_hours(text: str) -> float:
    """Return a time of day or a duration in hours, or NaN if `text` is neither."""
    if not (match := TIME_OR_DURATION.match(text)):
        return np.nan
    days, hours, minutes, seconds, dotted_minutes, dotted_seconds, meridiem, days_only, *iso_fields = match.groups()
    if days_only:
        return 24.0 * int(days_only)
    if iso_fields[0]:
        days, hours, minutes, seconds = iso_fields
    hours = int(hours) % 12 + 12 * (meridiem.lower() == "p") if meridiem else int(hours)
    minutes, seconds = float(minutes or dotted_minutes or 0), float(seconds or dotted_seconds or 0)
    return 24 * int(days or 0) + hours + minutes / 60 + seconds / 3600


def compute_date_features(values: np.ndarray) -> list[np.ndarray]:
    """Return the network inputs for dates: the `values` themselves, month, day, weekday and hour, all from 0."""
    days = np.floor(np.nan_to_num(values))
    dates = np.datetime64(EPOCH, "D") + days.astype("timedelta64[D]")
    months = dates.astype("datetime64[M]")
    features = (months.astype(int) % 12, (dates - months).astype(int), (days + 5) % 7, (values - days) * 24)
    return [values, *(np.where(np.isnan(values), np.nan, feature) for feature in features)]
