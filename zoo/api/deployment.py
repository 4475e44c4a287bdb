"""The inference and deployment commands: `predict`, `export` and `serve`."""

from pathlib import Path
from typing import Any, Literal

from zoo.api.command import PathLike, define_command, run_isolated
from zoo.api.evaluation import READ_HELP
from zoo.config.overrides import SettingsLike, build_overrides
from zoo.prediction_options import PredictionOptions
from zoo.utils.options import add_options, pop_options


@define_command(**READ_HELP)
@add_options(PredictionOptions)
def predict(
    ckpt_path: PathLike,
    input: Any,
    *,
    output: str | Path | Literal[True] | None = None,
    carry: list[str] | str | None = None,
    skip_unreadable: bool = False,
    overwrite: bool = False,
    as_frame: bool = False,
    settings: SettingsLike = None,
    quiet: bool = False,
    **data: Any,
) -> Any:
    """Compute a checkpoint's predictions for new inputs.

    In Python, `input` may also be a data frame, or a list of texts, images or rows. A text model takes a
    `str` as the text itself, so pass a `Path` for a file. The predictions are written to a file only if
    `output` is given; `output=True` selects the default file. For repeated predictions, use `zoo.load`.

    Args:
        ckpt_path: The checkpoint or ONNX export. A bare best.ckpt or last.ckpt is the latest run's.
        input: Images, tables or texts: paths, patterns or URLs.
        output: A .csv, .tsv, .jsonl, .parquet or .txt file. By default in the run.
        carry: Input columns to copy into the output, such as an ID.
        skip_unreadable: List unreadable images and skip them, instead of failing.
        overwrite: Replace a file that zoo did not write.
        as_frame: Return a data frame: Polars or Arrow for such an input, and otherwise pandas, with the index of
            a pandas input.

    Returns:
        One dictionary per input, in order, with `prediction` and the requested columns; or a data frame. With
        `output`, the file's path or URL.

    Raises:
        ZooError: If the checkpoint or `input` cannot be read, an option does not apply to the model's task,
            or `output` cannot be written.

    Example:
        >>> rows = zoo.predict("best.ckpt", "new-houses.csv", interval=0.9, carry="id")
        >>> rows[0]["prediction"], rows[0]["prediction_low"], rows[0]["prediction_high"]
    """
    from zoo.workflows.predict import run_predict

    with run_isolated(quiet):
        prediction_options = PredictionOptions(**pop_options(PredictionOptions, data))
        overrides = build_overrides(None, settings, data)
        return run_predict(
            overrides, ckpt_path, input, output, prediction_options, carry, skip_unreadable, overwrite, as_frame
        )


@define_command(val="Other data on which to measure the loss of quantization.")
def export(
    ckpt_path: PathLike,
    format: Literal["onnx", "pt2", "safetensors"] = "onnx",
    output: str | Path | None = None,
    *,
    quantize: Literal["int8"] | None = None,
    tolerance: float = 1.0,
    overwrite: bool = False,
    settings: SettingsLike = None,
    quiet: bool = False,
    **data: Any,
) -> Path | str:
    """Write a checkpoint as ONNX, pt2 or safetensors, to run without zoo.

    Args:
        ckpt_path: The checkpoint. A bare best.ckpt or last.ckpt is the latest run's.
        format: onnx, the default, runs without torch. pt2 is torch.export's format. safetensors stores the
            weights in a separate file.
        output: The directory to write. By default the format's name, or onnx-int8, in the run.
        quantize: int8 makes an ONNX export up to four times smaller, and scores it on the validation data.
        tolerance: The most that quantization may lose in the main metric: points of a score such as accuracy or
            BLEU, or percent of an error such as RMSE. By default 1.
        overwrite: Replace files that zoo did not write.

    Returns:
        The directory's path or URL. It holds the graph, a predict.py script and a model card.

    Raises:
        ZooError: If the checkpoint cannot be read, the format's packages are not installed, `output`
            holds other files, or quantization loses more than `tolerance`.

    Example:
        >>> zoo.export("best.ckpt", "onnx", "exported")
    """
    from zoo.workflows.export import run_export

    with run_isolated(quiet):
        return run_export(
            build_overrides(None, settings, data), ckpt_path, format, output, overwrite, quantize, tolerance
        )


@define_command(decimal=READ_HELP["decimal"], day_first=READ_HELP["day_first"])
def serve(
    ckpt_path: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    no_token: bool = False,
    max_megabytes: float = 10,
    max_inputs: int = 1000,
    max_megapixels: float = 64,
    max_queue: int = 256,
    settings: SettingsLike = None,
    quiet: bool = False,
    **data: Any,
) -> None:
    """Serve a checkpoint's predictions over HTTP.

    Args:
        ckpt_path: The checkpoint or ONNX export. A bare best.ckpt or last.ckpt is the latest run's.
        host: By default 127.0.0.1. Any address but loopback requires a token.
        port: By default 8000. 0 selects a free port.
        token: The bearer token that clients must send. By default $ZOO_TOKEN.
        no_token: Serve without a token, on any address.
        max_megabytes: The maximum size of a request body. By default 10.
        max_inputs: The maximum number of inputs in a request. By default 1,000.
        max_megapixels: The maximum total size of a request's images. By default 64.
        max_queue: The maximum number of waiting requests. By default 256.

    Returns:
        None, once the server is stopped.

    Raises:
        ZooError: If the checkpoint cannot be read, the port is in use, or `host` requires a token.

    Example:
        >>> zoo.serve("best.ckpt", port=8000)
    """
    from zoo.serving import Limits
    from zoo.workflows.serve import open_server

    with run_isolated(quiet):
        limits = Limits(max_megabytes, max_inputs, max_megapixels, max_queue)
        server = open_server(build_overrides(None, settings, data), ckpt_path, host, port, token, no_token, limits)
    server.run_until_stopped()  # outside the block, whose lock would block every other command
