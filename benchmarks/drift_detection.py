"""Measure the false alarms of `zoo drift` on unchanged samples, and how often it ranks a changed column first.

Usage: python drift_detection.py DATA_DIRECTORY [TABLE ...]
"""

import sys
from collections import defaultdict
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from harness import print_header, print_row

import zoo

MAX_TRAINING_ROWS = 3000
SAMPLE_SIZES = (30, 100, 300, 1000)  # the last is limited by the size of the test file
UNCHANGED_SAMPLE_COUNT = 4  # per size
CHANGED_COLUMN_COUNT = 3  # per size and change
CHANGES = {
    "Shift": lambda values, std, rng: values + rng.choice([-0.5, 0.5]) * std,
    "Rescale": lambda values, std, rng: values * rng.choice([0.5, 2, 100]),
}
Outcomes = dict[tuple[str, int], list[bool]]  # by the kind of case and the sample size


def measure_table(directory: Path, output_directory: str) -> Outcomes:
    """Train for one epoch on the table's training file, and test samples of its test file for drift."""
    train, test = (pd.read_csv(directory / f"{name}.csv") for name in ("train", "test"))
    train, rng = train.sample(min(len(train), MAX_TRAINING_ROWS), random_state=0), np.random.default_rng(0)
    settings = {"trainer.default_root_dir": output_directory, "trainer.max_epochs": 1, "seed_everything": 0}
    settings |= {"model.trees": 0, "model.kernel_centers": 0, "data.time": "none"}
    run = zoo.fit("tabular", train=train, target="target", settings=settings, quiet=True)
    kinds = zoo.load(run.ckpt_path).data_spec.inputs.kinds
    # hotels has its date as a number too, and a later date is not drift.
    names = [name for name, kind in kinds.items() if kind == "number" and name != "arrival_date_num"]
    outcomes: Outcomes = defaultdict(list)
    for size in SAMPLE_SIZES:
        samples = (test.sample(min(size, len(test)), random_state=rng) for _ in count())
        for _ in range(UNCHANGED_SAMPLE_COUNT if size < len(test) else 1):
            outcomes["False alarms", size].append(zoo.drift(run, next(samples), quiet=True).has_drifted)
        for change_name, change in CHANGES.items():
            for name in rng.choice(names, CHANGED_COLUMN_COUNT, replace=False).tolist():
                sample = next(samples)
                sample[name] = change(sample[name], train[name].std(), rng)
                top_shift = zoo.drift(run, sample, quiet=True)["shifts"][0]
                outcomes[f"{change_name}: first", size].append(top_shift["name"] == name)
                outcomes[f"{change_name}: alarm", size].append(top_shift["name"] == name and top_shift["has_drifted"])
    return outcomes


def report_drift(data_root: Path, table_names: list[str]) -> None:
    """Print the counts over the tables `table_names`, or over all."""
    outcomes: Outcomes = defaultdict(list)
    for directory in sorted((data_root / "tables").iterdir()):
        if directory.name in table_names or not table_names:
            with TemporaryDirectory() as output_directory:
                for key, values in measure_table(directory, output_directory).items():
                    outcomes[key] += values
    cases = list(dict.fromkeys(case for case, _ in outcomes))
    print_header("Rows", *cases)
    for size in SAMPLE_SIZES:
        print_row([size, *(f"{sum(outcomes[case, size])} of {len(outcomes[case, size])}" for case in cases)])


if __name__ == "__main__":
    report_drift(Path(sys.argv[1]), sys.argv[2:])
