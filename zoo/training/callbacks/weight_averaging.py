"""Adapting Lightning's weight averaging, so that the validated and the saved model are the same."""

import math
from functools import partial
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from zoo.errors import ZooError
from zoo.utils import compat

RUNNING_STATISTICS = ("running_mean", "running_var")


def adapt_averaging_callbacks(callbacks: list[Callback]) -> list[Callback]:
    """Return `callbacks` with `EpochAveraging` in place of SWA, and an `AveragedModelSync` before each averager."""
    adapted: list[Callback] = []
    for callback in callbacks:
        if type(callback) is StochasticWeightAveraging:
            callback = EpochAveraging(callback)
        elif isinstance(callback, StochasticWeightAveraging):
            raise ZooError(
                f"{type(callback).__name__} would neither validate nor save its averaged weights. "
                "Derive it from WeightAveraging, or use StochasticWeightAveraging itself."
            )
        if isinstance(callback, WeightAveraging):
            adapted.append(AveragedModelSync(callback))
        adapted.append(callback)
    return adapted


class AveragedModelSync(Callback):
    """Copies the buffers that must not be averaged into the averaged model, before each use of that model.

    The calibration temperature is fitted to the averaged weights, and averaging would round constant buffers.
    Before its first update, the averaged model also gets the current weights in place of the initial ones.
    """

    def __init__(self, averaging: WeightAveraging) -> None:
        self.averaging = averaging

    def sync_state(self, trainer: Trainer, model: Any, *_: Any, **__: Any) -> None:
        if (average := compat.get_averaged_model(self.averaging)) is None:
            return
        has_no_updates = not average.n_averaged
        for name, buffer in model.named_buffers():
            if has_no_updates or not name.endswith(RUNNING_STATISTICS):
                average.module.get_buffer(name).data.copy_(buffer)
        if has_no_updates:
            for name, weight in model.named_parameters():
                average.module.get_parameter(name).data.copy_(weight.data)

    on_validation_start = on_save_checkpoint = on_train_end = sync_state  # type: ignore[assignment]


class EpochAveraging(WeightAveraging):
    """Stochastic weight averaging, configured by an instance of Lightning's `StochasticWeightAveraging`.

    Lightning's callback applies the average after the last validation and save, and resets even frozen BatchNorm
    layers. This one validates the average, and averages BatchNorm's running statistics too.
    """

    state_key = "EpochAveraging"  # stored in checkpoints

    def __init__(self, options: StochasticWeightAveraging) -> None:
        self.get_option = partial(compat.get_swa_option, options)
        super().__init__(self.get_option("device"), avg_fn=self.get_option("avg_fn"))
        self.first_epoch = 0  # the first one to be averaged
        self.initial_lrs: list[float] = []  # each group's learning rate when annealing began
        self.is_epoch_end = False

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        if self.initial_lrs:
            return
        start = self.get_option("swa_epoch_start")
        if isinstance(start, float):  # a fraction of the run
            epoch_steps = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            epoch_count = trainer.estimated_stepping_batches / epoch_steps
            if not 0 <= epoch_count < math.inf:
                raise ZooError("swa_epoch_start must be an integer epoch, since this run has no fixed length.")
            start = int(start * epoch_count)
        self.first_epoch = max(start - 1, 0)

    def on_train_batch_start(self, trainer: Trainer, model: Any, batch: Any, batch_idx: int) -> None:
        if trainer.current_epoch < self.first_epoch:
            return
        groups = trainer.optimizers[0].param_groups
        self.initial_lrs = self.initial_lrs or [float(group["lr"]) for group in groups]
        swa_lrs = self.get_option("swa_lrs")
        final_lrs = swa_lrs if isinstance(swa_lrs, list) else [swa_lrs] * len(groups)
        if len(final_lrs) != len(groups):
            raise ZooError(f"swa_lrs must be one learning rate, or {len(groups)}: one for each parameter group.")
        elapsed_epochs, annealing_epochs = trainer.current_epoch - self.first_epoch, self.get_option("annealing_epochs")
        progress = elapsed_epochs / annealing_epochs if elapsed_epochs < annealing_epochs else 1.0
        if self.get_option("annealing_strategy") == "cos":
            progress = (1 - math.cos(math.pi * progress)) / 2
        for group, initial_lr, final_lr in zip(groups, self.initial_lrs, final_lrs, strict=True):
            group["lr"] = initial_lr + progress * (final_lr - initial_lr)  # overrides the scheduler

    def on_train_batch_end(self, trainer: Trainer, model: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        # Not in on_train_epoch_end, which follows the epoch's validation.
        is_last_step = trainer.global_step == trainer.max_steps
        self.is_epoch_end = is_last_step or batch_idx + 1 == trainer.num_training_batches
        super().on_train_batch_end(trainer, model, outputs, batch, batch_idx)

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        return step_idx is not None and self.is_epoch_end and bool(self.initial_lrs)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"first_epoch": self.first_epoch, "first_rates": self.initial_lrs}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.first_epoch, self.initial_lrs = state_dict["first_epoch"], state_dict["first_rates"]
