"""The backtest periods of a table of series, and the forecast origins in them."""

import numpy as np

from zoo.preprocessing.series.panel import Panel

DEFAULT_FRACTION = 0.1  # of a typical series' length, for each period
MAX_DEFAULT_FRACTION = 0.25
MAX_DEFAULT_HORIZONS = 12
MAX_ORIGINS_PER_SERIES = 24


def plan_cutoffs(
    first_steps: np.ndarray, last_steps: np.ndarray, horizon: int, fractions: dict[str, float | None]
) -> dict[str, int]:
    """Return the first step number of the "val" and "test" periods, given each series' range of steps.

    The periods are the same for all series, so that no series reveals another's future. They are measured back from
    the median end, so that a few series that run longer do not leave the others unscored.
    """
    lengths = last_steps - first_steps + 1
    length = int(np.median(lengths[lengths >= min(2 * horizon, lengths.max())]))
    default = min(
        max(horizon, DEFAULT_FRACTION * length), MAX_DEFAULT_HORIZONS * horizon, MAX_DEFAULT_FRACTION * length
    )
    cutoffs, step = {}, int(np.median(last_steps)) + 1
    for name in ("test", "val"):
        if (fraction := fractions[name]) != 0:
            cutoffs[name] = step = step - max(1, round(default if fraction is None else fraction * length))
    return cutoffs


def select_rolling_origins(
    panel: Panel, origins: np.ndarray, start_step: int, stop_step: int, horizon: int
) -> np.ndarray:
    """Return those of `origins` that are evenly spaced in a period, and whose horizon ends within it if any does."""
    steps = np.arange(start_step, max(start_step, stop_step - horizon) + 1)
    stride = -(-len(steps) // MAX_ORIGINS_PER_SERIES)
    stride += stride > 1 and stride % 2 == 0  # so that the origins do not all have one phase of a season
    stride += 4 * (stride % 7 == 0)
    origins = origins[np.isin(panel.steps.take(origins), steps[::stride])]
    return origins[~np.isnan(panel.get_targets(origins, horizon, stop_step)).all(1)]


def select_future_origins(panel: Panel, origins: np.ndarray, train_row_count: int, horizon: int) -> np.ndarray:
    """Return those of `origins` that are a multiple of `horizon` steps after their series' last training value.

    The training rows come first in `panel.rows`. A series without any is scored on its last `horizon` steps.
    """
    positions = np.flatnonzero((panel.rows >= 0) & (panel.rows < train_row_count) & ~np.isnan(panel.channels[:, 0]))
    first_origins = np.zeros_like(panel.starts)
    np.maximum.at(first_origins, panel.series.take(positions), positions + 1)
    first_origins = np.where(first_origins > 0, first_origins, np.maximum(panel.starts + 1, panel.ends - horizon))
    distances = origins - first_origins.take(panel.series.take(origins))
    return origins[(distances >= 0) & (distances % horizon == 0)]
