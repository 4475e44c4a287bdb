"""Two-sample tests on histograms and embedding means. Each gives a p-value and an effect size."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from zoo.evaluation.drift_histograms import EmbeddingMoments

MIN_EXPECTED_COUNT = 5  # per cell of a chi-squared test


class Difference(NamedTuple):
    """The result of a two-sample test."""

    p_value: float
    size: float


def compare_fractions(counts: tuple[int, int], totals: tuple[int, int], is_one_sided: bool = False) -> Difference:
    """Return Fisher's exact test of (reference, new) `counts`, and the difference of their fractions of `totals`."""
    if not sum(counts):
        return Difference(1.0, 0.0)
    parameters = sum(totals), sum(counts), totals[1]
    upper_tail, increase = stats.hypergeom.sf(counts[1] - 1, *parameters), counts[1] / totals[1] - counts[0] / totals[0]
    if is_one_sided:
        return Difference(float(upper_tail), max(0.0, increase))
    return Difference(min(1.0, 2 * float(min(upper_tail, stats.hypergeom.cdf(counts[1], *parameters)))), abs(increase))


def compare_categories(counts: np.ndarray) -> Difference:
    """Return a chi-squared test of `counts`, (2, bins), and their total variation distance."""
    order = np.argsort(counts.sum(0), kind="stable")  # so that the rare categories are merged with each other
    return Difference(_compute_chi_squared_p(counts[:, order]), float(abs(subtract_fractions(counts)).sum() / 2))


def compare_ordered_bins(counts: np.ndarray) -> Difference:
    """Return tests of location, spread and shape on `counts`, (2, bins), and Kuiper's distance."""
    pooled = counts.sum(0)
    ranks = (pooled.cumsum() - pooled / 2) / pooled.sum() - 0.5
    p_values = _compute_score_p(counts, ranks), _compute_score_p(counts, ranks**2), _compute_chi_squared_p(counts)
    size = abs(subtract_fractions(counts)[find_largest_change(counts)].sum())
    return Difference(min(1.0, len(p_values) * min(p_values)), float(size))


def subtract_fractions(counts: np.ndarray) -> np.ndarray:
    """Return each bin's fraction of the new rows, minus its fraction of the reference rows."""
    return counts[1] / counts[1].sum() - counts[0] / counts[0].sum()


def find_largest_change(counts: np.ndarray) -> slice:
    """Return the range of bins whose fraction of the rows differs most between the two samples."""
    cumulative = np.append(0, subtract_fractions(counts).cumsum())
    return slice(*sorted([int(cumulative.argmin()), int(cumulative.argmax())]))


def _compute_score_p(counts: np.ndarray, scores: np.ndarray) -> float:
    """Return the two-sided p-value of the new rows' sum of `scores`, under random permutation of all rows.

    The normal approximation is far too small for a column with rare values, so this one includes the skewness.
    """
    (reference_count, new_count), pooled = counts.sum(1).astype(float), counts.sum(0)
    total = reference_count + new_count
    centered = scores - pooled @ scores / total
    if (variance := pooled @ centered**2 / total) < 1e-20:
        return 1.0
    z_score = counts[1] @ centered / (variance * reference_count * new_count / (total - 1)) ** 0.5
    skewness = pooled @ centered**3 / total / variance**1.5
    skewness *= (reference_count - new_count) / (reference_count * new_count * total) ** 0.5
    return 2 * float(stats.pearson3.sf(abs(z_score), max(0, skewness * np.sign(z_score))))


def _compute_chi_squared_p(counts: np.ndarray) -> float:
    """Return the p-value of Pearson's test, after merging adjacent bins until each has enough rows."""
    min_pooled_count = MIN_EXPECTED_COUNT * counts.sum() / counts.sum(1).min()
    starts, pooled_count = [0], 0
    for index, count in enumerate(counts.sum(0).tolist(), 1):
        if (pooled_count := pooled_count + count) >= min_pooled_count:
            starts, pooled_count = [*starts, index], 0
    if len(starts) < 3:
        return 1.0
    merged = np.add.reduceat(counts, starts[:-1], 1)  # the last bin takes the remainder
    expected = np.outer(merged.sum(1) / merged.sum(), merged.sum(0))
    return float(stats.chi2.sf(((merged - expected) ** 2 / expected).sum(), merged.shape[1] - 1))


def compare_means(reference: EmbeddingMoments, mean: np.ndarray, variance: float, row_count: int) -> Difference:
    """Return a test of the squared distance between two mean embeddings, and that distance in standard deviations.

    The other arguments describe the new rows. The distance's distribution is approximated by matching two moments.
    """
    squared_distance = float(((mean - reference.mean) ** 2).sum())
    min_variance = 1e-8 * float(mean @ mean) + 1e-30  # of rounding errors
    reference_variance = max(reference.variance, min_variance)
    expected = reference_variance / reference.row_count + max(reference_variance, variance) / row_count
    dimension = reference.effective_dimension
    p_value = stats.f.sf(squared_distance / expected, dimension, dimension * (reference.row_count - 1))
    return Difference(float(p_value), (max(0, squared_distance - expected) / reference_variance) ** 0.5)
