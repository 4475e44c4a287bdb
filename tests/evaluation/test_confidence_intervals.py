import numpy as np
import pytest
from scipy import stats

from zoo.evaluation import confidence_intervals
from zoo.evaluation.confidence_intervals import (
    compute_confidence_intervals,
    compute_paired_interval,
    compute_wilson_interval,
)
from zoo.objectives import LossOptions, create_objective
from zoo.preprocessing import ClassTarget, NumericTarget

CLASSIFICATION = create_objective(ClassTarget(["a", "b", "c"], [5, 3, 2]), LossOptions())
REGRESSION = create_objective(NumericTarget(100, 10, {}), LossOptions())


def draw_class_outputs(rng, count):
    targets = rng.choice(3, count, p=[0.5, 0.3, 0.2])
    return {"target": targets, "output": rng.normal(size=(count, 3)) + 1.5 * np.eye(3)[targets]}


def draw_numeric_outputs(rng, count):
    targets = rng.normal(size=count)
    return {"target": targets, "output": (targets + 0.5 * rng.normal(size=count))[:, None]}


@pytest.fixture
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(confidence_intervals, "MAX_RESAMPLES", 200)


@pytest.mark.parametrize(
    ("objective", "draw"), [(CLASSIFICATION, draw_class_outputs), (REGRESSION, draw_numeric_outputs)]
)
def test_intervals_have_95_percent_coverage(objective, draw, fewer_resamples):
    rng = np.random.default_rng(0)
    expected = objective.compute_scores(draw(rng, 200_000))
    trials = [compute_confidence_intervals(objective.build_scorer(draw(rng, 300)), 300) for _ in range(300)]
    for name, value in expected.items():
        assert 0.91 <= np.mean([trial[name][0] <= value <= trial[name][1] for trial in trials]) <= 0.98


def test_paired_interval_has_a_5_percent_false_positive_rate(fewer_resamples):
    rng = np.random.default_rng(0)
    significant_count = 0
    for _ in range(200):
        first = draw_class_outputs(rng, 300)
        second = first | {"output": rng.normal(size=(300, 3)) + 1.5 * np.eye(3)[first["target"]]}
        low, high = compute_paired_interval(
            CLASSIFICATION.build_scorer(first), CLASSIFICATION.build_scorer(second), "accuracy", 300
        )
        significant_count += not low <= 0 <= high
    assert 3 <= significant_count <= 18


@pytest.mark.parametrize(("successes", "count"), [(0, 10), (7, 30), (40, 40)])
def test_wilson_interval_matches_scipy(successes, count):
    expected = stats.binomtest(successes, count).proportion_ci(method="wilson")
    assert compute_wilson_interval(successes / count, count) == pytest.approx(expected, abs=1e-6)


def test_sample_weights_equal_repeated_samples():
    rng = np.random.default_rng(0)
    outputs, counts = draw_class_outputs(rng, 2000), rng.poisson(1, 2000)
    repeated = CLASSIFICATION.compute_scores({key: values.repeat(counts, 0) for key, values in outputs.items()})
    assert CLASSIFICATION.build_scorer(outputs)(counts.astype(float)) == pytest.approx(repeated, abs=1e-3)


def test_calibration_recovers_the_temperature_and_keeps_confidence_below_one():
    rng, objective = np.random.default_rng(0), create_objective(CLASSIFICATION.target, LossOptions())
    logits = 2 * rng.normal(size=(20_000, 3))
    targets = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    objective.calibrate({"output": 3 * logits, "target": targets})
    assert objective.temperature.item() == pytest.approx(3, rel=0.03)
    error_free = {"output": np.eye(3).repeat(6, 0), "target": np.arange(3).repeat(6)}
    objective.calibrate(error_free)
    assert 0.9 < max(objective.format_predictions(error_free)["confidence"]) < 0.96
