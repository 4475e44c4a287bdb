"""The settings in which runs differ."""

from typing import Any

from zoo.artifacts.checkpoints import Checkpoint
from zoo.artifacts.run_directories import flatten_config
from zoo.utils.formatting import format_path


def diff_configs(checkpoints: list[Checkpoint]) -> list[dict[str, Any]]:
    """Return each checkpoint's values of the settings that differ among the checkpoints that have them.

    The options of the model, optimizer and scheduler are compared only among runs of the same model class.
    """
    entries = [checkpoint["zoo"] for checkpoint in checkpoints]
    configs = [flatten_config(entry.get("config") or {}) | {"model": entry["model"]} for entry in entries]

    def has_several_values(name: str, model: str) -> bool:
        is_shared = name == "model" or name.startswith(("data.", "trainer.", "seed"))
        peers = (config for config in configs if name in config and (is_shared or config["model"] == model))
        return len({repr(config[name]) for config in peers}) > 1

    return [
        {name: value for name, value in config.items() if has_several_values(name, config["model"])}
        for config in configs
    ]


def format_config_diff(settings: dict[str, Any]) -> str:
    """Return `settings` on one line, with short class names, relative paths and rounded numbers."""
    return ", ".join(f"{name} {_format_value(name, value)}" for name, value in settings.items())


def _format_value(name: str, value: Any) -> str:
    if name in ("model", "optimizer", "lr_scheduler"):
        return str(value).rpartition(".")[2]
    if isinstance(value, str) and name in ("data.train", "data.val", "data.test"):
        return format_path(value)
    return f"{value:.3g}" if isinstance(value, float) else str(value)
