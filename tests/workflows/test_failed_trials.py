"""A search continues after trials that run out of memory, are killed or fill the disk."""

import errno
import os
import re
import shlex
import shutil
import signal
from pathlib import Path

import optuna
import pytest
import torch
from helpers import find_latest_file, get_cli_error, make_churn_rows, run_cli, write_csv
from optuna.storages.journal import JournalFileBackend

from zoo.cli import run_command
from zoo.models import ZooModule

TABLE = (
    "--config tabular --data.train t.csv --data.target status --model.hidden [4] "
    "--model.members 2 --trainer.max_epochs 1 --trainer.logger false"
)
TUNE = f"tune {TABLE} --search.model.hidden [[6]] --trials 3"
# The settings of its trials 1 and 2 start with these.
TRIAL_1_SETTING, TRIAL_2_SETTING = "model.hidden [6]", "model.epochs_per_10k 70"


@pytest.fixture(autouse=True)
def table():
    write_csv("t.csv", make_churn_rows(60))


def parse_trials(output):
    return re.findall(r"^Trial \d+ +(.*)", output, re.MULTILINE)


def get_run_name(model):
    return model.trainer.checkpoints.run_directory.name


def test_search_continues_after_a_trial_runs_out_of_memory(monkeypatch):
    def allocate(model, *_):
        if model.hparams["hidden"] == [6]:
            torch.empty(2**50)

    monkeypatch.setattr(ZooModule, "on_train_batch_start", allocate)
    _, second, third = parse_trials(run_cli(TUNE))
    assert second == f"out of memory: {TRIAL_1_SETTING}" and third.startswith("loss")
    assert "out of memory" in find_latest_file("search.html").read_text("utf-8")
    assert parse_trials(run_cli(TUNE)) == []
    assert "--data.batch_size" in get_cli_error(f"{TUNE} --model.hidden [6]")


class Killed(BaseException):
    """Simulates SIGKILL."""


def run_until_killed(command, owner, hook_name, should_kill):
    """Run `command`, and leave `runs` as if the process had been killed in `hook_name`."""
    hook = getattr(owner, hook_name)

    def kill(*arguments):
        if should_kill(*arguments):
            shutil.copytree("runs", "snapshot")
            raise Killed
        return hook(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(owner, hook_name, kill)
        run_cli(command)
    shutil.rmtree("runs")
    Path("snapshot").rename("runs")


@pytest.mark.parametrize("kill_count", [1, 2])
def test_a_killed_trial_is_retried_once(kill_count):
    for _ in range(kill_count):
        run_until_killed(TUNE, ZooModule, "on_fit_start", lambda model: model.hparams["hidden"] == [6])
    *retried, last = parse_trials(run_cli(TUNE))
    assert [line.partition(": ")[2] for line in retried] == [TRIAL_1_SETTING] * (2 - kill_count)
    assert TRIAL_2_SETTING in last


def test_a_trial_that_is_killed_before_it_has_a_run_is_retried():
    run_until_killed(TUNE, optuna.Trial, "suggest_categorical", lambda *_: True)
    second, third = parse_trials(run_cli(TUNE))
    assert second.endswith(TRIAL_1_SETTING) and TRIAL_2_SETTING in third


@pytest.mark.parametrize("failing_write", ["checkpoint", "journal"])
def test_a_search_resumes_after_the_disk_was_full(failing_write, monkeypatch):
    error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    append_logs, save = JournalFileBackend.append_logs, torch.save
    is_full = False

    def fill_disk(model):
        nonlocal is_full
        is_full = model.hparams["hidden"] == [6]

    def append_partially(backend, logs):
        if not is_full:
            return append_logs(backend, logs)
        with find_latest_file("trials.log").open("ab") as file:
            file.write(b'{"op_code":')
        raise error

    def save_checkpoint(*arguments):
        if is_full:
            raise error
        save(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ZooModule, "on_fit_start", fill_disk)
        if failing_write == "journal":
            patch.setattr(JournalFileBackend, "append_logs", append_partially)
        else:
            patch.setattr(torch, "save", save_checkpoint)
        for _ in range(3):  # more often than a killed trial is retried
            is_full = False
            assert error.strerror in get_cli_error(TUNE)
    second, third = parse_trials(run_cli(TUNE))
    assert second.endswith(TRIAL_1_SETTING) and TRIAL_2_SETTING in third


@pytest.mark.parametrize(
    ("command", "run_name", "is_pruned"),
    [(TUNE, "trial_0", False), (TUNE, "trial_1", True), (f"crossval {TABLE} --folds 2", "fold_1", False)],
)
def test_sigterm_in_the_last_step_stops_the_command(command, run_name, is_pruned, monkeypatch):
    started = []

    def send_signal(model, *_):
        started.append(get_run_name(model))
        if model.trainer.is_last_batch and started[-1] == run_name:
            os.kill(os.getpid(), signal.SIGTERM)
            if is_pruned:
                raise optuna.TrialPruned

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(ZooModule, "on_train_batch_end", send_signal)
        run_command(shlex.split(command))
    assert exit_info.value.code == 143 and started[-1] == run_name
    assert "Saved" in run_cli(command)
