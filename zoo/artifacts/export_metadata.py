"""An export's metadata.pt: the part of its checkpoint that zoo needs to load and score it, without any weights."""

import hashlib
import io
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from zoo.artifacts import checkpoints
from zoo.artifacts.checkpoints import LOCATION_OPTIONS, Checkpoint
from zoo.errors import ZooError
from zoo.utils.files import atomic_write, get_state_path
from zoo.utils.formatting import format_path

METADATA_FILE = "metadata.pt"
LOADABLE_FORMAT = "onnx"  # the others include a .pt2 file, which torch loads with pickle
UNKNOWN_PATH = "<path not in export>"  # None would mean that the split was not given
SCORING_OPTIONS = ("metrics", "regression_loss")  # the model's options that affect its scores


def is_export(checkpoint: Checkpoint) -> bool:
    return "export" in checkpoint["zoo"]


def build_export_metadata(checkpoint: Checkpoint, **properties: Any) -> Checkpoint:
    """Return a checkpoint without weights, whose entry `zoo.export` holds `properties`."""
    entry, hparams = checkpoint["zoo"], checkpoint["hyper_parameters"]
    exported = {key: entry[key] for key in ("format", *sorted(checkpoints.ZOO_KEYS))} | {"export": properties}
    if checkpoints.is_ensemble(checkpoint):
        exported["members"] = list(map(build_export_metadata, entry["members"]))
    elif refit := entry.get("refit"):  # the exported head was also fitted on the validation rows
        exported["split"] = entry["split"] | refit["hashes"]
    return {
        "state_dict": {},
        "global_step": checkpoint["global_step"],
        "hyper_parameters": {name: hparams[name] for name in SCORING_OPTIONS if name in hparams},
        "datamodule_hyper_parameters": dict(checkpoint["datamodule_hyper_parameters"]),
        "zoo": exported,
    }


def write_export_metadata(checkpoint: Checkpoint, directory: Path, **properties: Any) -> None:
    """Write the metadata into `directory`. An export is shared, so its paths and split go to the state directory."""
    metadata = build_export_metadata(checkpoint, **properties)
    private_entries = []
    for item in _list_entries(metadata):
        options, split = item["datamodule_hyper_parameters"], item["zoo"]["split"]
        paths = {name: options[name] for name in LOCATION_OPTIONS if options.get(name)}
        private_entries.append({"paths": paths, "split": split})
        options |= {name: UNKNOWN_PATH if name in ("train", "val", "test") else None for name in paths}
        empty_arrays = {name: value[:0].clone() for name, value in split.items() if torch.is_tensor(value)}
        empty_arrays["inherited_keys"] = torch.zeros(1, dtype=split["train_keys"].dtype)  # a lookup needs one hash
        item["zoo"]["split"] = split | empty_arrays | {"held_out": {}, "backtest": None}
    torch.save(private_entries, stream := io.BytesIO())
    key = metadata["zoo"]["export"]["record_key"] = hashlib.sha256(stream.getvalue()).hexdigest()
    with suppress(ZooError), atomic_write(get_state_path("exports", key)) as path:  # the export works without it
        path.write_bytes(stream.getvalue())
    checkpoints.write_checkpoint(metadata, directory / METADATA_FILE)


def read_export_metadata(directory: Path) -> Checkpoint:
    """Return an export's metadata, with its paths and split if this user exported it. Raise unless it is ONNX."""
    name = format_path(directory)
    try:
        format = json.loads((directory / "preprocessing.json").read_bytes())["format"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ZooError(f"{name} is a directory, but not an export. Pass a checkpoint file or an export.") from error
    if format != LOADABLE_FORMAT:
        raise ZooError(
            f"{name} has the format {format}, which zoo does not load, because loading a .pt2 file can run code. "
            f"Use the checkpoint, or export it with `format={LOADABLE_FORMAT}`"
        )
    if not (directory / METADATA_FILE).is_file():
        raise ZooError(f"{name} has no {METADATA_FILE}, which zoo needs to load it. Export the checkpoint again.")
    metadata = checkpoints.read_checkpoint(directory / METADATA_FILE)
    if not is_export(metadata):
        raise ZooError(f"The {METADATA_FILE} in {name} is not an export's. Export the checkpoint again.")
    with suppress(ZooError, OSError):
        record_path = get_state_path("exports", str(metadata["zoo"]["export"]["record_key"]))
        for item, private in zip(_list_entries(metadata), torch.load(record_path, weights_only=True), strict=False):
            item["datamodule_hyper_parameters"] |= private["paths"]
            item["zoo"]["split"] = private["split"]
    return metadata


def has_split(metadata: Checkpoint) -> bool:
    """Return whether `metadata` has the split and the hashes of its training rows."""
    return len(metadata["zoo"]["split"]["train_keys"]) > 0


def _list_entries(metadata: Checkpoint) -> list[Checkpoint]:
    """Return `metadata`, and that of any ensemble members."""
    return [metadata, *metadata["zoo"].get("members", [])]
