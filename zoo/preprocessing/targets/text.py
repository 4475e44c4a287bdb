"""The target of text generation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from zoo.prediction_options import PredictionOptions
from zoo.preprocessing.arrays import BatchIndexable
from zoo.preprocessing.features.text import PAD, SPECIAL_TOKEN_COUNT, Text
from zoo.preprocessing.prediction_columns import PredictionColumns
from zoo.preprocessing.targets.base import Target
from zoo.preprocessing.targets.beam_search import DEFAULT_BEAM_SIZE, Decoder, ReduceAll, beam_search, pooled_beam_search
from zoo.readers import Table
from zoo.utils.formatting import format_count
from zoo.utils.log import log_warning

EXTRA_OUTPUT_TOKENS = 10


@dataclass(frozen=True)
class TextTarget(Text, Target):
    """A text to generate, of up to `max_length_ratio` × the source's length + EXTRA_OUTPUT_TOKENS tokens."""

    type_name: ClassVar = "OutputText"
    is_generative: ClassVar[bool] = True
    supported_options: ClassVar = ("beam_size",)

    max_length_ratio: float = 2.0

    def read_values(self, table: Table, columns: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        texts = np.array(table.get_strings(columns[0]), object)
        return texts, texts == ""

    def compute_strata(self, values: np.ndarray) -> np.ndarray:
        return np.zeros(len(values), np.int64)

    def fit_values(self, values: np.ndarray, source_name: str, initial: Target | None = None) -> Self:
        return self.fit_tokenizer(values.tolist())

    def encode_values(self, values: np.ndarray, source_name: str) -> BatchIndexable:
        encoded = self.tokenize(values.tolist())
        if truncated_count := int(encoded.drift_counts[0]):
            targets = format_count(truncated_count, "target")
            log_warning("Cut", f"{targets} in {source_name}, at {self.max_length:,} tokens")
        return encoded.arrays["tokens"]

    def compute_max_lengths(self, source_tokens: np.ndarray) -> np.ndarray:
        """Return the maximum output length for each row of a padded batch of source tokens."""
        scaled_lengths = (source_tokens != PAD).sum(1, dtype=np.float32) * np.float32(self.max_length_ratio)
        return np.minimum(np.ceil(scaled_lengths).astype(np.int64) + EXTRA_OUTPUT_TOKENS, self.max_length)

    def generate_tokens(
        self, decoder: Decoder, source_tokens: np.ndarray, beam_size: int | None, reduce_all: ReduceAll = bool
    ) -> np.ndarray:
        """Return the output tokens for `source_tokens`, which `decoder` has encoded: (samples, length)."""
        return beam_search(decoder, self.compute_max_lengths(source_tokens), beam_size, reduce_all)

    def decode(self, ids: np.ndarray) -> np.ndarray:
        """Return the text of each row of padded token `ids`, which have shape (samples, length)."""
        tokenizer_ids = [(row[row >= SPECIAL_TOKEN_COUNT] - SPECIAL_TOKEN_COUNT).tolist() for row in ids]
        return np.array([" ".join(text.split()) for text in self.tokenizer.decode_batch(tokenizer_ids)], object)

    def get_predictions(self, output: np.ndarray, options: PredictionOptions) -> PredictionColumns:
        return {"prediction": output.tolist()}

    def get_applied_options(self, options: PredictionOptions) -> dict[str, Any]:
        return {"beam_size": options.beam_size or DEFAULT_BEAM_SIZE} | super().get_applied_options(options)


@dataclass(frozen=True)
class PretrainedTextTarget(TextTarget):
    """A text that a pretrained encoder-decoder generates. The fields that end in `id` or `ids` are its own ids."""

    type_name: ClassVar = "PretrainedOutputText"

    prompt_ids: list[int] = field(default_factory=list)  # the decoder's start token, and any forced first token
    end_id: int = 0
    suppressed_ids: list[int] = field(default_factory=list)  # never generated
    is_summary: bool = False  # whether the targets are much shorter than their sources
    generation_batch_size: int = 64  # smaller for long texts, to bound the size of the key-value cache

    def generate_tokens(
        self, decoder: Decoder, source_tokens: np.ndarray, beam_size: int | None, reduce_all: ReduceAll = bool
    ) -> np.ndarray:
        max_lengths = self.compute_max_lengths(source_tokens)
        prompt = [token_id + SPECIAL_TOKEN_COUNT for token_id in self.prompt_ids]
        return pooled_beam_search(decoder, prompt, max_lengths, beam_size, reduce_all)
