"""A frozen encoder's saved head is also fitted on the validation rows, and no score comes from rows that it saw."""

from pathlib import Path

import pytest
import torch
from helpers import (
    find_latest_file,
    fit_once,
    get_scores,
    load_latest_checkpoint,
    make_review_rows,
    read_metric_history,
    run_cli,
    write_csv,
)

import zoo
from zoo.data import TextDataModule
from zoo.models import TextTransformer


@pytest.fixture
def fit_flags(encoder_directory):
    write_csv("reviews.csv", make_review_rows())
    return (
        "--config text_finetune --data.train reviews.csv --data.text text --data.target label --trainer.logger true "
        f"--model.backbone {encoder_directory} --model.finetune head --data.test_fraction 0"
    )


@pytest.fixture
def checkpoint(fit_flags):
    fit_once(f"{fit_flags} --data.val_fraction 0.3")
    return load_latest_checkpoint("best.ckpt")


def write_validation_rows(checkpoint):
    rows = make_review_rows()
    return write_csv("val.csv", [rows[index] for index in checkpoint["zoo"]["split"]["held_out"]["val"]])


def test_saved_head_equals_a_head_fitted_without_validation(fit_flags, checkpoint):
    refitted = zoo.load(find_latest_file()).network.head
    run_cli(f"fit {fit_flags} --data.val_fraction 0")
    torch.testing.assert_close(refitted.weight, zoo.load(find_latest_file()).network.head.weight, atol=0.02, rtol=0)
    assert not torch.allclose(refitted.weight, checkpoint["zoo"]["refit"]["holdout_head"]["weight"], atol=0.02)


def test_validation_scores_the_head_that_has_not_seen_its_rows(checkpoint):
    (fit_loss,) = read_metric_history("val_loss")
    assert "Overlap" not in run_cli("validate --ckpt_path best.ckpt")
    assert get_scores(command="validate")["loss"] == pytest.approx(fit_loss, rel=1e-4)
    model = TextTransformer.load_from_checkpoint(find_latest_file())
    data = TextDataModule.load_from_checkpoint(find_latest_file())
    assert zoo.training.Trainer().validate(model, data)[0]["val_loss"] == pytest.approx(fit_loss, rel=1e-4)


@pytest.mark.parametrize(("command", "option"), [("test", "test"), ("validate", "val")])
def test_validation_rows_in_another_file_count_as_overlap(checkpoint, command, option):
    scores = get_scores(f"--data.{option} {write_validation_rows(checkpoint)}", command=command)
    assert scores["loss"] < read_metric_history("val_loss")[0] and scores["overlap"] == scores["samples"]


def test_ensemble_validates_on_the_held_out_rows(checkpoint):
    Path("copy.ckpt").write_bytes(find_latest_file().read_bytes())
    run_cli(f"ensemble {find_latest_file()} copy.ckpt --output both.ckpt")
    loss = get_scores(checkpoint="both.ckpt", command="validate")["loss"]
    assert loss == pytest.approx(read_metric_history("val_loss")[0], rel=1e-4)


@pytest.mark.parametrize("flags", ["--ckpt_path best.ckpt", "{fit} --data.val_fraction 0.3 --model.init_from {path}"])
def test_training_continues_from_the_holdout_head(fit_flags, checkpoint, flags):
    run_cli(f"fit {flags.format(fit=fit_flags, path=find_latest_file())} --trainer.max_epochs 1")
    last = load_latest_checkpoint()
    assert last["global_step"] > 0 and "refit" not in last["zoo"]
    expected = checkpoint["zoo"]["refit"]["holdout_head"]["weight"]
    torch.testing.assert_close(last["state_dict"]["network.head.weight"], expected, atol=0.005, rtol=0)


def test_given_validation_set_is_never_fitted(fit_flags):
    run_cli(f"fit {fit_flags} --data.val {write_csv('val.csv', make_review_rows(30, seed=1))}")
    assert "refit" not in load_latest_checkpoint("best.ckpt")["zoo"]


def test_threshold_is_chosen_with_the_holdout_head_and_keeps_the_refit(checkpoint):
    run_cli("threshold --ckpt_path best.ckpt --positive good --output tuned.ckpt")
    tuned = torch.load("tuned.ckpt")
    torch.testing.assert_close(tuned["state_dict"], checkpoint["state_dict"], rtol=0, atol=0)
    holdout = checkpoint["zoo"].pop("refit")["holdout_head"]
    checkpoint["state_dict"] |= {f"network.head.{name}": weight for name, weight in holdout.items()}
    torch.save(checkpoint, "holdout.ckpt")
    run_cli("threshold --ckpt_path holdout.ckpt --positive good --output expected.ckpt")
    thresholds = [zoo.load(path).data_spec.target.thresholds for path in ("tuned.ckpt", "expected.ckpt")]
    assert thresholds[0] == pytest.approx(thresholds[1]) and thresholds[0]
