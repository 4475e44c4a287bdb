from functools import partial
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from helpers import (
    find_latest_file,
    get_cli_error,
    get_scores,
    load_latest_checkpoint,
    read_metric_history,
    run_cli,
    write_images,
)

import zoo
from zoo.data import ImageFolderDataModule
from zoo.models import MLP, ViT
from zoo.utils.hardware import select_precision


def test_gradient_accumulation_equals_one_large_batch(image_flags):
    fit = f"fit --config vit {image_flags} --trainer.max_epochs 2 --data.augment none --trainer.precision 32 --optimizer SGD --optimizer.lr 0.1"
    run_cli(f"{fit} --data.batch_size 28")
    expected = load_latest_checkpoint()["state_dict"]
    run_cli(f"{fit} --data.batch_size 7 --trainer.accumulate_grad_batches 4")
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected)


def test_early_stopping_keeps_the_best_checkpoint(image_flags):
    run_cli(
        f"fit --config mlp {image_flags} --trainer.max_epochs 99 --trainer.patience 2 --trainer.monitor val_loss --trainer.precision 32"
    )
    losses = read_metric_history("val_loss")
    assert len(losses) == np.argmin(losses) + 3 == load_latest_checkpoint()["epoch"] + 1
    assert get_scores(command="validate")["loss"] == pytest.approx(min(losses), abs=1e-5)


def test_augmentation_and_loss_options_combine_with_workers(image_flags):
    flags = "--data.augment trivial --data.mixup 0.2 --model.focal_gamma 1 --model.class_weights balanced"
    assert "best val_balanced_accuracy" in run_cli(
        f"fit --config tiny_cnn {image_flags} --trainer.max_epochs 1 {flags}"
    )
    expected = load_latest_checkpoint()["state_dict"]
    run_cli(f"fit --config tiny_cnn {image_flags} --trainer.max_epochs 1 {flags} --data.num_workers 2")
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected)


@pytest.mark.parametrize(
    "flag",
    ["activation_checkpointing true", "channels_last false", pytest.param("compile true", marks=pytest.mark.slow)],
)
def test_speed_flags_change_neither_keys_nor_weights(image_flags, flag):
    fit = (
        f"fit --config vit {image_flags} --model.depth 1 --trainer.max_epochs 1 --trainer.precision 32 --optimizer SGD"
    )
    run_cli(fit)
    expected = load_latest_checkpoint()["state_dict"]
    with torch.compiler.set_stance(force_backend="aot_eager"):  # needs no C++ compiler
        run_cli(f"{fit} --model.{flag}")
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected)


def test_init_from_keeps_the_head_only_for_the_same_classes(image_flags):
    run_cli(f"fit --config tiny_cnn {image_flags} --trainer.max_epochs 1")
    source_weights, source_path = load_latest_checkpoint()["state_dict"], find_latest_file("last.ckpt")
    fit = f"fit --config tiny_cnn {image_flags} --trainer.max_epochs 1 --model.init_from {source_path} --optimizer.lr 0"
    write_images("others", classes=["a", "b", "c"])
    for data, keeps_head in (("photos", True), ("others", False)):
        run_cli(f"{fit} --data.train {data}")
        weights = load_latest_checkpoint()["state_dict"]
        assert weights["network.stem.0.weight"].equal(source_weights["network.stem.0.weight"])
        assert weights["network.head.weight"].equal(source_weights["network.head.weight"]) == keeps_head
    message = get_cli_error(f"{fit} --model.widths [8,8]")
    assert "--model.init_from" in message and "blocks." in message


def test_init_from_keeps_the_split(image_flags):
    run_cli(f"fit --config mlp {image_flags} --trainer.max_epochs 1")
    split = load_latest_checkpoint()["zoo"]["split"]["held_out"]
    run_cli(
        f"fit --config mlp {image_flags} --trainer.max_epochs 1 --model.init_from {find_latest_file()} --data.split_seed 1"
    )
    torch.testing.assert_close(load_latest_checkpoint()["zoo"]["split"]["held_out"], split)


def test_training_with_lightning_trainer(image_flags):
    model = MLP(hidden=(16,), optimizer=partial(torch.optim.SGD, lr=0.1))
    trainer = lightning.Trainer(max_epochs=3, enable_progress_bar=False)
    trainer.fit(model, ImageFolderDataModule("photos"))
    path = trainer.checkpoint_callback.best_model_path
    expected = trainer.test(model, ImageFolderDataModule("photos"), verbose=False)[0]["test_loss"]

    assert get_scores(checkpoint=path)["loss"] == pytest.approx(expected)
    assert len(zoo.load(path).predict("photos")) == 36
    loaded = MLP.load_from_checkpoint(path).eval()
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    lightning.Trainer(max_epochs=1, enable_progress_bar=False).fit(loaded, ImageFolderDataModule("photos"))
    key = "network.blocks.0.1.num_batches_tracked"
    assert loaded.state_dict()[key] > model.state_dict()[key]


def test_load_from_checkpoint_reads_a_cli_checkpoint(image_flags):
    run_cli(f"fit --config vit {image_flags} --trainer.max_epochs 1 --data.image_size [13,22]")
    model = ViT.load_from_checkpoint(find_latest_file())
    assert model(torch.zeros(5, 13, 22, 3, dtype=torch.uint8)).shape == (5, 3)


def test_default_precision_on_mps_is_float32():
    assert select_precision(torch.device("mps")) == "32-true"


def test_init_from_on_extended_data_holds_out_no_trained_sample(image_flags):
    fit = f"fit --config mlp {image_flags} --trainer.max_epochs 1"
    run_cli(fit)
    write_images("more", 4, seed=1)
    for path in Path("more").rglob("*.png"):
        path.rename(f"photos/{path.parent.name}/new{path.name}")
    Path("photos/red/00.png").unlink()
    run_cli(f"{fit} --model.init_from {find_latest_file()}")
    assert (get_scores()["samples"], get_scores()["overlap"], get_scores(command="validate")["overlap"]) == (5, 0, 0)
    run_cli(f"{fit} --data.val_fraction 0 --data.test_fraction 0")
    assert "--data.val_fraction" in get_cli_error(f"{fit} --model.init_from {find_latest_file()}")


def test_lightning_predict_returns_an_output_per_sample(image_flags):
    model, data = MLP(hidden=(4,)), ImageFolderDataModule("photos")
    trainer = lightning.Trainer(max_epochs=1, enable_progress_bar=False, logger=False)
    trainer.fit(model, data)
    assert sum(len(batch["output"]) for batch in trainer.predict(model, data)) == len(data.datasets["test"])
