"""`zoo crossval`: cross-validate a recipe."""

import json
from collections import defaultdict
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np

from zoo.artifacts.checkpoints import get_class_path, read_checkpoint, write_checkpoint
from zoo.config.resolver import ResolvedConfig
from zoo.data.pipeline import build_origin_split, build_split_plan
from zoo.data.raw_dataset import RawDataset
from zoo.data.splitting.split import Split, build_fold_splits, plan_rolling_origins
from zoo.errors import ZooError
from zoo.evaluation.reports.label_issues import write_label_issues
from zoo.inference.writers import write_predictions
from zoo.objectives.many_classes import MAX_STORED_LOGITS
from zoo.preprocessing import PredictionOptions
from zoo.storage.outputs import OutputTarget
from zoo.utils.files import atomic_write_text, format_json
from zoo.utils.formatting import format_number, format_path, format_scores
from zoo.utils.log import log_info, log_table
from zoo.workflows.checkpoint_evaluator import evaluate_model
from zoo.workflows.ensemble import build_ensemble_checkpoint
from zoo.workflows.experiments.directories import open_result_directory
from zoo.workflows.experiments.keys import Experiment
from zoo.workflows.folds import prepare_fold
from zoo.workflows.input_paths import list_input_paths
from zoo.workflows.single_device import build_single_device_trainer


def run_crossval(config: ResolvedConfig, fold_count: int, overwrite: bool) -> tuple[dict[str, Any], Path]:
    """Train and score each unfinished fold, and return the contents of metrics.json and the result directory."""
    if fold_count < 2:
        raise ZooError(f"`folds` must be 2 or more, not {fold_count}.")
    model, data = config.build_modules()
    if not data.feature_type.has_independent_rows:
        raise ZooError("zoo crossval does not apply to forecasts. After zoo fit, zoo test scores rolling origins.")
    trainer = build_single_device_trainer(config, "crossval")
    if trainer.requested_options.get("enable_checkpointing") is False or trainer.requested_options.get("fast_dev_run"):
        raise ZooError(
            "zoo crossval needs checkpoints. Remove `trainer.enable_checkpointing` or `trainer.fast_dev_run`"
        )

    fitted = data.attach_model(model)
    dataset = data.read_split("train", fitted)
    plan = build_split_plan(data, dataset)
    if dataset.times is None:
        splits = build_fold_splits(dataset, fold_count, plan, fitted.split)
    else:
        origins = plan_rolling_origins(dataset, fold_count, plan.seed, fitted.split)
        splits = [build_origin_split(data, dataset, origins, period) for period in range(fold_count)]
    raw_datasets = {"train": dataset}
    if data.has_split("val"):
        raw_datasets["val"] = data.read_split("val", replace(fitted, inputs=dataset.inputs, target=dataset.target))
    experiment = Experiment(config, model, data, raw_datasets, splits)
    directory = open_result_directory(experiment, config.get_recipe_directory(trainer, model))

    results = []
    feature_cache: dict[Any, dict] = {}
    for fold, split in enumerate(splits, 1):
        path = directory / f"fold_{fold}" / "result.json"
        if not path.is_file():
            atomic_write_text(path, json.dumps(_run_fold(config, dataset, split, path.parent, feature_cache)))
        results.append(json.loads(path.read_bytes()))
        period = "" if dataset.times is None else f"{dataset.format_time_range(split.get_rows('test'))}: "
        log_info(f"Fold {fold}", period + format_scores(results[-1]["scores"]))

    summary = _summarize_scores(results)
    output = OutputTarget(directory, overwrite, is_in_run=True, inputs=list_input_paths(config.overrides))
    _write_results(results, summary, dataset, output)
    is_builtin = get_class_path(type(model)).startswith("zoo.")
    if dataset.times is not None:
        log_info("Note", "no fold was trained on the latest rows, so there is no ensemble. `zoo fit` trains on all")
    elif is_builtin and not data.is_generative and dataset.target.output_size <= MAX_STORED_LOGITS:
        paths = [directory / f"fold_{fold + 1}" / "checkpoints" / "best.ckpt" for fold in range(fold_count)]
        with replace(output, path=directory / "ensemble.ckpt").stage_file() as staged_path:
            write_checkpoint(build_ensemble_checkpoint(paths), staged_path)
        log_info("Saved", f"{format_path(directory / 'ensemble.ckpt')}, the mean of the folds' models")
    return summary, directory


def _run_fold(
    config: ResolvedConfig, dataset: RawDataset, split: Split, directory: Path, feature_cache: dict[Any, dict]
) -> dict[str, Any]:
    """Train and test a new model with new preprocessing, and return the contents of the fold's result.json."""
    trainer, model, data, ckpt_path = prepare_fold(config, dataset, split, directory)
    model.feature_cache = feature_cache
    trainer.fit(model, data, ckpt_path=ckpt_path)

    assert trainer.checkpoints
    model.restore_checkpoint(read_checkpoint(trainer.checkpoints.best_model_path))
    test_trainer = config.build_trainer(logger=False, precision="32-true", callbacks=[])
    evaluation = evaluate_model(model, data, test_trainer, "test", PredictionOptions())
    return {
        "scores": evaluation.scores,
        "rows": data.split.get_rows("test").tolist(),
        "columns": evaluation.columns,
        "losses": [] if data.is_generative else model.objective.compute_eval_losses(model.batch_outputs).tolist(),
    }


def _summarize_scores(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Log and return each metric's mean and standard deviation over the folds."""
    summary: dict[str, Any] = {"folds": len(results), "samples": sum(len(result["rows"]) for result in results)}
    table = [[f"{len(results)} folds", "mean", "deviation"]]
    for name in results[0]["scores"]:
        scores = np.array([result["scores"][name] for result in results])
        summary |= {name: float(scores.mean()), f"{name}_std": float(scores.std(ddof=1))}
        table.append([name, format_number(summary[name]), format_number(summary[f"{name}_std"])])
    log_table("Scores", table)
    return summary


def _write_results(results: list[dict], summary: dict[str, Any], dataset: RawDataset, output: OutputTarget) -> None:
    """Write the summary, the out-of-fold predictions in the dataset's row order, and the likely label errors."""
    columns: dict[str, list] = defaultdict(list)
    for fold, result in enumerate(results, 1):
        # Replace the stored location columns, because line numbers and paths can change while the rows do not.
        locations = dataset.get_row_locations(np.array(result["rows"]))
        predictions = dict(dropwhile(lambda item: not item[0].endswith("target"), result["columns"].items()))
        for name, values in (locations | predictions | {"fold": [fold] * len(result["rows"])}).items():
            columns[name].extend(values)
    order = np.argsort([row for result in results for row in result["rows"]])
    sorted_columns = {name: [values[index] for index in order] for name, values in columns.items()}
    losses = [loss for result in results for loss in result["losses"]]
    with output.stage_directory() as directory:
        (directory / "metrics.json").write_text(format_json(summary), "utf-8")
        write_predictions(directory / "predictions.csv", ".csv", [sorted_columns])
        if losses:
            write_label_issues(directory, dataset, sorted_columns, np.array(losses)[order])
    log_info("Saved", f"metrics.json and out-of-fold predictions.csv in {format_path(output.path)}")
    if losses:
        log_info("Labels", f"the most likely label errors are in {format_path(output.path / 'label_issues.html')}")
