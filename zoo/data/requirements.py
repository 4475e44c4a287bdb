"""What a model passes to a data module: its defaults, and the state that its weights depend on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from zoo.data.raw_dataset import RawDataset
from zoo.data.splitting.split import Split
from zoo.preprocessing import DataSpec, Feature, Target


@dataclass(frozen=True)
class FoldConfig:
    """The cross-validation folds that an ensemble requests. Each member holds out one fold of the training rows."""

    count: int
    validates_out_of_fold: bool  # whether out-of-fold predictions can replace a validation set
    max_rows: int
    max_outputs: int

    def is_applicable(self, raw_dataset: RawDataset) -> bool:
        """Return whether `raw_dataset` is within the limits, and has at least three groups or distinct inputs."""
        if len(raw_dataset) > self.max_rows or raw_dataset.target.output_size > self.max_outputs:
            return False
        return len(np.unique(raw_dataset.keys if raw_dataset.groups is None else raw_dataset.groups)) > 2


@dataclass(frozen=True)
class ModelDefaults:
    """The data settings that suit a model. An explicit data option overrides them."""

    batch_size: int = 128  # the upper limit; small datasets get smaller batches
    min_steps_per_epoch: int = 16
    image_size: int = 64  # images with more than image_size**2 pixels are resized to this side
    is_square: bool = True  # whether those images become square, instead of keeping their median aspect ratio
    resize: Any = "pad"  # a ResizeMode
    augment: Any = "none"  # an AugmentationPolicy
    text_encoder: str | None = None  # the pretrained encoder whose tokenizer to use
    text_encoder_size: str = "small"  # the EncoderSize, if `text_encoder` is selected by language
    allows_auxiliary_encoder: bool = False  # whether few-shot data gets a second, frozen text encoder
    min_samples_to_validate: int = 0  # smaller datasets get no validation split by default
    folds: FoldConfig | None = None


@dataclass(frozen=True)
class FittedState:
    """The preprocessing and the split that a model's weights depend on. Empty for a new model."""

    inputs: Feature | None = None
    target: Target | None = None
    split: Split | None = None
    initial_target: Target | None = None  # of the `init_from` weights, whose classes are retained
    is_same_data: bool = False  # whether the training data must be the data that `split` indexes

    @property
    def data_spec(self) -> DataSpec | None:
        """The inputs and the target, if both are fitted."""
        return DataSpec(self.inputs, self.target) if self.inputs and self.target else None

    @property
    def input_columns(self) -> list[str]:
        """The columns that the fitted inputs read. Empty for a new model."""
        return self.inputs.required_columns if self.inputs else []
