"""Dates that are written as numbers: spreadsheet serials such as 45322.5, and 20240131."""

import math
import re
from datetime import date

SERIAL_DATE = re.compile(r"\d{5}([.,]\d+)?")
COMPACT_DATE = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)(?:[.,]0+)?")
SERIAL_OF_2000 = 36_526
MAX_SERIAL = 73_051  # 2100-01-01, so that a sentinel such as 99999 is not a date


def parse_numeric_date(text: str) -> float:
    """Return the days since 2000-01-01, or NaN unless `text` is a serial or YYYYMMDD."""
    if SERIAL_DATE.fullmatch(text):
        serial = float(text.replace(",", "."))
        return serial - SERIAL_OF_2000 if 10_000 <= serial < MAX_SERIAL else math.nan
    if not (match := COMPACT_DATE.fullmatch(text)):
        return math.nan
    try:
        return (date(*map(int, match.groups())) - date(2000, 1, 1)).days
    except ValueError:
        return math.nan
