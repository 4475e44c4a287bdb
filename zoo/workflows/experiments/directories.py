"""Finding the result directory of an experiment, including one from checkpoint format 3, which has no inputs.json."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import make_dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from zoo.artifacts.checkpoints import read_checkpoint
from zoo.artifacts.migrations import format_3
from zoo.artifacts.run_directories import flatten_config
from zoo.data.splitting.split import Split
from zoo.errors import ZooError
from zoo.preprocessing import DataSpec
from zoo.utils.files import atomic_write_text
from zoo.utils.log import discard_message, redirect_logs
from zoo.workflows.experiments.keys import Experiment, hash_split

INPUTS_FILE = "inputs.json"
Format3Space = make_dataclass("Space", ["distributions"])  # format 3 hashed the repr of a class with this name


def open_result_directory(experiment: Experiment, parent: Path) -> Path:
    """Return the directory whose inputs.json equals the experiment's inputs, creating it if new."""
    inputs = experiment.describe_inputs()
    directories = sorted(parent.glob(f"{experiment.command}_*"))
    for directory in directories:
        if (directory / INPUTS_FILE).is_file() and json.loads((directory / INPUTS_FILE).read_bytes()) == inputs:
            return directory
    text = json.dumps(inputs, indent=2, sort_keys=True)
    matches = (path for path in directories if _matches_format_3(experiment, path))
    directory = next(matches, parent / _format_directory_name(experiment, text))
    atomic_write_text(directory / INPUTS_FILE, text + "\n")
    return directory


def _format_directory_name(experiment: Experiment, key: str) -> str:
    return f"{experiment.command}_{hashlib.sha256(key.encode()).hexdigest()[:8]}"


def _matches_format_3(experiment: Experiment, directory: Path) -> bool:
    """Return whether `directory` is of format 3, and was written for the experiment's inputs.

    Its name hashes the settings and the data's fingerprints, and its checkpoints hold the splits.
    It has no record of weight files or user code, so those must not have been modified since.
    """
    ckpt_paths = sorted(directory.glob("*/checkpoints/best.ckpt"))
    config_paths = [path.parents[1] / "config.yaml" for path in ckpt_paths]
    if (directory / INPUTS_FILE).is_file() or not ckpt_paths or not all(map(Path.is_file, config_paths)):
        return False
    input_paths = [path for paths in experiment.files.values() for path in paths]
    input_paths += [code for code in experiment.code.values() if isinstance(code, Path)]
    start_time = min(path.stat().st_mtime for path in config_paths)
    config = yaml.safe_load(config_paths[0].read_bytes())
    new_options = flatten_config(experiment.get_config_dict()).keys() - flatten_config(config).keys()
    if new_options & experiment.options.keys() or any(path.stat().st_mtime > start_time for path in input_paths):
        return False
    try:
        for path in ckpt_paths:
            entry = read_checkpoint(path)["zoo"]
            index = 0 if experiment.space else int(path.parents[1].name.removeprefix("fold_")) - 1
            split = Split.from_dict(entry["split"])
            if index >= len(experiment.splits) or hash_split(split) != hash_split(experiment.splits[index]):
                return False
        key = _compute_format_3_key(experiment, config, DataSpec.from_dict(entry["description"]), split)
    except ZooError:  # a damaged checkpoint, or data that its preprocessing cannot read
        return False
    return directory.name == _format_directory_name(experiment, key)


def _compute_format_3_key(experiment: Experiment, config: dict[str, Any], data_spec: DataSpec, split: Split) -> str:
    """Return the key that format 3 would compute for the current inputs. The other arguments are a stored run's."""
    data = experiment.data
    fitted = data.attach_model(experiment.model)
    # With the stored preprocessing, the data is read by format 3's reader version.
    fitted = replace(fitted, inputs=data_spec.inputs, target=data_spec.target, split=split, is_same_data=True)
    with redirect_logs(discard_message):
        train_hash = data.read_split("train", fitted).fingerprint
        val_hash = data.read_split("val", fitted).fingerprint if data.has_split("val") else None
    settings = _select_keys(experiment.get_config_dict(), config)
    old_class_paths = {new: old for old, new in format_3.CLASS_PATHS.items()}
    for spec in filter(None, (settings["optimizer"], settings["lr_scheduler"])):
        spec["class_path"] = old_class_paths.get(spec["class_path"], spec["class_path"])
    if experiment.space:
        return ascii([settings, [train_hash, val_hash or train_hash], Format3Space(experiment.space.distributions)])
    return ascii([settings, len(experiment.splits), train_hash, val_hash])


def _select_keys(value: Any, template: Any) -> Any:
    """Return `value` with only the keys that `template` has, in its order, at every depth."""
    if not (isinstance(value, Mapping) and isinstance(template, Mapping)):
        return value
    return {key: _select_keys(value[key], template[key]) for key in template if key in value}
