"""Finding the source code that a user's own classes depend on."""

import inspect
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

FRAMEWORKS = {"zoo", "torch", "lightning", "torchmetrics", *sys.stdlib_module_names}
INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}


def find_user_code(roots: Iterable[Any]) -> dict[str, Path | str]:
    """Return, by name, the files of the user's modules that define `roots` or that those import.

    For a script or notebook, it returns only the source of the definitions that `roots` use. The rest
    contains the call to `zoo.tune`, whose `trials` may change without starting a new search.
    """
    pending = list(roots)
    visited = {}  # holds the objects too, so that their ids are not reused
    packages = {root.__module__.partition(".")[0] for root in pending}
    code: dict[str, Path | str] = {}
    while pending:
        value = pending.pop()
        module = inspect.getmodule(value) if isinstance(value, ModuleType | type | FunctionType) else None
        if module is None or id(value) in visited:
            continue
        visited[id(value)] = value
        if module.__name__ == "__main__":
            pending += _collect_script_definition(value, code)
        elif module.__name__ not in code and (path := _get_user_file(module, packages)):
            code[module.__name__] = path
            pending += vars(module).values()
    return code


def _get_user_file(module: ModuleType, root_packages: set[str]) -> Path | None:
    """Return the source file of `module`, or None if it belongs to a framework or an installed dependency."""
    package = module.__name__.partition(".")[0]
    path = Path(vars(module).get("__file__") or "")
    is_dependency = package not in root_packages and INSTALL_DIRECTORIES & set(path.parts)
    return None if package in FRAMEWORKS or is_dependency or not path.is_file() else path


def _collect_script_definition(value: Any, code: dict[str, Path | str]) -> list[Any]:
    """Add the source and the constants of a function or class to `code`, and return the objects that it uses."""
    if inspect.isclass(value):
        members = {
            name: member for name, member in vars(value).items() if callable(member) or not name.startswith("__")
        }
        used = {name: getattr(member, "fget", member) for name, member in members.items()}  # unwrap properties
        references = [*value.__bases__, *(getattr(member, "__func__", member) for member in used.values())]
    elif inspect.isfunction(function := inspect.unwrap(value)):
        with suppress(OSError):  # `exec` leaves no source
            code[function.__qualname__] = inspect.getsource(function)
        names = _get_global_names(function.__code__) & function.__globals__.keys()
        used = {name: function.__globals__[name] for name in names}
        references = list(used.values())
    else:
        return []
    for name, constant in used.items():
        if isinstance(constant, str | int | float | tuple | list | dict):
            code[f"{value.__qualname__}:{name}"] = repr(constant)
    return references


def _get_global_names(code: CodeType) -> set[str]:
    """Return the names that `code` and the functions nested in it look up."""
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_get_global_names, nested))
