"""Migrations of stored checkpoints and run configs: one step from each format to the next.

A step is a module named after the format that it reads. It spells out every name and default as a
literal, and never changes once the next format is released.
"""

from typing import Any

from zoo.artifacts.migrations import format_1, format_2, format_3, format_4

STEPS = {1: format_1, 2: format_2, 3: format_3, 4: format_4}
FORMAT_VERSION = max(STEPS) + 1


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Migrate `checkpoint` to FORMAT_VERSION in place. An ensemble's members have their own."""
    entry = checkpoint["zoo"]
    for version in range(entry["format"], FORMAT_VERSION):
        STEPS[version].migrate_checkpoint(checkpoint)
        entry["format"] = version + 1
    migrate_config(entry.get("config") or {})


def migrate_config(config: dict[str, Any]) -> None:
    """Migrate the contents of a run's config.yaml in place, and leave any other config as it is.

    The file has no version number. It lists every option, so the missing ones identify its format.
    """
    model, trainer = config.get("model"), config.get("trainer")
    if not (isinstance(model, dict) and isinstance(trainer, dict)):
        return
    model_args = model.get("init_args") or {}
    if "checkpoint_minutes" not in trainer or "channels_last" not in model_args:
        return
    first_version = 1 if "small_data" not in model_args else 2 if "metrics" not in model_args else 3
    for version in range(first_version, FORMAT_VERSION):
        STEPS[version].migrate_config(config)
