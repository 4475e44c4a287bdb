"""Multi-layer perceptrons for images and for tables."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from zoo.networks.base import ACTIVATIONS, Dropout, Network, Normalise
from zoo.networks.tabular.column_layers import (
    ColumnEmbedding,
    FrequentValueFlags,
    LinearExtrapolation,
    WhitenedLogFeatures,
    create_extrapolation,
)
from zoo.preprocessing import Columns, Images, Target


class BaseMLP(Network):
    """The hidden layers of both MLPs."""

    default_activation: str

    def add_hidden_layers(
        self, input_size: int, /, hidden: Sequence[int], activation: str | None, dropout: float, **_: object
    ) -> int:
        """Create `blocks`, with one block per entry of `hidden`, and return their output size."""
        activation_class = ACTIVATIONS[activation or self.default_activation]
        widths = [input_size, *hidden]
        self.blocks = nn.Sequential()
        for in_features, out_features in pairwise(widths):
            layer = nn.Linear(in_features, out_features, bias=False)
            self.blocks.append(nn.Sequential(layer, nn.BatchNorm1d(out_features), activation_class(), Dropout(dropout)))
        return widths[-1]


class ImageMLP(BaseMLP):
    """An MLP on flattened pixels."""

    prediction_batch_size = 512
    default_activation = "relu"

    def __init__(self, images: Images, target: Target, /, input_dropout: float, **hparams: Any) -> None:
        super().__init__()
        self.normalise = Normalise(images.mean, images.std)
        self.dropout = Dropout(input_dropout)
        hidden_size = self.add_hidden_layers(math.prod(images.shape), **hparams)
        self.head = nn.Linear(hidden_size, target.output_size)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.blocks(self.dropout(self.normalise(pixels).flatten(1))))  # (batch, outputs)


class TabularMLP(BaseMLP):
    """An MLP on column embeddings, with a linear path from the frequent-value flags to the output."""

    prediction_batch_size = 1024
    default_activation = "silu"
    refit_prefixes = ("trends.",)

    def __init__(
        self, columns: Columns, target: Target, /, input_dropout: float, ratios: bool, extrapolate: bool, **hparams: Any
    ) -> None:
        super().__init__()
        self.embed = ColumnEmbedding(columns)
        self.value_flags = FrequentValueFlags(columns)
        self.ratios = WhitenedLogFeatures(columns) if ratios and WhitenedLogFeatures.is_supported(columns) else None
        can_extrapolate = LinearExtrapolation.is_supported(columns, target)
        self.trends = create_extrapolation(columns, target) if extrapolate and can_extrapolate else None
        self.dropout = Dropout(input_dropout)
        input_size = self.embed.output_size + (self.ratios.output_size if self.ratios else 0)
        hidden_size = self.add_hidden_layers(input_size, **hparams)
        self.head = nn.Linear(hidden_size + self.value_flags.output_size, target.output_size)
        nn.init.zeros_(self.head.weight[:, hidden_size:])
        self.head_input = nn.Identity()  # `head` itself is never called

    def get_embedding_modules(self) -> list[nn.Module]:
        return [self.head_input]

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        x = self.embed(numbers, codes)  # (batch, features)
        if self.ratios:
            x = torch.cat([x, self.ratios(numbers).to(x.dtype)], 1)
        x = self.head_input(self.blocks(self.dropout(x)))  # (batch, hidden)
        hidden_weight, flag_weight = self.head.weight.split([x.size(1), self.value_flags.output_size], 1)
        output = linear(x, hidden_weight, self.head.bias)  # (batch, outputs)
        if self.value_flags.output_size:
            output = output + self.value_flags.apply_weight(numbers, flag_weight)
        if self.trends and not self.training:  # training rows are within the range
            output = output + self.trends(numbers).to(output.dtype)
        return output
