"""Running the captured step in Lightning's training loop."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from lightning import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from zoo.batching import Batch
from zoo.batching.bucketing import ShapeBucketer
from zoo.models.capture import graphs
from zoo.models.capture.gradients import GradientGraphs
from zoo.models.capture.update import UpdateGraph, is_capturable
from zoo.utils import compat
from zoo.utils.log import log_info

# The hooks that a replay does not call.
CALLBACK_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward")
MODEL_HOOKS = ("training_step", "backward", "optimizer_zero_grad", "optimizer_step", *CALLBACK_HOOKS)
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end", *TRANSFER_HOOKS)
# cuDNN's attention is omitted, because it builds an execution plan for each new shape.
SEQUENCE_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class CapturedStep:
    """A training step of two graphs. `on_before_optimizer_step` runs between them, and sees the gradients."""

    def __init__(self, trainer: Any, model: Any) -> None:
        self.trainer, self.model = trainer, model
        self.bucketer = ShapeBucketer(model.data.datasets["train"], pads_rows=model.is_generative)
        self.gradient_graphs = GradientGraphs(model, self._use_forward_settings)
        optimizer, clipping = trainer.optimizers[0], (trainer.gradient_clip_val, trainer.gradient_clip_algorithm)
        clip_gradients = partial(model.configure_gradient_clipping, optimizer, *clipping)
        self.update_graph = UpdateGraph(optimizer, clip_gradients, model.device)

    def run_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Train on `batch`, and return its loss."""
        if batch_idx == 0:
            self.gradient_graphs.collect_modules()
        self.model.prepare_step(batch)
        with self.trainer.precision_plugin.train_step_context():
            arguments = self.model.get_step_tensors(self.bucketer.pad_batch(batch))
        loss = self.gradient_graphs.compute_gradients(arguments)
        self.model.loss_logger.record_loss(self.model, loss, batch_idx)
        with compat.track_optimizer_step(self.trainer):
            for callback in self.trainer.callbacks:
                callback.on_before_optimizer_step(self.trainer, self.model, self.update_graph.optimizer)
            self.model.on_before_optimizer_step(self.update_graph.optimizer)
            self.update_graph.update_weights()
        return loss

    @contextmanager
    def _use_forward_settings(self) -> Iterator[None]:
        attention = sdpa_kernel(SEQUENCE_ATTENTION_BACKENDS) if self.bucketer.has_sequences else nullcontext()
        with attention, self.trainer.precision_plugin.train_step_context():
            yield


class StepCapture(Callback):
    """Replaces Lightning's training step with a `CapturedStep`, or logs why the step runs eagerly.

    `base_class` is the model class whose step a `CapturedStep` reproduces.
    """

    def __init__(self, base_class: type) -> None:
        self.base_class = base_class
        self.step: CapturedStep | None = None

    def on_train_start(self, trainer: Any, model: Any) -> None:
        if reason := self._find_incompatibility(trainer, model):
            self._use_eager_step(trainer, reason)
            return
        self.step = CapturedStep(trainer, model)
        compat.override_training_step(trainer, partial(self._run_step, trainer))
        if not _needs_batch_hooks(trainer, model):
            compat.skip_batch_hooks(trainer)

    def release_graphs(self, trainer: Any, *_: Any) -> None:
        """Free the graphs now. The garbage collector might do so during another capture, which would fail."""
        self.step = None
        compat.restore_training_step(trainer)

    on_train_end = on_exception = release_graphs  # type: ignore[assignment]

    def _run_step(self, trainer: Any, batch: Batch, batch_idx: int) -> Tensor | None:
        assert self.step
        try:
            return self.step.run_step(batch, batch_idx)
        except graphs.UncapturableError as error:
            self._use_eager_step(trainer, str(error))
            return None

    def _use_eager_step(self, trainer: Any, reason: str) -> None:
        self.release_graphs(trainer)
        log_info("Step", f"eager, without a CUDA graph: {reason}")

    def _find_incompatibility(self, trainer: Any, model: Any) -> str | None:
        """Return the reason why this run's step cannot be captured, if there is one."""
        optimizer = trainer.optimizers[0]
        hooks = [(model, name) for name in MODEL_HOOKS if is_overridden(name, model, self.base_class)]
        hooks += [(x, name) for x in trainer.callbacks for name in CALLBACK_HOOKS if is_overridden(name, x, Callback)]
        if model.device.type != graphs.GraphPool.device_type:
            return f"the device is {model.device.type}"
        if not isinstance(trainer.strategy, SingleDeviceStrategy):
            return "ddp and fsdp are not supported"
        if trainer.precision not in ("32-true", "bf16-mixed"):
            return f"`trainer.precision={trainer.precision}` is not supported"
        if trainer.accumulate_grad_batches != 1 or _has_accumulation_schedule(trainer):
            return "`trainer.accumulate_grad_batches` is not supported"
        if model.hparams["activation_checkpointing"]:
            return "`model.activation_checkpointing` is not supported"
        if not is_capturable(optimizer):
            return f"the optimizer {type(optimizer).__name__} is not a fused Adam, AdamW or MuonAdamW"
        return next((f"{type(owner).__name__} overrides {name}" for owner, name in hooks), None)


def _needs_batch_hooks(trainer: Any, model: Any) -> bool:
    return (
        not isinstance(trainer.profiler, PassThroughProfiler)
        or any(is_overridden(name, model) for name in BATCH_HOOKS)
        or any(is_overridden(name, model.data) for name in TRANSFER_HOOKS)
    )


def _has_accumulation_schedule(trainer: Any) -> bool:
    return any(isinstance(callback, GradientAccumulationScheduler) for callback in trainer.callbacks)
