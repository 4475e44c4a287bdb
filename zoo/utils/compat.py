"""All uses of other libraries' private APIs. They are the reason for the upper version bounds in pyproject.toml."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

BatchNorm = torch.nn.modules.batchnorm._BatchNorm

# torch


def cpu_has_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions and oneDNN may use them."""
    has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def copy_tensors(destinations: list[Any], sources: list[Any]) -> None:
    """Copy each of `sources` to its destination, with one kernel for many tensors."""
    torch._foreach_copy_(destinations, sources)


def stop_workers(iterator: Any) -> None:
    """Shut down the worker processes of a DataLoader iterator."""
    iterator._shutdown_workers()


def trace_recurrent_layers_as_loops(stack: ExitStack) -> None:
    """Make torch.export trace LSTM and GRU layers as while loops, not unrolled, until `stack` closes."""
    from torch.export import _patches

    stack.enter_context(_patches.register_lstm_while_loop_decomposition())
    stack.enter_context(_patches.register_gru_while_loop_decomposition())
    for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        operator._dispatch_cache.clear()  # it may hold the unrolled decomposition from an earlier trace


# Lightning


def get_attached_trainer(module: Any) -> Any:
    """Return the module's trainer, or None where the public `trainer` property would raise."""
    return module._trainer


def disable_lightning_recovery(trainer: Any) -> None:
    """Disable Lightning's signal handlers, which can hang, and its SLURM auto-resume from any hpc_ckpt_* file."""
    connector_class = type(trainer._checkpoint_connector)
    trainer._checkpoint_connector = type("NoAutoResume", (connector_class,), {"_hpc_resume_path": None})(trainer)
    trainer._signal_connector.register_signal_handlers = lambda: None
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def resume_by_epochs(trainer: Any) -> None:
    """Resume at the next epoch even with `max_steps`, where Lightning would count a finished epoch twice."""
    trainer.fit_loop._iteration_based_training = lambda: False


def override_validation_schedule(trainer: Any, should_validate: Callable[[bool], bool]) -> None:
    """Validate after a batch if `should_validate(is_scheduled)`. A stop request does not count as scheduled."""
    loop = trainer.fit_loop.epoch_loop

    def check_schedule(data_fetcher: Any) -> bool:
        should_stop, trainer.should_stop = trainer.should_stop, False
        is_scheduled = type(loop)._should_check_val_fx(loop, data_fetcher)
        trainer.should_stop = should_stop
        return should_validate(is_scheduled)

    loop._should_check_val_fx = check_schedule


def override_training_step(trainer: Any, run_step: Callable[[Any, int], torch.Tensor | None]) -> None:
    """Call `run_step(batch, batch_idx)` in place of `training_step`, the backward pass and the optimizer step.

    It returns the loss, or None to leave that batch to Lightning.
    """
    loop, model = trainer.fit_loop.epoch_loop.automatic_optimization, trainer.lightning_module

    def run(optimizer: Any, batch_idx: int, kwargs: dict[str, Any]) -> dict[str, Any]:
        _set_hook_name(model, "training_step")
        loss = run_step(kwargs["batch"], batch_idx)
        _set_hook_name(model, None)
        return type(loop).run(loop, optimizer, batch_idx, kwargs) if loss is None else {"loss": loss}

    loop.run = run


def _set_hook_name(model: Any, name: str | None) -> None:
    """Set the name that `model.log` requires, without the cost of `Module.__setattr__`."""
    vars(model)["_current_fx_name"] = name


def skip_batch_hooks(trainer: Any) -> None:
    """Run each training batch without Lightning's hook dispatch, which takes longer than a small captured step.

    Callbacks, schedulers, logging and the progress counters work as before. The profiler, the batch transfer hooks,
    and the `on_train_batch_*` hooks of the model and the strategy are skipped.
    """
    loop, model, logging = trainer.fit_loop.epoch_loop, trainer.lightning_module, trainer._logger_connector

    def advance(data_fetcher: Any) -> None:
        if loop.restarting:  # a resumed run may have to finish a validation first
            type(loop).advance(loop, data_fetcher)
            return
        loop.val_loop.restarting = False
        batch, batch_idx, progress = next(data_fetcher)[0].to(model.device), loop.batch_idx + 1, loop.batch_progress
        progress.is_last_batch = data_fetcher.done
        progress.increment_ready()
        logging.on_batch_start(batch)
        _set_hook_name(model, "on_train_batch_start")
        for callback in trainer.callbacks:
            callback.on_train_batch_start(trainer, model, batch, batch_idx)
        progress.increment_started()
        kwargs = {"batch": batch, "batch_idx": batch_idx}
        outputs = loop.automatic_optimization.run(trainer.optimizers[0], batch_idx, kwargs)
        progress.increment_processed()
        loop.update_lr_schedulers("step", update_plateau_schedulers=False)
        if loop._num_ready_batches_reached():
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        _set_hook_name(model, "on_train_batch_end")
        for callback in trainer.callbacks:
            callback.on_train_batch_end(trainer, model, outputs, batch, batch_idx)
        _set_hook_name(model, None)
        logging.on_batch_end()
        progress.increment_completed()
        logging.update_train_step_metrics()

    loop.advance = advance


def restore_training_step(trainer: Any) -> None:
    """Undo `override_training_step` and `skip_batch_hooks`, if they were called."""
    vars(trainer.fit_loop.epoch_loop).pop("advance", None)
    vars(trainer.fit_loop.epoch_loop.automatic_optimization).pop("run", None)


@contextmanager
def track_optimizer_step(trainer: Any) -> Iterator[None]:
    """Count an optimizer step in the training progress. `global_step` increases on exit."""
    progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step
    progress.increment_ready()
    yield
    progress.increment_completed()


def is_accumulating(trainer: Any) -> bool:
    """Return whether the current batch only accumulates gradients, with no optimizer step."""
    return trainer.fit_loop._should_accumulate()


def can_stop_early(trainer: Any) -> bool:
    """Return whether `min_epochs` and `min_steps` are reached."""
    return trainer.fit_loop._can_stop_early


def get_layer_sync(strategy: Any) -> Any:
    """Return the strategy's SyncBatchNorm plugin, or None without `sync_batchnorm`."""
    return getattr(strategy, "_layer_sync", None)


def allow_unused_parameters(strategy: Any) -> None:
    """Set `find_unused_parameters` if `strategy` is DDP."""
    if hasattr(strategy, "_ddp_kwargs"):
        strategy._ddp_kwargs["find_unused_parameters"] = True


def shard_over_all_processes(strategy: Any) -> None:
    """Make a ModelParallelStrategy purely data-parallel."""
    strategy._data_parallel_size = strategy.world_size


def get_averaged_model(callback: Any) -> Any:
    """Return the averaged model of a weight averaging callback."""
    return callback._average_model


def get_swa_option(callback: Any, name: str) -> Any:
    """Return the constructor argument `name` of a StochasticWeightAveraging callback."""
    return getattr(callback, f"_{name}")


class SkipSrunValidationMixin:
    """Lets a SLURMEnvironment accept `--ntasks` without `--ntasks-per-node`."""

    @staticmethod
    def _validate_srun_variables() -> None:
        pass


# torchmetrics


def disable_metric_sync(metric: Any) -> None:
    """Make an existing metric compute from its own state, without gathering that of other processes."""
    metric.sync_on_compute = metric._to_sync = False


# Optuna


def reopen_trial(study: Any, trial: Any) -> Any:
    """Return a writable trial for a running `FrozenTrial`."""
    from optuna import Trial

    return Trial(study, trial._trial_id)


# jsonargparse


def get_option_strings(parser: Any) -> list[str]:
    """Return all flags that `parser` accepts."""
    return list(parser._option_string_actions)


# sacreBLEU: the two steps of `corpus_score`, separated for bootstrapping


def extract_corpus_statistics(metric: Any, hypotheses: list[str], references: list[str]) -> list:
    """Return the sufficient statistics of each sentence."""
    return metric._extract_corpus_statistics(hypotheses, [references])


def compute_corpus_score(metric: Any, totals: list[int]) -> float:
    """Return the corpus score for the summed sentence statistics."""
    return metric._compute_score_from_stats(totals).score
