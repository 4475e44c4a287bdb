"""A stand-in for CUDA graphs on a CPU, for the tests and for the rehearsals of the GPU scripts.

Like a CUDA graph, it runs no Python code of the captured function again. It repeats the recorded operators with
their recorded scalars on the same memory, and rejects the operators that would synchronize with the host.
"""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from zoo.models.capture import graphs

aten = torch.ops.aten
SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def is_synchronizing(operator, args):
    if operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operator is aten.lift_fresh.default:  # torch.tensor(list) copies from the host
        return args[0].ndim > 0
    return not SYNCHRONIZING_TAGS.isdisjoint(operator.tags)


def get_address(tensor):
    return tensor.untyped_storage().data_ptr()


class OperatorRecorder(TorchDispatchMode):
    """Records operators with their operands and results, and the initial values of the tensors that they use."""

    def __init__(self):
        super().__init__()
        self.calls, self.initial_values, self.addresses = [], [], set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if is_synchronizing(operator, args):
            raise graphs.UncapturableError(f"the step synchronizes with the host in {operator}")
        if operator.namespace == "profiler" or operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs or {})
        operands = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))
        for tensor in tree_leaves(operands):
            if isinstance(tensor, Tensor) and get_address(tensor) not in self.addresses:
                self.addresses.add(get_address(tensor))
                self.initial_values.append((tensor.untyped_storage(), tensor.untyped_storage().clone()))
        result = operator(*args, **kwargs or {})
        outputs = tree_leaves(tree_map_only(Tensor, Tensor.detach, result))
        self.addresses.update(get_address(output) for output in outputs if isinstance(output, Tensor))
        self.calls.append((operator, operands, outputs, torch.is_grad_enabled()))
        return result

    def replay(self):
        for operator, (args, kwargs), outputs, is_grad_enabled in self.calls:
            with torch.set_grad_enabled(is_grad_enabled):  # oneDNN's LSTM returns its workspace only if it is enabled
                results = tree_leaves(operator(*args, **kwargs))
            for output, result in zip(outputs, results, strict=True):
                if isinstance(output, Tensor) and get_address(output) != get_address(result):
                    output.copy_(result)


class SimulatedGraphPool:
    """Has the interface of `graphs.GraphPool`."""

    device_type = "cpu"
    capture_count = 0

    def __init__(self, device):
        self.use_stream = nullcontext

    def reset_memory(self):
        pass

    def validate_function(self, function):
        with OperatorRecorder():
            function()

    def capture_graph(self, function):
        SimulatedGraphPool.capture_count += 1
        with torch.random.fork_rng([]), OperatorRecorder() as recorder:
            function()
        for storage, initial_value in recorder.initial_values:  # a capture runs nothing
            storage.copy_(initial_value)
        return recorder.replay


def simulate_graphs(set_attribute=setattr):
    """Make `model.cuda_graph` use `SimulatedGraphPool`, and make networks take their GPU code paths."""
    set_attribute(graphs, "GraphPool", SimulatedGraphPool)
    set_attribute(SimulatedGraphPool, "capture_count", 0)
    set_attribute(Tensor, "is_cpu", False)
