"""The output format of the competitors' scripts."""

import time
from collections.abc import Callable


def report_test_score(compute_score: Callable[[], float]) -> None:
    """Print the result of `compute_score`, and its duration, which the benchmark subtracts from the process time."""
    start_time = time.perf_counter()
    score = compute_score()
    print(f"\nscore={score} test_seconds={time.perf_counter() - start_time}")
