"""Measure how much two minutes of `zoo tune` lower the test error on each table, and how long a trial takes."""

from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

from harness import print_header, print_row, time_command
from scores import compute_test_score
from suites import SCORE_SUITES, Case


def train_and_test(case: Case, data_root: Path, subcommand: str, flags: str = "") -> tuple[float, int]:
    """Return the test error and the number of trials of `subcommand`, which is "fit" or "tune"."""
    with TemporaryDirectory() as directory:
        result = time_command(case.build_command(data_root / case.directory, flags, subcommand), directory)
        return compute_test_score(directory, case.metric), result.output.count("\nTrial ")


def report_error_ratios(data_root: Path) -> None:
    print_header("Table", "Trials", "Test error relative to the recipe")
    ratios = []
    for case in SCORE_SUITES["tables"]:
        recipe_error, _ = train_and_test(case, data_root, "fit")
        tuned_error, trial_count = train_and_test(case, data_root, "tune", "--minutes 2")
        ratios.append(tuned_error / recipe_error)
        print_row([case.dataset_name, trial_count, f"{ratios[-1]:.3f}"])
    print_row(["Geometric mean", "", f"{geometric_mean(ratios):.3f}"])


def report_trial_times(data_root: Path) -> None:
    """Print the trial times on the smallest table. A trial of one training step measures the overhead per trial."""
    case = next(case for case in SCORE_SUITES["tables"] if case.dataset_name == "concrete")

    def time_subcommand(subcommand: str, flags: str = "") -> float:
        with TemporaryDirectory() as directory:
            return time_command(case.build_command(data_root / case.directory, flags, subcommand), directory).seconds

    one_step_flags = "--trainer.max_epochs 1 --trainer.limit_train_batches 1"
    seconds = {count: time_subcommand("tune", f"{one_step_flags} --trials {count}") for count in (1, 21)}
    print(f"\nA trial of one step: {(seconds[21] - seconds[1]) / 20:.2f} s")
    print(f"20 trials: {time_subcommand('tune', '--trials 20'):.0f} s. One fit: {time_subcommand('fit'):.1f} s")


def report_search(data_root: Path) -> None:
    report_error_ratios(data_root)
    report_trial_times(data_root)
