"""Training a tabular ensemble as the first stage of a multimodal model."""

import logging
import signal
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningDataModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from zoo.batching import BatchLoader, EncodedDataset, TrainingBatchLoader
from zoo.data.base import infer_batch_size
from zoo.data.splitting.splitters import DEFAULT_MAX_SIZE
from zoo.models.base import ZooModule
from zoo.models.tabular import TabularEnsemble
from zoo.models.validation_scheduler import ValidationScheduler
from zoo.networks.tabular.ensemble import TabularEnsembleNetwork
from zoo.utils import compat
from zoo.utils.console import ProgressReporter
from zoo.utils.log import log_info

TIMED_STEP_COUNT = 8
MAX_VALIDATION_COUNT = 20  # approximately; `ValidationScheduler` skips the others
VALIDATION_STEP_RATIO = 0.4  # the time of a validation batch, relative to a training step's


def train_tabular_stage(parent: ZooModule, network: TabularEnsembleNetwork, train: EncodedDataset) -> None:
    """Train `network`, a submodule of `parent`, as the `tabular` recipe would, and then freeze it.

    Every process trains it separately on the CPU, and gets the same weights.
    """
    model, data = _build_stage(parent, network, train)
    epoch_count = model.compute_epoch_count(len(train))
    with ProgressReporter("Columns", epoch_count) as bar:
        tracker = _BestWeightsTracker(bar)
        _run_trainer(model, data, [tracker, ValidationScheduler(tracker, verbose=False)], max_epochs=epoch_count)
    network.load_state_dict(tracker.best_weights)
    network.eval().requires_grad_(False).zero_grad()
    log_info("Columns", f"the tabular ensemble's loss is {tracker.best_noise_level**2:.0%} of the baseline loss")


def estimate_tabular_stage(parent: ZooModule, network: TabularEnsembleNetwork, train: EncodedDataset) -> float:
    """Return the seconds that `train_tabular_stage` needs if it does not stop early, from a few timed steps."""
    model, data = _build_stage(parent, deepcopy(network).cpu().float(), train)
    clock = _StepClock()
    _run_trainer(model, data, [clock], max_steps=TIMED_STEP_COUNT, limit_val_batches=0)
    epoch_count = model.compute_epoch_count(len(train))
    validation_count = min(epoch_count, MAX_VALIDATION_COUNT)
    validation_steps = validation_count * len(data.val_dataloader()) * VALIDATION_STEP_RATIO
    return float(np.median(np.diff(clock.times))) * (epoch_count * len(data.train_dataloader()) + validation_steps)


def _build_stage(
    parent: ZooModule, network: TabularEnsembleNetwork, train: EncodedDataset
) -> tuple[TabularEnsemble, "_StageData"]:
    model, data = TabularEnsemble(), _StageData(train)
    model.data_spec, model.network = parent.data_spec, network.requires_grad_(True)
    model.objective = deepcopy(parent.objective).cpu().float()  # validation calibrates it
    model.initialize_from_data(data)
    return model, data


def _run_trainer(model: TabularEnsemble, data: "_StageData", callbacks: list[Callback], **limits: Any) -> None:
    """Fit `model` on the CPU, without output. `limits` are options of the Trainer."""
    # Each step reseeds the global RNG, from which the parent's run later reads its seed.
    with torch.random.fork_rng(devices=[]), _suppress_lightning_logs():
        trainer = Trainer(
            accelerator="cpu",
            plugins=[LightningEnvironment()],  # ignore SLURM and torchrun
            callbacks=[*callbacks, _InterruptPropagator()],
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **limits,
        )
        compat.disable_lightning_recovery(trainer)
        trainer.fit(model, data)


@contextmanager
def _suppress_lightning_logs() -> Iterator[None]:
    """Hide Lightning's device lines and advice, which would describe this stage's Trainer and not the user's."""
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    original_level = logger.level
    logger.setLevel(max(logging.WARNING, logger.getEffectiveLevel()))
    try:
        with warnings.catch_warnings(action="ignore", category=PossibleUserWarning):
            yield
    finally:
        logger.setLevel(original_level)


class _StageData(LightningDataModule):
    """The numeric and categorical columns of a training set. Validation is out of fold, if there are folds."""

    def __init__(self, train: EncodedDataset) -> None:
        super().__init__()
        train = replace(train, inputs={name: train.inputs[name] for name in ("numbers", "codes")}, lengths=None)
        self.datasets = {"train": train, "val": train.subsample(DEFAULT_MAX_SIZE)}
        self.batch_size = infer_batch_size(
            len(train), TabularEnsemble.preferred_batch_size, TabularEnsemble.min_steps_per_epoch
        )

    def train_dataloader(self) -> TrainingBatchLoader:
        trainer: Any = self.trainer
        seed = torch.initial_seed()
        return TrainingBatchLoader(
            self.datasets["train"], self.batch_size, get_progress=lambda: (seed, trainer.current_epoch, 0)
        )

    def val_dataloader(self) -> BatchLoader:
        return BatchLoader(self.datasets["val"], self.batch_size)


class _BestWeightsTracker(Callback):
    """Keeps the weights with the lowest validation loss in memory, and reports progress."""

    def __init__(self, progress: ProgressReporter) -> None:
        self.progress = progress
        self.best: dict[str, float] = {}

    def on_validation_end(self, trainer: Trainer, model: Any) -> None:
        self.progress.update(trainer.current_epoch + 1)
        if not self.best or model.scores["loss"] < self.best["loss"]:
            self.best, self.best_epoch = model.scores, trainer.current_epoch + 1
            self.best_weights, self.best_noise_level = deepcopy(model.network.state_dict()), model.noise_level


class _StepClock(Callback):
    """Records the time at the end of each training step."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *_: Any) -> None:
        self.times.append(time.perf_counter())


class _InterruptPropagator(Callback):
    """Passes a KeyboardInterrupt on to the parent's run."""

    def __init__(self) -> None:
        self.sigint_handler = signal.getsignal(signal.SIGINT)

    def on_exception(self, trainer: Trainer, model: Any, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt):  # Lightning has disabled SIGINT, and would exit the process
            signal.signal(signal.SIGINT, self.sigint_handler)
            raise exception
