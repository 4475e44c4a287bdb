"""The forecast recipe, from `fit` to `test`, `predict` and `export`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    approx_row,
    find_latest_file,
    fit_once,
    get_cli_error,
    get_predictions,
    get_scores,
    load_latest_checkpoint,
    make_sales_rows,
    read_csv,
    run_cli,
    run_exported_script,
    write_csv,
)
from sklearn.metrics import mean_pinball_loss

import zoo
from zoo.networks.pretrained.chronos import ChronosForecaster, fetch_record
from zoo.preprocessing.targets.forecast import QUANTILE_LEVELS

DATA_FLAGS = "--data.train sales.csv --data.time day --data.series store --data.target units --data.horizon 7"
FLAGS = f"{DATA_FLAGS} --model.members 1 --model.hidden [16] --data.batch_size 32 --trainer.logger false"


@pytest.fixture
def fit_output():
    """Train on 120 days of sales.csv. history.csv adds a week of future rows."""
    write_csv("sales.csv", make_sales_rows())
    write_csv("history.csv", make_sales_rows(future_count=7))
    return fit_once(f"{FLAGS} --trainer.max_epochs 2")


def write_chronos(directory):
    """Write a tiny Chronos-2 with random weights."""
    chronos = pytest.importorskip("chronos.chronos2.model")
    sizes = dict.fromkeys(["input_patch_size", "input_patch_stride", "output_patch_size"], 16)
    options = sizes | {
        "context_length": 512,
        "quantiles": sorted({*QUANTILE_LEVELS, 0.2, 0.3, 0.4, 0.6, 0.7, 0.8}),
        "use_reg_token": True,
    }
    torch.manual_seed(0)
    config = chronos.Chronos2CoreConfig(
        d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, initializer_factor=1.0, chronos_config=options
    )
    (model := chronos.Chronos2Model(config).eval()).save_pretrained(directory)
    return model


def test_forecasts_follow_the_season_and_the_future_covariates(fit_output):
    assert "Recipe    forecast" in fit_output and "known in advance: promotion; static: region" in fit_output
    rows = get_predictions("history.csv", "--interval 0.9")
    expected = [row for row in make_sales_rows(127) if row["day"] >= "2024-04-30"]
    assert list(rows[0]) == ["store", "day", "prediction", "prediction_low", "prediction_high"]
    assert [(row["store"], row["day"]) for row in rows] == [(row["store"], row["day"]) for row in expected]
    assert all(row["prediction_low"] < row["prediction"] < row["prediction_high"] for row in rows)
    assert (
        np.mean([abs(row["prediction"] / true["units"] - 1) for row, true in zip(rows, expected, strict=True)]) < 0.08
    )
    assert "promotion are unknown" in run_cli("predict --ckpt_path best.ckpt --input sales.csv --output out.csv")


def test_a_series_forecast_depends_only_on_its_own_rows(fit_output):
    model, history = zoo.load(find_latest_file()), pd.read_csv("history.csv", parse_dates=["day"])
    expected = model.predict(history, as_frame=True).query("store == 'Bern'")
    new = history.query("store == 'Bern'").sample(frac=1, random_state=0).assign(store=7)
    forecast = model.predict(new, as_frame=True)
    assert forecast["day"].tolist() == expected["day"].tolist() and forecast["store"].tolist() == [7] * 7
    np.testing.assert_allclose(forecast["prediction"], expected["prediction"], rtol=1e-5)


def test_only_a_series_with_a_negative_value_gets_negative_forecasts(fit_output):
    model, history = zoo.load(find_latest_file()), pd.read_csv("sales.csv").query("store == 'Arles'")
    units = 50.0 * (np.arange(len(history)) % 5 == 0)
    assert model.predict(history.assign(units=units), interval=0.98, as_frame=True)["prediction_low"].min() == 0
    units[1] = -1
    assert model.predict(history.assign(units=units), interval=0.98, as_frame=True)["prediction_low"].min() < 0


def test_scores_of_later_steps_match_an_independent_computation(fit_output):
    sales = pd.DataFrame(make_sales_rows(127))
    sales.to_csv("all.csv", index=False)  # its training rows must be left out
    scores = get_scores("--data.test all.csv")
    model, history = zoo.load(find_latest_file()), pd.read_csv("history.csv")
    past, future = np.split(sales["units"].to_numpy().reshape(3, -1), [120], 1)
    scales = abs(past[:, 7:] - past[:, :-7]).mean(1, keepdims=True)
    forecast = model.predict(history, interval=0.9, as_frame=True)
    quantiles = {0.5: forecast["prediction"]}
    for level in (0.1, 0.2, 0.3, 0.4):
        bounds = model.predict(history, interval=1 - 2 * level, as_frame=True)
        quantiles |= {level: bounds["prediction_low"], 1 - level: bounds["prediction_high"]}
    losses = [mean_pinball_loss(future.ravel(), values, alpha=level) for level, values in quantiles.items()]
    is_covered = (forecast["prediction_low"] <= future.ravel()) & (future.ravel() <= forecast["prediction_high"])
    expected = {
        "mase": (abs(forecast["prediction"].to_numpy().reshape(3, -1) - future) / scales).mean(),
        "baseline_mase": (abs(past[:, -7:] - future) / scales).mean(),
        "wql": 2 * np.mean(losses) / future.mean(),
        "coverage": is_covered.mean(),
        "samples": 3,
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert Path("scores/report.html").read_text("utf-8").count("History, forecast and prediction interval") == 3
    assert "must continue the training series" in get_cli_error("test --ckpt_path best.ckpt --data.test sales.csv")


def test_values_after_an_origin_change_nothing_at_that_origin(monkeypatch):
    monkeypatch.setattr("zoo.workflows.evaluate.render_report", lambda *_: "")

    def fit_and_forecast(first_changed_day):
        rows = make_sales_rows()
        changes = {"units": -1e6, "promotion": 1, "region": "west"}
        write_csv("sales.csv", [row | changes if row["day"] >= first_changed_day else row for row in rows])
        output = run_cli(f"fit {FLAGS} --trainer.max_steps 10")
        assert "val: 2024-04-06 to 2024-04-17" in output and "test: 2024-04-18 to 2024-04-29" in output
        return load_latest_checkpoint()

    def get_backtest_forecasts(split_name, checkpoint):
        """Return the forecasts at the first origin of a period, from the original rows' covariates."""
        model = zoo.inference.trained_model.restore_model(checkpoint)
        day_count = {"val": 96, "test": 108}[split_name]
        (chunk,) = model.iter_chunks(make_sales_rows(day_count, future_count=7), None, False)
        history, future, static = (torch.from_numpy(array[chunk.rows]) for array in chunk.encoded.arrays.values())
        if split_name == "val":  # before the calibration, which the validation period fits
            return model.network.forecast_group(history, future, static, group=0)
        return model.network(history, future, static, folds=torch.zeros(3))

    original = fit_and_forecast("2025")
    for split_name, first_day in (("val", "2024-04-06"), ("test", "2024-04-18")):
        changed = fit_and_forecast(first_day)
        assert changed["zoo"]["description"] == original["zoo"]["description"]
        assert torch.equal(*(get_backtest_forecasts(split_name, checkpoint) for checkpoint in (changed, original)))
        assert not torch.equal(*(item["state_dict"]["network.head.weight"][-1] for item in (changed, original)))

    # `zoo test` gives each origin only its own history: its first forecasts are those from the truncated rows.
    fit_and_forecast("2024-04-25")
    get_scores()
    scored = [float(row["prediction"]) for row in read_csv("scores/predictions.csv")[:7]]
    assert scored == pytest.approx(get_backtest_forecasts("test", original)[0, :, 4].tolist(), rel=1e-5)


def test_too_few_independent_windows_give_no_significant_difference(fit_output):
    run_cli(f"fit {FLAGS} --trainer.max_steps 1")
    paths = " ".join(map(str, Path("runs").rglob("best.ckpt")))
    assert "is not statistically significant" in run_cli(f"compare {paths}")


def test_a_resumed_run_ends_with_the_same_weights():
    write_csv("sales.csv", make_sales_rows())
    flags = f"{FLAGS} --lr_scheduler StepLR --lr_scheduler.step_size 1"
    run_cli(f"fit {flags} --trainer.max_steps 12")
    expected = load_latest_checkpoint()["state_dict"]
    run_cli(f"fit {flags} --trainer.max_steps 5")
    run_cli("fit --ckpt_path last.ckpt --trainer.max_steps 12")
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("predict --ckpt_path best.ckpt --input sales.csv --explain true", "`explain` does not apply"),
        ("predict --ckpt_path best.ckpt --input sales.csv --embeddings true", "`embeddings` does not apply"),
        ("predict --ckpt_path best.ckpt --input sales.csv --carry region", "`carry` does not apply"),
        ("predict --ckpt_path best.ckpt --input sales.csv --interval 0.999", "at most 0.98"),
        ("ensemble best.ckpt last.ckpt --output both.ckpt", "zoo ensemble does not apply"),
        (f"crossval {FLAGS}", "zoo crossval does not apply"),
        (f"fit {FLAGS} --data.val history.csv", "`data.val` does not apply"),
        (f"fit {FLAGS} --model.backbone runs", "`model.backbone=runs` cannot be loaded"),
        ("fit --config forecast --data.train sales.csv --data.target units", "`data.time` and `data.horizon`"),
    ],
)
def test_inapplicable_commands_and_options_are_refused(fit_output, command, expected):
    message = get_cli_error(command).replace("`", "").replace("--", "").replace("=", " ")
    assert expected.replace("`", "").replace("=", " ") in message


@pytest.mark.slow
def test_an_export_forecasts_as_the_checkpoint_does(fit_output):
    run_cli("export --ckpt_path best.ckpt --format onnx --output exported")
    expected = get_predictions("history.csv", "--interval 0.8")
    assert run_exported_script("exported", "history.csv", "--interval", "0.8") == list(map(approx_row, expected))
    assert get_predictions("history.csv", "--interval 0.8", "exported") == list(map(approx_row, expected))
    assert "only the checkpoint can score" in get_cli_error("test --ckpt_path exported")
    write_csv("later.csv", make_sales_rows(127))
    scores = [get_scores("--data.test later.csv", checkpoint)["mase"] for checkpoint in ("exported", "best.ckpt")]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


def test_chronos_forecasts_match_its_own_pipeline():
    model = write_chronos("chronos")
    from chronos import Chronos2Pipeline

    history, future = torch.randn(2, 70, 2), torch.randn(2, 5, 3)
    history[0, :50] = torch.nan  # a shorter series
    inputs = [
        {"target": past[:, 0], "past_covariates": {"x": past[:, 1]}, "future_covariates": {"x": known[:, 0]}}
        for past, known in zip([history[0, 50:], history[1]], future, strict=True)
    ]
    expected = torch.cat(Chronos2Pipeline(model).predict(inputs, prediction_length=5))
    expected = expected[:, list(map(model.chronos_config.quantiles.index, QUANTILE_LEVELS))].mT.sort(2).values
    forecaster = ChronosForecaster.load_pretrained(fetch_record("chronos"))
    torch.testing.assert_close(forecaster(history, future), expected, rtol=1e-4, atol=1e-4)


def test_the_backtest_gives_little_weight_to_a_poor_backbone():
    write_chronos("chronos")
    write_csv("sales.csv", make_sales_rows())
    run_cli(f"fit {FLAGS} --model.backbone chronos --trainer.max_steps 40")
    Path("chronos/model.safetensors").unlink()  # the checkpoint has the weights
    checkpoint = load_latest_checkpoint("best.ckpt")
    assert 0 < checkpoint["state_dict"]["network.pretrained_weights"][1] < 0.25
    expected = checkpoint["callbacks"]["RunCheckpoints"]["best"]["mase"]
    assert get_scores(command="validate")["mase"] == pytest.approx(expected, rel=1e-4)
    assert len(get_predictions("sales.csv")) == 21
    assert "model.backbone" in get_cli_error("export --ckpt_path best.ckpt --format pt2")


def test_drift_is_refused_by_name(fit_output):
    assert "forecast models (Forecaster)" in get_cli_error("drift --ckpt_path best.ckpt --input sales.csv")
