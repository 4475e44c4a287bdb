"""Resolution of overrides into a complete configuration, which builds the model, data module and trainer."""

import inspect
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from lightning import seed_everything
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.cli import instantiate_class

from zoo.artifacts.checkpoints import Checkpoint, get_class_path, read_checkpoint, validate_not_ensemble
from zoo.artifacts.run_directories import find_checkpoint
from zoo.config.class_changes import drop_stale_options
from zoo.config.classes import MODULE_SECTIONS, expand_class_name, find_class, get_section_options
from zoo.config.custom_code import import_user_code, select_custom_model
from zoo.config.from_checkpoint import get_checkpoint_config, validate_hparams_unchanged
from zoo.config.overrides import CLASS_SECTIONS, NULL_MESSAGE, ConfigOverrides, Layer, build_overrides
from zoo.config.parser import ZooCLI
from zoo.config.recipe_selection import apply_default_recipe
from zoo.config.validation import validate_null_value
from zoo.data import MNISTDataModule, ZooDataModule
from zoo.errors import ZooError
from zoo.models import ZooModule
from zoo.readers import parse_names
from zoo.storage.locations import is_path_spec
from zoo.training import Trainer
from zoo.utils.formatting import format_path
from zoo.utils.log import log_info
from zoo.utils.processes import can_launch_processes
from zoo.utils.user_code import CODE_SETTINGS, describe_code


@dataclass(frozen=True)
class ResolvedConfig:
    """A command's complete configuration, and the checkpoint that it starts from, if any."""

    cli: ZooCLI
    overrides: ConfigOverrides
    unparsed_values: dict[str, Any]  # verbatim settings and Python objects by dotted name, which bypass the parser
    is_training: bool
    ckpt_path: Path | None
    checkpoint: Checkpoint | None

    def to_dict(self, model: ZooModule | None = None, data: ZooDataModule | None = None) -> dict[str, Any]:
        """Return the contents of config.yaml. Given `model` and `data`, it has their absolute paths."""
        config = yaml.safe_load(self.cli.parser.dump(self.cli.config, skip_unset=False))
        config["trainer"]["default_root_dir"] = self.unparsed_values.get("trainer.default_root_dir")
        for section, module in (("model", model), ("data", data)):
            options = (config[section] or {}).get("init_args", {})
            unparsed = self._get_unparsed_options(section)
            options |= {
                name: describe_code(value) if f"{section}.{name}" in CODE_SETTINGS else value
                for name, value in unparsed.items()
            }
            if module:
                hparams = module.hparams
                options |= {name: hparams[name] for name in options.keys() & hparams if is_path_spec(hparams[name])}
                config[section]["class_path"] = get_class_path(type(module))
        return config

    def build_modules(self) -> tuple[ZooModule, ZooDataModule]:
        """Return a new model, with the checkpoint's weights if there is a checkpoint, and a new data module."""
        config = self.cli.config.clone()
        del config["trainer"]
        if config.seed_everything is not False:
            seed_everything(config.seed_everything, verbose=False)
        with _convert_config_errors():
            config = self.cli.parser.instantiate(config)
            model = self._instantiate_section("model", config.model.as_dict())
            data = self._instantiate_section("data", config.data.as_dict())
        trainer = self.cli.config.trainer  # a backtest stores its results in the run's checkpoints
        data.can_refit = trainer.enable_checkpointing is not False and not trainer.fast_dev_run
        if config.get("optimizer"):
            model.optimizer_factory = partial(instantiate_class, init=config.optimizer.as_dict())
        if config.get("lr_scheduler"):
            model.scheduler_factory = partial(instantiate_class, init=config.lr_scheduler.as_dict())
        if self.checkpoint:
            validate_hparams_unchanged(self.checkpoint, model, data, self.is_training)
            load_checkpoint = model.resume_from_checkpoint if self.is_training else model.restore_checkpoint
            load_checkpoint(self.checkpoint)
        return model, data

    def build_data_module(self) -> ZooDataModule:
        """Return a new data module, for a configuration that has no model."""
        with _convert_config_errors():
            return self._instantiate_section("data", self.cli.parser.instantiate(self.cli.config).data.as_dict())

    def build_trainer(self, parallel: bool = False, **options: Any) -> Trainer:
        """Return a new trainer. It uses one device, unless `parallel` is true or the settings request more."""
        configured = self.cli.config.trainer
        if not self.is_training:
            options["logger"] = False  # evaluation must not write to the training logs
            if configured.precision is None:
                options["precision"] = "32-true"  # so that scores do not depend on batching
        if configured.devices == configured.strategy == "auto" and not (parallel and can_launch_processes()):
            options["devices"] = 1
        with _convert_config_errors():
            self.cli.config_init = self.cli.parser.instantiate(self.cli.config)
            trainer = self.cli.instantiate_trainer(**self._get_unparsed_options("trainer") | options)
        assert isinstance(trainer, Trainer)
        return trainer

    def with_overrides(self, values: dict[str, Any]) -> "ResolvedConfig":
        """Return this configuration with the settings `values`, by dotted name, applied last."""
        added = import_user_code(build_overrides(None, values, {}))
        return self.with_layers(self.overrides.layers + added.layers) if values else self

    def with_layers(self, layers: list[Layer]) -> "ResolvedConfig":
        """Return the configuration of `layers`. They may hold a checkpoint's settings, so no code is imported."""
        return _resolve_layers(ConfigOverrides(layers, self.overrides.recipe), None, None, self.is_training, True)

    def get_recipe_directory(self, trainer: Trainer, model: ZooModule) -> Path:
        """Return the directory that holds this recipe's runs."""
        return Path(trainer.default_root_dir, self.overrides.recipe or type(model).__name__.lower())

    def _get_unparsed_options(self, section: str) -> dict[str, Any]:
        prefix = f"{section}."
        return {
            key.removeprefix(prefix): value for key, value in self.unparsed_values.items() if key.startswith(prefix)
        }

    def _instantiate_section(self, section: str, spec: dict[str, Any]) -> Any:
        init_args = spec.get("init_args", {}) | self._get_unparsed_options(section)
        return instantiate_class((), spec | {"init_args": init_args})


@contextmanager
def _convert_config_errors() -> Iterator[None]:
    """Raise a constructor's errors about its arguments as `ZooError`."""
    try:
        yield
    except (MisconfigurationException, ValueError) as error:
        raise ZooError(str(error if isinstance(error, ZooError) else error.__cause__ or error)) from error


def resolve_config(
    overrides: ConfigOverrides,
    ckpt_path: Any,
    is_training: bool,
    require_modules: bool = True,
    checkpoint: Checkpoint | None = None,
) -> ResolvedConfig:
    """Return the configuration that results from applying `overrides` to a checkpoint's settings.

    Args:
        overrides: The user's settings. For a new run with no model, a recipe is selected from the data.
        ckpt_path: The checkpoint's path or bare name, or None for a new run.
        is_training: Whether the command trains, and so resumes the checkpoint's run.
        require_modules: Raise if the settings name no model or no data module.
        checkpoint: The contents of `ckpt_path`, if they have been read already.
    """
    options = overrides.options
    has_data_path = options.keys() & {"data.train", "data.root", "data.dataset"}
    if has_data_path and is_training and not (ckpt_path or options.keys() & {"model", "data"}):
        overrides = apply_default_recipe(overrides)
    overrides = import_user_code(overrides if ckpt_path else select_custom_model(overrides))
    if ckpt_path and not checkpoint:
        ckpt_path = find_checkpoint(ckpt_path, options.get("trainer.default_root_dir"))
        checkpoint = read_checkpoint(ckpt_path)
        log_info("Using", format_path(ckpt_path))
    return _resolve_layers(overrides, ckpt_path, checkpoint, is_training, require_modules)


def _resolve_layers(
    overrides: ConfigOverrides, ckpt_path: Any, checkpoint: Checkpoint | None, is_training: bool, require_modules: bool
) -> ResolvedConfig:
    options = overrides.options
    layers = _replace_mnist_module(overrides)
    if checkpoint:
        validate_not_ensemble(checkpoint, "cannot be trained" if is_training else "accepts only read options here")
        stored = ConfigOverrides()
        stored.add("config", get_checkpoint_config(checkpoint, options, is_training))
        layers = stored.layers + layers
    merged = replace(overrides, layers=layers, declarations={})
    for section in MODULE_SECTIONS:
        merged.declarations |= get_section_options(section, find_class(section, merged.options.get(section)))
    for section in CLASS_SECTIONS:
        merged.layers = drop_stale_options(merged, section)
    unparsed_values = {name: value for name, value in merged.options.items() if _bypasses_parser(merged, name, value)}
    cli = _parse_config(merged, unparsed_values)
    _validate_null_settings(cli, merged.options, options)
    if require_modules and not (cli.config.get("model") and cli.config.get("data")):
        raise ZooError(
            "This command needs `data.train`, a recipe such as `config=vit`, or both `model` and `data`. "
            "`zoo --help` lists the recipes."
        )
    if checkpoint and not is_training and options.get("data.gaps") and unparsed_values.get("data.gaps"):
        # `data.gaps` extends the missing-value markers of training instead of replacing them.
        stored_gaps = checkpoint["datamodule_hyper_parameters"].get("gaps")
        unparsed_values["data.gaps"] = parse_names(stored_gaps) + parse_names(unparsed_values["data.gaps"])
    return ResolvedConfig(cli, merged, unparsed_values, is_training, ckpt_path, checkpoint)


def _replace_mnist_module(overrides: ConfigOverrides) -> list[Layer]:
    """Return the layers, with ImageFolderDataModule if `data.train` is given to MNISTDataModule, which lacks it."""
    layers, options = list(overrides.layers), overrides.options
    if "data.train" in options and find_class("data", options.get("data")) is MNISTDataModule:
        index = max(index for index, layer in enumerate(layers) if "data" in layer.values)
        layers.insert(index + 1, Layer({"data": "ImageFolderDataModule"}, is_explicit=True))
    return layers


def _parse_config(overrides: ConfigOverrides, unparsed_values: dict[str, Any]) -> ZooCLI:
    """Parse and validate every setting but `unparsed_values`, of which only the names are validated."""
    for name, value in overrides.options.items():
        if name == "trainer" and value is None:
            raise ZooError(NULL_MESSAGE.format(name))
        if name not in unparsed_values and not _is_json_value(value):
            raise ZooError(f"`{name}` takes a plain value, not a {type(value).__name__}.")
    class_names = {name: value for name, value in overrides.options.items() if name in CLASS_SECTIONS}
    arguments = [_format_flag(section, expand_class_name(section, name)) for section, name in class_names.items()]
    # A required option that bypasses the parser needs an empty placeholder value in the parser.
    for name, option in overrides.declarations.items():
        if option.default is inspect.Parameter.empty and name in unparsed_values:
            arguments.append(f"--{name}=")
    for layer in overrides.layers:
        values = {
            key: value
            for key, value in layer.values.items()
            if key not in CLASS_SECTIONS and not _bypasses_parser(overrides, key, value)
        }
        if layer.is_explicit:
            arguments += [_format_flag(key, value) for key, value in values.items()]
        else:
            arguments.append(_format_flag("config", {_insert_init_args(key): values[key] for key in values}))
    cli = ZooCLI(arguments, class_names)
    for name in unparsed_values:
        section = name.partition(".")[0]
        if cli.config.get(section) and _insert_init_args(name) not in cli.config:
            raise ZooError(cli.format_unknown_option(name))
    return cli


def _validate_null_settings(cli: ZooCLI, options: dict[str, Any], user_settings: Iterable[str]) -> None:
    """Raise if one of `user_settings` makes a non-optional option null. A checkpoint's values are not checked."""
    for setting in user_settings:
        name = ".".join(setting.split(".")[:2])  # "trainer.callbacks.decay" is within the option "trainer.callbacks"
        section, key = name.partition(".")[0], _insert_init_args(name)
        if name != section and key in cli.config:
            owner = Trainer if section == "trainer" else find_class(section, cli.config[section].class_path)
            is_null = name in options and options[name] is None  # the parser reads a `str` option's null as "null"
            validate_null_value(owner, name, None if is_null else cli.config[key])


def _bypasses_parser(overrides: ConfigOverrides, key: str, value: Any) -> bool:
    """Return whether a setting is the ladder, is verbatim, is code, or is a Python object for the trainer."""
    is_trainer_object = key.startswith("trainer.") and not _is_json_value(value)
    return key in ("ladder", *CODE_SETTINGS) or overrides.is_verbatim(key.rstrip("+")) or is_trainer_object


def _is_json_value(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return all(map(_is_json_value, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str | int | float | None)


def _format_flag(key: str, value: Any) -> str:
    return f"--{key}={value if isinstance(value, str) else json.dumps(value)}"


def _insert_init_args(key: str) -> str:
    """Return `key` in the parser's nested form: "model.depth" is "model.init_args.depth"."""
    section, _, option = key.partition(".")
    return f"{section}.init_args.{option}" if section in CLASS_SECTIONS and option != "dict_kwargs" else key
