"""`zoo lr_find`: a learning rate range test."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback, LightningModule, Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from zoo.config.resolver import ResolvedConfig
from zoo.errors import ZooError
from zoo.evaluation.reports.charts import plot_lr_sweep
from zoo.models.loss_log import DivergenceError
from zoo.storage.outputs import OutputTarget
from zoo.storage.remote_outputs import create_output_target
from zoo.utils.formatting import format_path
from zoo.utils.hardware import retain_freed_memory
from zoo.utils.log import log_info
from zoo.workflows.input_paths import list_input_paths
from zoo.workflows.single_device import build_single_device_trainer

MIN_LR, MAX_LR = 1e-6, 10.0
EMA_DECAY = 0.85


def run_lr_find(config: ResolvedConfig, steps: int, output: str | Path | None, overwrite: bool) -> float:
    """Train with exponentially rising learning rates, plot the loss, and return a suggested learning rate."""
    if steps < 10:
        raise ZooError(f"`steps` must be 10 or more, not {steps}.")
    model, data = config.build_modules()
    trainer = build_single_device_trainer(config, "lr_find")
    input_paths = list_input_paths(config.overrides)
    if output:
        plot_file = create_output_target(output, overwrite, input_paths)
    else:
        default_path = config.get_recipe_directory(trainer, model) / "lr_find.png"
        plot_file = OutputTarget(default_path, overwrite, is_in_run=True, inputs=input_paths)
    plot_file.validate_writable()

    data.prepare_stage("fit", model)
    sweep = LearningRateSweep(np.geomspace(MIN_LR, MAX_LR, steps))
    model.scheduler_factory = sweep.build_scheduler
    model.hparams["lr_interval"] = "step"
    trainer.fit_loop.max_epochs = trainer.fit_loop.epoch_loop.max_steps = steps
    trainer.limit_val_batches = 0
    trainer.add_callbacks(sweep)
    with suppress(DivergenceError), retain_freed_memory():
        Trainer.fit(trainer, model, data)  # Lightning's method, which creates no run directory
    if not sweep.losses:
        raise ZooError(f"The loss is not finite even at a learning rate of {MIN_LR}. Try `trainer.precision=32`.")

    learning_rates = sweep.learning_rates[: len(sweep.losses)]
    start = min(steps // 4, len(sweep.losses) - 1)  # earlier losses vary only with the batches
    # The rate with the lowest loss is too high for a whole run, so suggest a tenth of it.
    suggestion = float(f"{learning_rates[start + np.argmin(sweep.losses[start:])] / 10:.1g}")
    with plot_file.stage_file() as staged_path:
        staged_path.write_bytes(plot_lr_sweep(learning_rates, np.array(sweep.losses), suggestion))
    log_info("Saved", format_path(plot_file.location))
    log_info("Next", f"add `optimizer.lr={np.format_float_positional(suggestion)}` to `zoo fit`")
    return suggestion


class LearningRateSweep(Callback):
    """Records the smoothed loss at each of `learning_rates`, and stops training once it has doubled."""

    def __init__(self, learning_rates: np.ndarray) -> None:
        self.learning_rates = learning_rates
        self.losses: list[float] = []  # one per optimizer step
        self.loss_ema = 0.0

    def build_scheduler(self, optimizer: Optimizer) -> LambdaLR:
        """Return a scheduler that applies the next learning rate at each step."""
        factors = (self.learning_rates / optimizer.defaults["lr"]).tolist()
        return LambdaLR(optimizer, lambda step: factors[min(step, len(factors) - 1)])

    def on_train_batch_end(
        self, trainer: Trainer, model: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step == len(self.losses):
            return  # still accumulating gradients
        loss = outputs["loss"].item() * trainer.accumulate_grad_batches
        self.loss_ema = EMA_DECAY * self.loss_ema + (1 - EMA_DECAY) * loss
        smoothed = self.loss_ema / (1 - EMA_DECAY**trainer.global_step)
        if not math.isfinite(smoothed) or smoothed >= 2 * max(self.losses[:10], default=math.inf):
            raise DivergenceError
        self.losses.append(smoothed)
