"""The settings that a command takes from a checkpoint, which is untrusted input.

The parser imports the classes and opens the files that settings name. A checkpoint therefore
supplies only allow-listed classes, and options that cannot name code or an output path.
"""

import re
from typing import Any

from torch import optim

from zoo.artifacts.checkpoints import LOCATION_OPTIONS, Checkpoint, get_class_path
from zoo.artifacts.export_metadata import is_export
from zoo.config.classes import BUILTIN_CLASSES, find_class
from zoo.config.custom_code import drop_stored_code
from zoo.data import ZooDataModule
from zoo.errors import ZooError
from zoo.models import ZooModule
from zoo.readers import ReadOptions
from zoo.storage.urls import mark_cache_only
from zoo.utils.options import FITTED, PER_FILE, RESUMABLE, VERBATIM, get_options

TRUSTED_CALLBACKS = (
    *("EarlyStopping", "GradientAccumulationScheduler", "LearningRateMonitor"),
    *("WeightAveraging", "EMAWeightAveraging", "StochasticWeightAveraging"),
)
TRUSTED_CLASSES = {
    "zoo.optim.MuonAdamW",
    "zoo.optim.ReduceLROnPlateau",
    "lightning.pytorch.cli.ReduceLROnPlateau",
    *(f"torch.optim.{name}" for name in optim.__all__),
    *(f"torch.optim.lr_scheduler.{name}" for name in optim.lr_scheduler.__all__),
    *(f"lightning.pytorch.callbacks.{name}" for name in TRUSTED_CALLBACKS),
}
# An allow-list rather than markers, because Lightning declares most of these options.
TRUSTED_TRAINER_OPTIONS = (
    *("accelerator", "strategy", "devices", "num_nodes", "precision", "sync_batchnorm"),
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "max_time", "plan"),
    *("monitor", "patience", "checkpoint_minutes", "log_histograms"),
    *("limit_train_batches", "limit_val_batches", "val_check_interval", "check_val_every_n_epoch"),
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"),
    *("log_every_n_steps", "deterministic", "benchmark", "callbacks"),
)
RESUMED_SECTIONS = ("seed_everything", "optimizer", "lr_scheduler")  # a resumed run restores all their options
HPARAMS_KEYS = {"model": "hyper_parameters", "data": "datamodule_hyper_parameters"}


def get_checkpoint_config(checkpoint: Checkpoint, user_options: dict[str, Any], is_resuming: bool) -> dict[str, Any]:
    """Return the checkpoint's settings, given the user's by dotted name. Raise if they are unsafe."""
    config: dict[str, Any] = {}
    for section, key in HPARAMS_KEYS.items():
        if section == "model" and is_export(checkpoint):  # its graphs replace the model class
            continue
        class_path, hparams = checkpoint["zoo"][section], checkpoint[key]
        if class_path not in BUILTIN_CLASSES[section] and user_options.get(section) != class_path:
            raise ZooError(
                f"This checkpoint needs the class {class_path}, which is not built in. If you trust it, "
                f"name it explicitly: `{section}={class_path}`"
            )
        if section == "model":
            hparams = drop_stored_code(hparams, user_options, is_resuming)
        verbatim_names = get_options(find_class(section, class_path) or object, VERBATIM)
        parsed_hparams = {name: value for name, value in hparams.items() if name not in verbatim_names}
        if re.search("class_path|init_args", repr(parsed_hparams)):
            raise ZooError(f"This checkpoint's {section} options name a class, which zoo does not import.")
        # If the user names another class, it starts from its own defaults.
        if str(user_options.get(section, class_path)).rpartition(".")[2] == class_path.rpartition(".")[2]:
            config[section] = {"class_path": class_path, "init_args": dict(hparams)}
    if is_resuming:
        return config | _get_training_config(checkpoint, user_options)
    if "model" in config:  # these only save time or memory in training
        config["model"]["init_args"] |= {"compile": False, "activation_checkpointing": False}
    if "data" in config and user_options.keys() & {"data.val", "data.test"}:
        for name in get_options(ReadOptions, PER_FILE):  # they describe the training file, not the new one
            config["data"]["init_args"].pop(name, None)
    return config


def _get_training_config(checkpoint: Checkpoint, user_options: dict[str, Any]) -> dict[str, Any]:
    """Return the checkpoint's seed, optimizer, scheduler and trainer settings."""
    stored = checkpoint["zoo"].get("config", {})
    candidates = {section: stored.get(section) for section in RESUMED_SECTIONS}
    candidates |= {f"trainer.{name}": stored.get("trainer", {}).get(name) for name in TRUSTED_TRAINER_OPTIONS}
    for name, value in candidates.items():
        if not (_is_safe_value(value) or name in user_options):
            raise ZooError(
                f"This run's {name} names code or files, which zoo does not take from a checkpoint. "
                "If you trust the run, pass its config.yaml as `config`."
            )
    return {name: value for name, value in candidates.items() if value is not None and _is_safe_value(value)}


def _is_safe_value(value: Any) -> bool:
    """Return whether `value` names only trusted classes, and no file."""
    if isinstance(value, dict):
        is_trusted = "class_path" not in value or value["class_path"] in TRUSTED_CLASSES
        return is_trusted and all(_is_safe_value(item) for key, item in value.items() if key != "class_path")
    if isinstance(value, list | tuple):
        return all(map(_is_safe_value, value))
    # Without dots or slashes, a string is neither an import path nor a file name.
    return not isinstance(value, str) or all(character.isalnum() or character in "_-,:" for character in value)


def validate_hparams_unchanged(
    checkpoint: Checkpoint, model: ZooModule | None, data: ZooDataModule, is_resuming: bool
) -> None:
    """Raise if an option that the checkpoint fixes has a new value.

    A resumed run can change only the RESUMABLE options. Evaluation can change all but the model's
    architecture and the data's FITTED options. An export has no `model`.
    """
    sections: list[tuple[str, Any, Any]] = [("data", data, get_options(type(data), FITTED).keys())]
    if model:
        _validate_unchanged("model", get_class_path(type(model)), checkpoint["zoo"]["model"], is_resuming)
        sections.insert(0, ("model", model, model.hparams.keys() - get_options(ZooModule)))
    for section, module, fixed_in_evaluation in sections:
        stored = checkpoint[HPARAMS_KEYS[section]]
        resumable = get_options(type(module), RESUMABLE).keys()
        fixed = (module.hparams.keys() if is_resuming else fixed_in_evaluation) - resumable
        for name in sorted(fixed & stored.keys()):
            value = module.hparams[name]
            if name in LOCATION_OPTIONS:  # `read_checkpoint` marked the stored URLs as cache-only
                value = mark_cache_only(value)
            _validate_unchanged(f"{section}.{name}", value, stored[name], is_resuming)


def validate_resume_config(checkpoint: Checkpoint, config: dict[str, Any]) -> None:
    """Raise if `config` changes a resumed run's seed, optimizer, scheduler, gradient accumulation or monitor."""
    stored = checkpoint["zoo"].get("config") or {}
    for section in stored.keys() & RESUMED_SECTIONS:
        _validate_unchanged(section, config[section], stored[section], is_resuming=True)
    for name in stored.get("trainer", {}).keys() & {"accumulate_grad_batches", "monitor"}:
        _validate_unchanged(f"trainer.{name}", config["trainer"][name], stored["trainer"][name], is_resuming=True)


def _validate_unchanged(name: str, value: object, stored: object, is_resuming: bool) -> None:
    if isinstance(value, dict) and isinstance(stored, dict) and value.get("class_path", "") == stored.get("class_path"):
        for option, stored_value in stored.get("init_args", {}).items():  # so that the error names the option
            _validate_unchanged(
                f"{name}.{option}", value["init_args"].get(option, stored_value), stored_value, is_resuming
            )
        return
    value, stored = (list(item) if isinstance(item, tuple) else item for item in (value, stored))
    if value != stored:
        remedy = " To start a new run from its weights, use `model.init_from`." if is_resuming else ""
        raise ZooError(
            f"`{name}` is {value}, but the checkpoint was trained with {stored}, and it cannot change.{remedy}"
        )
