import numpy as np
import pandas as pd
import pytest
from helpers import setup_data_module

from zoo.data import TabularDataModule, TextDataModule
from zoo.errors import ZooError

ROW_COUNT = 100
RNG = np.random.default_rng(0)


def make_dates(days, start="2020-01-01"):
    return (np.datetime64(start) + np.asarray(days).astype("timedelta64[D]")).astype(str)


SORTED = make_dates(np.arange(ROW_COUNT))
SHUFFLED = make_dates(RNG.integers(900, size=ROW_COUNT))
LIFETIMES = make_dates(RNG.integers(60 * 365, size=ROW_COUNT), "1940-01-01")


def make_frame(**columns):
    rng = np.random.default_rng(1)
    return pd.DataFrame({"x": rng.normal(size=ROW_COUNT), "y": rng.normal(size=ROW_COUNT), **columns})


def get_split(frame, **options):
    return setup_data_module(TabularDataModule, frame, target="y", **options).split


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"arrival": SHUFFLED}, {}, "arrival"),
        ({"arrival": SHUFFLED}, {"exclude": "arrival"}, "arrival"),
        ({"arrival": SHUFFLED}, {"time": "none"}, ""),
        ({"arrival": ["", *SHUFFLED[1:]]}, {}, "arrival"),
        ({"arrival": [""] * 50 + [*SHUFFLED[50:]]}, {}, ""),
        ({"month": RNG.permutation(make_dates(182 * np.arange(ROW_COUNT), "1970-01-01"))}, {}, "month"),
        ({"batch": np.repeat(SORTED[:2], 50)}, {}, ""),
        ({"DateOfBirth": SHUFFLED}, {}, ""),
        ({"dob": SORTED}, {}, ""),
        ({"dob": SORTED}, {"time": "dob"}, "dob"),
        ({"d1": LIFETIMES}, {}, ""),
        ({"d1": LIFETIMES, "d2": SHUFFLED}, {}, "d2"),
        ({"signup": SHUFFLED, "visit": SORTED}, {}, "visit"),
        (
            {"order_date": SHUFFLED, "ship_date": make_dates(RNG.integers(900, size=100), "2020-06-01")},
            {},
            "order_date",
        ),
    ],
)
def test_time_column_is_the_date_of_the_observation(columns, options, expected):
    assert get_split(make_frame(**columns), **options).time_column == expected


def test_date_beside_texts_is_detected():
    frame = make_frame(posted=SORTED, text=[f"word{index} word{index % 7}" for index in range(ROW_COUNT)])
    split = setup_data_module(TextDataModule, frame, text="text", target="y").split
    assert split.get_rows("test").tolist() == list(range(90, 100))


def test_given_test_set_is_treated_as_the_future_only_if_it_is_later():
    frame = make_frame(date=SORTED)
    assert get_split(frame[:80], test=frame[80:]).time_column == "date"
    assert get_split(frame[::2], test=frame[1::2]).time_column == ""


@pytest.mark.parametrize("stores", [np.arange(ROW_COUNT) % 10, np.arange(ROW_COUNT) // 3], ids=["lasting", "brief"])
def test_groups_and_times_combine(stores):
    frame = make_frame(date=SORTED, store=stores)
    split = get_split(frame, group="store", time="date")
    train = frame.iloc[split.get_rows("train")]
    assert len(train) >= 45
    for held_out in (frame.iloc[split.get_rows(name)] for name in ("val", "test")):
        assert train.date.max() < held_out.date.min() and set(train.store).isdisjoint(held_out.store)


def test_unusable_time_column_is_rejected():
    with pytest.raises(ZooError, match="requires a value in every row"):
        get_split(make_frame(date=["", *SORTED[1:]]), time="date")
    with pytest.raises(ZooError, match="Too few distinct targets"):
        get_split(make_frame(date=SORTED, y=[0] * 90 + [*range(10)]), task="regression")
