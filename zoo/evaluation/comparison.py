"""Comparison of several models on the same samples."""

import time
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
import torch

from zoo.batching import BatchLoader
from zoo.errors import ZooError
from zoo.evaluation.confidence_intervals import compute_paired_interval, format_interval
from zoo.evaluation.result import EvaluationResult
from zoo.objectives.base import get_sample_weights
from zoo.utils.formatting import format_number

MAX_OVERLAP_FRACTION = 0.05  # of samples that occur in training; up to this, they are excluded as duplicates
LATENCY_SAMPLE_COUNT = 15


@dataclass
class ComparisonResult:
    """The models from best to worst, and whether their differences are statistically significant."""

    rows: list[dict[str, Any]]
    table: list[list[str]]  # a header, and `rows` formatted for printing
    conclusions: list[str]


def compare_evaluations(evaluations: list[EvaluationResult], names: list[str], metric: str | None) -> ComparisonResult:
    """Rank the models by `metric`, and compare each with the best by a paired bootstrap."""
    first = evaluations[0]
    metric = metric or first.metric
    _validate_comparable(evaluations, names, metric)
    is_unseen = ~np.any([evaluation.is_in_train for evaluation in evaluations], 0)
    sample_count = int(is_unseen.sum())
    groups = None if first.groups is None else first.groups[is_unseen]
    scorers = [evaluation.build_subset_scorer(is_unseen) for evaluation in evaluations]
    scores = [scorer(np.ones(sample_count))[metric] for scorer in scorers]
    ranking = sorted(range(len(names)), key=scores.__getitem__, reverse=not first.objective.is_lower_better(metric))
    best = ranking[0]
    table = [[f"{sample_count:,} samples", metric, "difference", "95% interval", "parameters", "latency"]]
    rows, conclusions = [], []
    for index in ranking:
        name, score, difference = names[index], scores[index], scores[index] - scores[best]
        low = high = 0.0
        difference_cells = ["", ""]
        if index != best:
            low, high = compute_paired_interval(scorers[index], scorers[best], metric, sample_count, groups)
            low, high = (low, high) if first.can_resample else (np.nan, np.nan)
            conclusions.append(_format_significance(names[best], name, low, high))
            difference_cells = [format_number(difference), format_interval((low, high))]
        parameter_count = evaluations[index].model.parameter_count
        latency = _measure_latency(evaluations[index])
        rows.append(
            {"checkpoint": name, metric: score, "difference": difference}
            | {"difference_low": low, "difference_high": high, "parameters": parameter_count, "latency": latency}
        )
        cost_cells = [format_number(parameter_count), f"{1000 * latency:.2f} ms"]
        table.append([name, format_number(score), *difference_cells, *cost_cells])
    if sample_count < first.sample_count:
        conclusions.append(f"Left out: {first.sample_count - sample_count:,} samples that occur in training.")
    return ComparisonResult(rows, table, conclusions)


def _validate_comparable(evaluations: list[EvaluationResult], names: list[str], metric: str) -> None:
    """Raise ZooError unless all the models have `metric` and the same targets, and were not trained on the samples."""
    first = evaluations[0]
    if metric not in first.scores:
        raise ZooError(f"There is no metric {metric}. Set `metric` to one of {', '.join(first.scores)}.")
    for name, evaluation in zip(names, evaluations, strict=True):
        if evaluation.scores.keys() != first.scores.keys() or evaluation.target_columns != first.target_columns:
            raise ZooError(f"{name} and {names[0]} do not predict the same target.")
        weights, first_weights = (get_sample_weights(item.batch_outputs) for item in (evaluation, first))
        if not np.allclose(weights, first_weights, rtol=1e-4):
            raise ZooError(
                f"{name} and {names[0]} have different `data.sample_weight`, so their scores do not compare."
            )
        if (overlap_count := evaluation.is_in_train.sum()) > MAX_OVERLAP_FRACTION * evaluation.sample_count:
            raise ZooError(
                f"{name} was trained on {overlap_count:,} of these {evaluation.sample_count:,} {first.split_name} "
                f"samples, which would bias the comparison.\nSet `data.{first.split_name}` to held-out data."
            )


def _format_significance(best_name: str, other_name: str, low: float, high: float) -> str:
    if low == high == 0:
        return f"There is no difference between {best_name} and {other_name}."
    if low > 0 or high < 0:
        return f"{best_name} is better than {other_name}. The difference is statistically significant."
    return f"The difference between {best_name} and {other_name} is not statistically significant."


@torch.no_grad()
def _measure_latency(evaluation: EvaluationResult) -> float:
    """Return the median time in seconds to predict one encoded sample on the CPU."""
    dataset = evaluation.dataset
    durations = []
    for batch in BatchLoader(dataset.subset(np.arange(LATENCY_SAMPLE_COUNT) % len(dataset)), 1):
        start = time.perf_counter()
        evaluation.model.predict_batch(batch, evaluation.options)
        durations.append(time.perf_counter() - start)
    return median(durations)
