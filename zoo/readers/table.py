"""`Table`: named Arrow columns, with each row's location in its source for error messages."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from zoo.errors import CellError, ZooError
from zoo.readers.cells import Cells, cast_to_text, concat_cells, take_cells
from zoo.readers.disk_column import DiskColumn
from zoo.readers.options import ReadOptions
from zoo.utils.formatting import format_list, format_path, format_suggestion

MAX_COLUMNS = 20_000
CELLS_PER_CHUNK = 600_000
FILE_INDEX_SHIFT = 40  # in a table of several files, a row number's higher bits are its file's index


@dataclass
class FileMetadata:
    """What has been inferred about a file so far. Its chunks share one instance, so they are parsed consistently."""

    separator: str | None = None
    paths: Sequence[Path] = ()  # the file, or the files that were concatenated
    index_columns: Sequence[str] = ()  # a pandas index, or R's row names
    column_errors: dict[str, str] = field(default_factory=dict)  # the error message of each unreadable column
    dtypes: dict[str, pa.DataType] = field(default_factory=dict)  # empty for a format without types
    day_first: dict[str, bool] = field(default_factory=dict)  # by column
    decimal: dict[str, str] = field(default_factory=dict)  # the decimal mark, by column
    confirmed_columns: set[str] = field(default_factory=set)  # those with a cell that confirms the expected mark
    # For each column with a cell such as 1.234: the first chunk that has one, and the expected mark.
    ambiguous_columns: dict[str, tuple["Table", str]] = field(default_factory=dict, repr=False)
    has_other_mark: bool = False  # whether any cell is a number only with the unexpected mark


def fold_name(name: str) -> str:
    """Return a column name in the form used for lookups, which ignore case and spacing."""
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


def cache_in_table[*Args, T](function: Callable[["Table", *Args], T]) -> Callable[["Table", *Args], T]:
    """Decorate `function(table, *args)`, so that its results are memoized in `table.cache`."""

    @wraps(function)
    def call_cached(table: "Table", *args: *Args) -> T:
        if (key := (function, *args)) not in table.cache:
            table.cache[key] = function(table, *args)
        return table.cache[key]

    return call_cached


@dataclass
class Table:
    """Named columns of cells: a whole file or data frame, or a chunk of one.

    `table[name]` returns a column's cells. Column names match regardless of case and spacing.
    """

    source_name: str  # for messages
    names: list[str]
    cells: list[Cells]  # one entry per column
    row_numbers: np.ndarray  # each row's number in its file
    read_options: ReadOptions = field(default_factory=ReadOptions)
    row_unit: str = "row"  # what `row_numbers` count: "row" or "line"
    metadata: FileMetadata = field(default_factory=FileMetadata)
    subsample_factor: float = 1  # for a subsample: the full table's row count divided by this one's
    # The columns of `read_options.carry` in their original dtypes, if the source has dtypes.
    source_columns: dict[str, pa.Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        validate_column_count(self.source_name, len(self.names))
        self.column_indices: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            self.column_indices.setdefault(fold_name(name), []).append(index)
        # The indices of the unambiguous columns by their exact names, which saves folding on most lookups.
        self.unique_indices = {self.names[first]: first for first, *rest in self.column_indices.values() if not rest}
        self.cache: dict[Any, Any] = {}

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __contains__(self, name: str) -> bool:
        return fold_name(name) in self.column_indices

    def __getitem__(self, name: str) -> Cells:
        index = self.get_column_index(name)
        if message := self.metadata.column_errors.get(self.names[index]):
            raise ZooError(message)
        cells = self.cells[index]
        return cells.to_arrow() if isinstance(cells, DiskColumn) else cells

    @property
    def readable_names(self) -> list[str]:
        """The column names, except those of duplicate, unreadable and NumPy (image) columns."""
        names = (name for name, i in self.unique_indices.items() if isinstance(self.cells[i], pa.Array | DiskColumn))
        return [name for name in names if name not in self.metadata.column_errors]

    def get_column_index(self, name: str) -> int:
        """Return the index of the column `name`. Raise ZooError if it is missing or not unique."""
        if name in self.unique_indices:
            return self.unique_indices[name]
        indices = self.column_indices.get(fold_name(name), [])
        if len(indices) > 1:
            indices = [index for index in indices if self.names[index] == name] or indices
        if len(indices) > 1:
            raise ZooError(f"{self.source_name} has {len(indices)} columns named {name!r}. Give each a unique name.")
        if not indices:
            raise build_missing_column_error(self.source_name, name, self.names)
        return indices[0]

    @cache_in_table
    def get_text(self, name: str) -> pa.Array:
        """Return a column formatted as in a CSV file, with "" for a missing value."""
        return cast_to_text(self[name])

    @cache_in_table
    def dictionary_encode(self, name: str) -> pa.DictionaryArray:
        """Return a column's distinct texts, and each row's index into them."""
        return self.get_text(name).dictionary_encode()

    def get_strings(self, name: str) -> list[str]:
        """Return `get_text(name)` as a Python list."""
        return self.get_text(name).to_pylist()

    def get_dtype(self, name: str) -> pa.DataType | None:
        """Return the type that the source stores a column as, or None for a format such as CSV."""
        return self.metadata.dtypes.get(self.names[self.get_column_index(name)])

    def is_categorical(self, name: str) -> bool:
        """Return whether the source declares a column as categorical, except for ordered numeric categories."""
        dtype = self.get_dtype(name)
        return isinstance(dtype, pa.DictionaryType) and not (dtype.ordered and pa.types.is_primitive(dtype.value_type))

    def get_source_values(self, name: str) -> pa.Array | list[str]:
        """Return a column of `read_options.carry` in its original dtype, or as text if it has none."""
        values = self.source_columns.get(self.names[self.get_column_index(name)])
        return self.get_strings(name) if values is None else values

    def take(self, indices: np.ndarray | slice) -> "Table":
        """Return a table of the rows at `indices`."""
        cells = [take_cells(column, indices) for column in self.cells]
        source_columns = {name: take_cells(column, indices) for name, column in self.source_columns.items()}
        return replace(self, cells=cells, row_numbers=self.row_numbers[indices], source_columns=source_columns)

    def with_column(self, name: str, cells: Cells) -> "Table":
        """Return a copy in which the existing column `name` has these `cells`."""
        index = self.get_column_index(name)
        return replace(self, cells=[*self.cells[:index], cells, *self.cells[index + 1 :]])

    def get_file_indices(self) -> np.ndarray:
        """Return the index of each row's file in `metadata.paths`."""
        return self.row_numbers >> FILE_INDEX_SHIFT

    def locate_rows(self, indices: np.ndarray) -> dict[str, list]:
        """Return the row numbers at `indices` under the key `row_unit`, after a "file" key for a multi-file table."""
        file_indices, numbers = np.divmod(self.row_numbers[indices], 1 << FILE_INDEX_SHIFT)
        if len(self.metadata.paths) < 2:
            return {self.row_unit: numbers.tolist()}
        file_names = {index: format_path(self.metadata.paths[index]) for index in set(file_indices.tolist())}
        return {"file": [file_names[index] for index in file_indices.tolist()], self.row_unit: numbers.tolist()}

    def format_rows(self, indices: np.ndarray) -> str:
        """Return the locations of the first five rows for a message, such as "line 3 of a.csv, 7 of b.csv"."""
        locations = zip(*reversed(self.locate_rows(indices[:5]).values()), strict=True)
        listed = ", ".join(" of ".join(map(str, location)) for location in locations)
        return f"{self.row_unit} {listed}" + (f" and {len(indices) - 5:,} more" if len(indices) > 5 else "")

    def build_cell_error(self, name: str, indices: np.ndarray, problem: str) -> ZooError:
        """Return an error that quotes the cell at the first of `indices`, followed by the phrase `problem`."""
        value = cast_to_text(take_cells(self[name], indices[:1]))[0].as_py()[:80]
        location = self.locate_rows(indices[:1])
        other_rows = f" (also in {self.format_rows(indices[1:])})" if len(indices) > 1 else ""
        error = CellError(
            f"{location.get('file', [self.source_name])[0]}, {self.row_unit} {location[self.row_unit][0]}, "
            f"column {name!r}: {value!r}{other_rows} {problem}"
        )
        error.row, error.column, error.problem = int(indices[0]), name, f"{value!r} {problem}"
        return error


def concat_tables(chunks: list[Table]) -> Table:
    """Concatenate the rows of `chunks`. Their columns are removed as they are copied, to limit peak memory."""
    if len(chunks) == 1:
        return chunks[0]
    first = chunks[0]
    cells = [concat_cells([chunk.cells.pop() for chunk in chunks]) for _ in first.names][::-1]
    row_numbers = np.concatenate([chunk.row_numbers for chunk in chunks])
    carried = {name: pa.concat_arrays([c.source_columns[name] for c in chunks]) for name in first.source_columns}
    return replace(first, cells=cells, row_numbers=row_numbers, source_columns=carried)


def get_chunk_size(column_count: int) -> int:
    """Return the number of rows per chunk. It is constant above 600 columns, due to per-column overhead."""
    return max(CELLS_PER_CHUNK // max(1, column_count), CELLS_PER_CHUNK // 600, 1)


def validate_column_count(source_name: str, column_count: int) -> None:
    """Raise ZooError if `column_count` exceeds MAX_COLUMNS."""
    if column_count > MAX_COLUMNS:
        raise ZooError(f"{source_name} has {column_count:,} columns. The limit is {MAX_COLUMNS:,}.")


def build_missing_column_error(source_name: str, name: str, column_names: Sequence[str]) -> ZooError:
    """Return the error for a missing column `name`, with the closest of `column_names` as a suggestion."""
    listed = format_list((repr(other[:30]) for other in column_names), 15)
    return ZooError(
        f"{source_name} has no column {name!r}.{format_suggestion(name, column_names)} Its columns are {listed}.\n"
        "If it has no header, name its columns in order: `data.columns=first,second,...`"
    )
