"""An ensemble of small MLPs, boosted trees and kernel regressions for tabular data."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from zoo.artifacts.checkpoints import Checkpoint
from zoo.batching import Batch, BatchLoader
from zoo.data import ZooDataModule
from zoo.data.requirements import FittedState, FoldConfig, ModelDefaults
from zoo.errors import ZooError
from zoo.models.base import ZooModule
from zoo.models.cost import BatchTimer, RunCost
from zoo.models.initialization.prefitted_groups import build_fold_data, estimate_fit_seconds, fit_prefitted_groups
from zoo.models.member_losses import compute_member_losses
from zoo.models.tabular_blending import fit_group_logits
from zoo.networks.tabular import ensemble
from zoo.networks.tabular.inputs import TabularInputEncoder
from zoo.networks.tabular.prefitted import MIN_ROW_COUNT, ObliviousTrees
from zoo.objectives import BatchOutputs
from zoo.preprocessing import Columns

MAX_MEMBERS, MAX_GROUPS = 64, 256
INITIAL_NOISE = 0.5  # the noise level until the first validation
FULL_STRENGTH_NOISE = 0.6  # the noise level from which regularization has its full strength
VALIDATED_EPOCH_FRACTION = 0.4  # under `ValidationScheduler`, in a run of about 50 epochs
MAX_DECAY_STEPS = 24  # with more steps per epoch, the weight decay per step is reduced in proportion


class TabularEnsemble(ZooModule):
    """An ensemble for tables: groups of small MLPs and, optionally, of boosted trees and kernel regressions.

    Each member of a group leaves out one fold, so every row trains and validates. Validation fits the groups' weights.
    Dropout, weight decay and the L1 penalties are scaled by the noise level that the latest validation estimated.
    At full strength they prevent overfitting on a noisy target, but would underfit a clean one.

    Example:
        >>> data = zoo.data.TabularDataModule(train="houses.csv", target="price")
        >>> zoo.training.Trainer().fit(TabularEnsemble(members=4), data)
    """

    architecture = "TabularEnsemble"
    accepts = (Columns,)
    preferred_batch_size = 256
    preferred_epochs = 30
    preferred_monitor = "loss"
    preferred_optimizer = staticmethod(partial(torch.optim.AdamW, lr=0.05, betas=(0.9, 0.95), weight_decay=0.2))
    min_steps_per_epoch = 8
    uses_validation_scheduler = True
    retention_lr_factor = 0.01  # its learning rate is over ten times the other models'
    network: ensemble.TabularEnsembleNetwork

    def __init__(
        self,
        members: int | None = None,
        hidden: Sequence[int] | None = None,
        dropout: float = 0.25,
        input_dropout: float = 0.0,
        activation: Literal["relu", "gelu", "silu"] | None = None,
        ratios: bool = True,
        extrapolate: bool = True,
        warmup: float = 0.05,
        label_smoothing: float = 0.0,
        small_data: int = 2500,
        groups: int = 2,
        width_factor: float = 1.0,
        trees: int = 0,
        tree_depths: Sequence[int] = (4,),
        kernel_centers: int = 0,
        **options: Any,
    ) -> None:
        """
        Args:
            members: The number of members in each group, and of folds. By default 8, or 1 above 50,000 rows or 300
                classes.
            hidden: The width of each hidden layer. By default [64, 64], or wider for 1 member.
            dropout: The hidden dropout probability of the members with Fourier features, for a noisy target. It is
                reduced for a target with little noise.
            input_dropout: The dropout probability of the column embeddings, in all members.
            activation: The activation function. By default relu or silu, depending on the group.
            ratios: Add the whitened logarithms of the numeric columns as inputs.
            extrapolate: For a numeric target, continue each column's linear trend beyond the training range.
            warmup: The fraction of the steps over which the default schedule raises the learning rate.
            label_smoothing: The probability mass that the training loss spreads over all classes.
            small_data: Smaller training sets get the same number of epochs as one with this many samples.
            groups: The number of groups of MLPs. They differ in their input encoding, depth and regularization.
            width_factor: Multiplies the default widths. It does not apply if `hidden` is given.
            trees: The maximum number of boosted trees in each member of a tree group. Tables with fewer than 150 or
                more than 50,000 rows, or more than 12 classes, get no trees.
            tree_depths: The depth of the trees, for each tree group.
            kernel_centers: The maximum number of centers of each kernel regression. Tables with fewer than 150 or more
                than 5,000 rows, or more than 100 classes, get no kernel group.

        Raises:
            ZooError: If a count, a depth or `width_factor` is out of range.
        """
        super().__init__(warmup=warmup, label_smoothing=label_smoothing, small_data=small_data, **options)
        _validate_range("members", 1 if members is None else members, 1, MAX_MEMBERS)
        _validate_range("groups", groups, 1, MAX_GROUPS)
        _validate_range("width_factor", width_factor, 0.1, 64)
        _validate_range("trees", trees, 0, 100_000)
        _validate_range("kernel_centers", kernel_centers, 0, 10_000)
        for depth in tree_depths:
            _validate_range("tree_depths", depth, 1, ObliviousTrees.MAX_DEPTH)
        self.stopping_losses: dict[int, float] = {}  # the validation loss of the MLPs alone, by epoch
        self.noise_level = INITIAL_NOISE  # sqrt(validation loss / baseline loss): 0 if the columns determine the target

    def get_defaults(self, data: ZooDataModule, fitted: FittedState) -> ModelDefaults:
        folds = build_fold_config(fitted.inputs, self.hparams["members"], validates_out_of_fold=True)
        return replace(super().get_defaults(data, fitted), folds=folds)

    def initialize_from_data(self, data: Any) -> None:
        batch = self._fit_inputs(data)
        if self.network.prefitted and self._can_use_prefitted(data):
            fit_prefitted_groups(self.network.prefitted, build_fold_data(self.network, self.objective, batch))

    def _can_use_prefitted(self, data: Any) -> bool:
        """Return whether the prefitted groups get any weight.

        They would forget retained classes, undo balancing and ignore a custom loss.
        """
        has_enough_rows = len(data.datasets["train"]) >= MIN_ROW_COUNT  # `init_from` may have had more
        return has_enough_rows and not (self.retained_classes or data.hparams["balanced"] or self.objective.custom_loss)

    def _fit_inputs(self, data: Any) -> Batch:
        """Fit the network's input statistics, and return the training rows that they were fitted to."""
        max_rows = TabularInputEncoder.MAX_FIT_ROWS
        (batch,) = BatchLoader(data.datasets["train"].subsample(max_rows), max_rows)
        assert batch.targets is not None
        self.network.fit(batch.inputs["numbers"], batch.inputs["codes"], batch.targets, not self.warm_start)
        return batch

    def estimate_cost(self, timer: BatchTimer) -> RunCost:
        step_seconds, saving_seconds = timer.time_training_step(), timer.estimate_saving()
        validation_seconds, setup_seconds = timer.time_validation(), 0.0
        if self.network.prefitted:
            batch = self.cpu().float()._fit_inputs(self.data)
            fold_data = build_fold_data(self.network, self.objective, batch)
            setup_seconds = estimate_fit_seconds(self.network.prefitted, fold_data)
        return RunCost(step_seconds, VALIDATED_EPOCH_FRACTION * validation_seconds + saving_seconds, setup_seconds)

    @property
    def regularization_strength(self) -> float:
        return min(1, self.noise_level / FULL_STRENGTH_NOISE)

    def get_step_tensors(self, batch: Batch) -> dict[str, Any]:
        member_count = len(self.network.member_groups) * self.network.member_count
        weight = self.regularization_strength / (len(self.data.datasets["train"]) * member_count)
        if self.objective.is_regression:  # the regression gradients are proportional to the noise level
            weight *= 2 * min(1, self.noise_level)
        penalty_weight = torch.full((), weight, dtype=torch.float32, device=self.device)
        return super().get_step_tensors(batch) | {"penalty_weight": penalty_weight}

    def compute_loss(self, inputs: list[Tensor], targets: Tensor, loss_weight: Tensor, **extras: Tensor) -> Tensor:
        """Return the members' mean loss, each on the rows outside its fold."""
        folds = extras.get("folds")
        outputs, penalty = self.network(*inputs, level="members")
        losses = compute_member_losses(self.objective, self.network.link, outputs.float(), targets)
        if "sample_weights" in extras:
            losses = losses * extras["sample_weights"]
        if folds is not None:
            losses = losses * ~self.network.get_holdout_mask(folds)
        penalty = penalty * extras["penalty_weight"]
        return (losses.mean() + penalty - penalty.detach()) * loss_weight  # the logged value omits the penalty

    def on_train_start(self) -> None:
        super().on_train_start()
        self._update_regularization()

    @property
    def fits_group_weights(self) -> bool:
        """Whether the current evaluation collects each group's outputs, in order to fit their weights."""
        return self.is_fit_validation and self.objective.output_count <= ensemble.LARGE_OUTPUT_COUNT

    def score_batch(self, batch: Batch) -> BatchOutputs:
        trained = self.to_trained_model()
        if self.fits_group_weights:
            trained = replace(trained, network=partial(self.network, level="groups"))  # type: ignore[arg-type]
        return trained.score_batch(batch)

    def gather_outputs(self) -> BatchOutputs:
        outputs = mlp_outputs = super().gather_outputs()
        if not self.is_fit_validation:
            return outputs
        if self.fits_group_weights:
            group_outputs = outputs
            outputs = mlp_outputs = self._blend_groups(group_outputs, len(self.network.blocks))
            if self.network.prefitted and self._can_use_prefitted(self.data):
                outputs = self._blend_groups(group_outputs, None)
        # The prefitted groups would hide that the MLPs overfit, so the MLPs' own loss controls their training.
        self.objective.calibrate(mlp_outputs)
        self.stopping_losses[self.current_epoch + 1] = self.objective.compute_mean_loss(mlp_outputs)
        self.noise_level = self.objective.compute_relative_loss(mlp_outputs) ** 0.5
        self._update_regularization()
        return outputs

    def _blend_groups(self, outputs: BatchOutputs, group_count: int | None) -> BatchOutputs:
        """Fit and set the weights of the first `group_count` groups, and return `outputs` with their average."""
        group_outputs = outputs["output"][:, :group_count]  # (rows, groups, outputs)
        logits = fit_group_logits(self.objective, group_outputs, outputs["target"], self.device, outputs.get("weight"))
        self.network.set_group_logits(logits)
        return outputs | {"output": np.einsum("rgo,g->ro", group_outputs, logits.softmax(0).numpy())}

    def _update_regularization(self) -> None:
        """Set the dropout and the weight decay for the current noise level."""
        for member_group in self.network.member_groups:
            member_group.set_dropout_strength(self.regularization_strength)
        batch_size = self.data.batch_size * self.trainer.accumulate_grad_batches
        step_factor = min(1, MAX_DECAY_STEPS * batch_size / len(self.data.datasets["train"]))
        decay_factor = max(self.regularization_strength**3 * step_factor, 1e-6)  # 0 marks groups that never decay
        # Fused AdamW takes the decay only as a constant, so a change recaptures a CUDA graph. Rounding makes it rare.
        decay_factor = 2 ** (round(2 * math.log2(decay_factor)) / 2)
        optimizer = self.trainer.optimizers[0]
        for group in optimizer.param_groups:
            if group.get("weight_decay"):
                group["weight_decay"] = optimizer.defaults["weight_decay"] * decay_factor

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint.update(noise=self.noise_level, stopping_losses=dict(self.stopping_losses))

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_load_checkpoint(checkpoint)
        self.noise_level, self.stopping_losses = checkpoint["noise"], dict(checkpoint.get("stopping_losses", {}))


def _validate_range(name: str, value: float, minimum: float, maximum: float) -> None:
    if not minimum <= value <= maximum:
        raise ZooError(f"`model.{name}` must be from {minimum} to {maximum}, not {value}.")


def build_fold_config(columns: Any, member_count: int | None, validates_out_of_fold: bool) -> FoldConfig | None:
    """Return a config with one fold per member, or None for one member. Fitted `columns` set the default count."""
    count = member_count or ensemble.get_default_member_count(getattr(columns, "row_count", 0), 1)
    if count == 1:
        return None
    return FoldConfig(count, validates_out_of_fold, ensemble.LARGE_ROW_COUNT, ensemble.LARGE_OUTPUT_COUNT)
