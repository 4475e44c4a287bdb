"""Fitting a classification head to the frozen text features of a few samples per class."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot, pad

from zoo.models.initialization.linear_head import fit_linear_head
from zoo.networks.pretrained.text_encoder import TextEncoder
from zoo.objectives import Objective

L2_PENALTY = 30.0  # few samples cannot select a better one
RIDGE_PENALTY = 0.3  # of the leave-one-out model, whose samples have a mean squared norm of 1
AUXILIARY_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)  # the auxiliary encoder's fractions of the features' variance
MIN_NAME_Z_SCORE = 2.0  # of the accuracy of the nearest class name, over chance


def fit_few_shot_head(
    features: Tensor,
    targets: Tensor,
    name_features: Tensor,
    objective: Objective,
    encoder: TextEncoder,
    sample_weights: Tensor | None = None,
) -> nn.Linear:
    """Return a linear head that weights the encoders by their accuracy, and learns from informative class names.

    Args:
        features: The encoder's outputs: (samples, features).
        targets: The class indices: (samples,).
        name_features: The encoder's outputs for the names of the classes: (classes, features).
        sample_weights: The samples' weights in the head's loss: (samples,). A name has weight 1.
    """
    scale = torch.ones_like(features[0])
    if encoder.auxiliary:
        scale = compute_feature_scales(features, targets, encoder.auxiliary.output_size)
    # Names differ from texts by a common offset, which says nothing about the classes.
    name_offsets = name_features - name_features.mean(0)
    if are_names_informative(scale * (features - features.mean(0)), targets, scale * name_offsets):
        features = torch.cat([features, features.mean(0) + name_offsets])
        targets = torch.cat([targets, torch.arange(len(name_features)).to(targets)])
        if sample_weights is not None:
            sample_weights = pad(sample_weights, (0, len(name_features)), value=1)
    head = fit_linear_head(scale * features, targets, objective, encoder, L2_PENALTY, sample_weights)
    head.weight.data.mul_(scale)
    return head


def compute_feature_scales(features: Tensor, targets: Tensor, auxiliary_size: int) -> Tensor:
    """Return a scale for each feature, which divides the variance between two encoders by leave-one-out error.

    The last `auxiliary_size` features are the second encoder's.
    """
    features = features - features.mean(0)
    is_auxiliary = torch.arange(features.size(1), device=features.device) >= features.size(1) - auxiliary_size
    variances = features.square().mean(0)
    encoder_variances = torch.where(is_auxiliary, variances[is_auxiliary].sum(), variances[~is_auxiliary].sum())

    def compute_scales(weight: Tensor) -> Tensor:
        return (torch.where(is_auxiliary, weight, 1 - weight) / encoder_variances.clamp_min(1e-12)).sqrt()

    indicators = one_hot(targets.long()).to(features)
    weights = torch.tensor(AUXILIARY_WEIGHTS).to(features)
    errors = torch.stack([compute_loo_error(features * compute_scales(weight), indicators) for weight in weights])
    # An average by approximate likelihood, because the best weight alone is noisy on few samples.
    return compute_scales((-len(features) * errors.clamp_min(1e-12).log()).softmax(0) @ weights)


def compute_loo_error(features: Tensor, targets: Tensor) -> Tensor:
    """Return the leave-one-out mean squared error of ridge regression with an intercept on centered `features`."""
    gram = features.T @ features
    gram.diagonal().add_(RIDGE_PENALTY)
    solved = torch.linalg.solve(gram, features.T)  # (features, samples)
    targets = targets - targets.mean(0)
    leverages = 1 / len(features) + (features * solved.T).sum(1, keepdim=True)
    return ((targets - features @ (solved @ targets)) / (1 - leverages)).square().mean()


def are_names_informative(features: Tensor, targets: Tensor, name_features: Tensor) -> bool:
    """Return whether the nearest class name predicts `targets` significantly better than chance."""
    predictions = (features @ normalize(name_features).T).argmax(1)
    target_counts, prediction_counts = (
        classes.bincount(minlength=len(name_features)) for classes in (targets, predictions)
    )
    expected_count = float((target_counts * prediction_counts).sum()) / len(targets)
    variance = expected_count * (1 - expected_count / len(targets))
    return int((predictions == targets).sum()) > expected_count + MIN_NAME_Z_SCORE * variance**0.5
