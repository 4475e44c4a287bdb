"""Saving last.ckpt between steps: every few minutes, and on SIGINT or SIGTERM."""

import signal
import threading
import time
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import distributed

from zoo.batching import STOP_SIGNALS
from zoo.training.callbacks.checkpointing import RunCheckpoints
from zoo.utils.log import log_info

GPU_POLL_INTERVAL = 10  # in steps, since an all-reduce synchronizes each host with its GPU


class TrainingInterrupt(BaseException):
    """Ends training after a signal, which has not yet been passed to its original handler."""


def _reduce_flags(trainer: Trainer, flags: list[int]) -> list[int]:
    """Return each flag's maximum over all processes."""
    if trainer.world_size == 1:
        return flags
    tensor = torch.tensor(flags, device=trainer.strategy.root_device)
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
    return tensor.tolist()


class InterruptHandler(Callback):
    """Defers a stop signal until last.ckpt is saved. All processes save and stop at the same step."""

    def __init__(self, checkpoints: RunCheckpoints, save_interval_minutes: float) -> None:
        self.checkpoints, self.save_interval_seconds = checkpoints, 60 * save_interval_minutes
        self.pending_signal = 0
        self.is_between_steps = False
        self.previous_handlers: dict[int, Any] = {}

    def on_train_start(self, trainer: Trainer, model: LightningModule) -> None:
        self.pending_signal = 0
        if threading.current_thread() is threading.main_thread():  # only it can set handlers
            self.previous_handlers = {signum: signal.signal(signum, self._record_signal) for signum in STOP_SIGNALS}

    def teardown(self, *_: Any, **__: Any) -> None:
        while self.previous_handlers:
            signal.signal(*self.previous_handlers.popitem())

    on_exception = teardown

    def raise_pending_signal(self) -> None:
        """Deliver a signal that was deferred during training to its original handler."""
        self.teardown()
        if signum := self.pending_signal:
            self.pending_signal = 0
            signal.raise_signal(signum)
            raise KeyboardInterrupt from None  # the handler did not end the process

    def _record_signal(self, signum: int, frame: object) -> None:
        if signum == self.pending_signal == signal.SIGINT:  # a second Ctrl-C stops without saving
            raise TrainingInterrupt
        self.pending_signal = signum

    def on_train_batch_start(self, trainer: Trainer, model: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches:
            return  # checkpoints do not store accumulated gradients
        is_multi_gpu = trainer.world_size > 1 and model.device.type != "cpu"
        if is_multi_gpu and trainer.global_step % GPU_POLL_INTERVAL:
            return
        is_save_due = time.monotonic() - self.checkpoints.last_save_time > self.save_interval_seconds
        signum, should_save = _reduce_flags(trainer, [self.pending_signal, int(is_save_due)])
        if signum or should_save:
            self.is_between_steps = True
            self.checkpoints.save_checkpoint(trainer, "last.ckpt")
            self.is_between_steps = False
        self._stop_for_signal(trainer, signum)

    def on_train_end(self, trainer: Trainer, model: LightningModule) -> None:
        """Stop for a signal that arrived in the last step, after which last.ckpt was saved."""
        self._stop_for_signal(trainer, *_reduce_flags(trainer, [self.pending_signal]))

    def _stop_for_signal(self, trainer: Trainer, signum: int) -> None:
        if signum:
            self.pending_signal = signum
            log_info("Stopped", f"by {signal.Signals(signum).name} after step {trainer.global_step:,}")
            if self.checkpoints.run_directory:
                log_info("Resume", self.checkpoints.resume_command)
            raise TrainingInterrupt

    def on_save_checkpoint(self, trainer: Trainer, model: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.is_between_steps:  # Lightning has already counted the batch that is about to start
            progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            for counter in (progress["total"], progress["current"]):
                counter["ready"] = counter["started"]
            progress["is_last_batch"] = False
