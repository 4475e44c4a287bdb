"""Real-world files are read correctly, or rejected with the cause and a remedy that works."""

import json
import os
import re
from datetime import timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import (
    find_latest_file,
    fit_once,
    fit_table,
    get_cli_error,
    get_fit_table_error,
    get_predictions,
    get_scores,
    load_latest_checkpoint,
    parse_suggested_flags,
    run_cli,
    setup_data_module,
    write_csv,
)

from zoo import load
from zoo.data import Seq2SeqDataModule, TabularDataModule
from zoo.preprocessing import ClassTarget, MultiLabelTarget, NumericTarget
from zoo.readers import ReadOptions, read_chunks, read_table
from zoo.readers import table as table_module


def make_sales_frame(row_count=40, seed=0):
    rng = np.random.default_rng(seed)
    numbers = {"units": rng.integers(1, 90, row_count), "y": rng.uniform(5, 500, row_count).round(2)}
    return pd.DataFrame({"shop": rng.choice(["North", "South", "East"], row_count), **numbers})


def infer_data_spec(train, target="y", **options):
    return setup_data_module(TabularDataModule, train, target=target, **options).data_spec


def read_text_columns(text, name="t.csv", required_columns=("b",), **options):
    Path(name).write_text(text, encoding="utf-8")
    table = read_table(name, required_columns, ReadOptions(**options))
    return {name: table.get_strings(name) for name in table.names}


def write_sheet(rows, name="t.xlsx", merged_ranges=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged_ranges:
        book.active.merge_cells(cells)
    book.save(name)
    return name


@pytest.mark.parametrize("index", [None, "key"])
def test_pandas_index_is_not_a_feature(index, caplog):
    frame = make_sales_frame(400).sort_values("y").reset_index(drop=True).sample(100, random_state=0)
    frame.rename_axis(index).to_parquet("t.parquet")
    assert set(infer_data_spec("t.parquet").inputs.kinds) == {"shop", "units"}
    assert (index or "__index_level_0__") in caplog.text


FOOTERS = {
    "sums": "Total,{units},{y}",
    "no name": ",{units},{y}",
    "means": "Average,{units_mean},{y_mean}",
    "in Polish": "Razem,{units},",
    "both": "合計,{units},{y}\n平均,{units_mean},{y_mean}",
    "and a note": "Total,{units},{y}\n\nSource: Office of Figures, 2024",
    "and a padded note": "Total,{units},{y}\nSource: Office of Figures,,",
    "a note alone": "\n* Figures are provisional",
}


@pytest.mark.parametrize("footer", FOOTERS.values(), ids=FOOTERS)
@pytest.mark.parametrize("row_count", [12, 900])
def test_summary_rows_are_detected_by_value(footer, row_count, caplog, monkeypatch):
    frame = make_sales_frame(row_count)
    summaries = {n: round(frame[n].sum(), 2) for n in ("units", "y")} | {
        f"{n}_mean": round(frame[n].mean(), 2) for n in ("units", "y")
    }
    Path("t.csv").write_text(frame.to_csv(index=False) + footer.format(**summaries) + "\n", encoding="utf-8")
    assert len(read_table("t.csv", ["y"], ReadOptions())) == row_count and "Left out" in caplog.text
    monkeypatch.setattr(table_module, "CELLS_PER_CHUNK", 300)
    assert sum(map(len, read_chunks("t.csv", ["y"], ReadOptions()))) == row_count


def test_predict_drops_a_sum_row_and_keeps_a_data_row_named_total():
    frame = make_sales_frame()
    frame.to_csv("t.csv", index=False)
    fit_table(None)
    Path("new.csv").write_text(frame.to_csv(index=False) + f"Total,{frame.units.sum()},\n")
    assert len(get_predictions("new.csv")) == 40
    write_csv("firm.csv", [*frame.to_dict("records"), {"shop": "Total", "units": 88, "y": 4000}])
    assert len(get_predictions("firm.csv")) == 41
    assert len(read_table("firm.csv", ["y"], ReadOptions())) == 41


@pytest.mark.parametrize("seed", range(3))
def test_random_data_rows_are_not_detected_as_summaries(seed):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        row_count, width = rng.integers(4, 40), rng.integers(1, 30)
        numbers = rng.exponential(rng.choice([0.3, 3, 300]), (row_count, width)).round(rng.integers(3))
        frame = pd.DataFrame(np.where(rng.random(numbers.shape) < 0.05, np.nan, numbers)).add_prefix("c")
        assert len(read_table(frame, [], ReadOptions())) == row_count


@pytest.mark.parametrize("name", ["#patient", "no", "1e3", "a: b", "{x}", "~"])
def test_flag_values_accept_yaml_special_characters(name):
    rows = [{name: n // 2, "x": n % 7 / 2, "y": "#".join("ab"[: n % 3])} for n in range(60)]
    for option in ("exclude", "group"):
        value = json.dumps([name]) if name == "{x}" and option == "exclude" else name
        fit_table(rows, f"--data.{option} '{value}' --data.label_separator '#'")
        data_spec = load(find_latest_file()).data_spec
        assert list(data_spec.inputs.kinds) == ["x"] and data_spec.target.names == ["a", "b"]
    run_cli(f"fit --config {find_latest_file('config.yaml')}")
    assert load_latest_checkpoint()["datamodule_hyper_parameters"]["group"] == name and get_scores()["samples"] == 6


def test_suggested_flags_work_for_a_column_name_with_dots_and_spaces():
    rows = [{"Sepal.Length (cm)": "many" if n == 5 else n % 9 / 2, "y": n % 2} for n in range(80)]
    gaps_flag, type_flag = (flag.rstrip(",") for flag in parse_suggested_flags(get_fit_table_error(rows)))
    assert gaps_flag == "--data.gaps many" and type_flag == "'--data.types.Sepal.Length (cm)' category"
    for flag, expected_kind in ((gaps_flag, "number"), (type_flag, "category")):
        fit_table(rows, flag)
        model = load(find_latest_file())
        assert model.data_spec.inputs.kinds == {"Sepal.Length (cm)": expected_kind}
        assert len(model.predict("t.csv")) == 80


@pytest.mark.parametrize(("newline", "stray"), [("\n", "\r"), ("\r\n", "\r"), ("\r\n", "\n"), ("\r", "\n")])
def test_stray_line_break_does_not_misalign_parallel_files(newline, stray):
    for name, stray_index in (("de", 3), ("en", 20)):
        lines = (f"{name}{stray if n == stray_index else ' '}{n}{newline}" for n in range(30))
        Path(f"train.{name}").write_bytes("".join(lines).encode())
    dataset = setup_data_module(Seq2SeqDataModule, "train", source="de", target="en").raw_datasets["train"]
    assert dataset.table.get_strings("de") == [f"de {n}" for n in range(30)]
    assert list(dataset.targets) == [f"en {n}" for n in range(30)]


@pytest.mark.parametrize(
    "first_line",
    ["Text, call or email me", "Text,please", "text; no, really", pytest.param("a" * 400_000, id="unbroken")],
)
def test_line_that_starts_with_the_column_name_is_not_a_header(bilstm_flags, first_line):
    fit_once(bilstm_flags)
    Path("new.txt").write_text(f"{first_line}\nthe film was goodgood\nbad, but\rshort\n\nthe end\n")
    assert len(get_predictions("new.txt")) == 5
    Path("table.txt").write_text("id,text\n1,the film\n2,the book\n")
    assert len(get_predictions("table.txt")) == 2


def test_empty_text_file_is_rejected_with_or_without_a_byte_order_mark(bilstm_flags):
    fit_once(bilstm_flags)
    for encoding in ("utf-8", "utf-8-sig"):
        Path("new.txt").write_bytes("".encode(encoding))
        assert re.search(r"new\.txt.*empty", get_cli_error("predict --ckpt_path best.ckpt --input new.txt"))


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        ([[0, 1, 0, 0, 1], [1, 0, 1, 1, 0]], list("01234")),
        (["[0, 1, 0, 0, 1]", "[1, 0, 1, 1, 0]"], list("01234")),
        (["[0. 1. 0.]", "[1. 0. 1.]"], list("012")),
        (["['art', 'food']", "['news']", "[]"], ["art", "food", "news"]),
        (['["art", "it\'s"]', "['art' 'news']"], ["art", "it's", "news"]),
        ([["art", "food"], ["news"]], ["art", "food", "news"]),
        (["[3, 17]", "[4]"], ["3", "4", "17"]),
    ],
)
def test_label_lists_give_a_multilabel_target(cells, names):
    target = infer_data_spec({"x": np.arange(30) / 2, "y": (cells * 15)[:30]}).target
    assert isinstance(target, MultiLabelTarget) and target.names == names and min(target.counts) > 4


def test_frequent_case_variants_are_not_merged():
    units, gases = ["MW"] * 180 + ["mW"] * 20, ["CO"] * 150 + ["Co"] * 12 + ["NO"] * 37 + ["no."]
    data_spec = infer_data_spec({"unit": units, "x": np.arange(200) / 2, "y": gases})
    assert data_spec.inputs.categories["unit"] == ["MW", "mW"] and data_spec.target.names == ["CO", "Co", "NO"]


def test_a_rare_na_among_words_is_a_missing_target(caplog):
    target = infer_data_spec({"x": np.arange(100) / 2, "y": ["cat", "dog"] * 48 + ["NA"] * 4}).target
    assert target.names == ["cat", "dog"] and "4 rows" in caplog.text


@pytest.mark.parametrize(
    ("name", "cells", "target_class"),
    [
        ("first_class_fare", np.arange(133) * 7 + 90, NumericTarget),
        ("class_size", np.arange(20, 45), NumericTarget),
        ("y", [0, 5, 100, 5000], NumericTarget),
        ("y", [3, 4, 5, 6], ClassTarget),
        ("y", [200, 404, 500], ClassTarget),
        ("y", ["[10, 20]", "[20, 30]"], ClassTarget),
        ("label", np.arange(40), ClassTarget),
    ],
)
def test_task_is_inferred_from_target_values(name, cells, target_class):
    assert type(infer_data_spec({"x": np.arange(400) / 2, name: np.resize(cells, 400)}, name).target) is target_class


def test_id_columns_are_inferred_from_values():
    rng = np.random.default_rng(0)
    measurements = {
        "air_quality_index": rng.integers(0, 500, 200),
        "uv_index": rng.integers(0, 11, 200),
        "key": rng.integers(0, 12, 200),
    }
    ids = {"Unnamed: 0": rng.permutation(2000)[:200], "row": np.arange(200)}
    assert infer_data_spec(measurements | ids | {"y": rng.random(200)}).inputs.kinds == dict.fromkeys(
        sorted(measurements), "number"
    )


def test_merged_cells_and_errors_in_a_sheet(caplog):
    rows = [
        ["region", "x", "y"],
        *([f"r{n // 10}" if n % 10 == 0 else None, "#DIV/0!" if n == 7 else n / 2, n % 2] for n in range(40)),
    ]
    inputs = infer_data_spec(write_sheet(rows, merged_ranges=[f"A{n + 2}:A{n + 11}" for n in range(0, 40, 10)])).inputs
    assert sorted(inputs.categories["region"]) == ["r0", "r1", "r2", "r3"]
    assert inputs.kinds["x"] == "number" and "#DIV/0!" in caplog.text


def test_uncached_formula_error_names_the_cell():
    write_sheet([["x", "twice", "y"], *([n / 2, f"=A{n + 2}*2", n % 2] for n in range(40))])
    message = get_fit_table_error(None, name="t.xlsx")
    assert "cell B2, column 'twice'" in message and "formula" in message
    fit_table(None, parse_suggested_flags(message)[0], name="t.xlsx")
    assert list(load(find_latest_file()).data_spec.inputs.kinds) == ["x"]
    write_sheet([["x", "y"], *([n / 2, n % 2] for n in range(40)), ["=SUM(A2:A41)", "=SUM(B2:B41)"]])
    assert len(read_table("t.xlsx", ["y"], ReadOptions())) == 40


@pytest.mark.parametrize("cell", ["Z1048576", "XFD1048576"])
def test_sheet_size_error_names_the_outlying_cell(cell):
    book = openpyxl.load_workbook(write_sheet([["x", "y"], [1, 2]]))
    book.active[cell] = "x"
    book.save("t.xlsx")
    assert cell in get_fit_table_error(None, name="t.xlsx")


def test_parquet_binary_duration_and_list_columns(caplog):
    rng = np.random.default_rng(0)
    columns = {
        "name": [b"ab", b"cd"] * 20,
        "blob": [rng.bytes(9) for _ in range(40)],
        "wait": [timedelta(hours=n) for n in range(40)],
        "vector": rng.random((40, 3)).tolist(),
        "y": [0, 1] * 20,
    }
    pyarrow.parquet.write_table(pa.table(columns), "t.parquet")
    data = setup_data_module(TabularDataModule, "t.parquet", target="y")
    inputs = data.data_spec.inputs
    assert inputs.kinds == {"name": "category", "wait": "time"}
    assert "blob" in caplog.text and "vector" in caplog.text
    assert inputs.parse_column(data.raw_datasets["train"].table, "wait").tolist() == list(range(40))


EXPECTED = {"a": ["1", "2", "3"], "b": ['say "hi"', "x y", "z"]}


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('a   b\n1  "say ""hi"""\n 2 "x y"\n3 z \n', {}),
        ('"a" "b"\n"1" 1 "say \\"hi\\""\n"2" 2 "x y"\n"3" 3 "z"\n', {}),
        ('a\tb\nr1\t1\tsay "hi"\nr2\t2\tx y\nr3\t3\tz\n', {}),
        ('a,b\n1,"say \\"hi\\""\n2,x y\n3,z\n', {}),
        ('Exported on Monday\n1,"say ""hi"""\n2,x y\n3,z\n', {"columns": "a,b"}),
        ('1 "say ""hi"""\n2 "x y"\n3 z\n', {"columns": "a,b"}),
        (json.dumps(pd.DataFrame(EXPECTED).to_dict("records"), indent=1), {"name": "t.json"}),
        (json.dumps({"n": 3, "data": pd.DataFrame(EXPECTED).to_dict("records")}), {"name": "t.json"}),
        (pd.DataFrame(EXPECTED).to_json(), {"name": "t.json"}),
    ],
    ids=["spaces", "write.table", "row names", "Spark", "note", "no header", "array", "wrapped", "by column"],
)
def test_other_dialects_and_json_layouts_give_the_same_table(text, options):
    assert {name: cells for name, cells in read_text_columns(text, **options).items() if name != "column 1"} == EXPECTED


def test_trailing_backslash_in_a_quoted_value_is_kept():
    assert read_text_columns('a,b\n1,"C:\\dir\\"\n2,x\n')["b"] == ["C:\\dir\\", "x"]


def test_times_with_dot_separators():
    rows = [{"at": f"{n % 24:02}.30.00", "on": f"1{n % 9}.03.2004 {n % 24}.15.00", "y": n % 2} for n in range(48)]
    data = setup_data_module(TabularDataModule, write_csv("t.csv", rows), target="y")
    inputs, table = data.data_spec.inputs, data.raw_datasets["train"].table
    assert inputs.parse_column(table, "at")[18] == 18.5 and inputs.parse_column(table, "on")[
        18
    ] % 1 * 24 == pytest.approx(18.25)


@pytest.mark.parametrize(
    ("text", "name"),
    [("% c\n@RELATION r\n@attribute y real\n@data\n1\n", "ARFF"), ("__label__a some text\n", "fastText")],
)
@pytest.mark.parametrize("flags", ["", "--data.columns y,x"])
def test_unsupported_format_error_names_the_format(text, name, flags):
    assert name in get_fit_table_error(text, flags, name="t.txt")


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_file_name_that_is_not_utf_8(suffix):
    getattr(make_sales_frame(), f"to_{suffix.replace('xlsx', 'excel')}")(f"t.{suffix}", index=False)
    name = os.fsdecode(b"caf\xe9.") + suffix
    os.rename(f"t.{suffix}", name)
    fit_table(None, name=name)
    assert get_scores()["data"] == f"caf\\xe9.{suffix}" and len(get_predictions(name)) == 40
