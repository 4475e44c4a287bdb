"""`zoo validate` and `zoo test`: score a checkpoint or an export, and write its report."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from zoo.artifacts.checkpoints import Checkpoint
from zoo.artifacts.run_directories import find_run_directory, resolve_output_target
from zoo.config.overrides import ConfigOverrides
from zoo.data.base import STAGE_SPLITS
from zoo.evaluation import EvaluationResult, render_report
from zoo.inference.writers import write_predictions
from zoo.preprocessing import DataSpec, PredictionOptions
from zoo.storage.locations import is_path_spec, list_outer_names, serialize_location
from zoo.storage.urls import is_url
from zoo.utils.files import compute_digest, format_json
from zoo.utils.formatting import format_path
from zoo.utils.log import log_info, log_table, log_warning
from zoo.workflows.checkpoint_evaluator import CheckpointEvaluator
from zoo.workflows.export_evaluator import ExportEvaluator
from zoo.workflows.model_loading import find_export

RESULT_FILES = ("report.html", "metrics.json", "predictions.csv")
MAX_STEM_LENGTH = 40


def run_score(
    overrides: ConfigOverrides,
    ckpt_path: Any,
    stage: str,
    options: PredictionOptions,
    output: str | Path | None,
    overwrite: bool,
) -> tuple[dict[str, Any], Path | str]:
    """Run `stage` ("validate" or "test"), and return the contents of metrics.json and the output directory."""
    export = find_export(overrides, ckpt_path)
    evaluator = ExportEvaluator(overrides, ckpt_path, *export) if export else CheckpointEvaluator(overrides, ckpt_path)
    DataSpec.from_dict(evaluator.checkpoint["zoo"]["description"]).target.validate_options(options)
    resolve_output = partial(resolve_output_target, evaluator.path, overwrite=overwrite, inputs=evaluator.input_paths)
    # Check the output before scoring, unless its name depends on the fingerprint of new data.
    output_target = None
    if output or _uses_checkpoint_data(overrides, ckpt_path, evaluator.checkpoint, STAGE_SPLITS[stage]):
        output_target = resolve_output(stage, output)
        output_target.validate_writable(RESULT_FILES)
    evaluation = evaluator.evaluate(stage, options, explain=True)
    output_target = output_target or resolve_output(f"{stage}-{_format_dataset_name(overrides, evaluation)}", None)

    metadata = {
        "checkpoint": format_path(evaluator.path),
        "data": evaluation.raw_dataset.source_name,
        "part": evaluation.split_name,
        "data_fingerprint": evaluation.raw_dataset.fingerprint[:16],
        "computed_in": evaluator.precision,
        **({"backtest_time": evaluation.time_column} if evaluation.backtest else {}),
        **evaluation.model.data_spec.target.get_applied_options(options),
    }
    metrics = evaluation.to_metrics_dict() | metadata
    if evaluator.is_global_zero:
        _log_scores(evaluation)
        run_directory = find_run_directory(evaluator.path)
        with output_target.stage_directory() as directory:
            report = render_report(evaluation, metadata, run_directory / "metrics.csv" if run_directory else None)
            (directory / "report.html").write_text(report, "utf-8")
            (directory / "metrics.json").write_text(format_json(metrics), "utf-8")
            write_predictions(directory / "predictions.csv", ".csv", [evaluation.columns])
        log_info("Saved", f"report.html, metrics.json and predictions.csv in {format_path(output_target.location)}")
    return metrics, output_target.location


def _uses_checkpoint_data(overrides: ConfigOverrides, ckpt_path: Any, checkpoint: Checkpoint, split_name: str) -> bool:
    """Return whether the data of `split_name` is that of the checkpoint, rather than other data from `overrides`."""
    frames = getattr(ckpt_path, "in_memory_data", {})  # a `Run` passes its own data frames as overrides
    for name in (split_name, "root", "dataset"):
        stored = checkpoint["datamodule_hyper_parameters"].get(name)
        value = overrides.options.get(f"data.{name}", stored)
        if value is stored or (name in frames and value is frames[name]):
            continue
        if not (is_path_spec(value) and serialize_location(value) == serialize_location(stored)):
            return False
    return True


def _format_dataset_name(overrides: ConfigOverrides, evaluation: EvaluationResult) -> str:
    """Return a directory name for the scored data: its file's stem, and a hash of the data."""
    values = (overrides.options.get(f"data.{name}") for name in (evaluation.split_name, "root"))
    names = [name for value in values for name in list_outer_names(value)]
    stem = Path(names[0]).name.partition(".")[0] if names and not is_url(names[0]) else ""
    label = "_".join(re.findall(r"\w+", stem))[:MAX_STEM_LENGTH] or "data"
    return f"{label}-{compute_digest([list(map(serialize_location, names)), evaluation.raw_dataset.fingerprint])[:8]}"


def _log_scores(evaluation: EvaluationResult) -> None:
    objective = evaluation.model.objective
    header = [f"{evaluation.sample_count:,} samples", "score", "95% interval", objective.baseline_name]
    log_table("Scores", [header, *evaluation.format_metric_rows(), *evaluation.format_extra_rows()])
    for name, note in evaluation.metric_notes.items():
        log_info("", f"{name} {note}")
    if len(evaluation.periods) > 1:
        header = [evaluation.time_column, "samples", evaluation.metric, "baseline"]
        log_table("Periods", [header, *evaluation.format_period_rows()])
    if evaluation.overlap_count:
        log_warning("Overlap", evaluation.format_overlap_warning())
