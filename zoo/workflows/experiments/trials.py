"""Training one trial of a search, with shared data and pruning."""

from pathlib import Path
from typing import Any

from lightning import Callback
from optuna import Trial, TrialPruned

from zoo.config.resolver import ResolvedConfig
from zoo.data import ZooDataModule
from zoo.errors import ZooError
from zoo.models import ZooModule
from zoo.training.callbacks.checkpointing import RunCheckpoints
from zoo.utils.log import discard_message, redirect_logs
from zoo.workflows.backtest import run_val_periods
from zoo.workflows.data_cache import PreparedDataCache

PRUNING_STAGES = 5  # trials are compared after each fifth of their steps, however many epochs they have


class TrialRunner:
    """Trains the trials of one process, which share prepared data and the features of frozen backbones."""

    def __init__(self) -> None:
        self.data_cache = PreparedDataCache()
        self.feature_cache: dict[Any, dict] = {}

    def run_trial(self, trial: Trial, config: ResolvedConfig, directory: Path) -> float:
        """Train without logging, store the best scores in `trial`, and return the value to minimize."""
        with redirect_logs(discard_message):
            model, data = self.build_modules(config)
            if data.split.backtest and not data.has_split("val"):  # only the best trial is trained on all rows
                model, checkpoints = run_val_periods(config, data, directory, self.feature_cache)
            else:
                trainer = config.build_trainer(enable_progress_bar=False)
                checkpoints = trainer.prepare_run(model, data, config.to_dict(model, data), directory)
                checkpoints.saves_last = False  # a killed trial restarts from the beginning
                trainer.add_callbacks(PruningCallback(trial, checkpoints))
                trainer.fit(model, data)
        if not checkpoints.best:
            raise ZooError(
                "A trial ended without a validation, so it has no score. `trainer.max_epochs`, "
                "`trainer.max_steps` and `trainer.limit_val_batches` must not be 0."
            )
        trial.set_user_attr("scores", checkpoints.best)
        trial.set_user_attr("metric", model.resolve_metric_name(checkpoints.monitor))
        return _get_objective_value(model, checkpoints)

    def build_modules(self, config: ResolvedConfig) -> tuple[ZooModule, ZooDataModule]:
        """Return a new model and a prepared data module, reusing encoded data that differs only in batching."""
        model, data = config.build_modules()
        model.feature_cache = self.feature_cache
        self.data_cache.prepare_data(model, data)
        if not (data.has_split("val") or "val" in data.split.scored_splits):
            raise ZooError("zoo tune compares trials on a validation set, and this run has none. Give `data.val`")
        return model, data


class PruningCallback(Callback):
    """Reports the best score to Optuna after each stage of training, and stops a trial that Optuna prunes."""

    def __init__(self, trial: Trial, checkpoints: RunCheckpoints) -> None:
        self.trial, self.checkpoints = trial, checkpoints
        self.reported_stage = 0

    def on_validation_end(self, trainer: Any, model: Any) -> None:
        stage = int(PRUNING_STAGES * trainer.global_step / trainer.estimated_stepping_batches)
        if self.reported_stage < stage < PRUNING_STAGES:
            self.reported_stage = stage
            self.trial.report(_get_objective_value(model, self.checkpoints), stage)
            if self.trial.should_prune():
                raise TrialPruned


def _get_objective_value(model: ZooModule, checkpoints: RunCheckpoints) -> float:
    """Return the best value of the monitored metric, negated if higher is better."""
    metric = model.resolve_metric_name(checkpoints.monitor)
    return checkpoints.best[metric] * (1 if model.objective.is_lower_better(metric) else -1)
