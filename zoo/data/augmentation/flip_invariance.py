"""A test of whether horizontal flips preserve the label, which takes a fraction of a second.

It fits kernel ridge regression to the gradient orientations and colors of a sample of the training images, once as
they are and once with their mirror images added. Flips pass if the leave-one-out error barely rises.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize, one_hot

from zoo.preprocessing import BatchIndexable

MAX_SAMPLES, MAX_CLASSES = 1000, 50
CHUNK_SIZE = 50  # images at full resolution
THUMBNAIL_SIZE, GRID_SIZE, ORIENTATION_COUNT = 28, 4, 8
RIDGE_PENALTY = 0.3
MIN_EXPLAINED_VARIANCE = 0.02  # below this, the sample is no evidence that flips are safe
MAX_ERROR_INCREASE, MAX_EXPLAINED_VARIANCE_LOSS = 0.05, 0.3  # both relative


def are_flips_label_preserving(pixels: BatchIndexable, rows: np.ndarray, targets: np.ndarray) -> bool:
    """Return whether the images `pixels[rows]` can be mirrored without changing their encoded `targets`."""
    error, mirrored_error = measure_errors(pixels, rows, targets)
    tolerance = min(MAX_ERROR_INCREASE * error, MAX_EXPLAINED_VARIANCE_LOSS * (1 - error))
    return 1 - error > MIN_EXPLAINED_VARIANCE and mirrored_error < error + tolerance


def measure_errors(pixels: BatchIndexable, rows: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """Return the leave-one-out squared error without and with mirror images, as fractions of the targets' variance."""
    indices, labels = _sample_targets(targets)
    chunks = np.split(rows[indices], range(CHUNK_SIZE, len(indices), CHUNK_SIZE))
    thumbnails = torch.cat([_create_thumbnails(pixels[chunk]) for chunk in chunks])
    features, mirrored = _extract_features(thumbnails), _extract_features(thumbnails.flip(3))
    distances, mirrored_distances = (torch.cdist(features, other).square() for other in (features, mirrored))
    bandwidth = distances.mean().clamp_min(1e-6)
    kernel = (-distances / bandwidth).exp()
    # Training on each image and its mirror image is the same as training with the sum of the two kernels.
    mirrored_kernel = kernel + (-mirrored_distances / bandwidth).exp()
    labels = labels - labels.mean(0)
    return _compute_relative_error(kernel, labels), _compute_relative_error(mirrored_kernel, labels)


def _sample_targets(targets: np.ndarray) -> tuple[np.ndarray, Tensor]:
    """Return the indices of a reproducible sample, and its targets as vectors: (samples, outputs)."""
    rng = np.random.default_rng(0)
    indices = rng.permutation(len(targets))
    is_multiclass = targets.dtype.kind == "i"
    if is_multiclass:  # so that each class has several samples
        classes = rng.permutation(np.unique(targets))[:MAX_CLASSES]
        indices = indices[np.isin(targets, classes)[indices]]
    indices = np.sort(indices[:MAX_SAMPLES])
    labels = torch.from_numpy(targets[indices])
    labels = one_hot(labels.unique(return_inverse=True)[1]) if is_multiclass else labels
    return indices, labels.reshape(len(indices), -1).float()


def _create_thumbnails(pixels: np.ndarray) -> Tensor:
    return adaptive_avg_pool2d(torch.from_numpy(pixels).permute(0, 3, 1, 2).float(), THUMBNAIL_SIZE)


def _extract_features(thumbnails: Tensor) -> Tensor:
    """Return grids of gradient orientation histograms, color and brightness: (samples, features)."""
    vertical, horizontal = torch.gradient(thumbnails.mean(1, keepdim=True), dim=(2, 3))
    angles = torch.arange(ORIENTATION_COUNT)[:, None, None] * 2 * torch.pi / ORIENTATION_COUNT
    # The strength of the gradient along each direction, minus half of its magnitude to narrow the bins.
    strengths = (horizontal * angles.cos() + vertical * angles.sin() - horizontal.hypot(vertical) / 2).relu()
    histograms = adaptive_avg_pool2d(strengths, GRID_SIZE).sqrt().flatten(1)
    chroma = thumbnails - thumbnails.mean(1, keepdim=True)
    colors = adaptive_avg_pool2d(torch.cat([chroma, -chroma], 1).relu(), 2).sqrt().flatten(1)
    brightness = adaptive_avg_pool2d(thumbnails.mean(1), GRID_SIZE).flatten(1)
    return torch.cat([normalize(histograms), colors / 40, brightness / 1000], 1)


def _compute_relative_error(kernel: Tensor, labels: Tensor) -> float:
    """Return kernel ridge regression's leave-one-out squared error over that of predicting the mean, 0."""
    inverse = torch.linalg.inv(kernel + RIDGE_PENALTY * torch.eye(len(kernel)))
    residuals = inverse @ labels / inverse.diagonal()[:, None]
    return float(residuals.square().sum() / labels.square().sum())
