"""Testing whether precision or recall exceeds a minimum, at many thresholds at once.

A test passes where the exact binomial lower confidence bound reaches the minimum. The tests follow
Wiens' fallback procedure, so the probability of any false pass is at most 1 - CONFIDENCE_LEVEL.
A sample is flagged if it is predicted positive.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

CONFIDENCE_LEVEL = 0.95
START_RATIO = 1.5  # between the flagged counts at which successive test sequences start
# Groups of perfectly correlated samples that are assumed in addition to the observed ones, because a few
# groups, or few errors, underestimate the correlation.
PRIOR_GROUP_COUNT = 3


@dataclass(frozen=True)
class GroupedProportions:
    """A proportion when the first 0, 1, ..., n samples are flagged. Each array is (n + 1,)."""

    successes: np.ndarray
    trials: np.ndarray
    # Products of each group's successes and trials, summed over the groups.
    successes_squared: np.ndarray
    successes_by_trials: np.ndarray
    trials_squared: np.ndarray

    @classmethod
    def compute_precisions(cls, is_positive: np.ndarray, units: np.ndarray) -> Self:
        """Return the precisions, for samples in descending order of probability. `units` are their groups."""
        true_positives = _cumcount_by_unit(is_positive, units)
        flagged = _cumcount_by_unit(np.ones(len(units), bool), units)
        increments = (
            is_positive,
            np.ones(len(units)),
            is_positive * (2 * true_positives - 1),
            true_positives + is_positive * (flagged - 1),
            2 * flagged - 1,
        )
        return cls(*map(_compute_prefix_sums, increments))

    @classmethod
    def compute_recalls(cls, is_positive: np.ndarray, units: np.ndarray) -> Self:
        """Return the recalls, for samples in descending order of probability. `units` are their groups."""
        true_positives, positives = _cumcount_by_unit(is_positive, units), np.bincount(units, is_positive)
        return cls(
            _compute_prefix_sums(is_positive),
            np.full(len(units) + 1, positives.sum()),
            _compute_prefix_sums(is_positive * (2 * true_positives - 1)),
            _compute_prefix_sums(is_positive * positives[units]),
            np.full(len(units) + 1, positives @ positives),
        )

    def compute_p_values(self, flagged_counts: np.ndarray, minimum: float) -> np.ndarray:
        """Return, for each of `flagged_counts`, the p-value of the hypothesis that the proportion is below `minimum`.

        The counts are divided by the design effect, from 1 for independent samples to the mean
        group size for identical ones.
        """
        successes, trials, successes_squared, products, trials_squared = (
            values[flagged_counts] for values in vars(self).values()
        )
        fraction = successes / trials.clip(1)
        group_size = trials_squared.clip(1) / trials.clip(1)
        grouped_variance = successes_squared - 2 * fraction * products + fraction**2 * trials_squared
        independent_variance = trials * fraction * (1 - fraction)
        prior = PRIOR_GROUP_COUNT * group_size * max(minimum * (1 - minimum), 1e-9)
        design_effect = ((grouped_variance + prior * group_size) / (independent_variance + prior)).clip(1, group_size)
        return compute_binomial_tail(successes / design_effect, trials / design_effect, minimum)

    def run_sequential_tests(self, flagged_counts: np.ndarray, minimum: float, starts: Sequence[int]) -> np.ndarray:
        """Return which of the `flagged_counts` pass.

        Each of `starts` begins a sequence with an equal fraction of the error probability. A sequence
        ends at its first failure, or adds its fraction to the next sequence on reaching it.
        """
        p_values = self.compute_p_values(flagged_counts, minimum)
        passed = np.zeros(len(flagged_counts), bool)
        alpha = 0.0
        for start, stop in itertools.pairwise([*starts, len(flagged_counts)]):
            alpha += (1 - CONFIDENCE_LEVEL) / len(starts)
            passed[start:stop] = np.logical_and.accumulate(p_values[start:stop] <= alpha)
            alpha *= passed[stop - 1]
        return passed


def choose_sequence_starts(flagged_counts: np.ndarray, minimum: float) -> list[int]:
    """Return indices into the ascending `flagged_counts`, chosen without seeing any label.

    They are spaced geometrically from the smallest count that can pass if it has no false positive.
    """
    if minimum == 1:
        return []
    for start_count in itertools.count(1):
        min_count = math.ceil(math.log((1 - CONFIDENCE_LEVEL) / start_count) / math.log(minimum))
        if min_count * START_RATIO**start_count > flagged_counts[-1]:
            break
    counts = min_count * START_RATIO ** np.arange(start_count)
    return np.unique(flagged_counts.searchsorted(counts).clip(max=len(flagged_counts) - 1)).tolist()


def compute_binomial_tail(successes: np.ndarray, trials: np.ndarray, probability: float) -> np.ndarray:
    """Return P(X >= successes) for X ~ Binomial(trials, probability), and 1 at or below the mean.

    The counts may be fractional. This is the incomplete beta function's hypergeometric series,
    whose terms fall geometrically above the mean.
    """
    tails = np.ones(len(trials))
    active = np.flatnonzero(successes > probability * trials + 1e-9)  # the series that have not converged
    successes, failures = successes[active], (trials - successes)[active].clip(0)
    log_gammas = torch.from_numpy(np.stack([successes + failures, successes, failures]) + 1).lgamma().numpy()
    log_binomial = log_gammas[0] - log_gammas[1] - log_gammas[2]
    term = np.exp(log_binomial + successes * math.log(probability) + (failures + 1) * math.log1p(-probability))
    tails[active] = 0
    step = 0
    while len(active):
        tails[active] += term
        step += 1
        term = term * probability * (successes + failures + step) / (successes + step)
        remaining = term > 1e-12
        active, successes, failures, term = (values[remaining] for values in (active, successes, failures, term))
    return tails


def _compute_prefix_sums(increments: np.ndarray) -> np.ndarray:
    return np.append(0.0, increments.cumsum())


def _cumcount_by_unit(is_counted: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Return, for each sample, the number of counted samples of its unit up to and including it."""
    order = np.argsort(units, kind="stable")
    totals = np.bincount(units, is_counted)
    counts = np.empty(len(units))
    counts[order] = is_counted[order].cumsum() - (totals.cumsum() - totals)[units[order]]
    return counts
