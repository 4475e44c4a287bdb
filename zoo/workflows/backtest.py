"""The backtest of a run on dated rows: train before each origin, and store the predictions in the run's checkpoints.

It follows the run's own fit, so that resuming last.ckpt also continues an interrupted backtest.
"""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.callbacks import ModelCheckpoint

from zoo.artifacts.checkpoints import read_checkpoint, write_checkpoint
from zoo.config.resolver import ResolvedConfig
from zoo.data import ZooDataModule
from zoo.data.pipeline import build_origin_split
from zoo.data.splitting.backtest import Backtest
from zoo.evaluation.importance import compute_permutation_importance
from zoo.models import ZooModule
from zoo.objectives import BatchOutputs, Objective
from zoo.preprocessing import DataSpec, PredictionOptions
from zoo.training import Trainer
from zoo.training.callbacks.checkpointing import RunCheckpoints
from zoo.utils.files import compute_digest
from zoo.utils.log import LogHandler, current_handler, log_info, redirect_logs
from zoo.workflows.folds import prepare_fold
from zoo.workflows.model_loading import restore_run_model

INTERRUPT_TOPICS = ("Stopped", "Resume")  # the only messages of an origin's fit that are shown


def complete_backtest(config: ResolvedConfig, trainer: Trainer, model: ZooModule, data: ZooDataModule) -> None:
    """Run the backtest of a finished fit, unless its checkpoints hold the results, and set its validation scores."""
    checkpoints, plan = trainer.checkpoints, data.split.backtest
    assert checkpoints and checkpoints.run_directory and plan
    paths = [Path(path) for path in (checkpoints.best_model_path, checkpoints.last_model_path) if Path(path).is_file()]
    val_scores = _read_val_scores(paths) if trainer.is_global_zero else None
    if trainer.strategy.broadcast(val_scores is None):
        # A run that was extended since its backtest was interrupted must not continue that backtest.
        directory = checkpoints.run_directory / f"backtest_{compute_digest(trainer.global_step)[:8]}"
        backtest, _ = _predict_periods(config, data, len(plan.origins), directory, trainer)
        if trainer.is_global_zero:
            val_scores = _store_results(backtest, model.objective, data, paths)
    if trainer.is_global_zero:
        for directory in checkpoints.run_directory.glob("backtest_????????"):
            shutil.rmtree(directory, ignore_errors=True)
    if not data.has_split("val"):  # the fit's own scores are of shuffled rows
        checkpoints.best = trainer.strategy.broadcast(val_scores or {})


def run_val_periods(
    config: ResolvedConfig, data: ZooDataModule, directory: Path, feature_cache: dict[Any, dict]
) -> tuple[ZooModule, RunCheckpoints]:
    """Run the validation periods in the temporary `directory`. Return the last model, and their scores as `best`."""
    assert data.split.backtest
    period_count = data.split.backtest.split_names.count("val")
    backtest, model = _predict_periods(config, data, period_count, directory / "backtest_00000000", None, feature_cache)
    shutil.rmtree(directory, ignore_errors=True)
    model.objective.target = data.data_spec.target  # whose standard deviation scales the loss, as in `zoo validate`
    checkpoints = model.trainer.checkpoints  # type: ignore[attr-defined]
    checkpoints.best = _compute_scores(backtest.select_split("val"), model.objective, data)
    return model, checkpoints


def _predict_periods(
    config: ResolvedConfig,
    data: ZooDataModule,
    period_count: int,
    directory: Path,
    run_trainer: Trainer | None,
    feature_cache: dict[Any, dict] | None = None,
) -> tuple[Backtest, ZooModule]:
    """Return the backtest of `data` with the predictions of its first `period_count` periods, and the last model.

    Args:
        directory: Holds a run directory for each origin, from which an interrupted backtest continues.
        run_trainer: The trainer of the run's own fit, whose devices are used. Only rank zero gets the predictions.
        feature_cache: Frozen features to share. Their rounding depends on the batches, which would break exact resume.
    """
    backtest, config = data.split.backtest, replace(config, ckpt_path=None, checkpoint=None)
    assert backtest
    silence_logs = partial(redirect_logs, partial(_forward_interrupt, current_handler.get()))
    with silence_logs():  # the features of `data` are fitted on all rows, so the data is read again
        model, new_data = config.build_modules()
        dataset = new_data.read_split("train", new_data.attach_model(model))
    options = _get_trainer_options(config, run_trainer)
    predictions = np.zeros((len(backtest.rows), data.data_spec.target.output_size))
    for period in range(period_count):
        rows = backtest.get_period_rows(period)
        log_info(
            "Backtest",
            f"{period + 1} of {period_count}: training on {backtest.train_sizes[period]:,} earlier rows, to predict "
            f"{len(rows):,} {backtest.split_names[period]} rows of {dataset.format_time_range(rows)}",
        )
        with silence_logs():
            split = build_origin_split(new_data, dataset, backtest, period)
            trainer, model, fold_data, ckpt_path = prepare_fold(
                config, dataset, split, directory / f"fold_{period + 1}", **options
            )
            assert trainer.checkpoints
            if run_trainer and run_trainer.checkpoints:
                trainer.checkpoints.resume_command = run_trainer.checkpoints.resume_command
            callbacks = trainer.callbacks  # type: ignore[attr-defined]
            callbacks[:] = [item for item in callbacks if not isinstance(item, ModelCheckpoint)]  # the user's files
            model.feature_cache = feature_cache
            trainer.fit(model, fold_data, ckpt_path=ckpt_path)
        if trainer.is_global_zero:
            best = read_checkpoint(trainer.checkpoints.best_model_path)
            trained, test = restore_run_model(model, best, trainer.strategy.root_device), fold_data.datasets["test"]
            loop = trained.create_prediction_loop(PredictionOptions())
            predictions[backtest.periods == period] = loop.compute_outputs(test.inputs, test.row_indices)
            if run_trainer and period == period_count - 1:
                table = fold_data.raw_datasets["test"].take(test.row_indices).table
                backtest = replace(backtest, importance=compute_permutation_importance(trained, test, table))
    return replace(backtest, predictions=predictions), model


def _get_trainer_options(config: ResolvedConfig, run_trainer: Trainer | None) -> dict[str, Any]:
    """Return the options of an origin's trainer, which has the run's devices, and must not write to its loggers."""
    configured = config.cli.config.trainer
    options: dict[str, Any] = {"logger": configured.logger is not False}
    if not run_trainer:
        return options | {"enable_progress_bar": False}
    assert run_trainer.checkpoints
    options |= {"parallel": True, "plan": run_trainer.checkpoints.config["trainer"]["plan"]}  # as it was revised
    return options | ({"devices": run_trainer.num_devices} if configured.devices == "auto" else {})


def _forward_interrupt(handler: LogHandler, level: int, topic: str, text: str) -> None:
    if topic in INTERRUPT_TOPICS:
        handler(level, topic, text)


def _read_val_scores(paths: list[Path]) -> dict[str, float] | None:
    """Return the validation scores of the backtest in the checkpoints at `paths`, or None if one lacks its results."""
    states = [read_checkpoint(path)["zoo"]["split"]["backtest"] for path in paths]
    if any(state["predictions"] is None for state in states):
        return None
    return states[0]["val_scores"] if states else {}  # a run of zero epochs saves no checkpoint


def _store_results(backtest: Backtest, objective: Objective, data: ZooDataModule, paths: list[Path]) -> dict:
    """Write `backtest` and its prediction intervals into the checkpoints at `paths`. Return its validation scores."""
    val = backtest.select_split("val")
    if len(val.rows):
        val_intervals = _fit_intervals(val, objective, data)
        backtest = replace(backtest, val_scores=_compute_scores(val, objective, data), val_intervals=val_intervals)
    intervals = _fit_intervals(backtest, objective, data)
    for path in paths:
        checkpoint = read_checkpoint(path)
        entry = checkpoint["zoo"]
        entry["split"]["backtest"] = backtest.to_dict()
        if not data.has_split("val"):
            data_spec = DataSpec.from_dict(entry["description"])
            entry["description"] = replace(data_spec, target=data_spec.target.with_calibration(intervals)).to_dict()
        write_checkpoint(checkpoint, path)
    return backtest.val_scores


def _build_outputs(backtest: Backtest, objective: Objective, data: ZooDataModule) -> BatchOutputs:
    """Return the predictions and the targets of `backtest`, in the form in which `objective` scores them."""
    encoded = data.datasets["train"]  # its arrays cover all rows
    assert backtest.predictions is not None and encoded.targets is not None
    outputs = {
        "output": objective.encode_predictions(backtest.predictions).numpy(),
        "target": np.asarray(encoded.targets[backtest.rows]),
    }
    if encoded.weights is not None:
        outputs["weight"] = encoded.weights[backtest.rows]
    return outputs if encoded.references is None else outputs | {"reference": encoded.references[backtest.rows]}


def _compute_scores(backtest: Backtest, objective: Objective, data: ZooDataModule) -> dict[str, float]:
    return objective.compute_scores(_build_outputs(backtest, objective, data)) | {"samples": len(backtest.rows)}


def _fit_intervals(backtest: Backtest, objective: Objective, data: ZooDataModule) -> list[dict[str, Any]]:
    outputs = _build_outputs(backtest, objective, data)
    intervals = objective.fit_intervals(outputs, data.datasets["train"].inputs, backtest.rows)
    return [vars(intervals.widen_for_drift())] if intervals else []
