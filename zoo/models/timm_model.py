"""The base class of the models with a pretrained image backbone from timm."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from torch import nn

from zoo.data import ZooDataModule
from zoo.data.requirements import FittedState, ModelDefaults
from zoo.errors import ZooError
from zoo.models.finetuning.base import FineTuningModule
from zoo.networks.pretrained.timm_source import BackboneSource
from zoo.networks.view_averaging import TTAMode
from zoo.preprocessing import Images
from zoo.utils import compat
from zoo.utils.files import to_absolute_path
from zoo.utils.options import INPUT_PATH, RESUMABLE

GRID_EPOCH_FACTOR = 2  # multiplies the epoch count with `small_grey` grid features, which are 10 times faster


class TimmModel(FineTuningModule):
    """An image model that fine-tunes a timm backbone, if `backbone` is set."""

    accepts = (Images,)

    def __init__(
        self,
        backbone: Annotated[str | None, INPUT_PATH] = None,
        weights: Annotated[str | Path | None, INPUT_PATH, RESUMABLE] = None,
        input_size: int | None = None,
        freeze_batchnorm: bool = True,
        two_stages: bool = False,
        small_grey: bool = True,
        tta: TTAMode = "none",
        token_blocks: int = 0,
        drop_path: float = 0.0,
        **options: Any,
    ) -> None:
        """
        Args:
            backbone: The timm name of pretrained weights, or hf-hub:owner/name.
            weights: A local file with the backbone's weights, in place of the download.
            input_size: The side length of the backbone's input, in pixels. By default, its pretraining size.
            freeze_batchnorm: Freeze the backbone's BatchNorm layers, even in the blocks that train.
            two_stages: Also give the head the features of the second-to-last stage, which encode color and texture.
            small_grey: Upscale grayscale images of up to 64 pixels only threefold, and give the head a grid of
                features from the middle stages.
            tta: Test-time augmentation. flip averages over each image and its mirror image, auto does so if training
                used flips, and shift adds two shifted views to auto.
            token_blocks: For a backbone with a class token, give the head that token and the mean patch token of
                this many last blocks. 0 gives it the backbone's own pooled features.
            drop_path: The probability that training skips the backbone's last block for a sample (stochastic depth).
                It falls linearly to 0 at the first block.

        Raises:
            ZooError: If `token_blocks` is negative, or `drop_path` is outside [0, 1).
        """
        super().__init__(**options)
        if token_blocks < 0:
            raise ZooError(f"`model.token_blocks` must be 0 or more, not {token_blocks}.")
        if not 0 <= drop_path < 1:
            raise ZooError(f"`model.drop_path` must be at least 0 and less than 1, not {drop_path}.")
        self.hparams["weights"] = to_absolute_path(weights)
        if backbone:
            self.enable_finetuning(epochs_per_10k=1, lr=6e-4)
            self.preferred_augment = "none" if self.hparams["finetune"] == "head" else "crop"

    def get_defaults(self, data: ZooDataModule, fitted: FittedState) -> ModelDefaults:
        defaults = super().get_defaults(data, fitted)
        if fitted.inputs or not self.hparams["backbone"]:  # loading a checkpoint must not download anything
            return defaults
        image_size = self.hparams["input_size"] or BackboneSource.from_name(self.hparams["backbone"]).image_size
        # A linear probe scores better on stretched photographs than on padded ones, which have fewer pixels.
        return replace(defaults, image_size=image_size, is_square=True, resize="stretch")

    def compute_epoch_count(self, sample_count: int) -> int:
        factor = GRID_EPOCH_FACTOR if getattr(self.encoder, "grid_stages", None) else 1
        return factor * super().compute_epoch_count(sample_count)

    def configure_model(self) -> None:
        super().configure_model()
        trainer = compat.get_attached_trainer(self)
        # timm fuses some BatchNorm layers with their activation, which torch's SyncBatchNorm conversion would drop.
        is_fused = (isinstance(module, nn.BatchNorm2d) and hasattr(module, "act") for module in self.modules())
        if trainer and compat.get_layer_sync(trainer.strategy) and any(is_fused):
            raise ZooError(f"`trainer.sync_batchnorm` does not work with `model.backbone={self.hparams['backbone']}`.")
