"""A run's console output: one progress bar, the validation scores, and the summary before training."""

import math
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from torch.optim.lr_scheduler import ReduceLROnPlateau

from zoo.utils.console import ProgressReporter
from zoo.utils.formatting import format_count, format_number, format_path
from zoo.utils.log import log_info

MAX_EPOCH_LINES = 12


class RunProgressBar(ProgressBar):
    """One progress bar over all epochs, in place of Lightning's bar per epoch."""

    def __init__(self) -> None:
        super().__init__()
        self.bar: ProgressReporter | None = None
        self.last_logged_epoch = 0
        self.is_enabled = True

    def enable(self) -> None:
        self.is_enabled = True

    def disable(self) -> None:
        self.is_enabled = False

    def _open_bar(self, topic: str, total: float, completed: int = 0) -> None:
        if self.is_enabled:
            self.bar = ProgressReporter(topic, int(total) if math.isfinite(total) else None, completed)

    def _close_bar(self, *_: Any, **__: Any) -> None:
        if self.bar:
            self.bar.close()
        self.bar = None

    def _advance_evaluation_bar(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self.bar and trainer.state.fn != "fit":
            self.bar.advance()

    def on_train_start(self, trainer: Any, model: Any) -> None:
        position = round(trainer.to_initial_step(trainer.global_step))
        self._open_bar("Training", trainer.estimated_stepping_batches, position)

    def on_train_batch_end(self, trainer: Any, model: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        loss = model.loss_logger.latest_loss  # reading the current loss would synchronize with the GPU
        postfix = "" if loss is None else f"epoch {trainer.current_epoch + 1}, loss {format_number(loss)}"
        if self.bar:
            self.bar.update(round(trainer.to_initial_step(trainer.global_step)), postfix)

    def on_validation_start(self, trainer: Trainer, model: Any) -> None:
        if trainer.state.fn != "fit":
            self._open_bar("Scoring", trainer.num_val_batches[0])

    def on_validation_end(self, trainer: Trainer, model: Any) -> None:
        epoch, epoch_count = trainer.current_epoch + 1, trainer.max_epochs or -1
        if trainer.state.fn != "fit":
            self._close_bar()
        elif self.bar and (epoch == epoch_count or epoch - self.last_logged_epoch >= epoch_count // MAX_EPOCH_LINES):
            self.last_logged_epoch = epoch
            names = dict.fromkeys([model.objective.metric_names[0], "loss"])
            log_info(f"Epoch {epoch}", ", ".join(f"val_{name} {format_number(model.scores[name])}" for name in names))

    def on_test_start(self, trainer: Trainer, model: Any) -> None:
        self._open_bar("Scoring", trainer.num_test_batches[0])

    on_validation_batch_end = on_test_batch_end = _advance_evaluation_bar
    on_train_end = on_test_end = on_exception = _close_bar


class PlanSummary(Callback):
    """Logs the model size, the hardware, the length of the run, the optimizer and the run directory."""

    def __init__(self, monitor: str, run_directory: Path | None) -> None:
        self.monitor, self.run_directory = monitor, run_directory

    def on_fit_start(self, trainer: Any, model: Any) -> None:
        total_count = model.to_trained_model().parameter_count
        trainable_count = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        trainable = "" if trainable_count == total_count else f", {trainable_count:,} trainable"
        log_info("Model", f"{type(model).__name__}, {total_count:,} parameters{trainable}")
        log_info("Hardware", trainer.format_hardware() + (", channels-last" if model.uses_channels_last else ""))
        token_count = model.data.get_batch_tokens()
        batch_size = f"{token_count:,} tokens" if token_count else f"{model.data.batch_size:,}"
        length = format_count(trainer.max_epochs, "epoch")
        if trainer.max_steps != -1:
            length = format_count(trainer.estimated_stepping_batches, "step")
        log_info("Plan", f"{length} in batches of {batch_size}, {_format_optimizer(trainer, model)}")
        if self.run_directory:
            selection = f"the best {self.monitor}" if model.has_validation else "the last epoch"
            log_info("Run", f"{format_path(self.run_directory)}, where best.ckpt will hold {selection}")


def _format_optimizer(trainer: Trainer, model: Any) -> str:
    optimizer, config = trainer.optimizers[0], trainer.lr_scheduler_configs[0]
    schedule = "warm-up and decay"
    if model.scheduler_factory:
        interval = "validation" if isinstance(config.scheduler, ReduceLROnPlateau) else config.interval
        schedule = f"{type(config.scheduler).__name__} after each {interval}"
    return f"{type(optimizer).__name__} at learning rate {optimizer.defaults['lr']:g} with {schedule}"
