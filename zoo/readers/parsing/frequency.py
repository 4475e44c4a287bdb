"""The spacing of a time series. A time is an int64: milliseconds since 1970, or the value of an integer column."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from zoo.readers.parsing.dates import MILLISECONDS_PER_DAY as DAY
from zoo.utils.formatting import format_count

WEEK, YEAR = 7 * DAY, 365.2425 * DAY
DURATIONS = {"week": WEEK, "day": DAY, "hour": 3_600_000, "minute": 60_000, "second": 1000, "millisecond": 1}
FIRST_MONDAY = np.datetime64("1970-01-05")
MIN_BUSINESS_DAY_COUNT = 10  # fewer dates may lack a weekend by chance


@dataclass(frozen=True)
class Frequency:
    """A step of `size` units."""

    unit: Literal["integer", "millisecond", "business day", "month"]
    size: int
    is_month_end: bool = False

    @classmethod
    def infer(cls, earlier: np.ndarray, later: np.ndarray, is_date: bool) -> Self:
        """Return the most common step between the consecutive times `earlier` and `later`, which differ."""
        size = _find_mode(later - earlier)
        if not is_date:
            return cls("integer", size)
        is_whole_weeks = size % WEEK == 0 and not ((later - earlier) % size).any()
        if size >= 28 * DAY and not is_whole_weeks:
            month_count = _find_mode((_to_months(later) - _to_months(earlier)).astype(np.int64))
            return cls("month", max(1, month_count), bool(np.mean(_to_months(later + DAY) != _to_months(later)) > 0.5))
        if size == DAY and len(days := np.unique(_to_days(np.append(earlier, later)))) >= MIN_BUSINESS_DAY_COUNT:
            return cls("business day", 1) if np.is_busday(days).all() else cls("millisecond", size)
        return cls("millisecond", size)

    @property
    def duration(self) -> float:
        """The mean length of a step in milliseconds. Infinite for integers, which have no calendar."""
        return (
            self.size * {"integer": np.inf, "millisecond": 1, "business day": WEEK / 5, "month": YEAR / 12}[self.unit]
        )

    @property
    def seasons(self) -> list[int]:
        """The number of steps in a day, a week and a year, where that is whole and above 1."""
        cycles = (YEAR,) if self.unit == "month" else (DAY, WEEK, 52 * WEEK)  # 52 weeks keep the weekday
        counts = (cycle / self.duration for cycle in cycles)
        return [round(count) for count in counts if count > 1.5 and abs(count - round(count)) < 1e-6]

    def to_steps(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each time's step number, and its offset in that step, which is constant in a regular series."""
        if self.unit == "business day":
            days = _to_days(times)
            return np.busday_count(FIRST_MONDAY, days), np.where(np.is_busday(days), 0, -1)
        return np.divmod(_to_months(times).astype(np.int64) if self.unit == "month" else times, self.size)

    def add_steps(self, times: np.ndarray, step_counts: np.ndarray) -> np.ndarray:
        """Return the times that are `step_counts` steps after `times`."""
        if self.unit in ("integer", "millisecond"):
            return times + self.size * step_counts
        if self.unit == "business day":
            days = np.busday_offset(_to_days(times), step_counts, "forward")
        else:
            months = _to_months(times) + (self.size * step_counts).astype("timedelta64[M]")
            days = (months + np.timedelta64(1, "M")).astype("datetime64[D]") - np.timedelta64(1, "D")
            if not self.is_month_end:
                days = np.minimum(days, months + (_to_days(times) - _to_months(times)))
        return days.astype(np.int64) * DAY + times % DAY

    def __str__(self) -> str:
        if self.unit == "integer":
            return str(self.size)
        if self.unit != "millisecond":
            return format_count(self.size, self.unit)
        name = next(name for name, duration in DURATIONS.items() if self.size % duration == 0)
        return format_count(self.size // DURATIONS[name], name)


def _find_mode(values: np.ndarray) -> int:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])


def _to_days(times: np.ndarray) -> np.ndarray:
    return (times // DAY).astype("datetime64[D]")


def _to_months(times: np.ndarray) -> np.ndarray:
    return _to_days(times).astype("datetime64[M]")
