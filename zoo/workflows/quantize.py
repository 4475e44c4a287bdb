"""`zoo export --quantize int8`: selecting what to quantize, and measuring the loss on validation data."""

import shutil
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from zoo.artifacts.checkpoints import Checkpoint
from zoo.artifacts.export_metadata import build_export_metadata
from zoo.config.overrides import ConfigOverrides
from zoo.deploy.export_directory import write_graphs
from zoo.deploy.model_card import QuantizationReport
from zoo.deploy.quantization import has_integer_products, quantize_graph
from zoo.errors import ZooError
from zoo.evaluation import EvaluationResult
from zoo.evaluation.confidence_intervals import compute_paired_interval
from zoo.inference import TrainedModel
from zoo.inference.trained_model import restore_export
from zoo.preprocessing import PredictionOptions
from zoo.utils.formatting import format_count, format_number, format_scores
from zoo.utils.log import discard_message, log_info, redirect_logs
from zoo.workflows.export_evaluator import ExportEvaluator

PROBE_SAMPLE_COUNT, SINGLE_SAMPLE_COUNT = 128, 32
MAX_MEAN_DEVIATION = 0.01  # from the float32 graph, in probability or in standard deviations of the target
MAX_BATCH_DEVIATION = 1e-5  # between an input's predictions alone and in a batch
MIN_SAVED_FRACTION = 0.1  # of the weights' bytes


class Quantizer:
    """Quantizes a checkpoint's ONNX graphs. It reads the validation data on creation, before any tracing."""

    def __init__(self, overrides: ConfigOverrides, path: Path, checkpoint: Checkpoint, tolerance: float) -> None:
        self.tolerance = tolerance
        # A head that was refitted on the validation rows is scored as it was before, as in `zoo validate`.
        has_own_val = checkpoint["datamodule_hyper_parameters"].get("val") or overrides.options.get("data.val")
        refit = None if has_own_val or "members" in checkpoint["zoo"] else checkpoint["zoo"].get("refit")
        self.holdout_head = refit["holdout_head"] if refit else None
        if refit:
            checkpoint = checkpoint | {"zoo": checkpoint["zoo"] | {"refit": None}}
        self.metadata = build_export_metadata(checkpoint, name="", parameter_count=1)
        self.evaluator = ExportEvaluator(_select_data_settings(overrides), path, path, self.metadata)
        with redirect_logs(discard_message):  # the messages would describe out-of-fold or backtest predictions
            prepared, is_seen = self.evaluator.prepare_data("validate")
        self.prepared = replace(
            prepared, backtest=None, datasets={"val": replace(prepared.datasets["val"], folds=None)}
        )
        self.seen_count = int(is_seen.sum())

    def quantize_export(self, model: TrainedModel, directory: Path) -> QuantizationReport:
        """Replace the graphs in `directory`. Raise ZooError if that saves nothing, or loses more than the tolerance."""
        original_size = _get_graph_size(directory)
        with TemporaryDirectory(dir=directory) as temporary:
            float_directory, int8_directory = Path(temporary, "float32"), Path(temporary, "int8")
            float_directory.mkdir()
            int8_directory.mkdir()
            self._write_scored_graphs(model, directory, float_directory)
            quantize_activations = self._can_quantize_activations(float_directory, int8_directory)
            before = self._score_graphs(float_directory)
            if quantize_activations:
                after = self._score_graphs(int8_directory)
                quantize_activations = _compute_loss(before, after) <= self.tolerance
            if not quantize_activations:
                _quantize_graphs(float_directory, int8_directory, quantize_activations=False)
                after = self._score_graphs(int8_directory)
        _quantize_graphs(directory, directory, quantize_activations)
        loss = _compute_loss(before, after)
        report = {
            "Quantized": "the weights, and the activations of linear layers" if quantize_activations else "the weights",
            "Size": f"{original_size / 1e6:,.2f} MB in float32, {_get_graph_size(directory) / 1e6:,.2f} MB in int8",
            "Data": self._describe_data(before.sample_count),
            "float32": format_scores(before.scores),
            "int8": format_scores(after.scores),
            "Loss": _describe_loss(before, after),
        }
        for topic, text in report.items():
            log_info(topic, text)
        if not loss <= self.tolerance:  # also if it is NaN
            raise ZooError(
                f"`quantize=int8` changes {before.metric} from {format_number(before.scores[before.metric])} to "
                f"{format_number(after.scores[before.metric])} on {format_count(before.sample_count, 'sample')}. "
                f"That loss of {loss:.2f} is above `tolerance={self.tolerance:g}`, so nothing was written.\n"
                "Raise `tolerance`, measure on more data with `data.val`, or remove `quantize`."
            )
        return report

    def _write_scored_graphs(self, model: TrainedModel, source: Path, destination: Path) -> None:
        """Write the float32 graphs to score: those in `source`, unless `holdout_head` replaces their head."""
        if not self.holdout_head:
            for path in source.glob("*.onnx"):
                shutil.copy(path, destination)
            return
        head = model.network.head
        refitted_head = deepcopy(head.state_dict())
        head.load_state_dict(self.holdout_head)
        with redirect_logs(discard_message):
            write_graphs(model, "onnx", destination)
        head.load_state_dict(refitted_head)

    def _can_quantize_activations(self, source: Path, destination: Path) -> bool:
        """Return whether int8 arithmetic keeps the predictions close to float32's, and independent of their batch.

        If so, `destination` holds that graph. This reads no targets, so it cannot favor a chance gain in the score.
        """
        if self.prepared.data_spec.target.is_generative:  # one changed token changes the rest of a text
            return False
        _quantize_graphs(source, destination, quantize_activations=True)
        if not has_integer_products(destination / "model.onnx"):
            return False
        expected = self._predict_probe(restore_export(source, self.metadata))
        model = restore_export(destination, self.metadata)
        batched, single = self._predict_probe(model), self._predict_probe(model, SINGLE_SAMPLE_COUNT, batch_size=1)
        is_close = abs(batched - expected).max(1).mean() <= MAX_MEAN_DEVIATION
        return is_close and abs(single - batched[: len(single)]).max() <= MAX_BATCH_DEVIATION

    def _predict_probe(
        self, model: TrainedModel, sample_count: int = PROBE_SAMPLE_COUNT, batch_size: int | None = None
    ) -> np.ndarray:
        """Return the standardized predictions, (samples, outputs), for a fixed sample of the validation inputs."""
        dataset = self.prepared.datasets["val"]
        rows = np.random.default_rng(0).permutation(dataset.row_indices)[:sample_count]
        outputs = model.create_prediction_loop(PredictionOptions(), batch_size).compute_outputs(dataset.inputs, rows)
        return model.data_spec.target.standardize_output(outputs).reshape(len(rows), -1)

    def _score_graphs(self, directory: Path) -> EvaluationResult:
        return self.evaluator.score_model(restore_export(directory, self.metadata), self.prepared, PredictionOptions())

    def _describe_data(self, sample_count: int) -> str:
        description = format_count(sample_count, "validation sample")
        if self.holdout_head:
            description += ", scored with the head from before it was refitted on them"
        if self.seen_count:
            description += (
                f". The weights were fitted on {self.seen_count:,} of them or on duplicates, so both scores are "
                "optimistic, and only their difference is informative"
            )
        return description


def _select_data_settings(overrides: ConfigOverrides) -> ConfigOverrides:
    """Return `overrides` without the settings of the model and the trainer."""
    layers = [
        layer._replace(values={key: value for key, value in layer.values.items() if key.partition(".")[0] == "data"})
        for layer in overrides.layers
    ]
    return replace(overrides, layers=layers)


def _get_graph_size(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.glob("*.onnx"))


def _quantize_graphs(source: Path, destination: Path, quantize_activations: bool) -> None:
    """Write the graphs of `source` to `destination`. Raise ZooError if they do not shrink by MIN_SAVED_FRACTION."""
    sizes = [
        quantize_graph(path, destination / path.name, quantize_activations) for path in list(source.glob("*.onnx"))
    ]
    before, after = np.sum(sizes, 0)
    if after > (1 - MIN_SAVED_FRACTION) * before:
        raise ZooError(
            f"`quantize=int8` gains nothing for this model: it saves {1 - after / before:.0%} of its "
            f"{before / 1e6:,.2f} MB of weights. The others are in small layers, lookup tables or trees, which need "
            "their precision. Remove `quantize`."
        )


def _get_loss_unit(result: EvaluationResult) -> tuple[float, str]:
    """Return the factor that converts a change of the main metric to a loss, and the unit of that loss."""
    if result.objective.is_lower_better(result.metric):
        return 100 / max(result.scores[result.metric], 1e-30), "percent"
    return -1 if result.target.is_generative else -100, "points"  # text metrics are from 0 to 100


def _compute_loss(before: EvaluationResult, after: EvaluationResult) -> float:
    """Return the loss in the main metric, rounded so that one error in 100 samples is exactly one point."""
    return round(_get_loss_unit(before)[0] * (after.scores[before.metric] - before.scores[before.metric]), 9)


def _describe_loss(before: EvaluationResult, after: EvaluationResult) -> str:
    """Return the loss with its unit and its confidence interval, from a paired bootstrap."""
    factor, unit = _get_loss_unit(before)
    first, second = (result.objective.build_scorer(result.batch_outputs) for result in (after, before))
    interval = compute_paired_interval(first, second, before.metric, before.sample_count, before.groups)
    low, high = sorted(factor * bound for bound in interval)
    loss = _compute_loss(before, after)
    return f"{loss:z.2f} {unit} of {before.metric}, with a 95% confidence interval of {low:z.2f} to {high:z.2f}"
