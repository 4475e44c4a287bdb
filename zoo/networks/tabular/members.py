"""The members of a tabular ensemble: small independent MLPs, evaluated together by batched matmuls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, layer_norm

from zoo.networks.base import ACTIVATIONS, Dropout, sample_int16_like
from zoo.networks.tabular.inputs import FOURIER_FREQUENCIES, TabularFeatures, TabularInputEncoder

CATEGORY_EMBEDDING_SIZE = 6
BIAS_SCALE = 0.1
EXTRA_LAYER_WIDTH_FACTOR = 1.5


@dataclass(frozen=True, kw_only=True)
class MemberConfig:
    """The input encoding, shape, initialization and regularization of one group of members."""

    uses_bins: bool  # piecewise linear encoding and LayerNorm; otherwise Fourier features
    activation: str = "silu"
    init_std: float = 1.0  # of the hidden layers' weights
    initial_gate: float = 1.0
    category_scale: float = 0.8
    gate_penalty: float = 0  # L1 coefficient, relative to the loss summed over the training rows
    weight_penalty: float = 0  # L1 coefficient of the first layer's weights
    dropout_factor: float = 1  # multiplies `model.dropout`
    input_dropout: float = 0  # for a noisy target
    is_deep: bool = False  # whether a wider hidden layer precedes those of `model.hidden`

    def get_hidden_sizes(self, hidden: Sequence[int]) -> list[int]:
        """Return the widths of this group's hidden layers."""
        return [round(EXTRA_LAYER_WIDTH_FACTOR * hidden[0]), *hidden] if self.is_deep and hidden else list(hidden)


# L1-regularized members, for targets that depend on thresholds in a few columns.
SHARP_CONFIG = MemberConfig(
    uses_bins=True,
    activation="relu",
    init_std=0.6,
    initial_gate=0.5,
    category_scale=0.4,
    gate_penalty=2,
    weight_penalty=0.3,
    dropout_factor=0,
)
# Members with Fourier features, for targets that depend smoothly on many columns.
SMOOTH_CONFIG = MemberConfig(uses_bins=False)
MEMBER_CONFIGS = (  # `model.groups` takes them in this order, and then repeats them with other initial weights
    SHARP_CONFIG,
    SMOOTH_CONFIG,
    replace(SHARP_CONFIG, is_deep=True, activation="silu", weight_penalty=0.1, input_dropout=0.2),
    replace(SHARP_CONFIG, is_deep=True),
    replace(SMOOTH_CONFIG, is_deep=True),
    replace(SMOOTH_CONFIG, input_dropout=0.1),
)


class GroupActivations(NamedTuple):
    """The output of `MemberGroup`."""

    inputs: Tensor  # (members, features, batch), before the gates
    gates: Tensor  # (members, 1, features)
    hidden: Tensor  # (members, batch, width), of the last hidden layer
    penalty: Tensor  # the L1 penalty, a scalar


class BatchedLinear(nn.Module):
    """One linear layer per member, from (members, batch, in_features) to (members, batch, out_features).

    The weights have unit scale and are rescaled in `forward`, so that one learning rate suits all layers.
    """

    def __init__(self, member_count: int, in_features: int, out_features: int, init_std: float = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(init_std * torch.randn(member_count, in_features, out_features))
        self.bias = nn.Parameter(torch.zeros(member_count, 1, out_features))
        self.scale = in_features**-0.5

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight, beta=BIAS_SCALE, alpha=self.scale)

    def apply_gated(self, x: Tensor, gates: Tensor) -> Tensor:
        """Return `self(x.mT * gates)` for `x` of shape (members, in_features, batch).

        The gates scale the weight, which is smaller than `x`, and neither `x` nor its gradient is transposed in memory.
        """
        weight = self.weight.mT * (self.scale * gates)
        return torch.baddbmm(self.bias.mT, weight, x, beta=BIAS_SCALE).mT.contiguous()


class AdaptiveDropout(nn.Module):
    """Dropout on (members, ...) whose probability is in buffers, so that a captured step follows its changes.

    All members share each mask, as sampling a mask is the main cost.
    """

    def __init__(self, max_probability: float) -> None:
        super().__init__()
        self.max_probability = max_probability
        self.threshold = nn.Buffer(torch.tensor(0), persistent=False)  # int64: NCCL cannot broadcast int16
        self.divisor = nn.Buffer(torch.ones(()), persistent=False)
        self.set_strength(1)

    def set_strength(self, strength: float) -> None:
        """Set the probability to `strength` × `max_probability`."""
        p = self.max_probability * strength
        self.threshold.fill_(min(int(p * 2**16) - 2**15, 2**15 - 1))
        self.divisor.fill_(1 - p if p < 1 else torch.inf)

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.max_probability):
            return x
        return x * (sample_int16_like(x[0]) >= self.threshold).to(x.dtype).div_(self.divisor)


class MemberGroup(nn.Module):
    """The embeddings, input gates and hidden layers of the members that share one `MemberConfig`."""

    def __init__(
        self,
        encoder: TabularInputEncoder,
        config: MemberConfig,
        member_count: int,
        hidden: Sequence[int],
        activation: str | None,
        dropout: float,
        input_dropout: float,
    ) -> None:
        super().__init__()
        self.config, self.member_count = config, member_count
        numeric_count, bin_count = encoder.bins.starts.shape
        categorical_count = len(encoder.offsets)
        embedding_size = 4 if numeric_count <= 40 else 2 if numeric_count <= 256 else 1
        if config.uses_bins:  # equal weights for all bins: the embedding starts out linear in the quantile
            slopes = torch.randn(numeric_count, 1, member_count * embedding_size) * encoder.bin_scale[..., None]
            numeric_weight = slopes.repeat(1, bin_count + 1, 1)
        else:
            numeric_weight = torch.randn(numeric_count, 2 * len(FOURIER_FREQUENCIES) + 1, member_count * embedding_size)
        category_weight = 0.3 * torch.randn(len(encoder.category_scale), member_count * CATEGORY_EMBEDDING_SIZE)
        # Optimizers and sharding reject empty parameters.
        self.numbers = nn.Parameter(numeric_weight) if numeric_count else None
        self.categories = nn.Parameter(category_weight) if categorical_count else None
        gate_indices = [  # a column's scaled value and its embedding share one gate
            torch.arange(encoder.dense_size),
            torch.arange(numeric_count).repeat_interleave(embedding_size),
            torch.arange(categorical_count).repeat_interleave(CATEGORY_EMBEDDING_SIZE) + encoder.dense_size,
        ]
        self.gate_indices = nn.Buffer(torch.cat(gate_indices), persistent=False)  # (features,)
        self.gates = nn.Parameter(torch.zeros(member_count, 1, encoder.dense_size + categorical_count))
        self.widths = [len(self.gate_indices), *config.get_hidden_sizes(hidden)]
        self.layers = nn.ModuleList(
            BatchedLinear(member_count, *sizes, config.init_std) for sizes in pairwise(self.widths)
        )
        self.activation = ACTIVATIONS[activation or config.activation]()
        self.input_dropout = Dropout(input_dropout)
        self.feature_dropout = AdaptiveDropout(config.input_dropout)
        self.hidden_dropout = AdaptiveDropout(config.dropout_factor * dropout)

    def set_dropout_strength(self, strength: float) -> None:
        """Scale the dropout probabilities by `strength`, except for `model.input_dropout`."""
        self.feature_dropout.set_strength(strength)
        self.hidden_dropout.set_strength(strength)

    def _embed_features(self, features: TabularFeatures) -> Tensor:
        """Return each member's dense features and column embeddings: (members, features, batch)."""
        embeddings: list[Tensor] = []
        if self.numbers is not None:
            basis = (features.bins if self.config.uses_bins else features.fourier).to(self.numbers.dtype)
            x = (0.3 * self.numbers.mT) @ basis.permute(1, 2, 0)  # (columns, members × embedding_size, batch)
            x = x.unflatten(1, (self.member_count, -1)).transpose(0, 1).flatten(1, 2)
            embeddings += [features.dense.T.contiguous().expand(self.member_count, -1, -1), x]
        if self.categories is not None:
            x = embedding(features.category_indices, self.categories)  # (batch, columns, members × embedding_size)
            x = x * (self.config.category_scale * features.category_scales)
            embeddings.append(x.unflatten(2, (self.member_count, -1)).permute(2, 1, 3, 0).flatten(1, 2))
        return torch.cat([x.to(self.gates.dtype) for x in embeddings], 1)

    def forward(self, features: TabularFeatures) -> GroupActivations:
        gates = 2 * self.gates + self.config.initial_gate
        feature_gates = gates.index_select(2, self.gate_indices)
        inputs = self.feature_dropout(self._embed_features(features))
        if self.training and self.input_dropout.p:
            inputs = inputs * self.input_dropout(torch.ones_like(inputs[0]))
        x = inputs if self.layers else inputs.mT * feature_gates
        for index, layer in enumerate(cast(list[BatchedLinear], self.layers)):
            x = layer(x) if index else layer.apply_gated(x, feature_gates)
            x = layer_norm(x, x.shape[2:]) if self.config.uses_bins else x
            x = self.hidden_dropout(self.activation(x))
        penalty = gates.new_zeros(())
        if self.training and self.config.gate_penalty:
            penalty = self.config.gate_penalty * gates.abs().sum()
            if self.layers:
                first_layer = cast(BatchedLinear, self.layers[0])
                penalty = penalty + self.config.weight_penalty * first_layer.scale * first_layer.weight.abs().sum()
        return GroupActivations(inputs, feature_gates, x, penalty)
