"""Writing predictions to a file, one chunk at a time."""

import csv
import json
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pyarrow

from zoo.errors import ZooError
from zoo.preprocessing import PredictionColumns, to_json_rows, to_json_values
from zoo.readers.cells import is_pandas_type
from zoo.readers.parsing.dtypes import format_values

# Matches the texts that a spreadsheet would evaluate as formulas, except for plain numbers such as -1.
FORMULA_PREFIX = re.compile(r"(?![+-]\d+(\.\d+)?\Z)(\s*[=+\-@]|[\t\r])")


def escape_formula(value: object) -> object:
    """Return `value` with a leading apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{value}" if isinstance(value, str) and FORMULA_PREFIX.match(value) else value


def _format_column(values: pyarrow.Array | list) -> list:
    """Return a typed column as the table reader formats it, with each list as JSON."""
    if isinstance(values, list):
        return values
    if not isinstance(values, pyarrow.ListArray | pyarrow.LargeListArray):
        return format_values(values)
    return ["" if items is None else json.dumps(items, ensure_ascii=False) for items in to_json_values(values)]


def _format_csv_column(values: pyarrow.Array | list) -> Iterable:
    if isinstance(values, pyarrow.NumericArray) and not pyarrow.types.is_temporal(values.type):
        return format_values(values)
    values = _format_column(values)
    if not isinstance(values[0], str):  # Arrow formats numbers several times as fast as the csv module
        return pyarrow.array(values).cast(pyarrow.string()).to_numpy(False).tolist()
    escaped = {text: escape_formula(text) for text in set(values)}
    return map(escaped.__getitem__, values)


def _write_csv(path: Path, chunks: Iterable[PredictionColumns], delimiter: str = ",") -> None:
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file, delimiter=delimiter)
        for index, columns in enumerate(chunks):
            if index == 0:
                writer.writerow(map(escape_formula, columns))
            writer.writerows(zip(*map(_format_csv_column, columns.values()), strict=True))


def _write_jsonl(path: Path, chunks: Iterable[PredictionColumns]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for columns in chunks:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in to_json_rows(columns))


def _to_parquet_compatible(values: pyarrow.Array | list) -> pyarrow.Array | list:
    """Decode a dictionary array of pandas intervals, which `pandas.cut` creates and Parquet cannot store."""
    if isinstance(values, pyarrow.DictionaryArray) and is_pandas_type(values.type.value_type):
        return values.dictionary.take(values.indices)
    return values


def _cast_table(table: pyarrow.Table, schema: pyarrow.Schema) -> pyarrow.Table:
    try:
        return table if table.schema == schema else table.cast(schema)
    except (pyarrow.ArrowException, ValueError) as error:
        raise ZooError(
            f"The `carry` columns have different dtypes in different input files: {error}.\n"
            "Predict on each file separately, or choose a .csv or .jsonl file as `output`."
        ) from error


def _write_parquet(path: Path, chunks: Iterable[PredictionColumns]) -> None:
    from pyarrow.parquet import ParquetWriter

    with path.open("wb") as file, ExitStack() as stack:
        writer = None
        for columns in chunks:
            table = pyarrow.table({name: _to_parquet_compatible(values) for name, values in columns.items()})
            writer = writer or stack.enter_context(ParquetWriter(file, table.schema))  # the first chunk's schema
            writer.write_table(_cast_table(table, writer.schema))


def _write_text(path: Path, chunks: Iterable[PredictionColumns]) -> None:
    """Write only the `prediction` column, one per line, which is the input format of translation metrics."""
    with path.open("w", encoding="utf-8") as file:
        for columns in chunks:
            if "prediction" not in columns:
                raise ZooError("A .txt `output` holds one target, but this model has several. Use .csv or .parquet.")
            file.writelines(" ".join(str(value).splitlines()) + "\n" for value in _format_column(columns["prediction"]))


WRITERS_BY_SUFFIX: dict[str, Callable[[Path, Iterable[PredictionColumns]], None]] = {
    ".csv": _write_csv,
    ".tsv": partial(_write_csv, delimiter="\t"),
    ".jsonl": _write_jsonl,
    ".ndjson": _write_jsonl,
    ".parquet": _write_parquet,
    ".txt": _write_text,
}


def validate_output_format(path: Path) -> None:
    """Raise ZooError if `path` is a directory, or if no writer supports its suffix."""
    if path.suffix.lower() not in WRITERS_BY_SUFFIX or path.is_dir():
        raise ZooError(f"`output={path}` must be a file that ends in {', '.join(WRITERS_BY_SUFFIX)}.")


def write_predictions(path: Path, suffix: str, chunks: Iterable[PredictionColumns]) -> None:
    """Write `chunks` to `path`, which may be a temporary file, in the format that `suffix` selects."""
    WRITERS_BY_SUFFIX[suffix.lower()](path, chunks)
