"""The model card, which is an export's README.md."""

import textwrap
from collections.abc import Iterator

from zoo import __version__
from zoo.artifacts.checkpoints import Checkpoint, get_backtest_scores, get_members
from zoo.deploy.exporters import EXPORTERS
from zoo.deploy.graphs import GraphSpec
from zoo.inference import TrainedModel
from zoo.networks.pretrained.timm_source import BackboneSource
from zoo.preprocessing import DataSpec, Images
from zoo.utils.formatting import format_scores

READER_PACKAGES = ("numpy", "pyarrow", "python-dateutil", "python-calamine")
QuantizationReport = dict[str, str]  # lines of text by topic; empty for a float32 export


def _format_pretrained_source(role: str, name: str, revision: str | None) -> str:
    return f"Pretrained:  {role} {name}" + (f", revision {revision}" if revision else "")


def _format_provenance(checkpoint: Checkpoint) -> list[str]:
    """Return a line for each pretrained model that training started from."""
    feature = DataSpec.from_dict(checkpoint["zoo"]["description"]).inputs
    lines = [_format_pretrained_source(*source) for source in feature.pretrained_sources]
    hparams = checkpoint["hyper_parameters"]
    if feature.get_component(Images) and (name := hparams.get("image_backbone", hparams.get("backbone"))):
        source = BackboneSource.from_record(name, checkpoint["zoo"].get("backbone"))
        lines += [_format_pretrained_source("backbone", name, source.revision), f"License:     {source.license}"]
    return lines or ["Pretrained:  none"]


def _iter_signature_lines(graphs: dict[str, GraphSpec]) -> Iterator[str]:
    for name, graph in graphs.items():
        for (key, axes), tensor in zip(graph.input_axes.items(), graph.create_inputs(2, 2), strict=True):
            shape = ", ".join(str(axes.get(axis, size)) for axis, size in enumerate(tensor.shape))
            yield f"{name} input {key}: {str(tensor.dtype).removeprefix('torch.')} ({shape})"
        yield f"{name} outputs: {', '.join(graph.output_names)}"


def _format_code_block(*lines: str) -> str:
    """Return a Markdown code block, in which the user's labels cannot be rendered as markup."""
    return textwrap.indent("\n".join(lines), "    ")


def _format_quantization_section(report: QuantizationReport) -> str:
    lines = (f"{topic + ':':<13}{text}" for topic, text in report.items())
    introduction = "The scores above are the checkpoint's. These are the graphs', before and after quantization."
    return f"## Quantization\n\n{introduction}\n\n{_format_code_block(*lines)}\n\n" if report else ""


def render_model_card(
    model: TrainedModel, checkpoint: Checkpoint, format: str, graphs: dict[str, GraphSpec], report: QuantizationReport
) -> str:
    """Return the model card as Markdown."""
    feature = model.data_spec.inputs
    run_state = checkpoint.get("callbacks", {}).get("RunCheckpoints", {})
    scores = run_state["best"] if run_state.get("best_step") == checkpoint["global_step"] else {}
    if scores and (backtest_scores := get_backtest_scores(checkpoint)) is not None:
        scores = backtest_scores
    summary = _format_code_block(
        f"Inputs:      {feature}",
        f"Target:      {model.data_spec.target}",
        f"Parameters:  {model.parameter_count:,}",
        f"Trained on:  {len(checkpoint['zoo']['split']['train_keys']):,} samples",
        *dict.fromkeys(line for member in get_members(checkpoint) for line in _format_provenance(member)),
        f"Validation:  {format_scores(scores) or 'not recorded for these weights'}",
    )
    packages = " ".join([*READER_PACKAGES, *EXPORTERS[format].runtime_packages, feature.required_packages])
    return f"""# {model.name}

Exported by zoo {__version__} as {format}.

{summary}

The validation scores are optimistic, because the validation set also selected these weights. `zoo test`
gives an unbiased estimate. Expect worse scores on data that differs from the training data.

{_format_quantization_section(report)}## Prediction

    pip install {packages}
    python predict.py INPUT > predictions.jsonl

INPUT is {feature.input_help}.
`python predict.py --help` lists the options, which are those of `zoo predict`.

## Graphs

{_format_code_block(*_iter_signature_lines(graphs))}

The graphs include normalization, the encoding of missing values, and calibration. `read.py` does the
remaining preprocessing, with the copy of zoo's readers in `zoo_runtime/` and the parameters in
`preprocessing.json`. That file also lists any labels, in the order of the graph's outputs.
"""
