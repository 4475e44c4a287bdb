"""Quantile forecasts of a series' next steps."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from zoo.errors import ZooError
from zoo.objectives.base import BatchOutputs, ForwardFn, LossOptions, Objective, Scorer, to_numpy
from zoo.objectives.extra_metrics import MetricInputs, MetricTask
from zoo.preprocessing.targets.forecast import (
    MEDIAN_INDEX,
    NORMAL_SCORES,
    QUANTILE_LEVELS,
    ForecastTarget,
    compute_bounds,
    interpolate_quantile,
)

DEFAULT_COVERAGE = 0.9
DECILES = np.arange(1, 10) / 10  # the levels of the weighted quantile loss
MEDIAN_WEIGHT = 4  # in the training loss, relative to each other level, because the median is the point forecast
NORMAL_STD_PER_MAE = (np.pi / 2) ** 0.5


class ForecastObjective(Objective):
    """The pinball loss, and the metrics of forecasts. A sample is one series at one origin."""

    target: ForecastTarget
    baseline_name = "seasonal naive"
    metric_names: tuple[str, ...] = ("mase", "wql", "mae", "coverage", "loss")
    is_regression = True

    def __init__(self, target: ForecastTarget, options: LossOptions) -> None:
        super().__init__(target, options, output_count=len(QUANTILE_LEVELS))
        options.validate_no_class_options("a forecast")
        if options.regression_loss != LossOptions.regression_loss:
            raise ZooError("`model.regression_loss` does not apply to forecasts, which use the pinball loss.")
        weights = [MEDIAN_WEIGHT if level == 0.5 else 1 for level in QUANTILE_LEVELS]
        self.register_buffer("levels", Tensor(QUANTILE_LEVELS), persistent=False)
        self.register_buffer("level_weights", 2 * Tensor(weights) / sum(weights), persistent=False)

    def compute_sample_losses(self, output: Tensor, targets: Tensor) -> Tensor:
        """Return the pinball loss of `output` (..., horizon, levels), averaged over the steps. NaN targets add 0."""
        errors = targets.nan_to_num()[..., None] - output
        slopes = (self.get_buffer("levels") - (errors < 0).float()) * self.get_buffer("level_weights")
        return ((errors * slopes).sum(-1) * ~targets.isnan()).mean(-1)

    def encode_predictions(self, predictions: np.ndarray) -> Tensor:
        return Tensor(predictions.astype(np.float32))

    def evaluate_batch(self, network: ForwardFn, inputs: Sequence[Tensor], targets: Tensor) -> BatchOutputs:
        history, _, static = inputs
        baseline = compute_seasonal_naive(to_numpy(history[..., 0]), self.target.season, self.target.horizon)
        return super().evaluate_batch(network, inputs, targets) | {"scale": to_numpy(static[:, 0]), "naive": baseline}

    def decode_targets(self, outputs: BatchOutputs) -> list:
        return outputs["target"].tolist()

    def format_predictions(self, outputs: BatchOutputs) -> dict[str, list]:
        return {"prediction": outputs["output"][..., MEDIAN_INDEX].tolist()}

    def get_baseline_outputs(self, outputs: BatchOutputs) -> BatchOutputs:
        """Return the seasonal naive forecast, with the normal quantiles of a seasonal random walk."""
        cycle_counts = 1 + np.arange(self.target.horizon) // self.target.season
        deviations = NORMAL_STD_PER_MAE * outputs["scale"][:, None] * cycle_counts**0.5
        return outputs | {"output": outputs["naive"][..., None] + deviations[..., None] * NORMAL_SCORES}

    def compute_eval_losses(self, outputs: BatchOutputs) -> np.ndarray:
        losses = compute_pinball_losses(outputs["output"], outputs["target"], np.array(QUANTILE_LEVELS))
        return np.nanmean(losses, 1) / outputs["scale"]

    def build_default_scorer(self, outputs: BatchOutputs) -> Scorer:
        quantiles, targets = outputs["output"].astype(float), outputs["target"].astype(float)
        errors = abs(quantiles[..., MEDIAN_INDEX] - targets)
        deciles = np.stack([interpolate_quantile(quantiles, level) for level in DECILES], -1)
        low, high = compute_bounds(outputs["output"], self.prediction_options.interval or DEFAULT_COVERAGE)
        step_terms = errors, compute_pinball_losses(deciles, targets, DECILES), abs(targets), ~np.isnan(targets)
        sums = np.nansum([*step_terms, (low <= targets) & (targets <= high)], 2)
        terms = np.vstack([np.nanmean(errors, 1) / outputs["scale"], self.compute_eval_losses(outputs), sums])

        def compute_metrics(counts: np.ndarray) -> dict[str, float]:
            mase, loss, error, pinball, magnitude, step_count, covered = (terms @ counts / counts.sum()).tolist()
            wql = pinball / magnitude if magnitude else float("nan")
            return {"mase": mase, "wql": wql, "mae": error / step_count, "coverage": covered / step_count, "loss": loss}

        return compute_metrics

    def get_metric_task(self) -> MetricTask:
        raise ZooError("`model.metrics` does not apply to forecasts. Remove it.")

    def get_metric_inputs(self, outputs: BatchOutputs) -> MetricInputs:
        raise NotImplementedError  # `get_metric_task` refuses all extra metrics


def compute_pinball_losses(quantiles: np.ndarray, targets: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return twice the pinball loss of each target, averaged over `levels`, the last axis of `quantiles`."""
    errors = targets[..., None] - quantiles
    return 2 * (errors * (levels - (errors < 0))).mean(-1)


def compute_seasonal_naive(history: np.ndarray, season: int, horizon: int) -> np.ndarray:
    """Return the latest value at the same phase of the season, or else the latest value: (samples, horizon)."""

    def get_latest(values: np.ndarray) -> np.ndarray:
        newest_first = values[:, ::-1]
        return np.take_along_axis(newest_first, np.isnan(newest_first).argmin(1)[:, None], 1)[:, 0]

    cycles = history[:, history.shape[1] % season :].reshape(len(history), -1, season)
    profile = get_latest(cycles)
    return np.where(np.isnan(profile), get_latest(history)[:, None], profile)[:, np.arange(horizon) % season]
