"""Image augmentation of whole batches."""

import math

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as F

from zoo.batching import Batch
from zoo.data.augmentation.geometric import crop_and_resize_images, sample_crop_boxes
from zoo.data.augmentation.policies import ImageAugmentation
from zoo.data.augmentation.trivial_augment import TRANSFORMS

BILINEAR = F.InterpolationMode.BILINEAR


def augment_random_batch(policy, seed=0, **options):
    """Return the original pixels and the augmented batch."""
    pixels = torch.from_numpy(np.random.default_rng(0).integers(0, 255, (32, 16, 20, 3), np.uint8))
    batch = Batch({"pixels": pixels.clone()}, torch.arange(32) % 2, np.arange(32), 1, seed)
    return pixels, ImageAugmentation(policy, policy != "crop", 2, **options)(batch)


@pytest.mark.parametrize("policy", ["flip", "crop", "crop_flip", "trivial", "resized_crop", "resized_trivial"])
def test_augmentation_depends_only_on_the_seed(policy):
    first, same, other = (augment_random_batch(policy, seed=seed)[1].inputs["pixels"] for seed in (0, 0, 1))
    assert first.shape == (32, 16, 20, 3) and first.equal(same) and not first.equal(other)


def test_crop_shifts_and_flip_mirrors():
    originals, batch = augment_random_batch("flip")
    for original, image in zip(originals, batch.inputs["pixels"], strict=True):
        assert image.equal(original) or image.equal(original.flip(1))
    originals, batch = augment_random_batch("crop")
    for original, image in zip(originals, batch.inputs["pixels"], strict=True):
        assert any(image[1:-1, 1:-1].equal(original[y : y + 14, x : x + 18]) for y in range(3) for x in range(3))


def test_mixup_uses_one_weight_for_images_and_labels():
    originals, batch = augment_random_batch("none", mixup=2.0)
    weight = batch.targets[0, 0]
    assert 0 < weight < 1 and batch.targets.sum(1).allclose(torch.ones(32))
    torch.testing.assert_close(batch.inputs["pixels"][0], weight * originals[0] + (1 - weight) * originals[-1])


def test_cutmix_weights_the_labels_by_area():
    originals, batch = augment_random_batch("none", cutmix=2.0)
    is_own, is_pasted = ((batch.inputs["pixels"][0] == originals[index]).all(2) for index in (0, -1))
    assert (is_own ^ is_pasted).all() and is_own.any() and is_pasted.any()
    torch.testing.assert_close(batch.targets[0], torch.stack([is_own, is_pasted]).float().mean((1, 2)))


def test_erasing_fills_one_rectangle_in_a_fraction_of_the_images():
    originals, batch = augment_random_batch("none", erasing=0.5)
    masks = (batch.inputs["pixels"] != originals).any(3)
    assert 8 < masks.flatten(1).any(1).sum() < 24
    for image, mask in zip(batch.inputs["pixels"], masks, strict=True):
        assert mask.equal(mask.any(1)[:, None] & mask.any(0)) and mask.float().mean() < 0.33
        assert (image[mask] == image[mask][:1]).all()


def test_resized_crop_matches_pillow():
    pixels = np.random.default_rng(0).integers(0, 255, (32, 16, 20, 3), np.uint8)
    actual = crop_and_resize_images(torch.from_numpy(pixels), np.random.default_rng(1), 0.35, flip=False).numpy()
    corners, sizes = sample_crop_boxes(np.random.default_rng(1), 32, 0.35)
    assert sizes.prod(1).min() > 0.35 and (corners + sizes).max() <= 1 and (sizes[:, 0] / sizes[:, 1]).max() <= 4 / 3
    for image, crop, box in zip(pixels, actual, np.hstack([corners, corners + sizes]) * [20, 16, 20, 16], strict=True):
        expected = Image.fromarray(image).resize((20, 16), Image.Resampling.BILINEAR, tuple(box))
        assert abs(np.asarray(expected, int) - crop).max() <= 1


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("shift_x", lambda image, s: F.affine(image, 0, [-32 * s, 0], 1, [0, 0], BILINEAR)),
        ("shear_y", lambda image, s: F.affine(image, 0, [0, 0], 1, [0, np.degrees(np.arctan(0.99 * s))], BILINEAR)),
        ("rotation", lambda image, s: F.rotate(image, 135 * s, BILINEAR)),
        ("brightness", lambda image, s: F.adjust_brightness(image, 1 + 0.99 * s)),
        ("saturation", lambda image, s: F.adjust_saturation(image, 1 + 0.99 * s)),
        ("contrast", lambda image, s: F.adjust_contrast(image, 1 + 0.99 * s)),
        ("sharpness", lambda image, s: F.adjust_sharpness(image, 1 + 0.99 * s)),
        ("posterize", lambda image, s: F.posterize(image, 8 - round(6 * abs(s)))),
        ("solarize", lambda image, s: F.solarize(image, math.ceil(255 * (1 - abs(s))))),
        ("autocontrast", lambda image, s: F.autocontrast(image)),
    ],
)
def test_batched_transforms_match_torchvision(name, reference):
    images = torch.from_numpy(np.random.default_rng(0).integers(20, 200, (3, 3, 16, 20), np.uint8))
    strengths = [-0.4, 0.1, 0.3]
    actual = TRANSFORMS[name](images.float(), np.array(strengths)).clamp(0, 255)
    expected = torch.stack(list(map(reference, images, strengths)))
    assert (actual - expected)[..., 1:-1, 1:-1].abs().max() < 2


@pytest.mark.parametrize("policy", ["auto", "resized_trivial"])
def test_augmentation_never_reads_device_values(policy):
    """Meta tensors have no values, so any operation that synchronizes would raise."""
    pixels = torch.empty((8, 16, 20, 3), dtype=torch.uint8, device="meta")
    batch = Batch({"pixels": pixels}, torch.zeros(8, dtype=torch.int64, device="meta"), np.arange(8), 1, 0)
    batch = ImageAugmentation(policy, True, 2, erasing=0.5, cutmix=1)(batch)
    assert batch.inputs["pixels"].is_meta and batch.inputs["pixels"].shape == pixels.shape
    assert batch.targets.shape == (8, 2)
