"""Adaptive pooling built from plain reductions, because torch's has no deterministic backward pass on CUDA."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

OutputSize = int | Sequence[int | None] | None
Reduction = Callable[..., Tensor]  # torch.mean or torch.amax
MODULE_REDUCTIONS: dict[type, Callable] = {nn.AdaptiveAvgPool2d: torch.mean, nn.AdaptiveMaxPool2d: torch.amax}
FUNCTION_REDUCTIONS: dict[Any, Reduction] = {
    functional.adaptive_avg_pool2d: torch.mean,
    functional.adaptive_max_pool2d: torch.amax,
}


def pool_to_size(x: Tensor, output_size: OutputSize, reduce: Reduction = torch.mean) -> Tensor:
    """Reduce the last two dimensions of `x` to `output_size`, over torch's adaptive windows."""
    sizes = list(output_size) if isinstance(output_size, Sequence) else [output_size] * 2
    if sizes == [1, 1]:
        return reduce(x, (-2, -1), keepdim=True)
    for dim, size in zip((-2, -1), sizes, strict=True):
        length = x.size(dim)
        window_count = size or length
        if length % window_count == 0:
            x = reduce(x.unflatten(dim, (window_count, length // window_count)), dim)
            continue
        bounds = [(i * length // window_count, -(-(i + 1) * length // window_count)) for i in range(window_count)]
        windows = [x.narrow(dim, start, end - start) for start, end in bounds]
        x = torch.stack([reduce(window, dim) for window in windows], dim)
    return x


class ReductionPoolMode(TorchFunctionMode):
    """Redirects calls of the functional adaptive pooling to `pool_to_size`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in FUNCTION_REDUCTIONS:
            return pool_to_size(args[0], args[1], FUNCTION_REDUCTIONS[func])
        return func(*args, **(kwargs or {}))


def _run_with_reductions(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    with ReductionPoolMode():
        return forward(*args, **kwargs)


def replace_adaptive_pooling(network: nn.Module) -> None:
    """Replace all adaptive pooling in `network`, in place. Its state dict does not change."""
    module: Any
    for module in network.modules():
        if reduce := MODULE_REDUCTIONS.get(type(module)):
            module.forward = partial(pool_to_size, output_size=module.output_size, reduce=reduce)
        elif _calls_adaptive_pooling(module):  # such as VGG's head, or timm's avgmax pooling
            module.forward = partial(_run_with_reductions, module.forward)


def _calls_adaptive_pooling(module: nn.Module) -> bool:
    code = getattr(module.forward, "__code__", None)
    return any(name.startswith("adaptive_") for name in getattr(code, "co_names", ()))
