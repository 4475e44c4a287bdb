"""Selecting the worksheet that contains the table."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from zoo.errors import ZooError
from zoo.readers.cells import format_cell
from zoo.readers.formats.header import Record, count_nonblank, find_header_row, score_header
from zoo.readers.table import fold_name
from zoo.utils.formatting import format_list, format_suggestion

MAX_DESCRIPTION_ROWS = 3  # in a data dictionary that repeats the header: descriptions, units and types


@dataclass
class SheetPreview:
    """The first rows of a worksheet, and the columns that are required in it."""

    name: str
    rows: list[list[Any]]
    cell_count: int
    required_columns: Sequence[str]

    @cached_property
    def records(self) -> list[Record]:
        """The rows that aren't empty, as text, each with its index."""
        records = enumerate([list(map(format_cell, row)) for row in self.rows])
        return [(index, cells) for index, cells in records if count_nonblank(cells)]

    @cached_property
    def header(self) -> Record:
        return find_header_row(self.records, self.required_columns) or (-1, [])

    @cached_property
    def column_names(self) -> set[str]:
        return set(map(fold_name, self.header[1])) - {""}

    @property
    def data_rows(self) -> list[list[Any]]:
        return [self.rows[index] for index, _ in self.records if index > self.header[0]]

    @property
    def has_typed_cells(self) -> bool:
        return not all(isinstance(cell, str) for row in self.data_rows for cell in row)

    def get_rank(self) -> tuple[bool, int, bool]:
        """Return a sort key: whether it has data, its count of required names, and whether its header comes first."""
        header_index, header = self.header
        match_count, width = score_header(header, self.required_columns)
        is_first = all(count_nonblank(row) < width for index, row in self.records if index < header_index)
        return bool(self.data_rows), match_count, is_first

    def describes_sheet(self, other: "SheetPreview") -> bool:
        """Return whether this is a data dictionary, with a row or a column for each column of `other`."""
        if other is self:
            return False
        for column in zip(*(cells for _, cells in self.records), strict=True):
            values = set(map(fold_name, column))
            if len(values & other.column_names) > max(1, min(len(values), len(other.column_names)) / 2):
                return True
        repeats_header = len(self.data_rows) <= MAX_DESCRIPTION_ROWS and self.column_names >= other.column_names
        return repeats_header and other.has_typed_cells and not self.has_typed_cells


def select_sheet(source_name: str, previews: list[SheetPreview], columns: Sequence[str]) -> str:
    """Return the name of the one sheet that has the required columns.

    `columns` names the columns of a table without a header. If no sheet qualifies, the closest is
    returned, so that reading it reports the missing column.
    """
    best_rank = max(preview.get_rank() for preview in previews)
    closest = [preview for preview in previews if preview.get_rank() == best_rank]
    if best_rank[1] == len(set(map(fold_name, previews[0].required_columns))) > 0:
        candidates = [sheet for sheet in closest if not any(map(sheet.describes_sheet, closest))] or closest
    else:
        candidates = [sheet for sheet in closest if columns and sheet.rows and len(sheet.rows[0]) == len(columns)]
    if len(candidates) > 1:
        names = [preview.name for preview in candidates]
        raise ZooError(
            f"{source_name} has the required columns in {len(names)} sheets: "
            f"{format_list(map(repr, names))}.\nSelect one, such as `data.sheet={names[0]}`"
        )
    return max(candidates or closest, key=lambda preview: preview.cell_count).name


def find_named_sheet(source_name: str, name: str, sheet_names: list[str]) -> str:
    """Return the sheet that `data.sheet` names, ignoring case and spacing as spreadsheets do."""
    if not (matches := [other for other in sheet_names if fold_name(other) == fold_name(name)]):
        raise ZooError(
            f"`data.sheet`: {source_name} has no sheet {name!r}.{format_suggestion(name, sheet_names)} "
            f"Its sheets are {format_list(map(repr, sheet_names), 15)}."
        )
    return name if name in matches else matches[0]
