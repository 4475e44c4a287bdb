"""Offsets and scales keep float64 precision, in zoo and in exports."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import find_latest_file, fit_once, get_cli_error, get_predictions, get_scores, run_cli

from zoo.deploy.runtime.model import ExportedModel
from zoo.inference.graph_loading import GRAPH_LOADERS


def fit_offset_target(offset, scale, flags=""):
    """Train on one feature and a target that both have the mean `offset` and a standard deviation near `scale`."""
    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    frame = pd.DataFrame({"x": offset + scale * x, "y": offset + scale * (x + 0.1 * noise)})
    frame.to_parquet("data.parquet")
    fit_once(
        "--config tabular --data.train data.parquet --data.target y --data.task regression "
        f"--data.types.x number --model.members 2 --model.hidden [8] --trainer.max_epochs 3 {flags}"
    )
    return frame


def get_predicted_values(rows):
    return np.array([row["prediction"] for row in rows])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offset", "scale", "flags", "formats"),
    [
        (5_000_000_100, 30, "", ["onnx", "safetensors"]),  # safetensors also saves and runs a pt2 program
        (5_000_000_100, 30, "--data.target_transform log", ["onnx"]),
        (-3e-9, 1e-10, "", ["onnx"]),
    ],
)
def test_export_error_is_small_relative_to_the_standard_deviation(offset, scale, flags, formats):
    frame = fit_offset_target(offset, scale, flags)
    expected = get_predicted_values(get_predictions("data.parquet"))
    assert np.mean((expected - frame.y) ** 2) ** 0.5 < 0.4 * scale
    for format in formats:
        run_cli(f"export --ckpt_path best.ckpt --format {format} --output {format}")
        actual = get_predicted_values(ExportedModel(Path(format)).predict(frame))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * scale)


@pytest.mark.slow
def test_ensemble_predicts_scores_and_exports_the_mean():
    outputs = []
    for seed, flags in enumerate(["", "--data.split_seed 1"]):  # the first run is shared with other tests
        frame = fit_offset_target(5_000_000_100, 30, flags)
        shutil.copy(find_latest_file(), f"{seed}.ckpt")
        outputs.append(get_predicted_values(get_predictions("data.parquet", "", f"{seed}.ckpt")))
        shutil.rmtree("runs")
    run_cli("ensemble 0.ckpt 1.ckpt --output ensemble.ckpt")
    run_cli("export --ckpt_path ensemble.ckpt --output out")
    for rows in (get_predictions("data.parquet", "", "ensemble.ckpt"), ExportedModel(Path("out")).predict(frame)):
        np.testing.assert_allclose(get_predicted_values(rows), np.mean(outputs, 0), rtol=0, atol=0.003)
    (new := frame + 0.5).to_parquet("new.parquet")
    errors = get_predicted_values(get_predictions("new.parquet", "", "ensemble.ckpt")) - new.y
    metrics = get_scores("--data.test new.parquet", "ensemble.ckpt")
    assert metrics["mae"] == pytest.approx(errors.abs().mean(), rel=1e-3)


@pytest.mark.slow
def test_parity_check_rejects_an_error_that_is_small_relative_to_the_offset(monkeypatch):
    def load_shifted_graph(*arguments):
        graph = load_graph(*arguments)
        return lambda **inputs: [output + 1 for output in graph(**inputs)]

    fit_offset_target(5_000_000_100, 30)
    load_graph = GRAPH_LOADERS["pt2"]
    monkeypatch.setitem(GRAPH_LOADERS, "pt2", load_shifted_graph)
    assert "batch size 1" in get_cli_error("export --ckpt_path best.ckpt --format pt2 --output out")


def test_added_regression_metric_accumulates_in_float64():
    fit_offset_target(1_000_000, 30, "--model.metrics RelativeSquaredError")
    metrics = get_scores()
    assert metrics["relative_squared_error"] == pytest.approx(1 - metrics["r2"], abs=1e-4)
