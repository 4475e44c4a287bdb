"""Conformal prediction intervals for regression."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import approx_row, get_cli_error, run_cli, run_exported_script

import zoo
from zoo.preprocessing.targets.conformal import ConformalIntervals


def make_frame(count, seed):
    """Return rows whose noise level depends on a column that does not affect the mean."""
    rng = np.random.default_rng(seed)
    x, noise_level = rng.normal(size=count), rng.choice(["low", "high"], count)
    y = 20 + 2 * x + rng.normal(size=count) * np.where(noise_level == "high", 2, 0.4)
    return pd.DataFrame({"x": x, "noise_level": noise_level, "y": y})


@pytest.mark.parametrize("transform", [pytest.param(None, marks=pytest.mark.slow), "log"])
def test_intervals_reach_their_coverage_and_scale_with_the_noise(transform):
    new = make_frame(1500, 1)
    settings = {"trainer.max_epochs": 4, "model.members": 4}
    run = zoo.fit(
        "tabular", train=make_frame(1500, 0), test=new, target="y", target_transform=transform, settings=settings
    )
    rows = run.predict(new, interval=0.8)
    low, high = (np.array([row[f"prediction_{bound}"] for row in rows]) for bound in ("low", "high"))
    is_covered, is_noisy = (low <= new.y) & (new.y <= high), new.noise_level == "high"
    assert [is_covered[is_noisy].mean(), is_covered[~is_noisy].mean()] == pytest.approx([0.8, 0.8], abs=0.06)
    assert (high - low)[is_noisy].mean() > 2.5 * (high - low)[~is_noisy].mean()
    assert run.test(interval=0.8)["coverage"] == pytest.approx(is_covered.mean())
    if transform:
        return
    assert run.test()["coverage"] == pytest.approx(0.9, abs=0.03)
    new[:20].to_csv("new.csv", index=False)
    exported = run_exported_script(run.export(), "new.csv", "--interval", "0.8")
    assert exported == list(map(approx_row, rows[:20]))


def test_coverage_holds_on_average_with_few_residuals_and_irrelevant_covariates():
    rng = np.random.default_rng(0)
    coverages = []
    for _ in range(150):
        covariates, residuals = rng.normal(size=(260, 9)), rng.exponential(size=260) - 1
        intervals = ConformalIntervals.fit(covariates[:60], residuals[:60])
        low, high = intervals.compute_offsets(0.9, covariates[60:, 0], {"numbers": covariates[60:, 1:]}, np.arange(200))
        coverages.append(np.mean((low <= residuals[60:]) & (residuals[60:] <= high)))
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.015)


def test_unsupported_interval_raises_an_error(tabular_flags):
    predict = "predict --ckpt_path best.ckpt --input houses.csv --interval"
    run_cli(f"fit {tabular_flags} --data.target price")
    assert "199" in get_cli_error(f"{predict} 0.99")
    assert re.search(r"interval.*90", get_cli_error(f"{predict} 90"))
    run_cli(f"fit {tabular_flags} --data.target price --trainer.limit_val_batches 0")
    assert re.search(r"interval.*best\.ckpt", get_cli_error(f"{predict} 0.9"))
