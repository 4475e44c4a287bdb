"""A forecasting model's outputs on the windows of one split."""

from functools import cached_property
from typing import Any

import numpy as np

from zoo.evaluation.confidence_intervals import Interval
from zoo.evaluation.result import EvaluationResult
from zoo.preprocessing import to_json_values
from zoo.preprocessing.targets.forecast import MEDIAN_INDEX, compute_bounds

MIN_RESAMPLED_UNITS = 5  # series or blocks of time; a bootstrap of fewer is far too narrow


class ForecastResult(EvaluationResult):
    """An `EvaluationResult` whose samples are windows, and whose `columns` have a row for each of their steps."""

    @cached_property
    def key_columns(self) -> dict[str, list]:
        """The series and the time of each step of each window."""
        windows: Any = self.raw_dataset
        samples = np.arange(self.sample_count)
        columns = windows.inputs.get_key_columns(windows.table, windows.panel, samples, windows.origins, samples)
        return {name: to_json_values(column) for name, column in columns.items()}

    @cached_property
    def columns(self) -> dict[str, list]:
        """The columns of predictions.csv. `step` counts from 1 at each origin."""
        targets, quantiles = self.batch_outputs["target"], self.batch_outputs["output"]
        low, high = compute_bounds(quantiles, self.interval_level)
        arrays: dict[str, Any] = {
            "step": 1 + np.indices(targets.shape)[1],
            "target": targets,
            "prediction": quantiles[..., MEDIAN_INDEX],
        }
        arrays |= {"prediction_low": low, "prediction_high": high}
        columns = {(f"{name}_" if name in arrays else name): values for name, values in self.key_columns.items()}
        columns |= {name: array.ravel().tolist() for name, array in arrays.items()}
        scored = np.flatnonzero(~np.isnan(targets)).tolist()
        return {name: [values[index] for index in scored] for name, values in columns.items()}

    @cached_property
    def extra_scores(self) -> dict[str, tuple[float, Interval]]:
        return {}  # the coverage is one of the objective's metrics

    @cached_property
    def confidence_intervals(self) -> dict[str, Interval]:
        return super().confidence_intervals if self.can_resample else dict.fromkeys(self.scores, (np.nan, np.nan))

    @property
    def can_resample(self) -> bool:
        return self.groups is not None and len(np.unique(self.groups)) >= MIN_RESAMPLED_UNITS
