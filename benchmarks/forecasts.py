"""Compare forecasts of data/series by MASE relative to the seasonal naive forecast's, and by coverage.

Every model's forecasts are scored here from its CSV file, independently of zoo's own metrics.
"""

import csv
import os
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, mean
from tempfile import TemporaryDirectory
from typing import NamedTuple

from harness import ZOO_COMMAND, build_script_command, print_header, print_row, time_command
from scores import is_installed

# The horizon and the season of each dataset.
DATASETS = {
    "electricity": (168, 24),
    "home_sales": (12, 12),
    "m3_quarterly": (8, 4),
    "tourism_monthly": (24, 12),
    "transit": (28, 7),
}
ZOO_BACKBONES = {"zoo": "amazon/chronos-2", "zoo, no download": "null"}
COMPETITOR_PACKAGES = {"AutoETS": "statsforecast", "Chronos-2": "chronos"}


class Result(NamedTuple):
    """One model's scores on one dataset."""

    relative_mase: float
    coverage: float  # of its 90% prediction intervals
    seconds: float  # of CPU time, for training and forecasting


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def group_by_series(path: Path, column: str) -> dict[str, list[float | None]]:
    """Return the values of `column` for each series, whose rows are in time order."""
    values = defaultdict(list)
    for row in read_rows(path):
        values[row["series"]].append(float(row[column]) if row[column] else None)
    return values


def score_forecasts(path: Path, data_directory: Path, season: int) -> tuple[float, float]:
    """Return the relative MASE and the coverage of the forecasts at `path`."""
    histories, futures = (group_by_series(data_directory / name, "target") for name in ("train.csv", "test.csv"))
    forecasts = [group_by_series(path, f"prediction{suffix}") for suffix in ("", "_low", "_high")]
    errors, naive_errors, is_covered = [], [], []
    for name, future in futures.items():
        history, (medians, lows, highs) = histories[name], (values[name] for values in forecasts)
        pairs = zip(history, history[season:], strict=False)
        scale = mean(abs(later - earlier) for earlier, later in pairs if None not in (earlier, later))
        steps = [step for step, value in enumerate(future) if value is not None]
        naive = {step: next(v for v in history[step % season - season :: -season] if v is not None) for step in steps}
        errors.append(mean(abs(medians[step] - future[step]) for step in steps) / scale)
        naive_errors.append(mean(abs(naive[step] - future[step]) for step in steps) / scale)
        is_covered += [lows[step] <= future[step] <= highs[step] for step in steps]
    return mean(errors) / mean(naive_errors), mean(is_covered)


def write_history(data_directory: Path, path: Path) -> None:
    """Write the training rows, and the test rows without their targets, which give the future covariates."""
    rows = read_rows(data_directory / "train.csv")
    rows += [row | {"target": ""} for row in read_rows(data_directory / "test.csv")]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def build_commands(model_name: str, data_directory: Path, python: str) -> list[list[str]]:
    """Return the commands that write forecast.csv, given history.csv."""
    horizon, season = DATASETS[data_directory.name]
    if model_name not in ZOO_BACKBONES:
        return [build_script_command("rivals/forecasts.py", model_name, horizon, season, python=python)]
    fit_flags = f"--data.time time --data.series series --data.target target --data.horizon {horizon}"
    fit_flags += f" --model.backbone {ZOO_BACKBONES[model_name]} --seed_everything 0"
    predict_flags = "--ckpt_path best.ckpt --input history.csv --interval 0.9 --output forecast.csv"
    return [
        [*ZOO_COMMAND, "fit", "--data.train", str(data_directory / "train.csv"), *fit_flags.split()],
        [*ZOO_COMMAND, "predict", *predict_flags.split()],
    ]


def measure_model(model_name: str, data_directory: Path, python: str) -> Result:
    with TemporaryDirectory() as directory:
        write_history(data_directory, Path(directory, "history.csv"))
        start = os.times()
        for command in build_commands(model_name, data_directory, python):
            time_command(command, directory)
        end = os.times()
        scores = score_forecasts(Path(directory, "forecast.csv"), data_directory, DATASETS[data_directory.name][1])
    return Result(*scores, end.children_user + end.children_system - start.children_user - start.children_system)


def report_forecasts(options: Namespace) -> None:
    """Print each model's relative MASE and coverage on each dataset, their means, and its total CPU time."""
    print_header("Model", *DATASETS, "Mean", "CPU seconds")
    for model_name in (*ZOO_BACKBONES, *COMPETITOR_PACKAGES):
        package = COMPETITOR_PACKAGES.get(model_name, "csv")
        python = next((path for path in options.interpreters if is_installed(package, path)), None)
        if not python or model_name in options.without:
            print_row([model_name, f"skipped: {package} is not installed, or --without excludes it"])
            continue
        results = [measure_model(model_name, options.data / "series" / name, python) for name in DATASETS]
        ratios, coverages, seconds = zip(*results, strict=True)
        pairs = [*zip(ratios, coverages, strict=True), (geometric_mean(ratios), mean(coverages))]
        print_row([model_name, *(f"{ratio:.3f} ({coverage:.0%})" for ratio, coverage in pairs), f"{sum(seconds):.0f}"])
