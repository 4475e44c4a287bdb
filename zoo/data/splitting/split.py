"""The split of a run: selecting a splitter, and holding out only rows that the initial weights have not seen."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from zoo.data.leakage.duplicate_detector import EMPTY_ARRAY, DuplicateDetector, TrainingHashes
from zoo.data.raw_dataset import RawDataset
from zoo.data.splitting import splitters
from zoo.data.splitting.backtest import Backtest, compute_periods, plan_backtest
from zoo.errors import ZooError
from zoo.utils.formatting import format_list

NO_FOLD = -1
UNUSED = "unused"  # the key in `held_out` of rows that are neither trained on nor scored, such as those after a period


@dataclass(frozen=True)
class SplitPlan:
    """The sets and folds to split from the training data."""

    fractions: dict[str, float | None]  # by split name; None selects the default size
    seed: int
    fold_count: int = 0  # folds of the training rows, for the members of a tabular ensemble
    validates_out_of_fold: bool = False
    backtest_fractions: dict[str, float | None] | None = None  # if set, `fractions` are of shuffled rows

    def compute_sizes(self, row_count: int) -> dict[str, int]:
        """Return the number of rows to hold out of `row_count`, for each split name that gets any."""
        sizes = {name: splitters.compute_held_out_size(row_count, value) for name, value in self.fractions.items()}
        return {name: size for name, size in sizes.items() if size}


PlanFn = Callable[[RawDataset], SplitPlan]


@dataclass(frozen=True, eq=False, kw_only=True)
class Split(TrainingHashes):
    """The assignment of a dataset's rows to splits, with hashes of the training rows. Checkpoints store it."""

    fingerprint: str  # of the dataset that the indices refer to
    held_out: splitters.HeldOutIndices
    folds: np.ndarray = field(default_factory=EMPTY_ARRAY.copy)  # each row's ensemble fold, or NO_FOLD
    out_of_fold: np.ndarray = field(default_factory=EMPTY_ARRAY.copy)  # training rows that also validate
    group_column: str = ""  # the ID column that grouped the rows in the absence of `data.group`
    time_column: str = ""  # the column by which the held-out rows or the backtest's periods were chosen
    backtest: Backtest | None = None  # if set, it gives the scores, and any "val" only selects the checkpoint

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Split)
            and (self.fingerprint, self.eval_splits) == (other.fingerprint, other.eval_splits)
            and all(np.array_equal(indices, other.get_rows(name)) for name, indices in self.held_out.items())
        )

    @property
    def row_count(self) -> int:
        """The number of rows in the dataset."""
        return len(self.train_keys) + sum(map(len, self.held_out.values()))

    @property
    def eval_splits(self) -> list[str]:
        """The names among "test" and "val" whose rows come from the training data."""
        return [name for name in ("test", "val") if name in self.held_out or (name == "val" and len(self.out_of_fold))]

    @property
    def backtest_train_sizes(self) -> list[int]:
        """The number of training rows of each fit that the backtest adds to the run."""
        return self.backtest.train_sizes if self.backtest else []

    @property
    def scored_splits(self) -> list[str]:
        """The names among "test" and "val" for which `get_scored_rows` has rows."""
        return list(dict.fromkeys(self.backtest.split_names)) if self.backtest else self.eval_splits

    def get_scored_rows(self, split_name: str) -> np.ndarray:
        """Return the indices of the rows on which `zoo validate` or `zoo test` scores a trained model."""
        return self.backtest.select_split(split_name).rows if self.backtest else self.get_rows(split_name)

    def get_rows(self, split_name: str) -> np.ndarray:
        """Return the row indices of "train", or of one of `eval_splits`."""
        if split_name == "train":
            return _get_train_indices(self.row_count, self.held_out)
        return self.held_out.get(split_name, self.out_of_fold)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields with tensors in place of arrays, which `torch.load` accepts with `weights_only`."""
        tensors = {name: torch.from_numpy(value) for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        held_out = {name: torch.from_numpy(indices) for name, indices in self.held_out.items()}
        return vars(self) | tensors | {"held_out": held_out, "backtest": self.backtest and self.backtest.to_dict()}

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        """Return the split that `to_dict` serialized."""
        arrays: dict[str, Any] = {name: value.cpu().numpy() for name, value in state.items() if torch.is_tensor(value)}
        arrays["held_out"] = {name: indices.cpu().numpy() for name, indices in state["held_out"].items()}
        arrays["backtest"] = state.get("backtest") and Backtest.from_dict(state["backtest"])
        return cls(**state | arrays)


def split_dataset(dataset: RawDataset, plan: SplitPlan, previous: Split | None, is_resuming: bool = False) -> Split:
    """Return the split for one training run. `previous` is the split of its initial weights, if it has any."""
    detector = DuplicateDetector(dataset)
    split = _build_split(detector, _select_held_out(detector, plan, previous), plan, previous)
    if not plan.backtest_fractions:
        return split
    if is_resuming and previous and previous.backtest:  # further training would outdate its results
        return replace(split, backtest=replace(previous.backtest, predictions=None, val_scores={}))
    indices = _get_unseen_rows(detector, previous)
    assert dataset.times is not None
    periods = compute_periods(dataset.times.take(indices), plan.backtest_fractions)
    return replace(split, backtest=plan_backtest(dataset, indices, periods, plan.seed, splitters.DEFAULT_MAX_SIZE))


def split_at_origin(
    dataset: RawDataset, backtest: Backtest, period: int, plan_past: PlanFn, previous: Split | None
) -> Split:
    """Return the split that tests on `period` of `backtest`. The earlier rows are split as if they were all the data.

    Args:
        plan_past: Returns the plan for those earlier rows.
        previous: The split of the initial weights, if there are any.
    """
    is_past, test_rows = backtest.get_train_mask(dataset, period), backtest.get_period_rows(period)
    past = replace(dataset.take(rows := np.flatnonzero(is_past)), times=None)
    split = split_dataset(past, plan_past(past), previous)
    held_out = {name: rows[indices] for name, indices in split.held_out.items()}
    held_out |= {"test": test_rows, UNUSED: np.setdiff1d(np.flatnonzero(~is_past), test_rows)}
    if len(split.folds):
        folds = np.full(len(dataset), NO_FOLD, np.int8)
        folds[rows] = split.folds
        split = replace(split, folds=folds, out_of_fold=rows[split.out_of_fold])
    return replace(split, fingerprint=dataset.fingerprint, held_out=held_out)


def plan_rolling_origins(dataset: RawDataset, fold_count: int, seed: int, previous: Split | None) -> Backtest:
    """Return a test period for each fold. Each has a tenth of the rows, and together they have at most half."""
    _validate_unseen(DuplicateDetector(dataset), previous)
    size = max(1, round(len(dataset) * min(splitters.DEFAULT_FRACTION, 0.5 / fold_count)))
    return plan_backtest(dataset, np.arange(len(dataset)), [("test", size)] * fold_count, seed)


def build_fold_splits(dataset: RawDataset, fold_count: int, plan: SplitPlan, previous: Split | None) -> list[Split]:
    """Return one split per cross-validation fold, with that fold as "test" and any "val" from the other folds."""
    detector = DuplicateDetector(dataset)
    inputs = _get_split_inputs(detector, np.arange(len(dataset)))
    _validate_unseen(detector, previous)
    folds = list(splitters.StratifiedGroupKFold(fold_count, plan.seed).split(inputs))
    if not all(len(fold["test"]) for fold in folds):
        raise ZooError(f"The data has too few distinct samples or groups for `folds={fold_count}`.")
    is_in_one_fold = np.sum([np.isin(inputs.strata, inputs.strata.take(fold["test"])) for fold in folds], 0) == 1
    if dataset.target.is_multiclass and is_in_one_fold.any():
        raise ZooError(
            f"All samples of class {format_list(map(repr, sorted(set(dataset.targets[is_in_one_fold]))))} are in one "
            "fold, whose model would have none to train on. Add samples of that class, or remove it."
        )
    val_plan = replace(plan, fractions={"val": plan.fractions.get("val", 0)})
    for held_out in folds:
        remaining = _get_train_indices(len(dataset), held_out)
        if sizes := val_plan.compute_sizes(len(remaining)):
            splitter = splitters.StratifiedGroupHoldOut(sizes, plan.seed)
            held_out |= next(splitter.split(replace(inputs, indices=remaining)))
    return [_build_split(detector, held_out, plan, previous) for held_out in folds]


def _validate_unseen(detector: DuplicateDetector, previous: Split | None) -> None:
    """Raise ZooError if the initial weights, whose split is `previous`, were trained on any row."""
    if seen_count := np.count_nonzero(~_get_unseen_mask(detector, previous)):
        raise ZooError(
            f"`model.init_from` was trained on {seen_count:,} of these {len(detector.dataset):,} rows, which would "
            "bias the cross-validation scores. Remove `model.init_from`, or cross-validate on other data."
        )


def _select_held_out(detector: DuplicateDetector, plan: SplitPlan, previous: Split | None) -> splitters.HeldOutIndices:
    """Return the "val" and "test" rows. They are those of `previous` if it split the same data."""
    dataset = detector.dataset
    if not (sizes := plan.compute_sizes(len(dataset))):
        return {}
    if previous and previous.fingerprint == dataset.fingerprint and sizes.keys() <= previous.held_out.keys():
        return {name: rows for name, rows in previous.held_out.items() if name in (*sizes, UNUSED)}
    unseen = _get_unseen_rows(detector, previous)
    scale = min(1, len(unseen) / (1 + sum(sizes.values())))
    sizes = {name: max(1, int(size * scale)) for name, size in sizes.items()}
    if dataset.times is None or plan.backtest_fractions:
        return next(splitters.StratifiedGroupHoldOut(sizes, plan.seed).split(_get_split_inputs(detector, unseen)))
    # A model that is not refitted trains only on the rows before its earliest held-out period.
    periods = plan_backtest(dataset, unseen, list(sizes.items()), plan.seed)
    held_out = {name: periods.select_split(name).rows for name in sizes}
    is_train = np.all([periods.get_train_mask(dataset, period) for period in range(len(sizes))], 0)
    unused = np.setdiff1d(np.flatnonzero(~is_train), periods.rows)
    return held_out | ({UNUSED: unused} if len(unused) else {})


def _get_unseen_rows(detector: DuplicateDetector, previous: Split | None) -> np.ndarray:
    """Return the indices of the rows that may be held out. Raise ZooError if the initial weights have seen all."""
    if not len(rows := np.flatnonzero(_get_unseen_mask(detector, previous))):
        raise ZooError(
            "The initial weights were trained on the samples that would be held out, which would bias the scores.\n"
            "Give other data as `data.val` and `data.test`, or set `data.val_fraction=0` `data.test_fraction=0`"
        )
    return rows


def _build_split(
    detector: DuplicateDetector, held_out: splitters.HeldOutIndices, plan: SplitPlan, previous: Split | None
) -> Split:
    """Return the split that trains on all but `held_out`, with the ensemble folds that `plan` requests."""
    dataset = detector.dataset
    train_indices = _get_train_indices(len(dataset), held_out)
    hashes = detector.hash_training_rows(train_indices, previous)
    columns: dict[str, Any] = {"group_column": dataset.group_column, "time_column": dataset.time_column}
    split = Split(fingerprint=dataset.fingerprint, held_out=held_out, **columns, **vars(hashes))
    if not plan.fold_count:
        return split
    # Rows that the initial weights have seen keep their previous fold, or get none.
    folds = np.full(len(dataset), NO_FOLD, np.int8)
    if previous and previous.fingerprint == dataset.fingerprint and len(previous.folds):
        folds[train_indices] = previous.folds[train_indices]
    elif len(unseen := train_indices.compress(_get_unseen_mask(detector, previous).take(train_indices))):
        splitter = splitters.StratifiedGroupKFold(plan.fold_count, plan.seed)
        for fold, indices in enumerate(splitter.split(_get_split_inputs(detector, unseen))):
            folds[indices["test"]] = fold
    if not plan.validates_out_of_fold:
        return replace(split, folds=folds)
    shuffled = np.random.default_rng(plan.seed).permutation(np.flatnonzero(folds != NO_FOLD))
    return replace(split, folds=folds, out_of_fold=np.sort(shuffled[: splitters.DEFAULT_MAX_SIZE]))


def _get_split_inputs(detector: DuplicateDetector, indices: np.ndarray) -> splitters.SplitInputs:
    strata = detector.dataset.target.compute_strata(detector.dataset.targets)
    return splitters.SplitInputs(indices, detector.groups, strata)


def _get_train_indices(row_count: int, held_out: splitters.HeldOutIndices) -> np.ndarray:
    return np.delete(np.arange(row_count), np.concatenate([EMPTY_ARRAY, *held_out.values()]))


def _get_unseen_mask(detector: DuplicateDetector, previous: Split | None) -> np.ndarray:
    """Return whether each row's whole group is new to the weights that were trained on `previous`."""
    if previous is None:
        return np.ones(len(detector.dataset), bool)
    return ~np.isin(detector.groups, detector.groups[detector.find_duplicates(previous)])
