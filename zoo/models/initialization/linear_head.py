"""Fitting a linear head to fixed features with L-BFGS."""

import torch
from torch import Tensor, nn

from zoo.networks.pretrained.encoder import Encoder
from zoo.objectives import Objective

L2_PENALTIES = (30.0, 300.0, 3000.0, 30_000.0)
MIN_SAMPLES_TO_SELECT = 200  # smaller datasets get the first penalty
EXPECTED_PASS_COUNT = 300  # over the features, to select the penalty and to fit with and without the validation rows
UNIFORM_SCALE_FACTOR = 2.0  # multiplies the mean standard deviation, if all features get one scale


def fit_linear_head(
    features: Tensor,
    targets: Tensor,
    objective: Objective,
    encoder: Encoder,
    penalty: float | None = None,
    sample_weights: Tensor | None = None,
) -> nn.Linear:
    """Return the linear layer that minimizes the objective's loss with an L2 penalty.

    If the encoder's last features are already predictions, the layer is fitted as a correction to them.
    """
    inputs, offsets, mean, scale = _standardize(features, encoder)
    penalty = penalty or select_penalty(features, targets, objective, encoder, sample_weights)
    sample_weights = torch.ones_like(features[:, 0]) if sample_weights is None else sample_weights
    head = _fit_layer(inputs, offsets, targets, sample_weights, objective, penalty)
    with torch.no_grad():  # fold the standardization and the offsets into the layer
        head.weight.div_(scale)
        head.bias.sub_(head.weight @ mean)
        head.weight[:, features.size(1) - encoder.prediction_feature_count :].diagonal().add_(1)
    return head


def _standardize(features: Tensor, encoder: Encoder) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the standardized features, the predictions among `features` or zeros, and the mean and the scale."""
    std, mean = torch.std_mean(features, 0, correction=0)
    scale = std.clamp_min(0.05 * std.mean() + 1e-12)  # nearly constant features must not be magnified
    if encoder.has_uniform_feature_scale:  # one scale for all features is a better estimate on few samples
        scale = torch.full_like(scale, UNIFORM_SCALE_FACTOR * float(scale.mean()))
    prediction_count = encoder.prediction_feature_count
    offsets = features[:, -prediction_count:] if prediction_count else torch.zeros_like(features[:, :1])
    return (features - mean) / scale, offsets, mean, scale


def _fit_layer(
    features: Tensor, offsets: Tensor, targets: Tensor, sample_weights: Tensor, objective: Objective, penalty: float
) -> nn.Linear:
    """Return the layer for which `layer(features) + offsets` has the lowest penalized loss."""
    layer = nn.Linear(features.size(1), objective.output_count, device=features.device)
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    solver = torch.optim.LBFGS(layer.parameters(), max_iter=60, line_search_fn="strong_wolfe")

    def compute_loss_and_gradients() -> Tensor:
        solver.zero_grad()
        loss = (objective.compute_sample_losses(layer(features) + offsets, targets) * sample_weights).mean()
        loss = loss + penalty / len(features) * layer.weight.square().sum()
        loss.backward()
        return loss.detach()

    solver.step(compute_loss_and_gradients)
    return layer


def select_penalty(
    features: Tensor, targets: Tensor, objective: Objective, encoder: Encoder, sample_weights: Tensor | None = None
) -> float:
    """Increase the penalty for as long as the loss on a held-out quarter of the samples does not increase."""
    best_penalty, best_loss = L2_PENALTIES[0], torch.inf
    if len(features) < MIN_SAMPLES_TO_SELECT:
        return best_penalty
    features, offsets, *_ = _standardize(features, encoder)
    is_val = torch.arange(len(features), device=features.device) % 4 == 0
    sample_weights = torch.ones_like(features[:, 0]) if sample_weights is None else sample_weights
    train = features[~is_val], offsets[~is_val], targets[~is_val], sample_weights[~is_val]
    for penalty in L2_PENALTIES:
        layer = _fit_layer(*train, objective, penalty)
        output = layer(features[is_val]).detach() + offsets[is_val]
        loss = (objective.compute_sample_losses(output, targets[is_val]) * sample_weights[is_val]).mean().item()
        if loss > best_loss:
            break
        best_penalty, best_loss = penalty, loss
    return best_penalty
