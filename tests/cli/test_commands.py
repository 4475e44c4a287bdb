"""The commands, run as a user types them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import (
    filter_metrics,
    find_latest_file,
    fit_once,
    get_cli_error,
    get_predictions,
    get_scores,
    load_latest_checkpoint,
    read_csv,
    read_metric_history,
    run_cli,
    run_cli_subprocess,
    write_idx,
    write_images,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import zoo
from zoo.training import Trainer

IMAGE_RECIPES = ["mlp", "tiny_cnn", "vit", "resnet", "vit_finetune"]
SMALL_MLP = "--config mlp --model.hidden [32] --trainer.max_epochs 2"


@pytest.mark.parametrize("recipe", IMAGE_RECIPES, indirect=True)
def test_predict_agrees_with_test_and_needs_only_the_checkpoint(recipe, image_flags):
    write_images("held_out", per_class=7, seed=1)
    run_cli(f"fit {recipe} {image_flags} --data.test held_out --data.val_fraction 0.3 --trainer.max_epochs 8")
    scores, rows = get_scores(), get_predictions("held_out")

    assert [row["path"] for row in rows] == sorted(map(str, Path("held_out").rglob("*.png")))
    matches = [row["prediction"] == Path(row["path"]).parent.name for row in rows]
    assert scores["samples"] == 21
    assert scores["accuracy"] == sum(matches) / 21 > 0.6

    shutil.move(find_latest_file(), "moved.ckpt")
    for directory in ("photos", "runs", "cache"):
        shutil.rmtree(directory)
    assert get_predictions("held_out", checkpoint="moved.ckpt") == rows
    single_row = zoo.load("moved.ckpt").predict([rows[5]["path"]])
    assert single_row == [pytest.approx(rows[5], abs=1e-5)]


@pytest.mark.parametrize("recipe", IMAGE_RECIPES, indirect=True)
def test_every_image_model_runs_on_idx_files(recipe):
    write_idx("digits")
    run_cli(f"fit {recipe} --data MNISTDataModule --data.root digits --trainer.max_epochs 8")
    rows = get_predictions("digits/t10k-images-idx3-ubyte")
    matches = [row["prediction"] == str(index % 3) for index, row in enumerate(rows)]
    assert get_scores()["accuracy"] == sum(matches) / 60 > 0.6


def test_builtin_image_sample_is_announced():
    output = run_cli("fit --config mlp --trainer.max_epochs 2 --data ImageFolderDataModule")
    assert "sample data" in output and "--data.train" in output
    assert get_scores()["accuracy"] > 0.4


def test_run_directory_holds_logs_and_a_reproducible_config(image_flags):
    output = run_cli(f"fit {SMALL_MLP} {image_flags}")
    run = Path("runs/mlp/version_0")
    assert {path.name for path in (run / "checkpoints").iterdir()} == {"best.ckpt", "last.ckpt"}
    assert "val_accuracy" in EventAccumulator(str(run)).Reload().Tags()["scalars"]
    assert len(read_metric_history("val_loss")) == len(read_metric_history("train_loss")) == 2
    assert "sample data" not in output and "\r" not in output and "\x1b" not in output
    assert output.endswith(f"zoo test --ckpt_path {run}/checkpoints/best.ckpt\n")

    weights = load_latest_checkpoint()["state_dict"]
    run_cli(f"fit --config {run}/config.yaml")
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], weights, rtol=0, atol=0)


def test_evaluation_does_not_modify_training_files(image_flags):
    fit_once(f"{SMALL_MLP} {image_flags}")
    contents = {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}
    for command in ("test", "test", "validate", "predict --input photos"):
        run_cli(f"{command} --ckpt_path best.ckpt --config runs/mlp/version_0/config.yaml")
    assert all(path.read_bytes() == content for path, content in contents.items())
    assert json.loads(Path("runs/mlp/version_0/test/metrics.json").read_text())["samples"] == 4
    assert len(read_csv("runs/mlp/version_0/predictions.csv")) == 36


def test_bare_checkpoint_name_resolves_to_the_latest_run(image_flags):
    run_cli(f"fit {SMALL_MLP} {image_flags}")
    run_cli(f"fit --config mlp --config tiny_cnn {image_flags} --trainer.max_epochs 1")
    assert "runs/mlp/version_1/checkpoints/last.ckpt" in run_cli("test --ckpt_path last.ckpt")
    run_cli(f"fit {SMALL_MLP} {image_flags} --trainer.default_root_dir other")
    assert "other/mlp/version_0" in run_cli("test --ckpt_path best.ckpt --trainer.default_root_dir other")


def test_checkpoint_is_sufficient_from_any_directory(image_flags, monkeypatch):
    run_cli(f"fit {SMALL_MLP} {image_flags} --data.image_size 8 --data.split_seed 5 --seed_everything 9")
    expected, path = get_scores(), find_latest_file().absolute()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert filter_metrics(get_scores(checkpoint=path)) == filter_metrics(expected)


def test_scores_are_in_float32_and_do_not_depend_on_batching(image_flags):
    run_cli(f"fit {SMALL_MLP} {image_flags} --trainer.precision bf16-mixed")
    assert "32-true" in run_cli("test --ckpt_path best.ckpt")
    batched, unbatched = (get_scores(f"--data.test photos --data.batch_size {size}") for size in (64, 1))
    assert unbatched == pytest.approx(batched, abs=1e-6)


def test_override_applies_unless_the_checkpoint_fixes_the_option(image_flags):
    run_cli(f"fit --config vit {image_flags} --trainer.max_epochs 1 --model.heads 2")
    write_images("other", per_class=5, seed=3)
    assert get_scores("--data.test other")["samples"] == 15
    assert "--model.heads" in get_cli_error("test --ckpt_path best.ckpt --model.heads 3")
    assert "--data.image_size" in get_cli_error("test --ckpt_path best.ckpt --data.image_size 8")
    assert "zoo.models.MLP" in get_cli_error("test --ckpt_path best.ckpt --model MLP")


def test_changed_training_data_cannot_leak_into_the_test_set(image_flags):
    run_cli(f"fit {SMALL_MLP} {image_flags}")
    expected = get_scores()
    Path("photos").rename("renamed")
    assert filter_metrics(get_scores("--data.train renamed")) == filter_metrics(expected)
    Path("renamed/red/00.png").unlink()
    assert "changed" in get_cli_error("test --ckpt_path best.ckpt --data.train renamed")


def test_zero_fractions_train_on_all_samples(image_flags):
    output = run_cli(f"fit {SMALL_MLP} {image_flags} --data.val_fraction 0 --data.test_fraction 0")
    assert "36 train\n" in output and load_latest_checkpoint("best.ckpt")["epoch"] == 1
    assert "--data.test" in get_cli_error("test --ckpt_path best.ckpt")


def test_configs_stack_and_print():
    Path("custom.yaml").write_text("model: {init_args: {depth: 1}}\ntrainer: {max_epochs: 7}")
    printed = yaml.safe_load(run_cli("fit --config configs/vit.yaml -c custom.yaml --model.heads=6 --print_config"))
    options = printed["model"]["init_args"]
    assert (options["depth"], options["heads"], options["width"]) == (1, 6, 96)
    assert printed["trainer"]["max_epochs"] == 7


def observe_training(monkeypatch, flags):
    """Train for 2 epochs of 4 batches, and return what the run did and wrote."""
    trainers, validation_steps, fit = [], [], Trainer.fit

    def record_trainer(trainer, *args, **kwargs):
        trainers.append(trainer)
        fit(trainer, *args, **kwargs)

    def record_validation(model, on_validation_start=zoo.models.MLP.on_validation_start):
        validation_steps.append(model.global_step)
        on_validation_start(model)

    monkeypatch.setattr(Trainer, "fit", record_trainer)
    monkeypatch.setattr(zoo.models.MLP, "on_validation_start", record_validation)
    output = run_cli(f"fit {SMALL_MLP} --data.batch_size 7 {flags}")
    assert "on validation: accuracy" in output
    (trainer,) = trainers
    return {
        "steps": trainer.global_step,
        "validation_steps": validation_steps,
        "dtype": next(trainer.lightning_module.network.parameters()).dtype,
        "metrics_directories": sorted(path.parts[0] for path in Path().rglob("metrics.csv")),
        "has_checkpoint": any(Path().rglob("*.ckpt")),
        "has_epoch_checkpoint": any(Path().rglob("epoch=*.ckpt")),
        "logs_lr": any("lr-" in path.read_text() for path in Path().rglob("metrics.csv")),
        "prints_progress": "Epoch" in output,
        "prints_summary": "Trainable params" in output,
        "is_profiled": bool(getattr(trainer.profiler, "recorded_durations", None)),
    }


DEFAULT_OBSERVATIONS = {
    "steps": 8,
    "validation_steps": [4, 8],
    "dtype": torch.float32,
    "metrics_directories": ["runs"],
    "has_checkpoint": True,
    "has_epoch_checkpoint": False,
    "logs_lr": False,
    "prints_progress": True,
    "prints_summary": False,
    "is_profiled": False,
}


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("", {}),
        (
            "--trainer.fast_dev_run true",
            {"steps": 1, "validation_steps": [1], "metrics_directories": [], "has_checkpoint": False},
        ),
        ("--trainer.max_steps 3", {"steps": 3, "validation_steps": [3]}),
        ("--trainer.overfit_batches 1", {"steps": 2, "validation_steps": [1, 2]}),
        ("--trainer.logger false", {"metrics_directories": []}),
        ("--trainer.logger CSVLogger --trainer.logger.save_dir logs", {"metrics_directories": ["logs", "runs"]}),
        (
            "--trainer.enable_checkpointing false --trainer.enable_progress_bar false",
            {"has_checkpoint": False, "prints_progress": False},
        ),
        (
            "--trainer.callbacks+=ModelCheckpoint --trainer.callbacks+=LearningRateMonitor --trainer.log_every_n_steps 1",
            {"has_epoch_checkpoint": True, "logs_lr": True},
        ),
        ("--trainer.val_check_interval 0.5 --trainer.num_sanity_val_steps 1", {"validation_steps": [0, 2, 4, 6, 8]}),
        ("--trainer.check_val_every_n_epoch 2 --trainer.limit_train_batches 1", {"steps": 2, "validation_steps": [2]}),
        ("--trainer.precision 64-true", {"dtype": torch.float64}),
        ("--trainer.precision bf16-true", {"dtype": torch.bfloat16}),
        (
            "--trainer.profiler simple --trainer.enable_model_summary true",
            {"is_profiled": True, "prints_summary": True},
        ),
        ("--trainer.barebones true", {"prints_progress": False}),
    ],
)
def test_trainer_flag_has_its_effect_and_no_other(image_flags, monkeypatch, flags, changes):
    assert observe_training(monkeypatch, f"{image_flags} {flags}") == DEFAULT_OBSERVATIONS | changes


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("fit", "--config vit"),
        ("fitt", "Did you mean fit?"),
        ("fit --config vitt", "Did you mean vit?"),
        ("fit --config vit --model.dept 3", "Did you mean --model.depth?"),
        ("fit --config vit --trainer.max_epocs 3", "Did you mean --trainer.max_epochs?"),
        ("fit --config vit --model.lr 0.1", "Did you mean --optimizer.lr?"),
        ("fit --config vit --data.train photos", "photos"),
        ("fit --config vit --data.image_size 8", "--data ImageFolderDataModule"),
        ("predict --ckpt_path best.ckpt --treshold 1", "Did you mean --threshold?"),
        ("predict --threshold high", "--threshold takes NUMBER"),
        ("fit --config vit --model Vit", "Did you mean ViT?"),
        ("fit --config vit --model.width wide", "--model.width: Expected type: int"),
        ("fit --config vit --data.root nowhere", "nowhere"),
        ("fit --config vit --data.val_fraction 1", "--data.val_fraction"),
        ("fit --config vit --trainer.monitor val_acuracy", "val_accuracy"),
        ("fit --config resnet --model.backbone resnet19", "resnet19"),
        ("fit --config resnet --data.train nowhere", "nowhere"),
        ("fit --config vit --data.batch_size big", "--data.batch_size: Expected type: int"),
        ("fit --config vit --data.target y", "--data.target is not an option of MNISTDataModule"),
        ("fit --config tabular --data.target two words", "words"),
        ("fit --config", "--config"),
        ("fit --config vit --search.optimizer.lr [1,2]", "--search"),
        ("export --ckpt_path best.ckpt --format pdf", "--format"),
        ("runs --data.train t.csv", "--data.train"),
        ("test --config vit", "--ckpt_path"),
        ("test --ckpt_path best.ckpt", "runs/"),
        ("test --ckpt_path gone.ckpt", "gone.ckpt"),
    ],
)
def test_invalid_command_gets_a_short_error_and_leaves_no_run(command, expected):
    message = get_cli_error(command)
    assert expected in message and message.count("\n") < 3
    assert not Path("runs").exists()


@pytest.mark.slow
def test_invalid_command_exits_with_status_2_and_prints_only_the_error():
    Path("bad.yaml").write_text("model: {class_path: ViT, init_args: {dept: 1}}")
    result = run_cli_subprocess("fit --config bad.yaml")
    assert result.returncode == 2
    assert result.stderr == "Error: --model.dept is not an option of ViT. Did you mean --model.depth?\n"


@pytest.mark.slow
def test_in_process_use_prints_nothing_at_exit():
    """nanobind reports Triton's objects as leaks if the garbage collector is still frozen at exit."""
    code = "import gc, zoo.cli; zoo.cli.run_command('fit --config vit --print_config'.split()); assert gc.isenabled()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
