"""The checkpoint format: Lightning's dictionary plus a "zoo" entry. See docs/checkpoints.md."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from zoo.artifacts.migrations import FORMAT_VERSION, migrate_checkpoint
from zoo.errors import ZooError
from zoo.storage.locations import DataLocation
from zoo.storage.urls import mark_cache_only, unmark_cache_only
from zoo.utils.files import atomic_write
from zoo.utils.formatting import format_list, format_path

LIGHTNING_KEYS = {"state_dict", "hyper_parameters", "datamodule_hyper_parameters", "global_step"}
ZOO_KEYS = {"model", "data", "description", "split"}
ENSEMBLE_CLASS_PATH = "zoo.Ensemble"  # the `zoo.model` entry of an ensemble's checkpoint
LOCATION_OPTIONS = ("train", "val", "test", "root", "embeddings")  # the data options that may hold URLs
Checkpoint = dict[str, Any]


def write_checkpoint(checkpoint: Checkpoint, path: str | Path) -> None:
    """Save `checkpoint` atomically, so that a crash or a full disk leaves the previous file intact."""
    if hparams := checkpoint.get("datamodule_hyper_parameters"):  # `read_checkpoint` marks their URLs each time
        locations = {option: unmark_cache_only(hparams[option]) for option in hparams.keys() & LOCATION_OPTIONS}
        checkpoint = checkpoint | {"datamodule_hyper_parameters": {**hparams, **locations}}
    with atomic_write(Path(path)) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # torch wraps the underlying OSError
            raise (error.__context__ or error) from None


def read_checkpoint(path: str | Path) -> Checkpoint:
    """Load, validate and migrate a checkpoint. It uses `weights_only`, so an untrusted file cannot run code."""
    file = DataLocation.from_value(path, "ckpt_path").path
    name = format_path(file)
    if (file / "preprocessing.json").is_file():
        raise ZooError(f"{name} is an export, but this command needs a checkpoint file.")
    if not file.is_file():
        raise ZooError(f"There is no checkpoint file at {name}.")
    if not zipfile.is_zipfile(file):
        raise ZooError(f"{name} is not a zoo checkpoint, or it is truncated.")
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a corrupt archive can raise any exception
        raise ZooError(
            f"{name} is not a zoo checkpoint: it is corrupt, or contains objects other than tensors and plain data."
        ) from error
    validate_and_migrate(checkpoint, name)
    return checkpoint


def validate_and_migrate(checkpoint: Any, name: str | Path) -> None:
    """Migrate `checkpoint` in place, and mark its URLs as cache-only, so that it cannot trigger a download.

    Raise ZooError, with `name` as the subject, unless it is a complete zoo checkpoint in a supported format.
    """
    entry = checkpoint.get("zoo") if isinstance(checkpoint, dict) else None
    if not isinstance(entry, dict) or not isinstance(entry.get("format"), int):
        raise ZooError(f"{name} is a PyTorch file, but not a zoo checkpoint.")
    if entry["format"] > FORMAT_VERSION:
        raise ZooError(
            f"{name} has checkpoint format {entry['format']}, but this version of zoo reads formats up to "
            f"{FORMAT_VERSION}. Upgrade zoo to open it."
        )
    if missing := (LIGHTNING_KEYS - checkpoint.keys()) | (ZOO_KEYS - entry.keys()):
        raise ZooError(f"{name} is not a complete zoo checkpoint: it lacks the keys {format_list(sorted(missing))}.")
    migrate_checkpoint(checkpoint)
    hparams = checkpoint["datamodule_hyper_parameters"]
    hparams.update({option: mark_cache_only(hparams[option]) for option in hparams.keys() & LOCATION_OPTIONS})
    for member in entry.get("members", []):
        validate_and_migrate(member, f"A member of {name}")


def open_migrated_checkpoint(source: Any) -> Any:
    """Return `source` as an in-memory stream, migrated to FORMAT_VERSION and with its URLs sanitized.

    Lightning's `load_from_checkpoint` does neither.
    """
    if hasattr(source, "read"):
        validate_and_migrate(checkpoint := torch.load(source, "cpu", weights_only=True), "This checkpoint")
    else:
        checkpoint = read_checkpoint(source)
    torch.save(checkpoint, stream := io.BytesIO())
    stream.seek(0)
    return stream


def is_ensemble(checkpoint: Checkpoint) -> bool:
    return checkpoint["zoo"]["model"] == ENSEMBLE_CLASS_PATH


def get_members(checkpoint: Checkpoint) -> list[Checkpoint]:
    """Return the member checkpoints of an ensemble, or `[checkpoint]` for a single model."""
    return checkpoint["zoo"]["members"] if is_ensemble(checkpoint) else [checkpoint]


def get_backtest_scores(checkpoint: Checkpoint) -> dict[str, float] | None:
    """Return the backtest's validation scores if they replace those of the fit, which are of shuffled rows."""
    backtest = checkpoint["zoo"]["split"].get("backtest")
    return backtest["val_scores"] if backtest and not checkpoint["datamodule_hyper_parameters"]["val"] else None


def validate_not_ensemble(checkpoint: Checkpoint, reason: str) -> None:
    """Raise ZooError if `checkpoint` is an ensemble. `reason` completes the message, as in "cannot be trained"."""
    if is_ensemble(checkpoint):
        raise ZooError(f"This checkpoint is an ensemble, which {reason}.")


def get_class_path(cls: type) -> str:
    """Return the import path that a checkpoint stores for `cls`. Built-in classes use their stable public path."""
    package = ".".join(cls.__module__.split(".")[:2])
    return f"{package if package.startswith('zoo.') else cls.__module__}.{cls.__qualname__}"
