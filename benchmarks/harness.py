"""Timing of subprocesses, and printing of Markdown tables.

This module imports only the standard library, because a child process inherits its parent's peak memory.
"""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).parent.absolute()
ZOO_COMMAND = [sys.executable, "-m", "zoo"]


@dataclass(frozen=True)
class ProcessResult:
    """The wall-clock time, peak memory and output of a completed process."""

    seconds: float
    peak_megabytes: float  # resident memory, including libraries and memory-mapped files
    output: str

    def __getitem__(self, name: str) -> float:
        """Return the last value that the process printed as `name=value`."""
        return float(re.findall(rf"\b{name}=(\S+)", self.output)[-1])


class CommandError(SystemExit):
    """Ends the benchmark with the output of a command that failed."""

    def __init__(self, command: list[str], result: ProcessResult) -> None:
        super().__init__(f"{' '.join(command)} failed:\n{result.output[-3000:]}")
        self.result = result


def build_environment(directory: str) -> dict[str, str]:
    """Return environment variables that put zoo's data cache in `directory`, and keep the Hugging Face cache."""
    return os.environ | {
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
        "XDG_CACHE_HOME": f"{directory}/cache",
        "XDG_STATE_HOME": f"{directory}/state",
        "PYTHONPATH": os.pathsep.join([str(BENCHMARK_DIRECTORY), str(BENCHMARK_DIRECTORY.parent)]),
    }


def time_command(command: list[str], directory: str, **variables: str) -> ProcessResult:
    """Run `command` in `directory` with the additional environment `variables`. Exit if it fails."""
    log_path = Path(directory, "output.txt")
    environment = build_environment(directory) | variables
    with log_path.open("w") as log_file:
        start_time = time.perf_counter()
        process = subprocess.Popen(command, cwd=directory, env=environment, stdout=log_file, stderr=log_file)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
    peak_megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    result = ProcessResult(seconds, peak_megabytes, log_path.read_text())
    if status:
        raise CommandError(command, result)
    return result


def build_script_command(path: str, *arguments: object, python: str = sys.executable) -> list[str]:
    """Return the command that runs the script at `path`, which is relative to BENCHMARK_DIRECTORY."""
    return [python, str(BENCHMARK_DIRECTORY / path), *map(str, arguments)]


def print_row(cells: Iterable[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(cells)
    print("|---" * len(cells) + "|")
