"""Loading an exported graph. Each loader imports only its own format's runtime.

Exports contain a copy of this module.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from zoo.preprocessing.features.base import Feature

Graph = Callable[..., list[np.ndarray]]  # takes its input arrays as keyword arguments
GRAPH_BATCH_SIZE = 32
NO_EMBEDDINGS_MESSAGE = "`embeddings` needs the checkpoint, because an exported graph returns only predictions."


def _load_onnx(stem: Path) -> Graph:
    import onnxruntime

    session = onnxruntime.InferenceSession(stem.with_suffix(".onnx"))
    return lambda **inputs: session.run(None, inputs)


def _load_pt2(stem: Path, weights: dict | None = None) -> Graph:
    import torch

    program = torch.export.load(stem.with_suffix(".pt2")).module()

    @torch.no_grad()
    def run_program(**inputs: np.ndarray) -> list[np.ndarray]:
        tensors = tuple(map(torch.from_numpy, inputs.values()))
        outputs = program(weights, tensors) if weights else program(*tensors)
        return [output.numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]

    return run_program


def _load_safetensors(stem: Path) -> Graph:
    from safetensors.torch import load_file

    return _load_pt2(stem, dict(sorted(load_file(stem.with_name("model.safetensors")).items())))


# By format. Each takes the graph's path without its suffix.
GRAPH_LOADERS: dict[str, Callable[[Path], Graph]] = {
    "onnx": _load_onnx,
    "pt2": _load_pt2,
    "safetensors": _load_safetensors,
}


def load_graphs(directory: Path, format: str, is_generative: bool) -> dict[str, Graph]:
    """Return the graphs in an export's `directory`, by name."""
    names = ("encoder", "decoder") if is_generative else ("model",)
    return {name: GRAPH_LOADERS[format](directory / name) for name in names}


def to_graph_inputs(feature: Feature, arrays: dict[str, Any], rows: np.ndarray | slice) -> dict[str, np.ndarray]:
    """Return `rows` of the encoded `arrays` as graph inputs: uncentered float64 numbers, and int64 indices."""
    inputs = {name: array[rows] for name, array in arrays.items()}
    inputs |= {name: array.astype(np.int64) for name, array in inputs.items() if array.dtype == np.int32}
    return inputs | {name: inputs[name] + np.array(offsets) for name, offsets in feature.input_offsets.items()}
