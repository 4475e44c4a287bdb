"""The settings that hold a user's code, and the names under which it is stored.

A model takes only objects for these settings, and never imports a name. Only the user's own settings are imported, so
a checkpoint cannot run code by naming it.
"""

import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

from zoo.errors import ZooError

CODE_SETTINGS = ("model.network", "model.loss", "model.metrics")


def is_code(value: Any) -> bool:
    """Return whether `value` is or contains a class, a function or a callable object."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(is_code, value.values() if isinstance(value, Mapping) else value))
    return callable(value)


def describe_code(value: Any) -> Any:
    """Return `value` with each class or function as its import path, and each callable object as "<Class object>"."""
    if isinstance(value, Mapping):
        return {key: describe_code(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(describe_code, value))
    if inspect.isclass(value) or inspect.isroutine(value):
        return f"{value.__module__}.{value.__qualname__}"
    return f"<{type(value).__name__} object>" if callable(value) else value


def import_code(setting: str, path: str) -> Any:
    """Return the object at the import `path` that the user gave for `setting`."""
    if "<" in path:
        raise ZooError(f"`{setting}` was {path}, which has no import path. Pass it again in Python.")
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ZooError(f"`{setting}={path}` cannot be imported: {error}. Give a path such as my_file.Name.") from error
