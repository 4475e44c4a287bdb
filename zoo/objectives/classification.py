"""Binary and multiclass classification."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from zoo.objectives.base import BatchOutputs, Scorer, get_sample_weights
from zoo.objectives.calibration import CalibratedObjective
from zoo.objectives.class_metrics import build_auroc_scorer, compute_mean_ratio
from zoo.objectives.extra_metrics import MetricTask
from zoo.preprocessing import ClassTarget

MAX_CONFUSION_CLASSES = 120


class ClassificationObjective(CalibratedObjective):
    """Softmax cross-entropy and classification metrics."""

    target: ClassTarget
    supports_custom_loss = True
    baseline_name = "the most frequent class"
    metric_names = ("accuracy", "balanced_accuracy", "macro_f1", "auroc", "loss")

    def compute_class_weights(self) -> Tensor | None:
        if (option := self.options.class_weights) is None:
            return None
        counts = torch.tensor(self.target.effective_counts, dtype=torch.float32)
        weights = 1 / counts.where(counts > 0, 1) if option == "balanced" else self.parse_class_weights(option)
        # A mean of 1 over the training samples keeps the effective learning rate.
        return weights * counts.sum() / (weights * counts).sum()

    def compute_sample_losses(self, output: Tensor, targets: Tensor) -> Tensor:
        # `targets` is (batch,), or (batch, classes) after mixup.
        smoothing = self.options.label_smoothing
        losses = cross_entropy(output, targets, self.class_weights, reduction="none", label_smoothing=smoothing)
        if self.options.focal_gamma:
            losses = losses * self.compute_focal_factor(cross_entropy(output, targets, reduction="none"))
        return losses

    def apply_activation(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def average_predictions(self, predictions: Tensor) -> Tensor:
        return predictions.mean(0).clamp_min(1e-30).log()

    def get_target_indicators(self, outputs: BatchOutputs) -> np.ndarray:
        return outputs["target"][:, None] == np.arange(self.output_count)

    def predict_classes(self, outputs: BatchOutputs) -> np.ndarray:
        """Return each sample's predicted class index."""
        return np.concatenate([self.apply_decision_rule(chunk["output"]) for chunk in self.iter_chunks(outputs)])

    def compute_target_ranks(self, outputs: BatchOutputs) -> np.ndarray:
        """Return the number of classes that score higher than each sample's target."""
        logits = outputs["output"]
        return (logits > np.take_along_axis(logits, outputs["target"][:, None], 1)).sum(1)

    def compute_eval_losses(self, outputs: BatchOutputs) -> np.ndarray:
        losses = [
            cross_entropy(self.scale_logits(chunk["output"]), torch.from_numpy(chunk["target"]), reduction="none")
            for chunk in self.iter_chunks(outputs)
        ]
        return torch.cat(losses).numpy()

    def compute_class_counts(self, outputs: BatchOutputs) -> np.ndarray:
        targets, predicted = outputs["target"], self.predict_classes(outputs)
        weights = get_sample_weights(outputs)
        groups = (targets, weights * (targets == predicted)), (predicted, weights), (targets, weights)
        return np.stack([np.bincount(classes, values, self.output_count) for classes, values in groups])

    def build_default_scorer(self, outputs: BatchOutputs) -> Scorer:
        targets, predicted = outputs["target"], self.predict_classes(outputs)
        losses = self.compute_eval_losses(outputs)
        compute_auroc = build_auroc_scorer(*self.get_auroc_inputs(outputs), get_sample_weights(outputs))

        def compute_metrics(counts: np.ndarray) -> dict[str, float]:
            support = np.bincount(targets, counts, self.output_count)
            true_positives = np.bincount(targets, counts * (predicted == targets), self.output_count)
            predicted_positives = np.bincount(predicted, counts, self.output_count)
            return {
                "accuracy": float(true_positives.sum() / counts.sum()),
                "balanced_accuracy": compute_mean_ratio(true_positives, support),
                "macro_f1": compute_mean_ratio(2 * true_positives, support + predicted_positives),
                "auroc": compute_auroc(counts),
                "loss": float(np.average(losses, weights=counts)),
            }

        return compute_metrics

    def compute_confusion_matrix(self, outputs: BatchOutputs) -> tuple[np.ndarray, list[str]]:
        """Return the counts, (true, predicted), and the names of the MAX_CONFUSION_CLASSES classes with most errors."""
        targets, predicted = outputs["target"], self.predict_classes(outputs)
        is_error = targets != predicted
        error_counts = np.bincount(np.append(targets[is_error], predicted[is_error]), minlength=self.output_count)
        classes = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_CONFUSION_CLASSES])
        is_included = np.isin(targets, classes) & np.isin(predicted, classes)
        matrix = np.zeros((len(classes), len(classes)), np.int64)
        np.add.at(matrix, (classes.searchsorted(targets[is_included]), classes.searchsorted(predicted[is_included])), 1)
        return matrix, [self.target.names[index] for index in classes]

    def decode_targets(self, outputs: BatchOutputs) -> list:
        return [self.target.names[index] for index in outputs["target"]]

    def compute_prior_logits(self) -> np.ndarray:
        # With `model.init_from`, a class may have no training samples.
        counts = np.array(self.target.effective_counts)
        return np.log(np.where(counts > 0, counts, 0.5)) * self.temperature.item()

    def get_metric_task(self) -> MetricTask:
        return MetricTask("binary" if self.output_count == 2 else "multiclass", self.output_count)
