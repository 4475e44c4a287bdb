"""The interface of pretrained encoders, and a linear head on top of one."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from zoo.networks.base import Network
from zoo.networks.pretrained.lora import merge_adapters_on_load


class Encoder(nn.Module, ABC):
    """A pretrained network that maps a batch's inputs to features: (batch, output_size)."""

    output_size: int
    has_uniform_feature_scale = False  # whether all features have a similar scale
    prediction_feature_count = 0  # the number of trailing features that are already predictions of the target
    refit_prefixes: tuple[str, ...] = ()  # as in `Network`

    @abstractmethod
    def repeated_blocks(self) -> list[nn.Module]:
        """Return the blocks, from the input to the output."""

    @abstractmethod
    def unfreeze_top_blocks(self, fraction: float) -> None:
        """Make this `fraction` of the blocks trainable, counted from the output, and freeze the others."""

    def refresh_features(self, cached_features: Tensor, *inputs: Tensor) -> Tensor:
        """Return `cached_features`, with those of any trainable component recomputed from `inputs`."""
        return cached_features


class EncoderWithHead(Network):
    """A linear head on an encoder's features."""

    prediction_batch_size = 32

    def __init__(self, encoder: Encoder, output_count: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(encoder.output_size, output_count)
        self.refit_prefixes = tuple(f"encoder.{prefix}" for prefix in encoder.refit_prefixes)
        self.register_load_state_dict_pre_hook(merge_adapters_on_load)

    def repeated_blocks(self) -> list[nn.Module]:
        return self.encoder.repeated_blocks()

    def forward(self, *inputs: Tensor, cached_features: Tensor | None = None, **kwargs: Tensor) -> Tensor:
        """Return (batch, outputs). `cached_features` are the encoder's precomputed outputs for `inputs`."""
        if cached_features is None:
            return self.head(self.encoder(*inputs, **kwargs))
        return self.head(self.encoder.refresh_features(cached_features, *inputs))
