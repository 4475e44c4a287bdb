"""From format 1 to 2, which added model options."""

from typing import Any


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Migrate a format 1 checkpoint in place."""
    _add_model_args(checkpoint["zoo"]["model"], checkpoint["hyper_parameters"])


def migrate_config(config: dict[str, Any]) -> None:
    """Migrate a format 1 run config in place."""
    _add_model_args(config["model"].get("class_path", ""), config["model"]["init_args"])


def _add_model_args(class_path: str, model_args: dict[str, Any]) -> None:
    """Set each added option to the value that gives format 1's network."""
    added: dict[str, Any] = {"small_data": 500}
    if class_path == "zoo.models.MLP":
        added |= {"input_dropout": 0.0, "activation": None, "ratios": False}
    if "backbone" in model_args:
        added["two_stages"] = False
    if "patch_size" in model_args:
        added["stem"] = []
    model_args |= added | model_args
