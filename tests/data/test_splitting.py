"""The splitters, and the split that a checkpoint stores."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import make_churn_rows, setup_data_module

from zoo import ZooError
from zoo.data import TabularDataModule
from zoo.data.splitting.split import Split
from zoo.data.splitting.splitters import (
    SplitInputs,
    StratifiedGroupHoldOut,
    StratifiedGroupKFold,
    compute_held_out_size,
    split_latest_rows,
)


def make_inputs(strata, **attributes):
    """Return inputs in which every row is a candidate and, by default, a group of its own."""
    indices = np.arange(len(strata))
    return replace(SplitInputs(indices, indices, np.asarray(strata)), **attributes)


@pytest.mark.parametrize("seed", range(20))
def test_hold_out_keeps_groups_together_and_every_class_in_training(seed):
    rng = np.random.default_rng(seed)
    row_count = rng.integers(60, 600)
    groups = rng.integers(0, row_count // rng.integers(1, 4), row_count)
    inputs = make_inputs(rng.geometric(0.4, row_count), groups=groups)
    sizes = {"test": row_count // 10, "val": row_count // 5}

    (held_out,) = StratifiedGroupHoldOut(sizes, seed).split(inputs)

    train = np.delete(inputs.indices, np.concatenate(list(held_out.values())))
    assert sum(len(set(groups[indices])) for indices in (train, *held_out.values())) == len(set(groups))
    assert set(inputs.strata[train]) == set(inputs.strata)
    assert all(0 <= sizes[name] - len(indices) < np.bincount(groups).max() for name, indices in held_out.items())
    np.testing.assert_equal(next(StratifiedGroupHoldOut(sizes, seed).split(inputs)), held_out)


@pytest.mark.parametrize("seed", range(10))
def test_hold_out_is_stratified(seed):
    inputs = make_inputs(np.repeat([0, 1, 2, 3], [700, 200, 80, 20]))
    for indices in next(StratifiedGroupHoldOut({"test": 100, "val": 100}, seed).split(inputs)).values():
        np.testing.assert_allclose(np.bincount(inputs.strata[indices]), [70, 20, 8, 2], atol=1)


@pytest.mark.parametrize("seed", range(10))
def test_k_fold_partitions_the_rows_into_equal_stratified_folds(seed):
    inputs = make_inputs(np.random.default_rng(seed).permutation(np.repeat([0, 1, 2], [400, 80, 20])))
    folds = [held_out["test"] for held_out in StratifiedGroupKFold(5, seed).split(inputs)]
    assert sorted(np.concatenate(folds)) == list(range(500))
    np.testing.assert_allclose([np.bincount(inputs.strata[fold]) for fold in folds], [[80, 16, 4]] * 5, atol=1)


def test_periods_take_the_latest_rows_and_keep_equal_times_together():
    times, indices = np.array([5.0, 1, 4, 2, 4, 3, 1, 2, np.nan]), np.arange(9)
    np.testing.assert_equal(split_latest_rows(times, indices, [2, 1]), [[0, 2, 4], [5]])
    with pytest.raises(ZooError, match=r"data\.time"):
        split_latest_rows(times, indices, [7, 1])


@pytest.mark.parametrize("splitter", [StratifiedGroupHoldOut({"test": 5}, 0), StratifiedGroupKFold(3, 0)])
def test_splitters_hold_out_only_candidate_rows(splitter):
    inputs = make_inputs(np.arange(60) % 2, indices=np.arange(0, 60, 3))
    for held_out in splitter.split(inputs):
        assert len(held_out["test"]) >= 5 and set(held_out["test"]) <= set(inputs.indices)


def test_rows_held_out_as_a_gap_are_neither_trained_on_nor_scored():
    split = setup_data_module(TabularDataModule, make_churn_rows(40), target="status").split
    held_out = {"gap": np.arange(30, 35), "test": np.arange(35, 40)}
    split = Split.from_dict(replace(split, held_out=held_out, train_keys=split.train_keys[:30]).to_dict())
    assert split.get_rows("train").tolist() == list(range(30)) and split.eval_splits == ["test"]


def test_default_size_is_a_tenth_and_at_most_5000():
    assert [compute_held_out_size(row_count, None) for row_count in (4, 1000, 10**6)] == [1, 100, 5000]
    assert [compute_held_out_size(10**6, fraction) for fraction in (0, 0.2)] == [0, 200_000]


def test_error_for_too_few_samples_names_the_option():
    with pytest.raises(ZooError, match="val_fraction=0"):
        next(StratifiedGroupHoldOut({"val": 1}, 0).split(make_inputs([0, 1])))
