"""`zoo export`: a checkpoint as files that run without zoo."""

from pathlib import Path
from typing import Any

from zoo.artifacts.run_directories import resolve_output_target
from zoo.config.overrides import ConfigOverrides
from zoo.deploy.export_directory import export_model
from zoo.deploy.exporters import get_exporter
from zoo.errors import ZooError
from zoo.utils.formatting import format_path
from zoo.utils.log import log_info
from zoo.workflows.input_paths import list_input_paths
from zoo.workflows.model_loading import load_trained_model


def run_export(
    overrides: ConfigOverrides,
    ckpt_path: Any,
    format: str,
    output: str | Path | None,
    overwrite: bool,
    quantize: str | None,
    tolerance: float,
) -> Path | str:
    """Export a checkpoint, and return the location of the output directory."""
    get_exporter(format)  # checks for the packages that quantization imports
    _validate_quantization(overrides, format, quantize, tolerance)
    model, path, checkpoint = load_trained_model(overrides, ckpt_path, "cpu")
    model.network.validate_exportable()
    protected_inputs = list_input_paths(overrides, checkpoint, [ckpt_path])
    target = resolve_output_target(
        path, f"{format}-{quantize}" if quantize else format, output, overwrite, protected_inputs
    )
    if not (overwrite or target.is_in_run) and target.has_foreign_files("preprocessing.json"):
        raise ZooError(
            f"{format_path(target.location)} holds other files. Choose a new or empty `output` directory, "
            "or add `overwrite=true` to replace any files with the same names."
        )
    target.validate_writable(["README.md", "predict.py", "preprocessing.json"])
    quantize_export = None
    if quantize:
        from zoo.workflows.quantize import Quantizer  # imports Lightning and onnx

        quantize_export = Quantizer(overrides, path, checkpoint, tolerance).quantize_export
    with target.stage_directory(remove_obsolete=True) as staging_directory:
        export_model(model, checkpoint, format, staging_directory, quantize_export)
    log_info("Saved", f"{format_path(target.location)}, with a model card in README.md")
    return target.location


def _validate_quantization(overrides: ConfigOverrides, format: str, quantize: str | None, tolerance: float) -> None:
    if quantize not in (None, "int8"):
        raise ZooError(f"`quantize` must be int8, not {quantize}.")
    if quantize and format != "onnx":
        raise ZooError(f"`quantize={quantize}` does not support `format={format}`. Use `format=onnx`")
    if not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise ZooError(f"`tolerance` must be 0 or more, not {tolerance}.")
    if not quantize and "data.val" in overrides.options:
        raise ZooError("`data.val` applies only with `quantize=int8`. Add that, or remove it.")
