"""Each file format and layout gives the same table, and a malformed file gives a specific error."""

import csv
import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from zoo import ZooError
from zoo.readers import ReadOptions, read_chunks, read_table
from zoo.readers import table as table_module
from zoo.readers.formats import text_lines

CLEAN_CSV = 'name,size,note\nAda,1.5,"one, two"\nNA,007,"a\nb"\nZoë,,"say ""hi"""\n'
EXPECTED = {"name": ["Ada", "NA", "Zoë"], "size": ["1.5", "007", ""], "note": ["one, two", "a\nb", 'say "hi"']}


def read_content(content, name="table.csv", required_columns=("name", "size"), **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(name, required_columns, ReadOptions(**options))


def get_columns(table, names=EXPECTED):
    return {name: table.get_strings(name) for name in names}


def replace_separator(separator):
    return CLEAN_CSV.replace(",", separator).replace(f"one{separator}", "one,")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_CSV,
        replace_separator(";"),
        replace_separator("\t"),
        replace_separator("|"),
        "sep=;\n" + replace_separator(";"),
        "\ufeff" + CLEAN_CSV,
        CLEAN_CSV.replace("\n", "\r\n").replace("a\r\nb", "a\nb"),
        CLEAN_CSV.replace("Ada,1.5,", " Ada , 1.5 , ").replace("name,size", " Name , SIZE "),
        CLEAN_CSV.replace("\nNA", "\n\n,,\n  \nNA") + "\n\n",
        "Sizes, by name\nname\n\n" + CLEAN_CSV,
        "Report,,\n,,\n" + CLEAN_CSV,
        CLEAN_CSV.replace('"\n', '",\n'),
        CLEAN_CSV.replace("\nZoë", "\nname,size,note\nZoë"),
        CLEAN_CSV.rstrip(),
    ],
)
def test_csv_layout_variants_give_the_same_table(content):
    assert get_columns(read_content(content)) == EXPECTED


def test_every_format_gives_the_same_table():
    frame = pd.DataFrame({"name": ["NA", "=1", None], "size": [1.5, 2, None], "count": [1, 20, 300]})
    frame.to_parquet("a.parquet")
    frame.to_json("a.jsonl", orient="records", lines=True)
    frame.assign(name=["NA", "x", None]).to_excel("a.xlsx", index=False, startrow=2)
    Path("a.csv.gz").write_bytes(gzip.compress(b"name,size,count\nNA,1.5,1\n=1,2,20\n,,300\n"))
    expected = {"name": ["NA", "=1", ""], "size": ["1.5", "2", ""], "count": ["1", "20", "300"]}
    for source in ("a.parquet", "a.jsonl", "a.csv.gz", frame, pa.table(frame), frame.to_dict("records")):
        assert get_columns(read_table(source, ["size"], ReadOptions()), expected) == expected
    sheet = read_table("a.xlsx", ["size"], ReadOptions())
    assert get_columns(sheet, expected) == expected | {"name": ["NA", "x", ""]}
    assert sheet.row_numbers.tolist() == [4, 5, 6]


@pytest.mark.parametrize("seed", range(30))
def test_csv_writer_output_round_trips(seed, monkeypatch):
    monkeypatch.setattr(table_module, "CELLS_PER_CHUNK", 10)
    monkeypatch.setattr("zoo.readers.formats.footer.MAX_FOOTER_ROWS", 0)  # otherwise small chunks are concatenated
    rng = np.random.default_rng(seed)
    alphabet = list('ab,;\t|"\n\u2028é ')
    rows = [["x" + "".join(rng.choice(alphabet, 6)) + "y" for _ in range(3)] for _ in range(20)]
    with open("table.txt", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=",;\t|"[seed % 4]).writerows([["a", "b", "c"], *rows])
    chunks = list(read_chunks("table.txt", ["b"], ReadOptions()))
    assert len(chunks) > 1
    assert [list(row) for chunk in chunks for row in zip(*map(chunk.get_strings, "abc"), strict=True)] == rows


def test_unbalanced_quotes_in_a_tsv_file_do_not_merge_rows():
    table = read_content('ham\t"Hi there\nspam\tWin\nham\tbye"\n', "sms.tsv", ["text"], columns=["label", "text"])
    assert table.get_strings("text") == ['"Hi there', "Win", 'bye"']


def test_columns_option_does_not_turn_a_header_into_data():
    assert get_columns(read_content(CLEAN_CSV, columns=["name", "size", "note"])) == EXPECTED
    assert get_columns(read_content(CLEAN_CSV.partition("\n")[2], columns=["name", "size", "note"])) == EXPECTED


def test_other_encodings_require_the_encoding_option():
    for encoding in ("cp1252", "utf-16"):
        with pytest.raises(ZooError, match=r"(?s)not UTF-8.*data\.encoding"):
            read_content(CLEAN_CSV.encode(encoding))
        assert get_columns(read_content(CLEAN_CSV.encode(encoding), encoding=encoding)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.csv", "is empty"),
        ("name,size\n", "a.csv", "has no rows"),
        ("Ada,1\nBo,2\n", "a.csv", "data.columns"),
        ("name,sise\nAda,1\n", "a.csv", "Did you mean sise"),
        ("name,size\nAda,1\nBo,2,3\n", "a.csv", "line 3 has 3 values"),
        ("name,size\nAda,1\nBo\n", "a.csv", "line 3 has 1 value"),
        ('name,size\n"Ada,1\nBo,2\n', "a.csv", "line 2: a quoted value"),
        ("name,size,size\nAda,1,2\n", "a.csv", "2 columns named 'size'"),
        ("name,size" + ",x" * 20_000 + "\n", "a.csv", "limit is 20,000"),
        ('{"name": 1, "size": 2}\n{"name"\n', "a.jsonl", "line 2 is not a JSON object"),
        ("name,size\n", "a.parquet", "as Parquet"),
        ("name,size\n", "a.xlsx", "as a spreadsheet"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_files_are_rejected_with_the_cause(content, name, message):
    with pytest.raises(ZooError, match=message):
        read_content(content, name)


def test_overlong_line_is_rejected(monkeypatch):
    monkeypatch.setattr(text_lines, "MAX_LINE_LENGTH", 100)
    with pytest.raises(ZooError, match="more than 100 characters"):
        read_content("name,size\n" + "x" * 200)
