"""Lightning's Trainer, with zoo's defaults and a run directory."""

import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.loggers import TensorBoardLogger

from zoo.artifacts import checkpoints, run_directories
from zoo.data import ZooDataModule
from zoo.errors import ZooError
from zoo.models import ZooModule
from zoo.models.validation_scheduler import ValidationScheduler
from zoo.objectives.custom_loss import CUSTOM_LOSS_SCORE
from zoo.training.callbacks.checkpointing import RunCheckpoints
from zoo.training.callbacks.experiment_tracking import ExperimentTracker
from zoo.training.callbacks.interruptions import InterruptHandler
from zoo.training.callbacks.last_step import LastStepValidation
from zoo.training.callbacks.progress import PlanSummary
from zoo.training.callbacks.tensorboard import TensorBoardCallback
from zoo.training.callbacks.time_limit import PlannedLength
from zoo.training.callbacks.weight_averaging import adapt_averaging_callbacks
from zoo.training.csv_logger import ResumableCSVLogger
from zoo.training.defaults import apply_trainer_defaults, configure_strategy
from zoo.training.distributed.cluster import reset_slurm_rank
from zoo.training.distributed.fsdp import ShardedStrategy
from zoo.training.plan import StepSchedule
from zoo.utils import compat
from zoo.utils.files import atomic_write
from zoo.utils.hardware import disable_nvml_check, retain_freed_memory


class Trainer(lightning.Trainer):
    """Lightning's Trainer, which also selects the precision and the number of epochs, and writes a run directory.

    Example:
        >>> trainer = Trainer(monitor="val_loss", patience=3)
        >>> trainer.fit(zoo.models.TinyCNN(), zoo.data.MNISTDataModule())
        >>> model = zoo.load(trainer.checkpoint_callback.best_model_path)
    """

    def __init__(
        self,
        *,
        monitor: str | None = None,
        patience: int | None = None,
        checkpoint_minutes: float = 5.0,
        log_graph: bool = False,
        log_histograms: bool = False,
        plan: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """
        Args:
            monitor: The validation metric that selects best.ckpt, such as val_loss. By default the task's main
                metric, or val_loss for tabular and bilstm.
            patience: Stop early after this many validations without an improvement in the monitored metric.
            checkpoint_minutes: The maximum time between two saves of last.ckpt.
            log_graph: Log the network's graph to TensorBoard.
            log_histograms: Log histograms of the weights and gradients to TensorBoard after each epoch.
            plan: The numbers of steps that `zoo fit --minutes` chose and wrote to config.yaml. max_epochs and max_steps
                override it.

        Raises:
            ZooError: If the strategy is not supported, or does not work with another option.
        """
        self.monitor, self.patience, self.checkpoint_minutes = monitor, patience, checkpoint_minutes
        self.log_graph, self.log_histograms = log_graph, log_histograms
        self.requested_options = dict(options)
        self.step_schedule = StepSchedule.from_dict(plan) if plan else None
        apply_trainer_defaults(options)
        if log_graph and options.get("strategy") == "fsdp":
            raise ZooError("`trainer.log_graph` does not work with fsdp.")
        configure_strategy(options)
        options["callbacks"] = adapt_averaging_callbacks(options["callbacks"])
        reset_slurm_rank()
        super().__init__(**options)
        disable_nvml_check()
        compat.disable_lightning_recovery(self)  # `InterruptHandler` handles signals
        compat.resume_by_epochs(self)
        # These three are set by `prepare_run`.
        self.checkpoints: RunCheckpoints | None = None
        self.interrupt_handler: InterruptHandler | None = None
        self.uses_default_epochs = False
        self.is_unscheduled_validation = False  # whether it runs only because this is the last step

    def fit(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: Any = None,
        weights_only: bool | None = None,
    ) -> None:
        """Train as Lightning's `fit` does. A zoo model with a zoo data module also gets a run directory."""
        data = datamodule or train_dataloaders
        if not self.checkpoints and isinstance(model, ZooModule) and isinstance(data, ZooDataModule):
            checkpoint = checkpoints.read_checkpoint(ckpt_path) if ckpt_path else {}
            if checkpoint and model.data_spec is None:
                model.resume_from_checkpoint(checkpoint)
            data.prepare_stage("fit", model)
            config = self._build_config(model, data)
            directory = Path(self.default_root_dir, type(model).__name__.lower())
            self.prepare_run(model, data, config, directory, ckpt_path, checkpoint.get("global_step", 0))
        run_directory = self.checkpoints.run_directory if self.checkpoints and self.is_global_zero else None
        tracking: Any = nullcontext()
        if run_directory and not run_directories.is_fold_or_trial(run_directory):
            tracking = run_directories.track_run(run_directory)
        try:
            with retain_freed_memory(), tracking:
                super().fit(model, train_dataloaders, val_dataloaders, datamodule, ckpt_path, weights_only)
        finally:  # deliver a deferred signal even if training raised, for example to prune a trial
            if self.interrupt_handler:
                self.interrupt_handler.raise_pending_signal()

    def prepare_run(
        self,
        model: ZooModule,
        data: ZooDataModule,
        config: dict[str, Any],
        directory: Path,
        ckpt_path: str | Path | None = None,
        first_step: int = 0,
    ) -> RunCheckpoints:
        """Build the network for the prepared `data`, set the number of epochs, and add the loggers and callbacks.

        If `directory` is a fold's or a trial's, it is the run directory. Otherwise a new version_N is created in it.
        """
        model.build_from_data(data)
        self.uses_default_epochs = self.max_epochs is None and self.max_steps == -1
        if not self.uses_default_epochs:
            self.step_schedule = None
        elif self.step_schedule:
            self.fit_loop.epoch_loop.max_steps = self.step_schedule.get_step_count(first_step)
            self.add_callbacks(PlannedLength(self.step_schedule))
        else:
            self.fit_loop.max_epochs = model.compute_epoch_count(len(data.datasets["train"]))
        monitor = self.monitor or _get_default_monitor(model, data)
        model.resolve_metric_name(monitor)  # raises for an unknown metric
        if self.patience and "val" not in data.datasets:
            raise ZooError("`trainer.patience` needs a validation set, and this run has none.")
        run_directory = None
        if not self.requested_options.get("fast_dev_run"):  # only rank zero writes to the directory
            run_directory = _open_run_directory(directory, config, ckpt_path) if self.is_global_zero else directory
        self.checkpoints = RunCheckpoints(run_directory, config, monitor, self.patience)
        self.add_callbacks(PlanSummary(monitor, run_directory), *model.fit_callbacks)
        if run_directory:
            self._add_loggers(self.checkpoints, run_directory, first_step)
        if self.requested_options.get("enable_checkpointing") is False:
            self.checkpoints.run_directory = None
        self.interrupt_handler = InterruptHandler(self.checkpoints, self.checkpoint_minutes)
        self.add_callbacks(LastStepValidation(), self.checkpoints, self.interrupt_handler)
        if model.uses_validation_scheduler and monitor == "val_loss" and self._can_skip_validations(model):
            self.add_callbacks(ValidationScheduler(self.checkpoints))
        return self.checkpoints

    def _add_loggers(self, run_checkpoints: RunCheckpoints, run_directory: Path, first_step: int) -> None:
        if self.requested_options.get("logger") in (None, True):
            logger = TensorBoardLogger(run_directory, name="", version="", default_hp_metric=False)
            self.loggers = [logger]
            self.add_callbacks(TensorBoardCallback(logger, run_checkpoints))
        elif self.loggers:
            self.add_callbacks(ExperimentTracker(self.loggers, run_checkpoints))
        if self.loggers:
            self.loggers = [*self.loggers, ResumableCSVLogger(run_directory, first_step)]

    def _can_skip_validations(self, model: ZooModule) -> bool:
        """Return whether the user set no run length, no validation interval, and nothing that reads the scores."""
        intervals = map(self.requested_options.get, ("val_check_interval", "check_val_every_n_epoch"))
        reads_scores = self.patience or model.scheduler_factory or self.requested_options.get("callbacks")
        return self.uses_default_epochs and all(interval in (None, 1) for interval in intervals) and not reads_scores

    def _build_config(self, model: ZooModule, data: ZooDataModule) -> dict[str, Any]:
        """Return the config of a run that was set up in Python, without the trainer options that are objects."""
        options = self.requested_options | {"monitor": self.monitor, "patience": self.patience}
        scalar_options = {name: value for name, value in options.items() if isinstance(value, str | int | float)}
        return {"trainer": scalar_options} | {
            section: {"class_path": checkpoints.get_class_path(type(module)), "init_args": dict(module.hparams)}
            for section, module in (("model", model), ("data", data))
        }

    @property
    def estimated_stepping_batches(self) -> int | float:
        """The number of optimizer steps of the run. For a run with a time limit, that before any revision."""
        step_count = super().estimated_stepping_batches
        return self.step_schedule.initial_step_count if self.step_schedule else step_count

    @property
    def progress(self) -> float:
        """The completed fraction of the run. It is continuous when a time limit revises the number of steps."""
        return self.to_initial_step(self.global_step) / self.estimated_stepping_batches

    def to_initial_step(self, step: int) -> float:
        """Return the position of `step` among the `estimated_stepping_batches`."""
        return self.step_schedule.to_initial_step(step) if self.step_schedule else step

    def count_training_batches(self, data: ZooDataModule) -> int:
        """Return the number of batches per epoch of the prepared `data`, before `fit` has loaded it."""
        batch_count, limit = len(data.train_dataloader()), self.limit_train_batches
        return max(1, min(batch_count, limit) if isinstance(limit, int) else int(batch_count * limit))

    def add_callbacks(self, *callbacks: lightning.Callback) -> None:
        """Append `callbacks`, whose hooks then run after those of the existing ones."""
        self.callbacks.extend(callbacks)  # type: ignore[attr-defined]

    def format_hardware(self) -> str:
        """Return the devices, the strategy and the precision, such as "2 × CPU, ddp, 32-true"."""
        device = self.strategy.root_device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
        strategy = "fsdp, " if isinstance(self.strategy, ShardedStrategy) else "ddp, "
        return f"{self.world_size} × {name}, {strategy if self.world_size > 1 else ''}{self.precision}"


def _get_default_monitor(model: ZooModule, data: ZooDataModule) -> str:
    if model.objective.custom_loss:
        return f"val_{CUSTOM_LOSS_SCORE}"
    # With class balancing, plain accuracy would select the checkpoint that favors the majority classes.
    is_balanced = model.hparams["class_weights"] or data.hparams["balanced"]
    if is_balanced and "balanced_accuracy" in model.objective.metric_names:
        return "val_balanced_accuracy"
    return f"val_{model.preferred_monitor or model.objective.metric_names[0]}"


def _open_run_directory(directory: Path, config: dict[str, Any], ckpt_path: str | Path | None) -> Path:
    """Return the run directory of a resumed last.ckpt, or else a new one, with `config` written to it."""
    # Any other checkpoint starts a new run, so that the original run's later checkpoints are not overwritten.
    run_directory = None
    if ckpt_path and Path(ckpt_path).name == "last.ckpt":
        run_directory = run_directories.find_run_directory(Path(ckpt_path))
    if run_directory is None:
        is_fold_or_trial = run_directories.is_fold_or_trial(directory)
        run_directory = directory if is_fold_or_trial else run_directories.create_run_directory(directory)
        if ckpt_path:  # these weights are the new run's best until training improves on them
            with atomic_write(run_directory / "checkpoints" / "best.ckpt") as temporary_path:
                shutil.copyfile(ckpt_path, temporary_path)
    run_directories.initialize_run(run_directory, config)
    return run_directory
