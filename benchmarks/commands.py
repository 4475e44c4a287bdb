"""Measure the latency and memory of zoo's commands and Python API, on generated data of two sizes."""

import sys
import time
from statistics import median
from tempfile import TemporaryDirectory

from harness import ZOO_COMMAND, ProcessResult, build_script_command, print_header, print_row, time_command

CSV_FLAGS = "--data.train all.csv --data.target y"
DATA_FLAGS = {  # for the files that generate_data.py writes
    "tabular": CSV_FLAGS,
    "bilstm": f"{CSV_FLAGS} --data.text text",
    "tiny_cnn": "--data ImageFolderDataModule --data.train all",
    "seq2seq": f"{CSV_FLAGS} --data.source text",
}
TYPICAL_SAMPLE_COUNTS = {"tabular": 100_000, "bilstm": 20_000, "tiny_cnn": 10_000, "seq2seq": 1_000}


def format_cost(result: ProcessResult) -> str:
    return f"{result.seconds:.1f} s, {result.peak_megabytes / 1024:.1f} GB"


def measure_commands(recipe: str, sample_count: int, directory: str) -> dict[str, str]:
    """Return the formatted measurements of `recipe` on `sample_count` generated samples, by row label."""

    def run_zoo(arguments: str) -> ProcessResult:
        return time_command([*ZOO_COMMAND, *arguments.split()], directory)

    time_command(build_script_command("generate_data.py", recipe, sample_count), directory)
    bulk_input, single_input = ("all", "one.png") if recipe == "tiny_cnn" else ("all.csv", "one.csv")
    fit_flags = f"--config {recipe} {DATA_FLAGS[recipe]} --trainer.max_epochs 1"
    checkpoint_flag = "--ckpt_path best.ckpt"
    timer_flag = "--trainer.callbacks callbacks.EpochTimer"
    start_time = time.time()
    fit_result = run_zoo(f"fit {fit_flags} {timer_flag}")
    api_result = time_command(build_script_command("python_api.py", bulk_input, single_input), directory)

    def format_relative_throughput(measurement: str) -> str:
        return f"{sample_count / api_result[measurement] / api_result['network_throughput']:.0%}"

    single_result = run_zoo(f"predict {checkpoint_flag} --input {single_input}")
    bulk_result = run_zoo(f"predict {checkpoint_flag} --input {bulk_input}")
    return {
        "`fit`, one epoch, cold cache": format_cost(fit_result),
        "Time to its first step": f"{fit_result['first_step_time'] - start_time:.1f} s",
        "Samples per second in that epoch": f"{fit_result['throughput']:,.0f}",
        "Saving a checkpoint": f"{1000 * fit_result['save_seconds']:.0f} ms",
        "Resuming, warm cache, no step": format_cost(run_zoo(f"fit --ckpt_path last.ckpt {timer_flag}")),
        "`test`, with its report": format_cost(run_zoo(f"test {checkpoint_flag}")),
        "`compare`, two checkpoints": format_cost(run_zoo("compare best.ckpt last.ckpt")),
        "`export` to ONNX": format_cost(run_zoo(f"export {checkpoint_flag}")),
        "`crossval`, two folds of one epoch": format_cost(run_zoo(f"crossval {fit_flags} --folds 2")),
        "`predict`, one sample": format_cost(single_result),
        "`predict`, every sample": format_cost(bulk_result),
        "Python, `zoo.load`": f"{1000 * api_result['load_seconds']:.0f} ms",
        "Python, one sample": f"{1000 * api_result['single_seconds']:.1f} ms",
        "Python, every sample": f"{api_result['bulk_seconds']:.1f} s",
        "Bare network, samples per second": f"{api_result['network_throughput']:,.0f}",
        "Python, throughput relative to the bare network": format_relative_throughput("bulk_seconds"),
        "The same, from a data frame": format_relative_throughput("frame_seconds") if recipe == "tabular" else "",
        "The same, from Parquet": format_relative_throughput("parquet_seconds") if recipe == "tabular" else "",
    }


def report_commands() -> None:
    """Print the start-up times, and then each recipe's measurements at its typical size and ten times that."""
    print_header("Start-up", "Seconds, median of three")
    startup_commands = {
        "import torch": [sys.executable, "-c", "import torch"],
        "import lightning": [sys.executable, "-c", "import lightning"],
        "zoo --help": [*ZOO_COMMAND, "--help"],
        "zoo --version": [*ZOO_COMMAND, "--version"],
    }
    with TemporaryDirectory() as directory:
        for label, command in startup_commands.items():
            seconds = median(time_command(command, directory).seconds for _ in range(3))
            print_row([f"`{label}`", f"{seconds:.2f}"])
    columns = {}
    for recipe, typical_count in TYPICAL_SAMPLE_COUNTS.items():
        for sample_count in (typical_count, 10 * typical_count):
            with TemporaryDirectory() as directory:
                columns[f"`{recipe}`, {sample_count:,}"] = measure_commands(recipe, sample_count, directory)
    print_header("", *columns)
    for label in next(iter(columns.values())):
        print_row([label, *(column[label] for column in columns.values())])
