"""Running the prediction loop on the devices, processes and precision that the `trainer.*` settings select."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from lightning import Trainer
from torch import distributed

from zoo.errors import ZooError
from zoo.inference import TrainedModel
from zoo.inference.prediction_loop import PredictionLoop
from zoo.models import ZooModule
from zoo.preprocessing import BatchIndexable, PredictionColumns
from zoo.preprocessing.chunks import EncodedChunk


def predict_with_strategy(
    trainer: Trainer, module: ZooModule, float32_loop: PredictionLoop, chunks: Iterable[EncodedChunk]
) -> Iterator[PredictionColumns]:
    """Yield each chunk's output columns on every rank, with `module` set up by the strategy of `trainer`.

    Explanations are small differences between outputs, so `float32_loop` computes them.
    """
    strategy = trainer.strategy
    forward = _set_up_model(trainer, module).create_prediction_loop(float32_loop.options).forward

    def forward_shard(arrays: dict[str, BatchIndexable], rows: np.ndarray) -> np.ndarray:
        shard = rows[trainer.global_rank :: trainer.world_size]
        with strategy.precision_plugin.predict_step_context():
            outputs = forward(arrays, shard if len(shard) else rows[:1])  # FSDP needs a forward pass on every rank
        return outputs if trainer.world_size == 1 else _gather_shards(outputs, trainer.world_size)[: len(rows)]

    loop = replace(float32_loop, forward=forward_shard, explanation_forward=float32_loop.compute_outputs)
    yield from map(loop.predict_chunk, chunks)
    strategy.teardown()


def _set_up_model(trainer: Trainer, module: ZooModule) -> TrainedModel:
    """Start the other ranks, and return the network of `module` on this rank's device."""
    strategy = trainer.strategy
    if strategy.launcher:
        if strategy.launcher.is_interactive_compatible:  # it forks, and the caller would get no predictions
            raise ZooError("In an interactive session, prediction runs in one process. Set `trainer.devices=1`.")
        strategy.launcher.launch(lambda: None, trainer=trainer)  # each new process runs the same command
    module.trainer = trainer
    strategy.connect(module)
    strategy.setup_environment()
    module.configure_model()
    strategy.setup(trainer)
    module.network.register_forward_pre_hook(lambda _, inputs: strategy.precision_plugin.convert_input(inputs))
    return module.eval().to_trained_model()


def _gather_shards(outputs: np.ndarray, world_size: int) -> np.ndarray:
    """Return the `outputs` of all ranks, interleaved, which inverts `rows[rank::world_size]`."""
    shards: list = [None] * world_size
    distributed.all_gather_object(shards, outputs)
    interleaved = np.empty((sum(map(len, shards)), *outputs.shape[1:]), outputs.dtype)
    for rank, shard in enumerate(shards):
        interleaved[rank::world_size] = shard
    return interleaved
