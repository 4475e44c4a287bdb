"""Augmentation policies. All randomness comes from the batch's seed, so a resumed run repeats it.

The random parameters are drawn on the host and copied to the device without blocking, so no transform synchronizes.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from zoo.batching import Batch
from zoo.data.augmentation.geometric import crop_and_resize_images, shift_and_flip_images
from zoo.data.augmentation.mixing import erase_rectangles, mix_samples, mix_weighted_samples
from zoo.data.augmentation.trivial_augment import apply_trivial_augment

AugmentationPolicy = Literal["none", "flip", "crop", "crop_flip", "trivial", "auto", "resized_crop", "resized_trivial"]
FLIPPING_POLICIES = ("flip", "crop_flip", "trivial")
FLIP_TESTING_POLICIES = ("auto", "resized_crop", "resized_trivial")  # they flip only if that preserves the label


@dataclass(frozen=True)
class ImageAugmentation:
    """A callable that augments a batch: crop and flip, TrivialAugment, random erasing, and then mixup or CutMix.

    `ImageDataModule` documents the options.
    """

    policy: AugmentationPolicy
    uses_flips: bool
    class_count: int | None  # None for multi-label and numeric targets, which need no one-hot encoding
    max_shift: float = 1 / 16
    crop_scale: float = 0.35
    erasing: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0

    def __call__(self, batch: Batch) -> Batch:
        rng = np.random.default_rng(batch.seed)
        images, targets, weights = batch.inputs["pixels"], batch.targets, batch.weights
        if self.policy in ("resized_crop", "resized_trivial"):
            images = crop_and_resize_images(images, rng, self.crop_scale, self.uses_flips)
        elif self.policy != "none":
            images = shift_and_flip_images(images, rng, 0 if self.policy == "flip" else self.max_shift, self.uses_flips)
        if self.policy in ("trivial", "resized_trivial"):
            images = apply_trivial_augment(images, rng)
        if self.erasing:
            images = erase_rectangles(images, rng, self.erasing)
        if (self.mixup or self.cutmix) and targets is not None:
            if weights is None:
                images, targets = mix_samples(images, targets, self.class_count, rng, self.mixup, self.cutmix)
            else:
                mix = partial(mix_samples, images, class_count=None, rng=rng, mixup=self.mixup, cutmix=self.cutmix)
                images, targets, weights = mix_weighted_samples(mix, targets, weights, self.class_count)
        return replace(batch, inputs=batch.inputs | {"pixels": images}, targets=targets, weights=weights)
