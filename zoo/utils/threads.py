"""A thread-pool `map`, for decoding files on several cores."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from statistics import median_low

THREAD_CHUNK_SIZE = 256
TIMED_ITEM_COUNT = 5
MIN_THREADED_ITEM_SECONDS = 4e-4


def get_cpu_count() -> int:
    """Return the number of usable CPUs. `torch.get_num_threads` is unsuitable: torchrun sets it to 1."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield `function(item)` for each of `items` in order, using threads if the first calls are slow enough.

    Pillow releases the GIL, but decoding a small image is mostly Python code, which threads slow down.
    """
    durations = []
    for item in items[:TIMED_ITEM_COUNT]:
        start_time = time.perf_counter()
        result = function(item)
        durations.append(time.perf_counter() - start_time)
        yield result
    rest = items[TIMED_ITEM_COUNT:]
    is_slow = len(rest) and median_low(durations) > MIN_THREADED_ITEM_SECONDS
    yield from _map_in_pool(function, rest) if is_slow else map(function, rest)


def _map_in_pool[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Map one chunk at a time, which bounds the results in memory. Each thread gets one batch of the chunk."""
    thread_count = get_cpu_count()
    with ThreadPoolExecutor(thread_count) as pool:
        for chunk in batched(items, THREAD_CHUNK_SIZE):
            batches = batched(chunk, math.ceil(len(chunk) / thread_count))
            for results in pool.map(lambda batch: list(map(function, batch)), batches):
                yield from results
