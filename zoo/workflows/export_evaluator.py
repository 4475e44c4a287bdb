"""Evaluation of an export's graphs on a validation or test set."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.artifacts import checkpoints
from zoo.artifacts.checkpoints import Checkpoint
from zoo.artifacts.export_metadata import has_split
from zoo.batching import CPU, BatchLoader
from zoo.config.custom_code import drop_stored_code
from zoo.config.from_checkpoint import validate_hparams_unchanged
from zoo.config.overrides import ConfigOverrides
from zoo.config.resolver import resolve_config
from zoo.data import ZooDataModule
from zoo.data.base import STAGE_SPLITS
from zoo.data.pipeline import PreparedData
from zoo.data.requirements import FittedState
from zoo.data.splitting.split import Split
from zoo.errors import ZooError
from zoo.evaluation import EvaluationResult
from zoo.evaluation.forecast_result import ForecastResult
from zoo.inference import TrainedModel, run_batches
from zoo.inference.trained_model import restore_export
from zoo.preprocessing import DataSpec, PredictionOptions
from zoo.utils.formatting import format_path
from zoo.utils.log import log_warning
from zoo.workflows.checkpoint_evaluator import merge_member_data, redirect_data_module, select_unseen_samples
from zoo.workflows.input_paths import list_input_paths


def needs_other_models(prepared: PreparedData, split_name: str) -> bool:
    """Return whether a checkpoint scores these rows with a backtest's models or a fold's members, which graphs lack."""
    return prepared.backtest is not None or prepared.datasets[split_name].folds is not None


class ExportEvaluator:
    """The counterpart of `CheckpointEvaluator` for an export. `checkpoint` is its metadata."""

    is_global_zero = True

    def __init__(self, overrides: ConfigOverrides, ckpt_path: Any, path: Path, checkpoint: Checkpoint) -> None:
        self.overrides, self.path, self.checkpoint = overrides, path, checkpoint
        members = checkpoints.get_members(checkpoint)
        self.configs = [resolve_config(overrides, path, False, False, member) for member in members]
        self.input_paths = list_input_paths(self.configs[0].overrides, checkpoint, [ckpt_path])
        self.precision = checkpoint["zoo"]["export"].get("quantize") or "32-true"

    def evaluate(self, stage: str, options: PredictionOptions, explain: bool = False) -> EvaluationResult:
        """Return the export's result for `stage`, which is "validate" or "test"."""
        split_name = STAGE_SPLITS[stage]
        prepared, is_seen = self.prepare_data(stage)
        if needs_other_models(prepared, split_name):
            raise ZooError(
                f"{format_path(self.path)} was trained on its {split_name} rows, which only the checkpoint can score, "
                f"out of fold or by a backtest. Use the checkpoint, or give other data as `data.{split_name}`"
            )
        if checkpoints.is_ensemble(self.checkpoint):
            dataset = prepared.datasets[split_name].subset(select_unseen_samples(is_seen, split_name))
            prepared = replace(prepared, datasets={split_name: dataset})
        return self.score_model(restore_export(self.path, self.checkpoint), prepared, options, explain)

    def prepare_data(self, stage: str) -> tuple[PreparedData, Any]:
        """Return the data of `stage` with the graph's inputs, and whether the weights were fitted on each sample."""
        split_name = STAGE_SPLITS[stage]
        if not has_split(self.checkpoint):
            self._validate_data_given(split_name)
        members: list[PreparedData] = []
        reference: ZooDataModule | None = None
        is_seen: Any = False
        for config in self.configs:
            assert config.checkpoint
            data, entry = config.build_data_module(), config.checkpoint["zoo"]
            validate_hparams_unchanged(config.checkpoint, None, data, is_resuming=False)
            data_spec = DataSpec.from_dict(entry["description"])
            fitted = FittedState(data_spec.inputs, data_spec.target, Split.from_dict(entry["split"]))
            data = redirect_data_module(data, reference, split_name) if reference else data
            data.fitted_state = fitted
            if reference:
                data.prepared_data = data.prepare_evaluation_data(fitted, split_name, reference.split)
            else:
                data.prepare_stage(stage, None)
                reference = data
            assert data.prepared_data
            members.append(data.prepared_data)
            raw_dataset = data.raw_datasets[split_name].take(data.datasets[split_name].row_indices)
            is_seen = is_seen | data.split.get_seen_mask(raw_dataset) | data.split.get_group_overlap(raw_dataset)
        prepared = members[0]
        if checkpoints.is_ensemble(self.checkpoint):
            inputs = [member.datasets[split_name].inputs for member in members]
            tables = [member.raw_datasets[split_name].table for member in members]
            prepared = merge_member_data(prepared, split_name, inputs, tables)
        return prepared, is_seen | needs_other_models(prepared, split_name)

    def score_model(
        self, model: TrainedModel, prepared: PreparedData, options: PredictionOptions, explain: bool = False
    ) -> EvaluationResult:
        """Return the result of `model`, which runs graphs, on the one dataset of `prepared`."""
        ((split_name, dataset),) = prepared.datasets.items()
        model.objective.prediction_options = options
        model.objective.add_metrics(drop_stored_code(self.checkpoint["hyper_parameters"], {}, False).get("metrics"))
        batch_size = self.configs[0].cli.config.data.init_args.get("batch_size") or model.network.prediction_batch_size
        outputs = run_batches(model.score_batch, BatchLoader(dataset, batch_size), CPU)
        result_class = EvaluationResult if model.data_spec.inputs.has_independent_rows else ForecastResult
        return result_class(model, prepared, split_name, outputs, explain)

    def _validate_data_given(self, split_name: str) -> None:
        """Raise ZooError unless the settings name the data to score, for an export that lacks its paths and split."""
        if not self.overrides.options.keys() & {f"data.{split_name}", "data.root", "data.dataset"}:
            raise ZooError(f"An export does not contain the paths of its data. Pass the data as `data.{split_name}`")
        log_warning("Overlap", "not checked, because an export does not contain the hashes of its training rows")
