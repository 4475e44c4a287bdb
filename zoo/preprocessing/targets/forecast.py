"""The target of forecasting."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, ClassVar, Self

import numpy as np

from zoo.errors import ZooError
from zoo.prediction_options import PredictionOptions
from zoo.preprocessing.arrays import BatchIndexable
from zoo.preprocessing.prediction_columns import PredictionColumns
from zoo.preprocessing.targets.base import Target
from zoo.readers import Table
from zoo.readers.parsing.numbers import NumberFormat, parse_numbers
from zoo.utils.formatting import format_count

QUANTILE_LEVELS = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99)
MEDIAN_INDEX = QUANTILE_LEVELS.index(0.5)
NORMAL_SCORES = [NormalDist().inv_cdf(level) for level in QUANTILE_LEVELS]


@dataclass(frozen=True)
class ForecastTarget(Target):
    """The next `horizon` values of a series. An output holds their QUANTILE_LEVELS: (samples, horizon, levels)."""

    type_name: ClassVar = "Forecast"
    supported_options: ClassVar = ("interval",)

    horizon: int
    season: int  # of the seasonal naive baseline
    format: NumberFormat

    @property
    def output_size(self) -> int:
        return self.horizon * len(QUANTILE_LEVELS)

    def read_values(self, table: Table, columns: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        values = parse_numbers(table, columns[0], self.format, "")
        return values, np.isnan(values)

    def compute_strata(self, values: np.ndarray) -> np.ndarray:
        return np.zeros(len(values), np.int64)

    def fit_values(self, values: np.ndarray, source_name: str, initial: Target | None = None) -> Self:
        return self  # each window is scaled by its own history

    def encode_values(self, values: np.ndarray, source_name: str) -> np.ndarray:
        return values.astype(np.float32)

    def get_output_schemas(self) -> dict[str, dict[str, Any]]:
        return {name: {"type": "number"} for name in ("prediction", "prediction_low", "prediction_high")}

    def get_predictions(self, output: np.ndarray, options: PredictionOptions) -> PredictionColumns:
        return {"prediction": output[..., MEDIAN_INDEX].ravel().tolist()}

    def validate_options(self, options: PredictionOptions) -> None:
        super().validate_options(options)
        if options.embeddings:
            raise ZooError("`embeddings` does not apply to forecasts.")
        if options.interval and options.interval > (max_level := 1 - 2 * QUANTILE_LEVELS[0]) + 1e-9:
            raise ZooError(f"`interval` of a forecast can be at most {max_level:g}, not {options.interval}.")

    def compute_intervals(
        self, output: np.ndarray, level: float, arrays: dict[str, BatchIndexable], rows: np.ndarray
    ) -> PredictionColumns:
        low, high = compute_bounds(output, level)
        return {"prediction_low": low.ravel().tolist(), "prediction_high": high.ravel().tolist()}

    def __str__(self) -> str:
        return f"the quantiles of the next {format_count(self.horizon, 'step')}"


def interpolate_quantile(quantiles: np.ndarray, level: float) -> np.ndarray:
    """Return the quantile at `level`, which is exact for a normal distribution. The last axis is QUANTILE_LEVELS."""
    position = float(np.interp(NormalDist().inv_cdf(level), NORMAL_SCORES, range(len(NORMAL_SCORES))))
    index = min(int(position), len(NORMAL_SCORES) - 2)
    lower, upper = quantiles[..., index], quantiles[..., index + 1]
    return np.minimum(upper, lower + (position - index) * (upper - lower))


def compute_bounds(quantiles: np.ndarray, coverage: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds of the central prediction interval with `coverage`."""
    return interpolate_quantile(quantiles, (1 - coverage) / 2), interpolate_quantile(quantiles, (1 + coverage) / 2)
