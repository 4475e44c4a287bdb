"""The torchmetrics metrics of `model.metrics`."""

from pathlib import Path

import pytest
from cluster import run_distributed
from helpers import (
    fit_once,
    get_cli_error,
    get_predictions,
    get_scores,
    load_latest_checkpoint,
    read_csv,
    read_metric_history,
    run_cli,
)
from scipy.stats import spearmanr
from sklearn import metrics


def run_test(flags=""):
    """Return the scores, targets, predictions and rows of `zoo test`."""
    scores = get_scores(flags)
    rows = read_csv("scores/predictions.csv")
    return scores, [row["target"] for row in rows], [row["prediction"] for row in rows], rows


@pytest.mark.slow
def test_extra_metric_is_logged_monitored_and_reported(tabular_flags):
    run_cli(
        f"fit {tabular_flags} --data.target town --trainer.max_epochs 5 --model.metrics CohenKappa,HammingDistance --trainer.monitor val_hamming_distance"
    )
    assert get_scores(command="validate")["hamming_distance"] == pytest.approx(
        min(read_metric_history("val_hamming_distance"))
    )
    scores, targets, predicted, _ = run_test("--data.test houses.csv")
    assert scores["cohen_kappa"] == pytest.approx(metrics.cohen_kappa_score(targets, predicted), abs=1e-6)
    assert scores["cohen_kappa_low"] < scores["cohen_kappa"] < scores["cohen_kappa_high"]
    assert "cohen_kappa" in Path("scores/report.html").read_text(encoding="utf-8")
    run_distributed(2, "test --ckpt_path best.ckpt --data.test houses.csv --output distributed")
    assert f'"cohen_kappa": {scores["cohen_kappa"]}' in Path("distributed/metrics.json").read_text()


def test_metrics_with_yaml_options_use_the_threshold(tabular_flags):
    Path("metrics.yaml").write_text(
        "model: {init_args: {metrics: {f2: {class_path: torchmetrics.FBetaScore, init_args: {beta: 2.0}}, ap: AveragePrecision}}}"
    )
    run_cli(f"fit {tabular_flags} --data.target garden --config metrics.yaml")
    scores, targets, predicted, rows = run_test("--data.test houses.csv --threshold 0.45")
    assert scores["f2"] == pytest.approx(metrics.fbeta_score(targets, predicted, beta=2, pos_label="yes"), abs=1e-6)
    probabilities = [float(row["probability_yes"]) for row in rows]
    assert scores["ap"] == pytest.approx(
        metrics.average_precision_score(targets, probabilities, pos_label="yes"), abs=1e-6
    )
    assert len(get_predictions("houses.csv")) == 120


def test_regression_metric_added_at_test_time_uses_original_units(tabular_flags):
    fit_once(f"{tabular_flags} --data.target price")
    scores, *columns, _ = run_test("--model.metrics [MeanAbsolutePercentageError,SpearmanCorrCoef]")
    targets, predicted = (list(map(float, values)) for values in columns)
    assert scores["mean_absolute_percentage_error"] == pytest.approx(
        metrics.mean_absolute_percentage_error(targets, predicted), rel=1e-5
    )
    assert scores["spearman_corr_coef"] == pytest.approx(spearmanr(targets, predicted).statistic, abs=1e-4)


def test_multilabel_and_text_metrics(tabular_flags, seq2seq_flags):
    run_cli(f"fit {tabular_flags} --data.target town --data.label_separator r --model.metrics ExactMatch")
    scores = get_scores()
    assert scores["exact_match"] == pytest.approx(scores["accuracy"])
    run_cli(f"fit {seq2seq_flags} --trainer.max_epochs 1 --model.metrics WordErrorRate,SacreBLEUScore")
    assert load_latest_checkpoint()["callbacks"]["RunCheckpoints"]["best"]["word_error_rate"] > 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("CohenKapa", "CohenKappa"),
        ("ConfusionMatrix", "several values"),
        ("os.system", "takes torchmetrics metrics"),
        ("BERTScore", "no BERTScore"),
        ("WordErrorRate", "WordErrorRate"),
        ("Accuracy", "{my_accuracy: Accuracy}"),
    ],
)
def test_invalid_metric_is_rejected_before_training(tabular_flags, name, expected):
    message = get_cli_error(f"fit {tabular_flags} --data.target band --model.metrics {name}")
    assert "model.metrics" in message and expected in message
    assert not Path("runs").exists()
