"""An encoder-decoder transformer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from zoo.networks.base import Dropout, EncoderBlock, compute_attention, split_heads
from zoo.networks.generative import GenerativeNetwork, TensorDecoder
from zoo.preprocessing import Text, TextTarget
from zoo.preprocessing.features.text import PAD, START
from zoo.preprocessing.targets.beam_search import Decoder

HEAD_ROW_MULTIPLE = 128  # limits the head's input shapes, as a CPU compiles and caches a kernel for each


def select_scored_tokens(values: Tensor, target: Tensor) -> Tensor:
    """Flatten `values` from (batch, length, ...) to (tokens, ...).

    Only the CPU drops the padding positions of `target`. On a GPU, that would force a host synchronization.
    """
    return values[target != PAD] if target.is_cpu else values.flatten(0, 1)


@dataclass
class KVCache:
    """One decoder block's keys and values, each of shape (rows, heads, length, head_size)."""

    self_attention: list[Tensor] = field(default_factory=list)  # one row per beam
    cross_attention: list[Tensor] = field(default_factory=list)  # one row per source sentence


class DecoderBlock(EncoderBlock):
    """A pre-norm block with causal self-attention, cross-attention and a feed-forward layer."""

    def __init__(self, width: int, head_count: int, mlp_ratio: float, dropout: float) -> None:
        super().__init__(width, head_count, mlp_ratio, dropout)
        self.source_norm = nn.LayerNorm(width)
        self.source_query = nn.Linear(width, width)
        self.source_project = nn.Linear(width, 2 * width)
        self.source_output = nn.Linear(width, width)

    def project_memory(self, memory: Tensor) -> tuple[Tensor, ...]:
        """Return the cross-attention keys and values for the encoder's output."""
        return split_heads(self.source_project(memory), 2, self.attention.head_count)

    def forward(self, x: Tensor, memory: Tensor, source_mask: Tensor, cache: KVCache | None = None) -> Tensor:  # type: ignore[override]
        """Decode whole targets, (batch, length, width), or with a `cache` the latest token, (rows, 1, width)."""
        length = x.size(1)
        causal_mask = x.new_ones(length, length, dtype=torch.bool).tril() if length > 1 else None
        self_attention_cache = cache.self_attention if cache else None
        x = x + self.dropout(self.attention(self.attention_norm(x), causal_mask, self_attention_cache))

        if cache and not cache.cross_attention:
            cache.cross_attention += self.project_memory(memory)
        key, value = cache.cross_attention if cache else self.project_memory(memory)
        # Reshape each sentence's beams into the length dimension, so that they share one copy of its keys and values.
        query = self.source_query(self.source_norm(x)).view(key.size(0), -1, x.size(2))
        context = compute_attention(split_heads(query, 1, self.attention.head_count)[0], key, value, source_mask)
        x = x + self.dropout(self.source_output(context.transpose(1, 2).reshape_as(x)))
        return x + self.dropout(self.feed_forward(x))


class Transformer(GenerativeNetwork):
    """A pre-norm encoder and decoder with sinusoidal positions and tied embeddings."""

    def __init__(
        self,
        source: Text,
        target: TextTarget,
        /,
        width: int,
        encoder_layers: int,
        decoder_layers: int,
        heads: int,
        mlp_ratio: float,
        dropout: float | str,
        **_: object,
    ) -> None:
        super().__init__()
        dropout = 0.0 if isinstance(dropout, str) else dropout  # the model resolves "auto" when training starts
        encoder = nn.ModuleList(EncoderBlock(width, heads, mlp_ratio, dropout) for _ in range(encoder_layers))
        decoder = nn.ModuleList(DecoderBlock(width, heads, mlp_ratio, dropout) for _ in range(decoder_layers))
        # The head's weight also embeds the target, and the source if both have the same tokenizer.
        self.head = nn.Linear(width, target.vocabulary_size, bias=False)
        shares_vocabulary = source.tokenizer_json == target.tokenizer_json
        self.source_embed = None if shares_vocabulary else nn.Embedding(source.vocabulary_size, width)
        for weight in self.parameters():  # only the embeddings are registered at this point
            # With larger tied weights, the untrained model confidently predicts that each token repeats.
            nn.init.normal_(weight, std=0.3 * width**-0.5)
        self.dropout = Dropout(dropout)
        self.encoder, self.encoder_norm = encoder, nn.LayerNorm(width)
        self.decoder, self.decoder_norm = decoder, nn.LayerNorm(width)

    def repeated_blocks(self) -> list[nn.Module]:
        return [*self.encoder, *self.decoder]

    def embed_tokens(self, tokens: Tensor, weight: Tensor, first_position: int = 0) -> Tensor:
        """Return the embeddings of `tokens` plus positional encodings: (batch, length, width)."""
        width = weight.size(1)
        positions = torch.arange(tokens.size(1), device=tokens.device) + first_position
        angles = positions[:, None] * 1e4 ** -(torch.arange(0, width, 2, device=tokens.device) / width)
        position_encoding = torch.cat([angles.sin(), angles.cos()], 1)[:, :width].to(weight.dtype)  # (length, width)
        return self.dropout(embedding(tokens, weight) * width**0.5 + position_encoding)

    def encode(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """Return the encoder's output, (batch, length, width), and the source mask, (batch, 1, 1, length)."""
        source_mask = (source != PAD)[:, None, None]
        x = self.embed_tokens(source, (self.source_embed or self.head).weight)
        for block in self.encoder:
            x = block(x, source_mask)
        return self.encoder_norm(x), source_mask

    def forward(
        self, source: Tensor, target: Tensor | None = None, search: Callable[[Decoder], Tensor] | None = None
    ) -> Tensor:
        """Return teacher-forced logits for `select_scored_tokens`, (tokens, vocabulary), or the result of `search`."""
        memory, source_mask = self.encode(source)
        if search:
            return search(CachedDecoder(self, memory, source_mask))
        assert target is not None
        x = self.embed_tokens(pad(target[:, :-1], (1, 0), value=START), self.head.weight)
        for block in self.decoder:
            x = block(x, memory, source_mask)  # (batch, length, width)
        x = self.decoder_norm(select_scored_tokens(x, target))  # (tokens, width)
        return self.head(pad(x, (0, 0, 0, -x.size(0) % HEAD_ROW_MULTIPLE)))[: x.size(0)]

    def compute_source_cache(self, source: Tensor) -> Tensor:
        memory, _ = self.encode(source)
        blocks = cast(list[DecoderBlock], self.decoder)
        return torch.stack([tensor for block in blocks for tensor in block.project_memory(memory)])

    def decode_token(self, latest: Tensor, past: Tensor, source_cache: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        decoder = CachedDecoder(self, source_cache, (source != PAD)[:, None, None])
        decoder.position = past.size(3)
        decoder.caches = [
            KVCache([past[index], past[index + 1]], [source_cache[index], source_cache[index + 1]])
            for index in range(0, past.size(0), 2)
        ]
        log_probabilities = decoder.compute_log_probabilities(latest)
        return log_probabilities, torch.stack([tensor for cache in decoder.caches for tensor in cache.self_attention])


class CachedDecoder(TensorDecoder):
    """Incremental decoding with a key-value cache, for beam search."""

    def __init__(self, network: Transformer, memory: Tensor, source_mask: Tensor) -> None:
        self.network, self.memory, self.source_mask = network, memory, source_mask
        self.caches = [KVCache() for _ in network.decoder]
        self.position = 0

    def compute_logits(self, tokens: Tensor) -> Tensor:
        """Consume each row's latest token, (rows,), and return the next token's logits, (rows, vocabulary)."""
        network = self.network
        x = network.embed_tokens(tokens[:, None], network.head.weight, self.position)  # (rows, 1, width)
        self.position += 1
        for block, cache in zip(network.decoder, self.caches, strict=True):
            x = block(x, self.memory, self.source_mask, cache)
        return network.head(network.decoder_norm(x[:, 0]))

    def compute_log_probabilities(self, tokens: Tensor) -> Tensor:
        return self.compute_logits(tokens).float().log_softmax(1)

    def reorder_cache(self, rows: np.ndarray, sentences: np.ndarray | None) -> None:
        """Keep the beams at the indices `rows` and, if given, the source sentences at the indices `sentences`."""
        indices = self.to_tensor(rows)
        for cache in self.caches:
            cache.self_attention = [tensor.index_select(0, indices) for tensor in cache.self_attention]
        if sentences is not None:
            indices = self.to_tensor(sentences)
            self.source_mask = self.source_mask[indices]
            for cache in self.caches:
                cache.cross_attention = [tensor.index_select(0, indices) for tensor in cache.cross_attention]
