"""UTC offsets in timestamps, and conversion to the time zone of the training data."""

from collections.abc import Iterator
from contextlib import suppress
from zoneinfo import available_timezones

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo.readers.cells import DATE_ARRAY_TYPES, arrow_to_numpy
from zoo.readers.table import Table, cache_in_table

# A time of day, and then a zone: 18:30Z, 18:30:00.5-05:00, 6:30 PM GMT+0530.
UTC_OFFSET = (
    r"(?i)(?P<clock>\d:\d\d(?:\.\d+)?(?: ?[ap]m)?) ?"
    r"(?:Z|UTC|GMT|(?:UTC|GMT)?(?P<sign>[+-])(?P<hours>\d\d)(?::?(?P<minutes>\d\d))?)$"
)
# Several zones can fit the same offsets. These are tried first.
COMMON_ZONES = (
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles"),
    *("Europe/London", "Europe/Berlin", "Europe/Athens", "Australia/Sydney", "Pacific/Auckland"),
)
MAX_DST_TIME = np.datetime64("2038-01-01")  # Arrow applies no daylight saving time after this
SCREENING_ROW_COUNT = 100


@cache_in_table
def get_utc_offsets(table: Table, name: str) -> np.ndarray:
    """Return each row's offset from UTC as timedelta64[s], with NaT where a cell has none."""
    cells = table[name]
    if isinstance(cells, pa.TimestampArray) and cells.type.tz:
        return (arrow_to_numpy(pc.local_timestamp(cells)) - arrow_to_numpy(cells)).astype("timedelta64[s]")
    if isinstance(cells, DATE_ARRAY_TYPES):
        return np.full(len(table), "NaT", "timedelta64[s]")
    encoded = table.dictionary_encode(name)
    _, sign, *fields = pc.extract_regex(encoded.dictionary, UTC_OFFSET).flatten()
    hours, minutes = (arrow_to_numpy(pc.utf8_lpad(field, 2, "0").cast(pa.float64())) for field in fields)
    signs = np.where(arrow_to_numpy(pc.equal(sign, "-").fill_null(False)), -1, 1)
    seconds: np.ndarray = (signs * (3600 * hours + 60 * minutes))[encoded.indices.to_numpy()]
    return seconds.astype("timedelta64[s]")


def to_local_times(instants: np.ndarray, time_zone: str) -> np.ndarray:
    """Return the wall-clock times in `time_zone` of `instants`, which are datetime64[us] in UTC."""
    return arrow_to_numpy(pc.local_timestamp(pa.array(instants).cast(pa.timestamp("us", time_zone))))


def infer_time_zone(local_times: np.ndarray, offsets: np.ndarray) -> str | None:
    """Return a time zone that has these `offsets` at these `local_times`, or None if none does.

    A text file stores offsets and no zone. A constant offset is returned as a fixed zone.
    """
    is_known = ~np.isnat(local_times) & ~np.isnat(offsets)
    if len(distinct_offsets := np.unique(offsets[is_known])) == 1:
        minutes = int(distinct_offsets[0] // np.timedelta64(1, "m"))
        sign = "-" if minutes < 0 else "+"
        return f"{sign}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}" if minutes else "UTC"
    is_known &= local_times < MAX_DST_TIME
    expected, instants = local_times[is_known], (local_times - offsets)[is_known]
    if not len(instants):
        return None
    # Testing a subsample first rejects most zones cheaply.
    strides = 1 + len(instants) // SCREENING_ROW_COUNT, 1
    for zone in _iter_time_zones():
        with suppress(pa.ArrowInvalid):  # a zone that Arrow's database lacks
            if all((to_local_times(instants[::stride], zone) == expected[::stride]).all() for stride in strides):
                return zone
    return None


def _iter_time_zones() -> Iterator[str]:
    yield from COMMON_ZONES
    yield from sorted(zone for zone in available_timezones() if "/" in zone)
