"""Retaining the classes that `init_from` weights know and the new training data lacks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zoo.objectives import Objective
from zoo.optim.factory import ParameterGroups

# The head weights of retained classes stay valid only if the features change little.
LR_FACTOR = 0.1
LOGIT_MARGIN = 12.0  # how far a masked logit is below the other classes' log-sum-exp, or below 0 for sigmoid


def mask_loss(objective: Objective, target: Any, retained_classes: list[str]) -> None:
    """Make the training loss ignore the outputs of `retained_classes`.

    Otherwise every sample would be a negative example of them.
    """
    names = set(retained_classes)
    objective.register_buffer("is_retained", torch.tensor([name in names for name in target.names]), persistent=False)
    objective.compute_sample_losses = partial(  # type: ignore[method-assign]
        _compute_masked_losses, objective.compute_sample_losses, objective, target.is_multiclass
    )


def _compute_masked_losses(
    compute_losses: Callable[..., Tensor], objective: Objective, is_softmax: bool, logits: Tensor, targets: Tensor
) -> Tensor:
    is_retained = objective.get_buffer("is_retained").to(logits.device)
    # A fixed margin below the log-sum-exp gives no gradient, even with label smoothing.
    reference = logits.masked_fill(is_retained, -torch.inf).logsumexp(1, True) if is_softmax else 0
    masked = torch.where(is_retained, reference - LOGIT_MARGIN, logits)
    return compute_losses(masked, targets)


def restrict_parameter_groups(groups: ParameterGroups, lr_factor: float) -> ParameterGroups:
    """Return parameter groups with a lower learning rate and no weight decay."""
    return [group | {"lr_factor": lr_factor * group["lr_factor"], "weight_decay": 0.0} for group in groups]


def freeze_batchnorm_statistics(network: nn.Module) -> None:
    """Stop updating BatchNorm's running statistics, which a subset of the classes would shift."""
    for module in network.modules():
        if getattr(module, "track_running_stats", False):
            module.eval()
