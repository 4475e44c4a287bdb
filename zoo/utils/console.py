"""Printing log messages and progress in a terminal or a notebook, on rank zero only."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from zoo.utils.formatting import escape_control_characters
from zoo.utils.log import current_handler, log_info
from zoo.utils.processes import is_rank_zero

LOG_INTERVAL_SECONDS = 15


@dataclass(frozen=True)
class ConsoleHandler:
    """A log handler that prints each message under its topic."""

    formatter: Callable[[str], str] = str

    def __call__(self, level: int, topic: str, text: str) -> None:
        if is_rank_zero():
            print(f"{topic:<9} {self.formatter(text)}", flush=True)


class ProgressReporter:
    """A progress bar in a terminal, and elsewhere a log message every LOG_INTERVAL_SECONDS."""

    def __init__(self, topic: str, total: int | None, completed: int = 0) -> None:
        self.topic, self.total = topic, total
        self.completed = self.initial_completed = completed
        self.start_time = self.last_log_time = time.monotonic()
        self.bar: Any = None
        if isinstance(current_handler.get(), ConsoleHandler) and sys.stdout.isatty() and is_rank_zero():
            from rich import progress

            self.bar = progress.Progress(
                progress.TextColumn(f"{topic:<9}"),
                progress.BarColumn(),
                progress.TaskProgressColumn(),
                progress.TimeRemainingColumn(compact=True),
                progress.TextColumn("left  {task.description}", markup=False),
                transient=True,
                refresh_per_second=4,
            )
            self.task_id = self.bar.add_task("", total=total, completed=completed)
            self.bar.start()

    def advance(self, count: int = 1) -> None:
        self.update(self.completed + count)

    def update(self, completed: int, note: str = "") -> None:
        """Set the number of completed items, and a `note` to show beside it."""
        self.completed = completed
        if self.bar:
            note = escape_control_characters(note)
            self.bar.update(self.task_id, total=self.total, completed=completed, description=note)
        elif (now := time.monotonic()) - self.last_log_time > LOG_INTERVAL_SECONDS:
            self.last_log_time = now
            status = f"{completed:,} done"
            if self.total:
                seconds_per_item = (now - self.start_time) / max(1, completed - self.initial_completed)
                remaining = timedelta(seconds=round(seconds_per_item * (self.total - completed)))
                status = f"{completed / self.total:.0%}, {remaining} left"
            log_info(self.topic, f"{status}  {note}".rstrip())

    def close(self) -> None:
        if self.bar:
            self.bar.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
