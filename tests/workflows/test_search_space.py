"""Search ranges, and the search report."""

import base64
import re

import optuna
import pytest
from helpers import find_latest_file, get_cli_error, run_cli
from serving.browser import PHONE_VIEWPORT, find_overflow, open_browser

from zoo.config.search_space import SearchSpace
from zoo.evaluation.reports import charts


def sample_values(search_range):
    space = SearchSpace.from_dict({"x": search_range})
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    return {space.suggest_params(study.ask(), ["x"])["x"] for _ in range(60)}


@pytest.mark.parametrize(
    ("search_range", "expected"),
    [
        ({"low": 16, "high": 70, "step": 16}, {16, 32, 48, 64}),
        ({"low": 0.1, "high": 0.4, "step": "1e-1"}, {0.1, 0.2, 0.3, 0.4}),
        ({"low": 0, "high": 1, "step": 0.5}, {0.0, 0.5, 1.0}),
    ],
)
def test_a_range_is_sampled_in_steps(search_range, expected):
    assert sample_values(search_range) == expected


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ("stride: 2", "'stride'"),
        ("step: 0", "step"),
        ("step: 0.1, log: true", "step"),
        ("log: maybe", "log must"),
    ],
)
def test_invalid_range_is_rejected(extra, expected):
    message = get_cli_error(f"tune --config tabular --search.optimizer.lr '{{low: 0.1, high: 1, {extra}}}'")
    assert "--search.optimizer.lr" in message and expected in message


@pytest.mark.slow
def test_report_plots_the_recipe_and_pruned_trials_and_fits_390_px(monkeypatch):
    monkeypatch.setattr(optuna.Trial, "should_prune", lambda trial: trial.number in (2, 4))
    plotted = {}
    plot_trials = charts.plot_trials

    def record_points(name, metric, points, recipe_value, is_log):
        plotted[name] = points, recipe_value
        return plot_trials(name, metric, points, recipe_value, is_log)

    monkeypatch.setattr(charts, "plot_trials", record_points)
    output = run_cli(
        "tune --config tabular --model.members 2 --data.batch_size 64 "
        "--trainer.max_epochs 2 --trainer.monitor val_accuracy --trainer.logger false --trials 7"
    )
    points, recipe_value = plotted["optimizer.lr"]
    recipe_score = float(re.search(r"Trial 0 +accuracy ([\d.]+)", output)[1])
    assert recipe_value == 0.05 and len(points) == 7
    assert ("recipe", 0.05, pytest.approx(recipe_score, abs=1e-3)) in points
    pruned = [score for kind, _, score in points if kind == "pruned"]
    assert len(pruned) == 2 and all(0 < score <= 1 for score in pruned)
    assert plotted["model.hidden"][1] == "null"
    page_path = find_latest_file("search.html")
    for image in re.findall(r"svg\+xml;base64,([^\"]+)", page_path.read_text("utf-8")):
        assert {b"recipe", b"pruned"} <= set(re.findall(rb">(\w+)</text>", base64.b64decode(image)))
    with open_browser() as browser:
        page = browser.new_page(viewport=PHONE_VIEWPORT)
        page.goto(page_path.absolute().as_uri())
        assert find_overflow(page) == []
