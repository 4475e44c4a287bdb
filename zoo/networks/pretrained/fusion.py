"""Late fusion of a table's text, image and other columns."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from zoo.networks.pretrained.encoder import Encoder, EncoderWithHead
from zoo.networks.pretrained.text_encoder import TextEncoder
from zoo.networks.pretrained.timm_encoder import TimmEncoder
from zoo.networks.sparse_linear import MAX_OUTPUT_COUNT, SparseLinear
from zoo.networks.tabular.ensemble import TabularEnsembleNetwork
from zoo.preprocessing import Mixed, Target
from zoo.preprocessing.features.text import END, PAD

IMAGE_TRAINABLE_FRACTIONS = {"head": 0.0, "top": 0.5, "whole": 1.0}  # of the image encoder's blocks


class FusionEncoder(Encoder):
    """Concatenates the text features, the image features and a tabular ensemble's predictions.

    The tabular ensemble stays frozen while the head trains. So does the image encoder, unless `image_finetune` is set.
    """

    refit_prefixes = ("table.",)

    def __init__(
        self,
        inputs: Mixed,
        target: Target,
        pretrained: bool,
        backbone_record: dict[str, Any] | None,
        /,
        dropout: float,
        image_backbone: str,
        image_weights: str | None,
        input_size: int | None,
        image_finetune: str = "head",
        **_: object,
    ) -> None:
        super().__init__()
        self.input_names = list(inputs.dynamic_axes)
        self.text = TextEncoder(inputs.text, pretrained, dropout) if inputs.text else None
        self.encoder_length = inputs.encoder_length
        self.image: TimmEncoder | None = None
        if images := inputs.images:
            self.image = TimmEncoder(images, pretrained, backbone_record, image_backbone, input_size, image_weights)
        self.table = TabularEnsembleNetwork(inputs.columns, target) if inputs.columns else None
        self.prediction_feature_count = target.output_size if self.table else 0
        encoded_size = sum(encoder.output_size for encoder in self.pretrained_encoders)
        self.output_size = encoded_size + self.prediction_feature_count
        self.image_trainable_fraction = IMAGE_TRAINABLE_FRACTIONS[image_finetune] if self.image else 0.0

    @property
    def pretrained_encoders(self) -> list[Encoder]:
        """The text and image encoders that are present, in the order of their features."""
        return [encoder for encoder in (self.text, self.image) if encoder]

    def repeated_blocks(self) -> list[nn.Module]:
        return [block for encoder in self.pretrained_encoders for block in encoder.repeated_blocks()]

    def unfreeze_top_blocks(self, fraction: float) -> None:
        self.requires_grad_(False)
        if self.text:
            self.text.unfreeze_top_blocks(fraction)
        if self.image and self.image_trainable_fraction:
            self.image.unfreeze_top_blocks(self.image_trainable_fraction)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for frozen_module in filter(None, (None if self.image_trainable_fraction else self.image, self.table)):
            frozen_module.eval()
        return self

    def truncate_tokens(self, tokens: Tensor) -> Tensor:
        """Return at most `encoder_length` tokens of each text, followed by END."""
        if self.encoder_length is None:
            return tokens
        # Unlike a slice, this gives an exported graph no condition on the length.
        positions = torch.arange(torch.sym_min(tokens.size(1), self.encoder_length + 1), device=tokens.device)
        tokens = tokens.index_select(1, positions)
        return tokens.masked_fill((positions == self.encoder_length) & (tokens != PAD), END)

    def forward(self, *inputs: Tensor, folds: Tensor | None = None) -> Tensor:
        tensors = dict(zip(self.input_names, inputs, strict=True))
        features = [self.text(self.truncate_tokens(tensors["tokens"]))] if self.text else []
        if self.image:
            features.append(self.image(tensors["pixels"]))
        if self.table:
            features.append(self.table(tensors["numbers"], tensors["codes"], folds))
        return torch.cat(features, 1)  # (batch, text features + image features + outputs)

    def refresh_features(self, cached_features: Tensor, *inputs: Tensor) -> Tensor:
        if not (self.text and any(weight.requires_grad for weight in self.text.parameters())):
            return cached_features
        text_features = self.text(self.truncate_tokens(inputs[self.input_names.index("tokens")]))
        return torch.cat([text_features, cached_features[:, self.text.output_size :]], 1)


class FusionNetwork(EncoderWithHead):
    """A linear head on a `FusionEncoder` plus, with `linear_stage`, a sparse linear model of the same inputs."""

    def __init__(self, encoder: FusionEncoder, inputs: Mixed, output_count: int, linear_stage: bool) -> None:
        super().__init__(encoder, output_count)
        self.linear = SparseLinear(inputs, output_count) if linear_stage and output_count <= MAX_OUTPUT_COUNT else None
        self.refit_prefixes += ("linear.",)

    def forward(self, *inputs: Tensor, cached_features: Tensor | None = None, **kwargs: Tensor) -> Tensor:
        output = super().forward(*inputs, cached_features=cached_features, **kwargs)
        return self.linear.add_to_output(output, *inputs) if self.linear else output
