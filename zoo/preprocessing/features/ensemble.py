"""The input of an ensemble, which each member reads and encodes with its own feature."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import tee
from typing import Any, ClassVar, Self

import numpy as np

from zoo.errors import ZooError
from zoo.preprocessing.arrays import EncodedInputs
from zoo.preprocessing.features.base import ColumnSchema, Feature, Occlusion, TableChunk, slice_chunk
from zoo.readers import FileMetadata, ReadOptions, Table

# The primary member, which supplies the carried columns and drift warnings, has the earliest of these types.
PRIMARY_TYPE_ORDER = ("Mixed", "Images", "PretrainedText", "Text", "Columns")


def get_member_prefix(member_index: int) -> str:
    return f"m{member_index}_"


def add_member_prefix(member_index: int, values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` with the member's prefix on each key."""
    return {get_member_prefix(member_index) + name: value for name, value in values.items()}


@dataclass
class MemberTables(Table):
    """The same rows as each member parsed them. The inherited fields are the primary member's."""

    member_tables: Sequence[Table] = ()

    @classmethod
    def combine(cls, primary: Table, member_tables: Sequence[Table]) -> Self:
        """Return a copy of the `primary` member's table, with `member_tables` attached."""
        return cls(**{name: getattr(primary, name) for name in Table.__dataclass_fields__}, member_tables=member_tables)

    def take(self, rows: np.ndarray | slice) -> Table:
        distinct = {id(table): table for table in self.member_tables}
        subsets = {key: table.take(rows) for key, table in distinct.items()}
        return self.combine(super().take(rows), [subsets[id(table)] for table in self.member_tables])


@dataclass(frozen=True)
class EnsembleInputs(Feature):
    """The features of an ensemble's members. Each encodes the same rows into arrays with its own prefix."""

    type_name: ClassVar = "Joined"

    members: list[dict[str, Any]]  # serialized features
    # Each member's `ReadOptions` arguments. `to_dict` omits them, because the member checkpoints have them.
    read_options: list[dict[str, Any]] = field(default_factory=list, compare=False)

    def to_dict(self) -> dict[str, Any]:
        state = super().to_dict()
        del state[self.type_name]["read_options"]
        return state

    def with_read_options(self, member_options: Sequence[ReadOptions]) -> Self:
        """Return a copy whose members default to `member_options`. A caller's options override them."""
        # A member that was trained on files with a header uses another's `columns` for a file without one.
        columns = next(({"columns": options.columns} for options in member_options if options.columns), {})
        return replace(self, read_options=[columns | _get_non_defaults(options) for options in member_options])

    @cached_property
    def features(self) -> list[Feature]:
        return list(map(Feature.from_dict, self.members))

    @cached_property
    def primary_index(self) -> int:
        ranks = [PRIMARY_TYPE_ORDER.index(feature.type_name) for feature in self.features]
        return ranks.index(min(ranks))

    @property
    def primary_feature(self) -> Feature:
        return self.features[self.primary_index]

    @property
    def input_help(self) -> str:  # type: ignore[override]
        return self.primary_feature.input_help

    @property
    def required_packages(self) -> str:  # type: ignore[override]
        return " ".join(dict.fromkeys(name for feature in self.features for name in feature.required_packages.split()))

    @property
    def required_types(self) -> list[type]:
        return list(dict.fromkeys(map(type, [self, *self.features])))

    @property
    def dynamic_axes(self) -> dict[str, dict[int, str]]:  # type: ignore[override]
        """The batch axis is shared, but each member has its own sequence length axis."""
        return _merge_prefixed(
            {
                name: {axis: get_member_prefix(index) + label if axis else label for axis, label in axes.items()}
                for name, axes in feature.dynamic_axes.items()
            }
            for index, feature in enumerate(self.features)
        )

    @property
    def input_offsets(self) -> dict[str, list[float]]:
        return _merge_prefixed(feature.input_offsets for feature in self.features)

    @property
    def max_axis_sizes(self) -> dict[str, int]:
        return _merge_prefixed(feature.max_axis_sizes for feature in self.features)

    @property
    def required_columns(self) -> list[str]:
        return list(dict.fromkeys(name for feature in self.features for name in feature.required_columns))

    @cached_property
    def schema(self) -> dict[str, ColumnSchema]:
        """The members' merged schemas. If they disagree on a column, any other kind overrides "text"."""
        columns = [item for feature in self.features for item in feature.schema.items()]
        return dict(columns) | {name: schema for name, schema in columns if schema.kind != "text"}

    @property
    def drift_keys(self) -> list[tuple[str, str]]:
        """Each member's keys, the primary member's first. A repeated key gets the kind "", to be counted once."""
        keys = []
        seen = set[tuple[str, str]]()
        for feature in self._put_primary_first(self.features):
            keys += [(name, "" if (name, kind) in seen else kind) for name, kind in feature.drift_keys]
            seen.update(feature.drift_keys)
        return keys

    def _put_primary_first[T](self, values: list[T]) -> list[T]:
        return [values[self.primary_index], *values[: self.primary_index], *values[self.primary_index + 1 :]]

    def with_input_column(self, column: str | None) -> Self:
        if not column:
            return self
        return replace(self, members=[feature.with_input_column(column).to_dict() for feature in self.features])

    def _plan_parsing(self, overrides: ReadOptions) -> tuple[list[ReadOptions], list[int]]:
        """Return each member's read options, and the index of the first member with identical parsing."""
        changes: Any = _get_non_defaults(overrides)
        member_options = [
            ReadOptions(**stored).with_overrides(**changes | {"version": feature.reader_version})
            for stored, feature in zip(self.read_options or [{}] * len(self.features), self.features, strict=True)
        ]
        keys = [(feature.parser_key, options) for feature, options in zip(self.features, member_options, strict=True)]
        return member_options, list(map(keys.index, keys))

    def iter_tables(self, source: Any, carry: list[str], read_options: ReadOptions) -> Iterator[TableChunk]:
        member_options, parser_indices = self._plan_parsing(read_options)
        distinct = list(dict.fromkeys(self._put_primary_first(parser_indices)))
        sources = tee(source, len(distinct)) if isinstance(source, Iterator) else [source] * len(distinct)
        streams = [
            self.features[index].iter_tables(copy, carry if index == distinct[0] else [], member_options[index])
            for index, copy in zip(distinct, sources, strict=True)
        ]
        for chunks in _align_chunks(streams):
            primary_table, carried = chunks[0]
            tables = [chunks[distinct.index(index)][0] for index in parser_indices]
            yield MemberTables.combine(primary_table, tables), carried

    def _get_member_tables(self, table: Table) -> Sequence[Table]:
        if isinstance(table, MemberTables):
            return table.member_tables
        # The table did not come from `iter_tables`, as for a request to the server.
        options, parser_indices = self._plan_parsing(table.read_options)
        tables = {i: replace(table, read_options=options[i], metadata=FileMetadata()) for i in set(parser_indices)}
        return [tables[index] for index in parser_indices]

    def encode(self, table: Table) -> EncodedInputs:
        pairs = zip(self.features, self._get_member_tables(table), strict=True)
        encoded = [feature.encode(member_table) for feature, member_table in pairs]
        if any(member.unreadable for member in encoded):
            return self._encode_readable_rows(table, encoded)
        drift_counts = np.concatenate([member.drift_counts.ravel() for member in self._put_primary_first(encoded)])
        return EncodedInputs(_merge_prefixed(member.arrays for member in encoded), drift_counts)

    def iter_drift_warnings(self, drift_counts: np.ndarray, row_count: int) -> Iterator[tuple[str, str]]:
        primary_counts: np.ndarray = drift_counts[: len(self.primary_feature.drift_keys)]
        return self.primary_feature.iter_drift_warnings(primary_counts, row_count)

    def iter_occlusions(self, table: Table, arrays: dict[str, np.ndarray]) -> Iterator[Occlusion]:
        tables = self._get_member_tables(table)
        for index, feature in enumerate(self.features):
            member_arrays = {name: arrays[get_member_prefix(index) + name] for name in feature.dynamic_axes}
            for occlusion in feature.iter_occlusions(tables[index], member_arrays):
                yield replace(occlusion, arrays=add_member_prefix(index, occlusion.arrays))

    def get_previews(self, table: Table) -> list:
        return self.primary_feature.get_previews(self._get_member_tables(table)[self.primary_index])

    def create_example_inputs(self, count: int, length: int, rng: np.random.Generator) -> dict[str, Any]:
        return _merge_prefixed(feature.create_example_inputs(count, length, rng) for feature in self.features)

    def __str__(self) -> str:
        return " | ".join(dict.fromkeys(map(str, self.features)))


def _merge_prefixed(member_values: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Return the members' dicts as one, with each member's prefix on its keys."""
    prefixed = (add_member_prefix(index, values) for index, values in enumerate(member_values))
    return {name: value for values in prefixed for name, value in values.items()}


def _get_non_defaults(options: ReadOptions) -> dict[str, Any]:
    defaults = vars(ReadOptions())
    return {name: value for name, value in vars(options).items() if value != defaults[name]}


def _align_chunks(streams: list[Iterator[TableChunk]]) -> Iterator[list[TableChunk]]:
    """Yield a chunk of each stream at a time, split so that all have the same rows."""
    pending = [next(stream, None) for stream in streams]
    while chunks := [chunk for chunk in pending if chunk]:
        if len(chunks) < len(streams):
            raise ZooError(
                f"The ensemble's members read different numbers of rows from {chunks[0][0].source_name}."
                " Save it as one table with a header row, and without summary rows."
            )
        size = min(len(table) for table, _ in chunks)
        yield [chunk if len(chunk[0]) == size else slice_chunk(chunk, slice(size)) for chunk in chunks]
        pending = [
            next(stream, None) if len(chunk[0]) == size else slice_chunk(chunk, slice(size, None))
            for stream, chunk in zip(streams, chunks, strict=True)
        ]
