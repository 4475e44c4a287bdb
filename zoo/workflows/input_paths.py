"""The paths that a command reads, which none of its outputs may replace. This module must not import Lightning."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from zoo.artifacts.checkpoints import LOCATION_OPTIONS, Checkpoint, get_members
from zoo.config.overrides import ConfigOverrides
from zoo.storage.locations import DataLocation, list_outer_names
from zoo.storage.patterns import find_matches
from zoo.storage.urls import is_url
from zoo.utils.options import INPUT_PATH


def list_input_paths(
    overrides: ConfigOverrides, checkpoint: Checkpoint | None = None, ckpt_paths: Iterable[Any] = ()
) -> list[object]:
    """Return the paths, patterns and URLs that `overrides` and every model in `checkpoint` name.

    `ckpt_paths` are the checkpoint arguments as given. A URL or an archive differs from the local file that is read.
    """
    # Only resolved overrides have declarations, because those require importing the model and data classes.
    path_settings = {name for name, option in overrides.declarations.items() if INPUT_PATH in option.markers}
    path_settings |= {f"data.{name}" for name in LOCATION_OPTIONS}
    paths = [*(path.resolve() for path in overrides.config_paths), *filter(_is_url_or_existing_path, ckpt_paths)]
    paths += _list_locations(overrides.options, path_settings)
    members = get_members(checkpoint) if checkpoint else []
    for member in members:
        settings = {f"data.{name}": value for name, value in member["datamodule_hyper_parameters"].items()}
        settings |= {f"model.{name}": value for name, value in member["hyper_parameters"].items()}
        paths += _list_locations(settings, path_settings)
    return paths


def _list_locations(settings: Mapping[str, Any], path_settings: set[str]) -> list[DataLocation]:
    """Return the locations in `path_settings`, and in any other of `settings` whose value is an input path."""
    locations = []
    for name, value in settings.items():
        path = value.removeprefix("local-dir:") if isinstance(value, str) else value  # timm's prefix
        is_input = name in path_settings or _is_input_path(name, path)
        if is_input and isinstance(location := DataLocation.from_value(path, name), DataLocation):  # not a data frame
            locations.append(location)
    if not settings.get("data.source"):
        return locations
    # For parallel text files, `data.train=train` names train.<source> and train.<target>.
    suffixes = tuple(f".{settings.get(name)}" for name in ("data.source", "data.target"))
    return locations + [location.with_suffix(suffixes, suffix) for location in locations for suffix in suffixes]


def _is_input_path(name: str, value: Any) -> bool:
    """Return whether `value` locates an input, for a setting `name` that is not known to take paths."""
    if not (name.startswith(("data.", "model.")) and isinstance(value, str | os.PathLike) and str(value)):
        return False
    if name.startswith("model."):
        return _is_url_or_existing_path(value)
    path = os.path.expanduser(value)
    # A column name or the separator "/" may match a directory by chance.
    return is_url(path) or os.path.isfile(path) or (os.path.isdir(path) and len(Path(path).parts) > 1)


def _is_url_or_existing_path(value: Any) -> bool:
    """Return whether `value` is a URL, or a path, pattern or archive member that matches an existing path."""
    return any(is_url(name) or find_matches(name) for name in list_outer_names(value))
