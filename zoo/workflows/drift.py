"""`zoo drift`: compare new data with the summary of the training data in a checkpoint."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from zoo.artifacts.checkpoints import Checkpoint, get_members, is_ensemble
from zoo.artifacts.run_directories import resolve_output_target
from zoo.config.overrides import ConfigOverrides, Layer
from zoo.config.resolver import resolve_config
from zoo.errors import ZooError
from zoo.evaluation.drift_monitor import DriftMonitor
from zoo.evaluation.drift_reference import CHECKPOINT_KEY, DriftReference
from zoo.evaluation.drift_shifts import Shift, rank_shifts
from zoo.evaluation.drift_signals import has_embeddings
from zoo.evaluation.reports.rendering import render_template
from zoo.inference.trained_model import TrainedModel, restore_model
from zoo.storage.locations import DataLocation
from zoo.utils.console import ProgressReporter
from zoo.utils.files import format_json
from zoo.utils.formatting import format_count, format_list, format_path
from zoo.utils.hardware import get_default_device, retain_freed_memory
from zoo.utils.log import LogHandler, current_handler, discard_message, log_info, log_table, redirect_logs
from zoo.workflows.drift_reference import MIN_SAMPLE_SIZE, create_probe, read_drift_reference
from zoo.workflows.input_paths import list_input_paths
from zoo.workflows.model_loading import (
    INPUT_COLUMN_SETTINGS,
    READ_SETTINGS,
    get_input_column,
    list_trainer_settings,
    load_trained_model,
    resolve_source,
)

RESULT_FILES = ("report.html", "drift.json")
UNTESTED_WARNING_TOPICS = ("Missing", "Unseen", "Unusual")  # of `predict`, which also warns about later dates
MIN_RELIABLE_ROWS = 100
LOGGED_SHIFT_COUNTS = (3, 10)  # all that drifted are logged, within this range


def run_drift(
    overrides: ConfigOverrides,
    ckpt_path: Any,
    source: Any,
    significance: float,
    min_size: float,
    skip_unreadable: bool,
    output: str | Path | None,
    overwrite: bool,
) -> tuple[dict[str, Any], Path | str]:
    """Test `source` for drift, and return the contents of drift.json and the output directory."""
    for name, value in {"significance": significance, "min_size": min_size}.items():
        if not 0 < value < 1:
            raise ZooError(f"`{name}` must be above 0 and below 1, not {value}.")
    if names := list_trainer_settings(overrides):
        raise ZooError(f"zoo drift runs on one device, without a trainer. Remove `{names[0]}`.")
    model, path, checkpoint = load_trained_model(_omit_settings(overrides, "data.train"), ckpt_path, "cpu")
    members = get_members(checkpoint)
    models = [restore_model(member) for member in members] if is_ensemble(checkpoint) else [model]
    if not model.data_spec.inputs.has_independent_rows:
        raise ZooError(f"zoo drift needs independent rows, so it does not apply to forecast models ({model.name}).")
    source = resolve_source(model, list(source) if isinstance(source, Iterator) and len(models) > 1 else source)
    protected_inputs = list_input_paths(overrides, checkpoint, [ckpt_path])
    protected_inputs += [source] if isinstance(source, DataLocation) else []
    output_target = resolve_output_target(path, "drift", output, overwrite, protected_inputs)
    output_target.validate_writable(RESULT_FILES)

    shifts: dict[tuple, Shift] = {}
    notes: list[str] = []
    for index, (model, member) in enumerate(zip(models, members, strict=True)):
        model.network.to(get_default_device())
        with redirect_logs(discard_message if index else current_handler.get()), retain_freed_memory():
            reference = _load_reference(overrides, path, member, model)
            monitor, source_name = _scan_input(overrides, source, skip_unreadable, model, member, reference)
        model.network.cpu()
        notes += _iter_notes(monitor)
        for shift in monitor.iter_shifts():
            if len(models) > 1 and not shift.is_input:
                shift = replace(shift, name=f"{shift.name} of model {index + 1}")
            shifts.setdefault((shift.name, shift.measure, shift.is_input), shift)  # members share their columns

    ranking = rank_shifts(list(shifts.values()), significance, min_size)
    summary = {
        "has_drifted": any(shift.has_drifted for shift in ranking),
        "samples": monitor.row_count,
        "checkpoint": format_path(path),
        "data": source_name,
        "significance": significance,
        "min_size": min_size,
        "notes": list(dict.fromkeys(notes)),
        "shifts": [shift.to_dict() for shift in ranking],
    }
    _log_ranking(ranking, summary)
    with output_target.stage_directory() as directory:
        (directory / "report.html").write_text(render_template("drift.html", summary=summary, shifts=ranking), "utf-8")
        (directory / "drift.json").write_text(format_json(summary), "utf-8")
    log_info("Saved", f"report.html and drift.json in {format_path(output_target.location)}")
    return summary, output_target.location


def _omit_settings(overrides: ConfigOverrides, *names: str) -> ConfigOverrides:
    layers = [
        Layer({key: value for key, value in layer.values.items() if key.rstrip("+") not in names}, layer.is_explicit)
        for layer in overrides.layers
    ]
    return replace(overrides, layers=layers)


def _load_reference(overrides: ConfigOverrides, path: Path, member: Checkpoint, model: TrainedModel) -> DriftReference:
    """Return the reference of `data.train`, or else the stored one, or else that of the data that `member` names."""
    has_train = overrides.options.get("data.train") is not None
    if not has_train and CHECKPOINT_KEY in member["zoo"]:
        return DriftReference.from_dict(member["zoo"][CHECKPOINT_KEY])
    overrides = _omit_settings(overrides, *READ_SETTINGS, *INPUT_COLUMN_SETTINGS)  # they describe the input
    try:
        return read_drift_reference(resolve_config(overrides, path, False, checkpoint=member), model, has_train)
    except ZooError as error:
        if has_train:
            raise
        raise ZooError(
            f"{format_path(path)} has no summary of its training data, and that data cannot be used: {error}\n"
            "Pass the training data as `data.train`"
        ) from error


def _scan_input(
    overrides: ConfigOverrides,
    source: Any,
    skip_unreadable: bool,
    model: TrainedModel,
    member: Checkpoint,
    reference: DriftReference,
) -> tuple[DriftMonitor, str]:
    """Return a monitor that has seen all of `source`, and the name of `source`."""
    column, source_name = get_input_column(overrides), ""
    feature = model.data_spec.inputs.with_input_column(column)
    monitor = DriftMonitor(reference, feature, create_probe(model, member, reference, bool(reference.embeddings)))
    chunks = model.iter_chunks(
        source, None, skip_unreadable, bool(reference.embeddings), column, **overrides.get_read_options()
    )
    with redirect_logs(partial(_filter_message, current_handler.get())), ProgressReporter("Drift", None) as progress:
        for chunk in chunks:
            monitor.add_chunk(chunk)
            progress.advance(len(chunk.rows))
            source_name = chunk.table.source_name
    if not monitor.row_count:
        raise ZooError("`input` has no samples.")
    return monitor, format_path(source.local_source) if isinstance(source, DataLocation) else source_name


def _filter_message(handler: LogHandler, level: int, topic: str, text: str) -> None:
    if topic not in UNTESTED_WARNING_TOPICS:
        handler(level, topic, text)


def _iter_notes(monitor: DriftMonitor) -> Iterator[str]:
    """Yield what the comparison does not cover."""
    reference = monitor.reference
    if monitor.row_count < MIN_RELIABLE_ROWS:
        yield f"With {format_count(monitor.row_count, 'sample')}, only a large shift can be significant."
    if names := reference.sequential_columns:
        yield f"Dates, counters and IDs are compared only by their missing values: {format_list(names, 20)}."
    reason = f"the run held out fewer than {MIN_SAMPLE_SIZE} samples"
    if not reference.predictions:
        is_generative = monitor.probe.model.data_spec.target.is_generative
        yield f"The predictions are not compared, as {'they are generated texts' if is_generative else reason}."
    if has_embeddings(monitor.feature) and not reference.embeddings:
        yield f"The embeddings are not compared, as {'the network has none' if reference.predictions else reason}."


def _log_ranking(ranking: list[Shift], summary: dict[str, Any]) -> None:
    drifted_names = [shift.name for shift in ranking if shift.has_drifted]
    rows = [[format_count(summary["samples"], "sample"), "measure", "drift", "size", "p-value", "training → new"]]
    for shift in ranking[: min(max(len(drifted_names), LOGGED_SHIFT_COUNTS[0]), LOGGED_SHIFT_COUNTS[1])]:
        verdict = "yes" if shift.has_drifted else "no"
        rows.append(
            [shift.name, shift.measure, verdict, f"{shift.size:.2f}", f"{shift.p_value:.2g}", shift.description]
        )
    log_table("Shifts", rows)
    for note in summary["notes"]:
        log_info("Note", note)
    log_info("Drift", f"in {format_list(drifted_names)}" if drifted_names else "none that is significant and large")
