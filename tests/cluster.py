"""Running a zoo command in several processes, as torchrun would, but without its start-up time."""

import contextlib
import multiprocessing
import os
import shlex
import socket
import time
import traceback
from pathlib import Path

MP_CONTEXT = multiprocessing.get_context("forkserver")
MP_CONTEXT.set_forkserver_preload(
    [
        "zoo.workflows.fit",
        "timm",
        "torch.utils.tensorboard",
        "sacrebleu",
        "transformers.models.bert.modeling_bert",
        "torch._dynamo",
    ]
)


def find_free_port():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        return server.getsockname()[1]


def _run_in_child(command, directory, environment, log_path):
    import torch

    from zoo.cli import run_command

    os.chdir(directory)
    os.environ.update(environment)
    torch.set_num_threads(1)
    with open(log_path, "w") as log, contextlib.redirect_stdout(log):
        try:
            run_command(shlex.split(command))
        except Exception:
            traceback.print_exc(file=log)
            raise SystemExit(2) from None


def run_distributed(world_size, command, exit_code=0):
    """Run `command` on `world_size` CPU processes, assert their exit code, and return rank zero's output."""
    common_environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "TORCHELASTIC_RUN_ID": "test",
        "GROUP_RANK": "0",
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
    }
    environments = [common_environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world_size)]
    return run_processes(command, environments, exit_code)


def run_processes(command, environments, exit_code=0):
    """Run `command` on the CPU once per environment, concurrently. Assert the exit codes, and return the first log."""
    command += " --trainer.accelerator cpu"
    state_variables = {name: os.environ[name] for name in ("XDG_CACHE_HOME", "XDG_STATE_HOME")}
    log_paths = [Path(f"process{index}.log") for index in range(len(environments))]
    processes = [
        MP_CONTEXT.Process(target=_run_in_child, args=(command, os.getcwd(), state_variables | environment, log_path))
        for environment, log_path in zip(environments, log_paths, strict=True)
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + 90
    try:
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
    finally:
        exit_codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
    logs = [path.read_text() for path in log_paths]
    assert exit_codes == [exit_code] * len(processes), max(logs, key=len)[-1000:]
    return logs[0]
