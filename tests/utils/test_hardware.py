"""Device selection and GPU-specific behavior, simulated on the CPU."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from helpers import run_cli
from lightning.pytorch.accelerators import CPUAccelerator

import zoo
from zoo.networks.recurrent import RecurrentClassifier
from zoo.utils import threads
from zoo.utils.hardware import disable_tf32, select_device_count, wrap_activation_checkpoint

THREE_DEVICE_SCRIPT = """
from lightning.pytorch.accelerators import CPUAccelerator
from zoo.cli import main

CPUAccelerator.auto_device_count = staticmethod(lambda: 3)
main()
"""


@pytest.mark.parametrize(
    ("sample_count", "batch_size", "expected"),
    [(300, 16, 1), (300, 1024, 1), (10**6, 8, 1), (10**6, 32, 2), (45_000, 128, 4), (10**6, 512, 8)],
)
def test_device_count_is_limited_by_samples_and_batch_size(sample_count, batch_size, expected):
    assert select_device_count(8, sample_count, batch_size) == expected


@pytest.mark.parametrize("model_flags", ["tabular", "seq2seq"], indirect=True)
def test_small_dataset_trains_on_one_of_eight_devices(model_flags, monkeypatch):
    monkeypatch.setattr(CPUAccelerator, "auto_device_count", staticmethod(lambda: 8))
    output = run_cli(f"fit {model_flags} --data.batch_size null --trainer.fast_dev_run 1 --trainer.accelerator cpu")
    assert "1 × CPU" in output and "--trainer.devices 8" in output


@pytest.mark.slow
def test_subprocesses_select_the_same_device_count():
    Path("main.py").write_text(THREE_DEVICE_SCRIPT)
    Path("line.csv").write_text("x,y\n" + "".join(f"{n**0.5},{n % 977 / 7}\n" for n in range(21_000)))
    data = "--data.train line.csv --data.target y --data.val_fraction 0 --data.test_fraction 0"
    command = f"main.py fit --config tabular {data} --trainer.max_steps 2 --trainer.accelerator cpu"
    output = subprocess.check_output([sys.executable, *command.split()], text=True, timeout=300)
    assert "--trainer.devices 3" in output and "2 × CPU, ddp" in output


def get_tf32_settings():
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    precisions = (operator.fp32_precision for operator in (cudnn.conv, cudnn.rnn, matmul))
    return (*precisions, cudnn.allow_tf32, matmul.allow_tf32)


TF32, IEEE = ("tf32", "tf32", "tf32", True, True), ("ieee", "ieee", "ieee", False, False)


@pytest.fixture
def enable_tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_tf32_is_disabled_for_evaluation_and_kept_for_training(bilstm_flags, enable_tf32, monkeypatch):
    forward, observed = RecurrentClassifier.forward, set()

    def record_settings(network, tokens, return_components=False):
        if not return_components:  # that call fits the blend weight, which is part of training
            observed.add((network.training, get_tf32_settings()))
        return forward(network, tokens, return_components)

    monkeypatch.setattr(RecurrentClassifier, "forward", record_settings)
    run_cli(f"fit {bilstm_flags}")
    run_cli("test --ckpt_path best.ckpt")
    run_cli("predict --ckpt_path best.ckpt --input reviews.csv --output out.csv")
    zoo.load("runs/bilstm/version_0/checkpoints/best.ckpt").predict(["a film"])
    assert observed == {(True, TF32), (False, IEEE)} and get_tf32_settings() == TF32


def test_last_thread_to_exit_restores_tf32(enable_tf32):
    entered, may_exit = threading.Event(), threading.Event()

    def hold_guard():
        with disable_tf32:
            entered.set()
            may_exit.wait()

    thread = threading.Thread(target=hold_guard, daemon=True)
    with disable_tf32:
        thread.start()
        entered.wait()
    settings_while_entered = get_tf32_settings()
    may_exit.set()
    thread.join()
    assert (settings_while_entered, get_tf32_settings()) == (IEEE, TF32)


def test_activation_checkpointing_on_mps_reproduces_dropout(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.mps, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", generator.set_state)

    def apply_dropout(values):
        return values * (torch.rand(100, generator=generator) < 0.5)

    def run_step(block):
        generator.manual_seed(0)
        values = torch.ones(100, requires_grad=True)
        block(block(values)).sum().backward()
        return values.grad, generator.get_state()

    torch.testing.assert_close(
        run_step(wrap_activation_checkpoint(apply_dropout, torch.device("mps"))), run_step(apply_dropout)
    )


def test_thread_pool_uses_all_cores_when_torch_has_one_thread(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    barrier = threading.Barrier(3, timeout=30)
    assert threads.get_cpu_count() == 3
    assert sorted(threads._map_in_pool(lambda _: barrier.wait(), range(3))) == [0, 1, 2]
