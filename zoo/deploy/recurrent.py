"""Exporting LSTM and GRU layers to ONNX with a dynamic sequence length. By default, tracing unrolls them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

# For each gate in ONNX's order, its index in torch's order.
GATE_ORDER = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}


def _forward_as_onnx_op(layer: nn.RNNBase, sequences: Tensor) -> tuple[Tensor, None]:
    def reorder_gates(parameter_name: str) -> Tensor:
        gates = layer.get_parameter(f"{parameter_name}_l0").split(layer.hidden_size)
        return torch.cat([gates[index] for index in GATE_ORDER[layer.mode]])[None]

    biases = torch.cat([reorder_gates("bias_ih"), reorder_gates("bias_hh")], 1)
    inputs = sequences.transpose(0, 1)  # (length, batch, input size)
    states = torch.onnx.ops.symbolic(
        layer.mode,
        [inputs, reorder_gates("weight_ih"), reorder_gates("weight_hh"), biases],
        {"hidden_size": layer.hidden_size} | ({"linear_before_reset": 1} if layer.mode == "GRU" else {}),
        dtype=inputs.dtype,
        shape=(inputs.size(0), 1, inputs.size(1), layer.hidden_size),
    )
    return states[:, 0].transpose(0, 1), None


@contextmanager
def trace_rnns_as_onnx_ops(module: nn.Module) -> Iterator[None]:
    """Trace each single-layer, unidirectional RNN of `module` as one ONNX operator."""
    with ExitStack() as stack:
        for layer in module.modules():
            is_single_rnn = isinstance(layer, nn.RNNBase) and layer.num_layers == 1 and not layer.bidirectional
            if is_single_rnn and layer.batch_first and layer.bias:
                layer.forward = partial(_forward_as_onnx_op, layer)  # type: ignore[arg-type]
                stack.callback(delattr, layer, "forward")
        yield
