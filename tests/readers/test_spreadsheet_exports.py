"""Serial dates, rows of units, footer notes and full-width digits, as found in exported spreadsheets."""

# ruff: noqa: RUF001

from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from zoo import ZooError
from zoo.preprocessing import Columns
from zoo.preprocessing.features.column_types import infer_column_kind, select_columns
from zoo.readers import ReadOptions, read_table

DATES = [date(2023, 12, 1) + timedelta(n) for n in range(40)]
SERIALS = [(day - date(1899, 12, 30)).days for day in DATES]
ROWS = "".join(f"{n * 1.5},{'ab'[n % 2]},{n * 7 % 11}\n" for n in range(30))


def read_text(text, **options):
    Path("t.csv").write_text(text, encoding="utf-8")
    return read_table("t.csv", ["y"], ReadOptions(**options))


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("OrderDate", SERIALS),
        ("created_at", [int(f"{day:%Y%m%d}") for day in DATES]),
        ("sold", [*map(str, DATES[:25]), *SERIALS[25:]]),
    ],
    ids=["serials", "YYYYMMDD", "partly serials"],
)
def test_dates_written_as_numbers_are_dates(name, cells, suffix):
    frame = pd.DataFrame({name: cells, "y": np.arange(40) * 7 % 11})
    (frame.to_csv if suffix == ".csv" else frame.to_excel)(f"t{suffix}", index=False)
    table = read_table(f"t{suffix}", ["y"], ReadOptions())
    columns = Columns.infer(table, select_columns(table, {}, [], ["y"]))
    assert columns.kinds == {name: "date"}
    assert columns.parse_column(table, name).tolist() == [(day - date(2000, 1, 1)).days for day in DATES]


@pytest.mark.parametrize("name", ["salary", "sales_to_date", "candidate"])
def test_amounts_in_the_serial_date_range_are_numbers(name):
    table = read_table({name: [30_000 + n * 700 % 9001 for n in range(40)]}, [], ReadOptions())
    assert infer_column_kind(table, name) == "number"


@pytest.mark.parametrize("units", ["m²,,$", "[m],-,-", "kg,text,EUR"])
def test_a_row_of_units_is_skipped(units):
    table = read_text(f"x,town,y\n{units}\n{ROWS}")
    assert table.get_strings("x") == read_text(f"x,town,y\n{ROWS}").get_strings("x")


@pytest.mark.parametrize("row", ["NA,a,NA", "unknown,c,unknown", "5 kg,,"])
def test_a_first_row_without_numbers_is_kept(row):
    assert len(read_text(f"x,town,y\n{row}\n{ROWS}")) == 31


@pytest.mark.parametrize("note", ["数据来源：国家统计局\n", "\n本表数据未经审计,,\n"])
def test_a_footer_note_without_spaces_is_skipped(note):
    assert len(read_text(f"x,town,y\n{ROWS}{note}")) == 30


def test_full_width_digits_are_numbers():
    table = read_text(f"x,town,y\n２９４．７,a,1\n{ROWS}")
    assert Columns.infer(table, {"x": "number"}).parse_column(table, "x")[0] == 294.7


def test_a_nul_character_is_shown_in_its_context():
    with pytest.raises(ZooError, match=r"Ber\\x00n"):
        read_text(f"x,town,y\n{ROWS}1,Ber\0n,2\n")
