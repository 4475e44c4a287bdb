"""Explanations by occlusion: how much a prediction changes when a column, word or image region is masked."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from zoo.prediction_options import PredictionOptions
from zoo.preprocessing.arrays import BatchIndexable
from zoo.preprocessing.data_spec import DataSpec
from zoo.readers import Table

EXPLANATION_CHUNK_SIZE = 64
MAX_EXPLANATION_TERMS = 3
MIN_EFFECT_FRACTION = 0.05  # of the largest effect
ForwardFunction = Callable[[dict[str, BatchIndexable], np.ndarray], np.ndarray]  # (arrays, rows) -> outputs


def compute_explanations(
    data_spec: DataSpec,
    table: Table,
    arrays: dict[str, BatchIndexable],
    rows: np.ndarray,
    options: PredictionOptions,
    forward: ForwardFunction,
) -> list[str]:
    """Return an explanation for each of `rows` of `arrays`. `table` has only those rows, in the same order."""
    explanations = []
    for start in range(0, len(rows), EXPLANATION_CHUNK_SIZE):
        chunk = slice(start, start + EXPLANATION_CHUNK_SIZE)
        output = forward(arrays, rows[chunk])
        weights = data_spec.target.get_explanation_weights(output, options)
        sample_effects: list[Counter] = [Counter() for _ in output]
        batch = {name: array[rows[chunk]] for name, array in arrays.items()}
        for occlusion in data_spec.inputs.iter_occlusions(table.take(chunk), batch):
            samples = occlusion.rows.repeat(occlusion.copy_count)
            occluded_batch: dict[str, BatchIndexable] = {
                name: occlusion.arrays[name] if name in occlusion.arrays else batch[name][samples] for name in batch
            }
            copy_outputs = forward(occluded_batch, np.arange(len(samples)))
            occluded_output = copy_outputs.reshape(len(occlusion.rows), occlusion.copy_count, -1).mean(1)
            effects = ((output[occlusion.rows] - occluded_output) * weights[occlusion.rows]).sum(1)
            if occlusion.record_effects:
                occlusion.record_effects(effects)
                continue
            for row, name, effect in zip(occlusion.rows, occlusion.names, effects.tolist(), strict=True):
                sample_effects[row][name] += effect  # summed over an ensemble's members
        explanations += [_format_explanation(by_name, data_spec.target.is_numeric) for by_name in sample_effects]
    return explanations


def _format_explanation(effects: Counter, include_negative: bool) -> str:
    """Return the largest `effects` as text. It omits negative ones, unless `include_negative` or none is positive."""
    include_negative = include_negative or max(effects.values(), default=0) <= 0
    scores = Counter({name: abs(effect) if include_negative else effect for name, effect in effects.items()})
    top_terms = scores.most_common(MAX_EXPLANATION_TERMS)
    names = (name for name, score in top_terms if score > MIN_EFFECT_FRACTION * top_terms[0][1])
    return "; ".join(f"{name} ({_format_effect(effects[name])})" for name in names)


def _format_effect(effect: float) -> str:
    return f"{effect:+,.0f}" if abs(effect) >= 10 else f"{effect:+.2g}"
