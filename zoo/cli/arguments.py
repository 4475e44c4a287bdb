"""Parsing of a command line into a call of a public function.

A flag that names one of the function's parameters becomes that keyword. Every other flag becomes a
setting, which `zoo.config` validates once the classes are known.
"""

import inspect
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import zoo
from zoo.config.overrides import DATA_SETTINGS, SECTIONS, ConfigOverrides, RawArgument, parse_list
from zoo.errors import ZooError
from zoo.utils.formatting import format_suggestion
from zoo.utils.options import Option, get_options
from zoo.utils.scalars import YES_NO, parse_bool

COMMANDS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(zoo.fit, zoo.validate, zoo.test, zoo.predict, zoo.runs, zoo.compare, zoo.crossval, zoo.tune),
        *(zoo.lr_find, zoo.ensemble, zoo.threshold, zoo.drift, zoo.export, zoo.serve),
    )
}
PYTHON_OPTIONS = ("settings", "quiet", "as_frame")  # parameters that have no flag
METAVARS: dict[Any, str] = {bool: "true|false", int: "N", float: "NUMBER", list[str]: "A,B", dict: "NAME"}


@dataclass
class ParsedCommand:
    """A command's name, and the arguments that its command line gives."""

    name: str
    checkpoints: list[str] = field(default_factory=list)
    keywords: dict[str, Any] = field(default_factory=dict)
    overrides: ConfigOverrides = field(default_factory=ConfigOverrides)
    print_config: bool = False

    def run(self) -> Any:
        """Call the command's function, and return its result."""
        for name, option in get_flags(self.name).items():
            if option.default is inspect.Parameter.empty and self.keywords.get(name) is None:
                raise ZooError(f"zoo {self.name} needs `{name}`. {option.help}")
        has_search_flags = any(isinstance(value, RawArgument) for value in self.overrides.search_space.values())
        if has_search_flags and self.name != "tune":
            raise ZooError("`search` is only an option of zoo tune.")
        if has_parameter(self.name, "settings"):
            return COMMANDS[self.name](*self.checkpoints, **self.keywords, settings=self.overrides)
        if self.overrides.options:
            raise ZooError(f"`{next(iter(self.overrides.options))}` is not an option of zoo {self.name}.")
        return COMMANDS[self.name](*self.checkpoints, **self.keywords)


def get_flags(command: str) -> dict[str, Option]:
    """Return the parameters of a command's function that are also flags, by name."""
    return {name: option for name, option in get_options(COMMANDS[command]).items() if name not in PYTHON_OPTIONS}


def has_parameter(command: str, name: str) -> bool:
    """Return whether a command's function has the parameter `name`."""
    return name in inspect.signature(COMMANDS[command]).parameters


def get_metavar(option: Option) -> str:
    """Return the placeholder for a flag's value in help and error messages."""
    types = get_args(option.annotation) or [option.annotation]
    fallback = "PATH" if {Path, os.PathLike, Any} & set(types) else "NAME"
    return "|".join(option.choices) or next((text for cls, text in METAVARS.items() if cls in types), fallback)


def parse_command(name: str, arguments: list[str]) -> ParsedCommand:
    """Return the command `name` with its parsed `arguments`. Raise `ZooError` if one is malformed."""
    command, flags = ParsedCommand(name), get_flags(name)
    flags.pop("config", None)  # a setting, because its position among the other settings matters
    for key, value, extra_values in _iter_flags(arguments):
        if key == "print_config":
            command.print_config = True
        elif key == "input" and key in flags and value is not None:
            paths = [RawArgument(path) for path in (value, *extra_values)]
            command.keywords[key] = paths if extra_values else paths[0]
            continue
        elif key in flags:
            command.keywords[key] = _parse_flag_value(flags[key], value)
        elif key:
            if "." not in key and key not in (*SECTIONS, "config") and (hint := format_suggestion(key, flags)):
                raise ZooError(f"`{key}` is not an option.{hint.replace('mean ', 'mean --')}")
            if value is None:
                raise ZooError(f"`{key}` needs a value.")
            command.overrides.add(key, RawArgument(value))
        for extra_value in extra_values:
            _add_extra_value(command, key.rstrip("+"), extra_value)
    for key in flags:  # a YAML file can also set the command's own flags
        if (value := command.overrides.pop_option(key)) is not None:
            command.keywords.setdefault(key, RawArgument(value) if key == "input" and isinstance(value, str) else value)
    if name == "predict":  # unlike the function, the command always writes a file
        command.keywords["output"] = command.keywords.get("output") or True
    return command


def _iter_flags(arguments: list[str]) -> Iterator[tuple[str, str | None, list[str]]]:
    """Yield each flag's name, its value, and the further values up to the next flag.

    Values that precede the first flag are yielded under the name "".
    """
    remaining = deque(arguments)
    while remaining:
        flag, equals, text = remaining.popleft().partition("=") if remaining[0].startswith("-") else ("", "", "")
        value = text if equals else None
        # A value can start with one dash, as -999 does.
        has_next_value = remaining and (remaining[0] == "--" or not remaining[0].startswith("--"))
        if has_next_value and not equals and flag not in ("", "--print_config"):
            value = remaining.popleft()
        extra_values = []
        while remaining and not remaining[0].startswith("-"):
            extra_values.append(remaining.popleft())
        yield "config" if flag == "-c" else flag.removeprefix("--") or flag, value, extra_values


def _add_extra_value(command: ParsedCommand, key: str, value: str) -> None:
    """Add a value that has no flag of its own: a checkpoint, or a further path from a shell's glob expansion."""
    takes_checkpoints = has_parameter(command.name, "checkpoints")
    is_checkpoint = takes_checkpoints and (".ckpt" in value or value in ("best", "last"))
    if key in DATA_SETTINGS and not is_checkpoint:
        command.overrides.add(f"{key}+", RawArgument(value))
    elif takes_checkpoints:
        command.checkpoints.append(value)
    else:
        raise ZooError(f"{value} follows no flag. A value with spaces needs quotes.")


def _parse_flag_value(option: Option, text: str | None) -> Any:
    """Return a flag's `text` as the type that `option` declares."""
    types = get_args(option.annotation)
    if text is None:
        if option.value_type is bool:
            return True
        raise ZooError(f"`{option.name}` needs a value.")
    if text == "null" and type(None) in types:
        return None
    if list[str] in types:
        return parse_list(option.name, text)
    with suppress(ValueError):
        value = parse_bool(text, YES_NO) if option.value_type is bool else option.value_type(text)
        if value is not None and (not option.choices or value in option.choices):
            return value
    raise ZooError(f"`{option.name}` takes {get_metavar(option)}, not {text}.")
