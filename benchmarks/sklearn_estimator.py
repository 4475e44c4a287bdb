"""Compare the time and the test score of `ZooClassifier.fit` with those of `zoo.fit` on the same frame.

Usage: python sklearn_estimator.py DATA_DIRECTORY [ROW_COUNT ...]
"""

import sys
import time
from pathlib import Path
from statistics import median

import pandas as pd
from harness import print_header, print_row
from sklearn.metrics import log_loss

import zoo
from zoo.sklearn import ZooClassifier
from zoo.utils.files import use_temporary_storage

ROW_COUNTS = (500, 5000)
REPEAT_COUNT = 3


def measure_estimator(train: pd.DataFrame, test: pd.DataFrame) -> tuple[float, float, float]:
    """Return the seconds and the CPU seconds of the estimator's fit, and its test loss."""
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    classifier = ZooClassifier().fit(train.drop(columns="income"), train["income"])
    durations = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    return *durations, log_loss(test["income"], classifier.predict_proba(test.drop(columns="income")))


def measure_function(train: pd.DataFrame, test: pd.DataFrame) -> tuple[float, float, float]:
    """Return the same for `zoo.fit`, which like the estimator trains on all rows and starts with an empty cache."""
    with use_temporary_storage() as directory:
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        settings = {"trainer.default_root_dir": str(directory)}
        run = zoo.fit(train=train, target="income", test_fraction=0, settings=settings, quiet=True)
        durations = time.perf_counter() - start_time, time.process_time() - start_cpu_time
        return *durations, log_loss(test["income"], run.predict(test, as_frame=True).filter(like="probability_"))


def main(data_directory: Path, row_counts: list[int]) -> None:
    train, test = (pd.read_csv(data_directory / "adult" / f"{name}.csv") for name in ("train", "test"))
    measure_function(train.head(200), test)  # the first call imports the libraries
    print_header("adult rows", "call", "seconds", "CPU seconds", "test loss")
    for row_count in row_counts:
        sample = train.sample(row_count, random_state=0)
        for name, measure in (("`zoo.fit`", measure_function), ("`ZooClassifier().fit`", measure_estimator)):
            results = [measure(sample, test) for _ in range(REPEAT_COUNT)]
            seconds, cpu_seconds, loss = map(median, zip(*results, strict=True))
            print_row([f"{row_count:,}", name, f"{seconds:.1f}", f"{cpu_seconds:.1f}", f"{loss:.4f}"])


if __name__ == "__main__":
    main(Path(sys.argv[1]), list(map(int, sys.argv[2:])) or list(ROW_COUNTS))
