"""`zoo predict`: predictions for new inputs, written to a file or returned as rows."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from zoo.artifacts.run_directories import resolve_output_target
from zoo.config.overrides import ConfigOverrides, parse_scalar
from zoo.errors import ZooError
from zoo.inference.frames import PredictChunks, collect_predictions
from zoo.inference.prediction_loop import PredictionLoop
from zoo.inference.writers import validate_output_format, write_predictions
from zoo.preprocessing import PredictionColumns, PredictionOptions
from zoo.preprocessing.chunks import EncodedChunk
from zoo.readers import NameList
from zoo.storage.locations import DataLocation
from zoo.storage.outputs import OutputTarget
from zoo.utils.console import ProgressReporter
from zoo.utils.formatting import format_count, format_path
from zoo.utils.hardware import get_default_device, retain_freed_memory
from zoo.utils.log import discard_message, log_info, redirect_logs
from zoo.utils.processes import is_externally_launched, is_rank_zero
from zoo.workflows.input_paths import list_input_paths
from zoo.workflows.model_loading import get_input_column, list_trainer_settings, load_trained_model, resolve_source


def run_predict(
    overrides: ConfigOverrides,
    ckpt_path: Any,
    source: Any,
    output: str | Path | bool | None,
    options: PredictionOptions,
    carry: NameList,
    skip_unreadable: bool,
    overwrite: bool,
    as_frame: bool,
) -> Any:
    """Predict on `source`. Return the rows or their frame if `output` is falsy, or else the output's location."""
    if output and as_frame:
        raise ZooError("Set either `output` or `as_frame`, not both.")
    uses_strategy = is_externally_launched() or list_trainer_settings(overrides)
    device = "cpu" if uses_strategy else get_default_device()
    model, path, checkpoint = load_trained_model(overrides, ckpt_path, device, accepts_export=True)
    model.data_spec.target.validate_options(options)
    source, column = resolve_source(model, source), get_input_column(overrides)
    chunks = model.iter_chunks(
        source, carry, skip_unreadable, options.embeddings, column, **overrides.get_read_options()
    )
    batch_size = parse_scalar(overrides.options.get("data.batch_size"))
    if not (batch_size is None or (isinstance(batch_size, int) and batch_size > 0)):
        raise ZooError(f"`data.batch_size` must be 1 or more, not {batch_size}.")

    loop = model.create_prediction_loop(options, batch_size)
    predict: PredictChunks = partial(map, loop.predict_chunk)
    if uses_strategy:
        predict = partial(_apply_strategy, overrides, path, loop)
    with retain_freed_memory():
        if not output:
            return collect_predictions(predict, chunks, source, model.data_spec.inputs, as_frame)
        protected_inputs = list_input_paths(overrides, checkpoint, [ckpt_path])
        if isinstance(source, DataLocation):
            protected_inputs.append(source)
        output_path = None if output is True else output
        target = resolve_output_target(path, "predictions.csv", output_path, overwrite, protected_inputs)
        _save_predictions(target, predict(chunks))
    return target.location


def _save_predictions(target: OutputTarget, predictions: Iterable[PredictionColumns]) -> None:
    """Write `predictions` on rank zero, with a progress bar."""
    validate_output_format(target.path)
    if not is_rank_zero():
        for _ in predictions:  # iterating computes this rank's shard of each batch
            pass
        return

    def iter_with_progress() -> Iterator[PredictionColumns]:
        for columns in predictions:
            yield columns
            progress.advance(len(next(iter(columns.values()))))

    with target.stage_file() as temporary_path, ProgressReporter("Predict", None) as progress:
        write_predictions(temporary_path, target.path.suffix, iter_with_progress())
    log_info("Saved", f"{format_count(progress.completed, 'prediction')} in {format_path(target.location)}")


def _apply_strategy(
    overrides: ConfigOverrides, ckpt_path: Path, loop: PredictionLoop, chunks: Iterator[EncodedChunk]
) -> Iterator[PredictionColumns]:
    """Yield the predictions for `chunks` under the `trainer.*` settings. This imports Lightning."""
    from zoo.config.resolver import resolve_config
    from zoo.training.distributed.prediction import predict_with_strategy

    with redirect_logs(discard_message):  # `load_trained_model` has already logged the checkpoint's path
        config = resolve_config(overrides, ckpt_path, is_training=False)
    module, _ = config.build_modules()
    yield from predict_with_strategy(config.build_trainer(), module, loop, chunks)
