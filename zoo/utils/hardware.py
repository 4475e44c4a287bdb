"""Device capabilities, and process-wide performance settings."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any, Literal

import torch
from torch.utils.checkpoint import checkpoint

from zoo.utils import compat

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
MIN_BATCH_SIZE_PER_DEVICE = 16  # below this, BatchNorm's statistics are too noisy
MIN_SAMPLES_PER_DEVICE = 10_000  # below this, process start-up and gradient reduction outweigh the speedup


@cache
def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and compat.cpu_has_bfloat16()


def select_precision(device: torch.device) -> Literal["bf16-mixed", "16-mixed", "32-true"]:
    """Return the fastest Lightning `precision` for training on `device`."""
    if has_native_bfloat16(device):
        return "bf16-mixed"
    return "16-mixed" if device.type == "cuda" else "32-true"


def prefers_channels_last(device: torch.device) -> bool:
    """Return whether convolutions on `device` are faster in the channels_last memory format."""
    return device.type in ("cpu", "cuda")


def select_device_count(available_count: int, sample_count: int, batch_size: int) -> int:
    """Return the number of devices that speed up training on `sample_count` samples at this global `batch_size`."""
    max_count = min(batch_size // MIN_BATCH_SIZE_PER_DEVICE, sample_count // MIN_SAMPLES_PER_DEVICE)
    return max(1, min(available_count, max_count))


class TF32Guard:
    """A reentrant context manager that disables TF32, which cuDNN uses for float32 by default.

    The settings are process-wide, so the last thread to exit restores them.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.entry_count = 0
        self.exit_stack = ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.entry_count:
                self._set_full_precision()
            self.entry_count += 1

    def __exit__(self, *exc_info: object) -> None:
        with self.lock:
            self.entry_count -= 1
            if not self.entry_count:
                self.exit_stack.close()

    def _set_full_precision(self) -> None:
        backends: Any = torch.backends
        cudnn = backends.cudnn
        operators = cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul
        for operator in operators:
            self.exit_stack.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
        # torch's legacy flags must agree with `fp32_precision`. Reading one raises if they already disagree.
        with suppress(RuntimeError):
            self.exit_stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            self.exit_stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for operator in operators:
            operator.fp32_precision = "ieee"


disable_tf32 = TF32Guard()


def wrap_activation_checkpoint(forward: Callable, device: torch.device) -> Callable:
    """Return `forward` with activation checkpointing. The recomputation restores the RNG state."""
    wrapped = partial(checkpoint, forward, use_reentrant=False)
    if device.type != "mps":
        return wrapped
    # torch restores a device's RNG state only if its module has `_initialized`, which `torch.mps` lacks.
    return partial(wrapped, context_fn=lambda: (nullcontext(), _use_mps_rng_state(torch.mps.get_rng_state())))


@contextmanager
def _use_mps_rng_state(state: torch.Tensor) -> Iterator[None]:
    previous_state = torch.mps.get_rng_state()
    torch.mps.set_rng_state(state)
    try:
        yield
    finally:
        torch.mps.set_rng_state(previous_state)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Stop glibc from returning freed memory to the OS, which makes every step page-fault on its tensors."""
    is_user_configured = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if not sys.platform.startswith("linux") or is_user_configured:
        yield
        return
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
    mallopt(M_MMAP_THRESHOLD, 2**27)
    mallopt(M_TRIM_THRESHOLD, 2**30)
    try:
        yield
    finally:  # the limits that glibc's dynamic thresholds reach in a process that allocates large arrays
        mallopt(M_MMAP_THRESHOLD, 2**25)
        mallopt(M_TRIM_THRESHOLD, 2**26)


def disable_nvml_check() -> None:
    """Without CUDA, unset Lightning's NVML check, which makes every optimizer step search for the NVIDIA driver."""
    if not torch.cuda.is_available():
        os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)


def get_default_device() -> torch.device:
    """Return the CUDA device if there is one, else MPS, else the CPU."""
    has_mps = torch.backends.mps.is_available()
    return torch.device("cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu")


def seed_generators(device: torch.device, seed: int) -> None:
    """Seed the CPU's generator and `device`'s. Unlike `torch.manual_seed`, this is fast enough for every step."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
