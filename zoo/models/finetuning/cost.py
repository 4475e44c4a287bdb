"""Estimating the duration of fine-tuning, which starts with feature extraction and the head's fit."""

from typing import Any

import torch

from zoo.models.cost import BatchTimer, RunCost
from zoo.models.finetuning.callbacks import MIN_VAL_SAMPLES_TO_UNFREEZE, select_feature_dataset
from zoo.models.initialization.linear_head import EXPECTED_PASS_COUNT

RECOMPUTATION_FACTOR = 1.4  # of a step with activation checkpointing, which the timer does not apply


def estimate_finetuning_cost(model: Any, timer: BatchTimer) -> RunCost:
    """Return the cost of a `FineTuningModule`'s run. For `auto`, it is the cost if the blocks are unfrozen."""
    train, val = model.data.datasets["train"], model.data.datasets.get("val", ())
    validation_seconds = timer.time_validation()
    fraction = model.trainable_fraction
    is_auto = model.auto_unfreezing in model.fit_callbacks
    if is_auto:
        model.set_trainable_fraction(0)
    dataset, is_cached = select_feature_dataset(model)
    setup_seconds = validation_seconds
    if model.needs_initialization or is_cached:
        setup_seconds += timer.time_forward(dataset)
    if model.needs_initialization:
        setup_seconds += _time_head_fit(model, timer, len(dataset))
    if is_auto and len(val) >= MIN_VAL_SAMPLES_TO_UNFREEZE:
        model.set_trainable_fraction(fraction)
    if model.hparams["finetune"] == "lora":
        model.add_adapters()
    if is_cached and model.can_cache_features():
        weight = model.network.head.weight
        model.train_features = weight.new_zeros(len(train), weight.size(1))
    saving_seconds = timer.estimate_saving()
    step_seconds = timer.time_training_step() * (RECOMPUTATION_FACTOR if model.uses_activation_checkpointing else 1)
    return RunCost(step_seconds, validation_seconds + saving_seconds, setup_seconds + saving_seconds)


def _time_head_fit(model: Any, timer: BatchTimer, sample_count: int) -> float:
    """Return the seconds that the head's fits need, from one forward and backward pass over all the features."""
    head = model.network.head
    features = head.weight.new_ones(sample_count, head.in_features)
    return EXPECTED_PASS_COUNT * timer.time_call(
        lambda: torch.autograd.grad(head(features).logsumexp(1).sum(), head.weight)
    )
