"""`zoo fit`: train a model, or resume a run."""

from pathlib import Path

from zoo.config.from_checkpoint import validate_resume_config
from zoo.config.resolver import ResolvedConfig
from zoo.data import ZooDataModule
from zoo.data.pipeline import PreparedData
from zoo.errors import ZooError
from zoo.training import Trainer
from zoo.training.callbacks.checkpointing import RunCheckpoints
from zoo.training.callbacks.time_limit import TimeLimit
from zoo.training.distributed.cluster import is_self_launching
from zoo.utils.clock import read_clock
from zoo.utils.formatting import format_path, format_scores
from zoo.utils.hardware import select_device_count
from zoo.utils.log import log_info
from zoo.workflows.backtest import complete_backtest
from zoo.workflows.drift_reference import store_drift_reference
from zoo.workflows.planning import Planner

MIN_USED_TIME_FRACTION = 0.75  # a run that uses less of its time limit says why


def run_fit(
    config: ResolvedConfig, minutes: float | None = None, start_time: float | None = None
) -> tuple[RunCheckpoints, PreparedData]:
    """Train, and return the data and the checkpoint callback, which holds the run directory and the best scores.

    The time limit of `minutes` began at `start_time`, a value of `read_clock`, or else begins now.
    """
    start_time = start_time or read_clock()
    planner = Planner(config, start_time)
    config, plan = planner.plan_run(minutes)
    trainer = config.build_trainer(parallel=True)
    # Prepare the data before the trainer starts, so that invalid input fails in one process and leaves no run.
    model, data = planner.build_modules(config)
    if config.checkpoint:
        if data.split != model.split:
            raise ZooError("A resumed run keeps its split, so `data.val` and `data.test` cannot be added or removed.")
        validate_resume_config(config.checkpoint, config.to_dict())

    trainer = _limit_device_count(config, trainer, data)
    directory = config.get_recipe_directory(trainer, model)
    first_step = config.checkpoint["global_step"] if config.checkpoint else 0
    if plan and plan.step_count:
        trainer.add_callbacks(TimeLimit(plan, start_time))
    checkpoints = trainer.prepare_run(model, data, config.to_dict(model, data), directory, config.ckpt_path, first_step)
    trainer.fit(model, data, ckpt_path=config.ckpt_path)
    checkpoints.run_directory = trainer.strategy.broadcast(checkpoints.run_directory)
    if data.split.backtest and checkpoints.run_directory:
        complete_backtest(config, trainer, model, data)
    if checkpoints.run_directory and trainer.is_global_zero:
        store_drift_reference(checkpoints.run_directory, model, data, trainer.strategy.root_device)

    seconds = read_clock() - start_time
    log_info("Done", f"in {seconds:,.0f} s")
    if plan and minutes and seconds < MIN_USED_TIME_FRACTION * 60 * minutes:
        reason = plan.ceiling_reason
        if trainer.should_stop:
            stop_cause = (
                "training had stopped improving" if trainer.global_step else "the fitted head needs no training"
            )
            reason = f"{stop_cause}, and {reason}"
        log_info("Time", f"more time cannot help, as {reason}")
    if checkpoints.best:
        epoch = f"epoch {checkpoints.best_epoch}" if checkpoints.best_epoch else "before the first step"
        log_info("Best", f"{epoch}, on validation: {format_scores(checkpoints.best)}")
    if Path(checkpoints.best_model_path).is_file():
        log_info("Saved", format_path(checkpoints.best_model_path))
    assert data.prepared_data
    return checkpoints, data.prepared_data


def _limit_device_count(config: ResolvedConfig, trainer: Trainer, data: ZooDataModule) -> Trainer:
    """Return a trainer with only as many devices as the data can use, unless the user chose their number.

    The processes that Lightning launches load the same data, and so compute the same number.
    """
    options = config.cli.config.trainer
    # FSDP is chosen to save memory, for which every additional device helps.
    is_data_parallel = options.strategy == "auto" or str(options.strategy).startswith("ddp")
    is_automatic = options.devices == "auto" and options.num_nodes == 1
    if not (is_automatic and is_data_parallel and is_self_launching(trainer.strategy)):
        return trainer
    sample_count = len(data.datasets["train"])
    batch_size = sample_count // len(data.train_dataloader()) if data.get_batch_tokens() else data.batch_size
    if (device_count := select_device_count(trainer.num_devices, sample_count, batch_size)) == trainer.num_devices:
        return trainer
    log_info(
        "Devices",
        f"{device_count} of {trainer.num_devices}, as more would not help {sample_count:,} samples in batches of "
        f"{batch_size:,}. To use all, set `trainer.devices={trainer.num_devices}`",
    )
    return config.build_trainer(parallel=True, devices=device_count)
