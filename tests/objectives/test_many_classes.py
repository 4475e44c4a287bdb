"""The objectives that summarize the logits of more than MAX_STORED_LOGITS classes or labels."""

import numpy as np
import pytest
import torch
from helpers import get_cli_error, get_predictions, get_scores, read_csv, run_cli, write_csv
from scipy.special import expit, softmax
from sklearn import metrics
from torch import nn

from zoo.objectives import LossOptions, create_objective
from zoo.objectives.classification import ClassificationObjective
from zoo.objectives.multilabel import MultiLabelObjective
from zoo.preprocessing import ClassTarget, MultiLabelTarget, PredictionOptions

CLASS_COUNT = 1200


def make_problem(objective_class, sample_count=1000):
    """Return a target, informative logits and their labels."""
    rng = np.random.default_rng(0)
    names = [f"c{n}" for n in range(CLASS_COUNT)]
    counts = rng.integers(1, 600, CLASS_COUNT).tolist()
    logits = rng.normal(0, 2, (sample_count, CLASS_COUNT))
    if objective_class is ClassificationObjective:
        targets = rng.integers(CLASS_COUNT, size=sample_count)
        logits[np.arange(sample_count), targets] += 7
        return ClassTarget(names, counts), logits.astype("f4"), targets
    targets = rng.random(logits.shape) < 0.02
    return MultiLabelTarget(names, counts, 1000, ";"), (logits + 7 * targets - 5).astype("f4"), targets


def evaluate_logits(objective, logits, targets):
    return objective.evaluate_batch(nn.Identity(), [torch.from_numpy(logits)], torch.from_numpy(targets))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("objective_class", [ClassificationObjective, MultiLabelObjective])
def test_summary_scores_equal_scikit_learn(objective_class):
    target, logits, targets = make_problem(objective_class)
    objective = create_objective(target, LossOptions())
    outputs = evaluate_logits(objective, logits, targets)
    objective.temperature.fill_(0.7)  # validation fits it after its last batch
    if objective_class is ClassificationObjective:
        probabilities, predicted = softmax(logits.astype("f8") / 0.7, 1), logits.argmax(1)
        indicators, loss = (np.eye(CLASS_COUNT, dtype=bool)[targets], -np.log(probabilities[np.arange(1000), targets]))
    else:
        probabilities, predicted = expit(logits.astype("f8") / 0.7), logits >= 0
        indicators, loss = targets, -np.log(np.where(targets, probabilities, 1 - probabilities))
    covered = [index for index in objective.auroc_indices if indicators[:, index].any()]
    expected = {
        "accuracy": metrics.accuracy_score(targets, predicted),
        "macro_f1": metrics.f1_score(targets, predicted, average="macro"),
        "auroc": metrics.roc_auc_score(indicators[:, covered], probabilities[:, covered]),
        "loss": loss.mean(),
    }
    actual = objective.compute_scores(outputs)
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("objective_class", [ClassificationObjective, MultiLabelObjective])
def test_summaries_calibrate_and_predict_like_full_logits(objective_class):
    target, logits, targets = make_problem(objective_class, sample_count=200)
    summarizing, exact = create_objective(target, LossOptions()), objective_class(target, LossOptions())
    summary, outputs = evaluate_logits(summarizing, logits, targets), evaluate_logits(exact, logits, targets)
    summarizing.calibrate(summary)
    exact.calibrate(outputs)
    assert summarizing.temperature.item() == pytest.approx(exact.temperature.item(), rel=1e-3)
    summarizing.temperature.copy_(exact.temperature)
    assert summarizing.decode_targets(summary) == exact.decode_targets(outputs)
    assert (summarizing.compute_class_counts(summary) == exact.compute_class_counts(outputs)).all()
    assert summarizing.compute_scores(summarizing.get_baseline_outputs(summary)) == pytest.approx(
        exact.compute_scores(exact.get_baseline_outputs(outputs)), rel=1e-4
    )
    summarizing.prediction_options = exact.prediction_options = PredictionOptions(
        0.3 if objective_class is MultiLabelObjective else None, True
    )
    expected = exact.format_predictions(outputs)
    actual = summarizing.format_predictions(evaluate_logits(summarizing, logits, targets))
    assert actual["prediction"] == expected["prediction"]
    assert actual["confidence"] == pytest.approx(expected["confidence"], rel=3e-4)


def test_fit_test_and_predict_with_many_classes():
    rows = [{"x": n / 7, "y": f"c{n % CLASS_COUNT}"} for n in range(2 * CLASS_COUNT)]
    write_csv("train.csv", rows)
    write_csv("small.csv", [row | {"x": row["x"] + 0.01} for row in rows[::40]])
    run_cli(
        "fit --config tabular --data.train train.csv --data.val small.csv --data.test small.csv --data.target y --model.hidden [8] --trainer.max_epochs 1"
    )
    assert get_scores()["auroc_classes"] == "500 of 1,200"
    test_rows, predicted = read_csv("scores/predictions.csv"), get_predictions("small.csv")
    assert [row["prediction"] for row in test_rows] == [row["prediction"] for row in predicted]
    assert "threshold" in get_cli_error("test --ckpt_path best.ckpt --threshold 0.3")
