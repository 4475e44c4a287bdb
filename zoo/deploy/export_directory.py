"""Writing an export directory: verified graphs, preprocessing parameters, runtime code and a model card."""

import json
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from zoo.artifacts.checkpoints import Checkpoint
from zoo.artifacts.export_metadata import LOADABLE_FORMAT, write_export_metadata
from zoo.deploy.exporters import get_exporter
from zoo.deploy.graphs import GraphSpec, build_graph_specs
from zoo.deploy.model_card import QuantizationReport, render_model_card
from zoo.errors import ZooError
from zoo.inference.graph_loading import GRAPH_LOADERS, Graph
from zoo.inference.trained_model import PERSISTED_READ_OPTIONS, TrainedModel
from zoo.preprocessing import EnsembleInputs, Target
from zoo.utils.log import log_info

PACKAGE_DIRECTORY = Path(__file__).parent.parent
RUNTIME_PACKAGE = "zoo_runtime"  # the package name of the vendored files
ZOO_IMPORT = re.compile(r"(?m)^( *from )zoo\b")
# These files may import only each other from zoo, and must not import torch at module level.
VENDORED_FILES = (
    "errors.py",
    "prediction_options.py",
    "utils/formatting.py",
    "utils/log.py",
    "utils/options.py",
    "utils/scalars.py",
    "utils/threads.py",
    "readers/**/*.py",
    "preprocessing/**/*.py",
    "inference/prediction_loop.py",
    "inference/graph_decoder.py",
    "inference/graph_loading.py",
    "deploy/runtime/model.py",
)
SCRIPTS = ("predict.py", "read.py")
PARITY_SHAPES = [(1, 1), (2, 5), (7, 33)]  # batch sizes and sequence lengths, which all differ from TRACE_SHAPE
TOLERANCE = 1e-4


def export_model(
    model: TrainedModel,
    checkpoint: Checkpoint,
    format: str,
    directory: Path,
    quantize: Callable[[TrainedModel, Path], QuantizationReport] | None = None,
) -> None:
    """Write `model` into `directory`. `quantize` replaces the graphs there, once they are verified."""
    graphs = write_graphs(model, format, directory)
    report = quantize(model, directory) if quantize else {}
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        (directory / "README.md").write_text(render_model_card(model, checkpoint, format, graphs, report), "utf-8")
    write_preprocessing(directory, model, format)
    write_runtime(directory, model)
    if format == LOADABLE_FORMAT:
        properties = {"name": model.name, "parameter_count": model.parameter_count}
        write_export_metadata(checkpoint, directory, **properties, quantize="int8" if quantize else None)


def write_graphs(model: TrainedModel, format: str, directory: Path) -> dict[str, GraphSpec]:
    """Write the graphs of `model`, and return their specs. Raise ZooError if their outputs differ from the model's."""
    exporter = get_exporter(format)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        graphs = build_graph_specs(model)
        for name, graph in graphs.items():
            exporter.write_graph(graph, directory / name)
            validate_parity(graph, GRAPH_LOADERS[format](directory / name), name, model.data_spec.target)
    return graphs


def validate_parity(spec: GraphSpec, exported: Graph, name: str, target: Target) -> None:
    """Raise ZooError if `exported` fails, or differs from `spec.module` by more than TOLERANCE.

    Regression outputs are compared as z-scores, so the tolerance is relative to their spread, not their offset.
    """
    max_error = 0.0
    for batch_size, length in PARITY_SHAPES:
        inputs = spec.create_inputs(batch_size, length)
        arrays = {key: tensor.numpy() for key, tensor in zip(spec.input_axes, inputs, strict=True)}
        outputs = spec.module(*inputs)
        expected_outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        try:
            for array, tensor in zip(exported(**arrays), expected_outputs, strict=True):
                actual, expected = target.standardize_output(array), target.standardize_output(tensor.numpy())
                np.testing.assert_allclose(actual, expected, TOLERANCE, TOLERANCE, strict=True)
                max_error = max(max_error, abs(actual - expected).max())
        except Exception as error:  # each runtime has its own exception types for an axis that was traced as static
            cause = " ".join(str(error).split())[:300]
            raise ZooError(
                f"The exported {name} disagrees with the checkpoint at batch size {batch_size} and "
                f"length {length}, so nothing was written: {cause}"
            ) from error
    log_info("Checked", f"{name} at {len(PARITY_SHAPES)} other shapes, to within {max_error:.0e}")


def write_preprocessing(directory: Path, model: TrainedModel, format: str) -> None:
    """Write preprocessing.json, and each tokenizer as a separate file."""
    config: dict[str, Any] = {"format": format, "reading": _select_exported_options(vars(model.read_options))}
    for role, serialized in model.data_spec.to_dict().items():
        ((type_name, fields),) = serialized.items()
        if tokenizer := fields.pop("tokenizer_json", None):
            (directory / f"{role}_tokenizer.json").write_text(tokenizer, "utf-8")
        config[role] = {"kind": type_name.lower(), **fields}
    if isinstance(feature := model.data_spec.inputs, EnsembleInputs):  # `to_dict` omits its members' read options
        config["inputs"]["read_options"] = list(map(_select_exported_options, feature.read_options))
    (directory / "preprocessing.json").write_text(json.dumps(config, indent=1), "utf-8")


def _select_exported_options(read_options: dict[str, Any]) -> dict[str, Any]:
    """Return the persisted read options except `root`, which is a machine-specific path."""
    return {name: read_options[name] for name in PERSISTED_READ_OPTIONS if name in read_options and name != "root"}


def write_runtime(directory: Path, model: TrainedModel) -> None:
    """Copy the scripts and VENDORED_FILES, with their imports of zoo redirected to RUNTIME_PACKAGE."""

    def write_module(path: Path, code: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(ZOO_IMPORT.sub(rf"\1{RUNTIME_PACKAGE}", code), "utf-8")

    package = directory / RUNTIME_PACKAGE
    for path in (path for pattern in VENDORED_FILES for path in PACKAGE_DIRECTORY.glob(pattern)):
        write_module(package / path.relative_to(PACKAGE_DIRECTORY), path.read_text("utf-8"))
    for name in SCRIPTS:
        write_module(directory / name, (PACKAGE_DIRECTORY / "deploy" / "runtime" / name).read_text("utf-8"))
    # Import only this model's classes, so that a tabular export needs neither Pillow nor tokenizers.
    classes = dict.fromkeys([*model.data_spec.inputs.required_types, type(model.data_spec.target)])
    imports = "".join(f"from {cls.__module__} import {cls.__name__}\n" for cls in classes)
    write_module(package / "preprocessing" / "__init__.py", imports)
    write_module(package / "__init__.py", '"""A copy of zoo\'s readers and preprocessing, made at export time."""\n')
