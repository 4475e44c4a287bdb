"""The datasets of forecasting, whose samples are windows of a `Panel`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from zoo.batching import EncodedDataset
from zoo.data.raw_dataset import RawDataset, compute_fingerprint
from zoo.data.splitting.origins import select_rolling_origins
from zoo.data.splitting.split import Split
from zoo.errors import ZooError
from zoo.preprocessing import DataSpec, hash_contents
from zoo.preprocessing.series.panel import Panel, WindowArray
from zoo.preprocessing.series.rows import SeriesRows

# A pretrained model forecasts every validation window during a fit, so their total length is limited.
MAX_VAL_STEPS, MIN_VAL_WINDOWS = 64_000, 16
MAX_TEST_WINDOWS = 5000
MIN_SERIES_TO_RESAMPLE = 10  # with fewer, confidence intervals resample each series' blocks of time
OLDEST_WINDOW_WEIGHT = 0.25  # how often a series' first window is drawn, relative to its last


@dataclass(frozen=True, kw_only=True)
class RawWindows(RawDataset):
    """Windows to score. Each is represented by the source row of its first target value."""

    origins: np.ndarray
    panel: Panel


@dataclass(frozen=True, kw_only=True)
class TrainingWindows(EncodedDataset):
    """Windows to train on. Their targets are (2, horizon): for the backtest members, and for the final ones."""

    probabilities: np.ndarray  # with which each window is drawn


def build_raw_dataset(data_spec: DataSpec, rows: SeriesRows) -> RawDataset:
    """Return `rows` as a dataset, whose keys hash each row's series and time."""
    feature: Any = data_spec.inputs
    keys = hash_contents("\0".join(label).encode() for label in rows.labels).take(rows.codes) + rows.times
    hashes = [keys, np.nan_to_num(rows.values, nan=np.inf).view(np.int64)]
    if feature.covariates:
        hashes.append(feature.covariates.hash_rows(rows.table))
    fingerprint = compute_fingerprint(np.stack(hashes), [])
    dataset = RawDataset(rows.table, feature, data_spec.target, rows.values, keys, fingerprint)
    return replace(dataset, times=rows.times.astype(float), time_column=feature.time_column)


def validate_same_data(train: RawDataset, split: Split) -> None:
    if train.fingerprint != split.fingerprint:
        raise ZooError(
            f"{train.source_name} is not the data that this model was trained on, or has changed since. "
            "Pass the original as `data.train`, and any later steps as `data.test`"
        )


def build_period_error(source_name: str, split_name: str) -> ZooError:
    return ZooError(
        f"{source_name}: no series has values both before and in the backtest's {split_name} period. "
        f"Change `data.{split_name}_fraction`, or set it to 0."
    )


def _get_first_step(train: RawDataset, rows: np.ndarray) -> int:
    feature: Any = train.inputs
    assert train.times is not None
    return int(feature.frequency.to_steps(train.times.take(rows).astype(np.int64))[0].min())


def _get_training_targets(panel: Panel, horizon: int, cutoff: float, origins: np.ndarray) -> np.ndarray:
    return np.stack([panel.get_targets(origins, horizon, stop_step) for stop_step in (cutoff, np.inf)], 1)


def build_training_windows(train: RawDataset, panel: Panel, split: Split) -> TrainingWindows:
    """Return every window. Recent ones are drawn more often, and so are those of short series."""
    feature: Any = train.inputs
    if not len(origins := panel.find_origins(feature.window_length, feature.horizon)):
        raise ZooError(f"{train.source_name}: the target values are too far apart to train on. Aggregate the rows.")
    cutoff = min((_get_first_step(train, rows) for rows in split.held_out.values()), default=np.inf)
    series = panel.series.take(origins)
    lengths = (panel.ends - panel.starts).take(series)
    weights = (
        np.interp((origins - panel.starts.take(series)) / lengths, [0, 1], [OLDEST_WINDOW_WEIGHT, 1]) / lengths**0.5
    )
    targets = WindowArray(partial(_get_training_targets, panel, feature.horizon, cutoff), origins)
    inputs = feature.build_windows(panel, origins, feature.context_length)
    return TrainingWindows(inputs, targets, np.arange(len(origins)), probabilities=weights / weights.sum())


def build_backtest_windows(
    train: RawDataset, panel: Panel, split: Split, split_name: str
) -> tuple[RawDataset, EncodedDataset]:
    """Return the windows at the rolling origins of the "val" or "test" period, for the backtest members."""
    feature: Any = train.inputs
    start_step, stop_step = _get_first_step(train, split.held_out[split_name]), int(panel.steps.take(panel.ends).max())
    if split_name == "val" and "test" in split.held_out:
        stop_step = _get_first_step(train, split.held_out["test"])
    origins = panel.find_origins(feature.window_length, feature.horizon)
    if not len(origins := select_rolling_origins(panel, origins, start_step, stop_step, feature.horizon)):
        raise build_period_error(train.source_name, split_name)
    max_count = MAX_TEST_WINDOWS
    if split_name == "val":
        max_count = max(MIN_VAL_WINDOWS, int(MAX_VAL_STEPS / count_window_steps(feature, panel, origins).mean()))
    origins = np.sort(np.random.default_rng(0).permutation(origins)[:max_count])
    raw_dataset, dataset = build_scored_windows(train, panel, origins, stop_step)
    return raw_dataset, replace(dataset, folds=np.zeros(len(origins), np.int8))


def count_window_steps(feature: Any, panel: Panel, origins: np.ndarray) -> np.ndarray:
    """Return the steps of history and future that a pretrained model processes for each origin, in all channels."""
    lengths = np.minimum(origins - panel.starts.take(panel.series.take(origins)), feature.history_length)
    return (lengths + feature.horizon + 32) * panel.channels.shape[1]  # with about two patches of padding


def build_scored_windows(
    source: RawDataset, panel: Panel, origins: np.ndarray, stop_step: float
) -> tuple[RawDataset, EncodedDataset]:
    """Return the windows at `origins`, whose targets are rows of `source` before the step number `stop_step`."""
    feature: Any = source.inputs
    targets = panel.get_targets(origins, feature.horizon, stop_step)
    groups = panel.series.take(origins)
    if len(np.unique(groups)) < MIN_SERIES_TO_RESAMPLE:
        steps = panel.steps.take(origins)
        groups = (steps - steps.min()) // feature.horizon * len(panel.starts) + groups
    first_rows = source.take(panel.rows.take(origins + np.isnan(targets).argmin(1)))
    fields: dict[str, Any] = vars(first_rows) | {"groups": 1 + groups, "fingerprint": source.fingerprint}
    inputs = feature.build_windows(panel, origins, feature.history_length)
    return RawWindows(**fields, origins=origins, panel=panel), EncodedDataset(inputs, targets, np.arange(len(origins)))
