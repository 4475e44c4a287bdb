"""Selecting the sheet of a workbook."""

from pathlib import Path

import openpyxl
import pytest
from helpers import fit_table, get_cli_error, get_fit_table_error, get_predictions, get_scores, parse_suggested_flags

from zoo import ZooError
from zoo.readers import ReadOptions, read_table

HEADER = ["area", "town", "y"]
DATA_DICTIONARIES = {
    "with a header": [["column", "meaning"], ["area", "in m²"], ["town", "name"], ["y", "price"]],
    "target first": [["y", "price"], ["area", "in m²"], ["town", "name"]],
    "target only": [["column", "meaning"], ["y", "price"], ["others", "see the manual"]],
    "names only": [["y"], ["area"], ["town"]],
    "transposed": [HEADER, ["The floor area", "The nearest town", "The sale price"]],
    "header only": [HEADER],
    "empty": [],
}


def make_rows(first_area, row_count=40):
    return [HEADER, *([first_area + n / 2, "ab"[n % 2], n * 7 % 11 / 4] for n in range(row_count))]


def write_workbook(sheets, states=None, name="t.xlsx"):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = (states or {}).get(title, "visible")
        for row in rows:
            sheet.append(row)
    book.active = len(sheets) - 1
    book.save(name)
    return Path(name)


def read_first_area(path, names=("y",), **options):
    return read_table(path, names, ReadOptions(**options)).get_strings("area")[0]


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_is_read_only_by_name_or_for_an_older_checkpoint(state):
    path = write_workbook({"old": make_rows(100), "new": make_rows(200)}, {"old": state})
    assert read_first_area(path) == "200"
    assert read_first_area(path, sheet="OLD") == "100"
    assert read_first_area(path, version=3) == "100"


@pytest.mark.parametrize("dictionary", DATA_DICTIONARIES.values(), ids=DATA_DICTIONARIES)
def test_a_data_dictionary_sheet_is_skipped(dictionary):
    path = write_workbook({"about": dictionary, "data": make_rows(200)})
    assert read_first_area(path) == read_first_area(path, ["area", "town"]) == "200"


def test_a_table_without_a_header_is_found_by_its_width():
    path = write_workbook({"about": [["Houses"], ["2024"]], "data": make_rows(200)[1:]})
    assert read_first_area(path, columns=HEADER) == "200"


def test_a_missing_column_is_reported_for_the_data_sheet():
    path = write_workbook({"about": [["Houses"], ["2024"]], "data": make_rows(200)})
    with pytest.raises(ZooError, match=r"'price'.*'area', 'town', 'y'"):
        read_first_area(path, ["price"])


def test_several_qualifying_sheets_require_the_sheet_option():
    write_workbook({"2023": make_rows(100), "2024": make_rows(200, 50)})
    message = get_fit_table_error(None, name="t.xlsx")
    assert "'2023', '2024'" in message and parse_suggested_flags(message) == ["--data.sheet 2023"]
    assert "'2023', '2024'" in get_fit_table_error(None, "--data.sheet 2025", name="t.xlsx")

    fit_table(None, "--data.sheet 2024", name="t.xlsx")
    assert get_scores()["samples"] == 5
    assert "--data.sheet" in get_cli_error("predict --ckpt_path best.ckpt --input t.xlsx")
    assert len(get_predictions("t.xlsx", "--data.sheet 2023")) == 40

    inputs = [row[:2] for row in make_rows(300, 7)]
    path = write_workbook({"about": DATA_DICTIONARIES["with a header"], "new": inputs}, name="new.xlsx")
    assert len(get_predictions(path)) == 7
