"""Reading delimited text files, such as CSV and TSV.

Arrow parses each block in which every line is one complete row. Any other block goes to the slower
`csv` module, which validates quotes and reports line numbers.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from zoo.errors import ZooError
from zoo.readers.cells import TEXT_TYPE, cells_from_arrow, match_regex, to_text_cells
from zoo.readers.formats.dialect import Dialect, infer_dialect
from zoo.readers.formats.footer import MAX_FOOTER_ROWS, has_note_prefix, is_note
from zoo.readers.formats.header import HEADER_SEARCH_ROWS, Header, Record, count_nonblank, filter_data_rows, find_header
from zoo.readers.formats.text_lines import MAX_LINE_LENGTH, open_text, read_block, read_lines
from zoo.readers.options import ReadOptions
from zoo.readers.table import FileMetadata, Table, get_chunk_size
from zoo.utils.formatting import format_count, format_path
from zoo.utils.log import log_warning

CHARACTERS_PER_CELL = 7  # an estimate, used to size the blocks
ParsedBlock = tuple[list[pa.Array], np.ndarray]  # the columns, and each row's line number


def read_delimited_chunks(path: Path, required_columns: Sequence[str], read_options: ReadOptions) -> Iterator[Table]:
    """Infer the file's dialect and header, and return an iterator over its rows in chunks."""
    source_name = format_path(path)
    dialect = infer_dialect(path, required_columns, read_options)
    records = RecordReader(source_name, dialect, read_lines(path, read_options.encoding), first_line=1)
    head = list(islice(records, HEADER_SEARCH_ROWS + 1))
    header = find_header(source_name, head, required_columns, read_options)
    metadata = FileMetadata(dialect.separator)
    if not read_options.columns and _has_row_names(header, head, dialect):
        header = replace(header, cells=["", *header.cells])
        metadata.index_columns = header.names[:1]
    chunks = (
        Table(source_name, header.names, cells, line_numbers, read_options, "line", metadata)
        for cells, line_numbers in _iter_blocks(path, read_options.encoding, dialect, header)
    )
    return filter_data_rows(chunks, header)


def _has_row_names(header: Header, head: list[Record], dialect: Dialect) -> bool:
    """Return whether each row starts with a name that has no header cell, as R's `write.table` writes it."""
    rows = [cells for number, cells in head if number >= (header.first_data_row or 0) and count_nonblank(cells)]
    if {len(cells) for cells in rows} != {len(header.cells) + 1}:
        return False
    names = [cells[0] for cells in rows]
    # With other separators, an extra value is more likely due to a decimal comma, so require R's default names.
    is_plausible = dialect.separator in " \t" or names == [str(index + 1) for index in range(len(names))]
    return is_plausible and len(set(names)) == len(names) and any(cells[-1].strip() for cells in rows)


class RecordReader(Iterator[Record]):
    """An iterator over the records in `lines`, each with the number of the line that it starts on."""

    def __init__(self, source_name: str, dialect: Dialect, lines: Iterable[str], first_line: int) -> None:
        self.source_name, self.first_line = source_name, first_line
        self.reader = dialect.create_reader(lines)

    @property
    def next_line(self) -> int:
        return self.first_line + self.reader.line_num

    def __next__(self) -> Record:
        line_number = self.next_line
        try:
            return line_number, next(self.reader)
        except csv.Error as error:
            raise ZooError(
                f"{self.source_name}, line {line_number}: a quoted value is not closed properly ({error}).\n"
                'Inside a quoted value, a quote is written twice: "she said ""yes""".'
            ) from error


def _iter_blocks(path: Path, encoding: str, dialect: Dialect, header: Header) -> Iterator[ParsedBlock]:
    if (line_number := header.first_data_row) is None:
        return
    width = len(header.cells)
    block_size = CHARACTERS_PER_CELL * width * get_chunk_size(width)
    with open_text(path, encoding) as file:
        remaining_lines = iter(lambda: read_block(file, path), "")
        for _ in range(line_number - 1):
            next(remaining_lines)
        while block := read_block(file, path, block_size):
            if columns := _parse_with_arrow(block, dialect, width):
                row_count = len(columns[0])
                yield columns, line_number + np.arange(row_count)
                line_number += row_count
            else:
                lines = io.StringIO(block, newline="").readlines()
                # A quoted value may continue past the end of the block.
                records = RecordReader(format_path(path), dialect, chain(lines, remaining_lines), line_number)
                yield _parse_records(records, line_number + len(lines), header)
                line_number = records.next_line


def _parse_with_arrow(block: str, dialect: Dialect, width: int) -> list[pa.Array] | None:
    """Return the columns of `block`, or None unless each line is one row whose quotes enclose whole values."""
    if dialect.separator == " " or dialect.has_escapes or len(block) > MAX_LINE_LENGTH:
        return None
    if dialect.is_quoted and '"' in block:
        separator = re.escape(dialect.separator)
        value = rf'("([^"\r\n]|"")*"|[^"\r\n{separator}]*)'
        if not match_regex(pa.array([block], TEXT_TYPE), rf"\A{value}(({separator}|\r?\n){value})*\z")[0]:
            return None
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block.encode()),
            pyarrow.csv.ReadOptions(column_names=names, block_size=max(2**20, 500 * width)),
            pyarrow.csv.ParseOptions(delimiter=dialect.separator, quote_char=dialect.is_quoted and '"'),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT_TYPE), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    has_row_per_line = len(table) == block.count("\n") + (not block.endswith("\n"))
    return list(map(cells_from_arrow, table.columns)) if has_row_per_line else None


def _parse_records(records: RecordReader, end_line: int, header: Header) -> ParsedBlock:
    """Parse the records that start before `end_line`."""
    width = len(header.cells)
    min_width = max(number for number, name in enumerate(header.cells, 1) if name.strip())
    line_numbers: list[int] = []
    flat_cells: list[str] = []  # one list per row would slow down the garbage collector
    for line_number, cells in records:
        if len(cells) != width:
            if count_nonblank(cells[width:]) or (len(cells) < min_width and count_nonblank(cells)):
                _skip_footer_notes(records, line_number, cells, width, not count_nonblank(flat_cells[-width:]))
                break
            cells = (cells + [""] * width)[:width]  # only trailing separators differ
        line_numbers.append(line_number)
        flat_cells += cells
        if records.next_line >= end_line:
            break
    texts = to_text_cells(flat_cells)
    return [texts.take(np.arange(index, len(texts), width)) for index in range(width)], np.array(line_numbers, np.int64)


def _skip_footer_notes(records: RecordReader, line: int, cells: list[str], width: int, follows_blank: bool) -> None:
    """Consume the notes that end the file, if the wrong-length row `cells` starts them. Otherwise raise ZooError."""
    if is_note(cells[0]) and (follows_blank or count_nonblank(cells) == 1 or has_note_prefix(cells[0])):
        rest = [row for _, row in islice(records, MAX_FOOTER_ROWS)]
        if len(rest) < MAX_FOOTER_ROWS and all(len(row) != width or count_nonblank(row) < 2 for row in rest):
            log_warning("Left out", f"the notes from line {line} of {records.source_name}: {cells[0][:40]!r}")
            return
    raise ZooError(
        f"{records.source_name}, line {line} has {format_count(len(cells), 'value')}, and there are "
        f"{format_count(width, 'column')}: {', '.join(cells)[:80]!r}.\n"
        "Put double quotes around any value that contains the separator, and remove any notes between rows."
    )
