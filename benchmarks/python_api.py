"""Time `zoo.load` and `TrainedModel.predict` on the run in the working directory.

Usage: python_api.py BULK_INPUT [SINGLE_INPUT]
"""

import csv
import gc
import sys
import timeit
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import torch
from PIL import Image

from zoo import TrainedModel, load
from zoo.batching import Batch, to_device
from zoo.preprocessing import Columns, PredictionOptions, TextTarget


def time_call(function: Callable[[], object], repeat: int = 1) -> float:
    """Return the median seconds of `repeat` calls to `function`, with garbage collection enabled."""
    return median(timeit.repeat(function, "gc.enable()", number=1, repeat=repeat, globals={"gc": gc}))


def collect_batches(model: TrainedModel, input_path: Path) -> list[Batch]:
    """Return the batches that `model.predict` builds from the first two chunks of `input_path`."""
    batches = []

    def record_batch(arrays: dict, rows: np.ndarray) -> np.ndarray:
        inputs = {name: to_device(array[rows], model.device) for name, array in arrays.items()}
        batches.append(Batch(inputs, None, rows, loss_weight=1, seed=0))
        return np.zeros(len(rows))  # the loop expects one output per row

    loop = replace(model.create_prediction_loop(PredictionOptions()), forward=record_batch)
    for chunk in islice(model.iter_chunks(input_path, carry=None, skip_unreadable=False), 2):
        loop.compute_outputs(chunk.encoded.arrays, chunk.rows)
    return batches


@torch.inference_mode()
def measure_network_throughput(model: TrainedModel, input_path: Path) -> float:
    """Return the samples per second of the network alone, excluding reading and preprocessing."""
    batches = collect_batches(model, input_path)
    if isinstance(model.data_spec.target, TextTarget):
        seconds = time_call(lambda: [model.predict_batch(batch, PredictionOptions()) for batch in batches], 3)
    else:
        seconds = time_call(lambda: [model.network(*batch.inputs.values()) for batch in batches], 3)
    return sum(len(batch.indices) for batch in batches) / seconds


def main(bulk_path: Path, single_path: Path | None = None) -> None:
    """Print the timings as `name=value`. Without `single_path`, time only loading and bulk prediction."""
    checkpoint_path = next(Path("runs").rglob("best.ckpt"))
    print(f"load_seconds={time_call(lambda: load(checkpoint_path))}")
    model = load(checkpoint_path)
    print(f"bulk_seconds={time_call(lambda: model.predict(bulk_path))}")
    if single_path is None:
        return
    sample = Image.open(single_path) if single_path.suffix == ".png" else list(csv.DictReader(single_path.open()))
    print(f"single_seconds={time_call(lambda: model.predict(sample), 100)}")
    print(f"network_throughput={measure_network_throughput(model, bulk_path)}")
    if bulk_path.suffix == ".csv" and isinstance(model.data_spec.inputs, Columns):
        frame = pd.read_csv(bulk_path)
        frame.to_parquet("all.parquet")
        print(f"frame_seconds={time_call(lambda: model.predict(frame))}")
        print(f"parquet_seconds={time_call(lambda: model.predict('all.parquet'))}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
