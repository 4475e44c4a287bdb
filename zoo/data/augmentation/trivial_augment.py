"""TrivialAugment Wide (Müller and Hutter, 2021), applied to whole batches.

Each image gets one random transform, at a random strength in [-1, 1]. Images with the same transform are processed
together. The transforms take floats in [0, 255], of shape (batch, channels, height, width).
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, pad
from torchvision.transforms.v2.functional import equalize, rgb_to_grayscale

from zoo.batching import to_device

MAX_SHEAR, MAX_SHIFT, MAX_ROTATION, MAX_BLEND = 0.99, 32, np.radians(135), 0.99


def _broadcast_per_image(values: np.ndarray, images: Tensor) -> Tensor:
    return to_device(values.astype(np.float32), images.device).view(-1, 1, 1, 1)


def _apply_affine(images: Tensor, matrices: np.ndarray) -> Tensor:
    """Resample the images. Each (2, 3) matrix maps output pixels to input pixels, with the origin at the center."""
    height, width = images.shape[2:]
    scaled = to_device((matrices / [[width / 2], [height / 2]]).astype(np.float32), images.device)
    x, y = (torch.arange(size, device=images.device) - (size - 1) / 2 for size in (width, height))
    x_weights, y_weights, shift = scaled[:, None, None].unbind(-1)
    return grid_sample(images, x_weights * x[:, None] + y_weights * y[:, None, None] + shift, align_corners=False)


def _shear_or_shift_images(images: Tensor, strengths: np.ndarray, entry: tuple[int, int], magnitude: float) -> Tensor:
    """Apply the identity matrix with `entry` set to `magnitude * strengths`."""
    matrices = np.tile(np.eye(2, 3), (len(images), 1, 1))
    matrices[:, *entry] = magnitude * strengths
    return _apply_affine(images, matrices)


def rotate_images(images: Tensor, strengths: np.ndarray) -> Tensor:
    cos, sin = np.cos(MAX_ROTATION * strengths), np.sin(MAX_ROTATION * strengths)
    return _apply_affine(images, np.array([[cos, -sin, 0 * cos], [sin, cos, 0 * cos]]).transpose(2, 0, 1))


def _blend_images(images: Tensor, strengths: np.ndarray, degrade: Callable[[Tensor], Tensor]) -> Tensor:
    """Move each image away from `degrade(image)`, or toward it if its strength is negative."""
    return images + (images - degrade(images)) * _broadcast_per_image(MAX_BLEND * strengths, images)


def _compute_mean_gray(images: Tensor) -> Tensor:
    return rgb_to_grayscale(images).mean((2, 3), keepdim=True)


def _blur_images(images: Tensor) -> Tensor:
    return (9 * avg_pool2d(pad(images, [1] * 4, "replicate"), 3, 1) + 4 * images) / 13


def posterize_images(images: Tensor, strengths: np.ndarray) -> Tensor:
    step = _broadcast_per_image(2 ** np.round(6 * abs(strengths)), images)
    return (images / step).floor() * step


def solarize_images(images: Tensor, strengths: np.ndarray) -> Tensor:
    return torch.where(images >= _broadcast_per_image(255 * (1 - abs(strengths)), images), 255 - images, images)


def apply_autocontrast(images: Tensor, strengths: np.ndarray) -> Tensor:
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return torch.where(high > low, (images - low) * 255 / (high - low), images)


TRANSFORMS: dict[str, Callable[[Tensor, np.ndarray], Tensor]] = {
    "none": lambda images, _: images,
    "shear_x": partial(_shear_or_shift_images, entry=(0, 1), magnitude=MAX_SHEAR),
    "shear_y": partial(_shear_or_shift_images, entry=(1, 0), magnitude=MAX_SHEAR),
    "shift_x": partial(_shear_or_shift_images, entry=(0, 2), magnitude=MAX_SHIFT),
    "shift_y": partial(_shear_or_shift_images, entry=(1, 2), magnitude=MAX_SHIFT),
    "rotation": rotate_images,
    "brightness": partial(_blend_images, degrade=torch.zeros_like),
    "saturation": partial(_blend_images, degrade=rgb_to_grayscale),
    "contrast": partial(_blend_images, degrade=_compute_mean_gray),
    "sharpness": partial(_blend_images, degrade=_blur_images),
    "posterize": posterize_images,
    "solarize": solarize_images,
    "autocontrast": apply_autocontrast,
    "equalize": lambda images, _: equalize(images.byte()).float(),
}


def apply_trivial_augment(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """Return an augmented copy of `pixels`: uint8, of shape (batch, height, width, channels)."""
    transform_indices = rng.integers(len(TRANSFORMS), size=len(pixels))
    order = to_device(np.argsort(transform_indices, kind="stable"), pixels.device)
    counts = np.bincount(transform_indices, minlength=len(TRANSFORMS)).tolist()
    groups = pixels[order].permute(0, 3, 1, 2).float().split(counts)
    transformed = [
        transform(images, rng.uniform(-1, 1, len(images)))
        for transform, images in zip(TRANSFORMS.values(), groups, strict=True)
        if len(images)
    ]
    augmented = torch.cat(transformed).round().clamp(0, 255).byte().permute(0, 2, 3, 1)
    return torch.empty_like(pixels).index_copy(0, order, augmented)
