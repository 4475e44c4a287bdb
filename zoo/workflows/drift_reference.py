"""Building a checkpoint's drift reference: at the end of its run, or later from the training data.

It is computed from the saved weights, after the backtest. Any later save of the checkpoint omits it.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zoo.artifacts.checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from zoo.artifacts.run_directories import CHECKPOINT_NAMES
from zoo.batching import EncodedDataset
from zoo.config.resolver import ResolvedConfig
from zoo.data import ZooDataModule
from zoo.data.pipeline import encode_dataset
from zoo.data.splitting.split import Split
from zoo.errors import ZooError
from zoo.evaluation.drift_reference import CHECKPOINT_KEY, DriftReference
from zoo.evaluation.drift_signals import OutputProbe, has_embeddings
from zoo.inference.trained_model import TrainedModel
from zoo.models import ZooModule
from zoo.models.cost import BatchTimer, RunCost
from zoo.models.finetuning.base import FineTuningModule
from zoo.preprocessing import Feature
from zoo.utils.formatting import format_path
from zoo.utils.log import discard_message, log_warning, redirect_logs
from zoo.workflows.model_loading import restore_run_model

MIN_SAMPLE_SIZE = 20  # of the rows whose predictions and embeddings are summarized
TABLE_SAMPLE_SIZE = 2000
CONTENT_SAMPLE_SIZES = (50, 500)  # for texts and images: a tenth of the training rows, within this range
FORWARD_STEP_FRACTION = 1 / 3  # of the time of a training step


class OutputSample(NamedTuple):
    """The rows whose predictions and embeddings are summarized."""

    dataset: EncodedDataset
    is_held_out: bool
    features: Tensor | None = None  # their cached encoder outputs


def store_drift_reference(run_directory: Path, model: ZooModule, data: ZooDataModule, device: torch.device) -> None:
    """Add a reference to each of the run's checkpoints that lacks one. A failure does not fail the finished run."""
    if not data.data_spec.inputs.has_independent_rows:
        return
    references = {}  # by step, since best.ckpt often has the last weights
    for path in filter(Path.is_file, (run_directory / "checkpoints" / name for name in CHECKPOINT_NAMES)):
        if CHECKPOINT_KEY in (checkpoint := read_checkpoint(path))["zoo"]:
            continue
        try:
            if (step := checkpoint["global_step"]) not in references:
                with redirect_logs(discard_message):
                    references[step] = _build_run_reference(checkpoint, model, data, device)
            checkpoint["zoo"][CHECKPOINT_KEY] = references[step].to_dict()
            write_checkpoint(checkpoint, path)
        except Exception as error:  # such as exhausted memory, or a user's class that cannot be rebuilt
            log_warning("Drift", f"{format_path(path)} has no summary for zoo drift: {error!r}")


def _build_run_reference(
    checkpoint: Checkpoint, model: ZooModule, data: ZooDataModule, device: torch.device
) -> DriftReference:
    """Return the reference for the weights in `checkpoint`, which the run of `model` and `data` saved."""
    train, step = data.datasets["train"], checkpoint["global_step"]
    reference = DriftReference.from_training_rows(data.raw_datasets["train"], train)
    given_sets = [data.datasets[name] for name in ("val", "test") if data.has_split(name)]
    sample = _select_sample(data.data_spec.inputs, train, [_select_held_out(train, data.split), *given_sets], step)
    if sample is None:
        return reference
    if isinstance(model, FineTuningModule) and not reference.sequential_columns:
        sample = _reuse_frozen_features(sample, model, data, step)
    # The reference of a generative model does not depend on its weights.
    trained = model.to_trained_model() if model.is_generative else restore_run_model(model, checkpoint, device)
    return _add_outputs(reference, create_probe(trained, checkpoint, reference), sample)


def add_reference_cost(cost: RunCost, timer: BatchTimer) -> RunCost:
    """Return `cost` with the time that `store_drift_reference` needs for two checkpoints."""
    feature, train = timer.data.data_spec.inputs, timer.data.datasets["train"]
    if not feature.has_independent_rows:
        return cost
    row_count = 0 if timer.model.is_generative else min(len(train), _get_sample_size(feature, len(train)))
    forward_seconds = FORWARD_STEP_FRACTION * cost.step_seconds * row_count / timer.data.batch_size
    return replace(cost, final_seconds=cost.final_seconds + 2 * (forward_seconds + timer.estimate_saving()))


def read_drift_reference(config: ResolvedConfig, model: TrainedModel, is_other_data_allowed: bool) -> DriftReference:
    """Return the reference of the data that `config` names as `data.train`, for its checkpoint's `model`."""
    module, data = config.build_modules()
    fitted = data.attach_model(module)
    assert config.checkpoint and fitted.split
    raw_dataset = data.read_split("train", replace(fitted, is_same_data=True))
    train = encode_dataset(raw_dataset, is_training=True)
    if raw_dataset.fingerprint == fitted.split.fingerprint:
        train = train.subset(fitted.split.get_rows("train"))
        candidates = [_select_held_out(train, fitted.split)]
    elif is_other_data_allowed:
        candidates = [train.subset(np.flatnonzero(~np.isin(raw_dataset.keys, fitted.split.seen_keys)))]
    else:
        raise ZooError(f"{raw_dataset.source_name} has changed since training.")
    for name in filter(data.has_split, ("val", "test")):
        if max(map(len, candidates)) < MIN_SAMPLE_SIZE:
            with suppress(ZooError):  # the result says that the predictions were not compared
                candidates.append(encode_dataset(data.read_split(name, fitted)))
    reference = DriftReference.from_training_rows(raw_dataset, train)
    sample = _select_sample(raw_dataset.inputs, train, candidates, config.checkpoint["global_step"])
    return _add_outputs(reference, create_probe(model, config.checkpoint, reference), sample) if sample else reference


def create_probe(
    model: TrainedModel, checkpoint: Checkpoint, reference: DriftReference, allows_embeddings: bool = True
) -> OutputProbe:
    """Return the probe of `model`. A head that was refitted on the validation rows is replaced by the earlier one."""
    if refit := checkpoint["zoo"].get("refit"):
        model.network.head.load_state_dict(refit["holdout_head"])
    return OutputProbe(
        model, reference.sequential_columns, allows_embeddings and has_embeddings(model.data_spec.inputs)
    )


def _select_held_out(train: EncodedDataset, split: Split) -> EncodedDataset:
    """Return the rows of the training data that the weights, or some members, were not trained on."""
    if len(split.out_of_fold):
        return replace(train, row_indices=split.out_of_fold, folds=split.folds)
    rows = [split.held_out[name] for name in ("val", "test") if name in split.held_out]
    return replace(train, row_indices=np.concatenate([train.row_indices[:0], *rows]), folds=None)


def _get_sample_size(feature: Feature, train_size: int) -> int:
    return int(np.clip(train_size // 10, *CONTENT_SAMPLE_SIZES)) if has_embeddings(feature) else TABLE_SAMPLE_SIZE


def _select_sample(
    feature: Feature, train: EncodedDataset, candidates: list[EncodedDataset], step: int
) -> OutputSample | None:
    """Return a sample of the first of the held-out `candidates` that has enough rows."""
    sample_size = _get_sample_size(feature, len(train))
    if held_out := next((dataset for dataset in candidates if len(dataset) >= MIN_SAMPLE_SIZE), None):
        return OutputSample(held_out.subsample(sample_size), is_held_out=True)
    # Predictions for training rows are too confident, but an encoder that took no step embeds them like any others.
    if step == 0 and feature.scalar_kind and len(train) >= MIN_SAMPLE_SIZE:
        return OutputSample(train.subsample(sample_size), is_held_out=False)
    return None


def _reuse_frozen_features(
    sample: OutputSample, model: FineTuningModule, data: ZooDataModule, step: int
) -> OutputSample:
    """Return rows whose encoder outputs the fit has cached, if they are valid at `step`, and otherwise `sample`."""
    features = model.initial_val_features if sample.is_held_out else model.train_features
    has_trained_encoder = step and (model.trainable_fraction or not model.can_cache_features())
    if features is None or has_trained_encoder or len(features) < MIN_SAMPLE_SIZE:
        return sample
    indices = np.random.default_rng(0).permutation(len(features))[: CONTENT_SAMPLE_SIZES[1]]
    dataset = data.datasets["val" if sample.is_held_out else "train"].subset(indices)
    return OutputSample(dataset, sample.is_held_out, features.cpu().float()[indices.tolist()])


def _add_outputs(reference: DriftReference, probe: OutputProbe, sample: OutputSample) -> DriftReference:
    try:
        reference = reference.with_outputs(probe, sample.dataset, sample.features)
    except (ZooError, ValueError, RuntimeError):
        # A user's network may have no head with one input vector for each sample. Other errors recur here.
        reference = reference.with_outputs(replace(probe, records_embeddings=False), sample.dataset, sample.features)
    return reference if sample.is_held_out else replace(reference, predictions=[])
