"""The base class of the models that fine-tune a pretrained encoder."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from zoo import networks
from zoo.artifacts.checkpoints import Checkpoint
from zoo.batching import Batch, to_device
from zoo.data import ZooDataModule
from zoo.data.requirements import FittedState
from zoo.data.splitting.split import Split
from zoo.errors import ZooError
from zoo.models.base import ZooModule
from zoo.models.cost import BatchTimer, RunCost
from zoo.models.finetuning.callbacks import TRAINABLE_FRACTIONS, AutoUnfreezing, GradualUnfreezing, HeadInitializer
from zoo.models.finetuning.cost import estimate_finetuning_cost
from zoo.models.finetuning.features import get_frozen_features, uses_shared_cache
from zoo.models.finetuning.layer_decay import apply_layer_decay
from zoo.models.finetuning.refit import HeadRefit
from zoo.models.initialization.linear_head import fit_linear_head, select_penalty
from zoo.networks.base import Network
from zoo.networks.pretrained import lora
from zoo.networks.pretrained.encoder import Encoder
from zoo.networks.pretrained.timm_encoder import TimmEncoder
from zoo.objectives import BatchOutputs
from zoo.optim.factory import ParameterGroups
from zoo.utils import compat

FineTuneMode = Literal["auto", "head", "top", "gradual", "whole", "lora"]
LORA_LR_FACTOR = 2 * lora.LR_FACTOR  # a run of a few epochs underfits at a lower learning rate


class FineTuningModule(ZooModule):
    """A new head on a pretrained encoder. Callbacks initialize the head and freeze or unfreeze the blocks."""

    def __init__(
        self,
        finetune: FineTuneMode = "auto",
        backbone_lr_factor: float = 0.1,
        layer_decay: float = 1.0,
        lora_rank: int = 16,
        **options: Any,
    ) -> None:
        """
        Args:
            finetune: The layers to train. head trains only the head, top also the upper half of the blocks, and
                whole all layers. gradual goes from head to whole over the first half of the run. auto is top if
                the head's validation loss is high, and otherwise head. lora trains low-rank adapters in all blocks.
            backbone_lr_factor: The backbone's learning rate, as a fraction of the head's.
            layer_decay: The learning rate of each of the backbone's blocks, as a fraction of the next block's.
            lora_rank: The rank of the adapters, if finetune is lora.

        Raises:
            ZooError: If `layer_decay` is outside (0, 1].
        """
        super().__init__(**options)
        if not 0 < layer_decay <= 1:
            raise ZooError(f"`model.layer_decay` must be above 0 and at most 1, not {layer_decay}.")
        self.trainable_fraction = TRAINABLE_FRACTIONS[finetune]
        self.auto_unfreezing = AutoUnfreezing()
        self.train_features: Tensor | None = None  # the cached encoder outputs of the training set
        self.val_features: Tensor | None = None  # those of the validation set, from the pretrained encoder
        self.initial_val_features: Tensor | None = None  # `val_features` after the fit, for the drift reference
        self.refit: HeadRefit | None = None  # valid until the first training step
        self.backbone_metadata: dict[str, Any] | None = None  # the source of a timm backbone
        self.resumed_parameter_groups: ParameterGroups = []

    def enable_finetuning(self, epochs_per_10k: float, lr: float, lr_factor: float | None = None) -> None:
        """Set the defaults and the callbacks for a pretrained encoder. `lr_factor` replaces `backbone_lr_factor`."""
        self.preferred_batch_size, self.preferred_epochs = 32, epochs_per_10k
        self.preferred_optimizer = partial(torch.optim.AdamW, lr=lr, weight_decay=0.05)
        self.backbone_lr_factor = self.hparams["backbone_lr_factor"] if lr_factor is None else lr_factor
        if self.hparams["finetune"] == "lora":
            self.backbone_lr_factor *= LORA_LR_FACTOR
        schedules: dict[str, list] = {"auto": [self.auto_unfreezing], "gradual": [GradualUnfreezing()]}
        self.fit_callbacks = [*schedules.get(self.hparams["finetune"], []), HeadInitializer()]

    @property
    def encoder(self) -> Encoder | None:
        return getattr(self.network, "encoder", None)

    def build_network(self, inputs: Any, outputs: int) -> Network:
        assert self.data_spec is not None
        if self.warm_start:
            self.backbone_metadata = self.warm_start.backbone_metadata
        network = networks.build_network(
            self.architecture, self.data_spec, outputs, self.hparams, self.needs_initialization, self.backbone_metadata
        )
        for module in network.modules():
            if isinstance(module, TimmEncoder):
                self.backbone_metadata = asdict(module.source)
        # The optimizer and the strategy must see every parameter that will train at any time.
        if encoder := getattr(network, "encoder", None):
            encoder.unfreeze_top_blocks(self.trainable_fraction)
        return network

    def get_fitted_state(self, data: ZooDataModule) -> FittedState:
        if self.hparams["finetune"] == "lora" and (self.data_spec is None or self.is_resuming):
            lora.validate_lora_options(self.hparams["lora_rank"])
        return super().get_fitted_state(data)

    def configure_model(self) -> None:
        trainer, mode = compat.get_attached_trainer(self), self.hparams["finetune"]
        if trainer and trainer.state.fn == "fit" and mode == "lora":
            self.add_adapters()
        super().configure_model()
        if trainer and mode in ("gradual", "auto", "lora"):
            # The blocks that are still frozen, or the adapters of layers whose weight the backbone reads directly.
            compat.allow_unused_parameters(trainer.strategy)

    @property
    def uses_activation_checkpointing(self) -> bool:
        # Activations are most of a LoRA step's memory, so the adapters alone save none.
        is_optional = self.hparams["cuda_graph"] or self.hparams["compile"]  # which may not support checkpointing
        has_adapters = self.encoder is not None and lora.has_adapters(self.encoder)
        return super().uses_activation_checkpointing or (has_adapters and not is_optional)

    def add_adapters(self) -> None:
        """Replace the training of the encoder's blocks with that of LoRA adapters, unless it has them already."""
        if self.encoder and not lora.has_adapters(self.encoder):
            self.encoder.unfreeze_top_blocks(self.trainable_fraction)  # resuming has frozen them
            lora.add_adapters(self.encoder, self.encoder.repeated_blocks(), self.hparams["lora_rank"])

    def estimate_cost(self, timer: BatchTimer) -> RunCost:
        return estimate_finetuning_cost(self, timer) if self.encoder else super().estimate_cost(timer)

    def build_parameter_groups(self) -> ParameterGroups:
        if self.resumed_parameter_groups:
            return self.resumed_parameter_groups
        return apply_layer_decay(super().build_parameter_groups(), self.network, self.hparams["layer_decay"])

    def set_trainable_fraction(self, fraction: float) -> None:
        """Train the top `fraction` of the encoder's blocks, and freeze the others."""
        if self.encoder and fraction != self.trainable_fraction:
            self.trainable_fraction = fraction
            self.encoder.unfreeze_top_blocks(fraction)

    def create_head_fitter(self, features: Tensor, targets: Tensor, sample_weights: Tensor) -> Callable[..., nn.Linear]:
        """Return a function that fits a head to such arguments, with its penalty selected on these samples."""
        assert self.encoder is not None
        penalty = select_penalty(features, targets, self.objective, self.encoder, sample_weights)
        return partial(fit_linear_head, objective=self.objective, encoder=self.encoder, penalty=penalty)

    def can_cache_features(self) -> bool:
        """Return whether the encoder's outputs for the training set are the same in every epoch."""
        options = self.data.hparams  # `preferred_augment` is ignored while the encoder is frozen
        is_augmented = options.get("augment") not in (None, "none") or any(
            map(options.get, ("mixup", "cutmix", "erasing"))
        )
        return not (self.trainable_fraction or is_augmented)

    def get_step_tensors(self, batch: Batch) -> dict[str, Any]:
        tensors = super().get_step_tensors(batch)
        if self.train_features is not None:
            tensors["cached_features"] = self.train_features[to_device(batch.indices, self.train_features.device)]
        return tensors

    def get_scored_split(self, data: ZooDataModule, split_name: str) -> Split:
        is_holdout_scored = split_name == "val" and not data.has_split("val")
        return self.refit.extend_split(data.split) if self.refit and not is_holdout_scored else data.split

    def score_batch(self, batch: Batch) -> BatchOutputs:
        model = self.to_trained_model()
        if (features := self._get_cached_features(batch)) is not None:
            network: Any = partial(self.network, cached_features=features.to(self.network.head.weight.dtype))
            model = replace(model, network=network)
        if self.refit and self.trainer.state.fn == "validate" and not self.data.has_split("val"):
            with self.refit.substitute_holdout_head(self.network.head):
                return model.score_batch(batch)
        return model.score_batch(batch)

    def _get_cached_features(self, batch: Batch) -> Tensor | None:
        """Return the encoder's outputs for an evaluation batch, or None if they are not cached."""
        if not self.is_prefitted or (self.trainable_fraction and not self.trainer.sanity_checking):
            return None
        if self.val_features is not None:
            return self.val_features[to_device(batch.indices, self.val_features.device)]
        if not uses_shared_cache(self):
            return None
        split_name = "test" if self.trainer.testing else "val"
        return get_frozen_features(self, self.data.datasets[split_name].subset(batch.indices), split_name)

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["goes_deeper"] = self.auto_unfreezing.is_unfrozen
        if self.backbone_metadata:
            checkpoint["zoo"]["backbone"] = self.backbone_metadata
        if self.refit and self.global_step == 0:
            checkpoint["zoo"]["refit"] = dict(vars(self.refit))
            checkpoint["state_dict"] |= {f"network.head.{name}": weight for name, weight in self.refit.head.items()}

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.backbone_metadata = checkpoint.get("zoo", {}).get("backbone")
        super().on_load_checkpoint(checkpoint)
        self.auto_unfreezing.is_unfrozen = checkpoint.get("goes_deeper", False)
        self.refit = HeadRefit(**state) if (state := checkpoint["zoo"].get("refit")) else None

    def resume_from_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Also restore the run's trainable parameters, since another timm version may group blocks differently."""
        super().resume_from_checkpoint(checkpoint)
        groups = [group for state in checkpoint.get("optimizer_states", []) for group in state["param_groups"]]
        if self.encoder and groups and all("param_names" in group for group in groups):
            self.resumed_parameter_groups = groups
            trainable_names = {name for group in groups for name in group["param_names"]}
            for name, weight in self.network.named_parameters():
                weight.requires_grad_(name in trainable_names)
