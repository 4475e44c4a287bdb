"""Tables with texts and images among their columns."""

import logging
import signal
from pathlib import Path

import lightning
import numpy as np
import pytest
from helpers import (
    approx_row,
    find_latest_file,
    get_cli_error,
    get_predictions,
    get_scores,
    load_latest_checkpoint,
    make_listing_rows,
    run_cli,
    write_csv,
)

import zoo
from zoo.models import TabularEnsemble


@pytest.fixture(autouse=True)
def short_tabular_stage(monkeypatch):
    """Train the tabular stage for 8 epochs in place of 60."""
    monkeypatch.setattr(TabularEnsemble, "preferred_epochs", 4)


@pytest.mark.slow
def test_each_column_type_improves_the_score(multimodal_flags):
    write_csv("listings.csv", make_listing_rows(300))
    write_csv("new.csv", make_listing_rows(90, seed=1))
    fit = (
        f"fit {multimodal_flags} --data.test new.csv --model.finetune whole --optimizer.lr 0.01 --trainer.max_epochs 6"
    )
    output = run_cli(fit)
    assert "Text      text" in output and "Image     photo" in output
    full_rmse = get_scores()["rmse"]
    for excluded in ("text", "photo", "area,town"):
        run_cli(f"{fit} --data.exclude {excluded}")
        assert get_scores()["rmse"] > 1.3 * full_rmse


def test_uninformative_texts_do_not_degrade_the_score(multimodal_flags):
    rng = np.random.default_rng(0)
    rows = [row | {"price": round(np.sin(row["area"] / 20) + rng.normal(0, 0.1), 3)} for row in make_listing_rows(450)]
    write_csv("listings.csv", rows)
    run_cli(f"fit {multimodal_flags} --data.exclude photo --data.test_fraction 0.3")
    assert get_scores()["rmse"] < 0.16


@pytest.mark.parametrize(("target", "metric"), [("band", "accuracy"), ("band,large", "micro_f1")])
def test_classes_and_labels_with_several_texts_and_missing_values(multimodal_flags, target, metric):
    rows = [
        {"area": row["area"], "text": row["text"], "title": "" if index % 4 else "a film"}
        | {"photo": row["photo"] if index % 5 else "", "band": int(row["area"] > 100)}
        | {"large": int(row["area"] > 150)}
        for index, row in enumerate(make_listing_rows())
    ]
    write_csv("listings.csv", rows)
    run_cli(f"fit {multimodal_flags} --data.target {target} --data.text text,title --data.test_fraction 0.3")
    assert get_scores()[metric] > 0.8
    model = zoo.load(find_latest_file())
    assert model.data_spec.inputs.text_columns == ["title", "text"]
    file_predictions = get_predictions("listings.csv")
    assert [model.predict([row])[0] for row in rows[:6]] == list(map(approx_row, file_predictions[:6]))


def test_unreadable_image_is_reported_or_skipped(multimodal_flags):
    rows = make_listing_rows()
    Path(rows[2]["photo"]).write_text("not an image")
    assert rows[2]["photo"] in get_cli_error(f"fit {multimodal_flags}")
    assert "95 train" in run_cli(f"fit {multimodal_flags} --data.skip_unreadable true")
    write_csv("new.csv", rows[:5])
    assert "new.csv, line 4" in get_cli_error("predict --ckpt_path best.ckpt --input new.csv")
    predictions = get_predictions("new.csv", "--skip_unreadable true --carry area")
    write_csv("new.csv", rows[:2] + rows[3:5])
    assert predictions == list(map(approx_row, get_predictions("new.csv", "--carry area")))


def test_only_the_text_encoder_and_the_head_are_trained(multimodal_flags):
    run_cli(f"fit {multimodal_flags} --trainer.max_epochs 1 --seed_everything 7")
    before = load_latest_checkpoint()["state_dict"]
    assert load_latest_checkpoint()["MultimodalDataModule"]["seed"] == 7  # the tabular stage restores the generator
    run_cli("fit --ckpt_path last.ckpt --trainer.max_epochs 2")
    changed = (key for key, value in load_latest_checkpoint()["state_dict"].items() if not value.equal(before[key]))
    assert {key.split(".")[2] for key in changed} == {"text", "weight", "bias"}
    assert "Weights" in run_cli(f"fit {multimodal_flags} --model.init_from {find_latest_file()}")


@pytest.mark.parametrize("mode", ["top", "whole"])
def test_image_encoder_trains_at_its_own_learning_rate(multimodal_flags, mode):
    flags = f"--data.include photo --model.image_finetune {mode} --model.image_lr_factor 0.1"
    run_cli(f"fit {multimodal_flags} {flags} --trainer.max_epochs 1")
    before = load_latest_checkpoint()["state_dict"]
    run_cli("fit --ckpt_path last.ckpt --trainer.max_epochs 2")
    checkpoint = load_latest_checkpoint()
    changed = [key for key, value in checkpoint["state_dict"].items() if not value.equal(before[key])]
    assert any("image.backbone.blocks" in key for key in changed)
    assert any("patch_embed" in key for key in changed) == (mode == "whole")
    groups = checkpoint["optimizer_states"][0]["param_groups"]
    assert {group["lr_factor"] for group in groups if "image" in group["param_names"][0]} == {0.05}


def test_table_without_texts_or_images_suggests_tabular(multimodal_flags):
    assert "tabular" in get_cli_error(f"fit {multimodal_flags} --data.exclude text,photo")


def test_lightning_trainer_logs_its_devices_once(multimodal_flags, encoder_directory, monkeypatch, caplog):
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    data = zoo.data.MultimodalDataModule(train="listings.csv", target="price", exclude="photo")
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_progress_bar=False)
    trainer.fit(zoo.models.Multimodal(backbone=str(encoder_directory)), data)
    assert caplog.text.count("GPU available:") == caplog.text.count("`Trainer.fit` stopped") == 1


def test_keyboard_interrupt_in_the_tabular_stage_propagates(multimodal_flags, encoder_directory, monkeypatch):
    handler = signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(TabularEnsemble, "training_step", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    data = zoo.data.MultimodalDataModule(train="listings.csv", target="price", exclude="photo")
    with pytest.raises(KeyboardInterrupt):
        zoo.training.Trainer().fit(zoo.models.Multimodal(backbone=str(encoder_directory)), data)
    assert signal.getsignal(signal.SIGINT) is handler
