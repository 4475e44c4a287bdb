"""`zoo crossval` scores each sample once, with a model that was not trained on it."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import find_latest_file, get_cli_error, make_house_rows, read_csv, run_cli, write_csv

import zoo


@pytest.mark.slow
@pytest.mark.parametrize("model_flags", ["mlp", "tiny_cnn", "vit", "resnet", "bilstm", "seq2seq"], indirect=True)
def test_every_model_predicts_each_sample_once(model_flags):
    run_cli(f"crossval {model_flags} --folds 2 --trainer.max_epochs 1 --trainer.logger false")
    (directory,) = Path("runs").glob("*/crossval_*")
    rows = read_csv(directory / "predictions.csv")
    summary = json.loads((directory / "metrics.json").read_text())
    sample_count = 200 if "seq2seq" in model_flags else 120 if "bilstm" in model_flags else 36
    assert len({row.get("path") or row["line"] for row in rows}) == len(rows) == summary["samples"] == sample_count
    assert [row["fold"] for row in rows].count("1") == pytest.approx(sample_count / 2, abs=2)
    assert math.isfinite(summary["loss"]) and summary["loss_std"] > 0
    metric = "exact_match" if "seq2seq" in model_flags else "accuracy"
    assert summary[metric] == pytest.approx(np.mean([row["prediction"] == row["target"] for row in rows]), abs=0.02)
    assert (directory / "ensemble.ckpt").exists() == ("seq2seq" not in model_flags)


def test_each_fold_has_whole_groups_and_its_own_preprocessing(tabular_flags):
    write_csv("houses.csv", [row | {"owner": index // 3} for index, row in enumerate(make_house_rows())])
    run_cli(
        f"crossval {tabular_flags} --model.members 2 --data.target band --data.group owner --folds 4 --trainer.logger false"
    )
    (directory,) = Path("runs/tabular").iterdir()
    rows = read_csv(directory / "predictions.csv")
    assert [int(row["line"]) for row in rows] == list(range(2, 122))
    folds = np.array([int(row["fold"]) for row in rows])
    assert (folds.reshape(40, 3) == folds[::3, None]).all()
    is_correct = np.array([row["prediction"] == row["target"] for row in rows])
    accuracies = [is_correct[folds == fold].mean() for fold in range(1, 5)]
    summary = json.loads((directory / "metrics.json").read_text())
    assert summary["accuracy"] == pytest.approx(np.mean(accuracies))
    assert summary["accuracy_std"] == pytest.approx(np.std(accuracies, ddof=1))
    medians = set()
    for fold in range(1, 5):
        entry = torch.load(directory / f"fold_{fold}/checkpoints/best.ckpt")["zoo"]
        assert entry["split"]["held_out"]["test"].tolist() == np.flatnonzero(folds == fold).tolist()
        assert set(folds[entry["split"]["out_of_fold"]]) == {1, 2, 3, 4} - {fold}
        medians.add(tuple(entry["description"]["inputs"]["Columns"]["medians"]))
    assert len(medians) == 4


def test_repeated_command_trains_only_the_unfinished_folds(tabular_flags):
    command = f"crossval {tabular_flags} --model.members 2 --data.target price --folds 2 --trainer.logger false"
    run_cli(command)
    (directory,) = Path("runs/tabular").iterdir()
    expected = (directory / "predictions.csv").read_text()
    finished_checkpoint = directory / "fold_1/checkpoints/last.ckpt"
    modified_time = finished_checkpoint.stat().st_mtime_ns
    shutil.rmtree(directory / "fold_2")
    assert run_cli(command).count("Plan") == 1
    assert (directory / "predictions.csv").read_text() == expected
    assert finished_checkpoint.stat().st_mtime_ns == modified_time
    assert run_cli(f"{command} --optimizer.lr 0.1").count("Plan") == 2


def test_folds_that_would_give_biased_scores_are_rejected(tabular_flags):
    run_cli(f"fit {tabular_flags} --model.members 2 --data.target price --trainer.max_epochs 1")
    flags = f"--model.members 2 --data.target price --model.init_from {find_latest_file()}"
    message = get_cli_error(f"crossval {tabular_flags} {flags}")
    assert "--model.init_from" in message and "108" in message
    write_csv("houses.csv", [*make_house_rows(), make_house_rows(1, seed=5)[0] | {"band": "singleton"}])
    assert "'singleton'" in get_cli_error(f"crossval {tabular_flags} --data.target band")


def test_folds_that_share_frozen_features_score_their_own_images(image_flags, backbone_flags):
    run_cli(f"crossval --config vit_finetune {backbone_flags['vit_finetune']} {image_flags} --folds 2")
    models = {fold: zoo.load(next(Path("runs").rglob(f"fold_{fold}/checkpoints/best.ckpt"))) for fold in "12"}
    for row in read_csv(find_latest_file("predictions.csv"))[::5]:
        (expected,) = models[row["fold"]].predict(row["path"])
        assert float(row["probability_red"]) == pytest.approx(expected["probability_red"], abs=1e-3)
