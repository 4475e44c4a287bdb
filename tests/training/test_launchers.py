import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cluster import run_distributed
from helpers import load_latest_checkpoint, run_cli
from lightning.pytorch.utilities import rank_zero_only

from zoo import ZooError
from zoo.training import Trainer

SLURM_VARIABLES = {"JOB_NAME": "job", "NTASKS": 4, "NNODES": 2, "PROCID": 0, "LOCALID": 0, "NODEID": 0}


@pytest.fixture
def set_slurm_variables(monkeypatch):
    """A function that sets the environment of a SLURM job. The tests never connect to its other tasks."""

    def set_variables(**variables):
        variables = SLURM_VARIABLES | variables
        monkeypatch.setattr(rank_zero_only, "rank", variables["PROCID"])  # as importing Lightning does
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return set_variables


@pytest.mark.parametrize(
    "variables",
    [{}, {"STEP_ID": 0xFFFFFFFA}, {"STEP_ID": 0, "PTY_PORT": 1}, {"STEP_ID": 0, "NTASKS": 1}],
    ids=["sbatch", "salloc", "shell", "one-task"],
)
def test_single_process_in_a_slurm_job_launches_its_own_devices(set_slurm_variables, variables):
    set_slurm_variables(**variables)
    assert Trainer(accelerator="cpu").world_size == 1
    trainer = Trainer(accelerator="cpu", devices=3)
    assert trainer.world_size == 3
    assert not trainer.strategy.cluster_environment.creates_processes_externally


def test_commands_work_in_a_slurm_job_without_srun(image_flags, set_slurm_variables):
    set_slurm_variables(NTASKS_PER_NODE=2, PROCID=1)
    assert "1 × CPU" in run_cli(f"fit --config mlp --model.hidden [16] {image_flags} --trainer.max_epochs 1")
    assert "1 × CPU" in run_cli("test --ckpt_path best.ckpt")
    run_cli("export --ckpt_path best.ckpt --format safetensors --output exported")
    assert list(Path("exported").glob("*.safetensors"))


def test_slurm_job_step_sets_the_topology(set_slurm_variables):
    set_slurm_variables(STEP_ID=0, PROCID=3, LOCALID=1, NODEID=1)
    trainer = Trainer(accelerator="cpu")
    assert (trainer.num_nodes, trainer.num_devices, trainer.global_rank) == (2, 2, 3)
    environment = trainer.strategy.cluster_environment
    assert environment.creates_processes_externally
    environment.validate_settings(2, 2)
    set_slurm_variables(STEP_ID=0, NTASKS=5)
    with pytest.raises(ZooError, match="--ntasks-per-node"):
        environment.validate_settings(2, 2)


@pytest.mark.slow
def test_periodic_saves_use_the_existing_process_group(image_flags):
    flags = "--trainer.checkpoint_minutes 0 --trainer.callbacks+=training.callbacks.ProcessGroupBlocker"
    assert "2 × CPU" in run_distributed(
        2, f"fit --config mlp --model.hidden [16] {image_flags} --trainer.max_epochs 1 {flags}"
    )


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_persist_for_the_run_and_then_exit(image_flags, method, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda *_, **__: method)
    fit = f"fit --config mlp --model.hidden [16] {image_flags} --data.augment crop_flip --data.batch_size 7 --trainer.max_epochs 3 --trainer.limit_train_batches 2"
    run_cli(fit)
    expected = load_latest_checkpoint()["state_dict"]
    initial_children = multiprocessing.active_children()
    run_cli(f"{fit} --data.num_workers 1 --trainer.callbacks+=training.callbacks.WorkerPidRecorder")
    first_pids, *later_pids = Path("workers.txt").read_text().splitlines()
    assert later_pids == [first_pids, first_pids] and len(first_pids.split()) == len(initial_children) + 2
    assert multiprocessing.active_children() == initial_children
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected, rtol=0, atol=0)


@pytest.mark.slow
def test_python_exits_while_workers_are_alive():
    script = (
        "import numpy; from zoo.batching import BatchLoader, EncodedDataset; rows = numpy.arange(4);"
        "batches = BatchLoader(EncodedDataset({'x': rows}, None, rows), 2, num_workers=1); print(len(list(batches)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "2\n"
