"""A model for tables with text or image columns."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from torch import Tensor

from zoo.artifacts.checkpoints import Checkpoint
from zoo.batching import Batch, to_device
from zoo.data import ZooDataModule
from zoo.data.requirements import FittedState, ModelDefaults
from zoo.models.cost import BatchTimer, RunCost
from zoo.models.linear_stage import LinearStage, OutputCorrections, estimate_linear_stage
from zoo.models.tabular import build_fold_config
from zoo.models.tabular_stage import estimate_tabular_stage, train_tabular_stage
from zoo.models.text_transformer import TextFineTuningModule
from zoo.networks.pretrained.timm_encoder import PHOTO_BACKBONE
from zoo.networks.pretrained.timm_source import BackboneSource
from zoo.optim.factory import ParameterGroups
from zoo.preprocessing import Mixed
from zoo.utils.files import to_absolute_path
from zoo.utils.options import INPUT_PATH, RESUMABLE

IMAGE_ENCODER_PREFIX = "encoder.image."


class Multimodal(TextFineTuningModule):
    """A tabular ensemble, a sparse linear model, and pretrained text and image encoders, joined by a linear head.

    Example:
        >>> data = zoo.data.MultimodalDataModule(train="listings.csv", target="price")
        >>> zoo.training.Trainer().fit(Multimodal(), data)
    """

    architecture = "Multimodal"
    accepts = (Mixed,)

    def __init__(
        self,
        image_backbone: Annotated[str, INPUT_PATH] = PHOTO_BACKBONE,
        image_weights: Annotated[str | Path | None, INPUT_PATH, RESUMABLE] = None,
        input_size: int | None = 224,
        image_finetune: Literal["head", "top", "whole"] = "head",
        image_lr_factor: float = 0.2,
        linear_stage: bool = True,
        **options: Any,
    ) -> None:
        """
        Args:
            image_backbone: The timm name of the pretrained image encoder.
            image_weights: A local file with the image encoder's weights, in place of the download.
            input_size: The side length of the image encoder's input, in pixels.
            image_finetune: The image encoder's layers to train. head trains none of them, top the upper half of the
                blocks, and whole all layers.
            image_lr_factor: The image encoder's learning rate, as a fraction of the text encoder's.
            linear_stage: Add a linear model of the TF-IDF terms, the categories and the numbers, which is fitted
                together with the head. A target with more than 128 classes or labels gets none.
        """
        super().__init__(**options)
        self.hparams["image_weights"] = to_absolute_path(image_weights)
        self.fit_callbacks = [*self.fit_callbacks, LinearStage()]
        self.needs_linear_stage = False
        self.output_corrections: OutputCorrections | None = None

    def get_defaults(self, data: ZooDataModule, fitted: FittedState) -> ModelDefaults:
        defaults = super().get_defaults(data, fitted)
        image_size = self.hparams["input_size"]
        if not (image_size or fitted.inputs):  # a checkpoint stores its image size, and must not cause a download
            image_size = BackboneSource.from_name(self.hparams["image_backbone"]).image_size
        folds = build_fold_config(getattr(fitted.inputs, "columns", None), None, validates_out_of_fold=False)
        return replace(defaults, image_size=image_size or defaults.image_size, folds=folds)

    def initialize_from_data(self, data: ZooDataModule) -> None:
        if tabular_network := getattr(self.encoder, "table", None):
            train_tabular_stage(self, tabular_network, data.datasets["train"])
        if self.network.linear:  # `LinearStage` fits the head in place of `HeadInitializer`
            self.needs_initialization, self.needs_linear_stage = False, not self.retained_classes

    def can_cache_features(self) -> bool:
        return not getattr(self.encoder, "image_trainable_fraction", 0)  # the network recomputes the text features

    def estimate_cost(self, timer: BatchTimer) -> RunCost:
        train, stage_seconds = self.data.datasets["train"], 0.0
        if tabular_network := getattr(self.encoder, "table", None):
            stage_seconds += estimate_tabular_stage(self, tabular_network, train)
        if self.network.linear:
            self.needs_initialization = False  # as in `initialize_from_data`
            stage_seconds += estimate_linear_stage(self, timer)
        cost = super().estimate_cost(timer)
        return replace(cost, setup_seconds=cost.setup_seconds + stage_seconds)

    def build_parameter_groups(self) -> ParameterGroups:
        """Return the base class's groups, with separate ones at `image_lr_factor` for the image encoder."""
        groups = super().build_parameter_groups()
        if self.resumed_parameter_groups:
            return groups
        split_groups = []
        for group in groups:
            image_names = [name for name in group["param_names"] if name.startswith(IMAGE_ENCODER_PREFIX)]
            other_names = [name for name in group["param_names"] if name not in image_names]
            split_groups.append(group | {"param_names": other_names})
            lr_factor = group["lr_factor"] * self.hparams["image_lr_factor"]
            split_groups.append(group | {"param_names": image_names, "lr_factor": lr_factor})
        return [group for group in split_groups if group["param_names"]]

    def get_step_tensors(self, batch: Batch) -> dict[str, Any]:
        tensors = super().get_step_tensors(batch)
        if self.output_corrections:
            rows = self.data.datasets["train"].row_indices[batch.indices]
            tensors["corrections"] = to_device(self.output_corrections.get_values(rows), self.device)
        return tensors

    def compute_loss(self, inputs: list[Tensor], targets: Tensor, loss_weight: Tensor, **extras: Tensor) -> Tensor:
        corrections, weights = extras.pop("corrections", 0), extras.pop("sample_weights", None)

        def compute_output(*inputs: Tensor) -> Tensor:
            return self.network(*inputs, **extras) + corrections

        return self.objective.compute_weighted_loss(compute_output, inputs, targets, weights) * loss_weight

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.output_corrections:
            checkpoint["output_corrections"] = vars(self.output_corrections)

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_load_checkpoint(checkpoint)
        if state := checkpoint.get("output_corrections"):
            self.output_corrections = OutputCorrections(**state)
