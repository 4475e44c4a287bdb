"""`zoo ensemble`: combine checkpoints into one that predicts their mean."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from zoo.artifacts import checkpoints
from zoo.artifacts.checkpoints import Checkpoint, get_members
from zoo.artifacts.run_directories import find_checkpoints, find_run_directory
from zoo.config.overrides import ConfigOverrides
from zoo.errors import ZooError
from zoo.inference.trained_model import restore_model
from zoo.objectives.many_classes import MAX_STORED_LOGITS
from zoo.preprocessing import DataSpec, EnsembleInputs, ForecastTarget, Target
from zoo.preprocessing.features.ensemble import get_member_prefix
from zoo.readers import fold_name, parse_names
from zoo.storage.remote_outputs import create_output_target
from zoo.utils.formatting import format_path
from zoo.utils.log import log_info
from zoo.workflows.input_paths import list_input_paths

MEMBER_KEYS = {*checkpoints.LIGHTNING_KEYS, "zoo", "noise", "goes_deeper"}  # all but the training state


def run_ensemble(ckpt_paths: Sequence[Any], output: str | Path, overwrite: bool) -> Path | str:
    """Write the ensemble of the checkpoints to `output`, and return its location."""
    paths = find_checkpoints(ckpt_paths, None)
    ensemble = build_ensemble_checkpoint(paths)
    input_paths = list_input_paths(ConfigOverrides(), ensemble, [*ckpt_paths, *paths])
    for run_directory in filter(None, map(find_run_directory, paths)):
        input_paths += [run_directory / "config.yaml", run_directory / "metrics.csv"]
    with (output_target := create_output_target(output, overwrite, input_paths)).stage_file() as staged_path:
        checkpoints.write_checkpoint(ensemble, staged_path)
    log_info("Saved", f"{format_path(output_target.location)}, the mean of {len(get_members(ensemble))} models")
    return output_target.location


def build_ensemble_checkpoint(paths: Sequence[Path]) -> Checkpoint:
    """Return a checkpoint that contains every model in the checkpoints at `paths`, without its training state."""
    checkpoints_by_name = {format_path(path): checkpoints.read_checkpoint(path) for path in paths}
    if len(checkpoints_by_name) < 2:
        raise ZooError("zoo ensemble needs two or more checkpoints: zoo ensemble A.ckpt B.ckpt")
    names, members = [], []
    for name, checkpoint in checkpoints_by_name.items():
        for member in get_members(checkpoint):
            names.append(name)
            members.append({key: value for key, value in member.items() if key in MEMBER_KEYS})
    data_specs = [restore_model(member).data_spec for member in members]  # raises for a user-defined model
    targets = [spec.target for spec in data_specs]
    _validate_targets(names, targets)
    _validate_target_columns(names, members)

    features = [spec.inputs.to_dict() for spec in data_specs]
    data_spec = DataSpec(
        EnsembleInputs(features, reader_version=data_specs[0].inputs.reader_version),
        targets[0].merge_members(targets, list(map(get_member_prefix, range(len(members))))),
    )
    entry = {"model": checkpoints.ENSEMBLE_CLASS_PATH, "description": data_spec.to_dict(), "members": members}
    return {
        "state_dict": {},
        "hyper_parameters": {},
        "global_step": 0,
        "datamodule_hyper_parameters": members[0]["datamodule_hyper_parameters"],
        "zoo": members[0]["zoo"] | entry | {"config": {}},
    }


def _validate_targets(names: list[str], targets: list[Target]) -> None:
    """Raise ZooError unless the outputs of all `targets` can be averaged."""
    for name, target in zip(names, targets, strict=True):
        if target.is_generative:
            raise ZooError(f"{name} generates text, which an ensemble cannot average.")
        if isinstance(target, ForecastTarget):
            raise ZooError(f"zoo ensemble does not apply to forecasts such as {name}. Raise `model.members` instead.")
        if target.output_size > MAX_STORED_LOGITS:
            raise ZooError(f"An ensemble can have up to {MAX_STORED_LOGITS:,} classes or labels, and {name} has more.")
        if target.output_signature != targets[0].output_signature:
            raise ZooError(f"{name} predicts {target}, but {names[0]} predicts {targets[0]}.")


def _validate_target_columns(names: list[str], members: list[Checkpoint]) -> None:
    """Raise ZooError if two members were trained on different target columns."""
    named_columns = zip(names, map(_get_target_columns, members), strict=True)
    for (name, columns), (other_name, other_columns) in pairwise(pair for pair in named_columns if pair[1]):
        if set(map(fold_name, columns)) != set(map(fold_name, other_columns)):
            raise ZooError(
                f"{name} has `data.target={','.join(columns)}`, but {other_name} has "
                f"`data.target={','.join(other_columns)}`. An ensemble averages predictions of one "
                "target, so train its members with the same `data.target`."
            )


def _get_target_columns(member: Checkpoint) -> list[str]:
    """Return the target's column names, or [] if the labels were directory names or arrays."""
    options = member["datamodule_hyper_parameters"]
    if options.get("target") or options.get("train"):
        return parse_names(options.get("target"))
    from zoo import data  # imports Lightning, which only the built-in samples need here

    data_class = getattr(data, member["zoo"]["data"].rpartition(".")[2], None)
    return parse_names(getattr(data_class, "sample_target", None))
