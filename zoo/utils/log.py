"""Messages for the user. They go to the `zoo` logger, unless `redirect_logs` has set another handler."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from zoo.utils.formatting import escape_control_characters

LogHandler = Callable[[int, str, str], None]  # called with the level, the topic and the text
logger = logging.getLogger("zoo")


def forward_to_logger(level: int, topic: str, text: str) -> None:
    logger.log(level, "%s: %s", topic, text)


def discard_message(level: int, topic: str, text: str) -> None:
    pass


current_handler: ContextVar[LogHandler] = ContextVar("current_handler", default=forward_to_logger)


def _emit_message(level: int, topic: str, text: str) -> None:
    # Labels and file names are untrusted: they could contain terminal escape sequences or forge a log line.
    current_handler.get()(level, escape_control_characters(topic), escape_control_characters(text))


def log_info(topic: str, text: str) -> None:
    """Log `text` under `topic`, a short label such as "Download"."""
    _emit_message(logging.INFO, topic, text)


def log_warning(topic: str, text: str) -> None:
    """Log a message that is shown even with quiet output, such as dropped rows."""
    _emit_message(logging.WARNING, topic, text)


def log_table(topic: str, rows: list[list[str]]) -> None:
    """Log `rows` as left-aligned columns, with `topic` on the first line."""
    rows = [list(map(escape_control_characters, row)) for row in rows]  # escapes change widths
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for index, row in enumerate(rows):
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        log_info("" if index else topic, "   ".join(cells).rstrip())


@contextmanager
def redirect_logs(handler: LogHandler) -> Iterator[None]:
    """Send this thread's messages to `handler`."""
    token = current_handler.set(handler)
    try:
        yield
    finally:
        current_handler.reset(token)


@contextmanager
def withhold_logs() -> Iterator[list[tuple[int, str, str]]]:
    """Collect the block's messages in the yielded list. Those about downloads, or before an error, are logged."""
    handler = current_handler.get()
    messages: list[tuple[int, str, str]] = []

    def collect_message(level: int, topic: str, text: str) -> None:
        if topic == "Download":
            handler(level, topic, text)
        else:
            messages.append((level, topic, text))

    try:
        with redirect_logs(collect_message):
            yield messages
    except Exception:
        for message in messages:
            handler(*message)
        raise
