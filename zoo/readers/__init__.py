"""Reading files and data frames into tables of Arrow columns.

`zoo.readers.formats` has one module per file format, and `zoo.readers.parsing` one per kind of value.
"""

from zoo.readers.file_discovery import FileSet, get_source_paths, list_visible_files
from zoo.readers.multi_file import is_table_source
from zoo.readers.options import NameList, ReadOptions, parse_names
from zoo.readers.out_of_core import iter_table_chunks, load_columns, subsample_table
from zoo.readers.table import FileMetadata, Table, fold_name
from zoo.readers.table_reader import DataFrameLike, is_frame, read_chunks, read_table
from zoo.readers.versions import READER_VERSION, MinVersion

__all__ = [
    "READER_VERSION", "DataFrameLike", "FileMetadata", "FileSet", "MinVersion", "NameList", "ReadOptions", "Table",
    "fold_name", "get_source_paths", "is_frame", "is_table_source", "iter_table_chunks", "list_visible_files",
    "load_columns", "parse_names", "read_chunks", "read_table", "subsample_table",
]  # fmt: skip
