"""Loading a checkpoint or an export for `predict`, `serve` and `export`, which usually avoid importing Lightning."""

from pathlib import Path
from typing import Any

import torch

from zoo.artifacts import checkpoints
from zoo.artifacts.export_metadata import read_export_metadata
from zoo.artifacts.run_directories import find_checkpoint
from zoo.config.overrides import ConfigOverrides, RawArgument
from zoo.errors import ZooError
from zoo.inference.trained_model import TrainedModel, restore_export, restore_model
from zoo.readers import ReadOptions
from zoo.storage.locations import DataLocation
from zoo.utils.formatting import format_path
from zoo.utils.log import log_info
from zoo.utils.options import READING, get_options

READ_SETTINGS = [f"data.{name}" for name in get_options(ReadOptions, READING)]
INPUT_COLUMN_SETTINGS = ("data.text", "data.source", "data.image")
# These settings require neither the config parser nor validation against the checkpoint.
FAST_PATH_SETTINGS = {*READ_SETTINGS, *INPUT_COLUMN_SETTINGS, "data.batch_size", "trainer.default_root_dir"}


def list_trainer_settings(overrides: ConfigOverrides) -> list[str]:
    """Return the names of the user's settings that only a Trainer can apply."""
    return sorted(name for name in overrides.options.keys() - FAST_PATH_SETTINGS if name.startswith("trainer."))


def get_input_column(overrides: ConfigOverrides) -> str | None:
    """Return the name that the user's settings give to the input's text or image column, if any."""
    return next((str(name) for name in map(overrides.options.get, INPUT_COLUMN_SETTINGS) if name is not None), None)


def resolve_source(model: TrainedModel, source: Any) -> Any:
    """Return `model.resolve_inputs(source)`, except that a command-line argument is always a path, and not a text."""
    is_cli_argument = isinstance(source[0] if isinstance(source, list) and source else source, RawArgument)
    return DataLocation.from_value(source, "input") if is_cli_argument else model.resolve_inputs(source)


def find_export(overrides: ConfigOverrides, ckpt_path: Any) -> tuple[Path, checkpoints.Checkpoint] | None:
    """Return the directory and the metadata of the export at `ckpt_path`, or None if that is not a directory."""
    path = find_checkpoint(ckpt_path, overrides.options.get("trainer.default_root_dir"))
    if not path.is_dir():
        return None
    metadata = read_export_metadata(path)
    for name in sorted(overrides.options.keys() - FAST_PATH_SETTINGS):
        if name.partition(".")[0] != "data":
            raise ZooError(f"`{name}` does not apply to an export, which onnxruntime runs on the CPU. Remove it.")
    log_info("Using", format_path(path))
    return path, metadata


def load_trained_model(
    overrides: ConfigOverrides, ckpt_path: Any, device: str | torch.device, accepts_export: bool = False
) -> tuple[TrainedModel, Path, checkpoints.Checkpoint]:
    """Return the model on `device`, the resolved `ckpt_path`, and the checkpoint's contents.

    With `accepts_export`, `ckpt_path` may be an export. It runs on the CPU, and its metadata replaces the checkpoint.
    """
    if accepts_export and (export := find_export(overrides, ckpt_path)):
        if unsupported := sorted(overrides.options.keys() - FAST_PATH_SETTINGS):
            raise ZooError(f"`{unsupported[0]}` does not apply to an export's predictions. Remove it.")
        return restore_export(*export), *export
    if overrides.options.keys() - FAST_PATH_SETTINGS:
        from zoo.config.resolver import resolve_config

        config = resolve_config(overrides, ckpt_path, is_training=False)
        assert config.ckpt_path and config.checkpoint
        module, _ = config.build_modules()
        model = restore_model(config.checkpoint, device, type(module), module.user_code.get("network"))
        return model, config.ckpt_path, config.checkpoint
    path = find_checkpoint(ckpt_path, overrides.options.get("trainer.default_root_dir"))
    checkpoint = checkpoints.read_checkpoint(path)
    log_info("Using", format_path(path))
    return restore_model(checkpoint, device), path, checkpoint


def restore_run_model(module: Any, checkpoint: checkpoints.Checkpoint, device: torch.device) -> TrainedModel:
    """Return the model in a checkpoint that the ZooModule `module` saved, and whose user-defined code it has."""
    is_builtin = checkpoints.get_class_path(type(module)).startswith("zoo.")
    return restore_model(checkpoint, device, None if is_builtin else type(module), module.user_code.get("network"))
