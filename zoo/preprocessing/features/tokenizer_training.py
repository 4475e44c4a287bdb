"""Training a tokenizer, and choosing its style."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from zoo.readers.parsing.words import UNSPACED, UNSPACED_CHARACTER, are_unsegmented, count_words

TokenizerStyle = Literal["subword", "basic_english", "word", "char"]
UNKNOWN_TOKEN = "<unk>"
MAX_TRAINING_TEXTS = 100_000  # more texts take longer, and hardly change the vocabulary
MAX_WORD_BYTES = 1024  # during BPE training, whose time is quadratic in a word's length


def train_tokenizer(
    texts: Sequence[str], style: TokenizerStyle, vocab_size: int, lowercase: bool, min_frequency: int = 2
) -> Tokenizer:
    """Return a tokenizer of up to `vocab_size` tokens. Each subword occurs at least `min_frequency` times."""
    texts = texts[:: 1 + len(texts) // MAX_TRAINING_TEXTS]
    normalization = [normalizers.NFC(), normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()]
    if lowercase or style == "basic_english":
        normalization.append(normalizers.Lowercase())
    # Without this split, a sentence in a script without spaces becomes a single token.
    character_splitter = pre_tokenizers.Split(Regex(rf"[{UNSPACED}]\p{{M}}*"), "isolated")
    if style == "subword":
        # Byte-level BPE has no unknown token, and decodes to ordinary text.
        tokenizer = Tokenizer(models.BPE())
        splitter: pre_tokenizers.PreTokenizer = pre_tokenizers.ByteLevel()
        if any(not text.isascii() and UNSPACED_CHARACTER.search(text) for text in texts):
            normalization.append(normalizers.Prepend(" "))  # ByteLevel would prepend it to each split
            byte_splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
            splitter = pre_tokenizers.Sequence([character_splitter, byte_splitter])
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer: trainers.Trainer = trainers.BpeTrainer(
            vocab_size=vocab_size, min_frequency=min_frequency, initial_alphabet=alphabet, show_progress=False
        )
    else:
        tokenizer = Tokenizer(models.WordLevel(unk_token=UNKNOWN_TOKEN))
        splitter = pre_tokenizers.WhitespaceSplit()
        if style == "char":
            splitter = pre_tokenizers.Split(Regex("."), "isolated")
            tokenizer.decoder = decoders.Fuse()
        elif are_unsegmented(_subsample_texts(texts)):
            splitter = pre_tokenizers.Sequence([splitter, character_splitter])
            tokenizer.decoder = _build_unspaced_decoder()
        trainer = trainers.WordLevelTrainer(vocab_size=vocab_size, special_tokens=[UNKNOWN_TOKEN], show_progress=False)
    if style == "basic_english":
        normalization += _build_basic_english_normalizers()
    tokenizer.normalizer = normalizers.Sequence(normalization)
    length_limiter = pre_tokenizers.Split(Regex(f".{{1,{MAX_WORD_BYTES}}}"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([splitter, length_limiter]) if style == "subword" else splitter
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.pre_tokenizer = splitter
    return tokenizer


def _build_unspaced_decoder() -> decoders.Decoder:
    """Return a decoder that joins tokens with spaces, except next to a script without spaces, such as Chinese."""
    space_joiner = decoders.WordPiece(prefix="\0", cleanup=False)
    inner_space = Regex(f"(?<=[{UNSPACED}]) | (?=[{UNSPACED}])")
    return decoders.Sequence([space_joiner, decoders.Fuse(), decoders.Replace(inner_space, "")])


def _subsample_texts(texts: Sequence[str]) -> Sequence[str]:
    return texts[:: 1 + len(texts) // 10_000]


def _build_basic_english_normalizers() -> list[normalizers.Normalizer]:
    """Return torchtext's rules, which remove double quotes and turn other punctuation into tokens or spaces."""
    return [
        normalizers.Replace('"', ""),
        *(normalizers.Replace(mark, f" {mark} ") for mark in "'.,()!?"),
        normalizers.Replace(Regex("<br />|[;:]"), " "),
    ]


def infer_tokenizer_style(texts: Sequence[str]) -> TokenizerStyle:
    """Return "char" for single words, "word" for a small closed vocabulary, and otherwise "subword"."""
    sample = _subsample_texts(texts)
    if sum(map(count_words, sample)) < 1.2 * len(sample) and sum(map(len, sample)) < 40 * len(sample):
        return "char"
    if are_unsegmented(sample):
        return "subword"
    counts = Counter(word for text in sample for word in text.split())
    is_closed_vocabulary = len(counts) <= 500 and sum(count == 1 for count in counts.values()) < counts.total() / 500
    return "word" if is_closed_vocabulary else "subword"
