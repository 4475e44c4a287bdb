"""The forward and backward passes, as one graph per batch shape."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zoo.models.capture import graphs
from zoo.utils import compat

MAX_GRAPH_COUNT = 256  # further shapes run eagerly


@dataclass
class GradientGraph:
    """The captured passes for one batch shape."""

    replay: Callable[[], None]
    inputs: list[Tensor]  # the static tensors that a replay reads
    gradients: list[Tensor | None]  # for each trainable parameter; None if the loss does not depend on it


class GradientGraphs:
    """Computes `model.compute_loss` and its gradients by replaying graphs, which are captured on first use.

    All graphs write to the same loss and gradient tensors. They are discarded when a parameter is frozen, unfrozen
    or reallocated, or when a module changes between training and evaluation mode.
    """

    def __init__(self, model: Any, forward_context: Callable[[], AbstractContextManager]) -> None:
        self.model, self.forward_context = model, forward_context
        self.loss = torch.zeros((), device=model.device)
        self.pool = graphs.GraphPool(model.device)
        self.graphs: dict[Hashable, GradientGraph] = {}
        self.model_signature: Any = None
        self.collect_modules()

    def collect_modules(self) -> None:
        """List the model's modules and tensors. That is too slow for every step."""
        self.modules = list(self.model.modules())
        self.tensors = [*self.model.parameters(), *self.model.buffers()]

    def compute_gradients(self, arguments: dict[str, Any]) -> Tensor:
        """Set each trainable parameter's `grad` for these `arguments` of `compute_loss`, and return the loss."""
        self._discard_stale_graphs()
        inputs: list[Tensor] = []
        key = _flatten_arguments(arguments, inputs)
        if key not in self.graphs and len(self.graphs) == MAX_GRAPH_COUNT:
            self._run_passes(arguments)
            return self.loss.clone()
        if key not in self.graphs:
            self.graphs[key] = self._capture_passes(arguments)
        graph = self.graphs[key]
        for static_tensor, tensor in zip(graph.inputs, inputs, strict=True):
            static_tensor.copy_(tensor)
        graph.replay()
        for weight, gradient in zip(self.weights, graph.gradients, strict=True):
            weight.grad = gradient
        return self.loss.clone()

    def _discard_stale_graphs(self) -> None:
        signature = [x.training for x in self.modules], [(x.requires_grad, x.data_ptr()) for x in self.tensors]
        if signature == self.model_signature:
            return
        self.model_signature = signature
        self.graphs.clear()
        self.model.zero_grad()
        self.pool.reset_memory()
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.gradients = {weight: torch.zeros_like(weight) for weight in self.weights}

    def _run_passes(self, arguments: dict[str, Any]) -> None:
        for weight in self.weights:
            weight.grad = None
        with self.forward_context():
            loss = self.model.compute_loss(**arguments)
        loss.backward()
        self.loss.copy_(loss.detach())
        used_weights = [weight for weight in self.weights if weight.grad is not None]
        compat.copy_tensors([self.gradients[x] for x in used_weights], [x.grad for x in used_weights])
        for weight in used_weights:
            weight.grad = self.gradients[weight]

    def _capture_passes(self, arguments: dict[str, Any]) -> GradientGraph:
        static_arguments = _clone_arguments(arguments, self.model.device)
        run_passes = partial(self._run_passes, static_arguments)
        with self._preserve_state(), self.pool.use_stream():
            run_passes()  # the warm-up: it selects kernels and allocates workspaces, which may synchronize
            if not self.graphs:
                self.pool.validate_function(run_passes)
        replay = self.pool.capture_graph(run_passes)
        inputs: list[Tensor] = []
        _flatten_arguments(static_arguments, inputs)
        return GradientGraph(replay, inputs, [weight.grad for weight in self.weights])

    @contextmanager
    def _preserve_state(self) -> Iterator[None]:
        """Restore the generators and the buffers, such as BatchNorm statistics, on exit."""
        buffers, device = list(self.model.buffers()), self.model.device
        copies = [buffer.clone() for buffer in buffers]
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                yield
        finally:
            for buffer, copy in zip(buffers, copies, strict=True):
                buffer.data.copy_(copy)


def _flatten_arguments(value: Any, tensors: list[Tensor]) -> Hashable:
    """Append the tensors within `value` to `tensors`. Return a key of their layouts and of all other values."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, dict):
        return tuple((name, _flatten_arguments(item, tensors)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(_flatten_arguments(item, tensors) for item in value)
    return value


def _clone_arguments(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {name: _clone_arguments(item, device) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_clone_arguments(item, device) for item in value)
    return value.to(device, copy=True) if isinstance(value, Tensor) else value
