"""The weights of a tabular ensemble's groups, fitted to their validation outputs."""

import numpy as np
import torch
from torch import Tensor

from zoo.models.initialization.fold_data import minimize_loss
from zoo.objectives import Objective
from zoo.preprocessing.targets.conformal import compute_effective_size

MIN_PRIOR_COUNT, PRIOR_COUNT_PER_GROUP = 2, 0.5  # of a Dirichlet prior, which keeps small tables near equal weights


def fit_group_logits(
    objective: Objective,
    outputs: np.ndarray,
    targets: np.ndarray,
    device: torch.device,
    sample_weights: np.ndarray | None = None,
) -> Tensor:
    """Return the logits of the weights that minimize the training loss of `outputs`, (rows, groups, outputs)."""
    group_count = outputs.shape[1]
    if group_count == 1 or not np.isfinite(outputs).all():
        return torch.zeros(group_count)
    prior_count = max(MIN_PRIOR_COUNT, PRIOR_COUNT_PER_GROUP * group_count)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        group_outputs = torch.from_numpy(outputs).to(device).transpose(0, 1).contiguous()
        target_tensor = torch.from_numpy(targets).to(device)
        sample_count, weights = float(len(targets)), torch.ones((), device=device)
        if sample_weights is not None:
            sample_count = compute_effective_size(sample_weights)
            weights = torch.from_numpy(sample_weights / sample_weights.mean()).to(device)

        def compute_mean_loss(output: Tensor) -> Tensor:
            return (objective.compute_sample_losses(output, target_tensor) * weights).mean()

        def compute_loss(parameters: Tensor) -> Tensor:
            log_weights, log_scale = parameters[:-1].log_softmax(0), parameters[-1].clamp(-3, 3)
            mean = torch.tensordot(log_weights.exp(), group_outputs, 1)
            if objective.custom_loss:
                loss = compute_mean_loss(mean)
            elif objective.is_regression:  # the negative log likelihood, with the noise variance at its optimum
                loss = compute_mean_loss(mean).add(1e-12).log() / 2
            else:  # the scale stands for the temperature, which is fitted afterwards
                loss = compute_mean_loss(mean * log_scale.exp())
            return sample_count * loss - prior_count * log_weights.mean()

        logits = minimize_loss(compute_loss, torch.zeros(group_count + 1, device=device))[:-1]
    return logits.log_softmax(0).cpu()
