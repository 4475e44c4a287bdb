"""Choosing the blend of two forecasts, and the width of its intervals, from their errors in a backtest."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from zoo.objectives.forecast import compute_pinball_losses
from zoo.preprocessing.targets.forecast import MEDIAN_INDEX, QUANTILE_LEVELS

CANDIDATE_WEIGHTS = np.linspace(0, 1, 21)
# Few windows give noisy estimates, so each is averaged with a prior that counts as this many windows.
PRIOR_WINDOW_COUNT = 8
PRIOR_WEIGHT = 0.5
PRIOR_SPREAD_FACTOR = 1.15  # quantiles that are fitted to the training windows are too narrow for later ones
MIN_SPREAD_FACTOR, MAX_SPREAD_FACTOR = 0.5, 4.0


@dataclass(frozen=True)
class BacktestForecasts:
    """Forecasts of the same windows."""

    network: np.ndarray  # (windows, horizon, levels)
    pretrained: np.ndarray  # the same as `network` if there is no pretrained model
    targets: np.ndarray  # (windows, horizon), with NaN for missing values
    static: np.ndarray  # the array of `Series`

    def concatenate(self, other: Self) -> Self:
        return type(self)(*(np.concatenate([vars(self)[item.name], vars(other)[item.name]]) for item in fields(self)))

    def _blend(self, weight: float) -> np.ndarray:
        return self.network + weight * (self.pretrained - self.network)

    def _shrink(self, estimate: Any, prior: float) -> np.ndarray:
        return prior + (estimate - prior) * len(self.targets) / (len(self.targets) + PRIOR_WINDOW_COUNT)

    def fit_pretrained_weight(self) -> float:
        """Return the weight of the pretrained model that minimizes the scaled pinball loss."""
        levels = np.array(QUANTILE_LEVELS)
        losses = [
            np.nanmean(compute_pinball_losses(self._blend(weight), self.targets, levels) / self.static[:, :1])
            for weight in CANDIDATE_WEIGHTS
        ]
        return float(self._shrink(CANDIDATE_WEIGHTS[np.argmin(losses)], PRIOR_WEIGHT))

    def fit_spread_factors(self, weight: float) -> np.ndarray:
        """Return the factor on each quantile's distance from the median that gives the nominal coverage."""
        is_observed = ~np.isnan(self.targets)
        quantiles, targets = self._blend(weight)[is_observed], self.targets[is_observed]
        distances = abs(quantiles - quantiles[:, MEDIAN_INDEX, None]).clip(1e-12)
        errors = targets - quantiles[:, MEDIAN_INDEX]
        factors = np.ones(len(QUANTILE_LEVELS))
        for index, level in enumerate(QUANTILE_LEVELS[:MEDIAN_INDEX]):
            ratios = abs(errors) / np.where(errors < 0, distances[:, index], distances[:, -1 - index])
            factor = np.quantile(ratios, 1 - 2 * level, method="higher").clip(MIN_SPREAD_FACTOR, MAX_SPREAD_FACTOR)
            factors[[index, -1 - index]] = self._shrink(factor, PRIOR_SPREAD_FACTOR)
        return factors
