"""Run every recipe on a GPU in bf16, fp16, compiled, sharded, streamed, resumed, captured and with a time limit.

It needs no network. Usage: check_cuda.py [--accelerator cpu] [--jobs N] [--checks CHECK ...] [RECIPE ...]
"""

import argparse
import csv
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import timm
import torch
import yaml
from lightning import Callback

REPO_ROOT = Path(__file__).absolute().parent.parent
sys.path[:0] = [str(REPO_ROOT), str(REPO_ROOT / "tests")]  # a GPU host runs zoo from a checkout

from zoo.batching import transfer  # noqa: E402
from zoo.config import recipes  # noqa: E402

SHORT_FIT = "fit {recipe} {device} --trainer.max_steps 12 --trainer.limit_val_batches 1"
FIT_COMMAND = f"{SHORT_FIT} --ladder null"  # the recipe itself, not its larger size for a GPU
FIT_ON_ONE_DEVICE = f"{FIT_COMMAND} --trainer.devices 1"
TEST_COMMAND = "test --ckpt_path best.ckpt {device} --trainer.limit_test_batches 1 --output scores"
CAPTURE_FLAGS = "--model.cuda_graph true --trainer.callbacks+=check_cuda.SimulateGraphsOnCpu"
LONG_FIT = f"{FIT_ON_ONE_DEVICE} --trainer.max_steps {{step_count}} --trainer.log_every_n_steps 1 {{unfreeze}}"
# The largest differences between the captured and the eager losses, relative to the mean loss. Rounding errors grow.
MAX_INITIAL_LOSS_ERROR, MAX_MEAN_LOSS_ERROR = 0.01, 0.03
LIMIT_MINUTES = 1
MAX_TIME_RATIO = 1.25  # parallel checks share the GPU, so its speed changes after the run was planned


class CheckError(Exception):
    """A check failed."""


class SimulateGraphsOnCpu(Callback):
    """Replace CUDA graphs with the test suite's simulation, if the device is a CPU."""

    def setup(self, trainer, model, stage) -> None:
        if trainer.strategy.root_device.type == "cpu":
            from simulated_graphs import simulate_graphs

            simulate_graphs()


class TerminateAtStep7(Callback):
    """Send SIGTERM to this process."""

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx) -> None:
        if trainer.global_step == 7:
            signal.raise_signal(signal.SIGTERM)


class ForceStreaming(Callback):
    """Prefetch batches from the host, as if the dataset did not fit on the device."""

    def setup(self, trainer, model, stage) -> None:
        transfer.MAX_DEVICE_MEMORY_FRACTION = 0


class ForbidSynchronization(Callback):
    """Raise if the host waits for the GPU between the end of step 2 and the end of step 3."""

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx) -> None:
        if model.device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error" if trainer.global_step == 2 else "default")


def create_recipe_flags(name: str, directory: Path) -> dict[str, str]:
    """Return a recipe's flags. A pretrained recipe gets random weights, saved in `directory`."""
    from helpers import write_encoder

    model_args = yaml.safe_load(recipes.find_config_file(name).read_text())["model"]["init_args"]
    flags, weights = f"--config {name}", directory / name
    if name == "forecast":
        flags += " --model.backbone null"
    elif model_args.get("backbone"):
        torch.save(timm.create_model(model_args["backbone"]).state_dict(), weights)
        flags += f" --model.backbone {model_args['backbone']} --model.weights {weights}"
    elif "backbone" in model_args and name.startswith("seq2seq"):
        from encoder_decoders import write_encoder_decoder

        flags += f" --model.backbone {write_encoder_decoder(weights)}"
    elif "backbone" in model_args:
        flags += f" --model.backbone {write_encoder(weights)}"
    return {
        "recipe": flags,
        "unfreeze": "--model.finetune whole" * ("finetune" in model_args),
        "no_token_dropout": "--model.word_dropout 0" * ("word_dropout" in model_args),
    }


@dataclass
class CommandRunner:
    """Runs one check's zoo commands in `directory`. `flags` fills their placeholders."""

    directory: Path
    flags: dict[str, str]
    deadline: float

    def run_command(self, template: str, expected_status: int = 0) -> None:
        command = template.format(**self.flags)
        paths = [str(REPO_ROOT), str(REPO_ROOT / "scripts"), *filter(None, [os.environ.get("PYTHONPATH")])]
        result = subprocess.run(
            [sys.executable, "-m", "zoo", *command.split()],
            cwd=self.directory,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
            timeout=max(0, self.deadline - time.monotonic()),
        )
        if result.returncode != expected_status:
            raise CheckError(f"zoo {command}\n{result.stderr[-1500:]}")
        for line in (result.stdout + result.stderr).splitlines():
            if "without a CUDA graph" in line:
                raise CheckError(line)

    def find_latest_file(self, name: str) -> Path:
        return max(self.directory.rglob(name), key=lambda path: path.stat().st_mtime_ns)

    def read_losses(self) -> np.ndarray:
        with self.find_latest_file("metrics.csv").open() as file:
            return np.array([float(row["train_loss"]) for row in csv.DictReader(file) if row["train_loss"]])

    def load_weights(self) -> dict[str, torch.Tensor]:
        return torch.load(self.find_latest_file("last.ckpt"), "cpu")["state_dict"]


# Each check raises if it fails, and otherwise returns its measurements as text.


def check_training(commands: list[str], runner: CommandRunner) -> str:
    """Check that `commands` train a model whose test loss is finite."""
    for command in [*commands, TEST_COMMAND]:
        runner.run_command(command)
    if json.loads((runner.directory / "scores" / "metrics.json").read_text())["loss"] is None:
        raise CheckError("The test loss is not finite.")
    return ""


def check_captured_losses(runner: CommandRunner) -> str:
    """Compare the loss curves of the eager and the captured step. Token dropout would depend on the padding."""
    command = f"{LONG_FIT} --trainer.gradient_clip_val 1 {{no_token_dropout}}"
    runner.run_command(f"{command} --trainer.callbacks+=check_cuda.SimulateGraphsOnCpu")
    expected = runner.read_losses()
    runner.run_command(f"{command} {CAPTURE_FLAGS}")
    errors = np.abs(runner.read_losses() - expected) / expected.mean()
    summary = f"loss {expected[0]:.3f} to {expected[-1]:.3f}, error {errors[:3].max():.1e} in the first 3 steps"
    summary += f" and {errors.mean():.1e} over {len(errors)}"
    if not (errors[:3].max() <= MAX_INITIAL_LOSS_ERROR and errors.mean() <= MAX_MEAN_LOSS_ERROR):
        raise CheckError(summary)
    return summary


def check_captured_resume(runner: CommandRunner) -> str:
    """Check that a terminated run resumes to the weights of an uninterrupted one, bit for bit."""
    command = f"{LONG_FIT} {CAPTURE_FLAGS} --trainer.deterministic true"
    runner.run_command(command)
    expected = runner.load_weights()
    runner.run_command(f"{command} --trainer.callbacks+=check_cuda.TerminateAtStep7", 128 + signal.SIGTERM)
    runner.run_command(f"fit --ckpt_path last.ckpt --config {runner.find_latest_file('config.yaml')}")
    torch.testing.assert_close(runner.load_weights(), expected, rtol=0, atol=0)
    return ""


def check_time_limit(runner: CommandRunner) -> str:
    """Check that a run with `--minutes` ends in time."""
    start_time = time.monotonic()
    runner.run_command(f"fit {{recipe}} {{device}} --trainer.devices 1 --minutes {LIMIT_MINUTES}")
    ratio = (time.monotonic() - start_time) / (60 * LIMIT_MINUTES)
    if ratio > MAX_TIME_RATIO:
        raise CheckError(f"{ratio:.0%} of the time limit")
    return f"{ratio:.0%} of the time limit"


TRAINING_COMMANDS = {
    "compile": [f"{FIT_ON_ONE_DEVICE} --model.compile true"],
    "gpu_rung": [f"{SHORT_FIT} --trainer.devices 1"],
    "bf16": [f"{FIT_ON_ONE_DEVICE} --trainer.precision bf16-mixed"],
    "fp16": [f"{FIT_ON_ONE_DEVICE} --trainer.precision 16-mixed --trainer.gradient_clip_val 1"],
    "fsdp": [f"{FIT_COMMAND} --trainer.strategy fsdp --trainer.gradient_clip_val 1 {{sync}}"],
    "streamed": [f"{FIT_ON_ONE_DEVICE} --trainer.callbacks+=check_cuda.ForceStreaming"],
    "no_sync": [f"{FIT_ON_ONE_DEVICE} --trainer.callbacks+=check_cuda.ForbidSynchronization"],
    "deterministic": [f"{FIT_ON_ONE_DEVICE} --trainer.deterministic true {{unfreeze}}"],
    "resume": [FIT_ON_ONE_DEVICE, "fit --ckpt_path last.ckpt --trainer.max_steps 16"],
}
CHECKS = {
    "graph": check_captured_losses,
    "graph_resume": check_captured_resume,
    **{name: partial(check_training, commands) for name, commands in TRAINING_COMMANDS.items()},
    "minutes": check_time_limit,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(recipes.read_recipe_summaries()))
    parser.add_argument("--accelerator", default="cuda", help="cpu tests the script itself")
    parser.add_argument("--jobs", type=int, default=min(14, os.cpu_count() or 1))
    parser.add_argument("--checks", nargs="+", default=list(CHECKS), choices=CHECKS)
    parser.add_argument("--steps", type=int, default=60, help="the length of the runs with a captured step")
    parser.add_argument("--timeout", type=float, default=560, help="seconds after which the remaining checks fail")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.timeout
    shared_flags = {
        "device": f"--trainer.accelerator {arguments.accelerator}",
        "sync": "--trainer.sync_batchnorm true" * (arguments.accelerator == "cuda"),
        "step_count": str(arguments.steps),
    }

    def run_check(check: str, recipe: str) -> bool:
        start_time = time.monotonic()
        try:
            flags = shared_flags | recipe_flags[recipe].result()
            with tempfile.TemporaryDirectory() as directory:
                status = f"ok  {CHECKS[check](CommandRunner(Path(directory), flags, deadline))}"
        except subprocess.TimeoutExpired:
            status = "FAILED: not finished within --timeout"
        except Exception as error:
            status = f"FAILED: {error}"
        print(f"{recipe:<18}{check:<14}{time.monotonic() - start_time:4.0f} s  {status}", flush=True)
        return status.startswith("ok")

    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(arguments.jobs) as pool:
        with ThreadPoolExecutor(1) as writer:  # a future keeps its exception, which fails only that recipe's checks
            recipe_flags = {x: writer.submit(create_recipe_flags, x, Path(directory)) for x in arguments.recipes}
        cases = list(product(arguments.checks, arguments.recipes))
        passed = list(pool.map(lambda case: run_check(*case), cases))
    failures = [f"{recipe} {check}" for (check, recipe), is_ok in zip(cases, passed, strict=True) if not is_ok]
    print(f"{sum(passed)} of {len(passed)} checks passed.", *failures, sep="\nFailed: ")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
