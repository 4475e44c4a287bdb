"""Validating after the last step of a run, even if no validation is scheduled there."""

from typing import Any

from lightning import Callback, Trainer

from zoo.utils import compat


class LastStepValidation(Callback):
    """Scores the final weights, and keeps a run that ends mid-epoch resumable from that step.

    It must follow the callbacks that set `trainer.should_stop`, such as the timer of `max_time`.
    """

    def __init__(self) -> None:
        self.is_last_step = self.is_stop_deferred = False

    def on_fit_start(self, trainer: Any, model: Any) -> None:
        def should_validate(is_scheduled: bool) -> bool:
            trainer.is_unscheduled_validation = self.is_last_step and not is_scheduled
            return is_scheduled or (self.is_last_step and trainer.enable_validation)

        self.is_last_step = False
        compat.override_validation_schedule(trainer, should_validate)

    def on_train_batch_end(self, trainer: Trainer, model: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        should_stop = trainer.should_stop or self.is_stop_deferred
        # Checkpoints store no accumulated gradients, so a stop waits for the optimizer step.
        self.is_stop_deferred = should_stop and compat.is_accumulating(trainer)
        trainer.should_stop = should_stop and not self.is_stop_deferred
        self.is_last_step = (
            trainer.global_step == trainer.max_steps
            or (trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs)
            or (trainer.should_stop and compat.can_stop_early(trainer))
        )

    def on_save_checkpoint(self, trainer: Trainer, model: Any, checkpoint: dict[str, Any]) -> None:
        """Correct Lightning's epoch counter, which counts an unfinished epoch as processed."""
        loop = checkpoint["loops"]["fit_loop"]
        batches, epochs = loop["epoch_loop.batch_progress"], loop["epoch_progress"]
        is_mid_epoch = batches["current"]["completed"] < trainer.num_training_batches
        if is_mid_epoch and not batches["is_last_batch"]:
            for counter in (epochs["total"], epochs["current"]):
                counter["processed"] = counter["completed"]
