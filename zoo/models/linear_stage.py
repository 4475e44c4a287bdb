"""Fitting the sparse linear model and the head of a multimodal model, before fine-tuning."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from torch import Tensor

from zoo.batching import EncodedDataset
from zoo.models.cost import BatchTimer
from zoo.models.finetuning.callbacks import MAX_CACHED_SAMPLES, select_feature_dataset
from zoo.models.finetuning.features import get_frozen_features
from zoo.models.initialization.joint_linear import MAX_TOKENS, fit_joint_linear
from zoo.models.initialization.tfidf import get_max_text_count
from zoo.models.initialization.variance_components import CHUNK_SIZE, MAX_CHUNKS
from zoo.networks.sparse_linear import SparseLinear
from zoo.utils.log import log_info
from zoo.utils.sharding import gather_full_tensor, load_full_state_dict

# The measured throughput of the fit. A sample's dense features cost as much as TOKENS_PER_SAMPLE tokens.
TOKENS_PER_SECOND, TOKENS_PER_SAMPLE = 150_000, 30
LIKELIHOOD_SAMPLES_PER_SECOND = 1000


@dataclass(frozen=True)
class OutputCorrections:
    """The linear stage's out-of-fold outputs minus its in-sample outputs, for the training rows that it fitted.

    The stage nearly interpolates those rows. Fine-tuning adds these corrections to the network's output, so that it
    learns from errors like those on new rows.
    """

    rows: Tensor  # ascending indices into the encoded arrays
    values: Tensor  # (rows, outputs)
    fingerprint: str  # of the data that `rows` index

    def get_values(self, rows: np.ndarray) -> Tensor:
        """Return the corrections of `rows`, with zeros for those that the stage did not fit: (rows, outputs)."""
        queries = torch.from_numpy(rows).to(self.rows)
        indices = torch.searchsorted(self.rows, queries).clamp_max(len(self.rows) - 1)
        return self.values[indices] * (self.rows[indices] == queries)[:, None]


class LinearStage(Callback):
    """Fits `network.linear` and the head jointly. It must follow `HeadInitializer`, which caches the features."""

    def on_fit_start(self, trainer: Trainer, model: Any) -> None:
        if model.output_corrections and model.output_corrections.fingerprint != model.data.split.fingerprint:
            model.output_corrections = None
        if not model.needs_linear_stage or trainer.ckpt_path:
            return
        model.needs_linear_stage = False
        train = model.data.datasets["train"]
        dataset = _subsample_rows(train)
        if model.train_features is None:
            features = get_frozen_features(model, dataset, "train")
        else:
            features = model.train_features[np.isin(train.row_indices, dataset.row_indices)]
        _fit_linear_stage(model, dataset, features.float().cpu())


def estimate_linear_stage(model: Any, timer: BatchTimer) -> float:
    """Return the approximate seconds of the stage, including the extraction of features that are not cached."""
    dataset, output_count = _subsample_rows(model.data.datasets["train"]), model.objective.output_count
    _, is_cached = select_feature_dataset(model)
    token_count = 0 if dataset.lengths is None else int(dataset.lengths[dataset.row_indices].sum())
    solver_seconds = (token_count + TOKENS_PER_SAMPLE * len(dataset)) * (1 + output_count) / TOKENS_PER_SECOND
    likelihood_seconds = min(len(dataset), CHUNK_SIZE * MAX_CHUNKS) / LIKELIHOOD_SAMPLES_PER_SECOND
    return solver_seconds + likelihood_seconds + (0 if is_cached else timer.time_forward(dataset))


def _subsample_rows(train: EncodedDataset) -> EncodedDataset:
    """Return the training samples that the stage is fitted to."""
    max_text_count = len(train) if train.lengths is None else get_max_text_count(train, MAX_TOKENS)
    return train.subsample(min(MAX_CACHED_SAMPLES, max_text_count))


def _fit_linear_stage(model: Any, dataset: EncodedDataset, features: Tensor) -> None:
    """Fit on the CPU, so that every process gets the same weights. The head of `model.init_from` is corrected."""
    network, objective = model.network, deepcopy(model.objective).cpu().float()
    weight, bias = (gather_full_tensor(tensor.detach()).float().cpu() for tensor in network.head.parameters())
    encoder_sizes = [encoder.output_size for encoder in network.encoder.pretrained_encoders]
    size = sum(encoder_sizes)  # the remaining features are the tabular ensemble's predictions
    weight, bias = (weight[:, :size], bias) if model.warm_start else (0 * weight[:, :size], 0 * bias)
    predictions = features[:, size:] if network.encoder.table else None
    linear = SparseLinear(model.data_spec.inputs, objective.output_count)
    encoder_features, offsets = features[:, :size].split(encoder_sizes, 1), features[:, :size] @ weight.t() + bias
    fit = fit_joint_linear(linear, dataset, objective, encoder_features, predictions, offsets)

    prediction_weight = fit.coefficient * torch.eye(len(weight), features.size(1) - size)
    head = {"weight": torch.cat([weight + fit.weight.t(), prediction_weight], 1), "bias": bias + fit.bias}
    load_full_state_dict(network.head, head)
    load_full_state_dict(network.linear, linear.state_dict())
    rows, order = torch.from_numpy(dataset.row_indices).long().sort()
    corrections = (fit.out_of_fold_output - fit.output)[order]
    model.output_corrections = OutputCorrections(rows, corrections, model.data.split.fingerprint)
    log_info("Head", f"fitted together with a sparse linear model, on {len(dataset):,} training samples")
