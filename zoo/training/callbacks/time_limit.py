"""Keeping a run to its planned number of steps, and revising that number to meet the time limit."""

import math
from dataclasses import asdict, replace
from typing import Any

from lightning import Callback

from zoo.artifacts.run_directories import initialize_run
from zoo.training import plan as limits
from zoo.training.plan import StepSchedule, TrainingPlan
from zoo.utils.clock import read_clock
from zoo.utils.log import log_info

CHECK_COUNT = 25  # per run
MAX_EXTENSION_PROGRESS = 0.7  # later, the learning rate is too low for more steps to help much


class PlannedLength(Callback):
    """Sets the trainer's `max_steps` and `max_epochs` from the schedule, at the steps where it was revised."""

    def __init__(self, schedule: StepSchedule) -> None:
        self.schedule = schedule

    def on_train_start(self, trainer: Any, *_: Any) -> None:
        step_count = self.schedule.get_step_count(trainer.global_step)
        steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        trainer.fit_loop.epoch_loop.max_steps = step_count
        trainer.fit_loop.max_epochs = math.ceil(step_count / steps_per_epoch)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self.on_train_start(trainer)


class TimeLimit(Callback):
    """Measures the speed of training, and revises the schedule if the run would end too late or needlessly early.

    It must precede `PlannedLength` and `InterruptHandler`. Only rank zero's clock counts.
    """

    def __init__(self, plan: TrainingPlan, start_time: float) -> None:
        self.plan, self.start_time = plan, start_time
        self.cost = plan.cost
        self.last_check_step, self.last_check_time = 0, 0.0
        self.batch_end_time = 0.0
        self.batch_count = 0  # since the last check
        self.epoch_end_durations: list[float] = []

    def on_train_batch_start(self, trainer: Any, model: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0 and trainer.current_epoch:  # validation and checkpoints are timed apart from the steps
            self.epoch_end_durations.append(read_clock() - self.batch_end_time)
            self.last_check_time += self.epoch_end_durations[-1]
        step = trainer.global_step
        check_interval = max(2, trainer.max_steps // CHECK_COUNT)
        if step == 0:
            self.last_check_time = read_clock()
        elif step >= self.last_check_step + check_interval and batch_idx % trainer.accumulate_grad_batches == 0:
            self._update_cost(step)
            if step_count := trainer.strategy.broadcast(self._compute_revision(trainer)):
                self._revise_schedule(trainer, step_count)

    def on_train_batch_end(self, *_: Any) -> None:
        self.batch_end_time = read_clock()
        self.batch_count += 1

    def _update_cost(self, step: int) -> None:
        """Average the latest measurements into the cost, so that one slow interval does not cause a revision."""
        step_seconds = (read_clock() - self.last_check_time) / self.batch_count
        durations = self.epoch_end_durations[-8:] or [self.cost.epoch_seconds]
        self.cost = replace(
            self.cost,
            step_seconds=(self.cost.step_seconds + step_seconds) / 2,
            epoch_seconds=sum(durations) / len(durations),
        )
        self.last_check_step, self.last_check_time, self.batch_count = step, read_clock(), 0

    def _compute_revision(self, trainer: Any) -> int | None:
        """Return the total number of steps that meets the time limit, or None if the current number is adequate."""
        step, step_count = trainer.global_step, trainer.max_steps
        epoch_share = self.cost.epoch_seconds / trainer.num_training_batches
        seconds_per_step = (self.cost.step_seconds + epoch_share) * trainer.accumulate_grad_batches
        final_seconds = max(self.epoch_end_durations[-8:] or [self.cost.epoch_seconds]) + self.cost.final_seconds
        # The run would end after `fixed_seconds` if it stopped at this step. Later fits repeat all its steps.
        later_seconds = (self.plan.fit_count - 1) * (self.cost.setup_seconds + step * seconds_per_step + final_seconds)
        fixed_seconds = read_clock() - self.start_time + final_seconds + later_seconds + limits.EXIT_SECONDS
        seconds_per_step *= self.plan.fit_count
        limit_seconds = 60 * trainer.step_schedule.minutes
        time_fraction = (fixed_seconds + (step_count - step) * seconds_per_step) / limit_seconds
        remaining_count = int((limits.TARGET_TIME_FRACTION * limit_seconds - fixed_seconds) / seconds_per_step)
        if time_fraction > limits.MAX_TIME_FRACTION:
            revised_count = step + max(1, remaining_count)
        elif time_fraction < limits.MIN_TIME_FRACTION and trainer.progress < MAX_EXTENSION_PROGRESS:
            revised_count = min(step + remaining_count, self.plan.max_step_count)
        else:
            return None
        return None if revised_count == step_count else revised_count

    def _revise_schedule(self, trainer: Any, step_count: int) -> None:
        """Store the revision in config.yaml and in last.ckpt, so that a rerun and a resumed run both follow it."""
        trainer.step_schedule.step_counts.append([trainer.global_step, step_count])
        checkpoints = trainer.checkpoints
        checkpoints.config["trainer"]["plan"] = asdict(trainer.step_schedule)
        checkpoints.last_save_time = -math.inf  # `InterruptHandler` then saves before this step
        if checkpoints.run_directory and trainer.is_global_zero:
            initialize_run(checkpoints.run_directory, checkpoints.config)
        log_info("Plan", f"revised to {step_count:,} steps at step {trainer.global_step:,}, for the measured speed")
