"""The target of regression."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from zoo.errors import ZooError
from zoo.prediction_options import PredictionOptions
from zoo.preprocessing.arrays import BatchIndexable
from zoo.preprocessing.prediction_columns import PredictionColumns
from zoo.preprocessing.targets.base import Target
from zoo.preprocessing.targets.conformal import ConformalIntervals
from zoo.readers import Table
from zoo.readers.parsing.numbers import NumberFormat, infer_number_format, parse_numbers
from zoo.utils.formatting import format_number

STRATUM_COUNT = 10
TASK_HINT = ", or use `data.task=classes`"
MIN_SKEWNESS = 0.3


@dataclass(frozen=True)
class NumericTarget(Target):
    """A number. The network is trained on its z-scores, and predictions are in the original units."""

    type_name: ClassVar = "Number"
    supported_options: ClassVar = ("interval", "explain")
    is_numeric: ClassVar[bool] = True

    mean: float
    std: float
    format: NumberFormat
    log_shift: float | None = None  # if set, the z-scores are of log(value + log_shift)
    max_value: float | None = None  # the training maximum, set only for a skewed, non-negative target
    # The fields of a `ConformalIntervals` for each ensemble member. They are valid only for the stored weights.
    intervals: list[dict[str, Any]] = field(default_factory=list, compare=False, repr=False)

    @classmethod
    def infer(cls, table: Table, column: str) -> Self:
        """Return an unfitted target with the number format of `column`."""
        return cls(0.0, 1.0, infer_number_format(table, column, TASK_HINT))

    def with_log_transform(self, table: Table, column: str) -> Self:
        """Return a copy that models log(1 + value) as RMSLE does, or log(value) if the minimum is in (0, 1)."""
        values, is_missing = self.read_values(table, [column])
        if len(negative_rows := np.flatnonzero(values < 0)):
            raise table.build_cell_error(column, negative_rows, "is negative: remove `data.target_transform`.")
        return replace(self, log_shift=0.0 if 0 < values[~is_missing].min(initial=1) < 1 else 1.0)

    def read_values(self, table: Table, columns: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        is_fitted = (self.mean, self.std) != (0, 1)
        values = parse_numbers(table, columns[0], self.format, "" if is_fitted else TASK_HINT)
        if self.log_shift is not None and len(invalid_rows := np.flatnonzero(values <= -self.log_shift)):
            raise table.build_cell_error(columns[0], invalid_rows, "has no logarithm, which this model predicts.")
        return values, np.isnan(values)

    def compute_strata(self, values: np.ndarray) -> np.ndarray:
        quantiles = np.linspace(0, 1, STRATUM_COUNT + 1)[1:-1]
        has_enough_rows = len(values) >= 10 * STRATUM_COUNT
        return np.searchsorted(np.quantile(values, quantiles) if has_enough_rows else [], values)

    def transform_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values` after the log transform, if there is one."""
        return values if self.log_shift is None else np.log(values + self.log_shift)

    def fit_values(self, values: np.ndarray, source_name: str, initial: Target | None = None) -> Self:
        if values.min() == values.max():
            raise ZooError(f"The target is {values[0]:g} in every training row of {source_name}.")
        values = self.transform_values(values)
        mean, std = float(values.mean()), float(values.std())
        is_bounded_at_zero = self.log_shift is None and values.min() >= 0 and mean < 10 * std
        is_skewed = is_bounded_at_zero and (((values - mean) / std) ** 3).mean() > MIN_SKEWNESS
        return replace(self, mean=mean, std=std, max_value=float(values.max()) if is_skewed else None)

    def fit_weighted_values(self, values: np.ndarray, weights: np.ndarray) -> Self:
        values = self.transform_values(values)
        mean = float(np.average(values, weights=weights))
        return replace(self, mean=mean, std=float(np.average((values - mean) ** 2, weights=weights) ** 0.5))

    def encode_values(self, values: np.ndarray, source_name: str) -> np.ndarray:
        return self.standardize_output(values).astype(np.float32)

    @property
    def output_signature(self) -> tuple:
        return type(self), self.log_shift

    def merge_members(self, targets: Sequence[Any], prefixes: Sequence[str]) -> Self:
        members = zip(targets, prefixes, strict=True)
        intervals = [state | {"prefix": prefix} for target, prefix in members for state in target.intervals]
        return self.with_calibration(intervals)

    def with_calibration(self, intervals: list[dict[str, Any]]) -> Self:
        return replace(self, intervals=intervals)

    def get_output_schemas(self) -> dict[str, dict[str, Any]]:
        return {name: {"type": "number"} for name in ("prediction", "prediction_low", "prediction_high")}

    def to_numbers(self, values: np.ndarray) -> np.ndarray:
        return values

    def standardize_output(self, output: np.ndarray) -> np.ndarray:
        return (self.transform_values(output) - self.mean) / self.std

    def get_predictions(self, output: np.ndarray, options: PredictionOptions) -> PredictionColumns:
        return {"prediction": output[:, 0].tolist()}

    def validate_options(self, options: PredictionOptions) -> None:
        super().validate_options(options)
        if not options.interval:
            return
        if not self.intervals:
            raise ZooError(
                "`interval` needs the residuals on validation data, and this checkpoint has none."
                " Use the best.ckpt of a run with a validation set, from zoo 0.3.0 or later."
            )
        for state in self.intervals:
            ConformalIntervals(**state).get_quantiles(options.interval)  # raises if there are too few residuals

    def compute_intervals(
        self, output: np.ndarray, level: float, arrays: dict[str, BatchIndexable], rows: np.ndarray
    ) -> PredictionColumns:
        if not self.intervals:
            return {}
        center = self.transform_values(output[:, 0])
        offsets = [ConformalIntervals(**state).compute_offsets(level, center, arrays, rows) for state in self.intervals]
        bounds = center + np.mean(offsets, 0)
        if self.log_shift is not None:
            bounds = np.exp(bounds) - self.log_shift
        low, high = (bounds.clip(0) if self.max_value or self.log_shift else bounds).tolist()
        return {"prediction_low": low, "prediction_high": high}

    def __str__(self) -> str:
        kind = "a skewed number" if self.max_value else "a number"
        if self.log_shift is not None:
            kind = f"the logarithm of {'1 + ' if self.log_shift else ''}a number"
        return f"{kind}, with mean {format_number(self.mean)} and standard deviation {format_number(self.std)}"
