"""Reading xlsx, xls and ods workbooks."""

import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from zoo.errors import ZooError
from zoo.readers.cells import cells_from_python, format_cell
from zoo.readers.formats.header import HEADER_SEARCH_ROWS, filter_data_rows, find_header
from zoo.readers.formats.sheet_selection import SheetPreview, find_named_sheet, select_sheet
from zoo.readers.options import ReadOptions
from zoo.readers.table import FileMetadata, Table, fold_name
from zoo.readers.versions import MinVersion
from zoo.utils.formatting import format_count, format_path
from zoo.utils.log import log_info, log_warning

MAX_EMPTY_CELLS = 10_000_000  # empty cells take as much memory as filled ones
FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)><(?!/)')
ERROR_CELL = re.compile(rb'\br="([A-Z]+)(\d+)"[^>]* t="e"[^>]*>(?:<f[^#]*?)?<v>([^<]+)')
# Libraries such as openpyxl write formulas without computing their values.
UNCACHED_FORMULA = re.compile(
    rb'\br="([A-Z]+)(\d+)"(?![^>]* t="str")[^>]*><f(?:[^>]*/>|[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)
SheetRows = list[list[Any]]


def read_sheet_chunks(path: Path, required_columns: Sequence[str], read_options: ReadOptions) -> Iterator[Table]:
    """Read the sheet that `read_options.sheet` names, or else the one that has the required columns."""
    source_name = format_path(path)
    rows, merged_ranges, xml = _open_sheet(path, required_columns, read_options)
    head = [(number, list(map(format_cell, row))) for number, row in enumerate(rows[: HEADER_SEARCH_ROWS + 1], 1)]
    header = find_header(source_name, head, required_columns, read_options)
    if header.first_data_row is None:
        return iter([])
    data_start, names = header.first_data_row - 1, header.names
    metadata = FileMetadata()
    if any(cell != "" for row in rows[data_start:] for cell in row[len(names) :]) or len(rows[0]) < len(names):
        raise ZooError(f"{source_name} has {format_count(len(rows[0]), 'column')}; `data.columns` has {len(names):,}.")
    if read_options.version >= MinVersion.SHEET_CELLS:
        _fill_merged_cells(rows, merged_ranges, data_start)
        _fill_error_cells(rows, xml, len(names))
        metadata.column_errors = _find_uncached_formulas(source_name, xml, names, rows, data_start)
    cells = [cells_from_python(column) for column in zip(*rows[data_start:], strict=True)][: len(names)]
    row_numbers = np.arange(data_start, len(rows)) + 1
    return filter_data_rows([Table(source_name, names, cells, row_numbers, read_options, "row", metadata)], header)


def _open_sheet(path: Path, required_columns: Sequence[str], options: ReadOptions) -> tuple[SheetRows, list, bytes]:
    """Return the sheet's rows, merged ranges and XML (xlsx only). calamine omits the XML's errors and formulas."""
    from python_calamine import CalamineError, CalamineWorkbook

    @cache
    def load_sheet(name: str) -> tuple[Any, bytes]:
        xml = _read_sheet_xml(path, name) if path.suffix.lower() in (".xlsx", ".xlsm") else b""
        _validate_sheet_size(path, name, xml)
        return workbook.get_sheet_by_name(name, load_merged_cells=path.suffix.lower() != ".ods"), xml

    def preview_sheet(name: str) -> SheetPreview:
        sheet, _ = load_sheet(name)
        rows = sheet.to_python(skip_empty_area=False, nrows=HEADER_SEARCH_ROWS + 1)
        return SheetPreview(name, rows, sheet.height * sheet.width, required_columns)

    try:
        with path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
        name = _choose_sheet(format_path(path), workbook, preview_sheet, options)
        if len(workbook.sheet_names) > 1:
            log_info("Sheet", f"{name!r}, one of {len(workbook.sheet_names)} in {format_path(path)}")
        sheet, xml = load_sheet(name)
        return sheet.to_python(skip_empty_area=False), sheet.merged_cell_ranges or [], xml
    except (CalamineError, OSError, KeyError, zipfile.BadZipFile, ElementTree.ParseError) as error:
        raise ZooError(f"Could not read {format_path(path)} as a spreadsheet: {error}") from error


def _choose_sheet(source_name: str, workbook: Any, preview: Callable[[str], SheetPreview], options: ReadOptions) -> str:
    """Return the name of the sheet to read. `preview(name)` loads the first rows of a sheet."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    names = workbook.sheet_names
    if len(names) == 1:  # such as a test file, where `data.sheet` is meant for the training workbook
        if options.sheet and fold_name(options.sheet) != fold_name(names[0]):
            log_warning("Sheet", f"{source_name} has only {names[0]!r}, so `data.sheet` does not apply to it")
        return names[0]
    if options.sheet:
        return find_named_sheet(source_name, options.sheet, names)
    if options.version < MinVersion.SHEET_SELECTION:  # the first sheet with a required name, even if it is hidden
        return next((name for name in names if preview(name).column_names), names[0])
    visible_names = [
        sheet.name
        for sheet in workbook.sheets_metadata
        if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
    ]
    if not visible_names:
        raise ZooError(f"{source_name} has no visible worksheet. To read a hidden one: `data.sheet={names[0]}`")
    return select_sheet(source_name, list(map(preview, visible_names)), options.columns or [])


def _read_sheet_xml(path: Path, name: str) -> bytes:
    with zipfile.ZipFile(path) as archive:
        relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets = {element.attrib["Id"]: element.attrib["Target"] for element in relationships}
        sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).findall(".//{*}sheet")
        attributes = {sheet.attrib["name"]: sheet.attrib for sheet in sheets}[name]
        target = next(targets[value] for key, value in attributes.items() if key.endswith("}id"))
        return archive.read(target[1:] if target.startswith("/") else f"xl/{target}")


def _parse_column_index(letters: bytes) -> int:
    """Return the index of a column such as b"A" (0) or b"AA" (26)."""
    return sum((letter - 64) * 26**power for power, letter in enumerate(letters[::-1])) - 1


def _validate_sheet_size(path: Path, sheet_name: str, xml: bytes) -> None:
    """Raise ZooError if the range from A1 to the last filled cell has more than MAX_EMPTY_CELLS empty cells."""
    column_counts: Counter[bytes] = Counter()
    last_row = b"0"
    for cell in FILLED_CELL.finditer(xml):
        column_counts[cell[1]] += 1
        last_row = cell[2]
    last_column = max(column_counts, key=_parse_column_index, default=b"A")
    if int(last_row) * (_parse_column_index(last_column) + 1) - column_counts.total() > MAX_EMPTY_CELLS:
        raise ZooError(
            f"{format_path(path)}, sheet {sheet_name!r} extends to {(last_column + last_row).decode()}, "
            f"with only {column_counts.total():,} cells filled. The limit is {MAX_EMPTY_CELLS:,} empty cells.\n"
            "Delete the stray cells beyond the table, or select another sheet with `data.sheet`"
        )


def _fill_merged_cells(rows: SheetRows, merged_ranges: list, data_start: int) -> None:
    """Copy each merged cell's value to its whole range, except for a heading: one row, from the first column."""
    for (top, left), (bottom, right) in merged_ranges:
        if data_start <= top < len(rows) and left < len(rows[0]) and (left or bottom > top):
            for row in rows[top : bottom + 1]:
                row[left : right + 1] = [rows[top][left]] * len(row[left : right + 1])


def _fill_error_cells(rows: SheetRows, xml: bytes, column_count: int) -> None:
    """Write errors such as #DIV/0! into their cells, which calamine returns as empty."""
    if b't="e"' in xml:  # much faster than the regular expression
        for letters, row_number, error in ERROR_CELL.findall(xml):
            if int(row_number) <= len(rows) and (column := _parse_column_index(letters)) < column_count:
                rows[int(row_number) - 1][column] = error.decode()


def _find_uncached_formulas(
    source_name: str, xml: bytes, names: list[str], rows: SheetRows, data_start: int
) -> dict[str, str]:
    """Return an error message for each column with a formula that has no stored value.

    A last row of such formulas is a summary, and is cleared instead.
    """
    messages: dict[str, str] = {}
    if b"<f" not in xml:  # much faster than the regular expression
        return messages
    for letters, row_number in UNCACHED_FORMULA.findall(xml):
        column, row = _parse_column_index(letters), int(row_number) - 1
        if row < data_start or column >= len(names):
            continue
        if row >= len(rows) - 1 and rows[-2][column] != "":
            rows[row:] = [[""] * len(cells) for cells in rows[row:]]
        elif (name := names[column]) not in messages:
            messages[name] = (
                f"{source_name}, cell {(letters + row_number).decode()}, column {name!r} is a formula with no stored "
                f"value.\nOpen and save the file in a spreadsheet program, or drop the column: `data.exclude={name}`"
            )
    return messages
