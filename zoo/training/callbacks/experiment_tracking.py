"""Support for loggers that the user chooses, such as MLflow's or W&B's."""

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger

from zoo.artifacts.run_directories import flatten_config
from zoo.training.callbacks.checkpointing import RunCheckpoints


class ExperimentTracker(Callback):
    """Logs the run's full config at the start, and the best validation scores at the end."""

    def __init__(self, loggers: list[Logger], checkpoints: RunCheckpoints) -> None:
        self.loggers, self.checkpoints = loggers, checkpoints

    def on_fit_start(self, trainer: Trainer, model: LightningModule) -> None:
        for logger in self.loggers:
            logger.log_hyperparams(flatten_config(self.checkpoints.config))

    def on_train_end(self, trainer: Trainer, model: LightningModule) -> None:
        scores = {f"best_val_{name}": score for name, score in self.checkpoints.best.items()}
        for logger in self.loggers:
            logger.log_metrics(scores, trainer.global_step)
