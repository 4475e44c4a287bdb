"""Selecting a pretrained encoder-decoder and its task prefix, and building its feature and target."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from zoo.data.sources.seq2seq_tokenizers import add_characters, find_unknown_characters, load_tokenizers
from zoo.errors import ZooError
from zoo.networks.pretrained.encoder_decoder import EncoderDecoder, create_encoder_decoder_config
from zoo.objectives import LossOptions, create_objective
from zoo.preprocessing import PretrainedSourceText, PretrainedTextTarget, Text, TextTarget
from zoo.storage.hub import ModelRepository, has_weights, wrap_load_errors
from zoo.utils.formatting import format_list
from zoo.utils.log import log_info, log_warning

# By size. T5 is better at the tasks that it has a prefix for, and FLAN-T5 at most others.
DEFAULT_BACKBONES = {size: (f"google-t5/t5-{size}", f"google/flan-t5-{size}") for size in ("small", "base", "large")}
AUTO_PREFIX = "auto:"  # followed by a key of DEFAULT_BACKBONES
MIN_UNKNOWN_PAIR_FRACTION = 0.002  # if more pairs have unknown characters, the vocabulary is extended
# The sample on which backbones and prefixes are compared.
SELECTION_TOKEN_COUNT, MIN_SELECTION_PAIRS, MAX_SELECTION_LENGTH = 320, 3, 128
MAX_FULLY_SCORED_PREFIXES = 8
TO_ENGLISH_PREFIX = "translate to English:"
MAX_TO_ENGLISH_LOSS = 0.95  # relative to the lowest loss of the model's own translation prefixes
LOAD_ERROR_HINT = (
    "Expected the name or directory of an encoder-decoder with config.json, a tokenizer and weights. "
    "Without network access, use the recipe seq2seq."
)

TextPair = tuple[PretrainedSourceText, PretrainedTextTarget]


@dataclass(frozen=True)
class Corpus:
    """The training texts, with the unfitted source feature and target that name their columns."""

    source: Text
    target: TextTarget
    source_texts: Sequence[str]
    target_texts: Sequence[str]


def fit_pretrained_texts(backbone: str, prefix: str | None, corpus: Corpus) -> TextPair:
    """Return the source feature and the target of `backbone`, which may be AUTO_PREFIX followed by a size.

    Where there is a choice of backbones or, without `prefix`, of prefixes, the lowest loss on `corpus` decides.
    """
    names: Sequence[str] = [backbone]
    if backbone.startswith(AUTO_PREFIX):
        defaults = DEFAULT_BACKBONES[backbone.removeprefix(AUTO_PREFIX)]
        names = list(filter(has_weights, defaults)) or defaults[:1]
    candidates = []
    for name in names:
        source, target = load_pretrained_texts(name, corpus)
        candidates.append((source, target, list_task_prefixes(source) if prefix is None else [prefix.strip()]))
    source, target, prefixes = candidates[0]
    if len(candidates) == len(prefixes) == 1:
        source = replace(source, prefix=prefixes[0])
    else:
        results = (result for candidate in candidates for result in iter_prefix_losses(*candidate, corpus))
        loss, (source, target) = min(results, key=lambda result: result[0])
        choice = f"with the prefix {source.prefix!r}" if source.prefix else "without a prefix"
        log_info("Backbone", f"{source.encoder} {choice}, which has the lowest loss before training, {loss:.2f}")
    return extend_vocabulary(limit_length(source, target), corpus)


def load_pretrained_texts(name: str, corpus: Corpus) -> TextPair:
    """Return the source feature, without a prefix, and the target of the model `name`."""
    failure = f"`model.backbone`: could not load {name}"
    with wrap_load_errors(failure, LOAD_ERROR_HINT):
        repository = ModelRepository.resolve(name)
        stored_config = repository.read_config()
    config = create_encoder_decoder_config(name, stored_config)
    with wrap_load_errors(failure, LOAD_ERROR_HINT):
        source_tokenizer, target_tokenizer = load_tokenizers(repository, stored_config)
        generation = config.to_dict() | stored_config
        with suppress(FileNotFoundError):  # the file is optional, and so may not be cached
            generation |= repository.read_config("generation_config.json")
        start_id = generation.get("decoder_start_token_id")
        start_id = generation["pad_token_id"] if start_id is None else start_id  # as in T5
        end_id = int(np.ravel(generation["eos_token_id"])[0])
    source = PretrainedSourceText(
        corpus.source.column,
        "pretrained",
        source_tokenizer.to_str(),
        corpus.source.max_length,
        encoder=repository.name,
        revision=repository.revision,
        config=stored_config,
        added_token_count=max(0, source_tokenizer.get_vocab_size() - config.vocab_size),
    )
    forced_id = generation.get("forced_bos_token_id")
    banned_sequences = generation.get("bad_words_ids") or []
    target = PretrainedTextTarget(
        corpus.target.column,
        "pretrained",
        target_tokenizer.to_str(),
        corpus.target.max_length,
        prompt_ids=[start_id] if forced_id is None else [start_id, forced_id],
        end_id=end_id,
        suppressed_ids=[ids[0] for ids in banned_sequences if len(ids) == 1 and ids[0] != end_id],
    )
    return source, target


def limit_length(source: PretrainedSourceText, target: PretrainedTextTarget) -> TextPair:
    """Return both with a `max_length` that leaves positions for their special tokens and the prefix."""
    if not (position_count := source.config.get("max_position_embeddings")):
        return source, target
    source_length = min(source.max_length, position_count - len(source.leading_ids) - 1)
    if source_length < 1:
        raise ZooError(f"`data.prefix` must be shorter than the {position_count:,} tokens that {source.encoder} takes.")
    target_length = min(target.max_length, position_count - len(target.prompt_ids))
    return replace(source, max_length=source_length), replace(target, max_length=target_length)


def list_task_prefixes(source: PretrainedSourceText) -> list[str]:
    """Return the empty prefix, those in the model's config, and a multilingual Marian's codes, such as >>deu<<."""
    tasks = source.config.get("task_specific_params") or {}
    prefixes = [str(task.get("prefix") or "").strip() for task in tasks.values() if isinstance(task, dict)]
    added_tokens = (token.content for token in source.tokenizer.get_added_tokens_decoder().values())
    return list(dict.fromkeys(["", *prefixes, *(token for token in added_tokens if re.fullmatch(">>.+<<", token))]))


def iter_prefix_losses(
    source: PretrainedSourceText, target: PretrainedTextTarget, prefixes: list[str], corpus: Corpus
) -> Iterator[tuple[float, TextPair]]:
    """Yield the pretrained model's loss on a few pairs of `corpus` with each of the most promising `prefixes`."""
    with torch.random.fork_rng(devices=[]):
        network = EncoderDecoder(source, target, True).eval()
    objective = create_objective(target, LossOptions())
    rows = np.random.default_rng(0).permutation(len(corpus.source_texts))[: SELECTION_TOKEN_COUNT // 8].tolist()
    source_tokens: Any = source.tokenize([corpus.source_texts[row] for row in rows]).arrays["tokens"]
    target_tokens: Any = target.tokenize([corpus.target_texts[row] for row in rows]).arrays["tokens"]
    token_counts = np.cumsum(source_tokens.lengths + target_tokens.lengths)
    pair_count = min(len(rows), max(MIN_SELECTION_PAIRS, int((token_counts <= SELECTION_TOKEN_COUNT).sum())))
    position_count = source.config.get("max_position_embeddings") or np.inf
    max_length = int(min(MAX_SELECTION_LENGTH, position_count // 2))

    @torch.no_grad()
    def compute_loss(prefix: str, count: int) -> float:
        network.leading_ids = torch.tensor(source.get_leading_ids(prefix), dtype=torch.int64)
        inputs, targets = (
            torch.from_numpy(tokens[np.arange(count)][:, :max_length]) for tokens in (source_tokens, target_tokens)
        )
        return objective.compute_loss(network, [inputs], targets).item()

    if len(prefixes) > MAX_FULLY_SCORED_PREFIXES:
        prefixes = sorted(prefixes, key=lambda prefix: compute_loss(prefix, 1))[:MAX_FULLY_SCORED_PREFIXES]
    losses = {prefix: compute_loss(prefix, pair_count) for prefix in prefixes}
    # FLAN-T5 also translates into English. T5 does not: it ignores the languages of such a prefix, hence the margin.
    translation_losses = [loss for prefix, loss in losses.items() if prefix.startswith("translate English")]
    if len(prefixes) > 1 and translation_losses:
        loss = compute_loss(TO_ENGLISH_PREFIX, pair_count)
        if loss < MAX_TO_ENGLISH_LOSS * min(translation_losses):
            losses[TO_ENGLISH_PREFIX] = loss
    for prefix, loss in losses.items():
        yield loss, (replace(source, prefix=prefix), target)


def extend_vocabulary(texts: TextPair, corpus: Corpus) -> TextPair:
    """Add a token for each character that the tokenizers lack, such as T5's { and <, unless all are rare."""
    source, target = texts
    unknown_by_side = map(
        find_unknown_characters, (source.tokenizer, target.tokenizer), (corpus.source_texts, corpus.target_texts)
    )
    unknown_by_pair = list(map(set.union, *unknown_by_side))
    if not (characters := "".join(sorted(set().union(*unknown_by_pair)))):
        return texts
    listing = format_list(map(repr, characters), 8)
    if np.mean(list(map(bool, unknown_by_pair))) < MIN_UNKNOWN_PAIR_FRACTION:
        log_warning("Unusual", f"{source.encoder} cannot read or write the rare characters {listing}")
        return texts
    log_info("Tokens", f"added for {listing}, so the embeddings are trained too")
    row_count = create_encoder_decoder_config(source.encoder, source.config).vocab_size
    source_json, target_json = (add_characters(text.tokenizer_json, characters, row_count) for text in texts)
    added_count = Tokenizer.from_str(source_json).get_vocab_size() - row_count
    source = replace(source, tokenizer_json=source_json, added_characters=characters, added_token_count=added_count)
    return source, replace(target, tokenizer_json=target_json)
