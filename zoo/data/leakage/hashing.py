"""Vectorized hashing. Checkpoints store the results, so these functions must not change."""

import hashlib

import numpy as np

MULTIPLIER = 0x9E3779B97F4A7C15


def get_fixed_bytes(name: str, *shape: int) -> np.ndarray:
    """Return pseudorandom bytes that, unlike NumPy's streams, are the same in every release."""
    content = hashlib.shake_128(name.encode()).digest(int(np.prod(shape)))
    return np.frombuffer(content, np.uint8).reshape(shape)


def mix_bits(values: np.ndarray) -> np.ndarray:
    """Return a hash of each uint64 value, in which every bit depends on every input bit."""
    for _ in range(2):
        values = (values ^ (values >> np.uint64(32))) * np.uint64(MULTIPLIER)
    return values ^ (values >> np.uint64(32))
