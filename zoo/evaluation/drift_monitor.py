"""Accumulating the signals of new data one chunk at a time, and testing them against a checkpoint's reference."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from zoo.evaluation import drift_signals
from zoo.evaluation.drift_histograms import Histogram, Signal
from zoo.evaluation.drift_reference import DriftReference
from zoo.evaluation.drift_shifts import MEAN_SIZE_FACTOR, Shift, iter_histogram_shifts
from zoo.evaluation.drift_statistics import compare_means
from zoo.preprocessing import Feature
from zoo.preprocessing.chunks import EncodedChunk


class DriftMonitor:
    """Compares new rows with `reference`, in memory that does not depend on their number.

    Args:
        feature: The model's input feature, with the name of the input's text or image column.
    """

    def __init__(self, reference: DriftReference, feature: Feature, probe: drift_signals.OutputProbe) -> None:
        self.reference, self.feature, self.probe = reference, feature, probe
        self.expected = [*reference.inputs, *reference.predictions, *filter(None, [reference.distances])]
        self.observed = [histogram.to_empty() for histogram in self.expected]
        self.signals: list[Signal] = []  # those of the latest chunk, which name the histograms
        self.row_count = 0
        self.embedding_sum: Any = 0.0
        self.squared_distance_sum = 0.0

    def add_chunk(self, chunk: EncodedChunk) -> None:
        arguments = self.feature, chunk.encoded.arrays, chunk.rows, chunk.table
        self.signals = [*drift_signals.iter_column_signals(*arguments), *drift_signals.iter_content_signals(*arguments)]
        if self.reference.predictions or self.reference.embeddings:
            self.signals += self._compute_output_signals(chunk)
        pairs = zip(self.observed, self.signals, strict=True)
        self.observed = [histogram.add_values(signal.values) for histogram, signal in pairs]
        self.row_count += len(chunk.rows)

    def _compute_output_signals(self, chunk: EncodedChunk) -> list[Signal]:
        extras = {}
        if fold_count := self.reference.fold_count:  # the mean of all members would vary less than the reference
            extras["folds"] = np.random.default_rng(self.row_count).integers(fold_count, size=len(chunk.rows))
        signals, embeddings = self.probe.compute_outputs(chunk.encoded.arrays, chunk.rows, **extras)
        signals = signals if self.reference.predictions else []
        if not (moments := self.reference.embeddings):
            return signals
        distances = moments.compute_distances(embeddings)
        self.embedding_sum += embeddings.sum(0)
        self.squared_distance_sum += float(distances @ distances)
        return [*signals, Signal("embedding", "distance", distances)]

    def iter_shifts(self) -> Iterator[Shift]:
        """Yield the result of each test on the rows so far."""
        histograms: Iterator[tuple[Signal, Histogram, Histogram]]
        histograms = zip(self.signals, self.expected, self.observed, strict=True)
        for index, (signal, expected, observed) in enumerate(histograms):
            yield from iter_histogram_shifts(signal, expected, observed, is_input=index < len(self.reference.inputs))
        if moments := self.reference.embeddings:
            mean = self.embedding_sum / self.row_count
            variance = self.squared_distance_sum / self.row_count - float(((mean - moments.mean) ** 2).sum())
            p_value, distance = compare_means(moments, mean, variance, self.row_count)
            description = f"moved by {distance:.2f} standard deviations"
            yield Shift("embedding", "mean", False, p_value, min(1.0, MEAN_SIZE_FACTOR * distance), description)
