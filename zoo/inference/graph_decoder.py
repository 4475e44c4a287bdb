"""Beam search over an exported encoder and one-step decoder. Exports contain a copy of this module."""

import numpy as np

from zoo.inference.graph_loading import Graph
from zoo.preprocessing.features.text import END
from zoo.preprocessing.targets.text import TextTarget


def generate_texts(
    graphs: dict[str, Graph], target: TextTarget, source_tokens: np.ndarray, beam_size: int | None
) -> np.ndarray:
    """Return the generated text for each row of `source_tokens`."""
    decoder = GraphDecoder(graphs, source_tokens)
    return target.decode(target.generate_tokens(decoder, source_tokens, beam_size))


class GraphDecoder:
    """Implements the decoder protocol of `beam_search` with exported graphs.

    Both attention caches have the shape (2 × blocks, beams of all sentences, heads, length, head size).
    """

    def __init__(self, graphs: dict[str, Graph], source_tokens: np.ndarray) -> None:
        self.decoder = graphs["decoder"]
        self.source_tokens = source_tokens
        (self.cross_attention_cache,) = graphs["encoder"](tokens=source_tokens)
        self.self_attention_cache = np.empty(0)

    def compute_log_probabilities(self, tokens: np.ndarray) -> np.ndarray:
        """Consume each beam's latest token, and return the next one's distribution: (beams, vocabulary)."""
        if not self.self_attention_cache.size:  # on the first step, copy each source once per beam
            beam_count = len(tokens) // len(self.source_tokens)
            self.cross_attention_cache = self.cross_attention_cache.repeat(beam_count, 1)
            self.source_tokens = self.source_tokens.repeat(beam_count, 0)
            self.self_attention_cache = self.cross_attention_cache[:, :, :, :0]
        log_probabilities, self.self_attention_cache = self.decoder(
            latest=tokens, past=self.self_attention_cache, source=self.cross_attention_cache, tokens=self.source_tokens
        )
        return log_probabilities

    def decode_step(self, tokens: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the log-probabilities and ids of each beam's `count` most probable next tokens."""
        log_probabilities = self.compute_log_probabilities(tokens)
        top_k = min(count, log_probabilities.shape[1] - END)  # ids below END are never generated
        ids = END + np.argpartition(-log_probabilities[:, END:], top_k - 1)[:, :top_k]
        return np.take_along_axis(log_probabilities, ids, 1), ids

    def reorder_cache(self, rows: np.ndarray, sentences: np.ndarray | None) -> None:
        """Keep the beams in `rows`. `sentences` is None unless the sentences or their beam counts change."""
        self.self_attention_cache = self.self_attention_cache.take(rows, 1)
        if sentences is not None:
            self.cross_attention_cache = self.cross_attention_cache.take(rows, 1)
            self.source_tokens = self.source_tokens[rows]
