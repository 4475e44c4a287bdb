"""Logging the training loss, and detecting divergence, without a device synchronization in every step."""

import math
from typing import Any

import torch
from torch import Tensor

from zoo.errors import ZooError


class DivergenceError(ZooError):
    """The loss or the weights became NaN or infinite."""


def build_divergence_error(subject: str, step: int) -> DivergenceError:
    """Return the error for `subject`, such as "The loss", which diverged at `step`."""
    return DivergenceError(
        f"{subject} became NaN or infinite at step {step:,}. No checkpoint was overwritten after that step.\n"
        "The learning rate is probably too high: lower `optimizer.lr`, or add "
        "`trainer.gradient_clip_val=1`. With 16-bit precision, also try `trainer.precision=32`."
    )


def is_logging_step(trainer: Any) -> bool:
    """Return whether the current step is a multiple of `log_every_n_steps`, or the last of its epoch."""
    interval = trainer.log_every_n_steps
    return trainer.is_last_batch or bool(interval and (trainer.global_step + 1) % interval == 0)


class LossLogger:
    """Buffers losses on the device. Lightning's `log` costs as much as a small network's step, and synchronizes."""

    def __init__(self) -> None:
        self.losses: list[Tensor] = []
        self.latest_loss: float | None = None

    def record_loss(self, model: Any, loss: Tensor, batch_idx: int) -> None:
        """Buffer `loss`. At a logging step, log the mean of the buffer, or raise if it is not finite."""
        trainer = model.trainer
        self.losses.append(loss.detach())
        is_optimizer_step = trainer.is_last_batch or (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        if not (is_optimizer_step and is_logging_step(trainer)):
            return
        losses = trainer.strategy.reduce(torch.stack(self.losses).float())  # so that all processes raise together
        self.losses = []
        if not math.isfinite(mean := losses.mean().item()):
            later_batch_count = len(losses) - 1 - int(losses.isfinite().int().argmin())
            first_bad_step = model.global_step + 1 - later_batch_count // trainer.accumulate_grad_batches
            raise build_divergence_error("The loss", first_bad_step)
        self.latest_loss = mean
        model.log("train_loss", mean, logger=False, prog_bar=True)  # for callbacks
        lr = trainer.optimizers[0].param_groups[0]["lr"]
        for logger in trainer.loggers:
            logger.log_metrics({"train_loss": mean, "lr": lr, "epoch": model.current_epoch}, model.global_step)
