"""The stages from a user's data to encoded datasets: read, split, fit on the training rows, encode.

Reading and fitting are hooks of the data module. Each stage returns a new value, so cross-validation folds can share
one `RawDataset`.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from zoo.batching import EncodedDataset
from zoo.data.caching.encoded_tables import encode_to_cache
from zoo.data.raw_dataset import RawDataset
from zoo.data.requirements import FittedState, ModelDefaults
from zoo.data.splitting.backtest import Backtest
from zoo.data.splitting.checks import find_data_issues
from zoo.data.splitting.split import Split, SplitPlan, split_at_origin, split_dataset
from zoo.errors import ZooError
from zoo.objectives.many_classes import MAX_STORED_LOGITS
from zoo.preprocessing import DataSpec, EncodedInputs, Images, RaggedArray
from zoo.preprocessing.features.mixed import merge_encoded_inputs
from zoo.utils.log import log_info, log_warning


class DataReader(Protocol):
    """The data module interface that the pipeline uses. `ZooDataModule` documents the methods."""

    model_defaults: ModelDefaults
    fitted_state: FittedState
    can_refit: bool

    @property
    def hparams(self) -> Any: ...
    def has_split(self, split_name: str) -> bool: ...
    def read_split(self, split_name: str, fitted: FittedState) -> RawDataset: ...
    def read_holdout(self, split_name: str, fitted: FittedState, train: RawDataset | None = None) -> RawDataset: ...
    def fit_data_spec(self, train: RawDataset, rows: np.ndarray, fitted: FittedState) -> DataSpec: ...


@dataclass(frozen=True)
class PreparedData:
    """The result of the pipeline: datasets by split name, and the preprocessing and split that produced them."""

    prepared_for: tuple[ModelDefaults, FittedState]
    data_spec: DataSpec
    split: Split
    raw_datasets: dict[str, RawDataset]  # what each dataset's `row_indices` refer to
    datasets: dict[str, EncodedDataset]
    backtest: Backtest | None = None  # of the one dataset's rows, whose stored predictions replace the model's

    def is_reusable(self, split_name: str, defaults: ModelDefaults, fitted: FittedState) -> bool:
        """Return whether this has the dataset `split_name`, and suits a model with `defaults` and `fitted`.

        It suits the model that it was prepared for, and a model that was trained on it.
        """
        matches_trained_model = (fitted.data_spec, fitted.split) == (self.data_spec, self.split)
        return split_name in self.datasets and ((defaults, fitted) == self.prepared_for or matches_trained_model)


def prepare_training_data(data: DataReader, fitted: FittedState) -> PreparedData:
    """Run all stages, and return the training, validation and test datasets."""
    train = read_training_data(data, fitted)
    split = split_dataset(train, build_split_plan(data, train), fitted.split, fitted.is_same_data)
    prepared = prepare_split(data, fitted, train, split)
    trained_state = FittedState(prepared.data_spec.inputs, prepared.data_spec.target, split, is_same_data=True)
    for split_name in split.scored_splits:  # fills the cache of held-out rows, which `zoo test` reads
        data.read_holdout(split_name, trained_state, train)
    return prepared


def prepare_split(data: DataReader, fitted: FittedState, train: RawDataset, split: Split) -> PreparedData:
    """Fit the preprocessing on the training rows of `split`, and encode every dataset with it."""
    known = fitted
    if split.time_column and train.target.is_categorical and not fitted.target:  # a class may occur only in later rows
        all_classes = train.target.fit_values(train.targets, train.source_name, fitted.initial_target)
        known = replace(fitted, initial_target=all_classes)
    data_spec = data.fit_data_spec(train, split.get_rows("train"), known)
    if train.weights is not None and not fitted.data_spec:
        rows = split.get_rows("train")
        data_spec = replace(
            data_spec, target=data_spec.target.fit_weighted_values(train.targets[rows], train.weights[rows])
        )
    log_info("Inputs", str(data_spec.inputs))
    log_info("Target", str(data_spec.target))
    if data.hparams["balanced"] and not data_spec.target.is_multiclass:
        raise ZooError("`data.balanced` requires a target with one class per sample.")
    train = replace(train, inputs=data_spec.inputs, target=data_spec.target)
    explicit_names = [name for name in ("val", "test") if data.has_split(name) and name not in split.eval_splits]
    new_state = replace(fitted, inputs=train.inputs, target=train.target, split=split)
    explicit_datasets = read_splits(data, explicit_names, new_state)

    encoded = encode_dataset(train, is_training=True)
    if encoded.weights is not None:  # a mean of 1 over the training rows keeps the effective learning rate
        encoded = replace(encoded, weights=encoded.weights / encoded.weights.take(split.get_rows("train")).mean())
    datasets = {name: encoded.subset(split.get_rows(name)) for name in ("train", *split.eval_splits)}
    if len(split.folds):
        for name in datasets.keys() - split.held_out.keys():
            datasets[name] = replace(datasets[name], folds=split.folds)
    datasets |= {name: encode_dataset(raw_dataset) for name, raw_dataset in explicit_datasets.items()}
    sizes = (_format_split_size(datasets[name], name, split) for name in ("train", "val", "test") if name in datasets)
    log_info("Data", f"{train.source_name}: {', '.join(sizes)}")
    if split.time_column:
        log_info("Time", _format_time_notice(data, split))
    for issue in find_data_issues(train, split, explicit_datasets):
        log_warning("Check", issue)
    raw_datasets = {name: explicit_datasets.get(name, train) for name in datasets}
    return PreparedData((data.model_defaults, fitted), data_spec, split, raw_datasets, datasets)


def _format_split_size(dataset: EncodedDataset, split_name: str, split: Split) -> str:
    note = " (split from train)" if split_name in split.held_out else ""
    if split_name == "val" and dataset.folds is not None:
        note = " (training rows, out of fold)"
    return f"{len(dataset):,} {split_name}{note}"


def _format_time_notice(data: DataReader, split: Split) -> str:
    notice = f"{split.time_column!r} orders the rows, so "
    if split.backtest:
        notice += "a backtest on the latest periods follows the fit, and gives the final scores"
    else:
        notice += "any held-out rows are the latest ones"
    return notice if data.hparams["time"] else f"{notice}. For a shuffled split, set `data.time=none`"


def prepare_evaluation_data(
    data: DataReader, fitted: FittedState, split_name: str, reference_split: Split | None = None
) -> PreparedData:
    """Return the one dataset on which to score a trained model.

    It is the data given for `split_name`, or else the rows that `reference_split` or the model's own split held out.
    The rows of a backtest come with their stored predictions, because the model itself was trained on them.
    """
    split = fitted.split
    assert fitted.data_spec and split
    folds, backtest = None, None
    if split.backtest and split_name in split.scored_splits:
        backtest = split.backtest.select_split(split_name)
    if data.has_split(split_name):
        raw_dataset = data.read_split(split_name, fitted)
        if backtest and raw_dataset.fingerprint == split.fingerprint:  # the training data, given again
            raw_dataset = raw_dataset.take(backtest.rows)
        else:
            backtest = None
    elif reference_split:
        train = data.read_split("train", fitted)
        if len(train) != reference_split.row_count:
            raise ZooError(f"These checkpoints do not predict the same target in {train.source_name}.")
        rows = reference_split.get_scored_rows(split_name)
        if not (backtest and np.array_equal(backtest.rows, rows)):
            backtest = None
        is_out_of_fold = split_name == "val" and len(split.out_of_fold) and not split.backtest
        if is_out_of_fold and train.fingerprint == split.fingerprint:
            folds = split.folds[rows]
        raw_dataset = train.take(rows)
    elif split_name in split.scored_splits:
        raw_dataset = data.read_holdout(split_name, replace(fitted, is_same_data=True))
        if not backtest and split_name not in split.held_out:
            folds = split.folds[split.out_of_fold]
    else:
        raise ZooError(f"This model was trained with no {split_name} set. Pass one as `data.{split_name}`")
    if backtest and backtest.predictions is None:
        raise ZooError(
            "This run's backtest has not finished. Complete it with `zoo fit` and `ckpt_path=last.ckpt`, or pass "
            f"other data to score as `data.{split_name}`"
        )
    dataset = replace(encode_dataset(raw_dataset), folds=folds)
    note = "" if folds is None else ", out of fold"
    if backtest:
        note = f", as the backtest predicted them from earlier values of {split.time_column!r}"
    log_info("Data", f"{raw_dataset.source_name}: {len(dataset):,} {split_name}{note}")
    prepared_for = data.model_defaults, fitted
    raw_datasets, datasets = {split_name: raw_dataset}, {split_name: dataset}
    return PreparedData(prepared_for, fitted.data_spec, split, raw_datasets, datasets, backtest)


# Read


def read_training_data(data: DataReader, fitted: FittedState) -> RawDataset:
    """Return the training data before the split. Raise if a resumed run's data has changed."""
    train = data.read_split("train", fitted)
    if fitted.is_same_data and fitted.split and fitted.split.fingerprint != train.fingerprint:
        raise ZooError(
            "The training data has changed since this checkpoint, so its run cannot be resumed.\n"
            "Restore the data, or start a new run from these weights with `model.init_from`."
        )
    return train


def read_splits(data: DataReader, split_names: list[str], fitted: FittedState) -> dict[str, RawDataset]:
    """Return the datasets of `split_names`, by split name. Raise one error that lists every read failure."""
    raw_datasets, errors = {}, []
    for split_name in split_names:
        try:
            raw_datasets[split_name] = data.read_split(split_name, fitted)
        except ZooError as error:
            errors.append(str(error))
    if errors:
        raise ZooError("\n".join(dict.fromkeys(errors)))
    return raw_datasets


# Split


def build_split_plan(data: DataReader, train: RawDataset) -> SplitPlan:
    """Return which sets and folds to split from `train`, given the data options and the model's defaults."""
    fractions = {name: data.hparams[f"{name}_fraction"] for name in ("test", "val")}
    for name in filter(data.has_split, list(fractions)):
        if fractions.pop(name):
            raise ZooError(f"`data.{name}_fraction` has no effect, because a {name} set is given. Remove it.")
    plan = _plan_validation(data, train, fractions)
    if train.times is None or not plan.compute_sizes(len(train)) or not _can_backtest(data, train):
        return plan
    refit_plan = _plan_validation(data, replace(train, times=None), _get_selection_fractions(fractions))
    return replace(refit_plan, backtest_fractions=fractions)


def build_origin_split(data: DataReader, train: RawDataset, backtest: Backtest, period: int) -> Split:
    """Return the split of the model that predicts `period`. It ignores `data.val`, whose rows may be later."""
    fractions = _get_selection_fractions({"val": None if data.has_split("val") else data.hparams["val_fraction"]})
    plan_past = partial(_plan_validation, data, fractions=fractions)
    return split_at_origin(train, backtest, period, plan_past, data.fitted_state.split)


def _can_backtest(data: DataReader, train: RawDataset) -> bool:
    """Return whether a backtest will score the run. A resumed run keeps its kind of split."""
    if (fitted := data.fitted_state).is_same_data and fitted.split:
        return fitted.split.backtest is not None
    return data.can_refit and not train.target.is_generative and train.target.output_size <= MAX_STORED_LOGITS


def _get_selection_fractions(fractions: dict[str, float | None]) -> dict[str, float | None]:
    """Return the shuffled rows that only select a checkpoint, in a run whose backtest has `fractions`."""
    return {"val": 0 if fractions["val"] == 0 else None} if "val" in fractions else {}


def _plan_validation(data: DataReader, train: RawDataset, fractions: dict[str, float | None]) -> SplitPlan:
    """Return the plan for `fractions`, which lacks the names of given sets, adapted to the model's defaults."""
    if len(train) < data.model_defaults.min_samples_to_validate and fractions.get("val", 0) is None:
        fractions = fractions | {"val": 0}
    plan = SplitPlan(fractions, data.hparams["split_seed"])
    folds = data.model_defaults.folds
    if not (folds and folds.is_applicable(train)):
        return plan
    if not folds.validates_out_of_fold:
        return replace(plan, fold_count=folds.count)
    # With a split by time, out-of-fold validation would score rows that precede the training rows.
    if "val" not in fractions or fractions["val"] or train.times is not None:
        return plan
    return SplitPlan(fractions | {"val": 0}, plan.seed, folds.count, validates_out_of_fold=True)


# Encode


def encode_dataset(raw_dataset: RawDataset, is_training: bool = False) -> EncodedDataset:
    """Encode the inputs and targets of a fitted dataset. Log truncation and, unless `is_training`, drift."""
    encoded = _encode_inputs(raw_dataset)
    for topic, warning in raw_dataset.inputs.iter_drift_warnings(encoded.drift_counts, len(raw_dataset)):
        if topic == "Cut" or not is_training:
            log_warning(topic, f"in {raw_dataset.source_name}, {warning}")
    targets = raw_dataset.target.encode_values(raw_dataset.targets, raw_dataset.source_name)
    lengths, target_lengths = encoded.lengths, None
    if isinstance(targets, RaggedArray):
        target_lengths = targets.lengths
        lengths = target_lengths if lengths is None else np.maximum(lengths, target_lengths)
    references = None if raw_dataset.target.is_categorical else raw_dataset.targets
    dataset = EncodedDataset(encoded.arrays, targets, np.arange(len(raw_dataset)), lengths, target_lengths, references)
    if (weights := raw_dataset.weights) is None:
        return dataset
    return replace(dataset, weights=(weights / weights.mean()).astype(np.float32))


def _encode_inputs(raw_dataset: RawDataset) -> EncodedInputs:
    """Encode all inputs except images, which the read stage has decoded already."""
    if not (images := raw_dataset.inputs.get_component(Images)):
        return encode_to_cache(raw_dataset)
    pixels = EncodedInputs({"pixels": raw_dataset.table[images.column]}, np.zeros(len(images.drift_keys), np.int64))
    if not (other_inputs := raw_dataset.inputs.without_images()):
        return pixels
    return merge_encoded_inputs([encode_to_cache(replace(raw_dataset, inputs=other_inputs)), pixels], {})
