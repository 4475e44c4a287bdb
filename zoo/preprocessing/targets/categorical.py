"""The base class of the multiclass and multi-label targets."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from zoo.errors import ZooError
from zoo.prediction_options import PredictionOptions
from zoo.preprocessing.prediction_columns import PredictionColumns, to_json_values
from zoo.preprocessing.targets.base import Target
from zoo.readers.cells import format_cell
from zoo.readers.parsing.categories import normalize_label
from zoo.readers.parsing.dtypes import STRING_DTYPE, format_values, normalize_names, parse_values
from zoo.utils.formatting import format_list

MAX_CLASSES = 100_000
MAX_PROBABILITY_COLUMNS = 20  # with more classes, they are written only on request
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


class CategoricalTarget(Target, ABC):
    """A target whose output is a probability for each of a list of named classes or labels."""

    is_categorical: ClassVar[bool] = True
    supported_options: ClassVar = ("threshold", "probabilities", "top_k", "explain")

    # The subclasses declare these as dataclass fields, in their stored order.
    names: list[str]
    counts: list[int]
    thresholds: dict[str, float]
    dtype: str | None
    weighted_counts: list[float]  # the sums of the sample weights, whose mean is 1; empty without weights

    @abstractmethod
    def predict_classes(self, probabilities: np.ndarray, options: PredictionOptions) -> np.ndarray:
        """Return each sample's class index, or its mask of labels."""

    @property
    def output_size(self) -> int:
        return len(self.names)

    @property
    def output_signature(self) -> tuple:
        return type(self), self.names

    @property
    def effective_counts(self) -> Sequence[float]:
        """The number of training samples of each class, with each counted by its weight."""
        return self.weighted_counts or self.counts

    def fit_weighted_values(self, values: np.ndarray, weights: np.ndarray) -> Self:
        encoded, weights = self.encode_values(values, "the training data"), weights / weights.mean()
        if self.is_multiclass:
            counts = np.bincount(encoded, weights, self.output_size)
        else:
            counts = np.array([weights @ column for column in encoded.T])
        changes: Any = {"weighted_counts": counts.tolist()}
        return replace(self, **changes)

    @property
    def has_string_names(self) -> bool:
        return self.dtype in (None, STRING_DTYPE)

    @cached_property
    def typed_values(self) -> pa.Array:
        """`names` as values of `dtype`, or as strings if they do not all parse to distinct values."""
        values = parse_values(self.names, self.dtype) if self.dtype not in (None, STRING_DTYPE) else None
        if values is None or len(set(format_values(values)) - {""}) < len(self.names):
            return pa.array(self.names, pa.string())
        return values

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def get_name(self, value: object) -> str:
        """Return the name of the class that `value` denotes, or `value` as a string if there is none."""
        if (text := format_cell(value)) in self._indices or self.has_string_names:
            return text
        name = normalize_names([normalize_label(text)], self.dtype)[0]
        return name if name in self._indices else text

    def get_output_schemas(self) -> dict[str, dict[str, Any]]:
        names = self.names if len(self.names) <= MAX_PROBABILITY_COLUMNS else []
        number_columns = ["confidence", *(f"probability_{name}" for name in names)]
        return {"prediction": self._get_prediction_schema()} | {name: {"type": "number"} for name in number_columns}

    def _get_prediction_schema(self) -> dict[str, Any]:
        values = to_json_values(self.typed_values)
        return {"type": JSON_TYPES[type(values[0])], "enum": values}

    def match_classes(self, new: Target) -> list[int]:
        if isinstance(new, type(self)) and new._indices.keys() >= set(self.names):
            return [new._indices[name] for name in self.names]
        return []

    def with_threshold(self, name: str, threshold: float) -> Self:
        """Return a copy with a decision threshold for `name`. A multiclass target has at most one."""
        changes: Any = {"thresholds": ({} if self.is_multiclass else self.thresholds) | {name: threshold}}
        return replace(self, **changes)

    def with_calibration(self, intervals: list[dict[str, Any]]) -> Self:
        changes: Any = {"thresholds": {}}
        return replace(self, **changes)

    def encode_values(self, values: Sequence | np.ndarray, source_name: str) -> np.ndarray:
        """Return the index of each of `values` in `names`. Raise ZooError if one is not among them."""
        if unknown := sorted(set(values) - set(self.names)):
            raise ZooError(
                f"{source_name} has classes that the training data lacks: {format_list(map(repr, unknown))}.\n"
                f"The model's classes are {format_list(map(repr, self.names))}. Rename or remove the "
                "unknown classes, or add them to the training data."
            )
        return encode_labels(values, self.names)

    def _get_probability_columns(self, probabilities: np.ndarray, options: PredictionOptions) -> PredictionColumns:
        """Return the `top_*` and `probability_*` columns that `options` requests."""
        columns: PredictionColumns = {}
        if options.top_k:
            ranking = np.argsort(-probabilities, 1, kind="stable")[:, : options.top_k]
            for rank, codes in enumerate(ranking.T, 1):
                columns[f"top_{rank}"] = [self.names[code] for code in codes.tolist()]
                columns[f"top_{rank}_probability"] = probabilities[np.arange(len(codes)), codes].tolist()
        if options.probabilities or (options.probabilities is None and len(self.names) <= MAX_PROBABILITY_COLUMNS):
            for name, column in zip(self.names, probabilities.T.tolist(), strict=True):
                columns[f"probability_{name}"] = column
        return columns

    def _cast_name_columns(self, columns: PredictionColumns, key_pattern: str) -> PredictionColumns:
        """Return `columns`, with `typed_values` for the names in those whose key matches `key_pattern`."""
        if self.has_string_names:
            return columns
        keys = [key for key in columns if re.fullmatch(key_pattern, key)]
        return columns | {key: self.typed_values.take([self._indices[name] for name in columns[key]]) for key in keys}

    def _format_classes(self) -> str:
        """Return the class names with their counts, followed by any decision thresholds."""
        counts = (f"{name} ({count:,})" for name, count in zip(self.names, self.counts, strict=True))
        thresholds = (f"; {name} from a probability of {value:.4g}" for name, value in self.thresholds.items())
        return format_list(counts, 10) + "".join(thresholds)


def sort_class_names(names: Iterable[str], source_name: str) -> list[str]:
    """Return `names` in natural order ("2" before "10"). Raise ZooError if they exceed MAX_CLASSES."""

    def get_sort_key(name: str) -> tuple[list[str], str]:
        return [token.zfill(20) if token.isdigit() else token for token in re.split(r"(\d+)", name)], name

    if len(sorted_names := sorted(names, key=get_sort_key)) > MAX_CLASSES:
        raise ZooError(f"{source_name} has {len(sorted_names):,} classes. The limit is {MAX_CLASSES:,}.")
    return sorted_names


def encode_labels(labels: Sequence[str] | np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return the index of each of `labels` in `names`."""
    codes = {name: code for code, name in enumerate(names)}
    return np.fromiter(map(codes.__getitem__, labels), np.int64, len(labels))
