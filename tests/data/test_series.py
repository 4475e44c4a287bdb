"""Reading a long table as time series: frequencies, future timestamps and invalid histories."""

import numpy as np
import pandas as pd
import pytest
from helpers import setup_data_module

from zoo import ZooError
from zoo.data import ForecastDataModule
from zoo.preprocessing import to_rows
from zoo.readers import ReadOptions


def make_series(times, name="a"):
    return pd.DataFrame({"id": name, "time": times, "y": np.sin(np.arange(len(times)))})


def setup_series(source, **options):
    return setup_data_module(ForecastDataModule, source, time="time", series="id", target="y", horizon=3, **options)


def encode_history(source):
    feature = setup_series(source).data_spec.inputs
    ((table, _),) = feature.iter_tables(source, [], ReadOptions())
    return feature, feature.encode(table)


@pytest.mark.parametrize(
    ("frequency", "time_zone", "season"),
    [
        ("15min", None, 96),
        ("h", "Europe/Berlin", 24),  # daylight saving ends within these hours
        ("D", "Europe/Berlin", 7),
        ("B", None, 5),
        ("W-WED", None, 52),
        ("4W", None, 13),
        ("MS", None, 12),
        ("ME", None, 12),
        ("QE", None, 4),
        ("YS", None, 1),
    ],
)
def test_future_times_match_pandas_despite_missing_steps(frequency, time_zone, season):
    times = pd.date_range("2023-10-25", periods=223, freq=frequency, tz=time_zone)
    feature, encoded = encode_history(make_series(times[:-3]).drop([5, 6, 40, 217]))
    assert [row["time"] for row in to_rows(encoded.get_key_columns(np.arange(1)))] == times[-3:].tolist()
    assert feature.seasons[0] == season
    expected = np.sin([216, np.nan, 218, 219])
    np.testing.assert_allclose(encoded.arrays["history"][np.arange(1)][0, -4:, 0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (np.arange(1950, 1990), 1990),
        (pd.date_range("2020-01", periods=40, freq="MS").strftime("%Y-%m"), "2023-05"),
        (pd.date_range("2020-01", periods=48, freq="h").strftime("%Y-%m-%dT%H:%M"), "2020-01-03T00:00"),
        (pd.date_range("2020-01", periods=40).strftime("%d.%m.%Y"), "2020-02-10"),
    ],
)
def test_future_times_of_a_text_file_keep_its_iso_format(times, expected):
    make_series(times).to_csv("series.csv", index=False)
    assert to_rows(encode_history("series.csv")[1].get_key_columns(np.arange(1)))[0]["time"] == expected


DAYS = pd.date_range("2024-01-01", periods=60)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (make_series(DAYS[[0, 1, 1, 2]], "b"), r"series 'b' \(\w+ 63, 64\) has duplicate timestamps"),
        (make_series(DAYS[::7], "b"), r"mixed frequencies: the step is 1 day, but not in series 'b' \(\w+ 63, 64"),
        (make_series(pd.date_range("2024-01", periods=9, freq="MS"), "b"), "mixed frequencies.*series 'b'"),
        (make_series(pd.date_range("2024-01", periods=9, freq="h"), "b"), "mixed frequencies.*series 'b'"),
        (make_series(DAYS[:2], "b").assign(y=np.nan), r"too short.* series 'b' \(\w+ 62, 63\)"),
    ],
)
def test_an_invalid_series_is_named_with_its_rows(other, expected):
    pd.concat([make_series(DAYS), other]).to_csv("series.csv", index=False)
    with pytest.raises(ZooError, match=expected):
        setup_series("series.csv")


def test_a_history_that_is_too_short_for_the_horizon_is_refused():
    with pytest.raises(ZooError, match=r"too short for `data.horizon=3`.*series 'a' \(.*\), has 5"):
        setup_series(make_series(DAYS[:5]))


def test_backtest_periods_are_the_same_for_series_of_unequal_length():
    data = setup_series(pd.concat([make_series(DAYS), make_series(DAYS[30:], "b"), make_series(DAYS[:20], "c")]))
    cutoff = data.raw_datasets["train"].times[data.split.held_out["val"]].min()
    train = data.datasets["train"]
    backtest_targets, final_targets = np.moveaxis(train.targets[train.row_indices], 1, 0)
    earlier_count = (data.raw_datasets["train"].times < cutoff).sum()
    # Each value but the first of a series is the first target of one window.
    assert np.isfinite(backtest_targets[:, 0]).sum() == earlier_count - 3
    assert np.isfinite(final_targets[:, 0]).sum() == 110 - 3
    assert set(data.raw_datasets["test"].table.get_strings("id")) == {"a", "b"}
