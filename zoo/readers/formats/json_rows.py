"""Reading JSON Lines files, and JSON documents that contain a table."""

import json
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from zoo.errors import ZooError
from zoo.readers.formats.frames import build_typed_table, convert_to_arrow
from zoo.readers.formats.text_lines import open_text, read_lines
from zoo.readers.options import ReadOptions
from zoo.readers.table import FileMetadata, Table, fold_name, get_chunk_size
from zoo.utils.formatting import format_path


def read_json_chunks(path: Path, read_options: ReadOptions) -> Iterator[Table]:
    """Yield the rows of a JSON Lines file or a JSON document in chunks."""
    document = _read_json_document(path, read_options.encoding)

    def iter_numbered_rows() -> Iterator[tuple[int, dict[str, Any]]]:
        return _read_json_lines(path, read_options.encoding) if document is None else enumerate(document, 1)

    # The column names need a pass of their own, because a row may omit the keys of its missing values.
    names = list(dict.fromkeys(key for _, row in iter_numbered_rows() for key in row))
    # A carried column is converted whole, so that all its chunks have one dtype.
    carried_names = [name for name in names if fold_name(name) in map(fold_name, read_options.carry)]
    carried = {name: convert_to_arrow([row.get(name) for _, row in iter_numbered_rows()]) for name in carried_names}
    metadata = FileMetadata()
    chunk_size = get_chunk_size(len(names))
    for index, chunk in enumerate(batched(iter_numbered_rows(), chunk_size)):
        row_numbers, rows = zip(*chunk, strict=True)
        columns = ([row.get(name) for row in rows] for name in names)
        table = build_typed_table(format_path(path), names, columns, np.array(row_numbers), read_options, metadata)
        table.row_unit = "line" if document is None else "row"
        chunk_rows = slice(index * chunk_size, (index + 1) * chunk_size)
        table.source_columns = {name: array[chunk_rows] for name, array in carried.items() if array is not None}
        yield table


def _read_json_document(path: Path, encoding: str) -> list[dict[str, Any]] | None:
    """Return the rows of a JSON document, or None if the file is JSON Lines.

    The document is an array of objects, an object that contains one, pandas' `orient="columns"`, or a single row.
    """
    with open_text(path, encoding) as file:
        head = file.read(2**16)
        first_line, _, rest = head.strip().partition("\n")
        if not first_line or (first_line.rstrip().endswith("}") and first_line[0] == "{" and rest):
            return None
        text = head + file.read()
    try:
        document = _parse_json(text)
    except (ValueError, RecursionError) as error:
        if first_line[0] != "[" and first_line.strip() != "{":
            return None
        raise ZooError(f"{format_path(path)} is not valid JSON: {error}.") from error
    if isinstance(document, dict):
        values = list(document.values())
        if len(row_lists := list(filter(_is_row_list, values))) == 1 and path.suffix == ".json":
            return row_lists[0]
        if values and all(isinstance(value, dict) for value in values):
            return [{name: column.get(row_key) for name, column in document.items()} for row_key in values[0]]
        return [document]
    if not _is_row_list(document):
        raise ZooError(f'{format_path(path)} must contain JSON objects, such as [{{"text": "hello"}}, ...].')
    return document


def _is_row_list(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) for row in value)


def _parse_json(text: str) -> Any:
    value = json.loads(text)
    if "\\ud" in text.lower():
        json.dumps(value, ensure_ascii=False).encode()  # raises for a lone surrogate, which Arrow cannot store
    return value


def _read_json_lines(path: Path, encoding: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for line_number, line in enumerate(read_lines(path, encoding), 1):
        if not line.strip():
            continue
        try:
            if not isinstance(row := _parse_json(line), dict):
                raise ValueError(f"its type is {type(row).__name__}")
        except (ValueError, RecursionError) as error:
            raise ZooError(
                f"{format_path(path)}, line {line_number} is not a JSON object: {error}.\n"
                'JSON Lines has one object on each line, such as {"text": "hello", "label": "a"}.'
            ) from error
        yield line_number, row
