"""Kill training runs with SIGKILL at random times, and check that each one resumes to bit-identical weights.

Usage: kill_runs.py [RUN_COUNT]
"""

import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch

import zoo.cli
import zoo.workflows.fit  # imported once here, so that the forked processes start without importing it
from zoo.artifacts import checkpoints
from zoo.utils.files import STAGING_PREFIX

# This saves a checkpoint before every step, so that SIGKILL often interrupts a write.
FIT_COMMAND = "fit --config mlp --model.hidden [64] --trainer.max_epochs 3 --trainer.checkpoint_minutes 0"


def start_command(directory: Path, command: str) -> multiprocessing.Process:
    """Run the zoo `command` in a forked process, with its output, cache and state in `directory`."""

    def run_in_child() -> None:
        os.chdir(directory)
        os.environ["XDG_CACHE_HOME"] = str(directory / "cache")
        os.environ["XDG_STATE_HOME"] = str(directory / "state")
        with open(os.devnull, "w") as sys.stdout:
            zoo.cli.run_command(command.split())

    process = multiprocessing.get_context("fork").Process(target=run_in_child)
    process.start()
    return process


def train_to_completion(directory: Path, command: str) -> dict:
    """Run the zoo `command` in `directory`, and return the state_dict of its last checkpoint. Exit if it fails."""
    process = start_command(directory, command)
    process.join()
    if process.exitcode:
        sys.exit(f"`zoo {command}` failed in {directory} with exit code {process.exitcode}")
    return checkpoints.read_checkpoint(max(directory.rglob("last.ckpt")))["state_dict"]


def main(run_count: int) -> None:
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    with tempfile.TemporaryDirectory() as root:
        start_time = time.monotonic()
        expected_weights = train_to_completion(Path(tempfile.mkdtemp(dir=root)), FIT_COMMAND)
        run_seconds = time.monotonic() - start_time
        resumed_count = interrupted_write_count = 0
        for _ in range(run_count):
            directory = Path(tempfile.mkdtemp(dir=root))
            process = start_command(directory, FIT_COMMAND)
            time.sleep(random.uniform(0, run_seconds))
            process.kill()
            process.join()
            interrupted_write_count += any(directory.rglob(f"{STAGING_PREFIX}*"))
            for path in directory.rglob("*.ckpt"):
                checkpoints.read_checkpoint(path)  # raises if the file is corrupt
            has_checkpoint = any(directory.rglob("last.ckpt"))
            resumed_count += has_checkpoint
            weights = train_to_completion(directory, "fit --ckpt_path last.ckpt" if has_checkpoint else FIT_COMMAND)
            torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    print(
        f"{run_count} killed, {interrupted_write_count} of them during a write. {resumed_count} loaded a checkpoint, "
        f"{run_count - resumed_count} restarted without one. All ended with the uninterrupted run's weights."
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 50)
