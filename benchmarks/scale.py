"""Measure the time and memory of one epoch on out-of-core data, and on a tenth of that data. Linux only."""

import time
from tempfile import TemporaryDirectory

from commands import DATA_FLAGS
from harness import ZOO_COMMAND, build_script_command, print_header, print_row, time_command

SAMPLE_COUNTS = {"tabular": (1_000_000, 10_000_000), "bilstm": (200_000, 2_000_000)}
CALLBACK_FLAGS = "--trainer.callbacks+=callbacks.EpochTimer --trainer.callbacks+=callbacks.AnonymousMemoryMonitor"


def report_scale() -> None:
    """Print the time to the first step, the epoch time and the peak memory for each of SAMPLE_COUNTS."""
    print_header("Data", "Time to first step", "Epoch", "Peak memory, excluding memory-mapped files")
    for recipe, sample_counts in SAMPLE_COUNTS.items():
        for sample_count in sample_counts:
            with TemporaryDirectory() as directory:
                time_command(build_script_command("generate_data.py", recipe, sample_count), directory)
                flags = f"--config {recipe} {DATA_FLAGS[recipe]} --trainer.max_epochs 1 {CALLBACK_FLAGS}"
                start_time = time.time()
                result = time_command([*ZOO_COMMAND, "fit", *flags.split()], directory)
            cells = [
                f"{result['first_step_time'] - start_time:,.0f} s",
                f"{result['epoch_seconds']:,.0f} s",
                f"{result['peak_anonymous_bytes'] / 1e9:.2f} GB",
            ]
            print_row([f"`{recipe}`, {sample_count:,}", *cells])
