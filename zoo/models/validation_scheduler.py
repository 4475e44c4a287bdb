"""Skipping validations and stopping early, for runs of many short epochs."""

from typing import Any

from lightning import Callback

from zoo.utils.formatting import format_number
from zoo.utils.log import log_info

MAX_LOSS_RATIO = 1.04  # of val_loss to its best value; learning rate decay can undo a smaller increase


class ValidationScheduler(Callback):
    """Validates at growing intervals, and stops training when the validation loss is clearly above its best value.

    `tracker` is a callback that runs before this one, and has `best` (validation scores) and `best_epoch` (1-based).
    A model whose val_loss would hide overfitting has `stopping_losses`, another validation loss by epoch.
    """

    state_key = "ValidationScheduler"  # stored in checkpoints

    def __init__(self, tracker: Any, verbose: bool = True) -> None:
        self.tracker, self.verbose = tracker, verbose
        self.has_stopped = False

    def state_dict(self) -> dict[str, Any]:
        return {"has_stopped": True} if self.has_stopped else {}  # Lightning warns if a stored callback is absent

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.has_stopped = state_dict["has_stopped"]

    def on_train_start(self, trainer: Any, model: Any) -> None:
        trainer.should_stop |= self.has_stopped  # a resumed run may have stopped already

    def on_train_epoch_start(self, trainer: Any, model: Any) -> None:
        # Validate four times per doubling of the epoch, since the loss on noisy data is lowest early in the run.
        epoch = trainer.current_epoch + 1
        interval = 2 ** max(0, epoch.bit_length() - 3)
        is_due = epoch % interval == 0 or epoch == trainer.max_epochs
        trainer.check_val_every_n_epoch = 1 if is_due else trainer.max_epochs + 1

    def on_validation_end(self, trainer: Any, model: Any) -> None:
        if trainer.state.fn != "fit" or not self.tracker.best:
            return
        epoch = trainer.current_epoch + 1
        losses = getattr(model, "stopping_losses", None)
        name = "the MLPs' val_loss" if losses else "val_loss"
        losses = losses or {self.tracker.best_epoch: self.tracker.best["loss"], epoch: model.scores["loss"]}
        best_epoch = min(losses, key=losses.__getitem__)
        loss, best_loss = losses[max(losses)], losses[best_epoch]
        ratio = loss / max(best_loss, 1e-12)
        if ratio > MAX_LOSS_RATIO and epoch >= 2 * best_epoch + 4:
            trainer.should_stop = self.has_stopped = True
            if self.verbose:
                log_info(
                    "Stopping",
                    f"early at epoch {epoch}: {name}={format_number(loss)} is {ratio - 1:.0%} above the best "
                    f"value, {format_number(best_loss)} at epoch {best_epoch}",
                )
