"""Regression of one numeric target."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss, l1_loss, mse_loss

from zoo.objectives.base import BatchOutputs, LossOptions, Objective, Scorer
from zoo.objectives.extra_metrics import MetricInputs, MetricTask
from zoo.preprocessing import BatchIndexable, NumericTarget
from zoo.preprocessing.targets.conformal import ConformalIntervals, build_covariates

LOSS_FUNCTIONS: dict[str, Callable[..., Tensor]] = {"mse": mse_loss, "l1": l1_loss, "huber": huber_loss}
MAX_LOG_VALUE = 300  # exp(300) squared is still finite in float64


class RegressionObjective(Objective):
    """A loss on the standardized target, and error metrics in the target's original units."""

    target: NumericTarget
    baseline_name = "the training mean"
    metric_names: tuple[str, ...] = ("rmse", "mae", "r2", "loss")
    is_regression = supports_custom_loss = True

    def __init__(self, target: NumericTarget, options: LossOptions) -> None:
        super().__init__(target, options, output_count=1)
        options.validate_no_class_options("a number")
        self.loss_fn = LOSS_FUNCTIONS[options.regression_loss]
        if target.log_shift is not None:
            self.metric_names = ("rmsle", *self.metric_names)

    def compute_sample_losses(self, output: Tensor, targets: Tensor) -> Tensor:
        return self.loss_fn(output.squeeze(1), targets.float(), reduction="none")

    def _create_constants(self, device: torch.device) -> tuple[Tensor, ...]:
        """Return the target's mean, standard deviation and log shift as float64 tensors of shape (1,).

        The ONNX exporter rounds Python floats to float32, and drops the addition of a scalar near 0.
        Buffers would be cast to half precision with the module.
        """
        constants = [[self.target.mean], [self.target.std], [self.target.log_shift or 0.0]]
        return torch.tensor(constants, dtype=torch.float64, device=device).unbind()

    def postprocess_output(self, output: Tensor) -> Tensor:
        mean, std, shift = self._create_constants(output.device)
        values = output.double() * std + mean
        if self.target.log_shift is not None:
            return (values.clamp_max(MAX_LOG_VALUE).exp() - shift).clamp_min(0)
        return values.clamp_min(0) if self.target.max_value else values

    def average_predictions(self, predictions: Tensor) -> Tensor:
        mean, std, shift = self._create_constants(predictions.device)
        values = predictions if self.target.log_shift is None else (predictions + shift).log()
        return (values.mean(0) - mean) / std

    def decode_output(self, output: np.ndarray) -> np.ndarray:
        return self.postprocess_output(torch.from_numpy(output)).numpy()

    def _decode_pairs(self, outputs: BatchOutputs) -> np.ndarray:
        """Return the (prediction, target) pairs in original units: (2, samples)."""
        # Prefer the references: true half precision rounds the encoded targets.
        targets = outputs.get("reference", self.decode_output(outputs["target"])).astype(float)
        return np.stack([self.decode_output(outputs["output"])[:, 0], targets])

    def _standardize(self, values: np.ndarray) -> np.ndarray:
        return (self.target.transform_values(values) - self.target.mean) / self.target.std

    def fit_intervals(
        self, outputs: BatchOutputs, arrays: dict[str, BatchIndexable], rows: np.ndarray
    ) -> ConformalIntervals:
        predicted, targets = self.target.transform_values(self._decode_pairs(outputs))
        covariates = build_covariates(predicted, arrays, rows)
        return ConformalIntervals.fit(covariates, targets - predicted, outputs.get("weight"))

    def compute_eval_losses(self, outputs: BatchOutputs) -> np.ndarray:
        return self.loss_fn(*torch.from_numpy(self._standardize(self._decode_pairs(outputs))), reduction="none").numpy()

    def build_default_scorer(self, outputs: BatchOutputs) -> Scorer:
        predicted, targets = pairs = self._decode_pairs(outputs)
        errors = predicted - targets
        standardized_errors = np.subtract(*self._standardize(pairs))
        shifted = targets - targets[0]  # avoids cancellation in the variance of large targets
        losses = self.compute_eval_losses(outputs)
        terms = np.stack([errors**2, abs(errors), shifted, shifted**2, standardized_errors**2, losses])

        def compute_metrics(counts: np.ndarray) -> dict[str, float]:
            mse, mae, mean, mean_square, standardized_mse, loss = (terms @ counts / counts.sum()).tolist()
            variance = mean_square - mean**2
            metrics = {
                "rmsle": standardized_mse**0.5 * self.target.std,
                "rmse": mse**0.5,
                "mae": mae,
                "r2": 1 - mse / variance if variance > 0 else float("nan"),
                "loss": loss,
            }
            return {name: score for name, score in metrics.items() if name in self.metric_names}

        return compute_metrics

    def get_baseline_outputs(self, outputs: BatchOutputs) -> BatchOutputs:
        return outputs | {"output": np.zeros_like(outputs["output"])}

    def get_metric_task(self) -> MetricTask:
        return MetricTask("regression")

    def get_metric_inputs(self, outputs: BatchOutputs) -> MetricInputs:
        predicted, targets = self._decode_pairs(outputs)
        return MetricInputs(predicted, predicted, targets)
