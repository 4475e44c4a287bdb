"""The base class of the objectives that predict probabilities, with temperature scaling."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from zoo.errors import ZooError
from zoo.objectives.base import BatchOutputs, LossOptions, Objective, get_sample_weights
from zoo.objectives.extra_metrics import MetricInputs
from zoo.preprocessing import CategoricalTarget
from zoo.preprocessing.targets.conformal import compute_effective_size
from zoo.utils.formatting import format_list

TEMPERATURE_RANGE = (0.05, 20.0)
BISECTION_STEPS = 14
LOGIT_CHUNK_SIZE = 2**20  # elements


class CalibratedObjective(Objective):
    """Divides the logits by a temperature, which is fitted on validation data and saved in the state_dict."""

    class_weights: Tensor | None

    def __init__(self, target: CategoricalTarget, options: LossOptions) -> None:
        super().__init__(target, options, len(target.names))
        self.temperature = nn.Buffer(torch.ones(()))
        self.register_buffer("class_weights", self.compute_class_weights(), persistent=False)

    @abstractmethod
    def compute_class_weights(self) -> Tensor | None:
        """Return the loss weights for `options.class_weights`: (classes,)."""

    @abstractmethod
    def apply_activation(self, logits: Tensor) -> Tensor:
        """Convert logits to probabilities."""

    @abstractmethod
    def get_target_indicators(self, outputs: BatchOutputs) -> np.ndarray:
        """Return the targets as booleans: (samples, classes)."""

    @abstractmethod
    def compute_class_counts(self, outputs: BatchOutputs) -> np.ndarray:
        """Return the weighted counts of true positives, predicted positives and actual positives: (3, classes)."""

    @abstractmethod
    def compute_prior_logits(self) -> np.ndarray:
        """Return the logits that predict the training data's class frequencies: (classes,)."""

    def get_baseline_outputs(self, outputs: BatchOutputs) -> BatchOutputs:
        return outputs | {"output": np.tile(self.compute_prior_logits(), (len(outputs["target"]), 1))}

    def copy_without_thresholds(self) -> Self:
        objective = super().copy_without_thresholds()
        objective.target = replace(self.target, thresholds={})
        return objective

    def get_auroc_inputs(self, outputs: BatchOutputs) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities and the target indicators of the classes that AUROC covers."""
        return self.compute_probabilities(outputs["output"]), self.get_target_indicators(outputs)

    def get_metric_inputs(self, outputs: BatchOutputs) -> MetricInputs:
        probabilities = self.compute_probabilities(outputs["output"])
        predicted = self.target.predict_classes(probabilities, self.prediction_options)
        return MetricInputs(probabilities, predicted.astype(int), outputs["target"].astype(int))

    def postprocess_output(self, output: Tensor) -> Tensor:
        return self.apply_activation(output / self.temperature)

    def decode_output(self, output: np.ndarray) -> np.ndarray:
        return self.compute_probabilities(output)

    def encode_predictions(self, predictions: np.ndarray) -> Tensor:
        return super().encode_predictions(predictions) * self.temperature.item()

    def scale_logits(self, logits: np.ndarray) -> Tensor:
        """Return `logits` divided by the temperature, in float64."""
        return torch.from_numpy(logits).double() / self.temperature.item()

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Return calibrated float64 probabilities with the shape of `logits`."""
        probabilities = np.empty(logits.shape)
        for rows in iter_row_slices(len(logits), self.output_count):
            probabilities[rows] = self.apply_activation(self.scale_logits(logits[rows])).numpy()
        return probabilities

    def apply_decision_rule(self, logits: np.ndarray) -> np.ndarray:
        """Return the predicted class indices or label indicators, under the current thresholds."""
        return self.target.predict_classes(self.compute_probabilities(logits), self.prediction_options)

    def iter_chunks(self, outputs: BatchOutputs) -> Iterator[BatchOutputs]:
        """Yield `outputs` in chunks of rows, to bound the memory of float64 copies."""
        for rows in iter_row_slices(len(outputs["output"]), self.output_count):
            yield {key: values[rows] for key, values in outputs.items()}

    def build_loss_derivative(self, outputs: BatchOutputs) -> Callable[[float], float]:
        """Return a function from a temperature to the log loss's derivative with respect to 1 / temperature."""
        outputs = outputs | {"weight": get_sample_weights(outputs)}
        smoothing = compute_platt_smoothing(outputs)

        def compute_derivative(chunk: BatchOutputs, temperature: float) -> float:
            logits = torch.from_numpy(chunk["output"]).float()
            targets = torch.from_numpy(self.get_target_indicators(chunk)).float()
            targets = targets.lerp(self.apply_activation(torch.zeros_like(logits[:1])), smoothing)  # toward uniform
            derivatives = (self.apply_activation(logits / temperature) - targets) * logits
            return float((derivatives * torch.from_numpy(chunk["weight"]).float()[:, None]).sum())

        return lambda temperature: sum(compute_derivative(chunk, temperature) for chunk in self.iter_chunks(outputs))

    def calibrate(self, outputs: BatchOutputs) -> None:
        """Fit the temperature that minimizes the log loss, by bisection on the loss's derivative."""
        compute_derivative = self.build_loss_derivative(outputs)
        low, high = TEMPERATURE_RANGE
        for _ in range(BISECTION_STEPS):
            middle = (low * high) ** 0.5
            is_overconfident = compute_derivative(middle) > 0
            low, high = (middle, high) if is_overconfident else (low, middle)
        self.temperature.fill_(middle)

    def parse_class_weights(self, weights_by_name: dict[str, float]) -> Tensor:
        """Return the weights in class order, with 1 for omitted classes. Raise ZooError for an unknown class."""
        names = self.target.names
        weights = {self.target.get_name(name): weight for name, weight in weights_by_name.items()}
        if unknown := set(weights) - set(names):
            raise ZooError(
                f"`model.class_weights` names {format_list(unknown)}, but the classes are {format_list(names)}."
            )
        return torch.tensor([float(weights.get(name, 1)) for name in names])

    def compute_focal_factor(self, cross_entropies: Tensor) -> Tensor:
        """Return (1 − p) ** focal_gamma, where p is the predicted probability of the target."""
        return (-torch.expm1(-cross_entropies)).clamp_min(1e-12) ** self.options.focal_gamma


def compute_platt_smoothing(outputs: BatchOutputs) -> float:
    """Return Platt's target smoothing, which prevents probabilities of 1 when a small validation set has no errors."""
    return 2 / (compute_effective_size(get_sample_weights(outputs)) + 2)


def iter_row_slices(row_count: int, column_count: int) -> Iterator[slice]:
    """Yield slices of rows that each hold about LOGIT_CHUNK_SIZE elements."""
    step = max(1, LOGIT_CHUNK_SIZE // column_count)
    return (slice(start, start + step) for start in range(0, row_count, step))
