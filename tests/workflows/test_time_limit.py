"""`zoo fit --minutes`, on a simulated clock that only training steps advance."""

import os
import re
import signal
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import yaml
from helpers import (
    RECIPE_NAMES,
    find_latest_file,
    get_cli_error,
    load_latest_checkpoint,
    read_metric_history,
    run_cli,
    run_cli_subprocess,
    write_idx,
)

import zoo
from zoo.models import MLP, cost
from zoo.models.cost import RunCost
from zoo.training.plan import StepSchedule
from zoo.utils import clock
from zoo.workflows import planning

LADDER = [
    {"cost": 0.25, "epochs_per_10k": [0.5, 2], "model.hidden": [2]},
    {"cost": 1, "epochs_per_10k": [1, 3], "model.hidden": [4]},
    {"cost": 4, "epochs_per_10k": [1.5, 4], "model.hidden": [16], "gpu": True},
    {"cost": 8, "epochs_per_10k": [1.5, 4], "model.hidden": [32], "min_samples": 1000},
]
FIT = "fit --config mlp --config ladder.yaml --data.root digits --trainer.log_every_n_steps 1"


class SimulatedMachine:
    """A step takes `slowdown` seconds per hidden unit, while the planner measures one second."""

    now, slowdown, interrupted_step = 1.0, 1.0, None

    def monotonic(self):
        return self.now


@pytest.fixture
def machine(monkeypatch):
    machine = SimulatedMachine()

    def advance_clock(model, *_):
        machine.now += machine.slowdown * model.hparams["hidden"][0]
        if model.global_step == machine.interrupted_step:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(clock, "time", machine)
    monkeypatch.setattr(MLP, "on_train_batch_end", advance_clock)
    monkeypatch.setattr(MLP, "estimate_cost", lambda model, timer: RunCost(model.hparams["hidden"][0], 0))
    write_idx("digits")
    Path("ladder.yaml").write_text(yaml.safe_dump({"ladder": LADDER}))
    return machine


def read_run_config():
    return yaml.safe_load(find_latest_file("config.yaml").read_text())


def assert_same_weights(first, second):
    assert first["global_step"] == second["global_step"]
    assert all(torch.equal(weight, second["state_dict"][name]) for name, weight in first["state_dict"].items())


@pytest.mark.parametrize(("minutes", "width"), [(0.8, 2), (3, 4), (10, 16)])
def test_the_largest_rung_that_fits_uses_most_of_the_limit(machine, minutes, width):
    output = run_cli(f"{FIT} --minutes {minutes}")
    assert read_run_config()["model"]["init_args"]["hidden"] == [width]
    assert f"model.hidden=[{width}]" in output and output.count("\nData ") == 1
    assert 0.7 < (machine.now - 1) / (60 * minutes) <= 1


@pytest.mark.parametrize("slowdown", [0.6, 2])
def test_a_revised_run_meets_the_limit_and_completes_its_schedule(machine, slowdown):
    machine.slowdown = slowdown
    assert "revised" in run_cli(f"{FIT} --minutes 8.5")
    assert 0.7 < (machine.now - 1) / (60 * 8.5) <= 1
    revised = load_latest_checkpoint()
    assert [group["lr"] for group in revised["optimizer_states"][0]["param_groups"]] == pytest.approx(
        [0, 0, 0], abs=1e-12
    )
    assert len(read_metric_history("train_loss")) == read_run_config()["trainer"]["plan"]["step_counts"][-1][1]

    machine.slowdown = 100
    run_cli(f"fit --config {find_latest_file('config.yaml')}")
    assert_same_weights(revised, load_latest_checkpoint())


def test_an_interrupted_run_resumes_to_the_weights_of_its_stored_plan(machine):
    machine.slowdown, machine.interrupted_step = 2, 7
    with pytest.raises(SystemExit):
        zoo.cli.run_command(f"{FIT} --minutes 8.5".split())
    assert len(read_run_config()["trainer"]["plan"]["step_counts"]) > 1
    Path("planned.yaml").write_text(find_latest_file("config.yaml").read_text())
    machine.slowdown, machine.interrupted_step = 100, None
    assert "cannot change" in get_cli_error("fit --ckpt_path last.ckpt --minutes 1")
    run_cli("fit --ckpt_path last.ckpt --minutes 8.5")
    resumed = load_latest_checkpoint()
    run_cli("fit --config planned.yaml")
    assert_same_weights(resumed, load_latest_checkpoint())


def test_explicit_settings_win_over_the_plan(machine):
    output = run_cli(f"{FIT} --minutes 60 --model.hidden [3] --trainer.max_epochs 2")
    assert read_run_config()["model"]["init_args"]["hidden"] == [3]
    assert load_latest_checkpoint()["global_step"] == 8
    assert "more time cannot help, as the settings fix the number of steps" in output


def test_a_run_that_ends_early_says_why(machine):
    assert "no larger model suits these settings and 54 training samples" in run_cli(f"{FIT} --minutes 600")
    assert read_run_config()["model"]["init_args"]["hidden"] == [16]


def test_a_short_limit_is_refused_with_one_that_works(machine):
    message = get_cli_error(f"{FIT} --minutes 0.1")
    assert not Path("runs").exists()
    run_cli(f"{FIT} --minutes {re.search(r'Use --minutes (\S+)', message)[1]}")
    assert read_run_config()["model"]["init_args"]["hidden"] == [2]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--minutes 0", "must be a number above 0"),
        ("--minutes nan", "must be a number above 0"),
        ("--minutes 1 --ladder [{cost:1}]", "must be a list of rungs"),
        ("--trainer.plan {}  --trainer.plan.minutes 1", "not a plan that zoo wrote"),
    ],
)
def test_invalid_limits_and_plans_are_refused(machine, flags, expected):
    assert expected in get_cli_error(f"{FIT} {flags}")


def test_revisions_keep_the_schedule_continuous():
    schedule = StepSchedule(1, [[0, 100], [20, 60], [40, 140]])
    positions = [schedule.to_initial_step(step) for step in range(141)]
    assert positions[:21] == list(range(21)) and (positions[40], positions[140]) == (60, 100)
    assert all(0 < later - earlier <= 2 for earlier, later in pairwise(positions))


def test_downloads_do_not_count(machine):
    start_time = clock.read_clock()
    with clock.pause_clock(), clock.pause_clock():
        machine.now += 50
    machine.now += 2
    assert clock.read_clock() - start_time == 2


@pytest.mark.parametrize("model_flags", RECIPE_NAMES, indirect=True)
def test_every_model_can_be_timed(model_flags, monkeypatch):
    monkeypatch.setattr(cost, "SAMPLING_SECONDS", 1e-6)
    assert "is too short" in get_cli_error(f"fit {model_flags} --minutes 0.0001 --ladder null")


def test_a_rung_that_cannot_be_built_is_skipped(machine):
    broken = LADDER[2] | {"model.warmup": 2}
    Path("ladder.yaml").write_text(yaml.safe_dump({"ladder": [*LADDER[:2], broken]}))
    assert "Skipped" in run_cli(f"{FIT} --minutes 600")
    assert read_run_config()["model"]["init_args"]["hidden"] == [4]


@pytest.mark.parametrize(("flags", "width"), [("--model.focal_gamma 1", 16), ("--model.dropout 0.1", 512)])
def test_a_gpu_gets_its_rung_unless_the_architecture_is_set(machine, monkeypatch, flags, width):
    monkeypatch.setattr(planning, "is_on_cuda", lambda config: True)
    run_cli(f"{FIT} {flags} --trainer.max_steps 1")
    assert read_run_config()["model"]["init_args"]["hidden"][0] == width


@pytest.mark.slow
def test_all_ranks_follow_the_plan_of_rank_zero(machine):
    result = run_cli_subprocess(f"{FIT} --minutes 5 --trainer.devices 2 --trainer.strategy fsdp")
    assert result.returncode == 0, result.stderr
    config = read_run_config()
    assert config["model"]["init_args"]["hidden"] == [16]
    assert load_latest_checkpoint()["global_step"] == config["trainer"]["plan"]["step_counts"][-1][1]
