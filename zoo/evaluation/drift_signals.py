"""The per-row signals that drift detection compares, computed alike for the training rows and for new rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from zoo.batching import to_device
from zoo.evaluation.drift_histograms import UNSEEN, Signal
from zoo.inference.embeddings import predict_with_embeddings
from zoo.inference.prediction_loop import PredictionLoop, split_into_batches
from zoo.inference.trained_model import TrainedModel
from zoo.preprocessing import (
    BatchIndexable,
    CategoricalTarget,
    Columns,
    Feature,
    Images,
    PredictionOptions,
    RaggedArray,
)
from zoo.preprocessing.features.mixed import get_text_cells
from zoo.readers import Table
from zoo.readers.parsing.categories import parse_categories
from zoo.utils.hardware import disable_tf32

Arrays = dict[str, BatchIndexable]
BATCH_SIZE = 64  # of the images or texts that are measured without the network
TOKEN_BUCKET_COUNT = 512


def has_embeddings(feature: Feature) -> bool:
    """Return whether the inputs include texts or images."""
    return not isinstance(feature, Columns)


def iter_column_signals(
    feature: Feature, arrays: Arrays, rows: np.ndarray, table: Table | None = None
) -> Iterator[Signal]:
    """Yield each tabular column at `rows`. With `table`, missing categories that training lacked are not UNSEEN."""
    if not (columns := feature.get_component(Columns)):
        return
    inputs = {key: arrays[key][rows] for key in columns.dynamic_axes}
    for name in columns.column_order or columns.kinds:
        key, span = columns.layout[name]
        values = inputs[key][:, span.start].astype(float)
        if key == "numbers":
            yield Signal(name, "values", values + columns.medians[span.start])
            continue
        categories = columns.categories[name]
        values += UNSEEN  # the codes start at 1, after that of an unseen category
        if "" in categories:
            values[values == categories.index("")] = np.nan
        elif table is not None:
            names, indices = parse_categories(table, name, "NA" in categories)
            is_missing: np.ndarray = np.array(names, object) == ""
            values[is_missing.take(indices.take(rows))] = np.nan
        yield Signal(name, "values", values, categories)


def iter_content_signals(feature: Feature, arrays: Arrays, rows: np.ndarray, table: Table) -> Iterator[Signal]:
    """Yield the length of each text column, and the brightness and contrast of the images, at `rows`."""
    if text_columns := [name for name, column in feature.schema.items() if column.kind == "text"]:
        table = table.take(rows)
    for name in text_columns:
        yield Signal(name, "length", np.array([len(text.strip()) or np.nan for text in get_text_cells(table, name)]))
    if images := feature.get_component(Images):
        moments = []
        for batch in split_into_batches(rows, BATCH_SIZE):
            pixels: np.ndarray = arrays["pixels"][batch]
            pixels = pixels[:, :: 1 + images.height // 32, :: 1 + images.width // 32].reshape(len(batch), -1)
            moments.append(np.stack([pixels.mean(1), pixels.std(1)]))
        brightness, contrast = np.concatenate(moments, 1)
        yield Signal(images.column, "brightness", brightness)
        yield Signal(images.column, "contrast", contrast)


def embed_tokens(tokens: RaggedArray, rows: np.ndarray) -> np.ndarray:
    """Return a hashed bag of tokens for each of `rows`, with unit length. A generative model has no other embedding."""
    counts = np.zeros((len(rows), TOKEN_BUCKET_COUNT))
    positions = np.repeat(np.arange(len(rows)), tokens.lengths.take(rows))
    np.add.at(counts, (positions, tokens.gather_flat(rows) % TOKEN_BUCKET_COUNT), 1)
    return np.sqrt(counts / counts.sum(1, keepdims=True))


@dataclass(frozen=True)
class OutputProbe:
    """Computes the signals of a model's predictions, and its embeddings.

    Args:
        model: The model, with the weights that did not train on the reference rows.
        sequential_columns: The columns that are set to a constant, so that a later date moves no prediction.
        records_embeddings: Whether to compute embeddings.
    """

    model: TrainedModel
    sequential_columns: Sequence[str]
    records_embeddings: bool

    def compute_outputs(
        self, arrays: Arrays, rows: np.ndarray, **extras: np.ndarray | Tensor
    ) -> tuple[list[Signal], np.ndarray]:
        """Return the prediction signals of `rows`, and their embeddings, which may have no columns.

        `extras` are keyword arguments of the network, with one entry for each of `rows`, which must be sorted.
        """
        model, target = self.model, self.model.data_spec.target
        if target.is_generative:
            (tokens,) = arrays.values()
            assert isinstance(tokens, RaggedArray)
            return [], embed_tokens(tokens, rows)

        def forward(arrays: Arrays, batch: np.ndarray) -> np.ndarray:
            positions = rows.searchsorted(batch)
            keywords = {name: to_device(values[positions], model.device) for name, values in extras.items()}
            return self._measure_batch({name: array[batch] for name, array in arrays.items()}, keywords)

        loop = PredictionLoop(model.data_spec, PredictionOptions(), forward, model.network.prediction_batch_size)
        outputs = loop.compute_outputs(arrays, rows)  # (rows, signals + embedding)
        if not isinstance(target, CategoricalTarget):
            return [Signal("prediction", "values", outputs[:, 0])], outputs[:, 1:]
        signals = [Signal("prediction", "class", outputs[:, 0], target.names)]
        return [*signals, Signal("prediction", "confidence", outputs[:, 1])], outputs[:, 2:]

    def _measure_batch(self, inputs: dict[str, np.ndarray], keywords: dict[str, Tensor]) -> np.ndarray:
        model, feature = self.model, self.model.data_spec.inputs
        if columns := feature.get_component(Columns):
            for key, span in map(columns.layout.__getitem__, self.sequential_columns):
                inputs[key][:, span] = 0  # the median, or an unseen category
        tensors = [to_device(array, model.device) for array in inputs.values()]
        predict = partial(model.objective.predict, partial(model.network, **keywords), tensors, PredictionOptions())
        with torch.no_grad(), disable_tf32:
            if self.records_embeddings:
                records = predict_with_embeddings(model.network, predict)
                outputs, embeddings = records["output"], [records["embedding"]]
            else:
                outputs, embeddings = predict(), []
        if model.data_spec.target.is_categorical:  # rounding hides the differences between devices
            outputs = np.column_stack([outputs.argmax(1), outputs.max(1).round(3)])
        return np.column_stack([outputs, *embeddings])
