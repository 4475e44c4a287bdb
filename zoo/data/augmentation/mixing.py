"""Random erasing, mixup and CutMix of uint8 images: (batch, height, width, channels)."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from zoo.batching import to_device

ERASED_AREAS, MAX_ERASED_ASPECT_RATIO = (0.02, 0.25), 3


def erase_rectangles(images: Tensor, rng: np.random.Generator, probability: float) -> Tensor:
    """With `probability`, fill a random rectangle of each image with a random color (Zhong et al., 2020)."""
    batch_size, height, width, channels = images.shape
    areas = rng.uniform(*ERASED_AREAS, (batch_size, 1)) * (rng.random((batch_size, 1)) < probability)
    ratios = MAX_ERASED_ASPECT_RATIO ** rng.uniform(-1, 1, (batch_size, 1))
    masks = []
    for size, fractions in ((height, np.sqrt(areas * ratios)), (width, np.sqrt(areas / ratios))):
        offsets = (np.arange(size) + 0.5) / size - rng.random((batch_size, 1)) * (1 - fractions)
        masks.append((offsets >= 0) & (offsets < fractions))
    parameters = np.hstack([*masks, rng.integers(256, size=(batch_size, channels), dtype=np.uint8)])
    rows, columns, colors = to_device(parameters, images.device).split([height, width, channels], 1)
    is_erased = rows[:, :, None, None].logical_and(columns[:, None, :, None])
    return torch.where(is_erased, colors[:, None, None], images)


def mix_samples(
    images: Tensor, targets: Tensor, class_count: int | None, rng: np.random.Generator, mixup: float, cutmix: float
) -> tuple[Tensor, Tensor]:
    """Mix each sample with the previous one, and return float images and targets.

    `mixup` and `cutmix` are the alphas of the weight's beta distribution. If both are set, one is chosen at random.
    """
    images = images.to(torch.float32, copy=True)
    if cutmix and (not mixup or rng.random() < 0.5):
        sides = np.array(images.shape[1:3])
        box = np.round(sides * np.sqrt(1 - rng.beta(cutmix, cutmix))).astype(int)
        rows, columns = map(slice, corner := rng.integers(sides - box + 1), corner + box)
        images[:, rows, columns] = images[:, rows, columns].roll(1, 0)
        weight = 1 - box.prod() / sides.prod()
    else:
        weight = rng.beta(mixup, mixup)
        images = weight * images + (1 - weight) * images.roll(1, 0)
    targets = (one_hot(targets, class_count) if class_count else targets).float()
    return images, weight * targets + (1 - weight) * targets.roll(1, 0)


def mix_weighted_samples(
    mix: Callable[[Tensor], tuple[Tensor, Tensor]], targets: Tensor, weights: Tensor, class_count: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mixed images, targets and sample weights. Each source's target counts with its own weight.

    `mix` is `mix_samples` as a function of the targets alone.
    """
    targets = (one_hot(targets, class_count) if class_count else targets).float()
    terms = torch.column_stack([targets, torch.ones_like(weights)]) * weights[:, None]
    images, mixed = mix(terms)
    return images, (mixed[:, :-1] / mixed[:, -1:]).view_as(targets), mixed[:, -1]
