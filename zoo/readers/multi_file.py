"""Tables that are stored in several files: finding the files, and aligning their columns."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from zoo.errors import ZooError
from zoo.readers.cells import TEXT_TYPE, Cells
from zoo.readers.file_discovery import get_source_paths, list_visible_files, walk_file_names, warn_skipped_files
from zoo.readers.table import FILE_INDEX_SHIFT, FileMetadata, Table
from zoo.utils.formatting import format_list, format_path

JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
PARQUET_SUFFIXES = {".parquet", ".pq"}
SHEET_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods"}
TABLE_SUFFIXES = {".csv", ".tsv", *JSON_SUFFIXES, *PARQUET_SUFFIXES, *SHEET_SUFFIXES}
SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
MARKER_FILE = re.compile(r"_(SUCCESS|(common_)?metadata|(started|committed)_\d+)|~\$.*")
UNNAMED_COLUMN = re.compile(r"column \d+")
PARTITION_DIRECTORY = re.compile(r"([^=]+)=(.*)")
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`, ignoring a final ".gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_marker_file(path: Path) -> bool:
    """Return whether `path` is a commit marker or metadata file of Spark or Dask, or Excel's lock file."""
    return MARKER_FILE.fullmatch(path.name) is not None


def is_table_source(source: object, sample_suffixes: Collection[str]) -> bool:
    """Return whether `source` consists of tables, rather than of sample files with `sample_suffixes`."""
    table_count = sample_count = 0
    for path in get_source_paths(source):
        names = walk_file_names(path) if path.is_dir() else [path.name]
        for name in names:
            table_count += get_format_suffix(Path(name)) in TABLE_SUFFIXES
            sample_count += Path(name).suffix.lower() in sample_suffixes
            if sample_count > 1:  # a single such file may be documentation
                return False
    return table_count > sample_count


def list_table_files(source: object) -> list[Path]:
    """Return the files of `source`, with each directory replaced by the tables in it."""
    paths = [path for path in get_source_paths(source) if not _is_empty_partition(path)] or get_source_paths(source)
    return [file for path in paths for file in (_list_directory_tables(path) if path.is_dir() else [path])]


def _is_empty_partition(path: Path) -> bool:
    """Return whether `path` is a directory such as year=2024/ with no committed file."""
    return bool(PARTITION_DIRECTORY.fullmatch(path.name)) and path.is_dir() and not list_visible_files(path)


def _list_directory_tables(directory: Path) -> list[Path]:
    if (directory / "_delta_log").is_dir():
        raise ZooError(
            f"{format_path(directory)} is a Delta table, whose files include deleted rows. Export it as plain Parquet."
        )
    files = [path for path in list_visible_files(directory) if not is_marker_file(path)]
    if not (tables := [path for path in files if get_format_suffix(path) in TABLE_SUFFIXES]):
        raise ZooError(f"{format_path(directory)} is a directory with no tables in it.")
    warn_skipped_files([path for path in files if get_format_suffix(path) not in TABLE_SUFFIXES], "table extension")
    return tables


def validate_single_split(source: object, paths: list[Path]) -> None:
    """Raise ZooError if `source` is a directory whose files, `paths`, are named after different splits."""
    if isinstance(source, Path) and source.is_dir():
        words = [set(re.findall("[a-z]+", str(path.relative_to(source)).lower())) for path in paths]
        if len(split_names := (set.union(*words) - set.intersection(*words)) & SPLIT_NAMES) > 1:
            raise ZooError(
                f"{format_path(source)} contains several splits: {format_list(sorted(split_names))}.\n"
                "Pass them separately, as `data.train`, `data.val` and `data.test`."
            )


def parse_partitions(path: Path) -> dict[str, str]:
    """Return the column values in the Hive-style partition directories of `path`, such as year=2024/month=1/."""
    values = {}
    for directory in path.parents:
        if not (match := PARTITION_DIRECTORY.fullmatch(directory.name)):
            break
        values[unquote(match[1])] = "" if match[2] == NULL_PARTITION else unquote(match[2])
    return values


def add_constant_columns(table: Table, values: dict[str, str]) -> Table:
    """Return `table` with a constant column for each name in `values` that it lacks."""
    names = [name for name in values if name not in table]
    cells = [pa.repeat(pa.scalar(values[name], TEXT_TYPE), len(table)) for name in names]
    return replace(table, names=[*table.names, *names], cells=[*table.cells, *cells])


def align_chunks(chunks: Iterable[Table], source_name: str, paths: list[Path]) -> Iterator[Table]:
    """Yield `chunks` in the first file's column order, with shared metadata and the file index in each row number."""
    first = None
    metadata = FileMetadata(paths=paths)
    file_indices = {path: index for index, path in enumerate(paths)}
    separators = set()
    for chunk in chunks:
        first = first or replace(chunk, cells=[])
        separators.add(chunk.metadata.separator)
        if {",", ";"} <= separators and not chunk.read_options.decimal:
            raise ZooError(
                f"{source_name} mixes files separated by commas and by semicolons, which often differ in "
                "their decimal mark too.\nIf they all use the same mark, set it: `data.decimal=.`"
            )
        metadata.separator = metadata.separator or chunk.metadata.separator
        metadata.index_columns = first.metadata.index_columns
        metadata.column_errors |= chunk.metadata.column_errors
        metadata.dtypes = chunk.metadata.dtypes | metadata.dtypes
        row_numbers = chunk.row_numbers + (file_indices[chunk.metadata.paths[0]] << FILE_INDEX_SHIFT)
        cells = _align_columns(first, chunk)
        yield Table(source_name, first.names, cells, row_numbers, chunk.read_options, first.row_unit, metadata)


def _align_columns(first: Table, chunk: Table) -> list[Cells]:
    """Return `chunk`'s columns in `first`'s order. Only unnamed ones, as from a trailing separator, may differ."""
    if chunk.names == first.names:
        return chunk.cells
    for table, other in ((first, chunk), (chunk, first)):
        if missing := [name for name in table.names if name not in other and not UNNAMED_COLUMN.fullmatch(name)]:
            raise ZooError(
                f"{other.source_name} lacks {format_list(map(repr, missing))}, which {table.source_name} has. "
                "All files of a table must have the same columns."
            )
    chunk = add_constant_columns(chunk, dict.fromkeys(first.names, ""))
    return [chunk.cells[chunk.get_column_index(name)] for name in first.names]
