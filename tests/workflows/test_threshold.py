"""A checkpoint's decision threshold applies in `test`, `predict` and exports."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import (
    get_cli_error,
    get_predictions,
    get_scores,
    make_churn_rows,
    read_csv,
    run_cli,
    run_exported_script,
    write_csv,
)
from sklearn.metrics import precision_recall_curve, recall_score

import zoo
from zoo.evaluation.thresholds import PrecisionRecallCurve, ThresholdGoal

FIT = "fit --config tabular --data.train churn.csv --trainer.max_epochs 3 --model.members 4 --trainer.logger false"


@pytest.fixture
def churn():
    write_csv("churn.csv", make_churn_rows(1200))
    write_csv("new.csv", make_churn_rows(800, seed=1))


@pytest.mark.slow
def test_scoring_prediction_and_export_flag_the_same_rows(churn):
    run_cli(f"{FIT} --data.target status --data.test new.csv")
    run_cli("threshold --ckpt_path best.ckpt --positive Churned --recall 0.9 --output tuned.ckpt")
    scores = get_scores(checkpoint="tuned.ckpt")
    rows = read_csv("scores/predictions.csv")
    flagged = [row["prediction"] for row in rows]
    recall = recall_score([row["target"] for row in rows], flagged, pos_label="Churned")
    assert scores["recall"] == pytest.approx(recall) and scores["recall_high"] > 0.9 > recall - 0.1
    assert scores["positive"] == "Churned" and scores["threshold"] < 0.4
    assert "Thresholds for Churned" in Path("scores/report.html").read_text("utf-8")
    assert [row["prediction"] for row in get_predictions("new.csv", "", "tuned.ckpt")] == flagged
    run_cli("export --ckpt_path tuned.ckpt --output out")
    assert [row["prediction"] for row in run_exported_script("out", "new.csv")] == flagged
    overridden = get_predictions("new.csv", "--threshold 0.8", "tuned.ckpt")  # of the same class
    assert all((row["prediction"] == "Churned") == (row["probability_Churned"] >= 0.8) for row in overridden)


def test_multiclass_threshold_and_top_k(churn):
    run_cli(f"{FIT} --data.target plan")
    run_cli("threshold --ckpt_path best.ckpt --positive yearly --false_negative_cost 20 --output t.ckpt")
    rows = get_predictions("new.csv", "--top_k 2", "t.ckpt")
    assert np.mean([row["prediction"] == "yearly" for row in rows]) > 0.9
    for row in rows[:20]:
        ranked = sorted(
            (value, name.removeprefix("probability_")) for name, value in row.items() if name.startswith("probability_")
        )
        assert [(row[f"top_{k}_probability"], row[f"top_{k}"]) for k in (2, 1)] == ranked[1:]
    assert "Did you mean yearly" in get_cli_error("threshold --ckpt_path t.ckpt --positive Yearly")
    assert "--precision" in get_cli_error("threshold --ckpt_path t.ckpt --positive yearly --recall 0.5 --precision 0.5")
    assert "--interval" in get_cli_error("predict --ckpt_path t.ckpt --input new.csv --interval 0.9")


def test_each_label_keeps_its_own_threshold(churn):
    write_csv(
        "churn.csv",
        [row | {"a": int(row["status"] == "Churned"), "b": row["calls"] % 2} for row in make_churn_rows(400)],
    )
    run_cli(f"{FIT} --data.target a,b --data.exclude status,calls")
    run_cli("threshold --ckpt_path best.ckpt --positive a --recall 1 --output one.ckpt")
    run_cli("threshold --ckpt_path one.ckpt --positive b --recall 1 --output both.ckpt")
    assert np.mean([row["prediction"] == "a;b" for row in get_predictions("new.csv", "", "both.ckpt")]) > 0.6


@pytest.mark.parametrize("seed", range(5))
def test_selected_thresholds_are_optimal(seed):
    rng = np.random.default_rng(seed)
    probabilities = rng.uniform(0.05, 0.95, 200).round(2)
    is_positive = rng.random(200) < probabilities
    curve = PrecisionRecallCurve.from_predictions(probabilities, is_positive)
    precisions, recalls, thresholds = precision_recall_curve(is_positive, probabilities)

    def compute_cost(threshold):
        return ((probabilities >= threshold) & ~is_positive).sum() + 4 * (
            (probabilities < threshold) & is_positive
        ).sum()

    def select_threshold(**goal):
        return curve.get_row(curve.select_index(ThresholdGoal(**goal)))

    assert select_threshold()["f1"] == pytest.approx(np.nanmax(2 * precisions * recalls / (precisions + recalls)))
    assert compute_cost(select_threshold(false_negative_cost=4)["threshold"]) == min(map(compute_cost, thresholds))
    assert 0.83 <= (probabilities[is_positive] >= select_threshold(recall=0.8)["threshold"]).mean() < 0.9


@pytest.mark.parametrize(("values", "spelling"), [((False, True), "true"), ((0, 1), "1.0")])
def test_typed_classes_are_named_by_value_or_by_text(values, spelling):
    frame = pd.DataFrame(make_churn_rows(200))
    frame["status"] = [values[status == "Churned"] for status in frame.status]
    settings = {"trainer.max_epochs": 1, "model.members": 2, "model.class_weights": {spelling: 2}}
    run = zoo.fit("tabular", train=frame, target="status", settings=settings)
    for positive in (values[1], spelling):
        path = zoo.threshold(run, positive=positive, false_negative_cost=99, output="t.ckpt")
        predicted = [row["prediction"] for row in zoo.load(path).predict(frame)]
        assert type(predicted[0]) is type(values[1]) and np.mean(predicted) > 0.9
    assert zoo.test(path, test=frame)["recall"] > 0.9
