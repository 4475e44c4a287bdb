"""The base class of the data modules, which connects the functions in `pipeline` to Lightning's hooks."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from lightning import LightningDataModule

from zoo.artifacts.checkpoints import open_migrated_checkpoint
from zoo.batching import CPU, AugmentFn, BatchLoader, EncodedDataset, TrainingBatchLoader
from zoo.data import pipeline
from zoo.data.raw_dataset import RawDataset
from zoo.data.requirements import FittedState, ModelDefaults
from zoo.data.splitting.split import Split
from zoo.errors import ZooError
from zoo.preprocessing import DataSpec, Feature
from zoo.readers import subsample_table
from zoo.storage.locations import DataLocation, serialize_location
from zoo.utils.options import BATCHING, FITTED, RESUMABLE, UNSEARCHABLE

STAGE_SPLITS = {"fit": "train", "validate": "val", "test": "test", "predict": "test"}
FRAME_PLACEHOLDER = "<data frame>"  # stored in the hyperparameters instead of in-memory data


def infer_batch_size(sample_count: int, max_batch_size: int, min_steps_per_epoch: int) -> int:
    """Return the largest power of two, from 16 to `max_batch_size`, that gives `min_steps_per_epoch` steps."""
    samples_per_step = max(16, sample_count // min_steps_per_epoch)
    return min(max_batch_size, 2 ** (samples_per_step.bit_length() - 1))


class ZooDataModule(LightningDataModule, ABC):
    """The base class of zoo's data modules. A subclass reads the data, and this class splits, encodes and batches it.

    Args:
        batch_size: The number of samples per step, over all devices. By default it depends on the model and on the
            size of the dataset.
        val_fraction: The fraction of the training data to validate on, if no validation set is given. By default a
            tenth, and at most 5,000 samples; 0 for none. The tabular ensemble validates out of fold by default.
        test_fraction: The fraction of the training data to test on, if no test set is given. By default a tenth, and
            at most 5,000 samples; 0 for none.
        split_seed: The seed of the split. It is independent of the run's seed, so that runs with different seeds are
            scored on the same samples.
        balanced: Sample every class equally often in training.
        num_workers: The number of processes that load batches. Useful only for data on a slow disk.

    Raises:
        ZooError: If a fraction or `batch_size` is out of range.

    Example:
        >>> data = zoo.data.MNISTDataModule(batch_size=32, val_fraction=0.2)
        >>> data.setup("fit")
        >>> batch = next(iter(data.train_dataloader()))
    """

    feature_type: ClassVar[type[Feature]]
    is_generative = False  # whether the target is text
    can_refit = False  # whether a backtest follows the fit, so that dated rows need not be held out of it

    def __init__(
        self,
        batch_size: Annotated[int | None, BATCHING] = None,
        val_fraction: Annotated[float | None, FITTED, UNSEARCHABLE] = None,
        test_fraction: Annotated[float | None, FITTED, UNSEARCHABLE] = None,
        split_seed: Annotated[int, FITTED, UNSEARCHABLE] = 0,
        balanced: Annotated[bool, BATCHING] = False,
        num_workers: Annotated[int, BATCHING, RESUMABLE] = 0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False, ignore=["train", "val", "test"])  # `register_location` adds these
        fractions = [val_fraction or 0, test_fraction or 0]
        if min(fractions) < 0 or sum(fractions) >= 1:
            raise ZooError(
                "`data.val_fraction` and `data.test_fraction` must be 0 or more and sum to less than 1, "
                f"not {fractions[0]} and {fractions[1]}."
            )
        if batch_size is not None and batch_size < 1:
            raise ZooError(f"`data.batch_size` must be 1 or more, not {batch_size}.")
        self.locations: dict[str, Any] = {}  # by option name: a DataLocation, in-memory data or None
        self.model_defaults = ModelDefaults()
        self.fitted_state = FittedState()
        self.prepared_data: pipeline.PreparedData | None = None
        self.seed = 0

    def register_location(self, option_name: str, value: Any) -> Any:
        """Store and return the location that an option names. The hyperparameters omit credentials and data frames."""
        self.locations[option_name] = location = DataLocation.from_value(value, f"data.{option_name}")
        is_path = isinstance(location, DataLocation) and not str(value).endswith(FRAME_PLACEHOLDER)
        self.hparams[option_name] = serialize_location(location) if is_path or value is None else FRAME_PLACEHOLDER
        return location

    # Hooks for subclasses. None of them modifies the module.

    @abstractmethod
    def has_split(self, split_name: str) -> bool:
        """Return whether the "val" or "test" set is given, rather than split from the training data."""

    @abstractmethod
    def read_split(self, split_name: str, fitted: FittedState) -> RawDataset:
        """Read the data given for `split_name`, inferring the inputs and the target if `fitted` lacks them."""

    def read_holdout(self, split_name: str, fitted: FittedState, train: RawDataset | None = None) -> RawDataset:
        """Return the rows that a trained model's split held out. Raise if the split was made from other data.

        `train` is the training data, if it has been read already.
        """
        train = self.read_split("train", fitted) if train is None else train
        if not fitted.split or train.fingerprint != fitted.split.fingerprint:
            raise ZooError(
                f"{train.source_name} is not the data that this model was trained on, or has changed "
                f"since, so its held-out {split_name} samples cannot be found.\n"
                f"Restore it, or pass other data to score as `data.{split_name}`"
            )
        return replace(train.take(fitted.split.get_scored_rows(split_name)), is_held_out=True)

    def fit_data_spec(self, train: RawDataset, rows: np.ndarray, fitted: FittedState) -> DataSpec:
        """Fit the inputs and the target on `rows` only. Inputs from `model.init_from` only extend their vocabulary."""
        if fitted.data_spec:
            return fitted.data_spec
        fit_inputs = train.inputs.extend_vocabulary if fitted.inputs else train.inputs.fit
        target = train.target.fit_values(train.targets[rows], train.source_name, fitted.initial_target)
        return DataSpec(fit_inputs(*subsample_table(train.table, rows)), target)

    def get_batch_tokens(self) -> int | None:
        """Return the maximum number of tokens per training batch, or None if batches have a fixed sample count."""
        return None

    def build_augmentation(self) -> AugmentFn | None:
        """Return the function that augments each training batch, if any."""
        return None

    # Preparation

    def setup(self, stage: str) -> None:
        self.prepare_stage(stage, self.trainer.lightning_module if self.trainer else None)
        if self.trainer:
            self.seed = self.trainer.strategy.broadcast(torch.initial_seed())

    def attach_model(self, model: Any) -> FittedState:
        """Store the defaults and the fitted state of `model`, a ZooModule, and return the fitted state."""
        self.fitted_state = model.get_fitted_state(self)
        self.model_defaults = model.get_defaults(self, self.fitted_state)
        return self.fitted_state

    def prepare_stage(self, stage: str, model: Any) -> None:
        """Prepare the datasets of a Lightning `stage` for `model`, unless they are prepared already.

        If `model` is None, the model that was last attached is used.
        """
        fitted = self.fitted_state if model is None else self.attach_model(model)
        if self.prepared_data and self.prepared_data.is_reusable(STAGE_SPLITS[stage], self.model_defaults, fitted):
            return
        if stage != "fit" and fitted.data_spec and fitted.split:
            self.prepared_data = self.prepare_evaluation_data(fitted, STAGE_SPLITS[stage])
        else:
            self.prepared_data = self.prepare_training_data(fitted)

    def prepare_training_data(self, fitted: FittedState) -> pipeline.PreparedData:
        """Return the datasets of a fit. Override it and the next method if samples are not the data's rows."""
        return pipeline.prepare_training_data(self, fitted)

    def prepare_evaluation_data(
        self, fitted: FittedState, split_name: str, reference_split: Split | None = None
    ) -> pipeline.PreparedData:
        """Return the one dataset on which to score a trained model."""
        return pipeline.prepare_evaluation_data(self, fitted, split_name, reference_split)

    def reuse_prepared_data(self, prepared: pipeline.PreparedData) -> None:
        """Use `prepared`, which a module with the same data options produced, for the attached model."""
        self.prepared_data = replace(prepared, prepared_for=(self.model_defaults, self.fitted_state))

    @property
    def data_spec(self) -> DataSpec:
        """The fitted inputs and target."""
        return self._get_prepared_data().data_spec

    @property
    def split(self) -> Split:
        """The assignment of the training data's rows to splits."""
        return self._get_prepared_data().split

    @property
    def raw_datasets(self) -> dict[str, RawDataset]:
        """The data before encoding, by split name."""
        return self._get_prepared_data().raw_datasets

    @property
    def datasets(self) -> dict[str, EncodedDataset]:
        """The encoded datasets, by split name."""
        return self._get_prepared_data().datasets

    def _get_prepared_data(self) -> pipeline.PreparedData:
        if self.prepared_data is None:
            raise AttributeError("The data has not been read yet. Call setup() first.")
        return self.prepared_data

    # Batching

    @property
    def batch_size(self) -> int:
        """The `batch_size` option, or else the size that suits the model and the training set."""
        sample_count = len(self.split.train_keys) if self.prepared_data else 0
        defaults = self.model_defaults
        inferred = infer_batch_size(sample_count, defaults.batch_size, defaults.min_steps_per_epoch)
        return self.hparams["batch_size"] or inferred

    def create_loader(self, dataset: EncodedDataset) -> BatchLoader:
        """Return a loader of this rank's shard of `dataset`, without shuffling or augmentation."""
        return BatchLoader(dataset, **self._get_loader_options())

    def _get_loader_options(self) -> dict[str, Any]:
        return {
            "batch_size": self.batch_size,
            "rank": self.trainer.global_rank if self.trainer else 0,
            "world_size": self.trainer.world_size if self.trainer else 1,
            "num_workers": self.hparams["num_workers"],
            "device": self.trainer.strategy.root_device if self.trainer else CPU,
        }

    def _get_progress(self) -> tuple[int, int, int]:
        """Return the seed, the epoch and the index of the next batch, which determine the remaining batches."""
        if self.trainer is None:
            return self.seed, 0, 0
        return self.seed, self.trainer.current_epoch, self.trainer.fit_loop.batch_idx + 1

    def train_dataloader(self) -> TrainingBatchLoader:
        dataset, probabilities = self.datasets["train"], None
        if self.hparams["balanced"] and dataset.targets is not None:
            class_indices = dataset.targets[dataset.row_indices]
            probabilities = 1 / np.bincount(class_indices)[class_indices]
            probabilities /= probabilities.sum()
        return TrainingBatchLoader(
            dataset,
            get_progress=self._get_progress,
            sampling_probabilities=probabilities,
            max_tokens=self.get_batch_tokens(),
            augment=self.build_augmentation(),
            **self._get_loader_options(),
        )

    def val_dataloader(self) -> BatchLoader | list:
        return self.create_loader(self.datasets["val"]) if "val" in self.datasets else []

    def test_dataloader(self) -> BatchLoader:
        return self.create_loader(self.datasets["test"])

    def predict_dataloader(self) -> BatchLoader:
        return self.test_dataloader()

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seed = state_dict["seed"]

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        return super().load_from_checkpoint(open_migrated_checkpoint(checkpoint_path), *args, **kwargs)
