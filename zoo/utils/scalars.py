"""Conversion of text and NumPy scalars to Python scalars. This module does not import NumPy."""

from collections.abc import Callable
from functools import wraps
from typing import Any

YES_NO, ONE_ZERO = ("yes", "no"), ("1", "0")


def parse_bool(text: str, *spellings: tuple[str, str]) -> bool | None:
    """Return the boolean that `text` spells, in any case, or None if it spells none.

    "true" and "false" are always accepted. Each of `spellings` adds a (true, false) pair, such as `YES_NO`.
    """
    text = text.lower()
    return next((text == pair[0] for pair in (("true", "false"), *spellings) if text in pair), None)


def to_python_scalar(value: Any) -> Any:
    """Return a NumPy scalar as the Python value that it prints as, and any other `value` as is."""
    if type(value).__module__ != "numpy" or getattr(value, "ndim", None) != 0:
        return value
    # float32's 0.1 is 0.10000000149 in float64.
    return float(str(value)) if value.dtype.kind == "f" else value.item()


def accept_numpy_scalars[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function`, so that it receives Python scalars in place of NumPy's."""

    @wraps(function)
    def call_converted(*args: Any, **kwargs: Any) -> R:
        keywords: Any = {name: to_python_scalar(value) for name, value in kwargs.items()}
        return function(*map(to_python_scalar, args), **keywords)

    return call_converted
