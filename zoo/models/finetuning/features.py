"""Extracting the features of a `FineTuningModule`'s frozen encoder, and sharing them between trials or folds."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.batching import Batch, EncodedDataset
from zoo.inference import run_batches
from zoo.objectives.base import BatchOutputs, to_numpy
from zoo.preprocessing import Images
from zoo.utils.console import ProgressReporter
from zoo.utils.files import compute_digest

# The model options that affect the features.
ENCODER_OPTIONS = ("backbone", "weights", "input_size", "two_stages", "small_grey", "tta", "token_blocks")


def uses_shared_cache(model: Any) -> bool:
    """Return whether `model` has a `feature_cache`, and an encoder that is the same in every trial and fold."""
    has_pretrained_weights = not (model.warm_start or model.trainer.ckpt_path)
    # A multimodal encoder contains a tabular ensemble, which each run trains.
    return model.feature_cache is not None and has_pretrained_weights and model.architecture != "Multimodal"


def get_frozen_features(model: Any, dataset: EncodedDataset, split_name: str) -> Tensor:
    """Return the encoder's outputs for `dataset`, (samples, features), extracting only those that are not cached."""
    if not uses_shared_cache(model):
        return extract_features(model, dataset)
    inputs = model.data.data_spec.inputs
    inputs_key = inputs
    if isinstance(inputs, Images):  # a backbone ignores the images' own mean and std
        inputs_key = inputs.shape, inputs.resize, inputs.uses_flips and model.hparams.get("tta") != "none"
    options = {name: model.hparams.get(name) for name in ENCODER_OPTIONS}
    fingerprint = model.data.raw_datasets[split_name].fingerprint
    cache_key = compute_digest([fingerprint, inputs_key, options, model.trainer.precision])
    features_by_row = model.feature_cache.setdefault(cache_key, {})
    rows = dataset.row_indices.tolist()
    uncached = dataset.subset(np.flatnonzero([row not in features_by_row for row in rows]))
    if len(uncached):
        features_by_row.update(zip(uncached.row_indices.tolist(), extract_features(model, uncached), strict=True))
    return torch.stack([features_by_row[row] for row in rows])


def extract_features(model: Any, dataset: EncodedDataset) -> Tensor:
    """Return the encoder's outputs for `dataset`: (samples, features)."""
    loader = model.data.create_loader(dataset)
    head_inputs: list[Tensor] = []

    def extract_batch(batch: Batch) -> BatchOutputs:
        # Call the whole network and not the encoder, since only that makes fsdp gather the weights.
        batch.bind_folds(model.network)(*batch.inputs.values())
        progress.advance()
        return {"features": to_numpy(head_inputs.pop())}

    hook = model.network.head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0]))
    model.eval()
    with hook, model.trainer.precision_plugin.forward_context(), ProgressReporter("Features", len(loader)) as progress:
        return torch.from_numpy(run_batches(extract_batch, loader, model.device)["features"]).to(model.device)
