import contextlib
import errno
import io
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cluster import run_processes
from helpers import (
    REPO_ROOT,
    find_latest_file,
    fit_once,
    get_cli_error,
    load_latest_checkpoint,
    read_csv,
    read_metric_history,
    run_cli,
)

from zoo.artifacts import checkpoints
from zoo.cli import run_command
from zoo.models import MLP, TabularEnsemble

# The other tests in this file resume mlp, and multimodal contains the text encoder of text_finetune.
MODELS = ["tiny_cnn", "vit", "resnet", "tabular", "bilstm", "seq2seq", "seq2seq_finetune", "multimodal"]
WORKER_MODELS = ["tiny_cnn", "tabular", "seq2seq"]  # with augmentation, folds and variable lengths
SMALL_MLP = "--config mlp --model.hidden [16]"
SEND_SIGNAL = "--trainer.callbacks+=training.callbacks.SignalSender"


def fit_until_signal(flags, batch_index, signal_name="SIGTERM"):
    """Run `zoo fit`, send it a signal after `batch_index`, and return its output."""
    Path("signal.json").write_text(json.dumps([batch_index, 0, signal_name]))
    output = io.StringIO()
    with pytest.raises(SystemExit) as exit_info, contextlib.redirect_stdout(output):
        run_command(shlex.split(f"fit {flags} {SEND_SIGNAL}"))
    Path("signal.json").unlink()
    assert exit_info.value.code == {"SIGTERM": 143, "SIGINT": 130}[signal_name]
    return output.getvalue()


def load_run_state():
    """Return the last and best weights, and metrics.csv without train_loss, whose buffer a resume resets."""
    rows = [row | {"train_loss": ""} for row in read_csv(find_latest_file("metrics.csv"))]
    return (load_latest_checkpoint()["state_dict"], load_latest_checkpoint("best.ckpt")["state_dict"], rows)


def assert_same_run_state(actual, expected):
    torch.testing.assert_close(actual[:2], expected[:2], rtol=0, atol=0)
    assert actual[2] == expected[2]


@pytest.mark.parametrize(
    ("model_flags", "worker_count"),
    [(name, 0) for name in MODELS] + [pytest.param(name, 1, marks=pytest.mark.slow) for name in WORKER_MODELS],
    indirect=["model_flags"],
)
def test_run_interrupted_mid_epoch_resumes_bit_identical(model_flags, worker_count, monkeypatch):
    monkeypatch.setattr(TabularEnsemble, "preferred_epochs", 1)  # the length of multimodal's tabular stage
    flags = f"{model_flags} --data.num_workers {worker_count}"
    flags += (
        " --data.augment resized_trivial --data.mixup 0.2 --data.cutmix 1 --data.erasing 0.5"
        if "photos" in flags
        else ""
    )
    flags += " --model.finetune gradual" if "resnet" in flags else " --model.dropout 0.2"
    run_cli(f"fit {flags}")
    expected = load_run_state()
    output = fit_until_signal(flags, 5)
    assert load_latest_checkpoint()["global_step"] == 6
    run_cli(f"{output.rpartition('Resume    zoo ')[2]} {SEND_SIGNAL}")
    assert_same_run_state(load_run_state(), expected)
    assert find_latest_file().parent.parent.name == "version_1"


SCHEDULES = {
    "accumulation": "--trainer.accumulate_grad_batches 3 --trainer.max_epochs 3",
    "steps": "--trainer.max_steps 10 --trainer.max_epochs null --trainer.val_check_interval 2",
    "plateau": "--trainer.max_epochs 30 --trainer.patience 3 --optimizer.lr 0.05 --trainer.monitor val_loss "
    "--lr_scheduler ReduceLROnPlateau --lr_scheduler.patience 0",
    "epochs": "--trainer.max_epochs 3 --lr_scheduler StepLR --lr_scheduler.step_size 1",
}


# An epoch has 4 batches, so index 3 is its last.
@pytest.mark.parametrize(
    ("schedule", "batch_index"),
    [(name, 3) for name in SCHEDULES]
    + [("accumulation", 0), ("accumulation", 2), ("steps", 0), ("steps", 1), ("plateau", 6), ("epochs", 2)],
)
def test_interrupt_at_any_batch_preserves_the_schedule_and_best_score(image_flags, schedule, batch_index):
    flags = f"{SMALL_MLP} {image_flags} --data.batch_size 7 {SCHEDULES[schedule]}"
    fit_once(flags)
    expected = load_run_state()
    fit_until_signal(flags, batch_index, "SIGINT")
    run_cli(f"fit --ckpt_path last.ckpt {SEND_SIGNAL}")
    assert_same_run_state(load_run_state(), expected)
    run_cli(f"fit --ckpt_path last.ckpt {SEND_SIGNAL}")  # a finished run stays finished
    assert_same_run_state(load_run_state(), expected)


@pytest.mark.parametrize("length", ["--trainer.max_epochs 4", "--trainer.max_steps 16"])
def test_end_of_epoch_checkpoints_resume_bit_identical(image_flags, length, monkeypatch):
    write = checkpoints.write_checkpoint

    def write_with_copy(contents, path):
        write(contents, path)
        shutil.copy(path, f"{contents['global_step']}-{Path(path).name}")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_checkpoint", write_with_copy)
        run_cli(f"fit {SMALL_MLP} {image_flags} --data.batch_size 7 {length}")
    expected, original_path = load_latest_checkpoint()["state_dict"], find_latest_file("last.ckpt")
    before = original_path.read_bytes()
    for name in ("4-best.ckpt", "8-last.ckpt"):
        run_cli(f"fit --ckpt_path {name}")
        torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected, rtol=0, atol=0)
        assert find_latest_file().parent == find_latest_file("last.ckpt").parent != original_path.parent
    assert original_path.read_bytes() == before


def test_last_checkpoint_is_saved_when_it_is_not_the_best(image_flags):
    run_cli(f"fit --config mlp {image_flags} --trainer.max_epochs 12 --trainer.monitor val_loss --optimizer.lr 0.05")
    assert load_latest_checkpoint()["epoch"] == 11 > load_latest_checkpoint("best.ckpt")["epoch"]
    run_cli("fit --ckpt_path last.ckpt --trainer.max_epochs 13")
    assert len(read_metric_history("val_loss")) == 13 and len(list(Path("runs").rglob("*.ckpt"))) == 2


def test_resuming_rejects_changed_options_and_data(image_flags):
    run_cli(f"fit {SMALL_MLP} {image_flags} --trainer.max_epochs 1")
    for flag in ("--optimizer.lr 0.5", "--data.batch_size 3", "--model.dropout 0.4", "--seed_everything 4"):
        message = get_cli_error(f"fit --ckpt_path last.ckpt {flag}")
        assert flag.split()[0] in message and "--model.init_from" in message
    shutil.copy("photos/red/00.png", "photos/red/01.png")
    assert "--model.init_from" in get_cli_error("fit --ckpt_path last.ckpt --trainer.max_epochs 2")


def test_slurm_hpc_checkpoint_of_another_run_is_ignored(image_flags, monkeypatch):
    run_cli(f"fit {SMALL_MLP} {image_flags} --trainer.max_epochs 3")
    shutil.copy(find_latest_file(), "runs/hpc_ckpt_1.ckpt")
    for name, value in {"NTASKS": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0, "JOB_NAME": "job"}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    run_cli(f"fit {SMALL_MLP} {image_flags} --trainer.max_epochs 1")
    assert load_latest_checkpoint()["epoch"] == 0


@pytest.mark.parametrize("error_code", [errno.ENOSPC, errno.EACCES])
def test_failed_save_raises_and_keeps_the_previous_checkpoint(image_flags, monkeypatch, error_code):
    run_cli(f"fit {SMALL_MLP} {image_flags} --trainer.max_epochs 1")
    original_files = {path: path.read_bytes() for path in find_latest_file().parent.iterdir()}

    class FailingFile(io.FileIO):
        def write(self, data):
            if self.tell() > 1000:
                raise OSError(error_code, os.strerror(error_code))
            return super().write(data)

    original_open = Path.open
    monkeypatch.setattr(
        Path,
        "open",
        lambda path, mode="r", *args, **kwargs: (
            FailingFile(path, "w") if mode == "wb" else original_open(path, mode, *args, **kwargs)
        ),
    )
    assert f".ckpt: {os.strerror(error_code)}" in get_cli_error("fit --ckpt_path last.ckpt --trainer.max_epochs 2")
    assert {path: path.read_bytes() for path in find_latest_file().parent.iterdir()} == original_files


def test_nan_loss_stops_the_run_and_overwrites_no_checkpoint(image_flags, monkeypatch):
    def inject_nan(model, batch, batch_idx):
        if model.global_step == 5:
            model.network.head.bias.data.fill_(torch.nan)

    monkeypatch.setattr(MLP, "on_train_batch_start", inject_nan)
    for flags in ("", "--trainer.checkpoint_minutes 0", "--trainer.val_check_interval 1"):
        message = get_cli_error(f"fit {SMALL_MLP} {image_flags} --data.batch_size 7 --trainer.max_epochs 3 {flags}")
        assert "at step 6" in message and "--optimizer.lr" in message
        for name in ("best.ckpt", "last.ckpt"):
            assert load_latest_checkpoint(name)["state_dict"]["network.head.bias"].isfinite().all()


def test_out_of_memory_error_names_the_batch_size(image_flags, monkeypatch):
    monkeypatch.setattr(MLP, "on_train_batch_start", lambda *_: torch.empty(2**50))
    assert "--data.batch_size" in get_cli_error(f"fit {SMALL_MLP} {image_flags}")


@pytest.mark.slow
def test_concurrent_runs_get_two_directories_and_one_cache(image_flags):
    run_processes(f"fit {SMALL_MLP} {image_flags} --trainer.max_epochs 1", [{}, {}])
    assert len(list(Path("runs").rglob("best.ckpt"))) == 2
    assert len(list(Path("cache").rglob("pixels.npy"))) == 1


@pytest.mark.slow
def test_signal_to_the_process_group_saves_a_run_with_workers(image_flags):
    fit = f"fit {SMALL_MLP} {image_flags} --trainer.max_steps 100000 --data.num_workers 2"  # runs until the signal
    command = [sys.executable, "-m", "zoo", *fit.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        next(line for line in process.stdout if line.startswith("Epoch 1 "))
        os.killpg(process.pid, signal.SIGTERM)
        assert "zoo fit --ckpt_path runs/mlp/version_0/checkpoints/last.ckpt" in process.stdout.read()
    assert process.returncode == 143 and load_latest_checkpoint()["global_step"] > 0


@pytest.mark.slow
def test_runs_killed_at_random_times_resume():
    script = [sys.executable, REPO_ROOT / "scripts" / "kill_runs.py", "2"]
    assert subprocess.check_output(script, text=True, timeout=300).startswith("2 killed")


def test_head_on_cached_features_resumes_bit_identical(image_flags, backbone_flags):
    fit = f"fit --config vit_finetune {backbone_flags['vit_finetune']} {image_flags} --data.batch_size 7 --lr_scheduler ExponentialLR --lr_scheduler.gamma 0.9"
    run_cli(f"{fit} --trainer.max_epochs 3")
    expected = load_latest_checkpoint()["state_dict"]
    run_cli(f"{fit} --trainer.max_epochs 1")
    run_cli("fit --ckpt_path last.ckpt --trainer.max_epochs 3")
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected, rtol=0, atol=0)


def test_run_with_max_steps_resumes_bit_identical_from_an_epoch_boundary(image_flags):
    fit = f"fit {SMALL_MLP} {image_flags} --data.batch_size 7 --lr_scheduler ConstantLR"
    run_cli(f"{fit} --trainer.max_steps 12")
    expected = load_latest_checkpoint()
    run_cli(f"{fit} --trainer.max_steps 4")
    run_cli("fit --ckpt_path last.ckpt --trainer.max_steps 12")
    assert load_latest_checkpoint()["epoch"] == expected["epoch"] == 2
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected["state_dict"], rtol=0, atol=0)
