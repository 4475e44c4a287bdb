"""A threshold's precision or recall goal holds on new rows, or raises an error."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import fit_once, get_cli_error, get_scores, run_cli
from scipy import special, stats

from zoo import ZooError
from zoo.evaluation.confidence_intervals import get_unit_indices
from zoo.evaluation.lower_bounds import compute_binomial_tail
from zoo.evaluation.thresholds import PrecisionRecallCurve, ThresholdGoal

SIMULATION_COUNT = 100


def draw_samples(rng, group_count, group_size, slope, correlation=1.0):
    """Return probabilities, labels and groups. `correlation` is that of the noise in a group."""

    def draw_normal():
        shared = rng.normal(size=group_count).repeat(group_size)
        return correlation**0.5 * shared + (1 - correlation) ** 0.5 * rng.normal(size=len(shared))

    signal = draw_normal()
    groups = np.arange(1, group_count + 1).repeat(group_size)
    return special.expit(signal), slope * signal + draw_normal() > 0.5, groups


@pytest.mark.parametrize(
    ("metric", "minimum", "group_count", "group_size", "slope", "correlation", "min_accepted"),
    [
        ("precision", 0.8, 600, 1, 0.6, 1, 0),
        ("precision", 0.8, 600, 1, 3, 1, 0.95),
        ("precision", 0.8, 60, 10, 0.5, 1, 0),
        ("precision", 0.8, 200, 10, 3, 0.8, 0.9),
        ("recall", 0.9, 600, 1, 0.5, 1, 1),
        ("recall", 0.8, 100, 10, 1, 1, 0.95),
        ("recall", 0.8, 100, 10, 1, 0.5, 0.95),
    ],
)
def test_goal_holds_on_new_rows(metric, minimum, group_count, group_size, slope, correlation, min_accepted):
    rng, achieved = np.random.default_rng(0), []
    new_probabilities, new_labels, _ = draw_samples(rng, 200_000, 1, slope)
    for _ in range(SIMULATION_COUNT):
        probabilities, labels, groups = draw_samples(rng, group_count, group_size, slope, correlation)
        curve = PrecisionRecallCurve.from_predictions(probabilities, labels, groups if group_size > 1 else None)
        try:
            flagged = new_probabilities >= curve.thresholds[curve.select_index(ThresholdGoal(**{metric: minimum}))]
        except ZooError:
            continue
        trials = flagged if metric == "precision" else new_labels
        achieved.append(np.count_nonzero(flagged & new_labels) / np.count_nonzero(trials))
    assert len(achieved) >= min_accepted * SIMULATION_COUNT
    # The nominal rate is 5%, and the margin is for the sampling error of the simulation.
    assert sum(value < minimum for value in achieved) <= 0.08 * SIMULATION_COUNT
    if min_accepted:
        assert np.median(achieved) < minimum + 0.15


def test_recall_threshold_is_the_highest_with_a_clopper_pearson_bound_above_the_goal():
    probabilities, labels, _ = draw_samples(np.random.default_rng(1), 500, 1, 1)
    curve = PrecisionRecallCurve.from_predictions(probabilities, labels)
    positive_count = labels.sum()
    true_positives = np.arange(1, positive_count + 1)
    bounds = stats.beta.ppf(0.05, true_positives, positive_count - true_positives + 1)
    assert curve.true_positives[curve.select_index(ThresholdGoal(recall=0.8))] == true_positives[bounds >= 0.8].min()


@pytest.mark.parametrize("probability", [0.02, 0.5, 0.99])
def test_binomial_tail_matches_scipy(probability):
    trials = np.array([1, 7.5, 30, 1000, 1e6, 1e6])
    successes = probability * trials + (1 - probability) * trials * [1, 0.5, 1, 0.05, 0.001, 0.5]
    expected = special.betainc(successes, trials - successes + 1, probability)
    assert compute_binomial_tail(successes, trials, probability) == pytest.approx(expected, abs=1e-7)


def test_samples_without_a_group_are_resampled_separately():
    units = get_unit_indices(5, np.array([7, 0, 7, 0, -3]))
    assert units[0] == units[2] and sorted(set(units)) == [0, 1, 2, 3]


def write_devices(path, seed, device_count, row_count):
    """Write near-duplicate rows of each device, whose `x` is a weak signal for both targets."""
    rng = np.random.default_rng(seed)
    x, noise = rng.normal(size=(2, device_count)).repeat(row_count, 1)
    amount = 0.3 * x + noise
    frame = pd.DataFrame({"x": x + rng.normal(0, 0.01, len(x)), "amount": amount})
    frame["device"] = [f"d{seed}_{index // row_count}" for index in range(len(x))]
    frame.assign(y=np.where(amount > 0.3, "yes", "no"), z=amount > 1).to_csv(path, index=False)


def fit_devices(target):
    write_devices("train.csv", 0, 600, 1)
    write_devices("test.csv", 1, 60, 15)
    fit_once(
        f"--config tabular --data.train train.csv --data.test test.csv --data.target {target} "
        "--data.include x --data.group device --model.members 2 --trainer.max_epochs 2"
    )


def assert_interval_resamples_devices(metrics, name, is_success, is_trial):
    counts = [np.reshape(values, (60, 15)).sum(1) for values in (is_success & is_trial, is_trial)]
    expected = stats.bootstrap(
        counts,
        lambda successes, trials, axis: successes.sum(axis) / trials.sum(axis),
        paired=True,
        method="percentile",
        rng=0,
    ).confidence_interval
    assert (metrics[f"{name}_low"], metrics[f"{name}_high"]) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("metric", ["precision", "recall"])
def test_unreachable_goal_raises_an_error_that_suggests_a_reachable_one(metric):
    fit_devices("y")
    command = "threshold --ckpt_path best.ckpt --positive yes"
    minimum = {"precision": 0.8, "recall": 0.999}[metric]
    message = get_cli_error(f"{command} --{metric} {minimum}")
    assert "data.val" in message
    run_cli(f"{command} --{metric} {re.findall(rf'{metric}[= ](0\.\d+)', message)[-1]}")


def test_precision_and_recall_intervals_resample_groups():
    fit_devices("y")
    run_cli("threshold --ckpt_path best.ckpt --positive yes --recall 0.5 --output tuned.ckpt")
    metrics = get_scores(checkpoint="tuned.ckpt")
    rows = pd.read_csv("scores/predictions.csv")
    flagged, positive = ((rows[name] == "yes").to_numpy() for name in ("prediction", "target"))
    assert_interval_resamples_devices(metrics, "precision", positive, flagged)
    assert_interval_resamples_devices(metrics, "recall", flagged, positive)


def test_coverage_interval_resamples_groups():
    fit_devices("amount")
    metrics = get_scores("--interval 0.6")
    rows = pd.read_csv("scores/predictions.csv")
    is_covered = rows.target.between(rows.prediction_low, rows.prediction_high).to_numpy()
    assert_interval_resamples_devices(metrics, "coverage", is_covered, np.ones(len(rows), bool))


@pytest.mark.parametrize(("target", "positive"), [("y", "yes"), ("y,z", "y")])
def test_baseline_ignores_thresholds(target, positive):
    def get_baseline(*arguments):
        return {k: v for k, v in get_scores(*arguments).items() if k.startswith("baseline_")}

    fit_devices(target)
    expected, frame = get_baseline(), pd.read_csv("test.csv")
    assert expected["baseline_accuracy"] == pytest.approx((frame.y == "no").mean())
    run_cli(f"threshold --ckpt_path best.ckpt --positive {positive} --false_negative_cost 20 --output t.ckpt")
    assert get_baseline("", "t.ckpt") == get_baseline("--threshold 0.05") == expected
