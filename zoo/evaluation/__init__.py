"""Scores with confidence intervals and baselines, decision thresholds, model comparison, and reports."""

from zoo.evaluation.reports.evaluation_report import render_report
from zoo.evaluation.result import EvaluationResult

__all__ = ["EvaluationResult", "render_report"]
