"""Finding the header among the first rows of a CSV file or a sheet."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import pyarrow.compute as pc

from zoo.errors import ZooError
from zoo.readers.cells import arrow_to_numpy, cast_to_text, take_cells
from zoo.readers.options import ReadOptions
from zoo.readers.parsing.missing_values import TYPED_MISSING_MARKERS, get_missing_markers
from zoo.readers.parsing.words import count_words
from zoo.readers.table import Table, build_missing_column_error, fold_name, validate_column_count
from zoo.readers.versions import MinVersion
from zoo.utils.formatting import format_count
from zoo.utils.log import log_warning

Record = tuple[int, list[str]]  # a row's number in the file, and its cells
HEADER_SEARCH_ROWS = 50
MIN_ROWS_BELOW_UNITS = 3
MAX_UNIT_LENGTH = 20
NUMERIC_CELL = re.compile(r"\W{0,3}\d[\d\W]*$")  # a number, a date or a time


@dataclass(frozen=True)
class Header:
    """The cells of the header row, and where the data starts."""

    cells: list[str]
    first_data_row: int | None  # the number of the first record after the header; None if there is none

    @property
    def names(self) -> list[str]:
        """The column names, with "column N" for a blank cell."""
        return [name.strip() or f"column {number}" for number, name in enumerate(self.cells, 1)]


def count_nonblank(cells: list[str]) -> int:
    """Return the number of `cells` that contain more than whitespace."""
    return sum(1 for cell in cells if cell.strip())


def score_header(cells: list[str], required_columns: Sequence[str]) -> tuple[int, int]:
    """Return the number of required names in `cells`, and of non-blank cells. A likelier header scores higher."""
    return len(set(map(fold_name, required_columns)) & set(map(fold_name, cells))), count_nonblank(cells)


def find_header_row(head: list[Record], required_columns: Sequence[str]) -> Record | None:
    """Return the first row with the most required names, or None if no row has any.

    Among those, a row of several cells is preferred to a single cell, which may be a title.
    """
    scores = [(matches, width > 1) for matches, width in (score_header(cells, required_columns) for _, cells in head)]
    best_score = max(scores, default=(0, False))
    return head[scores.index(best_score)] if best_score[0] else None


def find_header(
    source_name: str, head: list[Record], required_columns: Sequence[str], read_options: ReadOptions
) -> Header:
    """Return the header among a file's first rows, `head`. Titles above it and a row of units below it are skipped."""
    if not (rows := [(number, cells) for number, cells in head if count_nonblank(cells)]):
        raise ZooError(f"{source_name} is empty.")
    if read_options.columns:
        header_end, cells = _apply_column_names(rows, required_columns, read_options)
    else:
        widest_row = max(rows[:5], key=lambda row: count_nonblank(row[1]))
        if (header_row := find_header_row(rows, required_columns) if required_columns else widest_row) is None:
            raise build_missing_column_error(source_name, required_columns[0], widest_row[1])
        header_end, cells = header_row
    if title_rows := [row for number, row in rows if number <= header_end and row is not cells]:
        title = " ".join(title_rows[0]).strip()[:40]
        log_warning("Left out", f"{format_count(len(title_rows), 'row')} above the table in {source_name}: {title!r}")
    validate_column_count(source_name, len(cells))
    data_rows = [(number, row) for number, row in rows if number > header_end]
    if read_options.version >= MinVersion.UNITS_ROW and _starts_with_units([row for _, row in data_rows], read_options):
        header_end, units = data_rows[0]
        log_warning("Left out", f"the row of units in {source_name}: {', '.join(filter(None, units))[:40]!r}")
    return Header(cells, next((number for number, _ in head if number > header_end), None))


def _starts_with_units(rows: list[list[str]], read_options: ReadOptions) -> bool:
    """Return whether the first row has a unit, such as kg or $, above each column of numbers."""
    if len(rows) <= MIN_ROWS_BELOW_UNITS or any(map(NUMERIC_CELL.match, rows[0])):
        return False
    missing_markers = {*get_missing_markers(read_options), *TYPED_MISSING_MARKERS}
    units = set()
    has_text_cells = False
    for column in zip_longest(*rows, fillvalue=""):
        first, *rest = (cell.strip().lower() for cell in column)
        if first in missing_markers:
            continue
        values = [cell for cell in rest if cell not in missing_markers]
        if first in values or len(first) > MAX_UNIT_LENGTH or first[0].isdigit():
            return False
        if values and all(map(NUMERIC_CELL.match, values)):
            units.add(first)
        else:
            has_text_cells = True
    # A data row with text cells can have one unrecognized missing-value marker, so two distinct units are required.
    return len(units) >= (2 if has_text_cells else 1)


def _apply_column_names(rows: list[Record], required_columns: Sequence[str], read_options: ReadOptions) -> Record:
    """Return the number of the last row before the data, and the names in `data.columns`.

    If the file does have a header, that row is returned instead.
    """
    columns = list(read_options.columns or [])
    width = len(columns)
    counts_words = read_options.version >= MinVersion.UNSPACED_SCRIPTS
    last_skipped = 0
    for number, cells in rows[:10]:
        match_count, cell_count = score_header(cells, columns)
        if match_count >= min(2, width if last_skipped else cell_count) and score_header(cells, required_columns)[0]:
            return number, cells
        is_phrase = " " in cells[0].strip() or (counts_words and count_words(cells[0]) >= 2)
        is_padded_note = cell_count == 1 and width > 2 and is_phrase
        if len(cells) >= width and not count_nonblank(cells[width:]) and not is_padded_note:
            return last_skipped, columns
        last_skipped = number
    return 0, columns  # no row has the expected width, so parsing the first one raises the error


def filter_data_rows(chunks: Iterable[Table], header: Header) -> Iterator[Table]:
    """Yield `chunks` without empty rows, and without the repeated headers of concatenated files."""
    dropped_counts: Counter[tuple[str, str]] = Counter()
    for table in chunks:
        dropped = {"empty row": _find_equal_rows(table, [""] * len(table.names))}
        if len(table.names) > 1:
            dropped["repeated header"] = _find_equal_rows(table, header.cells)
        dropped_counts += {(noun, table.source_name): len(indices) for noun, indices in dropped.items()}
        indices = np.concatenate(list(dropped.values()))
        yield table.take(np.delete(np.arange(len(table)), indices)) if len(indices) else table
    for (noun, source_name), count in dropped_counts.items():
        log_warning("Left out", f"{format_count(count, noun)} in {source_name}")


def _find_equal_rows(table: Table, values: list[str]) -> np.ndarray:
    """Return the indices of the rows whose cells equal `values`."""
    indices = np.arange(len(table))
    for cells, value in zip(table.cells[::-1], values[::-1], strict=True):
        texts = cast_to_text(cells if len(indices) == len(table) else take_cells(cells, indices))
        if len(indices) < len(table):  # each concatenated file may start with a byte-order mark
            texts = pc.utf8_ltrim(texts, "\ufeff")
        if not len(indices := indices[arrow_to_numpy(pc.equal(texts, value.strip()))]):
            break
    return indices
