"""Several numeric targets in one model."""

from pathlib import Path

import numpy as np
import pytest
from helpers import (
    approx_row,
    fit_once,
    get_cli_error,
    get_fit_table_error,
    get_predictions,
    get_scores,
    make_review_rows,
    read_csv,
    run_cli,
    run_exported_script,
    write_csv,
)
from serving.client import run_server, send_request
from sklearn import metrics

import zoo

NAMES = ("low", "high")  # also the suffixes of confidence intervals, with which no name may collide
DATA_FLAGS = "--config tabular --data.train t.csv --data.target low,high --model.hidden [16] --model.trees 20"


def make_rows(count=240, seed=0):
    """Return rows with two targets whose scales and noise levels differ."""
    a, b, noise, other_noise = np.random.default_rng(seed).normal(size=(4, count)).round(4)
    columns = {"a": a, "b": b, "low": a / 100 + noise / 1000, "high": 5000 + 300 * b + 100 * other_noise}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@pytest.fixture
def trained_run():
    write_csv("t.csv", make_rows())
    write_csv("new.csv", make_rows(200, seed=1))
    fit_once(f"{DATA_FLAGS} --model.kernel_centers 20 --trainer.max_epochs 4")


def test_each_target_has_its_scores_predictions_and_intervals(trained_run):
    scores, rows = get_scores("--data.test new.csv"), get_predictions("new.csv", "--interval 0.9")
    targets = np.array([[row[name] for name in NAMES] for row in make_rows(200, seed=1)])
    predicted, low, high = (
        np.array([[row[f"{name}_prediction{suffix}"] for name in NAMES] for row in rows])
        for suffix in ("", "_low", "_high")
    )
    for metric, function in (("r2", metrics.r2_score), ("rmse", metrics.root_mean_squared_error)):
        assert scores[metric] == pytest.approx(function(targets, predicted), rel=1e-4)
        expected = function(targets, predicted, multioutput="raw_values")
        assert [scores[f"{name}_{metric}"] for name in NAMES] == pytest.approx(expected, rel=1e-4)
    assert scores["low_r2"] > 0.95 and scores["high_r2"] > 0.8
    coverages = ((low <= targets) & (targets <= high)).mean(0)
    assert [scores[f"{name}_coverage"] for name in NAMES] == pytest.approx(coverages)
    assert coverages == pytest.approx(0.9, abs=0.08)
    assert list(read_csv("scores/predictions.csv")[0])[1:] == [
        "low_target",
        "high_target",
        "low_prediction",
        "high_prediction",
    ]
    assert "high_rmse" in Path("scores/report.html").read_text("utf-8")


def test_the_server_returns_each_target(trained_run):
    expected = get_predictions(write_csv("one.csv", [{"a": 0.5, "b": -1}]), "--interval 0.9")
    with run_server() as port:
        status, body = send_request(port, {"inputs": [{"a": 0.5, "b": -1}], "interval": 0.9})
        assert (status, body["predictions"]) == (200, list(map(approx_row, expected)))
        schema = send_request(port, path="/openapi.json")[1]["components"]["schemas"]["Prediction"]
    assert schema["required"] == ["low_prediction", "high_prediction"]


def test_options_that_do_not_apply_are_refused(trained_run):
    command = "predict --ckpt_path best.ckpt --input new.csv"
    assert "--explain does not apply" in get_cli_error(f"{command} --explain true")
    assert "one target" in get_cli_error(f"{command} --output out.txt")
    assert "--model.metrics does not apply" in get_fit_table_error(
        None, "--model.metrics PearsonCorrCoef", target="low,high"
    )
    assert "twice" in get_fit_table_error(None, target="low,low")


def test_crossval_and_its_ensemble_predict_each_target():
    write_csv("t.csv", make_rows(80))
    run_cli(f"crossval {DATA_FLAGS} --folds 2 --trainer.max_epochs 1 --trainer.logger false")
    directory = next(Path("runs").rglob("ensemble.ckpt")).parent
    inputs = {"a": 0.5, "b": -1.0}
    members = [zoo.load(path).predict(inputs)[0] for path in directory.rglob("best.ckpt")]
    (row,) = zoo.load(directory / "ensemble.ckpt").predict(inputs, interval=0.8)
    for name in (f"{name}_prediction" for name in NAMES):
        assert row[name] == pytest.approx(np.mean([member[name] for member in members]), rel=1e-4)
        assert row[f"{name}_low"] < row[name] < row[f"{name}_high"]
    assert "high_target" in read_csv(directory / "label_issues.csv")[0]


@pytest.mark.parametrize("model_flags", ["bilstm", "tiny_cnn"], indirect=True)
def test_texts_and_images_take_several_targets(model_flags):
    if "bilstm" in model_flags:
        rows = [row | {"low": len(row["text"]), "high": row["text"].count("a")} for row in make_review_rows()]
        write_csv("reviews.csv", rows)
        run_cli(f"fit {model_flags} --data.target low,high --trainer.max_epochs 1 --trainer.logger false")
        (row,) = zoo.predict("best.ckpt", "a film", quiet=True)
    else:
        images = np.random.default_rng(0).integers(256, size=(30, 8, 8, 3), dtype=np.uint8)
        targets = {"low": images.min((1, 2, 3)) + 0.5, "high": images.mean((1, 2, 3))}
        run = zoo.fit(train=(images, targets, np.arange(30)), mixup=0.4, settings={"trainer.max_epochs": 1}, quiet=True)
        (row,) = run.predict(images[:1])
    assert list(row) == ["low_prediction", "high_prediction"] and np.isfinite(list(row.values())).all()


def test_a_weighted_backtest_scores_each_target():
    days = np.arange("2024-01-01", "2024-05-20", dtype="datetime64[D]")
    write_csv(
        "t.csv", [row | {"day": day, "w": 1 + (row["a"] > 0)} for row, day in zip(make_rows(140), days, strict=True)]
    )
    run = zoo.fit(
        "mlp",
        train="t.csv",
        target=list(NAMES),
        time="day",
        sample_weight="w",
        settings={"data": "TabularDataModule", "model.hidden": [8], "trainer.max_epochs": 1, "trainer.logger": False},
        quiet=True,
    )
    scores = run.validate()
    assert "backtest_time" in scores and "sample_weight" in scores
    assert scores["high_rmse"] == pytest.approx(run.scores["high_rmse"], rel=1e-4)


@pytest.mark.slow
def test_an_export_predicts_each_target(trained_run):
    pytest.importorskip("onnxruntime")
    write_csv("few.csv", make_rows(3, seed=2))
    run_cli("export --ckpt_path best.ckpt --format onnx --output exported")
    expected = get_predictions("few.csv", "--interval 0.9")
    assert run_exported_script("exported", "few.csv", "--interval", "0.9") == list(map(approx_row, expected))
