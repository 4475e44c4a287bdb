"""The text inputs: token ids from a tokenizer that zoo trains, or from a pretrained encoder's."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
from tokenizers import Tokenizer

from zoo.errors import ZooError
from zoo.preprocessing.arrays import EncodedInputs, RaggedArray, hash_contents
from zoo.preprocessing.features.base import ColumnSchema, Feature, Occlusion, TableChunk
from zoo.preprocessing.features.tokenizer_training import UNKNOWN_TOKEN, TokenizerStyle, train_tokenizer
from zoo.readers import FileSet, ReadOptions, Table, get_source_paths, is_frame, is_table_source
from zoo.readers.cells import format_cell, to_text_cells
from zoo.readers.file_discovery import list_files_by_suffix
from zoo.readers.formats.dialect import starts_with_header
from zoo.readers.formats.text_lines import read_line_samples, read_lines
from zoo.readers.parsing.words import UNSPACED_CHARACTER, WORD_PATTERN
from zoo.utils.formatting import escape_surrogates, format_count, format_file_name, format_path

# The tokenizer's ids are offset by SPECIAL_TOKEN_COUNT, so that no text can produce a special token.
PAD, START, END = range(3)
SPECIAL_TOKEN_COUNT = 3
NON_ASCII_BYTE_IDS = np.r_[94:188, 222:256]  # in a byte-level BPE vocabulary
TEXT_CHUNK_SIZE = 4096
MAX_CHARS_PER_TOKEN = 32  # a text is truncated before it is tokenized, which bounds the cost of a huge one
MAX_LENGTH_LIMIT = 65_536
MAX_OCCLUSION_SPANS = 64  # per text


@dataclass(frozen=True)
class Text(Feature):
    """A column of texts, and its tokenizer.

    A network's `forward` receives int64 `tokens` of shape (batch, length), right-padded with 0. All
    are below `vocabulary_size`. zoo fits the instance that `build_network` receives.

    Args:
        column: The table column that holds the texts.
        style: The type of tokenizer: "subword", "basic_english", "word", "char" or "pretrained".
        tokenizer_json: The serialized tokenizer, or "" until it is fitted.
        max_length: The number of tokens at which a text is truncated.
        embedding_size: The size of the pretrained embeddings, if any.
        max_vocab_size: The maximum number of tokens that the tokenizer learns.
        lowercase: Whether the tokenizer converts texts to lower case.
        min_frequency: The minimum number of occurrences of a subword in the training texts.
        embeddings: The model that `data.embeddings` names, if any.
        revision: The model hub commit of a pretrained tokenizer.

    Raises:
        ZooError: If `max_length` or `max_vocab_size` is out of range.

    Example:
        >>> def build_network(self, inputs: Text, outputs: int) -> Network:
        ...     return MyNetwork(nn.Embedding(inputs.vocabulary_size, 64, padding_idx=0), outputs)
    """

    type_name: ClassVar = "Text"
    dynamic_axes: ClassVar = {"tokens": {0: "batch", 1: "length"}}
    input_help: ClassVar = "a table with the text column, a file with one text per line, or a directory of .txt files"
    required_packages: ClassVar = '"tokenizers<1"'

    column: str
    style: TokenizerStyle | Literal["pretrained"]
    tokenizer_json: str
    max_length: int
    embedding_size: int | None = None
    max_vocab_size: int = 30_000
    lowercase: bool = False
    min_frequency: int = 2
    embeddings: str | None = field(default=None, kw_only=True)
    revision: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not 1 <= self.max_length <= MAX_LENGTH_LIMIT:
            raise ZooError(f"`data.max_length` must be from 1 to {MAX_LENGTH_LIMIT:,}, not {self.max_length}.")
        if self.max_vocab_size < 2:
            raise ZooError(f"`data.vocab_size` must be 2 or more, not {self.max_vocab_size}.")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(self.tokenizer_json)

    @property
    def vocabulary_size(self) -> int:
        """The number of token ids, including PAD, START and END."""
        return SPECIAL_TOKEN_COUNT + self.tokenizer.get_vocab_size()

    @property
    def schema(self) -> dict[str, ColumnSchema]:
        return {self.column: ColumnSchema("text", "A text")}

    @property
    def drift_keys(self) -> list[tuple[str, str]]:
        return [(self.column, kind) for kind in ("cut", "missing", "unknown_words")]

    @property
    def pretrained_sources(self) -> list[tuple[str, str, str | None]]:
        return [("embeddings", self.embeddings, self.revision)] if self.embeddings else []

    @property
    def case_insensitive_columns(self) -> list[str]:
        return [self.column]

    def with_input_column(self, column: str | None) -> Self:
        return replace(self, column=column) if column else self

    def hash_rows(self, table: Table) -> np.ndarray:
        """Return a hash of each text, ignoring case and spacing."""
        return hash_contents(" ".join(text.lower().split()).encode() for text in table.get_strings(self.column))

    def fit(self, table: Table, rows: np.ndarray) -> Self:
        return self.fit_tokenizer(table.get_text(self.column).take(rows).to_pylist())

    def fit_tokenizer(self, texts: Sequence[str]) -> Self:
        """Return a copy with a tokenizer trained on `texts`, unless this feature already has one."""
        if self.tokenizer_json or self.style == "pretrained":
            return self
        tokenizer = train_tokenizer(texts, self.style, self.max_vocab_size, self.lowercase, self.min_frequency)
        return replace(self, tokenizer_json=tokenizer.to_str())

    def encode(self, table: Table) -> EncodedInputs:
        return self.tokenize(table.get_strings(self.column))

    def tokenize(self, texts: Sequence[str]) -> EncodedInputs:
        """Return the token ids of `texts`. Each sequence ends in END, so that none is empty."""
        max_chars = self.max_length * MAX_CHARS_PER_TOKEN
        id_chunks = [np.empty(0, np.int32)]
        lengths = []
        truncated_count = 0
        for chunk in iter_text_chunks(texts):
            encodings = self.tokenizer.encode_batch_fast([text[:max_chars] for text in chunk], add_special_tokens=False)
            sequences = [[*encoding.ids[: self.max_length], END - SPECIAL_TOKEN_COUNT] for encoding in encodings]
            id_chunks.append(np.fromiter(chain.from_iterable(sequences), np.int32) + SPECIAL_TOKEN_COUNT)
            lengths += list(map(len, sequences))
            pairs = zip(encodings, chunk, strict=True)
            truncated_count += sum(len(encoding) > self.max_length or len(text) > max_chars for encoding, text in pairs)
        ids = np.concatenate(id_chunks)
        tokens = RaggedArray.from_lengths(ids, np.array(lengths, np.int64))
        unknown_counts = np.add.reduceat(self._unknown_token_mask[ids], tokens.starts) if len(texts) else ids
        is_mostly_unknown = (tokens.lengths > 4) & (unknown_counts > 0.8 * (tokens.lengths - 1))
        return EncodedInputs({"tokens": tokens}, np.array([truncated_count, lengths.count(1), is_mostly_unknown.sum()]))

    @cached_property
    def _unknown_token_mask(self) -> np.ndarray:
        """For each token id, 1 if it is the unknown token or a single non-ASCII byte, else 0."""
        mask = np.zeros(self.vocabulary_size, np.int32)
        if self.style == "subword":
            mask[SPECIAL_TOKEN_COUNT + NON_ASCII_BYTE_IDS] = 1
        for token in (UNKNOWN_TOKEN, "[UNK]"):
            if (token_id := self.tokenizer.token_to_id(token)) is not None:
                mask[SPECIAL_TOKEN_COUNT + token_id] = 1
        return mask

    def iter_drift_warnings(self, drift_counts: np.ndarray, row_count: int) -> Iterator[tuple[str, str]]:
        truncated_count, empty_count, unknown_count = drift_counts.tolist()
        if truncated_count:
            yield "Cut", f"{format_count(truncated_count, 'text')}, at {self.max_length:,} tokens (`data.max_length`)"
        if empty_count:
            yield "Missing", f"{empty_count:,} of {format_count(row_count, 'text')}: empty"
        if unknown_count:
            yield "Unusual", f"{unknown_count:,} of {format_count(row_count, 'text')}: mostly unknown tokens"

    def iter_occlusions(self, table: Table, arrays: dict[str, np.ndarray]) -> Iterator[Occlusion]:
        return self.occlude_words(table.get_strings(self.column))

    def occlude_words(self, texts: list[str]) -> Iterator[Occlusion]:
        """Remove each distinct word wherever it occurs in its text or, in a long text, each span of words."""
        variants = []
        for row, text in enumerate(texts):
            words = list(islice(WORD_PATTERN.finditer(text), self.max_length))
            text = text[: words[-1].end()] if len(words) == self.max_length else text
            for name, spans in _find_occlusion_spans(text, words).items():
                bounds = [0, *chain.from_iterable(spans), len(text)]
                separator = "" if UNSPACED_CHARACTER.match(name) else " "
                variants.append((row, name, separator.join(text[start:end] for start, end in batched(bounds, 2))))
        if variants:
            rows, names, occluded_texts = zip(*variants, strict=True)
            yield Occlusion(np.array(rows), list(names), self.tokenize(occluded_texts).arrays)

    def get_previews(self, table: Table) -> list:
        return table.get_strings(self.column)

    def create_example_inputs(self, count: int, length: int, rng: np.random.Generator) -> dict[str, Any]:
        tokens = rng.integers(SPECIAL_TOKEN_COUNT, self.vocabulary_size, (count, length))
        tokens[np.arange(length) > rng.integers(length, size=(count, 1))] = PAD  # so that padding is verified too
        return {"tokens": tokens}

    def iter_tables(self, source: Any, carry: list[str], read_options: ReadOptions) -> Iterator[TableChunk]:
        is_path = isinstance(source, Path | FileSet)
        if is_frame(source) or (is_path and self._is_table_source(source, read_options)):
            yield from super().iter_tables(source, carry, read_options)
        elif carry:
            raise ZooError(f"`carry` needs a table, with the texts in the column {self.column!r}.")
        elif is_path and any(path.is_dir() for path in get_source_paths(source)):
            for paths in iter_text_chunks(list_files_by_suffix(source, {".txt"}, "text")):
                texts = ["".join(read_lines(path, read_options.encoding)) for path in paths]
                yield self._build_table(texts), {"path": list(map(format_file_name, paths))}
        else:
            lines = _iter_source_lines(source, read_options.encoding) if is_path else source
            for chunk in iter_text_chunks([lines] if isinstance(lines, str) else lines):
                yield self._build_table([escape_surrogates(format_cell(text)) for text in chunk]), {}

    def _build_table(self, texts: list[str]) -> Table:
        return Table("the input", [self.column], [to_text_cells(texts)], np.arange(len(texts)))

    def _is_table_source(self, source: Path | FileSet, read_options: ReadOptions) -> bool:
        """Return whether `source` has a table's extension, or a header that names `column`."""
        first_path = get_source_paths(source)[0]
        if is_table_source(source, {".txt"}) or not first_path.exists():  # the table reader reports a missing file
            return True
        return first_path.is_file() and starts_with_header(first_path, self.column, read_options)

    def __str__(self) -> str:
        return f"text in {self.column!r}, as {self.vocabulary_size:,} {self.style} tokens"


@dataclass(frozen=True)
class PretrainedText(Text):
    """Texts as a pretrained encoder's tokens, with the configuration from which its network is rebuilt."""

    type_name: ClassVar = "PretrainedText"

    encoder: str = ""  # a model hub name, or a directory
    config: dict[str, Any] = field(default_factory=dict)  # its config.json
    added_token_count: int = 0  # tokenizer ids beyond the `vocab_size` of `config`
    # The `encoder`, `revision` and `config` of a second, frozen encoder that has the same vocabulary.
    auxiliary: dict[str, Any] | None = None

    def fit(self, table: Table, rows: np.ndarray) -> Self:
        return self  # the tokenizer is already trained

    @property
    def max_axis_sizes(self) -> dict[str, int]:
        return {"length": self.max_length + 1}

    @property
    def pretrained_sources(self) -> list[tuple[str, str, str | None]]:
        sources = [("encoder", self.encoder, self.revision)]
        return sources + (self.auxiliary_text.pretrained_sources if self.auxiliary_text else [])

    @property
    def auxiliary_text(self) -> Self | None:
        """This feature as the input of the auxiliary encoder, if there is one."""
        changes: dict[str, Any] = (self.auxiliary or {}) | {"auxiliary": None}
        return replace(self, **changes) if self.auxiliary else None

    def __str__(self) -> str:
        return f"text in {self.column!r}, as the tokens of {self.encoder}"


def _find_occlusion_spans(text: str, words: list[re.Match]) -> dict[str, list[tuple[int, int]]]:
    """Return the character spans of each distinct word or, if there are too many, of each run of words."""
    spans_by_word: dict[str, list[tuple[int, int]]] = {}
    for word in words:
        spans_by_word.setdefault(word[0].lower(), []).append(word.span())
    if len(spans_by_word) <= MAX_OCCLUSION_SPANS:
        return spans_by_word
    spans = ((run[0].start(), run[-1].end()) for run in batched(words, math.ceil(len(words) / MAX_OCCLUSION_SPANS)))
    return {" ".join(text[start:end].split()): [(start, end)] for start, end in spans}


def _iter_source_lines(source: Path | FileSet, encoding: str) -> Iterator[str]:
    if not any(any(read_lines(path, encoding)) for path in get_source_paths(source)):
        raise ZooError(f"{format_path(source)} is empty.")
    return chain.from_iterable(read_line_samples(path, encoding) for path in get_source_paths(source))


def iter_text_chunks(items: Iterable) -> Iterator[list]:
    """Yield `items` in lists of up to TEXT_CHUNK_SIZE."""
    return map(list, batched(items, TEXT_CHUNK_SIZE))
