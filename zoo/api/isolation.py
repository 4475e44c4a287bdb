"""Isolation of a command from the calling process's global state."""

import csv
import logging
import os
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from zoo.errors import ZooError
from zoo.storage.eviction import cache_lease
from zoo.utils.out_of_memory import OUT_OF_MEMORY_MESSAGE, is_out_of_memory

# zoo logs its own equivalents of these libraries' informational messages.
LIBRARY_LOG_LEVELS = {
    **dict.fromkeys(["lightning", "lightning.pytorch", "lightning.fabric"], logging.WARNING),
    # Importing Lightning resets the levels above, and `predict` imports it only if it needs a Trainer.
    **dict.fromkeys(["lightning.pytorch.utilities", "lightning.fabric.utilities"], logging.WARNING),
    **dict.fromkeys(["torch.onnx", "onnxscript", "onnx_ir", "optuna"], logging.ERROR),
}
IGNORED_WARNINGS = (
    "Total length of `list`",  # a run with no validation set
    "You're using the WeightAveraging callback with a model",
)
# The random number generators and the environment are global, so only one command runs at a time.
command_lock = threading.RLock()


@contextmanager
def isolate_process_state() -> Iterator[None]:
    """Restore the process's global state after the block, and raise its user errors as `ZooError`."""
    with command_lock, ExitStack() as stack:
        stack.enter_context(cache_lease.open_scope())
        stack.callback(_restore_environment, dict(os.environ))
        stack.callback(csv.field_size_limit, csv.field_size_limit())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(devices=devices))
        stack.enter_context(torch.enable_grad())
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        stack.callback(_restore_determinism, torch.are_deterministic_algorithms_enabled())
        stack.enter_context(warnings.catch_warnings())
        _suppress_library_logs(stack)
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise ZooError(OUT_OF_MEMORY_MESSAGE) from error
            # Compared by name, because `predict` does not import Lightning.
            if isinstance(error, OSError) or type(error).__name__ == "MisconfigurationException":
                raise ZooError(str(error)) from error
            raise


def _suppress_library_logs(stack: ExitStack) -> None:
    """Silence the libraries' informational logs and warnings. `stack` restores the log levels."""
    for name, level in LIBRARY_LOG_LEVELS.items():
        logger = logging.getLogger(name)
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(level)
    for message in IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", message)
    warnings.filterwarnings("ignore", module=r"lightning\.pytorch\.utilities\._pytree")
    if lightning_warnings := sys.modules.get("lightning.fabric.utilities.warnings"):
        warnings.filterwarnings("ignore", category=lightning_warnings.PossibleUserWarning)


def _restore_environment(original: dict[str, str]) -> None:
    if torch.distributed.is_initialized():  # without the rank variables, Lightning would relaunch the processes
        return
    for name in os.environ.keys() - original.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in original.items() if os.environ.get(name) != value})


def _restore_determinism(was_enabled: bool) -> None:
    if torch.are_deterministic_algorithms_enabled() != was_enabled:  # setting it imports the compiler
        torch.use_deterministic_algorithms(was_enabled)
