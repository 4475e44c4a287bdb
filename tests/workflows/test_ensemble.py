"""Ensembles from `zoo ensemble` and from cross-validation."""

from pathlib import Path

import numpy as np
import pytest
from helpers import (
    approx_row,
    find_latest_file,
    get_cli_error,
    get_predictions,
    get_scores,
    make_churn_rows,
    make_house_rows,
    make_review_rows,
    read_csv,
    run_cli,
    run_exported_script,
    write_csv,
)

import zoo


def fit_checkpoint(flags):
    run_cli(f"fit {flags} --trainer.logger false")
    return find_latest_file()


@pytest.mark.slow
def test_different_recipes_predict_score_and_export_as_their_mean(bilstm_flags, text_finetune_flags):
    members = fit_checkpoint(bilstm_flags), fit_checkpoint(text_finetune_flags)
    run_cli(f"ensemble {members[0]} {members[1]} --output both.ckpt")
    write_csv("new.csv", make_review_rows(20, seed=1))
    *member_rows, rows = (get_predictions("new.csv", "", path) for path in (*members, "both.ckpt"))
    for column in ("probability_good", "probability_odd"):
        means = np.mean([[row[column] for row in predictions] for predictions in member_rows], 0)
        assert [row[column] for row in rows] == pytest.approx(means, abs=1e-6)
    assert get_scores("", "both.ckpt")["samples"] == 12
    get_scores("--data.test new.csv", "both.ckpt")
    confidences = [float(row["confidence"]) for row in read_csv("scores/predictions.csv")]
    assert confidences == pytest.approx([row["confidence"] for row in rows], abs=1e-5)
    run_cli("export --ckpt_path both.ckpt --output out")
    assert run_exported_script("out", "new.csv") == list(map(approx_row, rows))
    assert "both.ckpt" in run_cli(f"compare both.ckpt {members[0]} --part val")
    assert "ensemble" in get_cli_error("fit --ckpt_path both.ckpt")
    assert "ensemble" in get_cli_error(f"fit {bilstm_flags} --model.init_from both.ckpt")


def test_samples_that_a_member_was_trained_on_are_not_scored(tabular_flags):
    flags = f"{tabular_flags} --data.target price --model.members 2 --data.test_fraction 0.5"
    first, second = fit_checkpoint(flags), fit_checkpoint(f"{flags} --data.split_seed 1 --data.exclude garden")
    run_cli(f"ensemble {first} {second}")
    lines = []
    for path in (first, second, "ensemble.ckpt"):
        scores = get_scores("", path)
        lines.append({row["line"] for row in read_csv("scores/predictions.csv")})
    assert lines[2] == lines[0] & lines[1] and scores["overlap"] == 0
    (row,) = zoo.load("ensemble.ckpt").predict(make_house_rows(1), interval=0.8, explain=True)
    assert row["prediction_low"] < row["prediction"] < row["prediction_high"] and row["explanation"]
    assert "2 classes" in get_cli_error(f"ensemble {first} {fit_checkpoint(f'{flags} --data.target band')}")


def test_members_with_different_image_sizes_skip_an_unreadable_image(image_flags):
    flags = f"--config mlp {image_flags} --trainer.max_epochs 1"
    run_cli(f"ensemble {fit_checkpoint(flags)} {fit_checkpoint(f'{flags} --data.image_size 8')}")
    assert get_scores("", "ensemble.ckpt")["samples"] == 4
    Path("photos/red/00.png").write_text("broken")
    assert len(get_predictions("photos", "--skip_unreadable true --explain true", "ensemble.ckpt")) == 35


def test_crossval_writes_an_ensemble_and_ranks_label_errors():
    rows = [row | {"status": "Churned" if row["months"] < 20 else "Stayed"} for row in make_churn_rows(400)]
    for row in rows[::20]:
        row["status"] = "Stayed" if row["status"] == "Churned" else "Churned"
    write_csv("churn.csv", rows)
    write_csv("new.csv", make_churn_rows(50, seed=1))
    flags = "--config tabular --data.train churn.csv --data.target status --trainer.max_epochs 5 --model.members 2"
    run_cli(f"crossval {flags} --folds 3 --trainer.logger false")
    (directory,) = Path("runs/tabular").iterdir()
    issues = read_csv(directory / "label_issues.csv")
    assert len(issues) == 400 and sum((int(row["line"]) - 2) % 20 == 0 for row in issues[:40]) >= 18
    assert (directory / "label_issues.html").read_text("utf-8").count('class="card"') == 96
    assert "--data.test" in get_cli_error(f"test --ckpt_path {directory}/ensemble.ckpt")
    run_cli(f"threshold --ckpt_path {directory}/ensemble.ckpt --positive Churned --output tuned.ckpt")
    scores = get_scores("--data.test new.csv", "tuned.ckpt")
    seen = {tuple(row.values())[:3] for row in rows}
    unseen = [row for row in make_churn_rows(50, seed=1) if tuple(row.values())[:3] not in seen]
    assert scores["samples"] == len(unseen) < 50 and "recall" in scores
