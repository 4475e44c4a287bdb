"""Macro-averaged classification metrics."""

from collections.abc import Callable

import numpy as np


def build_auroc_scorer(
    probabilities: np.ndarray, indicators: np.ndarray, weights: np.ndarray
) -> Callable[[np.ndarray], float]:
    """Return a function from weighted sample counts to the macro one-vs-rest AUROC.

    It covers the classes that have both positives and negatives. The value is exact when the counts are `weights`.
    For a resample it is DeLong's linear approximation, which avoids sorting again.
    """
    aurocs = []
    influence = np.zeros(len(indicators))
    for class_index in np.flatnonzero(indicators.any(0) & ~indicators.all(0)):
        is_positive = indicators[:, class_index]
        positives, negatives = probabilities[is_positive, class_index], probabilities[~is_positive, class_index]
        positive_weights, negative_weights = weights[is_positive], weights[~is_positive]
        positive_ranks = _compute_fraction_below(positives, negatives, negative_weights)
        negative_ranks = _compute_fraction_below(negatives, positives, positive_weights)
        aurocs.append(np.average(positive_ranks, weights=positive_weights))
        influence[is_positive] += (positive_ranks - aurocs[-1]) / positive_weights.sum()
        influence[~is_positive] += (1 - negative_ranks - aurocs[-1]) / negative_weights.sum()
    if not aurocs:
        return lambda counts: float("nan")
    return lambda counts: min(1.0, float((sum(aurocs) + (counts - weights) @ influence) / len(aurocs)))


def _compute_fraction_below(values: np.ndarray, reference: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted fraction of `reference` below each of `values`, with ties counted as half."""
    order = np.argsort(reference)
    reference, totals = reference.take(order), np.append(0, weights.take(order).cumsum())
    below, not_above = (totals.take(reference.searchsorted(values, side)) for side in ("left", "right"))
    return (below + not_above) / (2 * totals[-1])


def compute_mean_ratio(numerators: np.ndarray, denominators: np.ndarray) -> float:
    """Return the mean ratio over the entries with a positive denominator, or 1 if there are none."""
    is_defined = denominators > 0
    ratios: np.ndarray = numerators.compress(is_defined) / denominators.compress(is_defined)
    return float(ratios.mean()) if len(ratios) else 1.0
