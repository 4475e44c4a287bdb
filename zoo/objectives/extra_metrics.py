"""The torchmetrics metrics that `model.metrics` adds.

Each is computed from all samples at once, so its value does not depend on the number of processes.
"""

import inspect
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from zoo.errors import ZooError
from zoo.utils import compat
from zoo.utils.formatting import format_suggestion

# A possibly untrusted checkpoint names its metrics, so those that download a model are excluded.
MODEL_BASED_METRICS = ("BERTScore", "InfoLM")
DECISION_DEFAULTS = {"top_k": 1, "threshold": 0.5}
DUMMY_SAMPLE_COUNT = 12
CAMEL_CASE_BOUNDARY = r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"


@dataclass(frozen=True)
class MetricTask:
    """The task, by its name in torchmetrics, and its number of classes or labels."""

    name: Literal["binary", "multiclass", "multilabel", "regression", "text"]
    output_count: int = 1


@dataclass(frozen=True)
class MetricInputs:
    """The inputs of a metric, with one row per sample."""

    output: np.ndarray  # probabilities, numbers or texts
    decisions: np.ndarray  # predicted classes or labels; otherwise the same as `output`
    targets: np.ndarray


class ExtraMetric:
    """A torchmetrics metric as a function from `MetricInputs` and sample counts to named scores."""

    def __init__(self, name: str, source: Any, init_args: dict[str, Any], task: MetricTask) -> None:
        """`source` is a metric class, or a metric, which is copied."""
        self.name = name
        is_instance = not isinstance(source, type)
        metric_class = type(source) if is_instance else source
        if is_instance:  # its decision rule, where it is not the default
            init_args = {
                key: value
                for key, default in DECISION_DEFAULTS.items()
                if (value := getattr(source, key, default)) != default
            }
        self.task = init_args.get("task", "multiclass" if "Multiclass" in metric_class.__name__ else task.name)
        parameters = {
            *inspect.signature(metric_class.__new__).parameters,
            *inspect.signature(metric_class.__init__).parameters,
        }
        defaults = {"task": self.task, "num_labels" if self.task == "multilabel" else "num_classes": task.output_count}
        accepted_defaults = {key: value for key, value in defaults.items() if key in parameters}
        init_args = accepted_defaults | init_args
        # Curve metrics, and those given their own decision rule, take probabilities.
        needs_probabilities = "thresholds" in parameters or "top_k" in init_args or "threshold" in init_args
        accepts_decisions = "threshold" in parameters or "classification" not in metric_class.__module__
        self.uses_decisions = accepts_decisions and not needs_probabilities
        try:
            self.metric = source.clone().cpu() if is_instance else metric_class(**init_args)
            compat.disable_metric_sync(self.metric)
            if task.name == "regression":  # float32 sums lose the variance of large targets
                self.metric.set_dtype(torch.float64)
            self.score_names = list(self._compute_scores(_create_dummy_inputs(task), np.arange(DUMMY_SAMPLE_COUNT)))
        except Exception as error:  # torchmetrics raises many exception types
            cause = " ".join(str(error).split())[:300]
            raise ZooError(f"`model.metrics`: {metric_class.__name__} cannot score this target: {cause}") from error
        self.is_lower_better = self.metric.higher_is_better is False

    def __call__(self, inputs: MetricInputs, counts: np.ndarray) -> dict[str, float]:
        if self.task == "text" and (counts != 1).any():  # too slow to bootstrap
            return dict.fromkeys(self.score_names, np.nan)
        try:
            return self._compute_scores(inputs, np.arange(len(counts)).repeat(counts.astype(int)))
        except ValueError:  # undefined for these samples, such as the correlation of a single sample
            return dict.fromkeys(self.score_names, np.nan)

    def _compute_scores(self, inputs: MetricInputs, rows: np.ndarray) -> dict[str, float]:
        predicted = (inputs.decisions if self.uses_decisions else inputs.output)[rows]
        targets = inputs.targets[rows]
        if self.task == "text":
            takes_reference_lists = "Sequence[collections.abc.Sequence" in str(inspect.signature(self.metric.update))
            arguments: Any = predicted.tolist(), (targets[:, None] if takes_reference_lists else targets).tolist()
        else:
            has_two_columns = self.task == "binary" and predicted.ndim == 2
            arguments = torch.tensor(predicted[:, 1] if has_two_columns else predicted), torch.tensor(targets)
        with warnings.catch_warnings(action="ignore"):
            self.metric.reset()
            self.metric.update(*arguments)
            result = self.metric.compute()
        if isinstance(result, tuple):  # a score, then its threshold or p-value
            result = result[0]
        scores = result if isinstance(result, dict) else {"": result}
        if any(score.numel() != 1 for score in scores.values()):
            raise TypeError("it returns several values, but a score must be a scalar")
        return {f"{self.name}_{key}".rstrip("_"): float(score) for key, score in scores.items()}


def build_extra_metrics(spec: object, task: MetricTask, reserved_names: Sequence[str]) -> list[ExtraMetric]:
    """Build the metrics in `spec`, the value of `model.metrics`. Raise ZooError for an unknown or duplicate name."""
    from torchmetrics import classification, clustering, nominal, regression, text

    metric_classes = {
        class_name: getattr(module, class_name)
        for module in (classification, regression, text, nominal, clustering)
        for class_name in module.__all__
        if class_name not in MODEL_BASED_METRICS
    }
    metrics: list[ExtraMetric] = []
    for name, source, init_args in _iter_metric_specs(spec):
        if not isinstance(source, str):
            class_name = (source if isinstance(source, type) else type(source)).__name__
        elif (class_name := source.rpartition(".")[2]) in metric_classes:
            source = metric_classes[class_name]
        else:
            raise ZooError(
                f"`model.metrics`: torchmetrics has no {class_name} for classes, numbers or texts."
                f"{format_suggestion(class_name, metric_classes)}"
            )
        name = name or re.sub(CAMEL_CASE_BOUNDARY, "_", class_name).lower()
        if name in (*reserved_names, *(metric.name for metric in metrics)):
            raise ZooError(
                f"`model.metrics`: a metric named {name} exists already. Give this one another name: "
                f"`model.metrics={{my_{name}: {class_name}}}`"
            )
        metrics.append(ExtraMetric(name, source, init_args, task))
    return metrics


def _iter_metric_specs(spec: object, name: str = "") -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Yield each metric's custom name (or ""), class path, class or object, and constructor arguments."""
    from torchmetrics import Metric

    if isinstance(spec, str):
        yield from ((name, class_path.strip(), {}) for class_path in spec.split(","))
    elif isinstance(spec, list | tuple):
        for item in spec:
            yield from _iter_metric_specs(item, name)
    elif isinstance(spec, dict) and "class_path" in spec:
        yield name, spec["class_path"], dict(spec.get("init_args") or {})
    elif isinstance(spec, dict):
        for key, item in spec.items():
            yield from _iter_metric_specs(item, key)
    elif isinstance(spec, Metric) or (isinstance(spec, type) and issubclass(spec, Metric)):
        yield name, spec, {}
    else:
        raise ZooError(f"`model.metrics` takes torchmetrics metrics, their classes or their names, not {spec!r}.")


def _create_dummy_inputs(task: MetricTask) -> MetricInputs:
    """Return synthetic inputs, to validate a metric before training and to find the names of its scores."""
    rows = np.arange(DUMMY_SAMPLE_COUNT)
    if task.name == "text":
        texts = np.array(["one two three four five"] * DUMMY_SAMPLE_COUNT, object)
        return MetricInputs(texts, texts, texts)
    if task.name == "regression":
        return MetricInputs(rows + 1.5, rows + 1.5, rows + 1.0)
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.ones(task.output_count), DUMMY_SAMPLE_COUNT)
    if task.name == "multilabel":
        return MetricInputs(probabilities, (probabilities > 0.5).astype(int), rng.integers(2, size=probabilities.shape))
    return MetricInputs(probabilities, probabilities.argmax(1), rows % task.output_count)
