"""Rewriting an ONNX graph with int8 weights, and optionally with onnxruntime's integer matrix products.

onnxruntime's `quantize_dynamic` gives a whole batch of activations one scale, so that each prediction depends on the
other inputs. Here, each token has its own scale.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, numpy_helper
from onnx.helper import make_node, make_opsetid

MIN_WEIGHT_SIZE = 1024  # smaller tensors, such as most heads, save little
MIN_CHANNEL_SIZE = 16  # each channel needs a float32 scale
MAX_LEVEL = 127
MAX_INTEGER_PRODUCT_LEVEL = 63  # CPUs without VNNI add pairs of products in int16, which larger weights would saturate
INTEGER_PRODUCT = "MatMulIntegerToFloat"
CONSTANTS: dict[str, np.ndarray] = {
    "int8.last_axis": np.array([-1]),
    "int8.epsilon": np.array(1e-12, np.float32),
    "int8.scale": np.array(1 / MAX_LEVEL, np.float32),
    "int8.zero_point": np.array(MAX_LEVEL + 1, np.uint8),
}


def quantize_graph(source: Path, destination: Path, quantize_activations: bool) -> tuple[int, int]:
    """Write the graph with int8 weights, and return the bytes of its weights before and after.

    With `quantize_activations`, the linear layers of sequences compute in int8. All other weights are converted back
    to float32 when a session is created.
    """
    model = onnx.load(source)
    graph = model.graph
    original_size = sum(tensor.ByteSize() for tensor in graph.initializer)
    consumers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
    for node in graph.node:
        for index, name in enumerate(node.input):
            consumers[name].append((node, index))
    has_subgraphs = any(item.HasField("g") for node in graph.node for item in node.attribute)  # may read any weight

    nodes, integer_weights = [], set()
    for tensor in list(graph.initializer):
        name, uses = tensor.name, consumers[tensor.name]
        if not (axes := _get_reduced_axes(tensor, uses)):
            continue
        is_linear = len(tensor.dims) == 2 and all((node.op_type, index) == ("MatMul", 1) for node, index in uses)
        is_integer = quantize_activations and is_linear and not has_subgraphs
        max_level = MAX_INTEGER_PRODUCT_LEVEL if is_integer else MAX_LEVEL
        levels, scales = _quantize_weight(numpy_helper.to_array(tensor), axes, max_level)
        tensor.CopyFrom(numpy_helper.from_array(levels, f"{name}.int8"))
        graph.initializer.append(numpy_helper.from_array(scales[0] if is_integer else scales, f"{name}.scales"))
        if is_integer:
            integer_weights.add(name)
        else:  # not DequantizeLinear, which onnxruntime would run on every call
            nodes.append(make_node("Cast", [f"{name}.int8"], [f"{name}.levels"], to=TensorProto.FLOAT))
            nodes.append(make_node("Mul", [f"{name}.levels", f"{name}.scales"], [name]))

    quantized_activations = set()
    for node in graph.node:
        if not integer_weights.intersection(node.input):
            nodes.append(node)
            continue
        if node.input[0] not in quantized_activations:  # attention's three projections share their input
            quantized_activations.add(node.input[0])
            nodes += _build_activation_quantizer(node.input[0])
        nodes += _build_integer_product(*node.input, *node.output)
    graph.ClearField("node")
    graph.node.extend(nodes)
    if integer_weights:
        graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in CONSTANTS.items())
        model.opset_import.append(make_opsetid("com.microsoft", 1))
    onnx.save(model, destination)
    return original_size, sum(tensor.ByteSize() for tensor in graph.initializer)


def has_integer_products(path: Path) -> bool:
    """Return whether any layer of the graph at `path` computes in int8."""
    return any(node.op_type == INTEGER_PRODUCT for node in onnx.load(path).graph.node)


def _get_reduced_axes(tensor: TensorProto, uses: list[tuple[NodeProto, int]]) -> tuple[int, ...]:
    """Return the axes of `tensor` along which elements share a scale, or () if it stays as it is."""
    shape = np.array(tensor.dims, int)
    if tensor.data_type != TensorProto.FLOAT or len(shape) < 2 or shape.prod() < MIN_WEIGHT_SIZE or not uses:
        return ()
    candidates = [_get_input_axes(node, index, len(shape)) for node, index in uses]
    is_suitable = all(candidates) and shape.take(candidates[0]).prod() >= MIN_CHANNEL_SIZE
    return candidates[0] if is_suitable and np.isfinite(numpy_helper.to_array(tensor)).all() else ()


def _get_input_axes(node: NodeProto, index: int, rank: int) -> tuple[int, ...]:
    """Return the axes that span one output channel of the input `index` of `node`, or () if it is not a weight."""
    match node.op_type, index:
        case "MatMul", 1:
            return (-2,)
        case "Gemm", 1:
            return (-1,) if any(item.name == "transB" and item.i for item in node.attribute) else (-2,)
        case ("Conv", 1) | ("Gather", 0):  # filters, or embeddings
            return tuple(range(1, rank))
        case ("MatMul" | "Transpose" | "Split", 0) | ("LSTM" | "GRU", 1 | 2):  # Split reorders an RNN's gates
            return (-1,)
    return ()


def _quantize_weight(weight: np.ndarray, axes: tuple[int, ...], max_level: int) -> tuple[np.ndarray, Any]:
    """Return int8 levels and symmetric float32 scales, whose product approximates `weight`."""
    scales = np.maximum(abs(weight).max(axes, keepdims=True) / max_level, np.finfo(np.float32).tiny)
    return np.round(weight / scales).astype(np.int8), scales


def _build_activation_quantizer(x: str) -> list[NodeProto]:
    """Return the nodes that divide each row of `x` by its largest magnitude, and round it to uint8."""
    return [
        make_node("Abs", [x], [f"{x}.abs"]),
        make_node("ReduceMax", [f"{x}.abs", "int8.last_axis"], [f"{x}.max"]),
        make_node("Add", [f"{x}.max", "int8.epsilon"], [f"{x}.range"]),
        make_node("Div", [x, f"{x}.range"], [f"{x}.normalized"]),
        make_node("QuantizeLinear", [f"{x}.normalized", "int8.scale", "int8.zero_point"], [f"{x}.uint8"]),
    ]


def _build_integer_product(x: str, weight: str, output: str) -> list[NodeProto]:
    """Return the nodes that compute `output = x @ weight` from the quantized forms of both."""
    inputs = [f"{x}.uint8", f"{weight}.int8", "int8.scale", f"{weight}.scales", "int8.zero_point"]
    return [
        make_node(INTEGER_PRODUCT, inputs, [f"{output}.unscaled"], domain="com.microsoft"),
        make_node("Mul", [f"{output}.unscaled", f"{x}.range"], [output]),
    ]
