"""Muon for the hidden weight matrices and AdamW for all other parameters, in one optimizer."""

from collections import defaultdict
from collections.abc import Callable
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from zoo.utils.hardware import has_native_bfloat16
from zoo.utils.sharding import gather_full_tensor, shard_like

MAX_CHUNK_ELEMENTS = 2**22
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # from Jordan et al., 2024


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return `matrices`, (count, rows, columns), with singular values near 1, by Newton-Schulz iteration."""
    is_tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    x = x.to(torch.bfloat16 if has_native_bfloat16(x.device) else x.dtype).contiguous()
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.mT if is_tall else x


class MuonAdamW(torch.optim.AdamW):
    """AdamW, except that parameter groups with `inner=True` are updated with Muon: orthogonalized momentum.

    The Muon updates are scaled to the RMS of AdamW's, so that one learning rate suits both.

    Example:
        >>> model = zoo.models.MLP(optimizer=partial(MuonAdamW, lr=5e-3))
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 3e-3,
        weight_decay: float = 0.05,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.99),
    ) -> None:
        """
        Args:
            params: The parameters or parameter groups to optimize.
            lr: The peak learning rate.
            weight_decay: The decoupled weight decay, as in AdamW.
            momentum: The momentum of the Muon updates.
            betas: The decay rates of AdamW's two moment estimates.
        """
        super().__init__(params, lr, betas, weight_decay=weight_decay)
        for group in self.param_groups:
            group["momentum"] = momentum

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("inner")]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            if group.get("inner"):
                self._update_muon_group(group)
        return loss

    @torch.no_grad()
    def _update_muon_group(self, group: dict[str, Any]) -> None:
        weights_by_shape = defaultdict(list)  # matrices of the same shape are orthogonalized in one batch
        for weight in group["params"]:
            if weight.grad is None:
                continue
            state = self.state[weight]
            if not state:  # AdamW expects a step count in every state that it loads
                state.update(step=torch.tensor(0.0), velocity=torch.zeros_like(weight))
            state["velocity"].lerp_(weight.grad, 1 - group["momentum"])
            weights_by_shape[weight.shape].append(weight)
        for shape, weights in weights_by_shape.items():
            for chunk in batched(weights, max(1, MAX_CHUNK_ELEMENTS // shape.numel())):
                self._update_matrices(chunk, group)

    def _update_matrices(self, weights: tuple[Any, ...], group: dict[str, Any]) -> None:
        """Apply orthogonalized Nesterov momentum to `weights`, which have gradients and the same shape."""
        directions = (weight.grad.lerp(self.state[weight]["velocity"], group["momentum"]) for weight in weights)
        matrices = torch.stack([gather_full_tensor(direction).flatten(1) for direction in directions])
        updates = orthogonalize_matrices(matrices)
        scale = 0.2 * max(updates.shape[1:]) ** 0.5
        lr = group["lr"]
        decay_factor = 1 - lr * group["weight_decay"]
        for weight, matrix in zip(weights, updates, strict=True):
            update = shard_like(matrix.reshape(weight.shape), weight)
            weight.mul_(decay_factor)
            if isinstance(lr, Tensor):  # as `alpha`, it would be read by the host
                weight.addcmul_(update, lr, value=-scale)
            else:
                weight.sub_(update, alpha=lr * scale)
