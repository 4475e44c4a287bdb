"""`fit` stores each column's format, so a cell's value does not depend on the other rows of a later file."""

from datetime import date
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import (
    approx_row,
    find_latest_file,
    fit_table,
    get_cli_error,
    get_fit_table_error,
    get_predictions,
    parse_suggested_flags,
    read_csv,
    run_cli,
    setup_data_module,
)

from zoo import ZooError, load
from zoo.data import TabularDataModule
from zoo.readers import ReadOptions, read_chunks
from zoo.readers import table as table_module
from zoo.readers.parsing import dates

GERMAN_CSV = "pay;hours;y\n" + "".join(f"{n % 9 + 1}.{n * 7 % 10}00;{n % 5},5;{n % 2}\n" for n in range(60))
PREDICT_COMMAND = "predict --ckpt_path best.ckpt --input new.csv"


def fit_columns(train, **options):
    if isinstance(train, str) and "\n" in train:
        Path("t.csv").write_text(train, encoding="utf-8")
        train = "t.csv"
    return setup_data_module(TabularDataModule, train, target="y", **options).data_spec.inputs


def parse_column(columns, source, name, **options):
    if isinstance(source, str) and "\n" in source:
        Path("new.csv").write_text(source, encoding="utf-8")
        source = "new.csv"
    chunks = read_chunks(source, [name], ReadOptions(**options))
    return [value for table in chunks for value in columns.parse_column(table, name).tolist()]


def test_stored_decimal_mark_applies_regardless_of_other_rows():
    columns = fit_columns(GERMAN_CSV)
    assert parse_column(columns, "pay;hours\n8.500;3\n", "pay") == [8500]
    assert parse_column(columns, "pay;hours\n8.500;3\n1.000;2,5\n", "pay") == [8500, 1000]
    assert parse_column(columns, {"pay": [8.5]}, "pay") == [8.5]  # stored as a number
    assert parse_column(columns, "pay,hours\n8500.25,3\n", "pay") == [8500.25]


def test_decimal_option_is_stored():
    fit_table(GERMAN_CSV.replace(",5", ""), "--data.decimal ,")
    Path("new.csv").write_text("pay;hours\n8.500;3\n")
    assert get_predictions("new.csv") == list(
        map(approx_row, load(find_latest_file()).predict({"pay": 8500, "hours": 3}))
    )


@pytest.mark.parametrize("row_distance", [0, 300], ids=["one chunk", "far apart"])
def test_file_with_the_other_decimal_mark_requires_the_decimal_option(row_distance, monkeypatch):
    fit_table(GERMAN_CSV)
    monkeypatch.setattr(table_module, "CELLS_PER_CHUNK", 100)
    Path("new.csv").write_text("pay,hours\n8.500,3\n" + "7,1\n" * row_distance + "9,2.5\n")
    message = get_cli_error(PREDICT_COMMAND)
    assert "line 2, column 'pay': '8.500'" in message
    (expected,) = load(find_latest_file()).predict({"pay": 8.5, "hours": 3})
    assert get_predictions("new.csv", parse_suggested_flags(message)[0])[0] == approx_row(expected)


def test_comma_in_a_semicolon_file_is_not_a_thousands_separator():
    columns = fit_columns({"x": np.arange(40) / 8, "z": ["a", "b"] * 20, "y": [0, 1] * 20})
    with pytest.raises(ZooError, match=r"data\.decimal"):
        parse_column(columns, "x;z\n1,125;a\n", "x")
    assert parse_column(columns, "x;z\n1,125;a\n0,5;b\n", "x") == [1.125, 0.5]


@pytest.mark.parametrize("cell", ["{}.879 €", "{}.879"])
def test_points_in_a_semicolon_file_are_rejected_as_ambiguous(cell):
    text = "price;y\n" + "".join(f"{cell.format(700 + n % 7)};{n % 2}\n" for n in range(40))
    message = get_fit_table_error(text)
    assert parse_suggested_flags(message) == ["--data.decimal ,", "--data.decimal ."]
    for mark, median in ((",", 703_879), (".", 703.879)):
        assert fit_columns(text, decimal=mark).medians == [pytest.approx(median, rel=2e-3)]


def test_date_in_the_other_day_order_is_rejected_with_its_line():
    fit_table([{"day": f"{n % 28 + 1:02}/{n % 12 + 1:02}/2023", "y": n % 2} for n in range(60)])
    Path("new.csv").write_text("day\n01/12/2023\n12/13/2023\n")
    message = get_cli_error(PREDICT_COMMAND)
    assert "line 3" in message and "month first" in message
    assert get_predictions("new.csv", parse_suggested_flags(message)[0])[0] == approx_row(
        load(find_latest_file()).predict({"day": date(2023, 1, 12)})[0]
    )
    assert "line 3" in get_cli_error(f"{PREDICT_COMMAND} --data.day_first true")


def test_day_order_is_shared_by_all_chunks_of_a_file(monkeypatch):
    columns = fit_columns({"day": pd.date_range("2023-01-01", periods=40), "y": [0, 1] * 20})
    monkeypatch.setattr(table_module, "CELLS_PER_CHUNK", 100)
    text = "day\n13/01/2000\n" + "01/02/2000\n" * 400
    assert parse_column(columns, text, "day") == [12] + [31] * 400
    with pytest.raises(ZooError, match="line 403"):
        parse_column(columns, text + "01/13/2000\n", "day")


def test_percentage_has_the_same_value_in_csv_and_xlsx():
    percentages = [n % 100 for n in range(0, 280, 7)]
    book = openpyxl.Workbook()
    book.active.append(["rate", "y"])
    for percent in percentages:
        book.active.append([percent / 100, percent % 2])
        book.active.cell(book.active.max_row, 1).number_format = "0%"
    book.save("t.xlsx")
    text = "rate,y\n" + "".join(f"{percent}%,{percent % 2}\n" for percent in percentages)
    for columns in (fit_columns(text), fit_columns("t.xlsx")):
        assert (
            parse_column(columns, text, "rate")
            == parse_column(columns, "t.xlsx", "rate")
            == [percent / 100 for percent in percentages]
        )
    with pytest.raises(ZooError, match="'50' has no percent sign"):
        parse_column(fit_columns(text), "rate\n50\n", "rate")
    assert parse_column(fit_columns(text.replace("%", "")), "rate\n50%\n", "rate") == [50]


@pytest.mark.parametrize(
    ("years", "options", "expected"),
    [
        (range(1930, 1999), {}, 1950),
        (range(1945, 2006), {}, 1950),
        ([1950], {}, 1950),
        (range(2040, 2060), {"last_year": 2060}, 2050),
    ],
)
def test_two_digit_year_uses_the_stored_century(years, options, expected):
    born = [f"{n % 12 + 1}/{n % 15 + 13}/{years[n % len(years)] % 100:02}" for n in range(80)]
    columns = fit_columns({"born": born, "y": [0, 1] * 40}, **options)
    assert parse_column(columns, "born\n1/31/50\n", "born") == [(date(expected, 1, 31) - dates.EPOCH.date()).days]


@pytest.mark.parametrize("cell", ["-999", "-999.0", '"-999,0"', "-999.000", "-9.99e2"])
def test_missing_values_are_compared_by_value(cell):
    columns = fit_columns({"x": [0.5, 1.5, -999.0, 2] * 10, "z": np.arange(40) / 2, "y": [0, 1] * 20}, gaps="-999")
    assert columns.missing_fractions["x"] > 0.1
    assert np.isnan(parse_column(columns, f"x\n{cell}\n", "x", gaps="-999")).all()


def test_code_without_its_leading_zeros_matches_its_category(caplog):
    fit_table([{"zip": f"0123{n % 4}", "y": n % 4 == 0} for n in range(60)])
    model = load(find_latest_file())
    assert model.predict(pd.DataFrame({"zip": [1230, 1231.0]})) == model.predict({"zip": ["01230", "01231"]})
    assert not caplog.text
    model.predict(pd.DataFrame({"zip": [99]}))
    assert "zip (1 of 1)" in caplog.text


def test_drifted_rows_are_counted_per_column(caplog):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.uniform(18, 80, 200).round(1), "town": rng.choice(list("abc"), 200)})
    frame.assign(y=frame.age > 50).to_csv("t.csv", index=False)
    fit_table(None, "--data.val_fraction 0 --data.test_fraction 0")
    changes = [("age", np.nan), ("town", ""), ("age", frame.age * 100), ("age", frame.age.min())]
    model = load(find_latest_file())
    model.predict(frame)
    assert not caplog.text
    warnings = set()
    for name, values in changes:
        drifted, expected = frame.assign(**{name: values}), f"{name} (200 of 200)"
        drifted.assign(y=True).to_csv("new.csv", index=False)
        caplog.clear()
        model.predict(drifted)
        assert expected in caplog.text and expected in run_cli(PREDICT_COMMAND)
        warnings.add(tuple(caplog.messages))
    assert len(warnings) == len(changes)  # each type of drift has its own wording
    assert expected in run_cli("test --ckpt_path best.ckpt --data.test new.csv")


def test_new_categories_are_learned_after_init_from():
    def make_rows(towns):
        return [{"town": towns[n % 4], "x": n / 7, "y": 20.5 * (n % 4)} for n in range(400)]

    fit_table(make_rows("abcd"), epochs=3)
    fit_table(make_rows("axyz"), f"--model.init_from {find_latest_file()}", name="more.csv", epochs=8)
    predictions = load(find_latest_file()).predict([{"town": town, "x": 20} for town in "axyz"])
    assert [row["prediction"] for row in predictions] == pytest.approx([0, 20.5, 41, 61.5], abs=6)


def test_gaps_option_extends_the_stored_markers():
    fit_table([{"x": n / 4 if n % 9 else -999, "z": n % 7, "y": n % 2} for n in range(60)], "--data.gaps -999")
    Path("new.csv").write_text("x,z,y\n-999,1,0\nunknown,1,0\n,1,0\n")
    assert parse_suggested_flags(get_cli_error(PREDICT_COMMAND)) == ["--data.gaps -999,unknown"]
    first, *others = get_predictions("new.csv", "--data.gaps unknown")
    assert others == [approx_row(first)] * 2
    run_cli("test --ckpt_path best.ckpt --data.test new.csv --data.gaps unknown --output scores")
    assert len({round(float(row["confidence"]), 5) for row in read_csv("scores/predictions.csv")}) == 1
