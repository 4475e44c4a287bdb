"""The callbacks of a `FineTuningModule`: the head's initial fit, and the unfreezing schedules."""

import math
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from zoo.batching import EncodedDataset
from zoo.models.finetuning.features import get_frozen_features
from zoo.models.finetuning.refit import HeadRefit
from zoo.utils.log import log_info
from zoo.utils.sharding import load_full_state_dict

# The fraction of the encoder's blocks that trains, by `model.finetune`.
TRAINABLE_FRACTIONS = {"auto": 0.5, "head": 0.0, "top": 0.5, "gradual": 1.0, "whole": 1.0, "lora": 1.0}
MAX_HEAD_FIT_SAMPLES = 4000
MAX_CACHED_SAMPLES = 20_000  # limits the feature extraction time, during which no checkpoint is saved
# The blocks are unfrozen if the head's loss exceeds this fraction of the baseline loss.
UNFREEZE_LOSS_THRESHOLD = 0.3
UNFREEZE_REFERENCE_SAMPLES = 3000  # larger training sets get a lower threshold
MIN_VAL_SAMPLES_TO_UNFREEZE = 30
HEAD_WEIGHT_SCALE = 0.2  # multiplies the fitted head's weights when the blocks are unfrozen


def select_feature_dataset(model: Any) -> tuple[EncodedDataset, bool]:
    """Return the training samples whose frozen features are extracted, and whether training reuses the features."""
    train = model.data.datasets["train"]
    should_cache = model.can_cache_features() and len(train) <= MAX_CACHED_SAMPLES
    return train if should_cache else train.subsample(MAX_HEAD_FIT_SAMPLES), should_cache


class HeadInitializer(Callback):
    """Fits the head on the frozen encoder's features before the first step, and caches them if they stay constant.

    A randomly initialized head would send noisy gradients into the encoder. This callback must follow one that
    freezes the encoder.
    """

    def on_fit_start(self, trainer: Trainer, model: Any) -> None:
        if model.refit:  # training and validation continue from the head that has not seen the validation rows
            load_full_state_dict(model.network.head, model.refit.holdout_head)
            model.refit = model.refit if trainer.ckpt_path else None
        dataset, should_cache = select_feature_dataset(model)
        should_fit_head = model.needs_initialization and not trainer.ckpt_path
        if should_fit_head or should_cache:
            features = get_frozen_features(model, dataset, "train")
        if should_fit_head:
            self.fit_head(model, dataset, features)
        model.train_features = features.to(model.network.head.weight.dtype) if should_cache else None
        if not trainer.ckpt_path:  # validate the initial weights in full, since they may remain the best
            model.is_prefitted = True
            trainer.num_sanity_val_steps = math.inf

    def fit_head(self, model: Any, dataset: EncodedDataset, features: Tensor) -> None:
        """Fit the network's head on `dataset`, and `model.refit` on the held-out validation rows too."""
        targets, weights = _get_targets(dataset).to(model.device), dataset.get_weight_tensor().to(model.device)
        fit_head = model.create_head_fitter(features, targets, weights)
        head = fit_head(features, targets, sample_weights=weights)
        load_full_state_dict(model.network.head, head.state_dict())
        model.needs_initialization = False
        message = f"fitted on the features of {len(features):,} training samples"
        if "val" in model.data.split.held_out and len(dataset) == len(model.data.datasets["train"]):
            val = model.data.datasets["val"]
            model.val_features = get_frozen_features(model, val, "val")
            tensors = torch.cat([features, model.val_features]), torch.cat([targets, _get_targets(val).to(targets)])
            refitted_head = fit_head(*tensors, sample_weights=torch.cat([weights, val.get_weight_tensor().to(weights)]))
            model.refit = HeadRefit.from_heads(refitted_head, head, model.data)
            message += f". If it stays the best, it is saved as refitted with the {len(val):,} validation samples"
        log_info("Head", message)

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        is_head_optimal = not model.trainable_fraction and model.train_features is not None and not model.warm_start
        is_head_optimal &= not model.objective.custom_loss  # the head was fitted with the built-in loss
        if is_head_optimal and trainer.global_step == 0 and getattr(trainer, "uses_default_epochs", False):
            trainer.should_stop = True

    def on_fit_end(self, trainer: Trainer, model: Any) -> None:
        model.initial_val_features, model.val_features = model.val_features, None
        if trainer.global_step:
            model.refit = None
        elif model.refit:
            load_full_state_dict(model.network.head, model.refit.head)


def _get_targets(dataset: EncodedDataset) -> Tensor:
    assert dataset.targets is not None
    return torch.from_numpy(dataset.targets[dataset.row_indices])


class GradualUnfreezing(Callback):
    """Unfreezes the encoder from the top, a quarter at a time, over the first half of the run."""

    def on_train_batch_start(self, trainer: Trainer, model: Any, batch: Any, batch_idx: int) -> None:
        # Under a time limit, the step count of zoo's Trainer may change. Lightning's Trainer has no `progress`.
        progress = getattr(trainer, "progress", trainer.global_step / trainer.estimated_stepping_batches)
        quarter_count = min(4, int(8 * progress))
        model.set_trainable_fraction(quarter_count / 4)


class AutoUnfreezing(Callback):
    """Freezes the encoder, then unfreezes its upper blocks if the head's first validation loss is high."""

    is_unfrozen = False  # the model stores it in checkpoints
    loss_threshold = UNFREEZE_LOSS_THRESHOLD

    def on_fit_start(self, trainer: Trainer, model: Any) -> None:
        if not self.is_unfrozen:
            model.set_trainable_fraction(0)

    def on_validation_end(self, trainer: Trainer, model: Any) -> None:
        if not (model.is_prefitted and trainer.sanity_checking):
            return
        if model.scores["samples"] < MIN_VAL_SAMPLES_TO_UNFREEZE:
            log_info("Depth", f"the backbone stays frozen: fewer than {MIN_VAL_SAMPLES_TO_UNFREEZE} validation samples")
            return
        relative_loss = model.objective.compute_relative_loss(model.batch_outputs)
        size_factor = min(1, UNFREEZE_REFERENCE_SAMPLES / len(model.data.datasets["train"])) ** 0.5
        self.is_unfrozen = relative_loss > self.loss_threshold * size_factor
        decision = "the upper blocks are unfrozen" if self.is_unfrozen else "the backbone stays frozen"
        log_info("Depth", f"{decision}: the head's validation loss is {relative_loss:.0%} of the baseline loss")
        if self.is_unfrozen:
            model.set_trainable_fraction(TRAINABLE_FRACTIONS["auto"])
            if not model.can_cache_features():
                model.train_features = None

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        if self.is_unfrozen and trainer.global_step == 0:
            # The fitted head's training loss is near 0, so the encoder would otherwise get almost no gradient.
            for weight in model.network.head.parameters():
                weight.data.mul_(HEAD_WEIGHT_SCALE)
