"""Fine-tuning a pretrained text encoder."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from lightning import Trainer
from torch import Tensor, nn

from zoo.batching import EncodedDataset
from zoo.data import ZooDataModule
from zoo.data.requirements import FittedState, ModelDefaults
from zoo.data.sources.text_encoders import AUTO, EncoderSize, is_few_shot
from zoo.models.base import MIN_SAMPLES_TO_VALIDATE
from zoo.models.cost import BatchTimer, RunCost
from zoo.models.finetuning.base import FineTuneMode, FineTuningModule
from zoo.models.finetuning.callbacks import MIN_VAL_SAMPLES_TO_UNFREEZE, AutoUnfreezing
from zoo.models.finetuning.features import extract_features
from zoo.models.initialization.few_shot_head import fit_few_shot_head
from zoo.networks.base import Network
from zoo.networks.pretrained.text_encoder import TextEncoder
from zoo.preprocessing import ClassTarget, Text
from zoo.utils import compat
from zoo.utils.files import to_absolute_path
from zoo.utils.options import INPUT_PATH

# The default `backbone_lr_factor` up to this hidden size and block count. It is inversely proportional to larger ones.
LR_FACTOR, REFERENCE_WIDTH, REFERENCE_DEPTH = 0.5, 384, 12
NAME_SEPARATOR = re.compile(r"_|(?<=[a-z])(?=[A-Z])")  # between the words of snake_case or camelCase


class TextFineTuningModule(FineTuningModule):
    """The base class of the models that fine-tune a text encoder."""

    min_samples_to_validate = MIN_SAMPLES_TO_VALIDATE

    def __init__(
        self,
        backbone: Annotated[str | None, INPUT_PATH] = None,
        dropout: float = 0.0,
        finetune: FineTuneMode | None = None,
        backbone_lr_factor: float | None = None,
        small_data: int = 1000,
        encoder_size: EncoderSize = "small",
        **options: Any,
    ) -> None:
        """
        Args:
            backbone: The text encoder's Hugging Face name or local directory. By default, an encoder for the
                language of the data.
            dropout: The dropout probability of the encoder's hidden states and attention weights.
            finetune: The layers to train. head trains only the head, top also the upper half of the blocks, and
                whole all blocks. gradual goes from head to whole over the first half of the run. auto is top if
                the head's validation loss is high, and otherwise head. lora trains low-rank adapters in all blocks.
                By default top, unless the head alone is accurate on few-shot text data.
            backbone_lr_factor: The encoder's learning rate, as a fraction of the head's. By default 0.5, or less for
                an encoder that is wider than 384 or deeper than 12 blocks.
            small_data: Smaller training sets get the same number of epochs as one with this many samples.
            encoder_size: The size of the default encoder. base takes 4 times as long as small, and large 14 times.
        """
        lr_factor = LR_FACTOR if backbone_lr_factor is None else backbone_lr_factor
        super().__init__(finetune or "top", lr_factor, small_data=small_data, **options)
        if backbone and Path(backbone).is_dir():
            self.hparams["backbone"] = to_absolute_path(backbone)
        self.enable_finetuning(epochs_per_10k=1.2, lr=2e-4, lr_factor=lr_factor)

    def get_defaults(self, data: ZooDataModule, fitted: FittedState) -> ModelDefaults:
        return replace(
            super().get_defaults(data, fitted),
            text_encoder=self.hparams["backbone"] or AUTO,
            text_encoder_size=self.hparams["encoder_size"],
        )

    def build_network(self, inputs: Any, outputs: int) -> Network:
        network = super().build_network(inputs, outputs)
        encoder = next((module for module in network.modules() if isinstance(module, TextEncoder)), None)
        if encoder and self.hparams["backbone_lr_factor"] is None and self.hparams["finetune"] != "lora":
            width, depth = encoder.backbone.config.hidden_size, len(encoder.repeated_blocks())
            self.backbone_lr_factor = LR_FACTOR * min(1, REFERENCE_WIDTH / width) * min(1, REFERENCE_DEPTH / depth)
        return network


class FewShotUnfreezing(AutoUnfreezing):
    """Decides as `AutoUnfreezing` does for few-shot data with enough validation samples, and otherwise does nothing.

    On such data, fine-tuning does not improve an accurate head, and a frozen encoder's head is refitted on all rows.
    """

    loss_threshold = 0.2  # low, because needless fine-tuning loses far less accuracy than needless freezing

    def on_fit_start(self, trainer: Trainer, model: Any) -> None:
        if model.can_validate_few_shot_head:
            super().on_fit_start(trainer, model)

    def on_validation_end(self, trainer: Trainer, model: Any) -> None:
        if trainer.sanity_checking and model.can_validate_few_shot_head:
            super().on_validation_end(trainer, model)


class TextTransformer(TextFineTuningModule):
    """A pretrained text encoder from Hugging Face, with a new head.

    Example:
        >>> data = zoo.data.TextDataModule(train="reviews.csv", text="text", target="label")
        >>> zoo.training.Trainer().fit(TextTransformer(finetune="whole"), data)
    """

    architecture = "TextTransformer"
    accepts = (Text,)

    def enable_finetuning(self, epochs_per_10k: float, lr: float, lr_factor: float | None = None) -> None:
        super().enable_finetuning(epochs_per_10k, lr, lr_factor)
        if self.hparams["finetune"] is None:
            self.auto_unfreezing = FewShotUnfreezing()
            self.fit_callbacks = [self.auto_unfreezing, *self.fit_callbacks]

    @property
    def uses_few_shot_head(self) -> bool:
        """Whether the data has few samples per class, and the settings let the pretrained encoder stay frozen."""
        return self._may_stay_frozen and self.data_spec is not None and is_few_shot(self.data_spec.target)

    @property
    def can_validate_few_shot_head(self) -> bool:
        """Whether the validation set is large enough to tell if the few-shot head needs fine-tuning."""
        return self.uses_few_shot_head and len(self.data.datasets.get("val", ())) >= MIN_VAL_SAMPLES_TO_UNFREEZE

    @property
    def _may_stay_frozen(self) -> bool:
        return self.hparams["finetune"] in (None, "head") and not self.hparams["init_from"]

    def get_defaults(self, data: ZooDataModule, fitted: FittedState) -> ModelDefaults:
        allows_auxiliary_encoder = self._may_stay_frozen and not self.hparams["backbone"]
        return replace(super().get_defaults(data, fitted), allows_auxiliary_encoder=allows_auxiliary_encoder)

    def configure_model(self) -> None:
        super().configure_model()
        if self.uses_few_shot_head and (trainer := compat.get_attached_trainer(self)):
            compat.allow_unused_parameters(trainer.strategy)  # the encoder may stay frozen

    def estimate_cost(self, timer: BatchTimer) -> RunCost:
        if not self.can_validate_few_shot_head:
            self.fit_callbacks = [item for item in self.fit_callbacks if not isinstance(item, FewShotUnfreezing)]
        return super().estimate_cost(timer)

    def create_head_fitter(self, features: Tensor, targets: Tensor, sample_weights: Tensor) -> Callable[..., nn.Linear]:
        if not self.uses_few_shot_head:
            return super().create_head_fitter(features, targets, sample_weights)
        text, target = self.data.data_spec.inputs, self.data.data_spec.target
        assert isinstance(text, Text) and isinstance(target, ClassTarget) and isinstance(self.encoder, TextEncoder)
        names = text.tokenize([NAME_SEPARATOR.sub(" ", name) for name in target.names])
        dataset = EncodedDataset(names.arrays, None, np.arange(len(target.names)), names.lengths)
        name_features = extract_features(self, dataset)
        return partial(fit_few_shot_head, name_features=name_features, objective=self.objective, encoder=self.encoder)
