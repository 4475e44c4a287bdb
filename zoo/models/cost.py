"""Estimating the duration of a training run from a few timed batches."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from zoo.batching import Batch, BatchLoader, EncodedDataset
from zoo.batching.loader import BatchPlan
from zoo.optim import factory

SAMPLING_SECONDS = 0.2  # for which a fast operation is repeated
SMALL_BATCH_SIZE = 4  # if a batch of this size already takes that long, the full batch's time is extrapolated
STEP_OVERHEAD_SECONDS = 0.001  # of Lightning's hooks
SAVED_BYTES_PER_SECOND = 4e8


@dataclass(frozen=True)
class RunCost:
    """The durations of the parts of a training run, in seconds."""

    step_seconds: float  # per batch, including the optimizer step
    epoch_seconds: float  # per epoch, for validation and checkpoints
    setup_seconds: float = 0.0  # before the first step, such as feature extraction
    final_seconds: float = 0.0  # after the last validation, such as a refit

    def compute_total(self, epoch_count: float, batches_per_epoch: int) -> float:
        """Return the duration of a run of `epoch_count` epochs, of which the last may be incomplete."""
        training_seconds = epoch_count * batches_per_epoch * self.step_seconds
        validation_seconds = math.ceil(epoch_count) * self.epoch_seconds
        return self.setup_seconds + training_seconds + validation_seconds + self.final_seconds


class BatchTimer:
    """Times the operations of `model`, a ZooModule with a trainer and prepared data, and overwrites its weights."""

    def __init__(self, model: Any) -> None:
        self.model, self.data, self.trainer = model, model.data, model.trainer
        self.device = self.trainer.strategy.root_device
        # GPUs divide a batch among them. CPU processes also divide the cores, and so gain nothing.
        self.device_count = self.trainer.num_devices * self.trainer.num_nodes if self.device.type != "cpu" else 1

    def time_training_step(self) -> float:
        """Return the seconds per training batch of average size, with the currently trainable parameters."""
        model, loader = self.model.train(), self.data.train_dataloader()
        create_optimizer = model.optimizer_factory or model.preferred_optimizer
        optimizer = factory.build_optimizer(create_optimizer, model.network, model.build_parameter_groups())

        def compute_gradients(batch: Batch) -> None:
            optimizer.zero_grad()
            with self.trainer.precision_plugin.forward_context():
                loss = model.compute_loss(**model.get_step_tensors(loader.augment(batch) if loader.augment else batch))
            loss.backward()

        gradient_seconds = self._time_batch(loader, compute_gradients)
        return gradient_seconds + self.time_call(optimizer.step) + STEP_OVERHEAD_SECONDS

    def time_forward(self, dataset: EncodedDataset) -> float:
        """Return the seconds that the network needs for all of `dataset` in evaluation mode."""
        return self._time_dataset(dataset, lambda batch: batch.bind_folds(self.model.network)(*batch.inputs.values()))

    def time_validation(self) -> float:
        """Return the seconds per validation, or 0 without a validation set."""
        dataset = self.data.datasets.get("val")
        return self._time_dataset(dataset, self.model.to_trained_model().score_batch) if dataset else 0.0

    def estimate_saving(self) -> float:
        """Return the seconds needed to write best.ckpt and last.ckpt, with two optimizer states per weight."""
        byte_count = sum(weight.nbytes * (3 if weight.requires_grad else 1) for weight in self.model.parameters())
        return 2 * byte_count / SAVED_BYTES_PER_SECOND

    def _time_dataset(self, dataset: EncodedDataset, function: Callable[[Batch], object]) -> float:
        loader = self.data.create_loader(dataset)
        self.model.eval()
        with torch.no_grad(), self.trainer.precision_plugin.forward_context():
            return len(loader) * (self._time_batch(loader, function) + STEP_OVERHEAD_SECONDS)

    def _time_batch(self, loader: BatchLoader, function: Callable[[Batch], object]) -> float:
        """Return the seconds of `function` on one device's shard of the loader's average batch."""
        loader = replace(loader, rank=0, world_size=self.device_count)
        plan = _find_average_batch(loader)

        def time_samples(sample_count: int) -> float:
            batch = loader[plan._replace(indices=plan.indices[-sample_count:])].to(self.device)
            return self.time_call(lambda: function(batch), SAMPLING_SECONDS * sample_count / len(plan.indices))

        sample_count = min(SMALL_BATCH_SIZE, len(plan.indices))
        while (seconds := time_samples(sample_count)) < SAMPLING_SECONDS and sample_count < len(plan.indices):
            sample_count = min(4 * sample_count, len(plan.indices))
        return seconds * len(plan.indices) / sample_count

    def time_call(self, function: Callable[[], object], min_seconds: float = 0.0) -> float:
        """Return the median duration of `function`, called once to warm up and then for at least `min_seconds`."""
        durations: list[float] = []
        while len(durations) < 2 or sum(durations[1:]) < min_seconds:
            start_time = time.perf_counter()
            function()
            torch.get_device_module(self.device).synchronize()
            durations.append(time.perf_counter() - start_time)
        return float(np.median(durations[1:]))


def _find_average_batch(loader: BatchLoader) -> BatchPlan:
    """Return the batch whose padded token count is closest to the mean, or the first one if there are no lengths."""
    plans, dataset = loader.plan_batches(), loader.dataset
    if dataset.lengths is None:
        return plans[0]
    lengths: np.ndarray = dataset.lengths[dataset.row_indices]
    token_counts = np.array([len(plan.indices) * lengths.take(plan.indices).max() for plan in plans])
    return plans[int(np.abs(token_counts - token_counts.mean()).argmin())]
