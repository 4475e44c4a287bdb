"""The base class of the image data modules, which holds the augmentation options."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from zoo.batching import AugmentFn
from zoo.data.augmentation.flip_invariance import are_flips_label_preserving
from zoo.data.augmentation.policies import (
    FLIP_TESTING_POLICIES,
    FLIPPING_POLICIES,
    AugmentationPolicy,
    ImageAugmentation,
)
from zoo.data.base import ZooDataModule
from zoo.data.raw_dataset import RawDataset
from zoo.data.requirements import FittedState
from zoo.errors import ZooError
from zoo.preprocessing import DataSpec, Images
from zoo.utils.log import log_info
from zoo.utils.options import BATCHING


class ImageDataModule(ZooDataModule):
    """The base class of the data modules that provide images. It augments the training batches.

    Args:
        augment: The augmentation policy for training images. By default it depends on the model. auto, resized_crop
            and resized_trivial include flips only if a test on the training data shows that they preserve the label.
        mixup: Blend pairs of training images, with weights from Beta(mixup, mixup). A typical value is 0.2.
        cutmix: Paste a rectangle of one training image into another, with an area from Beta(cutmix, cutmix). A
            typical value is 1.
        erasing: The probability of filling a random rectangle of a training image with one color.
        max_shift: The largest random shift, as a fraction of the image's side.
        crop_scale: The smallest area of a random resized crop, as a fraction of the image's.
        **options: The options of `ZooDataModule`.

    Raises:
        ZooError: If an option is out of range.
    """

    feature_type = Images

    def __init__(
        self,
        augment: AugmentationPolicy | None = None,
        mixup: Annotated[float, BATCHING] = 0.0,
        cutmix: Annotated[float, BATCHING] = 0.0,
        erasing: Annotated[float, BATCHING] = 0.0,
        max_shift: Annotated[float, BATCHING] = 0.0625,
        crop_scale: Annotated[float, BATCHING] = 0.35,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        for name in ("mixup", "cutmix"):
            if not self.hparams[name] >= 0:
                raise ZooError(f"`data.{name}` must be 0 or more, not {self.hparams[name]}.")
        for name in ("erasing", "max_shift", "crop_scale"):
            if not 0 <= self.hparams[name] <= 1:
                raise ZooError(f"`data.{name}` must be from 0 to 1, not {self.hparams[name]}.")

    @property
    def augmentation_policy(self) -> AugmentationPolicy:
        """The `augment` option, or else the model's default."""
        return self.hparams["augment"] or self.model_defaults.augment

    def fit_data_spec(self, train: RawDataset, rows: np.ndarray, fitted: FittedState) -> DataSpec:
        """Also decide whether training flips the images, unless a checkpoint has stored that decision."""
        data_spec = super().fit_data_spec(train, rows, fitted)
        if fitted.data_spec:
            return data_spec
        images: Any = data_spec.inputs
        uses_flips = self.augmentation_policy in FLIPPING_POLICIES
        if self.augmentation_policy in FLIP_TESTING_POLICIES:
            targets: Any = data_spec.target.encode_values(train.targets[rows], train.source_name)
            uses_flips = are_flips_label_preserving(train.table[images.column], rows, targets)
            outcome = "on: mirrored images keep their labels" if uses_flips else "off: mirroring may change the labels"
            log_info("Flips", outcome)
        return replace(data_spec, inputs=replace(images, uses_flips=uses_flips))

    def build_augmentation(self) -> AugmentFn | None:
        policy, target = self.augmentation_policy, self.data_spec.target
        options = {name: self.hparams[name] for name in ("mixup", "cutmix", "erasing")}
        if policy == "none" and not any(options.values()):
            return None
        images: Any = self.data_spec.inputs
        uses_flips = images.uses_flips if policy in FLIP_TESTING_POLICIES else policy in FLIPPING_POLICIES
        class_count = target.output_size if target.is_multiclass else None
        max_shift, crop_scale = self.hparams["max_shift"], self.hparams["crop_scale"]
        return ImageAugmentation(policy, uses_flips, class_count, max_shift, crop_scale, **options)
