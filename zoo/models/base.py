"""The base class of all models: building the network, training it, and checkpointing."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from lightning import Callback
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from zoo import networks
from zoo.artifacts import checkpoints
from zoo.batching import Batch
from zoo.data import ZooDataModule
from zoo.data.requirements import FittedState, ModelDefaults
from zoo.data.splitting.split import Split
from zoo.errors import ZooError
from zoo.inference.trained_model import load_weights
from zoo.models import retention
from zoo.models.capture.callback import StepCapture
from zoo.models.cost import BatchTimer, RunCost
from zoo.models.initialization.warm_start import WarmStart
from zoo.models.loss_log import LossLogger
from zoo.models.scoring import ScoringModule
from zoo.networks.base import Network
from zoo.objectives import LossOptions, create_objective
from zoo.optim import MuonAdamW, factory
from zoo.optim.factory import OptimizerFactory, ParameterGroups, SchedulerFactory
from zoo.preprocessing import DataSpec, Feature, PredictionOptions
from zoo.storage.locations import DataLocation, serialize_location
from zoo.utils import compat
from zoo.utils.hardware import prefers_channels_last, seed_generators, wrap_activation_checkpoint
from zoo.utils.options import INPUT_PATH, RESUMABLE, VERBATIM_LIST
from zoo.utils.user_code import describe_code

MIN_SAMPLES_TO_VALIDATE = 100  # fewer than 10 validation samples are too noisy to select a checkpoint


class ZooModule(ScoringModule):
    """The base class of all models. It builds a network and a loss function to fit the data module.

    A subclass sets `accepts`, implements `build_network`, and may override the `preferred_*` defaults.

    Example:
        >>> class Patches(ZooModule):
        ...     accepts = (Images,)
        ...
        ...     def build_network(self, inputs, outputs):
        ...         return PatchNetwork(inputs, outputs)
    """

    architecture: ClassVar[str]  # the name of a built-in network; not needed if `build_network` is overridden
    accepts: ClassVar[tuple[type[Feature], ...]]  # the supported input types
    is_generative = False  # whether the target is text

    # Defaults for the options that the user does not set.
    preferred_batch_size = 128
    preferred_image_size = 64
    prefers_square_images = True  # otherwise, large images are scaled to their median aspect ratio
    preferred_augment = "none"
    preferred_epochs = 10.0  # for 10,000 training samples
    preferred_optimizer: OptimizerFactory = staticmethod(MuonAdamW)
    preferred_monitor: str | None = None  # None selects the task's main metric
    min_steps_per_epoch = 16  # the batch size is reduced until an epoch has this many steps
    min_samples_to_validate = 0  # smaller datasets get no validation split by default
    uses_validation_scheduler = False  # whether a run of the default length may skip validations and stop early
    backbone_lr_factor = 1.0  # multiplies the learning rate of every layer except the head
    retention_lr_factor = retention.LR_FACTOR  # applies if classes are retained and none are added

    fit_callbacks: Sequence[Callback] = ()  # the callbacks that this model needs during `trainer.fit`
    feature_cache: dict[Any, dict] | None = None  # frozen backbone features, shared between trials or folds

    def __init__(
        self,
        epochs_per_10k: Annotated[float | None, RESUMABLE] = None,
        warmup: float = 0.08,
        lr_interval: Literal["step", "epoch"] | None = None,
        label_smoothing: float = 0.1,
        focal_gamma: float = 0.0,
        class_weights: Literal["balanced"] | dict[str, float] | None = None,
        regression_loss: Literal["mse", "l1", "huber"] = "mse",
        init_from: Annotated[str | Path | None, INPUT_PATH, RESUMABLE] = None,
        compile: Annotated[bool, RESUMABLE] = False,
        activation_checkpointing: Annotated[bool, RESUMABLE] = False,
        channels_last: Annotated[bool | None, RESUMABLE] = None,
        optimizer: OptimizerFactory | None = None,
        lr_scheduler: SchedulerFactory | None = None,
        small_data: Annotated[int, RESUMABLE] = 500,
        metrics: Annotated[list[Any] | dict[str, Any] | str | None, VERBATIM_LIST] = None,
        cuda_graph: Annotated[bool, RESUMABLE] = False,
        loss: Annotated[Any, RESUMABLE] = None,
    ) -> None:
        """
        Args:
            epochs_per_10k: The number of epochs for 10,000 training samples. Four times the samples get half the
                epochs. The trainer's max_epochs overrides it.
            warmup: The fraction of the steps over which the default schedule raises the learning rate.
            lr_interval: When the lr_scheduler steps. By default, OneCycleLR and CyclicLR step after each optimizer
                step, and the others after each epoch.
            label_smoothing: The probability mass that the training loss spreads over all classes.
            focal_gamma: The exponent of the focal loss, which gives easy samples less weight. 0 disables it.
            class_weights: balanced, or loss weights by class name. Classes that are not named have weight 1.
            regression_loss: The loss for a numeric target. huber becomes linear at one standard deviation.
            init_from: A checkpoint with the initial weights. Its classes are retained, unless the data has none of
                them; then the head is replaced.
            compile: Compile the network with torch.compile.
            activation_checkpointing: Save memory by recomputing each block in the backward pass.
            channels_last: Use the channels-last memory format for convolutions. The default depends on the device.
            optimizer: A callable that creates the optimizer from parameter groups.
            lr_scheduler: A callable that creates a scheduler from the optimizer. It replaces the default linear
                warmup and decay.
            small_data: Smaller training sets get the same number of epochs as one with this many samples.
            metrics: Extra torchmetrics metrics, such as CohenKappa,MatthewsCorrCoef: names, import paths or objects.
            cuda_graph: On one CUDA GPU, replay the training step as CUDA graphs, without a launch for each kernel.
            loss: A function of (outputs, targets), or a loss module, to train with and to select the best checkpoint.
                In a flag or a YAML file, its import path.

        Raises:
            ZooError: If `warmup` or `label_smoothing` is outside [0, 1).
        """
        super().__init__()
        self.save_hyperparameters(ignore=["optimizer", "lr_scheduler", "init_from", "network", "loss", "metrics"])
        self.user_code = {"loss": loss, "metrics": metrics}
        self.hparams.update(describe_code(self.user_code))
        for name in ("warmup", "label_smoothing"):
            if not 0 <= self.hparams[name] < 1:
                raise ZooError(f"`model.{name}` must be at least 0 and less than 1, not {self.hparams[name]}.")
        self.optimizer_factory, self.scheduler_factory = optimizer, lr_scheduler
        self.init_from = DataLocation.from_value(init_from, "model.init_from")
        self.hparams["init_from"] = serialize_location(self.init_from)
        self.warm_start: WarmStart | None = None  # the contents of `init_from`, once they are needed
        self.retained_classes: list[str] = []  # the classes of `init_from` that the data lacks
        self.split: Split | None = None
        self.needs_initialization = True  # False once the weights come from a checkpoint
        self.is_resuming = False
        self.loss_logger = LossLogger()
        self._is_configured = False

    def build_network(self, inputs: Any, outputs: int) -> Network:
        """Return a new network.

        Args:
            inputs: The fitted input preprocessing, an instance of one of the types in `accepts`.
            outputs: The number of output features of the network's head.
        """
        assert self.data_spec is not None
        return networks.build_network(self.architecture, self.data_spec, outputs, self.hparams)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.network(*inputs)

    # Building the network from the data

    def get_fitted_state(self, data: ZooDataModule) -> FittedState:
        """Return the preprocessing and the split that the weights depend on. Raise if `data` is not supported."""
        if data.feature_type not in self.accepts or data.is_generative != self.is_generative:
            expected = " or ".join(_format_task(input_type, self.is_generative) for input_type in self.accepts)
            raise ZooError(
                f"{type(self).__name__} takes {expected}, but {type(data).__name__} provides "
                f"{_format_task(data.feature_type, data.is_generative)}. Choose another `model` or `data`."
            )
        if self.hparams["metrics"] and data.hparams.get("sample_weight"):
            raise ZooError("`model.metrics` cannot apply the weights of `data.sample_weight`. Remove one of them.")
        if self.data_spec:
            return FittedState(self.data_spec.inputs, self.data_spec.target, self.split, is_same_data=self.is_resuming)
        if not self.init_from:
            return FittedState()
        self.warm_start = self.warm_start or WarmStart(self.init_from.path)
        return self.warm_start.get_fitted_state(data)

    def get_defaults(self, data: ZooDataModule, fitted: FittedState) -> ModelDefaults:
        """Return this model's defaults for the options of `data`."""
        return ModelDefaults(
            batch_size=self.preferred_batch_size,
            min_steps_per_epoch=self.min_steps_per_epoch,
            image_size=self.preferred_image_size,
            is_square=self.prefers_square_images,
            augment=self.preferred_augment,
            min_samples_to_validate=self.min_samples_to_validate,
        )

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, ZooDataModule):
            self.build_from_data(data)
        elif self.data_spec is None:
            raise ZooError(
                f"{type(self).__name__} builds its network from its data, so it needs one of the "
                "data modules in zoo.data: trainer.fit(model, datamodule)."
            )
        # Validation is frequent during training, so it uses greedy search.
        greedy = PredictionOptions(beam_size=1)
        self.objective.prediction_options = greedy if stage == "fit" else self.prediction_options

    def build_from_data(self, data: ZooDataModule) -> None:
        """Build and initialize the network for the prepared `data`, unless it already exists."""
        self.split = data.split
        if self.data_spec is not None:
            return
        if self.warm_start:
            self.needs_initialization = False
            self.retained_classes = self.warm_start.find_absent_classes(data.data_spec)
            if data.data_spec.target.output_size > self.warm_start.data_spec.target.output_size:
                self.retention_lr_factor = retention.LR_FACTOR
        self.build_from_spec(data.data_spec)
        if self.warm_start:
            self.warm_start.load_weights(self.network, data.data_spec)
        self.initialize_from_data(data)
        if self.warm_start and self.retained_classes:
            self.warm_start.restore_refitted_weights(self.network, data.data_spec)

    def initialize_from_data(self, data: ZooDataModule) -> None:
        """Set the weights that are computed from the training data, such as embeddings. By default, do nothing."""

    def build_from_spec(self, data_spec: DataSpec) -> None:
        """Build the objective and the network, without initializing them from the training data."""
        self.data_spec = data_spec
        loss_options = LossOptions(**{field.name: self.hparams[field.name] for field in fields(LossOptions)})
        self.objective = create_objective(data_spec.target, loss_options)
        if self.user_code["loss"] is not None:
            self.objective.set_custom_loss(self.user_code["loss"])
        if self.retained_classes:
            retention.mask_loss(self.objective, data_spec.target, self.retained_classes)
        self.objective.add_metrics(self.user_code["metrics"])
        self.network = self.build_network(data_spec.inputs, self.objective.output_count)

    def configure_model(self) -> None:
        """Apply the speed and memory options in place, so that the state_dict keys do not change."""
        if self.data_spec is None or compat.get_attached_trainer(self) is None or self._is_configured:
            return
        self._is_configured = True
        if self.uses_channels_last:
            self.network.to(memory_format=torch.channels_last)
        if self.uses_activation_checkpointing:
            device = self.trainer.strategy.root_device
            if device.type == "mps" and self.hparams["compile"]:
                raise ZooError(
                    "On MPS, `model.activation_checkpointing` does not work with `model.compile`. "
                    "Set one of them to false."
                )
            for block in self.network.repeated_blocks():
                block.forward = wrap_activation_checkpoint(block.forward, device)
        if self.hparams["compile"]:
            self.network.compile()

    @property
    def uses_activation_checkpointing(self) -> bool:
        return self.hparams["activation_checkpointing"]

    @property
    def uses_channels_last(self) -> bool:
        """Whether the convolution weights use the channels-last memory format."""
        has_convolutions = any(weight.ndim == 4 for weight in self.network.parameters())
        if not has_convolutions or isinstance(self.trainer.strategy, ModelParallelStrategy):  # shards are contiguous
            return False
        requested = self.hparams["channels_last"]
        return prefers_channels_last(self.trainer.strategy.root_device) if requested is None else requested

    # The training step

    def get_step_tensors(self, batch: Batch) -> dict[str, Any]:
        """Return the arguments of `compute_loss`: everything that changes between steps, as tensors."""
        loss_weight = torch.full((), batch.loss_weight, dtype=torch.float32, device=self.device)
        tensors = {"inputs": list(batch.inputs.values()), "targets": batch.targets, "loss_weight": loss_weight}
        optional_tensors = {"folds": batch.folds, "sample_weights": batch.weights}
        return tensors | {name: tensor for name, tensor in optional_tensors.items() if tensor is not None}

    def compute_loss(self, inputs: list[Tensor], targets: Tensor, loss_weight: Tensor, **extras: Tensor) -> Tensor:
        """Return the training loss. `extras` may have `sample_weights`; the others are arguments of the network.

        So that a CUDA graph can capture it, it must have no side effects, and must read no Python number that
        changes between steps.
        """
        weights = extras.pop("sample_weights", None)
        network = partial(self.network, **extras)
        return self.objective.compute_weighted_loss(network, inputs, targets, weights) * loss_weight

    def prepare_step(self, batch: Batch) -> None:
        """Set the state that `compute_loss` depends on. It runs before every step, whether eager or captured."""
        seed_generators(self.device, batch.seed)
        if self.retained_classes:
            retention.freeze_batchnorm_statistics(self.network)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        self.prepare_step(batch)
        loss = self.compute_loss(**self.get_step_tensors(batch))
        self.loss_logger.record_loss(self, loss, batch_idx)
        return loss

    # Optimization

    def compute_epoch_count(self, sample_count: int) -> int:
        """Return the default number of epochs for a training set of `sample_count` samples."""
        epochs_per_10k = self.hparams["epochs_per_10k"] or self.preferred_epochs
        return max(1, round(self.scale_epoch_count(epochs_per_10k, sample_count)))

    def scale_epoch_count(self, epochs_per_10k: float, sample_count: int) -> float:
        """Return the number of epochs for `sample_count` samples that corresponds to `epochs_per_10k`."""
        return epochs_per_10k * (10_000 / max(sample_count, self.hparams["small_data"])) ** 0.5

    def estimate_cost(self, timer: BatchTimer) -> RunCost:
        """Return the durations from which a run with a time limit is planned. The model is discarded afterwards."""
        return RunCost(timer.time_training_step(), timer.time_validation() + timer.estimate_saving())

    def build_parameter_groups(self) -> ParameterGroups:
        """Return the optimizer's parameter groups, with a reduced learning rate if classes are retained."""
        groups = factory.build_parameter_groups(self.network, self.backbone_lr_factor)
        if self.retained_classes:
            return retention.restrict_parameter_groups(groups, self.retention_lr_factor)
        return groups

    def configure_optimizers(self) -> Any:
        create_optimizer = self.optimizer_factory or self.preferred_optimizer
        optimizer = factory.build_optimizer(create_optimizer, self.network, self.build_parameter_groups())
        if self.scheduler_factory is None:
            step_count = self.trainer.estimated_stepping_batches
            to_initial_step = getattr(self.trainer, "to_initial_step", float)  # Lightning's own Trainer lacks it
            config = factory.build_linear_scheduler(optimizer, step_count, self.hparams["warmup"], to_initial_step)
        else:
            config = factory.build_scheduler(self.scheduler_factory, optimizer, self.hparams["lr_interval"])
        return {"optimizer": optimizer, "lr_scheduler": config}

    def configure_callbacks(self) -> list[Callback]:
        """Return `fit_callbacks` for Lightning's Trainer. zoo's Trainer adds them itself, to control their order."""
        trainer: Any = self.trainer
        return [item for item in self.fit_callbacks if trainer.state.fn == "fit" and item not in trainer.callbacks]

    def on_fit_start(self) -> None:
        self.train()  # Lightning leaves a loaded model in eval mode
        if isinstance(self.lr_schedulers(), ReduceLROnPlateau) and not self.has_validation:
            raise ZooError("`lr_scheduler=ReduceLROnPlateau` needs a validation set, and this run has none.")
        trainer: Any = self.trainer
        if self.hparams["cuda_graph"] and not any(isinstance(item, StepCapture) for item in trainer.callbacks):
            trainer.callbacks.append(StepCapture(ZooModule))

    def on_train_start(self) -> None:
        factory.align_state_strides(self.trainer.optimizers[0])

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if not isinstance(scheduler, ReduceLROnPlateau):  # `on_validation_epoch_end` steps that one
            scheduler.step()

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        # Ignore the unscheduled validation after the last step, so that an extended run gets the same learning rates.
        if self.trainer.sanity_checking or getattr(self.trainer, "is_unscheduled_validation", False):
            return
        if self.is_fit_validation and isinstance(plateau := self.lr_schedulers(), ReduceLROnPlateau):
            default = "val_loss" if plateau.mode == "min" else f"val_{self.objective.metric_names[0]}"
            plateau.step(self.scores[self.resolve_metric_name(getattr(plateau, "monitor", None) or default)])

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: checkpoints.Checkpoint) -> None:
        assert self.data_spec is not None and self.split is not None
        checkpoint.setdefault("zoo", {}).update(
            format=checkpoints.FORMAT_VERSION,
            model=checkpoints.get_class_path(type(self)),
            data=checkpoints.get_class_path(type(self.data)),
            description=replace(self.data_spec, target=self.calibrate_target(self.data_spec.target)).to_dict(),
            split=self.split.to_dict(),
        )
        if self.retained_classes:
            checkpoint.update(retained_classes=self.retained_classes, retention_lr_factor=self.retention_lr_factor)

    def on_load_checkpoint(self, checkpoint: checkpoints.Checkpoint) -> None:
        checkpoints.validate_and_migrate(checkpoint, "This checkpoint")
        checkpoints.validate_not_ensemble(checkpoint, "is not a LightningModule. Open it with zoo.load")
        data_spec = DataSpec.from_dict(checkpoint["zoo"]["description"])
        split = Split.from_dict(checkpoint["zoo"]["split"])
        self.needs_initialization = False
        self.retained_classes = checkpoint.get("retained_classes", [])
        self.retention_lr_factor = checkpoint.get("retention_lr_factor", self.retention_lr_factor)
        if self.data_spec is None:
            self.split = split
            self.build_from_spec(data_spec)
        elif (self.data_spec, self.split) != (data_spec, split):
            raise ZooError(
                "This checkpoint was trained on different data from this data module's. To evaluate it on this "
                "data, use load_from_checkpoint. To train from its weights, use init_from."
            )

    def restore_checkpoint(self, checkpoint: checkpoints.Checkpoint) -> None:
        """Build the network of `checkpoint` and load its weights."""
        self.on_load_checkpoint(checkpoint)
        load_weights(self, checkpoint, type(self).__name__)

    def resume_from_checkpoint(self, checkpoint: checkpoints.Checkpoint) -> None:
        """Restore `checkpoint` in order to continue its run on the same data."""
        self.restore_checkpoint(checkpoint)
        self.is_resuming = True

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Load a model as Lightning does, after migrating the checkpoint to the current format."""
        return super().load_from_checkpoint(checkpoints.open_migrated_checkpoint(checkpoint_path), *args, **kwargs)


def _format_task(input_type: type, is_generative: bool) -> str:
    return "pairs of texts" if is_generative else input_type.__name__.lower()
