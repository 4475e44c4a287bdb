"""The export formats, and the function that writes a graph in each."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from zoo.deploy.graphs import GraphSpec
from zoo.deploy.recurrent import trace_rnns_as_onnx_ops
from zoo.errors import ZooError
from zoo.utils import compat

TRACE_SHAPE = (3, 10)  # batch size and sequence length


@dataclass(frozen=True)
class Exporter:
    """An export format. `inference.graph_loading.GRAPH_LOADERS` has the function that loads it."""

    write_graph: Callable[[GraphSpec, Path], None]  # takes the graph's path without its suffix
    runtime_packages: tuple[str, ...]  # required to run the export
    export_packages: tuple[str, ...] = ()  # required to write it, in addition to zoo's dependencies


class StatelessModule(nn.Module):
    """Calls a module with weights that are the first input, so that the traced graph contains none."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        # A closure, because a submodule's parameters would be exported.
        self.call = lambda weights, inputs: torch.func.functional_call(module, weights, inputs)

    def forward(self, weights: dict[str, Tensor], inputs: tuple[Tensor, ...]) -> Any:
        return self.call(weights, inputs)


def _get_forward_shapes(graph: GraphSpec) -> tuple:
    """Return `graph.dynamic_shapes` by parameter of `forward`, where `*inputs` counts as one parameter."""
    is_variadic = inspect.getfullargspec(graph.module.forward).varargs is not None
    return (graph.dynamic_shapes,) if is_variadic else graph.dynamic_shapes


def _write_onnx(graph: GraphSpec, stem: Path) -> None:
    with trace_rnns_as_onnx_ops(graph.module):
        program = torch.onnx.export(
            graph.module,
            graph.create_inputs(*TRACE_SHAPE),
            input_names=list(graph.input_axes),
            output_names=graph.output_names,
            dynamic_shapes=_get_forward_shapes(graph),
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # its stack trace has local paths
    program.save(stem.with_suffix(".onnx"), external_data=False)


def _save_program(graph: GraphSpec, module: nn.Module, inputs: tuple, dynamic_shapes: tuple, stem: Path) -> None:
    """Trace `module`, which is `graph.module` or a wrapper of it, and save it as a .pt2 file."""
    with ExitStack() as stack:
        if any(isinstance(layer, nn.RNNBase) for layer in graph.module.modules()):
            compat.trace_recurrent_layers_as_loops(stack)
        program = torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes)
        program.example_inputs = None
        for submodule in program.graph_module.modules():
            for node in submodule.graph.nodes if isinstance(submodule, torch.fx.GraphModule) else ():
                node.meta.pop("stack_trace", None)  # it has local paths
        torch.export.save(program, stem.with_suffix(".pt2"))


def _write_pt2(graph: GraphSpec, stem: Path) -> None:
    _save_program(graph, graph.module, graph.create_inputs(*TRACE_SHAPE), _get_forward_shapes(graph), stem)


def _write_safetensors(graph: GraphSpec, stem: Path) -> None:
    # Tied weights are stored under one name, from which `functional_call` also sets the others.
    state = {id(value): (key, value) for key, value in graph.module.state_dict(keep_vars=True).items()}
    weights = {key: value.detach().contiguous() for key, value in sorted(state.values())}
    save_file(weights, stem.with_name("model.safetensors"))
    inputs = (weights, graph.create_inputs(*TRACE_SHAPE))
    _save_program(graph, StatelessModule(graph.module), inputs, (dict.fromkeys(weights), graph.dynamic_shapes), stem)


EXPORTERS = {
    "onnx": Exporter(_write_onnx, ("onnxruntime",), export_packages=("onnx", "onnxscript", "onnxruntime")),
    "pt2": Exporter(_write_pt2, ("torch",)),
    "safetensors": Exporter(_write_safetensors, ("torch", "safetensors")),
}


def get_exporter(format: str) -> Exporter:
    """Return the exporter for `format`, or raise ZooError if it is unknown or its packages are missing."""
    if not (exporter := EXPORTERS.get(format)):
        raise ZooError(f"`format` must be one of {', '.join(EXPORTERS)}, not {format}.")
    if not all(map(find_spec, exporter.export_packages)):
        raise ZooError(
            f"`format={format}` needs more packages: pip install {' '.join(exporter.export_packages)}\n"
            "If they have no build for this Python version, use Python 3.14, or set `format=pt2`"
        )
    return exporter
