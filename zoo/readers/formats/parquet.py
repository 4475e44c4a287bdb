"""Reading Parquet files in batches."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from zoo.errors import ZooError
from zoo.readers.formats.frames import build_typed_table
from zoo.readers.options import ReadOptions
from zoo.readers.table import FileMetadata, Table, get_chunk_size
from zoo.readers.versions import MinVersion
from zoo.utils.formatting import format_path

MAX_BATCH_BYTES = 2**26


def read_parquet_chunks(path: Path, read_options: ReadOptions) -> Iterator[Table]:
    """Yield the rows of a Parquet file in chunks, without loading a whole row group."""
    from pyarrow.parquet import ParquetFile, read_schema

    source_name = format_path(path)
    metadata = FileMetadata()
    # In nanoseconds, an INT96 date after the year 2262 overflows.
    unit = "us" if read_options.version >= MinVersion.MICROSECONDS else None
    try:
        with path.open("rb") as stream:
            _register_pandas_types(read_schema(stream), metadata, source_name)
            with ParquetFile(stream, buffer_size=2**16, pre_buffer=False, coerce_int96_timestamp_unit=unit) as file:
                names = file.schema_arrow.names
                _read_pandas_metadata(file.schema_arrow, metadata)
                first_row = 1
                for batch in file.iter_batches(_get_batch_row_count(file.metadata, len(names))):
                    row_numbers = first_row + np.arange(len(batch))
                    first_row += len(batch)
                    yield build_typed_table(source_name, names, batch.columns, row_numbers, read_options, metadata)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise ZooError(f"Could not read {source_name} as Parquet: {error}") from error


def _get_batch_row_count(parquet_metadata: Any, column_count: int) -> int:
    byte_count = sum(parquet_metadata.row_group(i).total_byte_size for i in range(parquet_metadata.num_row_groups))
    return min(get_chunk_size(column_count), max(1, MAX_BATCH_BYTES * parquet_metadata.num_rows // max(1, byte_count)))


def _register_pandas_types(schema: pa.Schema, metadata: FileMetadata, source_name: str) -> None:
    """Register pandas' period and interval types if `schema` uses them. Without pandas, mark them unreadable."""
    extensions = {field.name: (field.metadata or {}).get(b"ARROW:extension:name", b"") for field in schema}
    if names := [name for name, extension in extensions.items() if extension.startswith(b"pandas.")]:
        try:
            import pandas
        except ImportError:
            problem = "has a pandas dtype. To read it: pip install pandas"
            metadata.column_errors |= {name: f"{source_name}, column {name!r} {problem}" for name in names}
        else:
            pa.array(pandas.array([], "period[D]"))  # the first conversion registers the types


def _read_pandas_metadata(schema: pa.Schema, metadata: FileMetadata) -> None:
    """Record the index columns and the categorical dtypes in `metadata`. Arrow restores only categorical strings."""
    pandas_metadata = schema.pandas_metadata or {}
    metadata.index_columns = [name for name in pandas_metadata.get("index_columns", []) if isinstance(name, str)]
    types = dict(zip(schema.names, schema.types, strict=True))
    for column in pandas_metadata.get("columns", []):
        name = column.get("field_name")
        if column.get("pandas_type") == "categorical" and name in types and not pa.types.is_dictionary(types[name]):
            is_ordered = bool((column.get("metadata") or {}).get("ordered"))
            metadata.dtypes[name] = pa.dictionary(pa.int32(), types[name], is_ordered)
