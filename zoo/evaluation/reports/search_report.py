"""search.html: the trials of a hyperparameter search, and the importance of each hyperparameter."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from optuna.distributions import CategoricalDistribution
from optuna.trial import TrialState

from zoo.evaluation.reports import charts
from zoo.evaluation.reports.rendering import render_template

MAX_LABEL_WIDTH = 10  # characters per line of a tick label


def render_search_page(
    trials: Sequence[Any], best_trial: Any, decode_params: Callable[[dict], dict], recipe_values: dict[str, Any]
) -> str:
    """Return the page's HTML for Optuna's finished `trials`.

    `decode_params` converts a trial's `params` to option values. Those that it omits have `recipe_values`.
    """
    metric = best_trial.user_attrs["metric"]
    importance = _compute_param_importances(trials)
    completed = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    # Optuna minimizes, so a trial's value is either its score or the negated score.
    sign = -1 if any(trial.value != trial.user_attrs["scores"][metric] for trial in completed) else 1
    rows = [
        {
            "number": trial.number,
            "kind": _get_trial_kind(trial),
            "score": None if trial.value is None else sign * trial.value,
            "failure": None if trial in completed else trial.user_attrs.get("failure", "pruned"),
            "params": decode_params(trial.params),
        }
        for trial in sorted(trials, key=lambda trial: (trial not in completed, trial.value or 0))
    ]
    distributions = {name: distribution for trial in trials for name, distribution in trial.distributions.items()}
    plots = [
        (name, _plot_hyperparameter(name, distributions[name], recipe_values.get(name), metric, rows))
        for name in {**importance, **distributions}  # the most important first
    ]
    variables = {"metric": metric, "rows": rows, "importance": importance, "plots": plots}
    return render_template("search.html", **variables, recipe_values=recipe_values, format_value=_format_value)


def _get_trial_kind(trial: Any) -> str:
    """Return the trial's key in `charts.TRIAL_STYLES`."""
    if trial.value is None:
        return "no score"
    if trial.state == TrialState.PRUNED:
        return "pruned"
    return "completed" if trial.params else "recipe"


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _plot_hyperparameter(name: str, distribution: Any, recipe_value: Any, metric: str, rows: list[dict]) -> bytes:
    """Plot each trial's score against its value of the hyperparameter `name`."""
    values = [recipe_value, *(row["params"].get(name, recipe_value) for row in rows)]
    if isinstance(distribution, CategoricalDistribution):
        # 70 and 70.0 are one category.
        labels = (f"{value:g}" if type(value) in (int, float) else _format_value(value) for value in values)
        values = [textwrap.fill(label, MAX_LABEL_WIDTH) for label in labels]
        is_log = False
    else:
        values = [value if isinstance(value, int | float) else None for value in values]
        is_log = distribution.log and all(value > 0 for value in values if value is not None)
    points = [(row["kind"], value, row["score"]) for row, value in zip(rows, values[1:], strict=True)]
    return charts.plot_trials(name, metric, points, values[0], is_log)


def _compute_param_importances(trials: Sequence[Any]) -> dict[str, float]:
    """Return each hyperparameter's fraction of the score changes from parent to child trials, largest first.

    Optuna's evaluators assume independent samples, but these trials inherit the values of the best one so far.
    """
    trials_by_number = {trial.number: trial for trial in trials}
    score_changes = defaultdict(list)
    for trial in trials:
        parent = trials_by_number.get(trial.user_attrs.get("from"))
        if parent is None or trial.value is None:
            continue
        # A pruned trial is compared with its parent at the step that it reached.
        is_complete = "scores" in trial.user_attrs
        parent_value = parent.value if is_complete else parent.intermediate_values.get(trial.last_step)
        if parent_value is not None:
            changed_names = [name for name, value in trial.params.items() if parent.params.get(name) != value]
            for name in changed_names:
                score_changes[name].append(abs(trial.value - parent_value) / len(changed_names))
    means = {name: float(np.mean(changes)) for name, changes in score_changes.items()}
    total = sum(means.values()) or 1
    return {name: means[name] / total for name in sorted(means, key=means.__getitem__, reverse=True)}
