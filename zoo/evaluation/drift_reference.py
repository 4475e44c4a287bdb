"""The summary of the training data that a checkpoint stores for `zoo drift`."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from zoo.batching import EncodedDataset
from zoo.data.raw_dataset import RawDataset
from zoo.evaluation import drift_signals
from zoo.evaluation.drift_histograms import EmbeddingMoments, Histogram, Signal
from zoo.evaluation.drift_signals import OutputProbe
from zoo.evaluation.sequential_columns import is_sequential
from zoo.inference.prediction_loop import split_into_batches
from zoo.preprocessing import Columns

CHECKPOINT_KEY = "drift_reference"  # in a checkpoint's "zoo" entry
MAX_COLUMN_ROWS = 20_000
MAX_COLUMN_CELLS = 2**22
MAX_CONTENT_ROWS = 2000  # of texts or images


@dataclass(frozen=True)
class DriftReference:
    """Histograms and moments of the training data, which hold no row."""

    inputs: list[Histogram]  # of the column signals and then the content signals
    sequential_columns: list[str]  # only their missing values are compared
    predictions: list[Histogram] = field(default_factory=list)
    fold_count: int = 0  # if set, each prediction is that of one fold's members
    embeddings: EmbeddingMoments | None = None
    distances: Histogram | None = None  # of the embeddings from their mean

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        fields: dict[str, Any] = {key: [Histogram(**item) for item in state[key]] for key in ("inputs", "predictions")}
        if state["embeddings"]:
            fields.update(embeddings=EmbeddingMoments(**state["embeddings"]), distances=Histogram(**state["distances"]))
        return cls(**state | fields)

    @classmethod
    def from_training_rows(cls, raw_dataset: RawDataset, train: EncodedDataset) -> Self:
        """Return the summary of the inputs in `train`, whose row indices refer to `raw_dataset`."""
        feature, histograms, sequential_columns = raw_dataset.inputs, [], []
        if columns := feature.get_component(Columns):
            max_rows = min(MAX_COLUMN_ROWS, max(MAX_CONTENT_ROWS, MAX_COLUMN_CELLS // len(columns.kinds)))
            rows = np.sort(train.subsample(max_rows).row_indices)
            signals = list(drift_signals.iter_column_signals(feature, train.inputs, rows))
            dates = {signal.name: signal.values for signal in signals if columns.kinds[signal.name] == "date"}
            if raw_dataset.times is not None:
                dates[raw_dataset.time_column] = raw_dataset.times.take(rows)
            rare_categories = _find_rare_categories(columns, train)
            for signal in signals:
                if signal.name in dates or is_sequential(signal, list(dates.values())):
                    sequential_columns.append(signal.name)
                    histograms.append(Histogram([], [0]).add_values(signal.values))
                else:
                    rare_count = int(np.isin(signal.values, rare_categories.get(signal.name, [])).sum())
                    histograms.append(replace(Histogram.from_signal(signal), rare_count=rare_count))
        rows = np.sort(train.subsample(MAX_CONTENT_ROWS).row_indices)
        contents = drift_signals.iter_content_signals(feature, train.inputs, rows, raw_dataset.table)
        return cls([*histograms, *map(Histogram.from_signal, contents)], sequential_columns)

    def with_outputs(self, probe: OutputProbe, sample: EncodedDataset, features: Tensor | None = None) -> Self:
        """Return a copy with the predictions and embeddings of `sample`. `features` are its cached encoder outputs."""
        order = np.argsort(sample.row_indices)
        rows, reference = sample.row_indices.take(order), self
        extras: dict[str, Any] = {} if features is None else {"cached_features": features[order]}
        if sample.folds is not None:
            extras["folds"] = sample.folds.take(rows)
            reference = replace(reference, fold_count=int(sample.folds.max()) + 1)
        signals, embeddings = probe.compute_outputs(sample.inputs, rows, **extras)
        if embeddings.size:
            moments = EmbeddingMoments.from_embeddings(embeddings)
            distances = moments.compute_distances(embeddings) * len(rows) / (len(rows) - 1)  # from the others' mean
            histogram = Histogram.from_signal(Signal("embedding", "distance", distances))
            reference = replace(reference, embeddings=moments, distances=histogram)
        return replace(reference, predictions=list(map(Histogram.from_signal, signals)))


def _find_rare_categories(columns: Columns, train: EncodedDataset) -> dict[str, np.ndarray]:
    """Return the indices of each column's categories that one training row fewer would have left unseen."""
    counts = {name: np.zeros(len(categories) + 1, int) for name, categories in columns.categories.items()}
    for rows in split_into_batches(train.row_indices, MAX_COLUMN_ROWS) if counts else ():
        codes = train.inputs["codes"][rows]
        for name, column_counts in counts.items():
            column_counts += np.bincount(codes[:, columns.layout[name][1].start], minlength=len(column_counts))
    return {name: np.flatnonzero(values[1:] <= columns.min_category_count) for name, values in counts.items()}
