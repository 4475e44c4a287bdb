"""The key of the stored results of `crossval` and `tune`: every input that affects an output."""

import hashlib
import inspect
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from zoo.artifacts.checkpoints import get_class_path
from zoo.artifacts.run_directories import IGNORED_OPTIONS, flatten_config
from zoo.config.classes import find_class
from zoo.config.resolver import ResolvedConfig
from zoo.config.search_space import SearchSpace
from zoo.data import ZooDataModule
from zoo.data.raw_dataset import RawDataset, compute_fingerprint
from zoo.data.splitting.split import Split
from zoo.models import ZooModule
from zoo.networks.pretrained.timm_source import BackboneSource
from zoo.preprocessing import Images
from zoo.readers import fold_name, iter_table_chunks, list_visible_files, parse_names
from zoo.readers.cells import cast_to_text
from zoo.storage.locations import DataLocation
from zoo.training import Trainer
from zoo.utils.options import DATA_PATH, INPUT_PATH, get_options
from zoo.utils.user_code import CODE_SETTINGS, is_code
from zoo.workflows.experiments.user_code import find_user_code

# The key omits options at their defaults, so a changed default needs a new version.
KEY_VERSION = 2
MAX_OBJECT_DEPTH = 2  # the levels of attributes to encode for a Python object that is given as a setting


@dataclass
class Experiment:
    """The inputs of one `crossval` or, with a search `space`, of one `tune`."""

    config: ResolvedConfig
    model: ZooModule
    data: ZooDataModule
    raw_datasets: dict[str, RawDataset]  # "train", and the user's "val" and "test" sets if the command reads them
    splits: list[Split]
    space: SearchSpace | None = None

    @property
    def command(self) -> str:
        return "tune" if self.space else "crossval"

    def get_config_dict(self) -> dict[str, Any]:
        """Return the config. For a search, omit the paths, because several machines can share a search."""
        config = self.config.to_dict(self.model, self.data)
        if self.space:
            config["trainer"]["default_root_dir"] = None
            for option in get_options(type(self.data), DATA_PATH):
                config["data"]["init_args"].pop(option, None)
        return config

    def describe_inputs(self) -> dict[str, Any]:
        """Return the key as JSON data, without internal class names or options at their defaults."""
        excluded = set(map(fold_name, parse_names(self.data.hparams.get("exclude"))))
        inputs = {
            "version": KEY_VERSION,
            "settings": self.options,
            "search": self.space and self.space.to_list(),
            "data": {name: _hash_raw_dataset(dataset, excluded) for name, dataset in self.raw_datasets.items()},
            "splits": list(map(hash_split, self.splits)),
            "files": {name: _hash_files(paths) for name, paths in self.files.items()},
            "revisions": self._get_hub_revisions(),
            "code": {
                name: _hash_files([code]) if isinstance(code, Path) else _hash_texts([code])
                for name, code in self.code.items()
            },
        }
        return json.loads(json.dumps(inputs), parse_constant=str)  # as a string, NaN equals itself

    def _get_hub_revisions(self) -> list[str]:
        """Return the commit hashes of the pretrained weights that come from the model hub."""
        inputs = self.raw_datasets["train"].inputs
        revisions = [revision for _, _, revision in inputs.pretrained_sources]
        options = self.model.hparams
        name = options.get("image_backbone", options.get("backbone"))
        is_local = any(map(options.get, ("weights", "image_weights", "init_from")))
        if name and not is_local and inputs.get_component(Images):
            with suppress(Exception):  # building the network reports a failed download
                revisions.append(BackboneSource.from_name(name).fetch_weights()[0].revision)
        return list(filter(None, revisions))

    @cached_property
    def options(self) -> dict[str, Any]:
        """The settings that differ from their defaults, by dotted name."""
        return _encode_value(self._raw_options, [])

    @cached_property
    def _raw_options(self) -> dict[str, Any]:
        """Like `options`, but with the values as they were given."""
        config = self.get_config_dict()
        options = flatten_config(config | {"trainer": _drop_defaults(Trainer, config["trainer"])})
        for section, spec in config.items():
            if isinstance(spec, Mapping) and "class_path" in spec:
                arguments = spec.get("init_args", {})
                changed = _drop_defaults(find_class(section, spec["class_path"]), arguments)
                for name in arguments.keys() - changed.keys():
                    options.pop(f"{section}.{name}", None)
        for name, value in self.config.unparsed_values.items():  # such as callback objects
            if (name.startswith("trainer.") and name not in IGNORED_OPTIONS) or (
                name in CODE_SETTINGS and is_code(value)
            ):
                options[name] = value
        return options

    @cached_property
    def _option_values(self) -> list[tuple[str, Any]]:
        """Each setting with each value that it takes in any trial. URLs keep their credentials."""
        options = {name: self.config.unparsed_values.get(name, value) for name, value in self._raw_options.items()}
        choices = self.space.get_choices() if self.space else {}
        searched = ((name, value) for name, values in choices.items() for value in values)
        return [*options.items(), *searched]

    @cached_property
    def files(self) -> dict[str, list[Path]]:
        """The local files that settings name, apart from the data."""
        path_options = {f"model.{name}" for name in get_options(type(self.model), INPUT_PATH)}
        data_options = get_options(type(self.data), INPUT_PATH)
        path_options |= {f"data.{name}" for name, option in data_options.items() if DATA_PATH not in option.markers}
        files: dict[str, list[Path]] = {}
        for name, value in self._option_values:
            if isinstance(value, str | Path) and (paths := _find_files(name, os.fspath(value), name in path_options)):
                files.setdefault(name, []).extend(paths)
        return files

    @cached_property
    def code(self) -> dict[str, Path | str]:
        """The user-defined source code that the settings refer to."""
        classes: list[Any] = [type(self.model), type(self.data)]
        for name, value in self._option_values:
            is_class_path = name in ("model", "optimizer", "lr_scheduler") and isinstance(value, str)
            _encode_value({"class_path": value} if is_class_path else value, classes)
        return find_user_code(classes)


def _drop_defaults(cls: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `arguments` that differ from the defaults of `cls` and of its base classes."""
    defaults: dict[str, Any] = {}
    for base in reversed(cls.__mro__[:-1]):
        if constructor := vars(base).get("__init__"):
            parameters = inspect.signature(constructor).parameters.values()
            defaults |= {param.name: param.default for param in parameters if param.default is not param.empty}
    return {
        name: value
        for name, value in arguments.items()
        if name not in defaults or _encode_value(value, []) != _encode_value(defaults[name], [])
    }


def _encode_value(value: Any, classes: list[Any], depth: int = 0) -> Any:
    """Return a setting's value as JSON data, and add the classes that it names to `classes`."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, list | tuple):
        return [_encode_value(item, classes, depth) for item in value]
    if isinstance(value, Mapping):
        if cls := find_class("model", value.get("class_path")):  # an import path may name any class
            classes.append(cls)
            value = {**value, "init_args": _drop_defaults(cls, value.get("init_args", {}))}
        return {str(key): _encode_value(item, classes, depth) for key, item in value.items()}
    definition: Any = value if inspect.isclass(value) or inspect.isfunction(value) else type(value)
    classes.append(definition)
    state = _get_object_state(value) if depth < MAX_OBJECT_DEPTH else None
    return [get_class_path(definition), _encode_value(state, classes, depth + 1)]


def _get_object_state(value: Any) -> Any:
    """Return the state that distinguishes `value` from other objects with the same definition."""
    if inspect.isfunction(value):
        function = inspect.unwrap(value)
        return [inspect.getclosurevars(function).nonlocals, function.__defaults__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, np.ndarray | np.generic | Tensor):
        return _hash_texts([str(value.tolist())])
    if isinstance(value, nn.Module):  # its layers are deeper than MAX_OBJECT_DEPTH
        weights = [weight.cpu().float().numpy() for weight in value.state_dict().values() if not is_lazy(weight)]
        attributes = {name: item for name, item in vars(value).items() if isinstance(item, str | int | float)}
        return [repr(value), attributes, _hash_arrays(*weights)]
    if isinstance(value, timedelta):
        return value.total_seconds()
    return None if inspect.isclass(value) else getattr(value, "__dict__", None)


def _find_files(option: str, value: str, is_path_option: bool) -> list[Path]:
    """Return the files that `value` names. Any option of a user-defined model may name a file."""
    if option == "model.init_from" or (option == "data.embeddings" and "://" in value):
        return [path for path in DataLocation.from_value(value, option).paths if path.is_file()]
    path = os.path.expanduser(value.removeprefix("local-dir:"))  # timm's prefix
    if is_path_option and os.path.isdir(path):
        return sorted(list_visible_files(Path(path)))
    return [Path(path)] if os.path.isfile(path) and (is_path_option or option.startswith("model.")) else []


def _hash_texts(texts: Iterable[str]) -> str:
    return compute_fingerprint(np.empty(0), texts)


def _hash_files(paths: Iterable[Path]) -> str:
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return _hash_texts(digests)


def _hash_arrays(*arrays: np.ndarray | None) -> str:
    return _hash_texts(hashlib.sha256(b"" if array is None else array.tobytes()).hexdigest() for array in arrays)


def hash_split(split: Split) -> str:
    """Return a hash of the row indices of a split's held-out sets and folds."""
    arrays = [split.held_out.get("val"), split.held_out.get("test"), split.folds, split.out_of_fold]
    return _hash_arrays(*arrays, *([split.backtest.rows, split.backtest.periods] if split.backtest else []))


def _hash_raw_dataset(dataset: RawDataset, excluded_columns: set[str]) -> str:
    """Return a hash that covers every cell, because the fingerprint ignores differences such as letter case."""
    digests = [dataset.fingerprint, _hash_arrays(dataset.groups, dataset.times)]
    for chunk in iter_table_chunks(dataset.table):
        for name in chunk.readable_names:
            if fold_name(name) not in excluded_columns:
                cells = chunk[name]
                digests.append(_hash_texts([name, str(cells.type), *cast_to_text(cells).to_pylist()]))
    return _hash_texts(digests)
