import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from cluster import run_distributed
from helpers import (
    find_latest_file,
    fit_once,
    get_cli_error,
    get_scores,
    load_latest_checkpoint,
    make_review_rows,
    run_cli,
    write_csv,
)
from lightning import Callback

import zoo

ROW_COUNT = 100
TINY_MODEL = "--config tabular --model.members 2 --model.hidden [8] --trainer.logger false --seed_everything 0"
FLAGS = f"{TINY_MODEL} --data.train t.csv --data.target y --trainer.max_epochs 2"
ONE_PERIOD_FLAGS = f"{FLAGS} --data.val_fraction 0"


def write_walk(row_count=ROW_COUNT, days_per_row=1.0):
    """Write and return a random walk `y`, with its dates and two unrelated columns."""
    rng = np.random.default_rng(0)
    days = (np.arange(row_count) * days_per_row).astype("timedelta64[D]")
    frame = pd.DataFrame({"date": (np.datetime64("2020-01-01") + days).astype(str), "x": rng.normal(size=row_count)})
    frame = frame.assign(kind=rng.choice(["a", "b"], row_count), y=rng.normal(size=row_count).cumsum())
    frame.to_csv("t.csv", index=False)
    return frame


def read_predictions():
    return pd.read_csv("scores/predictions.csv")


def test_scores_are_those_of_models_trained_on_the_earlier_rows():
    frame = write_walk()
    output = fit_once(FLAGS)
    assert "'date' orders the rows" in output and "100 train" in output
    scores = get_scores()
    predictions = read_predictions()
    assert predictions.target.tolist() == pytest.approx(frame.y[80:].tolist()) and scores["overlap"] == 0
    assert scores["rmse"] == pytest.approx(((predictions.prediction - predictions.target) ** 2).mean() ** 0.5)
    report = Path("scores/report.html").read_text()
    assert "Scores by period" in report and "2020-03-31 to 2020-04-09" in report and "Feature importance" in report
    assert get_scores("--data.test t.csv")["rmse"] == scores["rmse"]

    validation = get_scores(command="validate")
    assert read_predictions().target.tolist() == pytest.approx(frame.y[60:80].tolist())
    assert zoo.runs(quiet=True)[0]["scores"]["rmse"] == pytest.approx(validation["rmse"], rel=1e-5)

    frame[:90].to_csv("t.csv", index=False)
    run_cli(f"fit {FLAGS} --data.time none --data.test_fraction 0")
    expected = [row["prediction"] for row in zoo.load(find_latest_file()).predict(frame[90:])]
    assert predictions.prediction[10:].tolist() == pytest.approx(expected, rel=1e-4)


def test_values_after_an_origin_change_nothing_at_that_origin():
    frame = write_walk()
    fit_once(FLAGS)
    get_scores(command="validate")
    expected = read_predictions().prediction
    # The first period is rows 60 to 69. Its own inputs stay, so that its predictions are comparable.
    frame.loc[60:, "y"] = frame.y[60:] * -50 + 1000
    frame.loc[70:, ["x", "kind"]] = 1e6, "new"
    frame.loc[70:, "date"] = frame.date[70:].str.replace("2020", "2024")
    frame.to_csv("t.csv", index=False)
    run_cli(f"fit {FLAGS}")
    get_scores(command="validate")
    actual = read_predictions().prediction
    assert actual[:10].tolist() == pytest.approx(expected[:10].tolist(), abs=1e-3)
    assert actual[10:].tolist() != pytest.approx(expected[10:].tolist(), abs=1)


def test_random_walk_is_not_predictable():
    write_walk(200)
    run_cli(f"fit {ONE_PERIOD_FLAGS} --trainer.max_epochs 8 --data.test_fraction 0.2")
    shuffled_r2 = load_latest_checkpoint()["callbacks"]["RunCheckpoints"]["best"]["r2"]
    assert get_scores()["r2"] < 0 < 0.5 < shuffled_r2
    assert "no val set" in get_cli_error("validate --ckpt_path best.ckpt")


def test_prediction_intervals_come_from_the_backtest():
    frame = write_walk()
    fit_once(FLAGS)
    errors = []
    for command in ("validate", "test"):
        get_scores(command=command)
        errors += (read_predictions().target - read_predictions().prediction).abs().tolist()
    rows = pd.DataFrame(zoo.load(find_latest_file()).predict(frame[60:], interval=0.9))
    margins = rows.prediction_high - rows.prediction
    assert margins.tolist() == pytest.approx((rows.prediction - rows.prediction_low).tolist())
    assert np.mean(errors <= margins) >= 0.85


class SecondOriginInterrupter(Callback):
    """Sends SIGINT in the second epoch of the fit that trains on 70 rows."""

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        if len(model.data.datasets["train"]) == 70 and (trainer.current_epoch, batch_idx) == (1, 1):
            os.kill(os.getpid(), signal.SIGINT)


def test_interrupted_backtest_resumes_exactly():
    write_walk()
    fit_once(FLAGS)
    expected = load_latest_checkpoint("best.ckpt")["zoo"]
    shutil.rmtree("runs")
    settings = {"model.members": 2, "model.hidden": [8], "trainer.max_epochs": 2, "seed_everything": 0}
    with pytest.raises(KeyboardInterrupt):
        zoo.fit(
            "tabular", train="t.csv", target="y", settings=settings | {"trainer.callbacks": [SecondOriginInterrupter()]}
        )
    assert "backtest has not finished" in get_cli_error("test --ckpt_path best.ckpt")
    run_cli("fit --ckpt_path last.ckpt")
    actual = load_latest_checkpoint("best.ckpt")["zoo"]
    assert torch.equal(actual["split"]["backtest"]["predictions"], expected["split"]["backtest"]["predictions"])
    assert actual["description"] == expected["description"]
    assert not list(Path("runs").rglob("backtest_*"))
    assert "Backtest" not in run_cli("fit --ckpt_path last.ckpt")


def test_threshold_and_ensemble_use_the_backtest_and_a_late_class_is_scored():
    frame = write_walk(days_per_row=0.1)
    frame = frame.assign(y=np.where(frame.x > 0, "high", "low"), date=np.repeat(frame.date.unique()[:5], 20))
    frame.loc[95:, "y"] = "new"
    frame.to_csv("t.csv", index=False)
    run_cli(f"fit {FLAGS}")
    shutil.copy(find_latest_file(), "a.ckpt")
    expected = get_scores()
    assert read_predictions().target.tolist() == frame.y[80:].tolist()
    assert "new" not in set(read_predictions().prediction)

    get_scores(command="validate")
    is_high, probabilities = read_predictions().target == "high", read_predictions().filter(like="high").iloc[:, 0]
    run_cli("threshold --ckpt_path a.ckpt --positive high --output b.ckpt")
    threshold = zoo.load("b.ckpt").data_spec.target.thresholds["high"]
    f1_scores = [
        2 * (is_high & (probabilities >= value)).sum() / (is_high.sum() + (probabilities >= value).sum())
        for value in (threshold, *probabilities)
    ]
    assert f1_scores[0] == max(f1_scores)

    shutil.copy("a.ckpt", "c.ckpt")
    run_cli("ensemble a.ckpt c.ckpt --output both.ckpt")
    assert get_scores(checkpoint="both.ckpt")["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    assert "no difference" in run_cli("compare a.ckpt c.ckpt")


def test_crossval_uses_rolling_origins():
    write_walk()
    fit_once(FLAGS)
    get_scores()
    run_cli(f"crossval {FLAGS} --folds 2")
    actual = pd.read_csv(next(Path("runs").glob("*/crossval_*/predictions.csv")))
    assert actual.fold.tolist() == [1] * 10 + [2] * 10
    assert actual.prediction.tolist() == pytest.approx(read_predictions().prediction.tolist(), rel=1e-4)


def test_tune_scores_trials_on_the_validation_periods():
    write_walk(days_per_row=0.05)
    output = run_cli(f"tune {FLAGS} --trials 1")
    assert f"loss {get_scores(command='validate')['loss']:#.4g}: the recipe itself" in output
    assert get_scores()["samples"] == 20 and len(load_latest_checkpoint()["zoo"]["split"]["train_keys"]) == ROW_COUNT


def test_run_with_a_shuffled_split_keeps_it_when_resumed():
    write_walk()
    run_cli(f"fit {FLAGS} --data.time none --trainer.max_epochs 1")
    checkpoint = load_latest_checkpoint()  # as stored by a release without detection, in which None meant shuffled
    checkpoint["datamodule_hyper_parameters"]["time"] = None
    del checkpoint["zoo"]["split"]["backtest"], checkpoint["zoo"]["split"]["time_column"]
    torch.save(checkpoint, find_latest_file("last.ckpt"))
    assert "Backtest" not in run_cli("fit --ckpt_path last.ckpt --trainer.max_epochs 2")
    held_out = load_latest_checkpoint()["zoo"]["split"]["held_out"]
    assert torch.equal(held_out["test"], checkpoint["zoo"]["split"]["held_out"]["test"])


def test_texts_with_dates_get_a_backtest(text_finetune_flags):
    dates = write_walk(days_per_row=0.05).date
    write_csv("reviews.csv", [row | {"posted": date} for row, date in zip(make_review_rows(100), dates, strict=True)])
    assert "'posted' orders the rows" in run_cli(f"fit {text_finetune_flags} --data.val_fraction 0")
    assert get_scores()["backtest_time"] == "posted" and read_predictions().line.tolist() == list(range(82, 102))


@pytest.mark.slow
def test_backtest_runs_on_several_processes():
    write_walk(days_per_row=0.05)
    run_distributed(2, f"fit {FLAGS} --trainer.strategy fsdp")
    assert get_scores()["samples"] == 20
    assert load_latest_checkpoint("best.ckpt")["zoo"]["drift_reference"]["predictions"]
