"""An ensemble for tables, as one network: groups of MLPs, trees and kernel regressions, with one member per fold."""

import math
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Literal, cast

import torch
from torch import Tensor, nn

from zoo.networks.base import Network
from zoo.networks.tabular.column_layers import FrequentValueFlags, LinearExtrapolation, create_extrapolation
from zoo.networks.tabular.inputs import TabularFeatures, TabularInputEncoder
from zoo.networks.tabular.members import MEMBER_CONFIGS, BatchedLinear, MemberGroup
from zoo.networks.tabular.prefitted import UNUSED_LOGIT, PrefittedGroups
from zoo.preprocessing import ClassTarget, Columns, MultiLabelTarget, NumericTarget, Target

# Above these sizes, the default is fewer and wider members, because each costs more and overfits less.
LARGE_ROW_COUNT, LARGE_OUTPUT_COUNT = 50_000, 300
DEFAULT_MEMBER_COUNT, MIN_MEMBER_COUNT = 8, 1
NARROW_HIDDEN_SIZES, WIDE_HIDDEN_SIZES = (64, 64), (192, 128)
LINEAR_SCALE, FREQUENT_VALUE_SCALE = 0.3, 0.3  # of the head's two skip connections


def get_default_member_count(row_count: int, output_count: int) -> int:
    """Return the default number of members per group."""
    is_large = row_count > LARGE_ROW_COUNT or output_count > LARGE_OUTPUT_COUNT
    return MIN_MEMBER_COUNT if is_large else DEFAULT_MEMBER_COUNT


class EnsembleHead(nn.Module):
    """The output weights of all members.

    Attributes:
        deep: For each group, a layer on the last hidden activations.
        linear: For each group, a layer on the gated inputs. Empty above LARGE_OUTPUT_COUNT outputs.
        common: The weights of the frequent-value flags: (groups × members × outputs, flags).
        group_logits: The logits of the groups' weights in the average. Each validation refits them.
    """

    def __init__(self, groups: Sequence[MemberGroup], flag_count: int, output_count: int) -> None:
        super().__init__()
        self.deep = nn.ModuleList(BatchedLinear(group.member_count, group.widths[-1], output_count) for group in groups)
        self.linear = nn.ModuleList()
        if output_count <= LARGE_OUTPUT_COUNT:
            self.linear.extend(BatchedLinear(group.member_count, group.widths[0], output_count) for group in groups)
        total_outputs = sum(group.member_count for group in groups) * output_count
        self.common = nn.Parameter(torch.zeros(total_outputs, flag_count)) if flag_count else None
        self.group_logits = nn.Buffer(torch.zeros(len(groups), 1, 1))


class InverseLink(nn.Module):
    """Maps member outputs to logits or standardized targets. An output of 0 gives the best constant prediction.

    A skewed numeric target has a log link: the prediction is the mean times an exponential, and never negative.
    """

    def __init__(self, target: Target) -> None:
        super().__init__()
        prior = torch.zeros(1)
        self.relative_std = 0.0  # std / mean with the log link, otherwise 0
        if isinstance(target, ClassTarget):
            prior = ((torch.tensor(target.effective_counts) + 1) / sum(target.counts)).log()
        elif isinstance(target, MultiLabelTarget):
            prior = ((torch.tensor(target.effective_counts) + 1) / (target.sample_count + 2)).logit()
        elif isinstance(target, NumericTarget) and target.max_value:
            self.relative_std = target.std / target.mean
            self.max_log_ratio = math.log(1.5 * target.max_value / target.mean)
        self.prior = nn.Buffer(prior, persistent=False)

    def to_log_ratios(self, outputs: Tensor) -> Tensor:
        """Return log(prediction / mean) under the log link."""
        return min(self.relative_std, 1) * outputs

    def forward(self, outputs: Tensor) -> Tensor:
        if not self.relative_std:
            return outputs + self.prior
        return (self.to_log_ratios(outputs).clamp_max(self.max_log_ratio).exp() - 1) / self.relative_std


class TabularEnsembleNetwork(Network):
    """A weighted average of groups, each of which is the mean of its members.

    `folds`, of shape (batch,), gives the index of the member that holds each row out of training, or -1 for none.
    A held-out row is predicted only by that member of each group.
    """

    head: EnsembleHead  # type: ignore[assignment]
    refit_prefixes = ("trends.", "prefitted.")

    def __init__(
        self,
        columns: Columns,
        target: Target,
        /,
        members: int | None = None,
        hidden: Sequence[int] | None = None,
        dropout: float = 0.25,
        input_dropout: float = 0.0,
        activation: str | None = None,
        ratios: bool = True,
        extrapolate: bool = True,
        groups: int = 2,
        width_factor: float = 1.0,
        trees: int = 0,
        tree_depths: Sequence[int] = (),
        kernel_centers: int = 0,
        **_: object,
    ) -> None:
        super().__init__()
        self.member_count = members or get_default_member_count(columns.row_count, target.output_size)
        if hidden is None:
            default_sizes = NARROW_HIDDEN_SIZES if self.member_count > MIN_MEMBER_COUNT else WIDE_HIDDEN_SIZES
            hidden = [math.ceil(width_factor * size) for size in default_sizes]
        self.inputs = TabularInputEncoder(columns, ratios)
        self.blocks = nn.ModuleList(
            MemberGroup(self.inputs, config, self.member_count, hidden, activation, dropout, input_dropout)
            for config in islice(cycle(MEMBER_CONFIGS), groups)
        )
        self.value_flags = FrequentValueFlags(columns)
        self.head = EnsembleHead(self.member_groups, self.value_flags.output_size, target.output_size)
        self.link = InverseLink(target)
        can_extrapolate = LinearExtrapolation.is_supported(columns, target)
        self.trends = create_extrapolation(columns, target) if extrapolate and can_extrapolate else None
        prefitted = PrefittedGroups(
            columns, self.inputs.dense_size, target.output_size, self.member_count, trees, tree_depths, kernel_centers
        )
        self.prefitted = prefitted if len(prefitted.groups) else None
        max_width = self.member_count * max(*self.member_groups[0].widths, target.output_size)
        min_batch_size = 128 if kernel_centers and self.prefitted else 32  # each batch converts the kernel's centers
        self.prediction_batch_size = min(1024, max(min_batch_size, 2**18 // max_width))

    @property
    def member_groups(self) -> list[MemberGroup]:
        return cast(list[MemberGroup], list(self.blocks))

    def get_embedding_modules(self) -> list[nn.Module]:
        return list(self.head.deep)

    def fit(self, numbers: Tensor, codes: Tensor, targets: Tensor, is_new: bool) -> None:
        """Fit the input statistics and the extrapolation slopes to training rows.

        `is_new` is false for loaded weights, whose numeric scaling and scaled category embeddings are then preserved.
        """
        if is_new:
            self.inputs.fit(numbers)
        if self.trends:
            stride = 1 + len(numbers) // LinearExtrapolation.MAX_FIT_ROWS
            self.trends.fit(numbers[::stride], targets[::stride])
        # Scaling by frequency lowers the effective learning rate of rare categories, and zeroes unseen ones.
        old_scale = self.inputs.category_scale
        new_scale = self.inputs.compute_category_fractions(codes).sqrt().maximum(old_scale)
        for group in self.member_groups:
            if not is_new and group.categories is not None:
                group.categories.data *= (old_scale / new_scale).nan_to_num(1)
        self.inputs.category_scale.copy_(new_scale)

    def forward_members(self, numbers: Tensor, features: TabularFeatures) -> tuple[Tensor, Tensor]:
        """Return the MLPs' outputs before the inverse link, (groups, members, batch, outputs), and the L1 penalty."""
        group_outputs, penalties = [], []
        for index, group in enumerate(self.blocks):
            inputs, gates, hidden, penalty = group(features)
            output = self.head.deep[index](hidden)  # (members, batch, outputs)
            if self.head.linear:
                output = output + LINEAR_SCALE * cast(BatchedLinear, self.head.linear[index]).apply_gated(inputs, gates)
            group_outputs.append(output)
            penalties.append(penalty)
        outputs = torch.stack(group_outputs)
        if (flag_weight := self.head.common) is not None:
            effects = self.value_flags.apply_weight(numbers, flag_weight)  # (batch, groups × members × outputs)
            effects = effects * (FREQUENT_VALUE_SCALE / FrequentValueFlags.SCALE)
            outputs = outputs + effects.unflatten(1, (len(self.blocks), self.member_count, -1)).permute(1, 2, 0, 3)
            if self.training:
                penalties.append(FREQUENT_VALUE_SCALE * flag_weight.abs().sum())
        return outputs, torch.stack(penalties).sum()

    def get_holdout_mask(self, folds: Tensor) -> Tensor:
        """Return a mask, (members, batch), that is true where a member does not train on a row."""
        return folds == torch.arange(self.member_count, device=folds.device)[:, None]

    def _average_members(self, outputs: Tensor, folds: Tensor | None) -> Tensor:
        x = self.link(outputs)  # (groups, members, batch, outputs)
        if folds is None:
            return x.mean(1)
        weights = torch.where(folds < 0, 1 / self.member_count, self.get_holdout_mask(folds).to(x.dtype))
        return (x * weights[..., None]).sum(1)

    def get_group_weights(self) -> Tensor:
        """Return the weights of the MLP groups and then of the prefitted ones: (groups, 1, 1)."""
        logits = self.head.group_logits
        return (torch.cat([logits, self.prefitted.logits]) if self.prefitted else logits).softmax(0)

    def set_group_logits(self, logits: Tensor) -> None:
        """Set the logits, (groups,), of `get_group_weights`. Prefitted groups that they omit get no weight."""
        mlp_logits, prefitted_logits = logits.view(-1, 1, 1).tensor_split([len(self.blocks)])
        self.head.group_logits.copy_(mlp_logits)
        if self.prefitted:
            self.prefitted.logits.fill_(UNUSED_LOGIT)[: len(prefitted_logits)] = prefitted_logits

    def forward(
        self,
        numbers: Tensor,
        codes: Tensor,
        folds: Tensor | None = None,
        level: Literal["members", "groups", "ensemble"] = "ensemble",
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return the weighted average, (batch, outputs), or what another `level` selects.

        "groups" gives (batch, groups, outputs), and "members" gives the result of `forward_members`, for training.
        """
        features = self.inputs(numbers, codes)
        outputs, penalty = self.forward_members(numbers, features)
        if level == "members":
            return outputs, penalty
        x = self._average_members(outputs, folds)  # (groups, batch, outputs)
        if self.prefitted:
            x = torch.cat([x, self.prefitted(numbers, features.dense, codes, folds, self.link).to(x.dtype)])
        if self.trends:
            x = x + self.trends(numbers).to(x.dtype)
        return x.transpose(0, 1) if level == "groups" else (x * self.get_group_weights()).sum(0)
