"""The multimodal input: a table with text or image columns as well as numbers and categories."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from zoo.preprocessing.arrays import EncodedInputs, hash_contents
from zoo.preprocessing.features.base import ColumnSchema, Feature, Occlusion, TableChunk
from zoo.preprocessing.features.columns import Columns
from zoo.preprocessing.features.image_lookup import ImageLookup, find_empty_cells
from zoo.preprocessing.features.images import Images
from zoo.preprocessing.features.text import PretrainedText
from zoo.readers import ReadOptions, Table
from zoo.readers.cells import to_object_array
from zoo.readers.parsing.missing_values import get_missing_mask

PLACEHOLDER_IMAGE = np.zeros((2, 2), np.uint8)  # for an empty cell


@dataclass(frozen=True)
class Mixed(Feature):
    """Up to three features: tabular columns, one text that joins the text columns, and an image.

    The attributes `columns`, `text` and `images` are those features, or None for one that the data
    lacks. A network's `forward` receives their arrays in that order. zoo fits the instance that
    `build_network` receives.

    Args:
        parts: The fields of each feature, by its `type_name`.
        text_columns: The columns that are joined into the text.
        column_order: The column names in the order of the training table.
        encoder_length: The number of leading tokens that the text encoder reads. None means all.

    Example:
        >>> def build_network(self, inputs: Mixed, outputs: int) -> Network:
        ...     vocabulary_size = inputs.text.vocabulary_size if inputs.text else 0
        ...     return MyNetwork(inputs.columns, vocabulary_size, inputs.images, outputs)
    """

    type_name: ClassVar = "Mixed"
    input_help: ClassVar = Columns.input_help
    required_packages: ClassVar = f"{PretrainedText.required_packages} {Images.required_packages}"

    parts: dict[str, Any]
    text_columns: list[str]
    column_order: list[str] = field(default_factory=list, compare=False)
    encoder_length: int | None = None

    @classmethod
    def from_features(cls, features: list[Feature], text_columns: list[str]) -> Self:
        return cls(_to_parts(features), text_columns)

    @cached_property
    def components(self) -> list[Feature]:
        """The features that are present, in the order of the network's inputs."""
        type_names = (feature_type.type_name for feature_type in (Columns, PretrainedText, Images))
        return [Feature.from_dict({name: self.parts[name]}) for name in type_names if name in self.parts]

    @cached_property
    def columns(self) -> Columns | None:
        return self.get_component(Columns)

    @cached_property
    def text(self) -> PretrainedText | None:
        return self.get_component(PretrainedText)

    @cached_property
    def images(self) -> Images | None:
        return self.get_component(Images)

    @property
    def pretrained_sources(self) -> list[tuple[str, str, str | None]]:
        return self.text.pretrained_sources if self.text else []

    @property
    def parser_key(self) -> tuple:
        return *super().parser_key, self.columns.formats if self.columns else None

    @property
    def dynamic_axes(self) -> dict[str, dict[int, str]]:  # type: ignore[override]
        return {name: axes for feature in self.components for name, axes in feature.dynamic_axes.items()}

    @property
    def input_offsets(self) -> dict[str, list[float]]:
        return self.columns.input_offsets if self.columns else {}

    @property
    def max_axis_sizes(self) -> dict[str, int]:
        return self.text.max_axis_sizes if self.text else {}

    @property
    def required_columns(self) -> list[str]:
        non_text = (feature for feature in (self.columns, self.images) if feature)
        names = [*self.text_columns, *(name for feature in non_text for name in feature.required_columns)]
        return list(dict.fromkeys(names))  # a column of names may be both a text and a category

    @cached_property
    def schema(self) -> dict[str, ColumnSchema]:
        schema = text_schema = dict.fromkeys(self.text_columns, ColumnSchema("text", "A text"))
        for feature in filter(None, (self.columns, self.images)):
            schema = schema | feature.schema | text_schema
        return {name: schema[name] for name in self.column_order if name in schema} | schema

    @property
    def drift_keys(self) -> list[tuple[str, str]]:
        return [key for feature in self.components for key in feature.drift_keys]

    def without_images(self) -> Self:
        return replace(self, parts={name: state for name, state in self.parts.items() if name != Images.type_name})

    def hash_rows(self, table: Table) -> np.ndarray:
        """Return a hash of each row, excluding its image."""
        hashes = hash_contents(text.encode() for text in join_text_columns(table, self.text_columns))
        return hashes + self.columns.hash_rows(table) if self.columns else hashes

    def fit(self, table: Table, rows: np.ndarray) -> Self:
        parts = _to_parts([feature.fit(table, rows) for feature in self.components])
        return replace(self, parts=parts, column_order=sorted(self.required_columns, key=table.get_column_index))

    def extend_vocabulary(self, table: Table, rows: np.ndarray) -> Self:
        return replace(self, parts=_to_parts([feature.extend_vocabulary(table, rows) for feature in self.components]))

    def encode(self, table: Table) -> EncodedInputs:
        encoded = [self.columns.encode(table)] if self.columns else []
        if self.text:
            encoded.append(self.text.tokenize(join_text_columns(table, self.text_columns)))
        if self.images:
            encoded.append(self.images.encode(table))
        if any(component.unreadable for component in encoded):
            return self._encode_readable_rows(table, encoded)
        return merge_encoded_inputs(encoded, {})

    def iter_occlusions(self, table: Table, arrays: dict[str, np.ndarray]) -> Iterator[Occlusion]:
        if self.columns:
            yield from self.columns.iter_occlusions(table, arrays)
        if self.text:
            yield from self.text.occlude_words(join_text_columns(table, self.text_columns))
        if self.images:
            yield from self.images.iter_occlusions(table, arrays)

    def iter_drift_warnings(self, drift_counts: np.ndarray, row_count: int) -> Iterator[tuple[str, str]]:
        for feature in reversed(self.components):
            drift_counts, feature_counts = np.split(drift_counts, [len(drift_counts) - len(feature.drift_keys)])
            yield from feature.iter_drift_warnings(feature_counts, row_count)

    def get_previews(self, table: Table) -> list:
        return Feature.get_previews(self.without_images(), table)

    def create_example_inputs(self, count: int, length: int, rng: np.random.Generator) -> dict[str, Any]:
        examples = (feature.create_example_inputs(count, length, rng) for feature in self.components)
        return {name: array for arrays in examples for name, array in arrays.items()}

    def iter_tables(self, source: Any, carry: list[str], read_options: ReadOptions) -> Iterator[TableChunk]:
        lookup = ImageLookup()
        for table, carried in super().iter_tables(source, carry, read_options):
            if self.images:
                yield from self.images.iter_chunks(resolve_image_column(table, self.images.column, lookup), carried)
            else:
                yield table, carried

    def __str__(self) -> str:
        return "; ".join(map(str, self.components))


def _to_parts(features: list[Feature]) -> dict[str, Any]:
    return {name: state for feature in features for name, state in feature.to_dict().items()}


def join_text_columns(table: Table, names: list[str]) -> list[str]:
    """Return each row's texts in the columns `names`, joined by ". ", omitting missing values."""
    return join_texts([get_text_cells(table, name) for name in names], len(table))


def get_text_cells(table: Table, name: str) -> np.ndarray:
    """Return a column's strings, with "" for missing values."""
    return np.where(get_missing_mask(table, name), "", np.array(table.get_strings(name), object))


def join_texts(columns: list[np.ndarray], row_count: int) -> list[str]:
    """Return each row's non-empty strings in `columns`, joined by ". "."""
    return [". ".join(filter(None, (column[row] for column in columns))) for row in range(row_count)]


def resolve_image_column(table: Table, name: str, lookup: ImageLookup) -> Table:
    """Return `table` with paths for the file names in the column `name`, and PLACEHOLDER_IMAGE for empty cells."""
    if isinstance(table[name], np.ndarray) and table[name].ndim > 1:
        return table
    images = to_object_array([PLACEHOLDER_IMAGE] * len(table))
    if len(filled_rows := np.flatnonzero(~find_empty_cells(table, name))):
        images[filled_rows] = lookup.resolve_images(table.take(filled_rows), name)
    return table.with_column(name, images)


def merge_encoded_inputs(components: list[EncodedInputs], unreadable: dict[int, str]) -> EncodedInputs:
    """Return the arrays and drift counts of several features for the same rows, as one `EncodedInputs`."""
    arrays = {name: array for component in components for name, array in component.arrays.items()}
    drift_counts = [np.empty(0, np.int64), *(component.drift_counts.ravel() for component in components)]
    return EncodedInputs(arrays, np.concatenate(drift_counts), unreadable)
