"""The classes that each section of a configuration can name, and their declared options."""

import pkgutil
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from zoo import data, models
from zoo.optim import ReduceLROnPlateau
from zoo.readers import ReadOptions
from zoo.utils.options import READING, Marker, Option, get_options

MODULE_SECTIONS = ("model", "data")
BASE_CLASSES: dict[str, tuple[type, ...]] = {
    "model": (models.ZooModule,),
    "data": (data.ZooDataModule,),
    "optimizer": (Optimizer,),
    "lr_scheduler": (ReduceLROnPlateau, LRScheduler),  # zoo's first: torch and Lightning use the same name
}
BUILTIN_CLASSES: dict[str, dict[str, type]] = {  # by section and import path
    section: {f"{package.__name__}.{name}": getattr(package, name) for name in package.__all__}
    for section, package in (("model", models), ("data", data))
}


def expand_class_name(section: str, name: Any) -> Any:
    """Return the import path of the built-in class with the short name `name`, or else `name`.

    A recipe's short name then means the built-in class, even if a user's class has the same name.
    """
    return next((path for path, cls in BUILTIN_CLASSES.get(section, {}).items() if cls.__name__ == name), name)


def find_class(section: str, name: Any) -> type | None:
    """Return the class that has the import path or short name `name`, or None if there is none."""
    name = expand_class_name(section, name)
    if "." in str(name):
        with suppress(ImportError, AttributeError, ValueError):
            return pkgutil.resolve_name(name)
        return None
    candidates = list(BASE_CLASSES[section])
    for candidate in candidates:  # breadth-first: the list grows as it is read
        if candidate.__name__ == name:
            return candidate
        candidates += candidate.__subclasses__()
    return None


def get_section_options(section: str, cls: type | None) -> dict[str, Option]:
    """Return the options of `cls` by dotted name. A data module's read options are those of `ReadOptions`."""
    options = get_options(cls) if isinstance(cls, type) else {}
    if section == "data":
        options |= {name: option for name, option in get_options(ReadOptions, READING).items() if name in options}
    return {f"{section}.{name}": option for name, option in options.items()}


def get_builtin_options(marker: Marker) -> dict[str, Option]:
    """Return the options that have `marker` in any built-in model or data module, by dotted name."""
    return {
        name: option
        for section, classes in BUILTIN_CLASSES.items()
        for cls in classes.values()
        for name, option in get_section_options(section, cls).items()
        if marker in option.markers
    }
