"""The interface of an input type. A new input type is a `Feature` subclass in its own module."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from zoo.errors import ZooError
from zoo.preprocessing.arrays import BatchIndexable, EncodedInputs
from zoo.preprocessing.prediction_columns import PredictionColumns
from zoo.preprocessing.serialization import Serializable
from zoo.readers import READER_VERSION, FileSet, ReadOptions, Table, is_frame, read_chunks
from zoo.readers.formats.arrays import frame_from_matrix, is_matrix

TableChunk = tuple[Table, PredictionColumns]  # input rows, and the columns that they carry to the output


@dataclass(frozen=True)
class ColumnSchema:
    """The type and an example value of an input column, for a client of the server."""

    kind: str  # "text", "image" or a `ColumnKind`
    example: Any = None
    choices: Sequence[str] = ()
    decimal: str | None = None  # the decimal mark of a numeric column, if the training data had one


@dataclass(frozen=True)
class Occlusion:
    """A batch of samples, each with one column, word or image region masked."""

    rows: np.ndarray  # the indices of the samples
    names: list[str]  # of each sample's masked column, word or region
    arrays: dict[str, BatchIndexable]  # only those that change, with `copy_count` consecutive rows per sample
    copy_count: int = 1  # the number of different replacement values
    # If set, it receives the effects, and they are not reported. The search over a wide table's columns uses it.
    record_effects: Callable[[np.ndarray], None] | None = None


@dataclass(frozen=True)
class Feature(Serializable, ABC):
    """An input type, which encodes the columns of a table as the arrays that a network reads.

    How the columns are parsed is inferred from the whole training input. `fit` then adds the
    statistics and vocabularies, which come from the training split only.
    """

    dynamic_axes: ClassVar[dict[str, dict[int, str]]]  # for each array, the axes whose size varies
    input_help: ClassVar[str]  # the accepted inputs, for the model card
    required_packages: ClassVar[str] = ""  # pip requirements of `encode`, in addition to the readers'
    has_independent_rows: ClassVar[bool] = True  # whether each row is one sample, with one row of output
    reader_version: int = field(default=READER_VERSION, kw_only=True)

    @property
    @abstractmethod
    def schema(self) -> dict[str, ColumnSchema]:
        """The schema of each required column."""

    @property
    @abstractmethod
    def drift_keys(self) -> list[tuple[str, str]]:
        """The column name and the kind of drift for each of `EncodedInputs.drift_counts`, flattened."""

    @abstractmethod
    def encode(self, table: Table) -> EncodedInputs:
        """Return the network's input arrays for the rows of `table`."""

    @abstractmethod
    def iter_drift_warnings(self, drift_counts: np.ndarray, row_count: int) -> Iterator[tuple[str, str]]:
        """Yield a (topic, message) for each way in which `row_count` rows differ from the training data."""

    @abstractmethod
    def iter_occlusions(self, table: Table, arrays: dict[str, np.ndarray]) -> Iterator[Occlusion]:
        """Yield an occlusion of each column, word or image region that an explanation can name."""

    @abstractmethod
    def create_example_inputs(self, count: int, length: int, rng: np.random.Generator) -> dict[str, Any]:
        """Return a random batch of `count` encoded samples, for tracing and verifying an export."""

    @property
    def required_columns(self) -> list[str]:
        """The names of the columns that `encode` reads. Override it if `schema` needs a fitted feature."""
        return list(self.schema)

    @property
    def input_offsets(self) -> dict[str, list[float]]:
        """The values that `encode` subtracts from each array. An exported graph subtracts them itself."""
        return {}

    @property
    def max_axis_sizes(self) -> dict[str, int]:
        """The maximum size of each dynamic axis that the network limits."""
        return {}

    @property
    def components(self) -> list["Feature"]:
        """The features of a multimodal input, or `[self]` for any other."""
        return [self]

    @property
    def required_types(self) -> list[type]:
        """The classes that must be imported to deserialize this feature."""
        return [type(self)]

    @property
    def pretrained_sources(self) -> list[tuple[str, str, str | None]]:
        """The (role, name, revision) of each pretrained text model in use. The role is "encoder" or "embeddings"."""
        return []

    @property
    def scalar_kind(self) -> str | None:
        """The kind of the only input column if that is "text" or "image", else None."""
        kinds = [column.kind for column in self.schema.values()]
        return kinds[0] if kinds in (["text"], ["image"]) else None

    @property
    def case_insensitive_columns(self) -> list[str]:
        """The columns whose case and spacing do not affect the row hashes."""
        return []

    @property
    def parser_key(self) -> tuple:
        """A value that is equal for features that can share one parsed table."""
        return self.type_name, self.required_columns

    def fit(self, table: Table, rows: np.ndarray) -> Self:
        """Return a copy that is fitted on `rows` of `table`."""
        return self

    def get_previews(self, table: Table) -> list:
        """Return each row's input for display: a dict of its cells for a table, or its pixels or text."""
        columns = {name: table.get_strings(name) for name in sorted(self.required_columns, key=table.get_column_index)}
        return [{name: cells[row] for name, cells in columns.items()} for row in range(len(table))]

    def get_component[T](self, feature_type: type[T]) -> T | None:
        """Return the item of `components` that is an instance of `feature_type`, or None."""
        return next((component for component in self.components if isinstance(component, feature_type)), None)

    def without_images(self) -> Self | None:
        """Return this feature without its image component, or None if nothing else remains."""
        return self

    def extend_vocabulary(self, table: Table, rows: np.ndarray) -> Self:
        """Return a copy for fine-tuning, with the new categories in `rows`. Existing codes do not change."""
        return self

    def with_input_column(self, column: str | None) -> Self:
        """Return a copy that reads its texts or images from `column`, if it reads only one column."""
        return self

    def iter_tables(self, source: Any, carry: list[str], read_options: ReadOptions) -> Iterator[TableChunk]:
        """Yield the prediction input `source` in chunks, each with the values of its `carry` columns."""
        source = frame_from_matrix(source) if is_matrix(source) else source
        if is_frame(source) or isinstance(source, str | Path | FileSet):
            for table in read_chunks(source, [*self.required_columns, *carry], replace(read_options, carry=carry)):
                yield table, {name: table.get_source_values(name) for name in carry}
        elif len(source):
            raise ZooError("This model takes a table: pass a file, a data frame, a 2-D array, or a list of dicts.")

    def _encode_readable_rows(self, table: Table, results: list[EncodedInputs]) -> EncodedInputs:
        """Encode `table` again, without the rows that are unreadable in any of `results`."""
        unreadable = {row: error for result in results for row, error in result.unreadable.items()}
        readable_rows = np.delete(np.arange(len(table)), list(unreadable))
        return replace(self.encode(table.take(readable_rows)), unreadable=unreadable)


def slice_chunk(chunk: TableChunk, rows: slice) -> TableChunk:
    """Return `rows` of a table and of its carried columns."""
    table, carried = chunk
    return table.take(rows), {name: values[rows] for name, values in carried.items()}
