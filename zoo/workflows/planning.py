"""Choosing the rung of a recipe's ladder and the length of the run, from the data, the device and the time limit."""

import math
from collections import defaultdict
from dataclasses import asdict, replace

import torch

from zoo.config.ladder import Rung, apply_rung, get_user_settings, read_ladder
from zoo.config.resolver import ResolvedConfig
from zoo.data import ZooDataModule
from zoo.errors import ZooError
from zoo.models import ZooModule
from zoo.models.cost import BatchTimer, RunCost
from zoo.training import Trainer
from zoo.training.distributed.cluster import compute_on_rank_zero, is_self_launching
from zoo.training.plan import EXIT_SECONDS, TARGET_TIME_FRACTION, StepSchedule, TrainingPlan
from zoo.utils import log
from zoo.utils.clock import read_clock
from zoo.utils.formatting import format_count, format_duration, format_list
from zoo.utils.hardware import retain_freed_memory
from zoo.utils.options import get_options
from zoo.utils.out_of_memory import is_out_of_memory
from zoo.workflows.data_cache import PreparedDataCache
from zoo.workflows.drift_reference import add_reference_cost
from zoo.workflows.ladder_search import RungEstimate, search_ladder

DEFAULT_EPOCH_FACTORS = (0.05, 4.0)  # the fewest and the most epochs without a ladder, relative to the default
BUILD_SECONDS = 0.5  # to parse the chosen settings and create the run directory
REFUSAL_MARGIN = 1.2  # so that the suggested limit is accepted despite timing noise


class Planner:
    """Plans one new run. It keeps the data that it prepares, and logs only the messages about the data that is used."""

    def __init__(self, config: ResolvedConfig, start_time: float) -> None:
        self.config, self.start_time = config, start_time
        self.rungs = read_ladder(config)
        self.data_cache = PreparedDataCache()
        self.messages: dict[str, list[tuple[int, str, str]]] = defaultdict(list)  # by the key of the data

    def plan_run(self, minutes: float | None) -> tuple[ResolvedConfig, TrainingPlan | None]:
        """Return the configuration to train with and, for a new run with a time limit, its plan."""
        config = self.config
        if minutes is not None and not 0 < minutes < math.inf:
            raise ZooError(f"`minutes` must be a number above 0, not {minutes}.")
        if config.checkpoint:
            if minutes not in (None, (config.cli.config.trainer.plan or {}).get("minutes")):
                raise ZooError("A resumed run follows its stored plan, so `minutes` cannot change. Remove it.")
            return config, None
        if minutes is None:
            return apply_rung(config, self._select_gpu_settings() if is_on_cuda(config) else {}), None
        trainer = config.build_trainer(parallel=True)
        stored = compute_on_rank_zero(trainer, lambda: asdict(self._create_plan(minutes, trainer)))
        plan = TrainingPlan(**stored | {"cost": RunCost(**stored["cost"])})
        schedule = plan.step_count and asdict(StepSchedule(minutes, [[0, plan.step_count]]))
        return apply_rung(config, plan.settings, {"trainer.plan": schedule}), plan

    def build_modules(self, config: ResolvedConfig) -> tuple[ZooModule, ZooDataModule]:
        """Return a new model and its prepared data, and log the messages that were withheld about that data."""
        model, data = config.build_modules()
        for message in self.messages.pop(self.data_cache.prepare_data(model, data), []):
            log.current_handler.get()(*message)
        return model, data

    def _select_gpu_settings(self) -> dict:
        """Return the settings of the rung for a GPU, or of the largest one below it that suits the data's size."""
        gpu_index = next((index for index, rung in enumerate(self.rungs) if rung.gpu), None)
        model_options = {name for name in get_user_settings(self.config) if name.startswith("model.")}
        # A user who sets the architecture has the recipe's other sizes in mind.
        if gpu_index is None or model_options - {f"model.{name}" for name in get_options(ZooModule)}:
            return {}
        sample_count = len(self._prepare_silently(self.config)[1].datasets["train"])
        rungs = [rung for rung in self.rungs[: gpu_index + 1] if rung.cost > 1 and rung.min_samples <= sample_count]
        if not (rungs and rungs[-1].epochs_per_10k):
            return {}
        settings = rungs[-1].settings | {"model.epochs_per_10k": rungs[-1].epochs_per_10k[0]}
        log.log_info("Plan", f"for a GPU: {self._format_settings(settings)}")
        return settings

    def _create_plan(self, minutes: float, trainer: Trainer) -> TrainingPlan:
        """Return the largest rung that trains properly within `minutes`, with as many steps as fit.

        Raises:
            ZooError: If even the smallest rung does not fit.
        """
        launches_processes = trainer.world_size > 1 and is_self_launching(trainer.strategy)
        launch_seconds = read_clock() - self.start_time if launches_processes else 0  # they repeat the start-up
        deadline = self.start_time + 60 * minutes * TARGET_TIME_FRACTION - EXIT_SECONDS - launch_seconds
        estimate, reason = self._search_ladder(deadline)
        remaining_seconds = deadline - read_clock()
        if estimate.min_seconds > remaining_seconds:
            needed_seconds = 60 * minutes + (estimate.min_seconds - remaining_seconds) / TARGET_TIME_FRACTION
            suggested_minutes = math.ceil(10 * REFUSAL_MARGIN * needed_seconds / 60) / 10
            raise ZooError(
                f"`minutes={minutes:g}` is too short. With this data, hardware and settings, the smallest model needs "
                f"about {format_duration(needed_seconds)}. Use `minutes={suggested_minutes:g}` or more."
            )
        epoch_count = estimate.fit_epoch_count(remaining_seconds)
        steps_per_epoch = math.ceil(estimate.batches_per_epoch / trainer.accumulate_grad_batches)
        step_count, max_step_count = (
            math.ceil(count * steps_per_epoch) for count in (epoch_count, estimate.max_epochs)
        )
        end_seconds = read_clock() - self.start_time + launch_seconds + estimate.compute_seconds(epoch_count)
        log.log_info(
            "Plan",
            f"about {format_duration(end_seconds)} of {format_duration(60 * minutes)}: "
            f"{epoch_count:.3g} epoch{'s' * (epoch_count != 1)} with {self._format_settings(estimate.rung.settings)}",
        )
        plan = TrainingPlan(
            estimate.rung.settings, step_count, max_step_count, estimate.cost, estimate.fit_count, reason
        )
        if self._has_fixed_length(trainer):
            return replace(plan, step_count=None, ceiling_reason=f"the settings fix the number of steps, and {reason}")
        return plan

    def _search_ladder(self, deadline: float) -> tuple[RungEstimate, str]:
        """Return the largest rung that fits, or else the smallest, and the reason against a larger one."""
        own_rung = min(self.rungs, key=lambda rung: abs(math.log(rung.cost)))
        own_estimate = self._estimate_rung(own_rung)
        rungs = [rung for rung in self.rungs if rung is own_rung or rung.min_samples <= own_estimate.sample_count]
        best, larger_seconds = search_ladder(rungs, own_estimate, self._try_estimate_rung, deadline)
        if larger_seconds:
            return best, f"the next larger model needs about {format_duration(larger_seconds)} to train"
        return best, f"no larger model suits these settings and {format_count(best.sample_count, 'training sample')}"

    def _try_estimate_rung(self, rung: Rung) -> RungEstimate | None:
        """Return None if the rung cannot be downloaded, conflicts with the user's settings, or exhausts the memory."""
        try:
            return self._estimate_rung(rung)
        except Exception as error:
            if not (isinstance(error, ZooError) or is_out_of_memory(error)):
                raise
            log.log_info("Skipped", f"{self._format_settings(rung.settings)}: {str(error).partition('\n')[0]}")
            return None

    def _estimate_rung(self, rung: Rung) -> RungEstimate:
        config = apply_rung(self.config, rung.settings)
        model, data = self._prepare_silently(config)
        trainer = config.build_trainer(parallel=True)
        with log.redirect_logs(log.discard_message), retain_freed_memory():
            _build_on_device(trainer, model, data)
            cost = add_reference_cost(model.estimate_cost(timer := BatchTimer(model)), timer)
        batch_count, sample_count = trainer.count_training_batches(data), len(data.datasets["train"])
        if self._has_fixed_length(trainer):
            limits = [trainer.max_steps * trainer.accumulate_grad_batches / batch_count, trainer.max_epochs or -1]
            default_epochs = model.compute_epoch_count(sample_count)
            min_epochs = max_epochs = min((limit for limit in limits if limit > 0), default=default_epochs)
        else:
            epochs_per_10k = model.hparams["epochs_per_10k"] or model.preferred_epochs
            epoch_range = rung.epochs_per_10k or [factor * epochs_per_10k for factor in DEFAULT_EPOCH_FACTORS]
            min_epochs, max_epochs = (model.scale_epoch_count(value, sample_count) for value in epoch_range)
            min_epochs, max_epochs = max(min_epochs, 1 / batch_count), max(max_epochs, 1)
        cost = replace(cost, setup_seconds=cost.setup_seconds + BUILD_SECONDS)
        fit_count = 1 + len(data.split.backtest_train_sizes)
        return RungEstimate(rung, cost, fit_count, sample_count, batch_count, min_epochs, max_epochs)

    def _has_fixed_length(self, trainer: Trainer) -> bool:
        """Return whether the user set the length of the run, or a scheduler that may depend on it."""
        has_limit = trainer.max_epochs is not None or trainer.max_steps != -1
        has_scheduler = bool(self.config.cli.config.get("lr_scheduler"))
        return has_limit or has_scheduler or "model.epochs_per_10k" in get_user_settings(self.config)

    def _prepare_silently(self, config: ResolvedConfig) -> tuple[ZooModule, ZooDataModule]:
        """Return a new model and its prepared data, and withhold the messages until that data is used."""
        model, data = config.build_modules()
        with log.withhold_logs() as messages:
            key = self.data_cache.prepare_data(model, data)
        self.messages[key] = self.messages[key] or messages
        return model, data

    def _format_settings(self, settings: dict) -> str:
        user_settings = get_user_settings(self.config)
        items = [f"{name}={value}" for name, value in settings.items() if name not in user_settings]
        return format_list(items, limit=len(items)) or "the recipe's own settings"


def is_on_cuda(config: ResolvedConfig) -> bool:
    return torch.cuda.is_available() and config.build_trainer(parallel=True).strategy.root_device.type == "cuda"


def _build_on_device(trainer: Trainer, model: ZooModule, data: ZooDataModule) -> None:
    """Build the model's network on the trainer's device, without initializing it from the data."""
    model.trainer = data.trainer = trainer
    trainer.datamodule = data  # type: ignore[attr-defined]
    model.build_from_spec(data.data_spec)
    trainer.precision_plugin.convert_module(model).to(trainer.strategy.root_device)
    if model.uses_channels_last:
        model.network.to(memory_format=torch.channels_last)
