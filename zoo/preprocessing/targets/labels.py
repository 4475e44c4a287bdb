"""The target of multi-label classification."""

import ast
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa

from zoo.errors import ZooError
from zoo.prediction_options import PredictionOptions
from zoo.preprocessing.prediction_columns import PredictionColumns
from zoo.preprocessing.targets.base import Target
from zoo.preprocessing.targets.categorical import CategoricalTarget, encode_labels, sort_class_names
from zoo.readers import Table
from zoo.readers.cells import to_object_array
from zoo.readers.parsing.categories import factorize_column, normalize_label, parse_booleans
from zoo.readers.parsing.dtypes import STRING_DTYPE, get_dtype_name, infer_dtype_name, normalize_names, parse_values
from zoo.utils.scalars import ONE_ZERO, parse_bool

QUOTED_PATTERN = re.compile(r"""'(?:[^'\\\n]|\\['"\\nt])*'|"(?:[^"\\\n]|\\['"\\nt])*\"""")
MAX_LABEL_CELLS = 2_000_000_000  # samples × labels, at one byte each


def _parse_list(text: str) -> list[str] | None:
    """Return the items of a list in JSON, Python or NumPy notation, or None if `text` is not a list."""
    if text[:1] + text[-1:] != "[]":
        return None
    content = text[1:-1]
    if QUOTED_PATTERN.match(content.strip()):
        return [ast.literal_eval(item).strip() for item in QUOTED_PATTERN.findall(content)]
    has_only_numbers = re.fullmatch(r"[\d\s.]*", content)
    return content.split() if has_only_numbers else [item.strip() for item in content.split(",")]


def is_list_column(table: Table, column: str) -> bool:
    """Return whether a column has lists of labels, and not bracketed class names such as [10, 20] and [20, 30]."""
    texts = list(filter(None, factorize_column(table, column)[0]))
    if not texts or not all(text[:1] + text[-1:] == "[]" for text in texts):
        return False
    lists = [_parse_list(text) or [] for text in texts]
    are_quoted = any(QUOTED_PATTERN.match(text[1:]) for text in texts)
    return are_quoted or len(set(map(len, lists))) > 1 or _is_multi_hot(lists)


def _parse_binary(item: str) -> bool | None:
    return parse_bool(re.sub(r"\.0*$", "", item), ONE_ZERO)


def _is_multi_hot(lists: list[list[str]]) -> bool:
    """Return whether `lists` are multi-hot vectors, and not lists of label names."""
    lengths = set(map(len, lists))
    is_binary = all(_parse_binary(item) is not None for items in lists for item in items)
    return len(lengths) == 1 and min(lengths) > 1 and is_binary


def _infer_item_dtype(table: Table, column: str) -> str | None:
    """Return the dtype name of the items in a column's cells, or None if any cell is not a list."""
    if item_type := getattr(table.get_dtype(column), "value_field", None):
        return get_dtype_name(item_type.type)
    texts = list(filter(None, factorize_column(table, column)[0]))
    lists = list(map(_parse_list, texts))
    if not lists or None in lists:
        return None
    if any(QUOTED_PATTERN.match(text[1:].lstrip()) for text in texts):
        return STRING_DTYPE
    return infer_dtype_name({normalize_label(item) for items in lists for item in items or []})


@dataclass(frozen=True)
class MultiLabelTarget(CategoricalTarget):
    """Any number of labels per sample, from one column that lists them or from a boolean column per label."""

    type_name: ClassVar = "Labels"

    names: list[str]
    counts: list[int]  # in the training split
    sample_count: int
    separator: str | None  # between the labels in a cell
    # The contents of a cell in brackets: label names, a multi-hot vector, or ordinary text.
    brackets: Literal["names", "flags", "text"] = "names"
    thresholds: dict[str, float] = field(default_factory=dict, compare=False)  # by label; the default is 0.5
    # The item dtype if the cells, and so the predictions, are lists. With None, a prediction is one joined string.
    dtype: str | None = field(default=None, compare=False)
    weighted_counts: list[float] = field(default_factory=list)

    @classmethod
    def infer(cls, table: Table, columns: Sequence[str], separator: str | None) -> Self:
        """Return an unfitted target with the labels and the notation of `columns`."""
        if len(columns) > 1:
            return cls(sort_class_names(columns, table.source_name), [], 0, separator)
        lists = [_parse_list(text) or [] for text in factorize_column(table, columns[0])[0] if text]
        dtype = _infer_item_dtype(table, columns[0])
        if lists and _is_multi_hot(lists):
            return cls(list(map(str, range(len(lists[0])))), [], 0, separator, "flags", dtype=dtype)
        # The labels come from all rows, so that one that occurs only in held-out rows is scored too.
        target = cls([], [], 0, separator, dtype=dtype)
        label_sets, _ = target.read_values(table, columns)
        names = {name for labels in set(label_sets) for name in labels}
        return replace(target, names=sort_class_names(names, table.source_name))

    def read_values(self, table: Table, columns: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        if len(columns) > 1:
            flags = np.stack([parse_booleans(table, name) for name in columns], 1)
            return to_object_array([tuple(compress(columns, row == 1)) for row in flags]), np.isnan(flags).any(1)
        texts, codes = factorize_column(table, columns[0])
        if self.brackets != "flags":  # an empty cell has no labels, and is not a missing value
            label_sets = list(map(self._parse_labels, texts))
            if not self.has_string_names:
                names = list({name for labels in label_sets for name in labels})
                normalized = dict(zip(names, normalize_names(names, self.dtype), strict=True))
                label_sets = [tuple(sorted({normalized[name] for name in labels})) for labels in label_sets]
            return to_object_array(label_sets)[codes], np.zeros(len(table), bool)
        vectors = [list(map(_parse_binary, _parse_list(text) or [])) for text in texts]
        is_missing = np.array([not text for text in texts])[codes]
        is_valid = np.array([len(vector) == len(self.names) and None not in vector for vector in vectors])[codes]
        if len(invalid_rows := np.flatnonzero(~is_valid & ~is_missing)):
            raise table.build_cell_error(columns[0], invalid_rows, f"is not {len(self.names)} zeros and ones.")
        return to_object_array([tuple(compress(self.names, vector)) for vector in vectors])[codes], is_missing

    def _parse_labels(self, text: str) -> tuple[str, ...]:
        if self.brackets == "text" or (items := _parse_list(text)) is None:
            items = text.split(self.separator) if self.separator else [text]
        return tuple(sorted({item.strip() for item in items} - {""}))

    def compute_strata(self, values: np.ndarray) -> np.ndarray:
        """Return the code of each row's rarest label."""
        counts = Counter(label for row in values for label in row)
        rarest_labels = [min(row, key=counts.__getitem__, default="") for row in values]
        return encode_labels(rarest_labels, sorted(set(rarest_labels)))

    def fit_values(self, values: np.ndarray, source_name: str, initial: Target | None = None) -> Self:
        if not (counts := Counter(label for labels in values for label in labels)):
            raise ZooError(f"No training row of {source_name} has a label.")
        names = self.names
        is_extensible = self.brackets != "flags"  # a multi-hot vector has a fixed length
        if isinstance(initial, MultiLabelTarget) and is_extensible and not set(names).isdisjoint(initial.names):
            names = sort_class_names({*names, *initial.names}, source_name)
        return replace(self, names=names, counts=[counts[name] for name in names], sample_count=len(values))

    def encode_values(self, values: Sequence | np.ndarray, source_name: str) -> np.ndarray:
        if len(values) * len(self.names) > MAX_LABEL_CELLS:
            raise ZooError(
                f"{source_name} has {len(values):,} rows and {len(self.names):,} labels. The limit on "
                f"their product is {MAX_LABEL_CELLS:,}."
            )
        codes = super().encode_values([label for labels in values for label in labels], source_name)
        multi_hot = np.zeros((len(values), len(self.names)), bool)
        rows = np.repeat(np.arange(len(values)), list(map(len, values)))
        multi_hot[rows, codes] = True
        return multi_hot

    def predict_classes(self, probabilities: np.ndarray, options: PredictionOptions) -> np.ndarray:
        if options.threshold is not None or not self.thresholds:
            return probabilities >= (0.5 if options.threshold is None else options.threshold)
        return probabilities >= np.array([self.thresholds.get(name, 0.5) for name in self.names])

    def get_explanation_weights(self, output: np.ndarray, options: PredictionOptions) -> np.ndarray:
        """Return 1 for each predicted label or, if there is none, -1 for the most probable one."""
        predicted = self.predict_classes(output, options)
        is_most_probable = output == output.max(1, keepdims=True)
        return np.where(predicted.any(1, keepdims=True), predicted, -1.0 * is_most_probable)

    def join_labels(self, multi_hot: np.ndarray) -> list[str]:
        """Return the labels of each row of `multi_hot` as one string."""
        separator = self.separator or ";"
        return [separator.join(self.names[code] for code in np.flatnonzero(row)) for row in multi_hot]

    def get_predictions(self, output: np.ndarray, options: PredictionOptions) -> PredictionColumns:
        predicted = self.predict_classes(output, options)
        return {
            "prediction": self.join_labels(predicted),
            # The minimum, over all labels, of the probability of the predicted outcome.
            "confidence": np.where(predicted, output, 1 - output).min(1).tolist(),
        } | self._get_probability_columns(output, options)

    def get_typed_predictions(self, output: np.ndarray, options: PredictionOptions) -> PredictionColumns:
        columns = self.get_predictions(output, options)
        if self.dtype is None:
            return columns
        predicted = self.predict_classes(output, options)
        if self.brackets == "flags":
            flags = parse_values(["0", "1"], self.dtype)
            assert flags is not None
            items = flags.take(predicted.ravel().astype(np.int8))
            lengths = np.full(len(predicted), len(self.names))
        else:
            items = self.typed_values.take(np.nonzero(predicted)[1])
            lengths = predicted.sum(1)
        offsets = pa.array(np.append(0, lengths.cumsum()), pa.int32())
        columns["prediction"] = pa.ListArray.from_arrays(offsets, items)
        return self._cast_name_columns(columns, r"top_\d+")

    def _get_prediction_schema(self) -> dict[str, Any]:
        if self.dtype is None:  # the labels are joined into one string
            return {"type": "string", "x-labels": self.names}
        items = {"type": ["number", "boolean"]} if self.brackets == "flags" else super()._get_prediction_schema()
        return {"type": "array", "items": items, "x-labels": self.names}

    @cached_property
    def typed_values(self) -> pa.Array:
        """The value of each label. For multi-hot vectors, that is its index."""
        if self.dtype and self.brackets == "flags":
            return pa.array(range(len(self.names)), pa.int64())
        return super().typed_values

    def __str__(self) -> str:
        return f"any of {len(self.names):,} labels: {self._format_classes()}"
