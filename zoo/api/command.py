"""Shared code of the public functions: the common arguments' help, and the context in which a command runs."""

import gc
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from zoo.utils import log
from zoo.utils.console import ConsoleHandler
from zoo.utils.options import add_argument_help
from zoo.utils.scalars import accept_numpy_scalars

PathLike = str | os.PathLike

COMMON_HELP = {
    "settings": 'Any settings by dotted name, such as {"trainer.devices": 2}. docs/reference.md lists them.',
    "quiet": "Print nothing. Messages go to the `zoo` logger instead, if logging is configured.",
}
OTHER_DATA_HELP = (
    "Any other option of the data module: `batch_size=64` is the setting `data.batch_size`. See, for example, "
    "`help(zoo.data.TabularDataModule)`. `train`, `val` and `test` also accept a data frame, a tuple "
    "(inputs, targets), and a Hugging Face or torch dataset."
)
# The CLI disables garbage collection at start-up, and sets this to have `run_isolated` enable it again.
is_gc_deferred: ContextVar[bool] = ContextVar("is_gc_deferred", default=False)


def define_command[F: Callable[..., Any]](**data_help: str) -> Callable[[F], F]:
    """Return a decorator that completes a public function's docstring, and lets it accept NumPy scalars.

    `data_help` describes the data keywords that the command uses most. `zoo COMMAND --help` lists them too.
    """

    def decorate(function: Any) -> Any:
        parameters = inspect.signature(function).parameters
        entries = {name: text for name, text in COMMON_HELP.items() if name in parameters}
        if "data" in parameters:
            entries |= data_help | {"**data": OTHER_DATA_HELP}
        add_argument_help(function, entries)
        return accept_numpy_scalars(function)

    return decorate


@contextmanager
def run_isolated(quiet: bool) -> Iterator[None]:
    """Print the block's messages unless `quiet`, and restore the process's state after it.

    Import the workflow first: importing Lightning resets the log levels that this sets.
    """
    from zoo.api.isolation import isolate_process_state

    if is_gc_deferred.get():
        gc.freeze()  # the imported objects are permanent, so later collections can skip them
        gc.enable()
    handler = log.current_handler.get()
    if quiet:
        handler = log.forward_to_logger if log.logger.hasHandlers() else log.discard_message
    elif handler is log.forward_to_logger:
        handler = ConsoleHandler()
    with log.redirect_logs(handler), isolate_process_state():
        yield
