"""Saving best.ckpt and last.ckpt, and early stopping."""

import math
import time
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import CheckpointIO

from zoo.artifacts import checkpoints
from zoo.artifacts.run_directories import format_checkpoint_options, is_fold_or_trial
from zoo.models.loss_log import build_divergence_error
from zoo.objectives import BatchOutputs
from zoo.training.csv_logger import ResumableCSVLogger
from zoo.utils.log import log_info


class SafeCheckpointIO(CheckpointIO):
    """Writes checkpoints atomically and only with finite weights, and reads them without running code."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        weights = checkpoint["state_dict"].values()
        if not all(weight.isfinite().all() for weight in weights if weight.is_floating_point()):
            raise build_divergence_error("The weights", checkpoint["global_step"])
        checkpoints.write_checkpoint(checkpoint, path)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return checkpoints.read_checkpoint(path)

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class RunCheckpoints(Checkpoint):
    """Tracks the best value of `monitor`, stops early, and saves best.ckpt and last.ckpt if there is a directory."""

    state_key = "RunCheckpoints"  # stored in checkpoints

    def __init__(self, run_directory: Path | None, config: dict[str, Any], monitor: str, patience: int | None) -> None:
        self.run_directory, self.config = run_directory, config
        self.monitor, self.patience = monitor, patience
        self.best: dict[str, float] = {}  # all validation scores of the best weights
        self.best_epoch = self.best_step = self.validations_since_best = 0
        self.best_outputs: BatchOutputs = {}
        self.saves_last = True
        self.last_save_time = time.monotonic()
        self.resume_command = "zoo fit " + format_checkpoint_options(self.last_model_path, config)
        if run_directory and is_fold_or_trial(run_directory):
            self.resume_command = "Run the same command again."

    # Lightning reads these two properties for `ckpt_path="best"` and `ckpt_path="last"`.

    @property
    def best_model_path(self) -> str:
        return str(self.run_directory / "checkpoints" / "best.ckpt") if self.run_directory else ""

    @property
    def last_model_path(self) -> str:
        return str(self.run_directory / "checkpoints" / "last.ckpt") if self.run_directory else ""

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("best", "best_epoch", "best_step", "validations_since_best")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for key in self.state_dict():
            setattr(self, key, state_dict[key])

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        # A run that resumes another directory's checkpoint does not have that run's best weights.
        ckpt_path = Path(trainer.ckpt_path or "").absolute()
        is_external = self.run_directory is not None and not ckpt_path.is_relative_to(self.run_directory.absolute())
        if trainer.strategy.broadcast(is_external) and self.best_step != trainer.global_step:
            self.best, self.validations_since_best = {}, 0
        self._check_early_stopping(trainer)  # a resumed run may have stopped already

    def on_save_checkpoint(self, trainer: Trainer, model: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["zoo"] = {"config": self.config}

    def on_validation_end(self, trainer: Any, model: Any) -> None:
        if trainer.sanity_checking and not model.is_prefitted:
            return
        if not math.isfinite(model.scores["loss"]):
            raise build_divergence_error("The validation loss", trainer.global_step)
        metric = model.resolve_metric_name(self.monitor)
        score, best_score = model.scores[metric], self.best.get(metric, math.nan)
        gain = best_score - score if model.objective.is_lower_better(metric) else score - best_score
        if gain == 0 and self.best_step == 0:  # a tie is no reason to replace a linear probe
            gain = min(0, self.best["loss"] - model.scores["loss"])
        increment = 0 if trainer.is_unscheduled_validation else 1
        self.validations_since_best = self.validations_since_best + increment if gain <= 0 else 0
        if gain >= 0 or math.isnan(best_score):  # on a tie, the later weights win
            self.best, self.best_outputs = model.scores, model.batch_outputs
            self.best_epoch = 0 if trainer.sanity_checking else trainer.current_epoch + 1
            self.best_step = trainer.global_step
            self.save_checkpoint(trainer, "best.ckpt")
        self._check_early_stopping(trainer)

    def _check_early_stopping(self, trainer: Trainer) -> None:
        if self.patience and self.validations_since_best >= self.patience:
            trainer.should_stop = True
            log_info("Stopping", f"early: {self.monitor} has not improved in {self.patience} validations")

    def on_train_epoch_end(self, trainer: Trainer, model: Any) -> None:
        if not self.best:  # without a validation score, the latest weights count as the best
            self.save_checkpoint(trainer, "best.ckpt")
        self.save_checkpoint(trainer, "last.ckpt")

    def on_train_end(self, trainer: Trainer, model: Any) -> None:
        if trainer.global_step == 0:  # a prefitted model needed no training step
            self.on_train_epoch_end(trainer, model)

    def save_checkpoint(self, trainer: Trainer, filename: str) -> None:
        """Write metrics.csv and the checkpoint `filename`, which is "best.ckpt" or "last.ckpt"."""
        if filename == "last.ckpt":
            self.last_save_time = time.monotonic()
        if self.run_directory is None or (filename == "last.ckpt" and not self.saves_last):
            return
        for logger in trainer.loggers:
            if isinstance(logger, ResumableCSVLogger):
                logger.flush_rows()
        trainer.save_checkpoint(self.run_directory / "checkpoints" / filename, weights_only=False)
