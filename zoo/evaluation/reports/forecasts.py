"""The sections of report.html for forecasts."""

from typing import Any

import numpy as np

from zoo.evaluation.forecast_result import ForecastResult
from zoo.evaluation.reports import charts
from zoo.preprocessing.targets.forecast import MEDIAN_INDEX, compute_bounds
from zoo.utils.formatting import format_number

MAX_PLOTS = 8
PLOTTED_HORIZONS = 3  # of history


def build_forecast_sections(evaluation: ForecastResult) -> dict[str, Any]:
    """Return plots of windows from the highest MASE to the lowest, and of the MASE by step."""
    outputs, windows = evaluation.batch_outputs, evaluation.raw_dataset
    feature: Any = windows.inputs
    targets, quantiles = outputs["target"], outputs["output"]
    errors = abs(quantiles[..., MEDIAN_INDEX] - targets) / outputs["scale"][:, None]
    scores = np.nanmean(errors, 1)
    ranks = np.unique(np.linspace(0, len(scores) - 1, MAX_PLOTS).round().astype(int))
    samples = np.argsort(-scores, kind="stable").take(ranks)
    histories = evaluation.dataset.inputs["history"][evaluation.dataset.row_indices.take(samples)]
    length = max(PLOTTED_HORIZONS * feature.horizon, min(feature.window_length, 48))
    plots = []
    for sample, history in zip(samples, histories[:, -length:, 0], strict=True):
        *series, time = (str(values[sample * feature.horizon]) for values in evaluation.key_columns.values())
        title = f"{' '.join([*series, 'from', time])}: MASE {format_number(float(scores[sample]))}"
        low, high = compute_bounds(quantiles[sample], evaluation.interval_level)
        forecast = low, quantiles[sample, :, MEDIAN_INDEX], high
        plots.append((title, charts.plot_forecast(history, targets[sample], forecast, evaluation.interval_level)))

    steps = np.flatnonzero(~np.isnan(targets).all(0))
    naive_errors = abs(outputs["naive"] - targets) / outputs["scale"][:, None]
    curves = {
        name: ((1 + steps).tolist(), np.nanmean(values.take(steps, 1), 0).tolist())
        for name, values in (("model", errors), (evaluation.objective.baseline_name, naive_errors))
    }
    return {"forecast_plots": plots, "step_chart": charts.plot_curves("step", "MASE", curves), "examples": {}}
