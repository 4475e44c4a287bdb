"""Parsing numbers, dates and booleans from text cells."""

from datetime import datetime, timedelta

import numpy as np
import pytest

from zoo import ZooError
from zoo.readers import ReadOptions, Table
from zoo.readers.cells import to_text_cells
from zoo.readers.parsing import dates
from zoo.readers.parsing.categories import parse_booleans
from zoo.readers.parsing.numbers import infer_number_format, parse_numbers
from zoo.utils.scalars import YES_NO, parse_bool


def make_table(cells, *other_columns, **options):
    columns = [to_text_cells(column) for column in (cells, *other_columns)]
    return Table(
        "t.csv", ["x", "y"][: len(columns)], columns, np.arange(len(cells)) + 2, ReadOptions(**options), "line"
    )


def read_numbers(table, name):
    return parse_numbers(table, name, infer_number_format(table, name))


def read_days(table, name, **stored_format):
    format = {"last_year": 2050, **stored_format} if stored_format else dates.infer_date_format(table, name)
    return dates.parse_dates(table, name, format)


@pytest.mark.parametrize(
    "cells",
    [
        ["1234.5", "-2", "0.25"],
        ["1234,5", "-2", "0,25"],
        ["1,234.50", "-2.00", ".25"],
        ["1.234,5", "−2", "0,25"],
        ["1 234,5 €", "-2 €", "0,25 €"],
        ["$1,234.50", "($2.00)", "$0.25"],
        ["1.2345E+03", "-2e0", "+0.25"],
    ],
)
def test_number_formats(cells):
    missing_markers = ["", "NA", "N/A", "null", "?", "NaN", "None", "#N/A"]
    np.testing.assert_array_equal(read_numbers(make_table(cells), "x"), [1234.5, -2, 0.25])
    np.testing.assert_array_equal(
        read_numbers(make_table(cells + missing_markers), "x"), [1234.5, -2, 0.25] + [np.nan] * 8
    )


def test_ambiguous_decimal_mark_is_resolved_by_other_columns_or_the_option():
    with pytest.raises(ZooError, match=r"(?s)line 2.*'1,234'.*data\.decimal"):
        read_numbers(make_table(["1,234", "5"]), "x")
    assert read_numbers(make_table(["1,234", "5"], decimal=","), "x")[0] == 1.234
    assert read_numbers(make_table(["1,234", "5"], ["0.5", "1"]), "x")[0] == 1234
    assert read_numbers(make_table(["1.234", "0"], ["0,5", "1"]), "x")[0] == 1234
    assert read_numbers(make_table(["1.234", "5"]), "x")[0] == 1.234


@pytest.mark.parametrize("invalid_cell", ["twelve", "inf", "1,5", "1e99", "1.2.3"])
def test_invalid_number_is_reported_with_its_line(invalid_cell):
    with pytest.raises(ZooError, match=f"line 4, column 'x': '{invalid_cell}'"):
        read_numbers(make_table(["1.5", "2.5", invalid_cell]), "x")


def test_gaps_option_adds_missing_markers():
    assert np.isnan(read_numbers(make_table(["-999", "3"], gaps=["-999"]), "x")).tolist() == [True, False]


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%d-%b-%y",
        "%B %d, %Y",
        "%d %b %Y",
        "%m/%d/%y",
        "%Y-%m-%dT%H:%M:%SZ",
        "%m/%d/%Y %I:%M %p",
        "%a, %d %B %Y",
    ],
)
def test_date_formats(date_format):
    days = [8000, 8001, 8020, 8400]
    cells = [(dates.EPOCH + timedelta(day)).strftime(date_format) for day in days]
    np.testing.assert_array_equal(read_days(make_table([*cells, "NA"]), "x"), [*days, np.nan])


def test_ambiguous_day_order_is_not_guessed():
    with pytest.raises(ZooError, match=r"data\.day_first"):
        read_days(make_table(["01/02/2000"]), "x")
    assert read_days(make_table(["01/02/2000"], day_first=True), "x") == 31
    assert read_days(make_table(["01/02/2000"]), "x", day_first=False) == 1
    with pytest.raises(ZooError, match="line 3"):
        read_days(make_table(["13/02/2000", "02/13/2000"]), "x")


def test_date_features_match_datetime():
    days = np.random.default_rng(0).integers(-20_000, 20_000, 50) + 0.25
    datetimes = [datetime(2000, 1, 1) + timedelta(day) for day in days]
    expected = [[time.month - 1, time.day - 1, time.weekday(), time.hour] for time in datetimes]
    np.testing.assert_array_equal(np.stack(dates.compute_date_features(days)[1:], 1), expected)


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        ("18:30", 18.5),
        ("6:30 PM", 18.5),
        ("18.30.36", 18.51),
        ("2 days", 48),
        ("2 days 01:00:36", 49.01),
        ("P1DT2H30M36S", 26.51),
    ],
)
def test_time_and_duration_formats(text, hours):
    assert dates.parse_hours(text) == pytest.approx(hours)


def test_parse_bool_accepts_only_the_requested_spellings():
    assert [parse_bool(text) for text in ("TRUE", "false", "yes", "1", "")] == [True, False, None, None, None]
    assert [parse_bool(text, YES_NO) for text in ("True", "Yes", "no", "y")] == [True, True, False, None]


def test_boolean_column_formats():
    table = make_table(["True", "yes.", "T", "1.0", "FALSE", "n", "0", "NA"])
    np.testing.assert_array_equal(parse_booleans(table, "x"), [1, 1, 1, 1, 0, 0, 0, np.nan])
    with pytest.raises(ZooError, match="line 3, column 'x': 'maybe'"):
        parse_booleans(make_table(["yes", "maybe"]), "x")
