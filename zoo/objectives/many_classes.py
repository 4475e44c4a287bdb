"""Objectives for more than MAX_STORED_LOGITS classes or labels, which keep only a summary of each sample's logits.

Predictions are exact. Losses are approximated from a histogram of the logits, because the temperature is fitted
only after the last validation batch. AUROC covers a fixed subset of the classes.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from zoo.errors import ZooError
from zoo.objectives.base import BatchOutputs, ForwardFn, LossOptions, get_sample_weights, to_numpy
from zoo.objectives.calibration import CalibratedObjective, compute_platt_smoothing, iter_row_slices
from zoo.objectives.classification import ClassificationObjective
from zoo.objectives.extra_metrics import MetricTask
from zoo.objectives.multilabel import MultiLabelObjective
from zoo.preprocessing import CategoricalTarget

MAX_STORED_LOGITS = 1000  # per sample
AUROC_CLASS_COUNT = 500
BINS_PER_SIDE, BINS_PER_LOG_UNIT = 112, 16  # log-spaced on each side of zero, up to about ±270


def compute_logit_histograms(logits: Tensor, bin_count: int) -> np.ndarray:
    """Return the count, mean and standard deviation in each row's lowest `bin_count` bins: (rows, 3, bins)."""
    bin_indices = logits.abs().mul_(4).log1p_().mul_(BINS_PER_LOG_UNIT).copysign_(logits).nan_to_num_()
    bin_indices = bin_indices.add_(BINS_PER_SIDE).clamp_(0, bin_count - 1).long()

    def sum_by_bin(values: Tensor) -> Tensor:
        return values.new_zeros(len(values), bin_count).scatter_add_(1, bin_indices, values)

    counts = sum_by_bin(logits.new_ones(()).expand_as(logits))
    means = sum_by_bin(logits) / counts.clamp_min(1)
    variances = sum_by_bin(means.gather(1, bin_indices).sub_(logits).square_()) / counts.clamp_min(1)
    return torch.stack([counts, means, variances.sqrt()], 1).cpu().numpy()


def sum_over_histograms(histograms: np.ndarray, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Approximate each row's sum of `function` over its logits, by evaluating it at each bin's mean ± std."""
    sums = []
    for rows in iter_row_slices(len(histograms), histograms[0].size):
        counts, means, stds = torch.tensor(histograms[rows]).double().unbind(1)
        sums.append((counts * (function(means - stds) + function(means + stds))).sum(1) / 2)
    return torch.cat(sums)


def summarize_in_chunks(summarize: Callable[..., BatchOutputs], logits: Tensor, targets: Tensor) -> BatchOutputs:
    """Return the concatenated results of `summarize(logits, targets)` over chunks of rows."""
    # Preallocated: small results that outlive each chunk's large temporaries would fragment the heap.
    outputs: BatchOutputs = {}
    for rows in iter_row_slices(*logits.shape):
        for key, values in summarize(logits[rows].float(), targets[rows]).items():
            if key not in outputs:
                outputs[key] = np.empty((len(logits), *values.shape[1:]), values.dtype)
            outputs[key][rows] = values
    return outputs


def compute_softmax_numerators(logits: Tensor, temperature: float) -> Tensor:
    """Return exp(logits / temperature), for logits whose row maximum has been subtracted."""
    return (logits / temperature).clamp(-700, 700).exp()


class SummarizingObjective(CalibratedObjective):
    """An objective whose `evaluate_batch` returns a summary of the logits."""

    supports_custom_loss = False  # scoring it needs all the logits

    auroc_note_name: str

    def __init__(self, target: CategoricalTarget, options: LossOptions) -> None:
        super().__init__(target, options)
        # Evenly spaced in frequency rank, from the most frequent class to the least frequent.
        ranks = np.linspace(0, self.output_count - 1, AUROC_CLASS_COUNT).astype(int)
        self.auroc_indices = np.argsort(-np.array(target.counts), kind="stable").take(ranks)
        self.metric_notes = {self.auroc_note_name: f"{AUROC_CLASS_COUNT} of {self.output_count:,}"}

    @abstractmethod
    def summarize_logits(self, logits: Tensor, targets: Tensor) -> BatchOutputs:
        """Return the arrays that replace `logits`, (batch, classes), in the batch outputs."""

    def evaluate_batch(self, network: ForwardFn, inputs: Sequence[Tensor], targets: Tensor) -> BatchOutputs:
        return summarize_in_chunks(self.summarize_logits, network(*inputs), targets)

    def get_metric_task(self) -> MetricTask:
        raise ZooError(f"`model.metrics` supports at most {MAX_STORED_LOGITS:,} classes or labels. Remove it.")


class LargeClassificationObjective(SummarizingObjective, ClassificationObjective):
    """Classification where "output" holds the predicted class. Stored logits are relative to the row maximum."""

    auroc_note_name = "auroc_classes"

    def evaluate_batch(self, network: ForwardFn, inputs: Sequence[Tensor], targets: Tensor) -> BatchOutputs:
        self.target.predict_classes(np.empty((0, 2)), self.prediction_options)  # raises if a threshold is set
        return super().evaluate_batch(network, inputs, targets)

    def summarize_logits(self, logits: Tensor, targets: Tensor) -> BatchOutputs:
        max_logits, predicted = logits.max(1)
        logits = logits - max_logits[:, None]
        target_logits = logits.gather(1, targets[:, None])
        return {
            "output": to_numpy(predicted),
            "target": to_numpy(targets),
            "target_logit": to_numpy(target_logits[:, 0]),
            "rank": to_numpy((logits > target_logits).sum(1)),
            "auroc_logits": to_numpy(logits[:, self.auroc_indices]),
            "histogram": compute_logit_histograms(logits, BINS_PER_SIDE + 1),
        }

    def _compute_softmax_denominators(self, outputs: BatchOutputs) -> np.ndarray:
        temperature = self.temperature.item()
        return sum_over_histograms(outputs["histogram"], lambda x: compute_softmax_numerators(x, temperature)).numpy()

    def predict_classes(self, outputs: BatchOutputs) -> np.ndarray:
        return outputs["output"]

    def compute_target_ranks(self, outputs: BatchOutputs) -> np.ndarray:
        return outputs["rank"]

    def compute_eval_losses(self, outputs: BatchOutputs) -> np.ndarray:
        return np.log(self._compute_softmax_denominators(outputs)) - outputs["target_logit"] / self.temperature.item()

    def get_auroc_inputs(self, outputs: BatchOutputs) -> tuple[np.ndarray, np.ndarray]:
        probabilities = np.exp(outputs["auroc_logits"].astype(float) / self.temperature.item())
        probabilities /= self._compute_softmax_denominators(outputs)[:, None]
        return probabilities, outputs["target"][:, None] == self.auroc_indices

    def build_loss_derivative(self, outputs: BatchOutputs) -> Callable[[float], float]:
        histograms = outputs["histogram"]
        mean_logits = sum_over_histograms(histograms, lambda x: x) / self.output_count
        target_logits = torch.from_numpy(outputs["target_logit"]).double()
        target_logits = target_logits.lerp(mean_logits, compute_platt_smoothing(outputs))
        weights = torch.from_numpy(get_sample_weights(outputs))

        def compute_derivative(temperature: float) -> float:
            weighted_sums = sum_over_histograms(histograms, lambda x: x * compute_softmax_numerators(x, temperature))
            denominators = sum_over_histograms(histograms, lambda x: compute_softmax_numerators(x, temperature))
            return float((weighted_sums / denominators - target_logits) @ weights)

        return compute_derivative

    def get_baseline_outputs(self, outputs: BatchOutputs) -> BatchOutputs:
        logits, targets = self.compute_prior_logits(), outputs["target"]
        row_summary = self.summarize_logits(torch.from_numpy(logits)[None].float(), torch.tensor([0]))
        repeated = {key: values.repeat(len(targets), 0) for key, values in row_summary.items() if key != "rank"}
        return outputs | repeated | {"target": targets, "target_logit": logits[targets] - logits.max()}

    def format_predictions(self, outputs: BatchOutputs) -> dict[str, list]:
        return {
            "prediction": [self.target.names[index] for index in outputs["output"]],
            "confidence": (1 / self._compute_softmax_denominators(outputs)).tolist(),
        }


class LargeMultiLabelObjective(SummarizingObjective, MultiLabelObjective):
    """Multi-label classification where "output" and "target" hold one packed bit per label."""

    auroc_note_name = "auroc_labels"

    def summarize_logits(self, logits: Tensor, targets: Tensor) -> BatchOutputs:
        # Validation uses the threshold 0.5, a logit of 0, so fitting the temperature afterward changes no prediction.
        threshold = 0.5 if self.prediction_options.threshold is None else self.prediction_options.threshold
        predicted = logits >= torch.tensor(threshold).logit().item() * self.temperature
        return {
            "output": np.packbits(to_numpy(predicted), 1),
            "min_margin": to_numpy(logits.where(predicted, -logits).amin(1)),
            "target": np.packbits(to_numpy(targets), 1),
            "auroc_logits": to_numpy(logits[:, self.auroc_indices]),
            "auroc_targets": to_numpy(targets[:, self.auroc_indices]),
            # Negated for positive labels, so that a positive value is a misclassification.
            "histogram": compute_logit_histograms(logits.where(~targets, -logits), 2 * BINS_PER_SIDE),
        }

    def _unpack_bits(self, bits: np.ndarray) -> np.ndarray:
        return np.unpackbits(bits, 1, self.output_count).view(bool)

    def iter_decisions(self, outputs: BatchOutputs) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for chunk in self.iter_chunks(outputs):
            yield self._unpack_bits(chunk["output"]), self._unpack_bits(chunk["target"])

    def compute_eval_losses(self, outputs: BatchOutputs) -> np.ndarray:
        temperature = self.temperature.item()
        return (
            sum_over_histograms(outputs["histogram"], lambda x: softplus(x / temperature)).numpy() / self.output_count
        )

    def get_auroc_inputs(self, outputs: BatchOutputs) -> tuple[np.ndarray, np.ndarray]:
        return self.compute_probabilities(outputs["auroc_logits"]), outputs["auroc_targets"]

    def build_loss_derivative(self, outputs: BatchOutputs) -> Callable[[float], float]:
        error_rate = compute_platt_smoothing(outputs) / 2  # the smoothed target of every error logit
        weights = torch.from_numpy(get_sample_weights(outputs))
        return lambda temperature: float(
            sum_over_histograms(outputs["histogram"], lambda x: ((x / temperature).sigmoid() - error_rate) * x)
            @ weights
        )

    def get_baseline_outputs(self, outputs: BatchOutputs) -> BatchOutputs:
        def summarize_packed(logits: Tensor, bits: Tensor) -> BatchOutputs:
            return self.summarize_logits(logits, torch.from_numpy(self._unpack_bits(bits.numpy())).to(logits.device))

        prior_logits = torch.from_numpy(self.compute_prior_logits()).float().to(self.temperature.device)
        target_bits = torch.from_numpy(outputs["target"])
        return outputs | summarize_in_chunks(summarize_packed, prior_logits.expand(len(target_bits), -1), target_bits)

    def _join_labels(self, bits: np.ndarray) -> list[str]:
        slices = iter_row_slices(len(bits), self.output_count)
        return [text for rows in slices for text in self.target.join_labels(self._unpack_bits(bits[rows]))]

    def decode_targets(self, outputs: BatchOutputs) -> list:
        return self._join_labels(outputs["target"])

    def format_predictions(self, outputs: BatchOutputs) -> dict[str, list]:
        confidences = self.compute_probabilities(outputs["min_margin"])
        return {"prediction": self._join_labels(outputs["output"]), "confidence": confidences.tolist()}
