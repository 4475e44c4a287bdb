"""The settings that a user gives a command, in order. This module imports neither torch nor Lightning."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from zoo.artifacts.migrations import migrate_config
from zoo.config import recipes
from zoo.errors import ZooError
from zoo.utils.options import READING, VERBATIM, VERBATIM_LIST, Marker, Option, get_options
from zoo.utils.user_code import CODE_SETTINGS

CLASS_SECTIONS = ("model", "data", "optimizer", "lr_scheduler")  # each has a class, and that class's options
SECTIONS = (*CLASS_SECTIONS, "trainer", "seed_everything")
DATA_SETTINGS = ("data.train", "data.val", "data.test", "data.root")  # each takes several paths, or data in memory
NULL_MESSAGE = "`{}` cannot be null. Give it a value, or omit it to use the default."


class RawArgument(str):
    """A value as it was typed on the command line, which has not been parsed yet."""


class Layer(NamedTuple):
    """One source of settings: a YAML file, a checkpoint, or a single flag or keyword."""

    values: dict[str, Any]  # by dotted name; "model" holds the class, and a trailing "+" appends
    is_explicit: bool  # a flag or keyword, which must never be discarded silently


@dataclass
class ConfigOverrides:
    """A sequence of layers of settings, in which later layers override earlier ones."""

    layers: list[Layer] = field(default_factory=list)
    recipe: str | None = None  # the first config file's stem, which names the run directory
    search_space: dict[str, Any] = field(default_factory=dict)  # what `zoo tune` varies, by dotted name
    config_paths: list[Path] = field(default_factory=list)  # the files read, which no output may replace
    # By dotted name. Without its declaration, which needs the class, a flag's value stays a `RawArgument`.
    declarations: dict[str, Option] = field(default_factory=dict)

    @property
    def options(self) -> dict[str, Any]:
        """The final value of each setting, by dotted name."""
        options: dict[str, Any] = {}
        for key, value in (item for layer in self.layers for item in layer.values.items()):
            if key.startswith("data.types."):
                column = key.removeprefix("data.types.")
                options["data.types"] = (options.get("data.types") or {}) | {column: str(value)}
                continue
            name = key.rstrip("+")
            takes_list = self._has_marker(name, VERBATIM_LIST)
            if self.is_verbatim(name):
                value = _parse_verbatim(name, value, takes_list)
                if key != name:
                    value = _to_list(options.get(name), takes_list) + _to_list(value, takes_list)
            options[name] = value
        return options

    def is_verbatim(self, name: str) -> bool:
        """Return whether the setting `name` holds a path or a column name, which YAML parsing could corrupt."""
        is_known_path = name in (*DATA_SETTINGS, "trainer.default_root_dir")
        return is_known_path or name.startswith("data.types.") or self._has_marker(name, VERBATIM)

    def get_read_options(self) -> dict[str, Any]:
        """Return the parsed values of the `ReadOptions` fields that are set, by field name.

        Raise `ZooError` if a non-optional one is null.
        """
        from zoo.readers import ReadOptions  # imports NumPy

        declarations = {f"data.{name}": option for name, option in get_options(ReadOptions, READING).items()}
        options = replace(self, declarations=declarations).options
        for key in options.keys() & declarations:
            if options[key] is None and declarations[key].default is not None:
                raise ZooError(NULL_MESSAGE.format(key))
        return {option.name: parse_scalar(options[key]) for key, option in declarations.items() if key in options}

    def add(self, key: str, value: Any) -> None:
        """Add a setting by dotted name. With the key "config", add a recipe, a YAML file or a mapping."""
        if key == "config" and not isinstance(value, Mapping):
            path = recipes.find_config_file(str(value))
            self.recipe = self.recipe or path.stem
            value = read_config(path, self.config_paths)
        elif key in SECTIONS and isinstance(value, RawArgument):
            value = _load_section(key, value, Path(), self.config_paths)
        values: dict[str, Any] = {}
        for name, setting in _flatten_sections(value if key == "config" else {key: value}):
            if name == "search":
                self.search_space |= _convert_objects(setting or {})
            elif name.startswith("search."):
                self.search_space[name.removeprefix("search.")] = _convert_objects(setting)
            elif isinstance(setting, RawArgument) and setting == "null":
                values[name] = None
            else:
                values[name] = setting if name in (*DATA_SETTINGS, *CODE_SETTINGS) else _convert_objects(setting)
        is_mapping = key in ("config", *SECTIONS) and isinstance(value, Mapping)
        self.layers.append(Layer(values, is_explicit=not is_mapping))

    def pop_option(self, name: str) -> Any:
        """Remove the setting `name` from every layer, and return its final value or None."""
        value = self.options.get(name)
        for layer in self.layers:
            layer.values.pop(name, None)
            layer.values.pop(f"{name}+", None)
        return value

    def _has_marker(self, name: str, marker: Marker) -> bool:
        return name in self.declarations and marker in self.declarations[name].markers


SettingsLike = Mapping[str, Any] | ConfigOverrides | None


def build_overrides(config: Any, settings: SettingsLike, data: Mapping[str, Any]) -> ConfigOverrides:
    """Return a public function's arguments as overrides: `config`, then `settings`, then the `data` keywords."""
    overrides = settings if isinstance(settings, ConfigOverrides) else ConfigOverrides()
    for source in filter(None, config if isinstance(config, list | tuple) else [config]):
        overrides.add("config", source)
    if isinstance(settings, Mapping):
        for key, value in settings.items():
            overrides.add(key, value)
    for name, value in data.items():
        overrides.add(f"data.{name}", value)
    return overrides


def parse_list(name: str, text: str) -> Any:
    """Return a flag's `text` as a list or dict if it is in brackets, and otherwise as a string."""
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return str(text)
    # BaseLoader keeps every scalar a string. Only a metric's arguments need numbers.
    return _parse_yaml(name, text, yaml.SafeLoader if name == "model.metrics" else yaml.BaseLoader)


def parse_scalar(value: Any) -> Any:
    """Return a `RawArgument` parsed as a number or a boolean, and any other `value` unchanged."""
    return yaml.safe_load(str(value)) if isinstance(value, RawArgument) and value.isalnum() else value


def read_config(path: Path, visited: list[Path]) -> dict[str, Any]:
    """Return a YAML file's settings. Append `path`, and each file that it includes, to `visited`."""
    visited.append(path)
    try:
        config = yaml.safe_load(path.read_bytes()) or {}  # as bytes, so that the locale has no effect
    except (yaml.YAMLError, OSError) as error:
        raise ZooError(f"Could not read {path} as YAML: {error}") from error
    if not isinstance(config, dict):
        raise ZooError(f"{path} must be a mapping with keys such as model and data.")
    for section in config.keys() & SECTIONS:
        config[section] = _load_section(section, config[section], path.parent, visited)
    migrate_config(config)
    return config


def _load_section(section: str, value: Any, directory: Path, visited: list[Path]) -> Any:
    """Return a section as a mapping if `value` names a YAML file or is inline YAML, and otherwise `value`."""
    if isinstance(value, str) and value.endswith((".yaml", ".yml")):
        return read_config(directory / value, visited)
    if isinstance(value, str) and value.startswith("{"):
        return _parse_yaml(section, value, yaml.SafeLoader)
    return value


def _parse_yaml(name: str, text: str, loader: Any) -> Any:
    try:
        return yaml.load(str(text), loader)
    except yaml.YAMLError as error:
        raise ZooError(f"`{name}`: {text} starts like a list or a mapping, but is not valid YAML.") from error


def _flatten_sections(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each option of each section by dotted name, without the levels `class_path` and `init_args`."""
    for key, value in config.items():
        name = f"{prefix}{key}".removesuffix(".class_path").replace(".init_args", "", 1)
        if name in SECTIONS and isinstance(value, Mapping):
            yield from _flatten_sections(value, f"{name}.")
        elif not (key == "init_args" and value is None):
            yield name, value


def _parse_verbatim(name: str, value: Any, takes_list: bool) -> Any:
    """Return a verbatim setting's value, with each path or column name in it as a string."""
    if isinstance(value, RawArgument):
        value = parse_list(name, value) if takes_list else str(value)
    if name == "data.types":
        if not isinstance(value, Mapping | None):
            raise ZooError("`data.types` takes a type for each column, such as `data.types.zip=category`")
        return value and {str(column): kind for column, kind in value.items()}
    is_name_list = takes_list and name != "model.metrics" and isinstance(value, list | tuple)
    if is_name_list or (isinstance(value, list) and all(isinstance(item, Path) for item in value)):
        return list(map(str, value))
    return str(value) if isinstance(value, int | float | Path) else value


def _convert_objects(value: Any) -> Any:
    """Return `value` with classes as import paths, and NumPy scalars and arrays as Python values."""
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if hasattr(type(value), "tolist"):  # also a pandas Index; NumPy is not imported here
        return value.tolist()
    if type(value) is dict:
        return {_convert_objects(key): _convert_objects(item) for key, item in value.items()}
    return type(value)(map(_convert_objects, value)) if type(value) in (list, tuple) else value


def _to_list(value: Any, split_at_commas: bool) -> list:
    if isinstance(value, str) and split_at_commas:
        return value.split(",")
    return [value] if isinstance(value, str | dict) else list(value or [])
