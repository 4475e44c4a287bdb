"""The target of multiclass classification."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any, ClassVar, Self

import numpy as np

from zoo.errors import ZooError
from zoo.prediction_options import PredictionOptions
from zoo.preprocessing.prediction_columns import PredictionColumns
from zoo.preprocessing.targets.base import Target
from zoo.preprocessing.targets.categorical import CategoricalTarget, encode_labels, sort_class_names
from zoo.readers import Table
from zoo.readers.parsing.categories import CategoryMatcher, count_canonical_names, is_na_category, parse_categories
from zoo.readers.parsing.dtypes import STRING_DTYPE, get_dtype_name, infer_dtype_name, normalize_names
from zoo.utils.formatting import format_list
from zoo.utils.log import log_warning


@dataclass(frozen=True)
class ClassTarget(CategoricalTarget):
    """One class per sample. Classes are matched by name, never by index."""

    type_name: ClassVar = "Classes"
    is_multiclass: ClassVar[bool] = True

    names: list[str]
    counts: list[int]  # in the training split
    # At most one positive class, with its decision threshold. It does not affect training.
    thresholds: dict[str, float] = field(default_factory=dict, compare=False)
    dtype: str | None = field(default=None, compare=False)  # of the predictions; None means string
    weighted_counts: list[float] = field(default_factory=list)

    @classmethod
    def infer(cls, table: Table, column: str) -> Self:
        """Return an unfitted target with the classes and the dtype of `column`."""
        names, codes = parse_categories(table, column, keep_na=True)
        inferred_dtype = infer_dtype_name(set(names) - {"", "NA"})
        source_dtype = table.get_dtype(column)
        dtype = inferred_dtype if source_dtype is None else get_dtype_name(source_dtype)
        counts = count_canonical_names(normalize_names(names, dtype), codes)
        class_counts = {name: count for name, count in counts.items() if name not in ("", "NA")}
        if len(class_counts) > max(100, len(table) / 2):
            raise ZooError(
                f"{column!r} has {len(class_counts):,} different values in {len(table):,} rows of "
                f"{table.source_name}, which is too few rows per class.\nCheck the column in `data.target`."
            )
        # R writes NA for a missing value. It is a class only among similar codes, or if it is as frequent as a class.
        is_textual = inferred_dtype == STRING_DTYPE and not all(name.lstrip("-").isdecimal() for name in class_counts)
        is_frequent = is_textual and counts["NA"] >= median(class_counts.values()) / 2
        is_na_class = counts["NA"] and (is_frequent or (is_textual and is_na_category(table, column)))
        return cls([*class_counts, "NA"] if is_na_class else list(class_counts), [], dtype=dtype)

    def read_values(self, table: Table, columns: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        raw_names, codes = parse_categories(table, columns[0], keep_na="NA" in self.names)
        raw_names = normalize_names(raw_names, self.dtype)
        names = list(map(CategoryMatcher(self.names).resolve_name, raw_names))
        if corrections := [f"{old!r} as {new!r}" for old, new in zip(raw_names, names, strict=True) if old != new]:
            log_warning("Spelling", f"in {table.source_name}, reading {format_list(corrections)}")
        labels = np.array(names, object)
        return labels[codes], (labels == "")[codes]

    def compute_strata(self, values: np.ndarray) -> np.ndarray:
        return encode_labels(values, sorted(set(values)))

    def fit_values(self, values: np.ndarray, source_name: str, initial: Target | None = None) -> Self:
        counts = Counter(values.tolist())
        if isinstance(initial, ClassTarget) and (len(counts) == 1 or counts.keys() & initial.names):
            names = sort_class_names({*counts, *initial.names}, source_name)
            dtype = initial.dtype or self.dtype
            return replace(self, names=names, counts=[counts[name] for name in names], dtype=dtype)
        if len(counts) < 2:
            only_class = format_list(map(repr, counts))
            raise ZooError(f"{source_name} has only one class, {only_class}. A classifier needs two or more.")
        names = sort_class_names(counts, source_name)
        return replace(self, names=names, counts=[counts[name] for name in names])

    def validate_options(self, options: PredictionOptions) -> None:
        super().validate_options(options)
        self.get_threshold_rule(options)

    def get_threshold_rule(self, options: PredictionOptions) -> tuple[int, float] | None:
        """Return the positive class's index and its decision threshold, or None if none applies."""
        if self.thresholds:
            name, stored_threshold = next(iter(self.thresholds.items()))
            return self.names.index(name), stored_threshold if options.threshold is None else options.threshold
        if options.threshold is not None and len(self.names) != 2:
            raise ZooError(
                f"`threshold` needs two classes, and this model has {len(self.names)}. "
                "Use `zoo threshold` to set a threshold for one of them."
            )
        return None if options.threshold is None else (1, options.threshold)

    def get_applied_options(self, options: PredictionOptions) -> dict[str, Any]:
        rule = self.get_threshold_rule(options)
        return {"positive": self.names[rule[0]], "threshold": rule[1]} if rule else {}

    def predict_classes(self, probabilities: np.ndarray, options: PredictionOptions) -> np.ndarray:
        if not (rule := self.get_threshold_rule(options)):
            return probabilities.argmax(1)
        positive, threshold = rule
        best_negative = np.where(np.arange(len(self.names)) == positive, -1, probabilities).argmax(1)
        return np.where(probabilities[:, positive] >= threshold, positive, best_negative)

    def get_explanation_weights(self, output: np.ndarray, options: PredictionOptions) -> np.ndarray:
        return self.predict_classes(output, options)[:, None] == np.arange(len(self.names))

    def get_predictions(self, output: np.ndarray, options: PredictionOptions) -> PredictionColumns:
        predicted = self.predict_classes(output, options)
        return {
            "prediction": [self.names[code] for code in predicted.tolist()],
            "confidence": output[np.arange(len(predicted)), predicted].tolist(),
        } | self._get_probability_columns(output, options)

    def get_typed_predictions(self, output: np.ndarray, options: PredictionOptions) -> PredictionColumns:
        return self._cast_name_columns(self.get_predictions(output, options), r"prediction|top_\d+")

    def __str__(self) -> str:
        return f"{len(self.names):,} classes: {self._format_classes()}"
