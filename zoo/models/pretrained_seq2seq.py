"""Fine-tuning a pretrained encoder-decoder."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch

from zoo import networks
from zoo.data import ZooDataModule
from zoo.data.requirements import FittedState, ModelDefaults
from zoo.data.seq2seq import count_validation_samples
from zoo.data.sources.encoder_decoders import AUTO_PREFIX
from zoo.models.base import ZooModule
from zoo.models.cost import BatchTimer, RunCost
from zoo.networks.base import Network
from zoo.networks.pretrained import lora
from zoo.networks.pretrained.encoder_decoder import EncoderDecoder
from zoo.optim.factory import ParameterGroups
from zoo.preprocessing import PredictionOptions, Text
from zoo.utils import compat
from zoo.utils.files import to_absolute_path
from zoo.utils.options import INPUT_PATH

# The T5 family was pretrained with Adafactor. Other models have smaller weights, and need smaller steps.
OTHER_MODEL_LR_FACTOR = 0.1
CPU_VALIDATION_COST = 0.7  # of generating and scoring a sample, relative to training on it


class PretrainedSeq2Seq(ZooModule):
    """A pretrained encoder-decoder from Hugging Face, for translation, summarization and rewriting.

    Example:
        >>> data = zoo.data.Seq2SeqDataModule(train="pairs.tsv", source="en", target="de")
        >>> zoo.training.Trainer().fit(PretrainedSeq2Seq("google-t5/t5-small"), data)
    """

    network: EncoderDecoder
    architecture = "PretrainedSeq2Seq"
    accepts = (Text,)
    is_generative = True
    preferred_epochs = 1.0
    preferred_optimizer = staticmethod(partial(torch.optim.AdamW, lr=3e-4, weight_decay=0.01))
    min_steps_per_epoch = 100

    def __init__(
        self,
        backbone: Annotated[str | None, INPUT_PATH] = None,
        size: Literal["small", "base", "large"] = "small",
        finetune: Literal["whole", "lora"] = "whole",
        backbone_lr_factor: float | None = None,
        lora_rank: int = 16,
        dropout: float = 0.0,
        label_smoothing: float = 0.0,
        **options: Any,
    ) -> None:
        """
        Args:
            backbone: The encoder-decoder's Hugging Face name or local directory. By default T5 or FLAN-T5, whichever
                has the lower loss on the training data.
            size: The size of the default backbone.
            finetune: The layers to train. whole trains all blocks, and lora low-rank adapters in them.
            backbone_lr_factor: Multiplies the learning rate. By default 1 for the T5 family and 0.1 for other models,
                and more for lora.
            lora_rank: The rank of the adapters, if finetune is lora.
            dropout: The dropout probability of the hidden states and attention weights.
            label_smoothing: The probability mass that the training loss spreads over all tokens.
        """
        super().__init__(label_smoothing=label_smoothing, **options)
        if backbone and Path(backbone).is_dir():
            self.hparams["backbone"] = to_absolute_path(backbone)

    def get_fitted_state(self, data: ZooDataModule) -> FittedState:
        if self.hparams["finetune"] == "lora" and (self.data_spec is None or self.is_resuming):
            lora.validate_lora_options(self.hparams["lora_rank"])
        return super().get_fitted_state(data)

    def get_defaults(self, data: ZooDataModule, fitted: FittedState) -> ModelDefaults:
        backbone = self.hparams["backbone"] or AUTO_PREFIX + self.hparams["size"]
        return replace(super().get_defaults(data, fitted), text_encoder=backbone)

    def build_network(self, inputs: Any, outputs: int) -> Network:
        assert self.data_spec is not None
        return networks.build_network(
            self.architecture, self.data_spec, outputs, self.hparams, self.needs_initialization
        )

    def configure_model(self) -> None:
        if (trainer := compat.get_attached_trainer(self)) and trainer.state.fn == "fit":
            self._add_adapters()
        super().configure_model()

    def _add_adapters(self) -> None:
        if self.hparams["finetune"] == "lora":
            self.network.add_adapters(self.hparams["lora_rank"])

    def build_parameter_groups(self) -> ParameterGroups:
        if (factor := self.hparams["backbone_lr_factor"]) is None:
            factor = 1.0 if self.network.is_t5 else OTHER_MODEL_LR_FACTOR
            factor *= lora.LR_FACTOR if self.hparams["finetune"] == "lora" else 1
        return [group | {"lr_factor": factor} for group in super().build_parameter_groups()]

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if not self.trainer.ckpt_path:  # validate the initial weights, which are best.ckpt until others score higher
            self.is_prefitted = True
            self.trainer.num_sanity_val_steps = math.inf

    def estimate_cost(self, timer: BatchTimer) -> RunCost:
        self._add_adapters()
        val_count = min(len(self.data.datasets.get("val", ())), count_validation_samples(self.data.datasets["train"]))
        if timer.device.type == "cpu":  # a small batch's generation time says little about a full batch's
            step_seconds = timer.time_training_step()
            sample_seconds = step_seconds * len(self.data.train_dataloader()) / len(self.data.datasets["train"])
            validation_seconds = CPU_VALIDATION_COST * sample_seconds * val_count
        else:
            self.objective.prediction_options = PredictionOptions(beam_size=1)
            validation_seconds = val_count and timer.time_validation() * val_count / len(self.data.datasets["val"])
            step_seconds = timer.time_training_step()  # last, because it overwrites the weights
        epoch_seconds = validation_seconds + timer.estimate_saving()
        return RunCost(step_seconds, epoch_seconds, setup_seconds=epoch_seconds)
