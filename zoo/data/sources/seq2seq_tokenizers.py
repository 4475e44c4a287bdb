"""Loading the tokenizers of a pretrained encoder-decoder, and extending a SentencePiece vocabulary."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from zoo.storage.hub import ModelRepository

FALLBACK_PIECE_SCORE = -100.0  # a log-probability so low that the piece is used only where no other matches
MARIAN_SPECIAL_TOKEN = re.compile("</s>|<unk>|<pad>|>>.+<<")


def load_tokenizers(repository: ModelRepository, config: Mapping[str, Any]) -> tuple[Tokenizer, Tokenizer]:
    """Return the tokenizers of the sources and of the targets, which have the same ids."""
    if config.get("model_type") == "marian":
        if not config.get("share_encoder_decoder_embeddings", True):
            raise ValueError("Marian models with separate source and target vocabularies are not supported")
        with suppress(FileNotFoundError):  # a converted model may have tokenizer.json instead
            return _convert_marian_tokenizer(repository, "source"), _convert_marian_tokenizer(repository, "target")
    tokenizer = repository.load_tokenizer()
    return tokenizer, tokenizer


def _convert_marian_tokenizer(repository: ModelRepository, side: str) -> Tokenizer:
    """Return a tokenizer with the pieces of `side`.spm and the ids of vocab.json, which transformers cannot convert."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model = ModelProto.FromString(repository.fetch_file(f"{side}.spm").read_bytes())
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == piece.NORMAL}
    token_ids = repository.read_config("vocab.json")
    tokens = {token_id: token for token, token_id in token_ids.items()}
    pieces = [tokens.get(token_id, _format_placeholder(token_id)) for token_id in range(max(tokens) + 1)]
    vocabulary = [(piece, scores.get(piece, FALLBACK_PIECE_SCORE)) for piece in pieces]
    tokenizer = Tokenizer(models.Unigram(vocabulary, token_ids["<unk>"]))
    character_map = model.normalizer_spec.precompiled_charsmap
    steps = [normalizers.Precompiled(character_map)] if character_map else []
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(Regex(" +"), " "), normalizers.Strip()])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(list(filter(MARIAN_SPECIAL_TOKEN.fullmatch, pieces)))
    return tokenizer


def _format_placeholder(token_id: int) -> str:
    return f"<unused id {token_id}>"


def find_unknown_characters(tokenizer: Tokenizer, texts: Sequence[str]) -> list[set[str]]:
    """Return the normalized characters of each text that a Unigram `tokenizer` lacks. Byte-level BPE lacks none."""
    if not isinstance(tokenizer.model, models.Unigram):
        return [set() for _ in texts]
    unknown_id = json.loads(tokenizer.to_str())["model"]["unk_id"]
    # Unigram reports an unknown token's own text.
    encodings = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
    pairs = (zip(encoding.ids, encoding.tokens, strict=True) for encoding in encodings)
    return [
        {character for token_id, token in tokens if token_id == unknown_id and token != "<unk>" for character in token}
        for tokens in pairs
    ]


def add_characters(serialized: str, characters: str, first_id: int) -> str:
    """Return a serialized Unigram tokenizer with a piece for each of `characters`, at `first_id` or later.

    As added tokens, they would split words, and decoding would insert spaces after them.
    """
    content = json.loads(serialized)
    vocabulary = content["model"]["vocab"]
    added_tokens = {token["id"]: token["content"] for token in content["added_tokens"]}
    for token_id in range(len(vocabulary), max(first_id, max(added_tokens, default=0) + 1)):
        vocabulary.append([added_tokens.get(token_id, _format_placeholder(token_id)), FALLBACK_PIECE_SCORE])
    vocabulary += [[character, FALLBACK_PIECE_SCORE] for character in characters]
    return json.dumps(content)
