"""Multi-label classification."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce_with_logits

from zoo.objectives.base import BatchOutputs, Scorer, get_sample_weights
from zoo.objectives.calibration import CalibratedObjective
from zoo.objectives.class_metrics import build_auroc_scorer, compute_mean_ratio
from zoo.objectives.extra_metrics import MetricTask
from zoo.preprocessing import MultiLabelTarget


class SparseLabelMatrix:
    """A sparse boolean matrix, (samples, labels), that supports weighted sums of its rows."""

    def __init__(self, label_count: int) -> None:
        self.label_count = label_count
        self.chunks: list[tuple[np.ndarray, np.ndarray]] = []  # nonzero counts per row, and their label indices

    def append_rows(self, indicators: np.ndarray) -> None:
        label_indices = np.flatnonzero(indicators) % self.label_count
        self.chunks.append((indicators.sum(1), label_indices.astype(np.min_scalar_type(self.label_count))))

    def sum_weighted_rows(self, weights: np.ndarray) -> np.ndarray:
        """Return `weights @ matrix`: (labels,)."""
        totals = np.zeros(self.label_count)
        for row_sizes, label_indices in self.chunks:
            chunk_weights, weights = np.split(weights, [len(row_sizes)])
            totals += np.bincount(label_indices, chunk_weights.repeat(row_sizes), self.label_count)
        return totals


class MultiLabelObjective(CalibratedObjective):
    """Binary cross-entropy for each label, and multi-label metrics."""

    target: MultiLabelTarget
    supports_custom_loss = True
    baseline_name = "the labels that most samples have"
    metric_names = ("micro_f1", "macro_f1", "accuracy", "auroc", "loss")

    def compute_class_weights(self) -> Tensor | None:
        # The weights apply to each label's positives, as `pos_weight`.
        if self.options.class_weights == "balanced":
            counts = torch.tensor(self.target.effective_counts).clamp_min(1)
            return (self.target.sample_count - counts).clamp_min(1) / counts
        return self.parse_class_weights(self.options.class_weights) if self.options.class_weights else None

    def compute_sample_losses(self, output: Tensor, targets: Tensor) -> Tensor:
        targets = targets.float()  # (batch, labels)
        # `label_smoothing` is divided among the labels, as it is among the classes of a softmax.
        smoothed = targets.lerp(1 - targets, self.options.label_smoothing / max(2, self.output_count))
        losses = bce_with_logits(output, smoothed, pos_weight=self.class_weights, reduction="none")
        if self.options.focal_gamma:
            losses = losses * self.compute_focal_factor(bce_with_logits(output, targets, reduction="none"))
        return losses.mean(1)

    def apply_activation(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def average_predictions(self, predictions: Tensor) -> Tensor:
        mean = predictions.mean(0).clamp(1e-7, 1 - 1e-7)
        return mean.log() - (1 - mean).log()

    def get_target_indicators(self, outputs: BatchOutputs) -> np.ndarray:
        return outputs["target"]

    def iter_decisions(self, outputs: BatchOutputs) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the predicted and the target labels of each chunk, as booleans of shape (rows, labels)."""
        for chunk in self.iter_chunks(outputs):
            yield self.apply_decision_rule(chunk["output"]), chunk["target"]

    def compute_eval_losses(self, outputs: BatchOutputs) -> np.ndarray:
        losses = []
        for chunk in self.iter_chunks(outputs):
            targets = torch.from_numpy(chunk["target"]).double()
            losses.append(bce_with_logits(self.scale_logits(chunk["output"]), targets, reduction="none").mean(1))
        return torch.cat(losses).numpy()

    def compute_class_counts(self, outputs: BatchOutputs) -> np.ndarray:
        counts, weights = np.zeros((3, self.output_count)), get_sample_weights(outputs)
        for predicted, targets in self.iter_decisions(outputs):
            chunk_weights, weights = np.split(weights, [len(targets)])
            counts += [chunk_weights @ indicators for indicators in (predicted & targets, predicted, targets)]
        return counts

    def build_default_scorer(self, outputs: BatchOutputs) -> Scorer:
        losses = self.compute_eval_losses(outputs)
        compute_auroc = build_auroc_scorer(*self.get_auroc_inputs(outputs), get_sample_weights(outputs))
        true_positives, errors = SparseLabelMatrix(self.output_count), SparseLabelMatrix(self.output_count)
        for predicted, targets in self.iter_decisions(outputs):
            true_positives.append_rows(predicted & targets)
            errors.append_rows(predicted != targets)
        is_exact = np.concatenate([error_counts == 0 for error_counts, _ in errors.chunks])

        def compute_metrics(counts: np.ndarray) -> dict[str, float]:
            numerators = 2 * true_positives.sum_weighted_rows(counts)  # F1 = 2 TP / (2 TP + FP + FN)
            denominators = numerators + errors.sum_weighted_rows(counts)
            return {
                "micro_f1": compute_mean_ratio(numerators.sum(keepdims=True), denominators.sum(keepdims=True)),
                "macro_f1": compute_mean_ratio(numerators, denominators),
                "accuracy": float(np.average(is_exact, weights=counts)),
                "auroc": compute_auroc(counts),
                "loss": float(np.average(losses, weights=counts)),
            }

        return compute_metrics

    def decode_targets(self, outputs: BatchOutputs) -> list:
        return self.target.join_labels(outputs["target"])

    def compute_prior_logits(self) -> np.ndarray:
        frequencies = (np.array(self.target.effective_counts) + 0.5) / (self.target.sample_count + 1)
        return np.log(frequencies / (1 - frequencies)) * self.temperature.item()

    def get_metric_task(self) -> MetricTask:
        return MetricTask("multilabel", self.output_count)
