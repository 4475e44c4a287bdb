"""The end of a run: its last validation, signals that arrive late, and its stored state."""

import json
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch
from helpers import find_latest_file, get_scores, load_latest_checkpoint, read_csv, read_metric_history, run_cli
from lightning import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging, Timer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data._utils import signal_handling

from zoo.cli import run_command
from zoo.models import MLP
from zoo.models.validation_scheduler import ValidationScheduler
from zoo.training.callbacks.checkpointing import RunCheckpoints
from zoo.training.callbacks.weight_averaging import EpochAveraging

# 4 steps per epoch on `photos`
FIT = "fit --config mlp --model.hidden [8] --data ImageFolderDataModule --data.batch_size 7"
# Every validation after the first halves the learning rate.
PLATEAU = (
    "--lr_scheduler ReduceLROnPlateau --lr_scheduler.patience 0 --lr_scheduler.factor 0.5 "
    "--lr_scheduler.threshold 100 --lr_scheduler.threshold_mode abs"
)


@pytest.mark.parametrize(
    ("flags", "step_count"),
    [
        ("--trainer.max_steps 3", 3),
        ("--trainer.max_steps 6 --trainer.check_val_every_n_epoch 5", 6),
        ("--trainer.max_epochs 3 --trainer.check_val_every_n_epoch 2", 12),
        ("--trainer.max_epochs 1 --trainer.val_check_interval 3", 4),
    ],
)
def test_last_step_is_validated(image_flags, flags, step_count):
    run_cli(f"{FIT} {image_flags} {flags} --trainer.monitor val_loss")
    losses = read_metric_history("val_loss")
    assert load_latest_checkpoint()["global_step"] == step_count
    assert losses[-1] == pytest.approx(get_scores("", "last.ckpt", "validate")["loss"], abs=1e-2)
    assert load_latest_checkpoint("best.ckpt")["callbacks"]["RunCheckpoints"]["best"]["loss"] == pytest.approx(
        min(losses)
    )
    assert str(step_count - 1) in [row["step"] for row in read_validation_rows()]


def read_validation_rows():
    return [row for row in read_csv(find_latest_file("metrics.csv")) if row["val_loss"]]


@pytest.mark.parametrize("schedule", [PLATEAU, f"{PLATEAU} --trainer.val_check_interval 2"])
def test_run_that_ended_mid_epoch_resumes_bit_identical(image_flags, schedule):
    run_cli(f"{FIT} {image_flags} {schedule} --trainer.max_steps 13")
    expected = load_latest_checkpoint()
    run_cli(f"{FIT} {image_flags} {schedule} --trainer.max_steps 6")
    for step_count in (7, 13, 13):
        run_cli(f"fit --ckpt_path last.ckpt --trainer.max_steps {step_count}")
    assert load_latest_checkpoint()["epoch"] == expected["epoch"] == 3
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected["state_dict"], rtol=0, atol=0)


def test_max_time_ends_on_a_validated_optimizer_step(image_flags, monkeypatch):
    fit = f"{FIT} {image_flags} --trainer.max_epochs 2 --trainer.accumulate_grad_batches 2"
    fit += " --trainer.check_val_every_n_epoch 2"
    run_cli(fit)
    expected = load_latest_checkpoint()["state_dict"]
    batches = []
    with monkeypatch.context() as patch:
        patch.setattr(MLP, "on_train_batch_start", lambda *_: batches.append(None))
        patch.setattr(Timer, "time_elapsed", lambda *_: 100.0 * len(batches))
        run_cli(f"{fit} --trainer.max_time 00:00:01:00")
    assert len(batches) == 2 and load_latest_checkpoint("best.ckpt")["callbacks"]["RunCheckpoints"]["best_step"] == 1
    run_cli("fit --ckpt_path last.ckpt --trainer.max_time 01:00:00:00")
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected, rtol=0, atol=0)


def test_signal_in_the_last_step_sets_the_exit_code(image_flags):
    Path("signal.json").write_text(json.dumps([3, 0, "SIGTERM"]))
    with pytest.raises(SystemExit) as exit_info:
        run_command(
            f"{FIT} {image_flags} --trainer.max_epochs 1 --trainer.callbacks+=training.callbacks.SignalSender".split()
        )
    assert exit_info.value.code == 143 and load_latest_checkpoint()["global_step"] == 4


def test_workers_are_direct_children_and_survive_a_signal_at_startup(image_flags, monkeypatch):
    """A forkserver between the trainer and its workers would be killed by a signal to the process group."""
    if multiprocessing.get_start_method() == "spawn":
        pytest.skip("spawned workers do not inherit the patch")

    def send_signal():
        Path(f"parent_{os.getppid()}").touch()
        install_handlers()
        os.kill(os.getpid(), signal.SIGTERM)

    install_handlers = signal_handling._set_worker_signal_handlers
    monkeypatch.setattr(signal_handling, "_set_worker_signal_handlers", send_signal)
    run_cli(f"{FIT} {image_flags} --trainer.max_epochs 1 --data.num_workers 1")
    assert [path.name for path in Path().glob("parent_*")] == [f"parent_{os.getpid()}"]


def test_callback_state_keys_do_not_depend_on_class_names():
    config = {section: {"class_path": "zoo.Any"} for section in ("model", "data")}
    arguments = {RunCheckpoints: (None, config, "val_loss", None), EpochAveraging: (StochasticWeightAveraging(0.1),)}
    arguments[ValidationScheduler] = (None,)
    keys = {type("Renamed", (cls,), {})(*values).state_key for cls, values in arguments.items()}
    assert keys == {"RunCheckpoints", "EpochAveraging", "ValidationScheduler"}
    assert find_stateful_callbacks(Callback) == set(arguments)


def find_stateful_callbacks(base):
    classes = {cls for subclass in base.__subclasses__() for cls in find_stateful_callbacks(subclass)}
    is_stateful = base.__module__.startswith("zoo.") and base.state_dict is not Callback.state_dict
    return classes | {base} if is_stateful else classes


@pytest.mark.parametrize("model_flags", ["tiny_cnn"], indirect=True)
def test_logging_the_graph_does_not_change_training(model_flags):
    fit = f"fit {model_flags} --trainer.max_epochs 1 --model.activation_checkpointing true"
    run_cli(fit)
    expected = load_latest_checkpoint()["state_dict"]
    run_cli(f"{fit} --trainer.log_graph true")
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected, rtol=0, atol=0)
    nodes = EventAccumulator(str(find_latest_file().parent.parent)).Reload().Graph().node
    names = {node.name for node in nodes}
    assert len(names) == len(nodes) and all(set(node.input) <= names for node in nodes)
    assert any(node.op == "aten.linear.default" and "head" in node.name for node in nodes)
