"""DataLoader worker processes that ignore SIGINT and SIGTERM.

A job scheduler signals every process of a job, but the trainer needs batches until it has saved a checkpoint.
"""

import atexit
import multiprocessing
import signal
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils.data import DataLoader, Dataset

from zoo.utils import compat

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def _ignore_stop_signals(worker_id: int) -> None:
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)


@contextmanager
def _block_stop_signals() -> Iterator[None]:
    """Block STOP_SIGNALS. New workers inherit the mask, which protects them until `worker_init_fn` has run."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _stop_workers(iterator_ref: weakref.ref) -> None:
    """Stop the workers at exit. Otherwise Python would send them SIGTERM, which they ignore, and hang."""
    if (iterator := iterator_ref()) is not None:
        compat.stop_workers(iterator)


def start_workers(dataset: Dataset, sampler: list, num_workers: int) -> tuple[DataLoader, Iterator]:
    """Start persistent workers that fetch `dataset[item]` for each item of `sampler`.

    Return the DataLoader and its first iterator.
    """
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=sampler,
        num_workers=num_workers,
        worker_init_fn=_ignore_stop_signals,
        generator=torch.Generator(),
        persistent_workers=True,
        # Never forkserver: SIGTERM terminates that server, and its workers then exit too.
        multiprocessing_context="spawn" if multiprocessing.get_start_method() == "spawn" else "fork",
    )
    with _block_stop_signals():
        iterator = iter(loader)
        atexit.register(_stop_workers, weakref.ref(iterator))
    return loader, iterator
