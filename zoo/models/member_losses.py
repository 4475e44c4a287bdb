"""The training loss of a tabular ensemble's members."""

import torch
from torch import Tensor

from zoo.networks.tabular.ensemble import InverseLink
from zoo.objectives import Objective


def compute_member_losses(objective: Objective, link: InverseLink, outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the losses, (..., rows), of `outputs` before the inverse link, (..., rows, outputs)."""
    if link.relative_std and objective.options.regression_loss == "mse" and not objective.custom_loss:
        # A skewed target gets the Poisson deviance, which like the squared error is minimal at the mean.
        log_ratios = link.to_log_ratios(outputs[..., 0])
        ratios = (1 + targets.float() * link.relative_std).clamp_min(0)
        half_deviances = log_ratios.clamp_max(20).exp() - ratios * (log_ratios + 1) + torch.xlogy(ratios, ratios)
        return 2 * half_deviances / min(link.relative_std**2, 2 * link.relative_std)
    member_targets = targets.expand(*outputs.shape[:-2], *targets.shape).flatten(0, outputs.ndim - 2)
    return objective.compute_sample_losses(link(outputs).flatten(0, -2), member_targets).view(outputs.shape[:-1])
