"""Evaluation of a checkpoint, with one model or an ensemble, on a validation or test set."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from zoo.artifacts import checkpoints
from zoo.artifacts.run_directories import find_checkpoint
from zoo.config.overrides import ConfigOverrides
from zoo.config.resolver import resolve_config
from zoo.data import MNISTDataModule, ZooDataModule
from zoo.data.base import STAGE_SPLITS
from zoo.data.pipeline import PreparedData
from zoo.errors import ZooError
from zoo.evaluation import EvaluationResult
from zoo.evaluation.forecast_result import ForecastResult
from zoo.inference.ensemble_network import EnsembleNetwork
from zoo.inference.trained_model import restore_model
from zoo.models import ZooModule
from zoo.preprocessing import PredictionOptions
from zoo.preprocessing.features.ensemble import MemberTables, add_member_prefix, get_member_prefix
from zoo.readers import ReadOptions, Table
from zoo.training import Trainer
from zoo.utils.formatting import format_path
from zoo.utils.log import log_info, log_warning
from zoo.utils.options import DATA_PATH, READING, SELECTS_SAMPLES, get_options
from zoo.workflows.input_paths import list_input_paths
from zoo.workflows.single_device import build_single_device_trainer


class CheckpointEvaluator:
    """Reads a checkpoint, resolves the config of each model in it, and evaluates them."""

    # The first model's data module and trainer, which `evaluate` sets.
    data: ZooDataModule | None = None
    trainer: Trainer

    def __init__(self, overrides: ConfigOverrides, ckpt_path: Any, single_device_command: str = "") -> None:
        self.single_device_command = single_device_command  # the command's name, if it supports only one device
        self.path = find_checkpoint(ckpt_path, overrides.options.get("trainer.default_root_dir"))
        self.checkpoint = checkpoints.read_checkpoint(self.path)
        log_info("Using", format_path(self.path))
        members = checkpoints.get_members(self.checkpoint)
        self.configs = [
            resolve_config(overrides, self.path, is_training=False, checkpoint=member) for member in members
        ]
        self.input_paths = list_input_paths(self.configs[0].overrides, self.checkpoint, [ckpt_path])

    @property
    def precision(self) -> str:
        return self.trainer.precision

    @property
    def is_global_zero(self) -> bool:
        return self.trainer.is_global_zero

    def evaluate(
        self, stage: str, options: PredictionOptions, explain: bool = False, reference_data: ZooDataModule | None = None
    ) -> EvaluationResult:
        """Run `stage` ("validate" or "test") for each model, and return the checkpoint's result.

        Args:
            explain: Whether the report explains the worst errors.
            reference_data: The data module whose samples to score. By default, that of the first model.
        """
        member_results = []
        for config in self.configs:
            model, data = config.build_modules()
            if reference_data is None:
                data.prepare_stage(stage, model)
                reference_data = data
            else:
                split_name = STAGE_SPLITS[stage]
                data = redirect_data_module(data, reference_data, split_name)
                fitted = data.attach_model(model)
                data.prepared_data = data.prepare_evaluation_data(fitted, split_name, reference_data.split)
            if self.single_device_command:
                trainer = build_single_device_trainer(config, self.single_device_command)
            else:
                trainer = config.build_trainer()
            if self.data is None:
                self.data, self.trainer = data, trainer
                if not self.single_device_command:
                    log_info("Hardware", trainer.format_hardware())
            if not checkpoints.is_ensemble(self.checkpoint):
                return evaluate_model(model, data, trainer, stage, options, explain)
            member_results.append(evaluate_model(model, data, trainer, stage, PredictionOptions()))
        return self._combine_results(member_results, options, explain)

    def _combine_results(
        self, members: list[EvaluationResult], options: PredictionOptions, explain: bool
    ) -> EvaluationResult:
        """Return the ensemble's result on the samples that no member was trained on."""
        first, split_name = members[0], members[0].split_name
        if any(member.target_columns != first.target_columns for member in members):
            raise ZooError(f"The models in {format_path(self.path)} do not predict the same target in this data.")
        unseen = select_unseen_samples(np.any([member.overlap_mask for member in members], 0), split_name)

        model = restore_model(self.checkpoint)
        model.objective.prediction_options = options
        assert isinstance(model.network, EnsembleNetwork) and self.data and self.data.prepared_data
        output = model.network.combine_outputs([torch.from_numpy(member.batch_outputs["output"]) for member in members])
        outputs = {key: values[unseen] for key, values in (first.batch_outputs | {"output": output.numpy()}).items()}

        inputs, tables = [item.dataset.inputs for item in members], [item.raw_dataset.table for item in members]
        prepared = merge_member_data(self.data.prepared_data, split_name, inputs, tables)
        if backtest := first.backtest:
            prefixes = list(map(get_member_prefix, range(len(members))))
            merged: Any = first.target.merge_members([member.target for member in members], prefixes)
            backtest = replace(backtest, val_intervals=getattr(merged, "intervals", []), importance={})
        return EvaluationResult(model, replace(prepared, backtest=backtest), split_name, outputs, explain)


def select_unseen_samples(is_seen: np.ndarray, split_name: str) -> np.ndarray:
    """Return the indices of the samples that no member of an ensemble was trained on. Raise ZooError if none is."""
    if is_seen.all():
        raise ZooError(
            f"Each of these {len(is_seen):,} samples was used to train a member of this ensemble. "
            f"Give other data as `data.{split_name}`"
        )
    if is_seen.any():
        log_warning("Left out", f"{is_seen.sum():,} of {len(is_seen):,} samples that a member was trained on")
    return np.flatnonzero(~is_seen)


def merge_member_data(first: PreparedData, split_name: str, inputs: list[dict], tables: list[Table]) -> PreparedData:
    """Return the `first` member's data with the encoded `inputs` and the `tables` of all members of an ensemble."""
    merged: dict[str, Any] = {}
    for index, arrays in enumerate(inputs):
        merged |= add_member_prefix(index, arrays)
    return replace(
        first,
        datasets={split_name: replace(first.datasets[split_name], inputs=merged)},
        raw_datasets={
            split_name: replace(first.raw_datasets[split_name], table=MemberTables.combine(tables[0], tables))
        },
    )


def evaluate_model(
    model: ZooModule,
    data: ZooDataModule,
    trainer: Trainer,
    stage: str,
    options: PredictionOptions,
    explain: bool = False,
) -> EvaluationResult:
    """Run `trainer.validate` or `trainer.test`, depending on `stage`, and return the result."""
    model.prediction_options = options
    getattr(trainer, stage)(model, data, verbose=False)
    assert data.prepared_data
    trained_model = model.eval().to_trained_model()
    prepared = replace(data.prepared_data, split=model.get_scored_split(data, STAGE_SPLITS[stage]))
    result_class = EvaluationResult if data.feature_type.has_independent_rows else ForecastResult
    return result_class(trained_model, prepared, STAGE_SPLITS[stage], model.batch_outputs, explain)


def redirect_data_module(data: ZooDataModule, reference: ZooDataModule, split_name: str) -> ZooDataModule:
    """Return a copy of `data` that reads the files of `reference`.

    It also takes the read options of `reference`, unless it already names the same file for `split_name`.
    """
    reference_options = {**reference.hparams, **reference.locations}
    if isinstance(data, MNISTDataModule) != isinstance(reference, MNISTDataModule):
        return type(reference)(**reference_options)  # neither class can read the files of the other
    names = get_options(type(data), DATA_PATH).keys() | get_options(type(data), SELECTS_SAMPLES).keys()
    read_option_names = get_options(ReadOptions, READING).keys() - {"gaps"}  # each model keeps its missing values
    option = split_name if reference.has_split(split_name) else "train"
    is_same_file = reference_options.get(option) is not None and reference.hparams[option] == data.hparams.get(option)
    names = names - read_option_names if is_same_file else names | read_option_names
    copied = {name: reference_options[name] for name in names & reference.hparams.keys() & data.hparams.keys()}
    return type(data)(**{**data.hparams, **data.locations, **copied})
