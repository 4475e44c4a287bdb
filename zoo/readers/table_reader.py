"""The entry points for reading a table from files or a data frame, whole or in chunks."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from zoo.errors import ZooError
from zoo.readers import multi_file
from zoo.readers.file_discovery import get_source_paths
from zoo.readers.formats.delimited import read_delimited_chunks
from zoo.readers.formats.footer import drop_footer
from zoo.readers.formats.frames import is_frame, table_from_frame
from zoo.readers.formats.json_rows import read_json_chunks
from zoo.readers.formats.parquet import read_parquet_chunks
from zoo.readers.formats.spreadsheets import read_sheet_chunks
from zoo.readers.options import ReadOptions
from zoo.readers.table import Table, concat_tables, fold_name, get_chunk_size
from zoo.readers.versions import MinVersion
from zoo.utils.formatting import format_path


class DataFrameLike(Protocol):
    """A data frame from pandas, Polars or Arrow."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


def read_chunks(source: Any, required_columns: Sequence[str], read_options: ReadOptions) -> Iterator[Table]:
    """Yield the rows of `source` in chunks. The arguments are those of `read_table`.

    A data frame keeps its footer rows, so that predictions align with it.
    """
    if not is_frame(source):
        paths = multi_file.list_table_files(source)
        yield from _read_files(source, paths, required_columns, read_options, keep_footer=False)
        return
    table = _validate_columns(table_from_frame(source, read_options), required_columns)
    chunk_size = get_chunk_size(len(table.names))
    for start in range(0, len(table), chunk_size):
        yield table.take(slice(start, start + chunk_size)) if len(table) > chunk_size else table


def read_table(source: Any, required_columns: Sequence[str], read_options: ReadOptions) -> Table:
    """Read all of `source` into memory: a file, a directory, a `FileSet` or a data frame.

    `required_columns` identify the header row, the separator and the sheet. ZooError is raised if one is missing.
    """
    if not is_frame(source):
        paths = multi_file.list_table_files(source)
        return concat_tables(list(read_aligned_chunks(source, paths, required_columns, read_options)))
    if not len(table := _validate_columns(table_from_frame(source, read_options), required_columns)):
        raise ZooError("The data frame has no rows.")
    return next(drop_footer([table])) if read_options.version >= MinVersion.FOOTERS else table


def read_aligned_chunks(
    source: Any, paths: list[Path], required_columns: Sequence[str], read_options: ReadOptions
) -> Iterator[Table]:
    """Return the chunks of `source`'s files, `paths`, with one column order so that they can be concatenated."""
    # An earlier checkpoint stores its split as row indices, which count the footer rows.
    keep_footer = read_options.version < MinVersion.FOOTERS
    chunks = _read_files(source, paths, required_columns, read_options, keep_footer)
    return multi_file.align_chunks(chunks, format_path(source), paths) if len(paths) > 1 else chunks


def _validate_columns(table: Table, required_columns: Sequence[str]) -> Table:
    """Return `table`, or raise ZooError if a required column is missing or not unique."""
    for name in required_columns:
        table.get_column_index(name)
    return table


def _read_files(
    source: Any, paths: list[Path], required_columns: Sequence[str], read_options: ReadOptions, keep_footer: bool
) -> Iterator[Table]:
    """Yield the non-empty chunks of each file, with its partition directories as columns."""
    is_single_file = len(paths) == 1 and paths == get_source_paths(source)
    has_rows = False
    for path in paths:
        if not path.is_file():
            raise ZooError(f"{format_path(path)} does not exist.")
        if not (is_single_file or path.stat().st_size):
            continue
        suffix = multi_file.get_format_suffix(path)
        is_parquet = suffix in multi_file.PARQUET_SUFFIXES
        partitions = multi_file.parse_partitions(path) if is_parquet or not is_single_file else {}
        file_columns = [name for name in required_columns if fold_name(name) not in map(fold_name, partitions)]
        if is_parquet:
            chunks = read_parquet_chunks(path, read_options)
        elif suffix in multi_file.JSON_SUFFIXES:
            chunks = read_json_chunks(path, read_options)
        elif suffix in multi_file.SHEET_SUFFIXES:
            chunks = read_sheet_chunks(path, file_columns, read_options)
        else:
            chunks = read_delimited_chunks(path, file_columns, read_options)
        chunks = filter(len, (_validate_columns(chunk, file_columns) for chunk in chunks))
        if not keep_footer:
            chunks = drop_footer(chunks)
        for chunk in chunks:
            chunk.metadata.paths = [path]
            has_rows = True
            yield multi_file.add_constant_columns(chunk, partitions) if partitions else chunk
    if not has_rows:
        raise ZooError(f"{format_path(source)} has no rows.")
