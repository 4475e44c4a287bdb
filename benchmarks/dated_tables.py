"""Cut dated tables at three origins, and compare each reported score with the error on the next tenth of the rows.

Usage: python dated_tables.py DATA_DIRECTORY [TABLE ...]
"""

import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, mean
from tempfile import TemporaryDirectory
from time import process_time
from typing import NamedTuple

import numpy as np
import pandas as pd
from harness import print_header, print_row

import zoo

ORIGINS = (0.7, 0.8, 0.9)  # fractions of the rows
GENERATED_ROW_COUNT = 3000
HOTEL_ROW_COUNT = 4000


class Result(NamedTuple):
    """One model's scores."""

    reported_rmse: float
    next_rmse: float
    coverage: float  # of its 90% prediction intervals, in the next period
    seconds: float  # of CPU time in `fit`


def generate_table(kind: str, seed: int = 0) -> pd.DataFrame:
    """Return three years of rows whose target has a "trend", "seasonality" or "drift"."""
    rng = np.random.default_rng(seed)
    days = np.sort(rng.integers(3 * 365, size=GENERATED_ROW_COUNT))
    years = days / 365
    x = rng.normal(size=(4, len(days)))
    stores = rng.integers(8, size=len(days))
    signal = x[0] + np.sin(2 * x[1]) + 0.5 * x[2] * x[3] + rng.normal(size=8)[stores]
    noise = 0.5 * rng.normal(size=len(days))
    level, slope = rng.normal(size=(2, 3 * 365)).cumsum(1)[:, days]  # random walks
    targets = {
        "trend": (10 + signal + noise) * 1.25**years,
        "seasonality": signal + noise + 1.5 * np.sin(2 * np.pi * years) + (days % 7 > 4) + 0.02 * level,
        "drift": signal + noise + 0.06 * level + 0.04 * slope * x[0],
    }
    dates = np.datetime64("2021-01-04") + days.astype("timedelta64[D]")
    columns = {f"x{index}": values for index, values in enumerate(x)}
    return pd.DataFrame({"date": dates, "store": [f"s{i}" for i in stores], **columns, "target": targets[kind]})


def iter_tables(data_root: Path) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each table's name and rows, with its dates in the column "date"."""
    hotels = pd.read_csv(data_root / "tables/hotels/train.csv").sample(HOTEL_ROW_COUNT, random_state=0)
    yield "hotels", hotels.rename(columns={"arrival_date": "date"})
    bikes = pd.read_csv(data_root / "as_published/bike-sharing-day.csv")
    bikes = bikes.drop(columns=["instant", "casual", "registered"])
    yield "bike-sharing", bikes.rename(columns={"dteday": "date", "cnt": "target"})
    for kind in ("trend", "seasonality", "drift"):
        yield kind, generate_table(kind)


def cut_table(table: pd.DataFrame, origin: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows before `origin`, a fraction of the rows, and the next tenth. Equal dates stay together."""
    positions = (table["date"].rank(method="min") - 1) / len(table)
    return table[positions < origin], table[(origin <= positions) & (positions < origin + 0.1)]


def measure_model(past: pd.DataFrame, future: pd.DataFrame, time: str | None) -> Result:
    """Train on `past` with `data.time` set to `time`, and score on its own test set and on `future`."""
    with TemporaryDirectory() as directory:
        start_time = process_time()
        settings = {"trainer.default_root_dir": directory, "seed_everything": 0}
        run = zoo.fit("tabular", train=past, target="target", time=time, settings=settings, quiet=True)
        seconds = process_time() - start_time
        predictions = pd.DataFrame(zoo.load(run.ckpt_path).predict(future, interval=0.9), future.index)
        next_rmse = float(((predictions["prediction"] - future["target"]) ** 2).mean() ** 0.5)
        coverage = future["target"].between(predictions["prediction_low"], predictions["prediction_high"]).mean()
        return Result(run.test()["rmse"], next_rmse, coverage, seconds)


def print_summary(name: str, cases: list[tuple[Result, Result]]) -> None:
    """Print the means over `cases`, each of which is the result of the default and of a shuffled split."""
    by_method = list(zip(*cases, strict=True))
    optimism = [geometric_mean(case.next_rmse / case.reported_rmse for case in results) for results in by_method]
    coverages = [mean(case.coverage for case in results) for results in by_method]
    error_ratio = geometric_mean(default.next_rmse / shuffled.next_rmse for default, shuffled in cases)
    time_ratio = geometric_mean(default.seconds / shuffled.seconds for default, shuffled in cases)
    cells = ["{:.2f} ({:.2f})".format(*optimism), f"{error_ratio:.2f}", "{:.0%} ({:.0%})".format(*coverages)]
    print_row([name, *cells, f"{time_ratio:.1f}"])


def report_dated_tables(data_root: Path, names: list[str]) -> None:
    """Print a row for each of the tables `names`, or for all. A shuffled split's figures are in parentheses."""
    print_header("Table", "Next RMSE / reported", "Next RMSE / shuffled", "Coverage of 90%", "Time / shuffled")
    all_cases = []
    for name, table in iter_tables(data_root):
        if name in names or not names:
            cuts = (cut_table(table, origin) for origin in ORIGINS)
            cases = [(measure_model(*cut, None), measure_model(*cut, "none")) for cut in cuts]
            print_summary(name, cases)
            all_cases += cases
    print_summary("Mean", all_cases)


if __name__ == "__main__":
    logging.getLogger("zoo").setLevel(logging.ERROR)  # every later date is beyond the training range
    report_dated_tables(Path(sys.argv[1]), sys.argv[2:])
