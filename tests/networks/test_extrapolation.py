"""Linear extrapolation of tabular regression beyond the training range."""

import numpy as np
import pytest
import torch
from helpers import find_latest_file, get_predictions, get_scores, load_latest_checkpoint, run_cli, write_csv

import zoo

FLAGS = "--config tabular --data.train line.csv --data.target y --data.time none --model.hidden [32] --model.dropout 0 --model.members 4 --data.batch_size 64 --trainer.max_epochs 15 --trainer.check_val_every_n_epoch 5"


def format_day(offset):
    return str(np.datetime64("2020-01-01") + np.timedelta64(offset, "D"))


@pytest.fixture(autouse=True)
def write_linear_data():
    """Write y = 3x + days / 2, for x up to 100 and days up to 200."""
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(400):
        x, days = round(rng.uniform(0, 100), 2), rng.integers(200)
        y = 3 * x + days / 2 + rng.normal(0, 3)
        rows.append({"x": x, "day": format_day(days), "noise": rng.normal(), "y": y, "big": y > 200})
    write_csv("both.csv", rows)
    write_csv("line.csv", [{key: row[key] for key in ("x", "day", "noise", "y")} for row in rows])


def predict_points(*points):
    write_csv("new.csv", [{"x": x, "day": format_day(days), "noise": noise} for x, days, noise in points])
    return [row["prediction"] for row in get_predictions("new.csv")]


def test_predictions_extrapolate_for_one_range_width_and_then_saturate():
    run_cli(f"fit {FLAGS}")
    actual = predict_points((150, 100, 0), (-50, 100, 0), (50, 300, 0))
    assert actual == pytest.approx([500, -100, 300], abs=30)
    far, farther, noisy, noisier = predict_points((210, 9, 0), (1e9, 9, 0), (50, 9, 5), (50, 9, 50))
    assert far == pytest.approx(farther) and noisy == pytest.approx(noisier)

    network = zoo.load(find_latest_file()).network
    trends, codes = network.trends, torch.empty(53, 0, dtype=torch.long)
    in_range = torch.lerp(*trends.bounds, torch.rand(50, 1))
    in_range = torch.cat([in_range, trends.bounds, torch.full_like(in_range[:1], torch.nan)])
    cyclic_date_features = torch.zeros(1, 7).index_fill(1, torch.arange(2, 6), 1000)
    assert trends(cyclic_date_features).item() == 0
    with_extrapolation, network.trends = network(in_range, codes), None
    assert with_extrapolation.equal(network(in_range, codes))


def test_init_from_refits_the_slopes():
    run_cli(f"fit {FLAGS} --model.extrapolate false --trainer.max_epochs 3 --trainer.check_val_every_n_epoch 1")
    run_cli(f"fit {FLAGS} --model.init_from {find_latest_file()}")
    assert predict_points((150, 100, 0)) == pytest.approx([500], abs=30)
    run_cli(
        f"fit {FLAGS} --model.init_from {find_latest_file()} --data.train both.csv --data.target big --data.exclude y --trainer.max_epochs 1"
    )
    assert "network.trends.slopes" not in load_latest_checkpoint()["state_dict"]


def test_regression_trains_and_scores_in_true_bfloat16():
    run_cli(f"fit {FLAGS} --trainer.precision bf16-true")
    assert get_scores()["r2"] > 0.95
    assert get_scores("--trainer.precision bf16-true")["r2"] > 0.95
    assert predict_points((50, 100, 0), (150, 100, 0)) == pytest.approx([200, 500], abs=30)
