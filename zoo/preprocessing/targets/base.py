"""The interface of a target type. A new target type is a `Target` subclass in its own module."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from zoo.errors import ZooError
from zoo.prediction_options import PredictionOptions
from zoo.preprocessing.arrays import BatchIndexable
from zoo.preprocessing.prediction_columns import PredictionColumns
from zoo.preprocessing.serialization import Serializable
from zoo.readers import Table


@dataclass(frozen=True)
class Target(Serializable, ABC):
    """A target type, which encodes target columns for the loss and decodes outputs into predictions.

    Like a `Feature`, it can parse its columns once it is inferred, and encode them once it is fitted.
    In its methods, `output` holds probabilities, numbers in the target's units, or texts.
    """

    is_categorical: ClassVar[bool] = False  # classes or labels
    is_multiclass: ClassVar[bool] = False  # exactly one class per sample
    is_numeric: ClassVar[bool] = False
    is_generative: ClassVar[bool] = False
    supported_options: ClassVar[tuple[str, ...]] = ()  # the `PredictionOptions` that apply
    column_names: list[str] = field(default_factory=list, kw_only=True, compare=False, repr=False)

    @abstractmethod
    def read_values(self, table: Table, columns: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's target value, and a mask of the missing ones."""

    @abstractmethod
    def compute_strata(self, values: np.ndarray) -> np.ndarray:
        """Return an integer code for each value, for a stratified split."""

    @abstractmethod
    def fit_values(self, values: np.ndarray, source_name: str, initial: "Target | None" = None) -> Self:
        """Return a copy that is fitted on the training `values`. Errors name `source_name`.

        `initial` is the target of `model.init_from`. Its classes are kept, unless none of them occurs in `values`.
        """

    @abstractmethod
    def encode_values(self, values: np.ndarray, source_name: str) -> BatchIndexable:
        """Return `values` as the loss function takes them. Errors name `source_name`."""

    @abstractmethod
    def get_predictions(self, output: np.ndarray, options: PredictionOptions) -> PredictionColumns:
        """Return the output columns, with classes and labels as strings."""

    def fit_weighted_values(self, values: np.ndarray, weights: np.ndarray) -> Self:
        """Return a copy of a fitted target whose baseline prediction is that of the weighted training `values`."""
        return self

    @property
    def output_size(self) -> int:
        """The number of values in one sample's output."""
        return 1

    @property
    def column_prefixes(self) -> list[str]:
        """The prefix of each target's output columns and scores, such as "price_". It is empty for one target."""
        return [""]

    @property
    def output_signature(self) -> tuple:
        """A value that is equal for targets whose outputs an ensemble can average."""
        return (type(self),)

    def get_output_schemas(self) -> dict[str, dict[str, Any]]:
        """Return the JSON Schema of each output column other than `explanation`."""
        return {"prediction": {"type": "string"}}

    def match_classes(self, new: "Target") -> list[int]:
        """Return the index in `new` of each of this target's classes, or [] if `new` lacks any of them."""
        return []

    def with_calibration(self, intervals: list[dict[str, Any]]) -> Self:
        """Return a copy for retrained weights, with their conformal `intervals` and without decision thresholds."""
        return self

    def merge_members(self, targets: Sequence[Any], prefixes: Sequence[str]) -> Self:
        """Return an ensemble's target, given its members' `targets` and the `prefixes` of their arrays."""
        return self.with_calibration([])

    def to_numbers(self, values: np.ndarray) -> np.ndarray:
        """Return a numeric target's `values` unchanged, and any other's as integer codes."""
        return self.compute_strata(values)

    def standardize_output(self, output: np.ndarray) -> np.ndarray:
        """Return a numeric target's `output` as z-scores, and any other's unchanged."""
        return output

    def validate_options(self, options: PredictionOptions) -> None:
        """Raise ZooError if one of `options` does not apply to this target."""
        for name in ("top_k", "interval", "explain"):
            if getattr(options, name) and name not in self.supported_options:
                raise ZooError(f"`{name}` does not apply to this model, which predicts {self}.")
        if options.embeddings and self.is_generative:
            raise ZooError("`embeddings` does not apply to a model that generates text, which has no single vector.")

    def get_applied_options(self, options: PredictionOptions) -> dict[str, Any]:
        """Return the beam size or decision threshold that is in effect, for metrics.json."""
        return {} if options.threshold is None else {"threshold": options.threshold}

    def get_typed_predictions(self, output: np.ndarray, options: PredictionOptions) -> PredictionColumns:
        """Return the output columns, with classes and labels in the dtype of the training target."""
        return self.get_predictions(output, options)

    def get_explanation_weights(self, output: np.ndarray, options: PredictionOptions) -> np.ndarray:
        """Return a weight for each value of `output`. Occlusion measures the change in each row's weighted sum."""
        return np.ones_like(output)

    def compute_intervals(
        self, output: np.ndarray, level: float, arrays: dict[str, BatchIndexable], rows: np.ndarray
    ) -> PredictionColumns:
        """Return the bounds of the prediction intervals, for the `output` of `rows` of `arrays`."""
        return {}
