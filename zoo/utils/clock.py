"""The clock of a time limit, which stops during downloads."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_paused_seconds: ContextVar[float] = ContextVar("paused_seconds", default=0.0)


def read_clock() -> float:
    """Return the monotonic time in seconds, less the time that this thread has spent in `pause_clock`."""
    return time.monotonic() - _paused_seconds.get()


@contextmanager
def pause_clock() -> Iterator[None]:
    """Exclude the duration of the block from `read_clock`."""
    paused_at = read_clock()
    try:
        yield
    finally:
        _paused_seconds.set(time.monotonic() - paused_at)
