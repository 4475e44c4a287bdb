"""The interface of all objectives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from zoo.errors import ZooError
from zoo.objectives.custom_loss import CUSTOM_LOSS_SCORE, CustomLoss
from zoo.objectives.extra_metrics import ExtraMetric, MetricInputs, MetricTask, build_extra_metrics
from zoo.preprocessing import BatchIndexable, PredictionOptions
from zoo.preprocessing.targets.conformal import ConformalIntervals
from zoo.preprocessing.targets.multi_numeric import MultiNumericIntervals

# Named arrays with one row per sample. Metrics are computed from all rows at once, never averaged over batches,
# so they do not depend on the batch size or the number of processes.
BatchOutputs = dict[str, np.ndarray]
Scorer = Callable[[np.ndarray], dict[str, float]]  # from each sample's count in a bootstrap resample to metrics
ForwardFn = Callable[..., Tensor]  # a network, possibly with bound keyword arguments
LOWER_IS_BETTER = {"loss", "rmse", "rmsle", "mae", "mase", "wql", CUSTOM_LOSS_SCORE}


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Return `tensor` as an array, with floats as float32 because NumPy has no bfloat16."""
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()


def get_sample_weights(outputs: BatchOutputs) -> np.ndarray:
    """Return the weight of each sample in `outputs`, with a mean of 1."""
    if "weight" not in outputs:
        return np.ones(len(outputs["output"]))
    weights = outputs["weight"].astype(float)
    return weights / weights.mean()


def apply_sample_weights(scorer: Scorer, outputs: BatchOutputs) -> Scorer:
    """Return `scorer` with its counts multiplied by the sample weights in `outputs`, if there are any."""
    if "weight" not in outputs:
        return scorer
    weights = get_sample_weights(outputs)
    return lambda counts: scorer(counts * weights)


@dataclass(frozen=True)
class LossOptions:
    """The model's options that configure the training loss."""

    label_smoothing: float = 0.0
    focal_gamma: float = 0.0
    class_weights: Literal["balanced"] | dict[str, float] | None = None
    regression_loss: Literal["mse", "l1", "huber"] = "mse"

    def validate_no_class_options(self, target_kind: str) -> None:
        """Raise ZooError if an option is set that applies only to classes and labels."""
        for name in ("focal_gamma", "class_weights"):
            if getattr(self, name):
                raise ZooError(f"`model.{name}` applies only to classes, but the target is {target_kind}. Remove it.")


class Objective(nn.Module, ABC):
    """The loss, metrics and decoding for one type of target."""

    metric_names: tuple[str, ...]  # the first is the main metric, which selects the best checkpoint
    baseline_name: str  # describes the baseline in reports
    is_regression: ClassVar[bool] = False
    supports_custom_loss: ClassVar[bool] = False

    def __init__(self, target: Any, options: LossOptions, output_count: int) -> None:
        super().__init__()
        self.target, self.options = target, options
        self.output_count = output_count  # the width of the network's head
        self.prediction_options = PredictionOptions()  # used for evaluation
        self.metric_notes: dict[str, str] = {}  # reported with the metrics, such as the BLEU signature
        self.extra_metrics: list[ExtraMetric] = []
        self.custom_loss: CustomLoss | None = None

    # Training

    def compute_sample_losses(self, output: Tensor, targets: Tensor) -> Tensor:
        """Return each sample's training loss: (batch,). Not defined for generation."""
        raise NotImplementedError

    def compute_loss(self, network: ForwardFn, inputs: Sequence[Tensor], targets: Tensor) -> Tensor:
        """Return the mean training loss of a batch."""
        return self.compute_sample_losses(network(*inputs).float(), targets).mean()

    def compute_weighted_loss(
        self, network: ForwardFn, inputs: Sequence[Tensor], targets: Tensor, weights: Tensor | None
    ) -> Tensor:
        """Return `compute_loss` with sample `weights`, if there are any.

        They are normalized over the training set and not over the batch, so the gradient is unbiased and does not
        depend on how a batch is sharded.
        """
        if weights is None:
            return self.compute_loss(network, inputs, targets)
        return (self.compute_sample_losses(network(*inputs).float(), targets) * weights).mean()

    def set_custom_loss(self, loss: Any) -> None:
        """Train with `loss`, the value of `model.loss`, and add it to the metrics."""
        if not self.supports_custom_loss:
            raise ZooError(f"`model.loss` does not apply to this model, which predicts {self.target}.")
        if self.options.focal_gamma or self.options.class_weights or self.options.regression_loss != "mse":
            raise ZooError(
                "`model.loss` replaces `model.focal_gamma`, `model.class_weights` and `model.regression_loss`."
            )
        self.custom_loss = CustomLoss(loss, self.target, self.output_count)
        self.compute_sample_losses = self.custom_loss  # type: ignore[method-assign]
        self.metric_names += (CUSTOM_LOSS_SCORE,)

    def calibrate(self, outputs: BatchOutputs) -> None:
        """Fit the calibration parameters, if there are any, to validation outputs."""

    def fit_intervals(
        self, outputs: BatchOutputs, arrays: dict[str, BatchIndexable], rows: np.ndarray
    ) -> ConformalIntervals | MultiNumericIntervals | None:
        """Fit prediction intervals to the `outputs` for these validation `rows` of `arrays`. Regression only."""
        return None

    # Prediction

    def postprocess_output(self, output: Tensor) -> Tensor:
        """Convert the network's output to probabilities, or to the target's original units."""
        return output

    def average_predictions(self, predictions: Tensor) -> Tensor:
        """Return the raw output that represents the mean of postprocessed `predictions`, (models, batch, outputs)."""
        raise NotImplementedError

    def decode_output(self, output: np.ndarray) -> np.ndarray:
        """Convert an array of raw outputs as `postprocess_output` converts a tensor, in float64."""
        return output

    def encode_predictions(self, predictions: np.ndarray) -> Tensor:
        """Return the raw outputs that `decode_output` converts to `predictions`."""
        return self.average_predictions(torch.from_numpy(predictions)[None]).float()

    def predict(self, network: ForwardFn, inputs: Sequence[Tensor], options: PredictionOptions) -> np.ndarray:
        """Return a batch's probabilities, numbers in the target's original units, or texts."""
        return self.decode_output(to_numpy(network(*inputs)))

    # Evaluation

    def evaluate_batch(self, network: ForwardFn, inputs: Sequence[Tensor], targets: Tensor) -> BatchOutputs:
        """Run the network on a batch, and return the arrays that `compute_scores` needs."""
        return {"output": to_numpy(network(*inputs)), "target": to_numpy(targets)}

    def format_predictions(self, outputs: BatchOutputs) -> dict[str, list]:
        """Return the prediction columns for evaluated samples."""
        return self.target.get_predictions(self.decode_output(outputs["output"]), self.prediction_options)

    def decode_targets(self, outputs: BatchOutputs) -> list:
        """Return the targets in the format of the `prediction` column."""
        return outputs["reference"].tolist()

    @abstractmethod
    def get_baseline_outputs(self, outputs: BatchOutputs) -> BatchOutputs:
        """Return `outputs` with the predictions replaced by those of the baseline."""

    def copy_without_thresholds(self) -> Self:
        """Return a shallow copy with the default decision rule, for scoring the baseline."""
        objective = copy(self)
        objective.prediction_options = replace(self.prediction_options, threshold=None)
        return objective

    def compute_eval_losses(self, outputs: BatchOutputs) -> np.ndarray:
        """Return each sample's value of the metric `loss`. Not defined for generation."""
        raise NotImplementedError

    def compute_mean_loss(self, outputs: BatchOutputs) -> float:
        """Return the metric `loss` alone."""
        return float(np.average(self.compute_eval_losses(outputs), weights=outputs.get("weight")))

    def compute_relative_loss(self, outputs: BatchOutputs) -> float:
        """Return the loss of `outputs` divided by the baseline's, or 1 if that is undefined."""
        loss, baseline_loss = map(self.compute_mean_loss, (outputs, self.get_baseline_outputs(outputs)))
        return loss / baseline_loss if baseline_loss > 0 and np.isfinite(loss) else 1.0

    @abstractmethod
    def build_default_scorer(self, outputs: BatchOutputs) -> Scorer:
        """Return a scorer of the built-in metrics. Per-sample work happens once, not once per resample.

        It receives each sample's count multiplied by its weight in `get_sample_weights`.
        """

    def build_weighted_scorer(self, outputs: BatchOutputs) -> Scorer:
        """Return a scorer of the built-in metrics that applies the sample weights in `outputs`."""
        return apply_sample_weights(self.build_default_scorer(outputs), outputs)

    def build_scorer(self, outputs: BatchOutputs) -> Scorer:
        """Return a scorer of the built-in metrics and of those from `add_metrics`."""
        scorers = [self.build_weighted_scorer(outputs)]
        if self.custom_loss:
            scorers.append(apply_sample_weights(self.custom_loss.build_scorer(outputs), outputs))
        if self.extra_metrics:
            inputs = self.get_metric_inputs(outputs)
            scorers += [partial(metric, inputs) for metric in self.extra_metrics]
        return lambda counts: {name: score for scorer in scorers for name, score in scorer(counts).items()}

    def compute_scores(self, outputs: BatchOutputs) -> dict[str, float]:
        """Return the value of each metric in `metric_names`."""
        return self.build_scorer(outputs)(np.ones(len(outputs["output"])))

    def is_lower_better(self, name: str) -> bool:
        """Return whether lower values of the metric `name` are better."""
        extra_names = (metric.score_names for metric in self.extra_metrics if metric.is_lower_better)
        return name in LOWER_IS_BETTER.union(*extra_names)

    def add_metrics(self, spec: object) -> None:
        """Add the torchmetrics metrics that `spec`, the value of `model.metrics`, names."""
        self.extra_metrics = build_extra_metrics(spec, self.get_metric_task(), self.metric_names) if spec else []
        self.metric_names += tuple(name for metric in self.extra_metrics for name in metric.score_names)

    @abstractmethod
    def get_metric_task(self) -> MetricTask:
        """Return the task that torchmetrics metrics are configured for."""

    @abstractmethod
    def get_metric_inputs(self, outputs: BatchOutputs) -> MetricInputs:
        """Convert `outputs` to the inputs of torchmetrics metrics."""
