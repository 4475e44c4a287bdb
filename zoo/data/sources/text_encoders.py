"""Selecting a pretrained text encoder, and loading its tokenizer."""

import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Literal

from zoo.preprocessing import ClassTarget, PretrainedText, Target
from zoo.storage.hub import ModelRepository, has_weights, wrap_load_errors
from zoo.utils.log import log_info

EncoderSize = Literal["small", "base", "large"]

AUTO = "auto"
ENGLISH_ENCODER = "intfloat/e5-small-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LARGER_ENGLISH_ENCODERS = {"base": "intfloat/e5-base-v2", "large": "intfloat/e5-large-v2"}
LARGER_MULTILINGUAL_ENCODERS = {"base": "intfloat/multilingual-e5-base", "large": "intfloat/multilingual-e5-large"}
# Trained on other data than the English encoders, so that it complements them. It has their vocabulary.
AUXILIARY_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_FEW_SHOT_SAMPLES = 40  # per class
UNAVAILABLE = "is not cached and cannot be downloaded"
MIN_ENGLISH_FRACTION = 0.9  # of the texts in a dataset
MIN_IN_VOCABULARY_FRACTION = 0.7  # of a text's letters, in words that are in the English vocabulary
MIN_LETTERS_PER_TOKEN = 3.2  # other languages are split into shorter subwords of that vocabulary
FUNCTION_WORDS = {"the", "and", "of", "with", "this", "that", "from", "when", "what", "you", "it"}
LANGUAGE_SAMPLE_SIZE = 2000
RESERVED_POSITION_COUNT = 4  # two for the start and end tokens, and two that RoBERTa reserves
LOAD_ERROR_HINT = (
    "Expected the name or directory of an encoder with config.json, a tokenizer and weights. "
    "Without network access, use the recipe bilstm."
)


def build_pretrained_text(
    name: str, column: str, texts: Sequence[str], max_length: int, size: str = "small"
) -> PretrainedText:
    """Return the text feature for encoder `name`. If that is AUTO, `size` and the language of `texts` select it."""
    name = select_encoder(texts, size) if name == AUTO else name
    with wrap_load_errors(f"`model.backbone`: could not load {name}", LOAD_ERROR_HINT):
        repository = ModelRepository.resolve(name)
        config, tokenizer = repository.read_config(), repository.load_tokenizer()
    token_count = tokenizer.get_vocab_size()
    return PretrainedText(
        column,
        "pretrained",
        tokenizer.to_str(),
        min(max_length, config.get("max_position_embeddings", 10**6) - RESERVED_POSITION_COUNT),
        encoder=repository.name,
        revision=repository.revision,
        config=config,
        added_token_count=max(0, token_count - config.get("vocab_size", token_count)),
    )


def add_auxiliary_encoder(text: PretrainedText) -> PretrainedText:
    """Return `text` with AUXILIARY_ENCODER, if that is available and has the same vocabulary."""
    if text.encoder not in get_default_encoders(for_english=True).values() or not has_weights(AUXILIARY_ENCODER):
        return text
    auxiliary = build_pretrained_text(AUXILIARY_ENCODER, text.column, [], text.max_length)
    if auxiliary.tokenizer.get_vocab() != text.tokenizer.get_vocab():
        return text
    log_info("Encoder", f"also {auxiliary.encoder}, as there are few samples per class")
    fields = {name: getattr(auxiliary, name) for name in ("encoder", "revision", "config")}
    return replace(text, max_length=auxiliary.max_length, auxiliary=fields)


def is_few_shot(target: Target) -> bool:
    """Return whether `target` has classes, and at most MAX_FEW_SHOT_SAMPLES training samples per class on average."""
    return isinstance(target, ClassTarget) and fmean(target.counts) <= MAX_FEW_SHOT_SAMPLES


def get_default_encoders(for_english: bool) -> dict[str, str]:
    """Return the default encoders of a language by size, smallest first."""
    if for_english:
        return {"small": ENGLISH_ENCODER, **LARGER_ENGLISH_ENCODERS}
    return {"small": MULTILINGUAL_ENCODER, **LARGER_MULTILINGUAL_ENCODERS}


def select_encoder(texts: Sequence[str], size: str) -> str:
    """Return the default encoder for the language of `texts`: the largest available one, up to `size`."""
    if not has_weights(ENGLISH_ENCODER):
        use_english, reason = False, f"{ENGLISH_ENCODER} {UNAVAILABLE}"
    else:
        use_english = is_english(texts)
        reason = "the texts are English" if use_english else "the texts are not all English"
    encoders = get_default_encoders(use_english)
    smallest, *larger = list(encoders.values())[: list(encoders).index(size) + 1]
    name = next(filter(has_weights, reversed(larger)), smallest)
    if name != encoders[size]:
        reason += f", and {encoders[size]} {UNAVAILABLE}"
    log_info("Encoder", f"{name}, as {reason}")
    return name


def is_english(texts: Sequence[str]) -> bool:
    """Return whether at least MIN_ENGLISH_FRACTION of `texts` are English.

    A text is English if most of its words are in ENGLISH_ENCODER's vocabulary, if at least 1/20 of its letters
    belong to FUNCTION_WORDS, or if it is ASCII and splits into long subwords, as a short text with a rare word does.
    """
    with wrap_load_errors(f"`model.backbone`: could not load {ENGLISH_ENCODER}", LOAD_ERROR_HINT):
        tokenizer = ModelRepository.resolve(ENGLISH_ENCODER, ["tokenizer.json"]).load_tokenizer()

    def is_english_text(text: str) -> bool:
        words = re.findall(r"[^\W\d_]+", text[:500].lower())
        letter_count = sum(map(len, words))
        known_words = (word for word in words if word.isascii() and tokenizer.token_to_id(word))
        is_mostly_known = sum(map(len, known_words)) >= MIN_IN_VOCABULARY_FRACTION * letter_count
        if is_mostly_known or 20 * sum(len(word) for word in words if word in FUNCTION_WORDS) >= letter_count:
            return True
        encoding = tokenizer.encode(" ".join(words), add_special_tokens=False)
        has_long_subwords = letter_count >= MIN_LETTERS_PER_TOKEN * len(encoding) and "[UNK]" not in encoding.tokens
        return has_long_subwords and all(map(str.isascii, words))

    return fmean(map(is_english_text, texts[:: 1 + len(texts) // LANGUAGE_SAMPLE_SIZE])) >= MIN_ENGLISH_FRACTION
