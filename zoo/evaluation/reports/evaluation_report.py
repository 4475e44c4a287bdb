"""report.html, which `test` and `validate` write, and the template variables of its sections."""

import csv
import math
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data.raw_dataset import RawDataset
from zoo.evaluation.forecast_result import ForecastResult
from zoo.evaluation.reports import charts
from zoo.evaluation.reports.forecasts import build_forecast_sections
from zoo.evaluation.reports.rendering import render_template
from zoo.evaluation.result import EvaluationResult
from zoo.evaluation.thresholds import PrecisionRecallCurve, estimate_precision_recall
from zoo.objectives import ClassificationObjective, MultiLabelObjective, MultiRegressionObjective
from zoo.utils.formatting import format_number

MAX_EXAMPLES = 12
MAX_CONFUSED_PAIRS = 8
MAX_PLOTTED_TARGETS = 12
REPORT_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
CALIBRATION_BIN_COUNT = 10
MAX_CLASSES_WITHOUT_HEATMAP = 20  # their confusion matrix fits the page without scrolling


def render_report(evaluation: EvaluationResult, metadata: dict[str, Any], history_path: Path | None) -> str:
    """Return the report's HTML. `metadata` describes the checkpoint, and `history_path` is the run's metrics.csv."""
    curves = _plot_learning_curves(history_path, evaluation.metric) if history_path and history_path.is_file() else []
    sections = _build_task_sections(evaluation)
    return render_template("report.html", evaluation=evaluation, metadata=metadata, curves=curves, **sections)


def _plot_learning_curves(history_path: Path, metric: str) -> list[bytes]:
    """Return charts of the loss and of `metric`, omitting one for which nothing was logged."""
    with history_path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))

    def plot_columns(label: str, columns: dict[str, str]) -> bytes | None:
        curves = {}
        for name, column in columns.items():
            if logged := [row for row in rows if row.get(column)]:
                curves[name] = [int(row["step"]) + 1.0 for row in logged], [float(row[column]) for row in logged]
        return charts.plot_curves("step", label, curves) if curves else None

    loss_chart = plot_columns("loss", {"validation": "val_loss", "training": "train_loss"})
    return list(filter(None, [loss_chart, plot_columns(metric, {"validation": f"val_{metric}"})]))


def _build_task_sections(evaluation: EvaluationResult) -> dict[str, Any]:
    """Return the variables of report.html for classification, multi-label, generation, forecasts or regression."""
    if isinstance(evaluation, ForecastResult):
        return build_forecast_sections(evaluation)
    match objective := evaluation.objective:
        case ClassificationObjective():
            return (
                _build_class_sections(evaluation, objective)
                | _build_multiclass_sections(evaluation, objective)
                | _build_threshold_section(evaluation, objective)
            )
        case MultiLabelObjective():
            probabilities, labels = objective.get_auroc_inputs(evaluation.batch_outputs)
            weights = None if evaluation.weights is None else evaluation.weights.repeat(labels.shape[1])
            calibration = _build_calibration_section(probabilities.ravel(), labels.ravel(), weights)
            return _build_class_sections(evaluation, objective) | calibration
        case MultiRegressionObjective():
            return _build_multi_target_sections(evaluation)
    return (_build_generation_sections if evaluation.target.is_generative else _build_regression_sections)(evaluation)


def build_example_cards(
    columns: dict[str, list], raw_dataset: RawDataset, samples: np.ndarray, score_name: str, scores: np.ndarray
) -> list[dict]:
    """Return a card for each of the indices `samples`, with its input, target, prediction and score."""
    location_names = list(takewhile(lambda name: not name.endswith("target"), columns))
    return [
        {
            "input": preview,
            "location": ", ".join(f"{name} {columns[name][sample]}".removeprefix("path ") for name in location_names),
            "target": _get_card_value(columns, "target", sample),
            "prediction": _get_card_value(columns, "prediction", sample),
            "score_name": score_name,
            "score": float(scores[sample]),
        }
        for sample, preview in zip(samples, raw_dataset.get_previews(samples), strict=True)
    ]


def _get_card_value(columns: dict[str, list], suffix: str, sample: int) -> Any:
    """Return a sample's value in the column `suffix` or, for several targets, a text with the value of each."""
    if suffix in columns:
        return columns[suffix][sample]
    names = [name.removesuffix("_target") for name in columns if name.endswith("_target")]
    return ", ".join(f"{name} {format_number(columns[f'{name}_{suffix}'][sample])}" for name in names)


def _build_error_cards(evaluation: EvaluationResult, score_name: str, scores: np.ndarray) -> list[dict]:
    samples = evaluation.error_indices[:MAX_EXAMPLES]
    cards = build_example_cards(evaluation.columns, evaluation.raw_dataset, samples, score_name, scores)
    explanations = map(evaluation.explanations.get, samples.tolist())
    return [card | {"explanation": explanation} for card, explanation in zip(cards, explanations, strict=True)]


def _build_class_sections(
    evaluation: EvaluationResult, objective: ClassificationObjective | MultiLabelObjective
) -> dict[str, Any]:
    """Return the per-class scores, lowest F1 first, and the most confident errors."""
    true_positives, predicted, support = objective.compute_class_counts(evaluation.batch_outputs)
    with np.errstate(invalid="ignore"):
        precision, recall = true_positives / predicted, true_positives / support
        f1 = 2 * true_positives / (predicted + support)
    names = objective.target.names
    class_scores = [
        {"name": names[i], "precision": precision[i], "recall": recall[i], "f1": f1[i], "support": round(support[i])}
        for i in np.argsort(f1, kind="stable")
        if predicted[i] + support[i]
    ]
    cards = _build_error_cards(evaluation, "confidence", evaluation.get_column("confidence"))
    return {"class_scores": class_scores, "examples": {"The most confident errors": cards}}


def _build_multiclass_sections(evaluation: EvaluationResult, objective: ClassificationObjective) -> dict[str, Any]:
    """Return the top-k accuracies, the confusion matrix and the calibration of the predicted class."""
    ranks = objective.compute_target_ranks(evaluation.batch_outputs)
    matrix, names = objective.compute_confusion_matrix(evaluation.batch_outputs)
    errors = matrix - np.diag(matrix.diagonal())
    pairs = zip(*np.unravel_index(np.argsort(-errors, None)[:MAX_CONFUSED_PAIRS], matrix.shape), strict=True)
    is_correct = evaluation.get_column("target") == evaluation.get_column("prediction")
    top_counts, weights = [k for k in (2, 3, 5) if k < objective.output_count], evaluation.weights
    return _build_calibration_section(np.array(evaluation.columns["confidence"]), is_correct, weights) | {
        "top_k_accuracies": {k: float(np.average(ranks < k, weights=weights)) for k in top_counts},
        "heatmap": charts.plot_confusion_matrix(matrix, names) if len(names) > MAX_CLASSES_WITHOUT_HEATMAP else None,
        "confusion_rows": list(zip(names, matrix.tolist(), strict=True)),
        "confused_pairs": [(names[i], names[j], int(errors[i, j])) for i, j in pairs if errors[i, j]],
    }


def _build_threshold_section(evaluation: EvaluationResult, objective: ClassificationObjective) -> dict[str, Any]:
    """Return precision and recall by threshold, for the class that has a threshold or else the rarer of two."""
    rule = objective.target.get_threshold_rule(evaluation.options)
    if not (rule or objective.output_count == 2):
        return {}
    index, current_threshold = rule or (int(np.argmin(objective.target.counts)), 0.5)
    probabilities, is_positive = (array[:, index] for array in objective.get_auroc_inputs(evaluation.batch_outputs))
    if not is_positive.any():
        return {}
    rows = []
    for threshold in sorted({*REPORT_THRESHOLDS, current_threshold}):
        is_flagged = probabilities >= threshold
        estimates = estimate_precision_recall(is_flagged, is_positive, weights=evaluation.weights).values()
        rows.append([threshold, int(is_flagged.sum()), *(score for score, _ in estimates)])
    name = objective.target.names[index]
    curve = PrecisionRecallCurve.from_predictions(probabilities, is_positive, weights=evaluation.weights)
    points = curve.recalls[1:].tolist(), curve.precisions[1:].tolist()
    chart = charts.plot_curves("recall", "precision", {name: points})
    return {"positive_class": name, "threshold_rows": rows, "precision_recall_chart": chart}


def _build_calibration_section(
    probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray | None
) -> dict[str, Any]:
    """Return the expected calibration error and the reliability diagram."""
    bins = np.minimum(probabilities * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    used_bins, counts = np.unique(bins, return_counts=True)
    totals = np.bincount(bins, weights)[used_bins]
    terms = (values if weights is None else values * weights for values in (probabilities, labels))
    means, frequencies = (np.bincount(bins, values)[used_bins] / totals for values in terms)
    return {
        "calibration_error": float(np.average(abs(means - frequencies), weights=totals)),
        "reliability_diagram": charts.plot_reliability_diagram(means, frequencies, counts),
    }


def _build_multi_target_sections(evaluation: EvaluationResult) -> dict[str, Any]:
    residual_charts = []
    for prefix in evaluation.target.column_prefixes[:MAX_PLOTTED_TARGETS]:
        names = f"{prefix}target", f"{prefix}prediction"
        targets, predictions = (np.array(evaluation.columns[name]) for name in names)
        residual_charts.append(charts.plot_scatter(*names, targets, predictions, slope=1))
    cards = _build_error_cards(evaluation, "loss", evaluation.objective.compute_eval_losses(evaluation.batch_outputs))
    return {"residual_charts": residual_charts, "examples": {"The largest errors": cards}}


def _build_regression_sections(evaluation: EvaluationResult) -> dict[str, Any]:
    targets, predictions = (np.array(evaluation.columns[key]) for key in ("target", "prediction"))
    errors = predictions - targets
    return {
        "residual_charts": [
            charts.plot_scatter("target", "prediction", targets, predictions, slope=1),
            charts.plot_scatter("prediction", "prediction − target", predictions, errors, slope=0),
        ],
        "examples": {"The largest errors": _build_error_cards(evaluation, "error", errors)},
    }


def _build_generation_sections(evaluation: EvaluationResult) -> dict[str, Any]:
    from sacrebleu import CHRF

    chrf = CHRF()
    columns, raw_dataset = evaluation.columns, evaluation.raw_dataset
    pairs = zip(columns["prediction"], columns["target"], strict=True)
    scores = np.array([chrf.sentence_score(prediction, [target]).score for prediction, target in pairs])
    ranking = scores.argsort(kind="stable")
    count = min(MAX_EXAMPLES // 2, math.ceil(len(scores) / 2))
    worst = build_example_cards(columns, raw_dataset, ranking[:count], "chrF", scores)
    best = build_example_cards(columns, raw_dataset, ranking[::-1][:count], "chrF", scores)
    return {"examples": {"The worst outputs": worst, "The best outputs": best}}
