"""The interface of the encoder-decoder networks, for beam search and for exports."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from zoo.networks.base import Network
from zoo.preprocessing.features.text import END


class GenerativeNetwork(Network, ABC):
    """An encoder-decoder. Exports trace the two methods below, whose caches are plain tensors.

    Each cache holds a key and a value for every decoder block: (2 × blocks, batch, heads, length, head_size).
    """

    @abstractmethod
    def compute_source_cache(self, source: Tensor) -> Tensor:
        """Encode the `source` tokens, and return the cross-attention cache."""

    @abstractmethod
    def decode_token(self, latest: Tensor, past: Tensor, source_cache: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next token's log-probabilities, and `past` extended by one position.

        Args:
            latest: The last generated token of each sequence.
            past: The self-attention cache of the earlier tokens.
            source_cache: The result of `compute_source_cache`.
            source: The source tokens, for their padding mask.
        """


class TensorDecoder(ABC):
    """The base class of the networks' implementations of beam search's `Decoder` protocol."""

    source_mask: Tensor

    @abstractmethod
    def compute_log_probabilities(self, tokens: Tensor) -> Tensor:
        """Consume each row's latest token, (rows,), and return the next one's distribution, (rows, vocabulary)."""

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.source_mask.device)

    def decode_step(self, tokens: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the log-probabilities and IDs of the `count` most likely next tokens, each (rows, count)."""
        log_probabilities = self.compute_log_probabilities(self.to_tensor(tokens))[:, END:]
        top_scores, top_ids = log_probabilities.topk(min(count, log_probabilities.size(1)))
        return top_scores.cpu().numpy(), top_ids.cpu().numpy() + END
