"""95% confidence intervals, which show how a score would vary between test sets of the same size."""

from collections.abc import Iterator

import numpy as np

from zoo.objectives.base import Scorer
from zoo.preprocessing.targets.conformal import compute_effective_size
from zoo.utils.formatting import format_number

Interval = tuple[float, float]
PROPORTION_METRICS = ("accuracy", "exact_match")
Z_95 = 1.959964
MIN_RESAMPLES, MAX_RESAMPLES = 200, 1000  # larger datasets get fewer


def format_interval(interval: Interval) -> str:
    return "n/a" if np.isnan(interval[0]) else f"{format_number(interval[0])} to {format_number(interval[1])}"


def get_unit_indices(sample_count: int, groups: np.ndarray | None) -> np.ndarray:
    """Return each sample's resampling unit: its group, or a unit of its own if it has none (group hash 0)."""
    if groups is None:
        return np.arange(sample_count)
    units: np.ndarray = np.unique(groups, return_inverse=True)[1]
    units[groups == 0] = units.max() + 1 + np.arange(np.count_nonzero(groups == 0))
    return np.unique(units, return_inverse=True)[1]


def iter_bootstrap_weights(sample_count: int, groups: np.ndarray | None) -> Iterator[np.ndarray]:
    """Yield how often each sample is drawn in each resample. The seed is fixed, so all models get the same ones."""
    rng = np.random.default_rng(0)
    units = get_unit_indices(sample_count, groups)
    unit_count = units.max() + 1
    for _ in range(int(np.clip(2e7 // sample_count, MIN_RESAMPLES, MAX_RESAMPLES))):
        yield np.bincount(rng.integers(unit_count, size=unit_count), minlength=unit_count)[units].astype(float)


def compute_percentile_interval(values: list[float]) -> Interval:
    """Return the 2.5% and 97.5% quantiles of `values`, ignoring NaN."""
    low, high = np.quantile([value for value in values if not np.isnan(value)] or [np.nan], [0.025, 0.975]).tolist()
    return low, high


def compute_wilson_interval(fraction: float, count: float) -> Interval:
    """Return the Wilson score interval for a `fraction` of successes in `count` trials."""
    center = (fraction + Z_95**2 / (2 * count)) / (1 + Z_95**2 / count)
    margin = Z_95 * (fraction * (1 - fraction) / count + Z_95**2 / (4 * count**2)) ** 0.5 / (1 + Z_95**2 / count)
    return max(0.0, min(fraction, center - margin)), min(1.0, max(fraction, center + margin))


def _merge_intervals(first: Interval, second: Interval) -> Interval:
    return min(first[0], second[0]), max(first[1], second[1])


def compute_confidence_intervals(
    scorer: Scorer, sample_count: int, groups: np.ndarray | None = None, weights: np.ndarray | None = None
) -> dict[str, Interval]:
    """Return each metric's interval, from a percentile bootstrap of the samples or of their `groups`.

    A proportion gets the Wilson interval, which stays valid near 0 and 1. With `groups`, or with the
    sample `weights` that `scorer` applies, that is widened to include the bootstrap interval.
    """
    resamples = list(map(scorer, iter_bootstrap_weights(sample_count, groups)))
    intervals = {}
    for name, score in scorer(np.ones(sample_count)).items():
        intervals[name] = compute_percentile_interval([scores[name] for scores in resamples])
        if name in PROPORTION_METRICS:
            wilson = compute_wilson_interval(
                score, sample_count if weights is None else compute_effective_size(weights)
            )
            is_binomial = groups is None and weights is None
            intervals[name] = wilson if is_binomial else _merge_intervals(intervals[name], wilson)
    return intervals


def estimate_proportion(
    is_success: np.ndarray, is_trial: np.ndarray, groups: np.ndarray | None, weights: np.ndarray | None = None
) -> tuple[float, Interval]:
    """Return the fraction of trials that succeed, and its Wilson interval, widened for `groups` or sample `weights`."""
    is_success = is_success & is_trial
    if not is_trial.any():
        return np.nan, (np.nan, np.nan)
    successes, trials = (mask * (1.0 if weights is None else weights.astype(float)) for mask in (is_success, is_trial))
    fraction, trial_count = float(successes.sum() / trials.sum()), compute_effective_size(trials)
    if groups is None and (weights is None or fraction in (0, 1)):
        return fraction, compute_wilson_interval(fraction, trial_count)
    if groups is not None and fraction in (0, 1):  # every resample would be equal, so each group counts as one trial
        unit_count = int(get_unit_indices(int(is_trial.sum()), groups[is_trial]).max()) + 1
        return fraction, compute_wilson_interval(fraction, min(unit_count, trial_count))
    resamples = iter_bootstrap_weights(len(is_trial), groups)
    with np.errstate(invalid="ignore"):  # a resample may have no trials
        bootstrap = compute_percentile_interval([counts @ successes / (counts @ trials) for counts in resamples])
    return fraction, _merge_intervals(bootstrap, compute_wilson_interval(fraction, trial_count))


def compute_paired_interval(
    first: Scorer, second: Scorer, metric: str, sample_count: int, groups: np.ndarray | None = None
) -> Interval:
    """Return the paired bootstrap interval of the `first` score minus the `second`."""
    resamples = iter_bootstrap_weights(sample_count, groups)
    return compute_percentile_interval([first(weights)[metric] - second(weights)[metric] for weights in resamples])
