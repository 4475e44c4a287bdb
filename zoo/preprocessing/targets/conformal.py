"""Conformal prediction intervals, which are wider where the residuals on validation data were larger."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from zoo.errors import ZooError
from zoo.preprocessing.arrays import BatchIndexable, RaggedArray

FOLD_COUNT = 4
MAX_TERMS = 6
MAX_COVARIATES = 256  # per array
MAX_RESIDUALS = 999  # stored in a checkpoint
PRIOR_SAMPLE_COUNT = 20  # shrinks each bin's factor toward 1
DRIFT_FACTOR = 1.1  # a few periods understate how much the errors vary between periods
ScaleTerm = tuple[int, list[float], list[float]]  # a covariate's index, its bin edges, and each bin's factor


def build_covariates(predictions: np.ndarray, arrays: dict[str, BatchIndexable], rows: np.ndarray) -> np.ndarray:
    """Return the predictors of a residual's scale: the prediction, a table's columns and a text's length."""
    blocks = [predictions[:, None], *(arrays[name][rows] for name in ("numbers", "codes") if name in arrays)]
    if isinstance(tokens := arrays.get("tokens"), RaggedArray):
        blocks.append(tokens.lengths[rows, None])
    return np.hstack([block[:, :: 1 + block.shape[1] // MAX_COVARIATES] for block in blocks])


@dataclass(frozen=True)
class ConformalIntervals:
    """A model of a residual's scale as a product of factors, and the residuals divided by that scale."""

    terms: list[ScaleTerm]
    errors: list[float]  # the scaled residuals, sorted
    prefix: str = ""  # of the member's array names, in an ensemble

    @classmethod
    def fit(cls, covariates: np.ndarray, residuals: np.ndarray, weights: np.ndarray | None = None) -> Self:
        """Fit on validation data. Each residual is divided by a scale that was fitted on the other folds.

        With sample `weights`, an interval covers its level's fraction of the weight.
        """
        sample_count = len(residuals)
        bin_count = int(np.clip(sample_count // 100, 3, 12))
        edge_ranks = np.arange(1, bin_count) * sample_count // bin_count
        # The final edge, at infinity, leaves a bin for missing values.
        edges = np.vstack([np.sort(covariates, 0)[edge_ranks], np.full(covariates.shape[1], np.inf)]).T
        edges = np.nan_to_num(edges, nan=np.inf)
        bins = np.stack(list(map(np.searchsorted, edges, covariates.T)), 1)
        scaled = np.empty(sample_count)
        for fold in range(FOLD_COUNT):
            is_held_out = np.arange(sample_count) % FOLD_COUNT == fold
            terms = _fit_terms(bins[~is_held_out], edges, abs(residuals[~is_held_out]))
            scaled[is_held_out] = residuals[is_held_out] / _compute_scales(terms, covariates[is_held_out])
        return cls(_fit_terms(bins, edges, abs(residuals)), _select_quantiles(scaled, weights).tolist())

    def widen_for_drift(self) -> Self:
        """Return intervals for a future period, if these were fitted on a few past ones.

        They are symmetric, because the sign of one period's bias does not predict that of the next.
        """
        errors = DRIFT_FACTOR * np.array(self.errors)
        return replace(self, errors=np.sort(np.append(errors, -errors)).tolist())

    def get_quantiles(self, level: float) -> tuple[float, float]:
        """Return the scaled residuals that bound an interval. Raise ZooError if there are too few for `level`."""
        if not (tail_count := math.floor((len(self.errors) + 1) * (1 - level) / 2 + 1e-9)):
            raise ZooError(
                f"`interval={level}` needs {math.ceil(2 / (1 - level) - 1 - 1e-9):,} residuals on "
                f"validation data, and this model has {len(self.errors):,}. Use a lower level."
            )
        return min(0, self.errors[tail_count - 1]), max(0, self.errors[-tail_count])

    def compute_offsets(
        self, level: float, predictions: np.ndarray, arrays: dict[str, BatchIndexable], rows: np.ndarray
    ) -> np.ndarray:
        """Return the offsets from `predictions` to the lower and upper bounds: (2, samples)."""
        arrays = {name.removeprefix(self.prefix): arrays[name] for name in arrays if name.startswith(self.prefix)}
        scales = _compute_scales(self.terms, build_covariates(predictions, arrays, rows))
        return np.outer(self.get_quantiles(level), scales)


def compute_effective_size(weights: np.ndarray) -> float:
    """Return the number of unweighted samples whose mean has the variance of a mean with `weights` (Kish, 1965)."""
    return float(weights.sum() ** 2 / np.square(weights).sum())


def _select_quantiles(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Return at most MAX_RESIDUALS evenly spaced quantiles of `values`, in ascending order."""
    if weights is None:
        count = min(len(values), MAX_RESIDUALS)
        return np.sort(values)[np.arange(1, count + 1) * (len(values) + 1) // (count + 1) - 1]
    count = min(round(compute_effective_size(weights)), MAX_RESIDUALS)
    return np.quantile(values, (np.arange(count) + 0.5) / count, weights=weights, method="inverted_cdf")


def _compute_scales(terms: list[ScaleTerm], covariates: np.ndarray) -> np.ndarray:
    scales = np.ones(len(covariates))
    for index, edges, factors in terms:
        scales *= np.take(factors, np.searchsorted(edges, covariates[:, index]))
    return scales


def _fit_terms(bins: np.ndarray, edges: np.ndarray, magnitudes: np.ndarray) -> list[ScaleTerm]:
    """Add terms greedily, while a covariate explains more of the residual `magnitudes` than chance would."""
    covariate_count, edge_count = edges.shape
    flat_bins = (bins + (edge_count + 1) * np.arange(covariate_count)).ravel()

    def sum_by_bin(weights: Any) -> np.ndarray:
        return np.bincount(flat_bins, weights, covariate_count * (edge_count + 1)).reshape(covariate_count, -1)

    terms: list[ScaleTerm] = []
    counts = sum_by_bin(None)
    unexplained = magnitudes / max(1e-300, magnitudes.sum() / max(1, len(magnitudes)))
    for _ in range(MAX_TERMS):
        sums = sum_by_bin(unexplained.repeat(covariate_count))
        factors = (sums + PRIOR_SAMPLE_COUNT) / (counts + PRIOR_SAMPLE_COUNT)
        gains = (sums - sums / factors - counts * np.log(factors)).sum(1)  # in log-likelihood
        gains -= 0.6 * (counts > 0).sum(1) + math.log(covariate_count)  # a complexity penalty
        if gains[best_index := int(gains.argmax())] <= 0:
            break
        terms.append((best_index, edges[best_index].tolist(), factors[best_index].tolist()))
        unexplained = unexplained / factors[best_index][bins[:, best_index]]
    return terms
