"""Loading pretrained token embeddings from a GloVe or word2vec text file, or from a Hugging Face model."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from tokenizers import Tokenizer

from zoo.errors import ZooError
from zoo.readers.formats.text_lines import read_lines
from zoo.storage.hub import WEIGHT_FILES, ModelRepository, read_shard_index, wrap_load_errors
from zoo.storage.locations import DataLocation
from zoo.utils.formatting import format_path

EMBEDDING_KEY_PATTERN = re.compile(r"(word_embeddings|wte|embed_tokens|shared|tok_embeddings|^embeddings)(\.weight)?$")


def is_vector_file(name: str | DataLocation) -> bool:
    """Return whether `name` is a file of word vectors, rather than a model's hub name or directory."""
    if isinstance(name, DataLocation) or "://" in str(name):
        return True
    return Path(name).suffix in (".txt", ".vec", ".gz", ".bin", ".zip") or Path(name).is_file()


def _iter_vector_lines(path: Path) -> Iterator[tuple[int, str]]:
    for line_number, line in enumerate(read_lines(path, "utf-8"), 1):
        is_header = line_number == 1 and re.fullmatch(r"\d+ \d+\s*", line)  # word2vec: word count and vector size
        if line.strip() and not is_header:
            yield line_number, line.rstrip().replace("\t", " ")


def read_vector_size(path: Path) -> int:
    """Return the number of dimensions of the first vector in the file."""
    _, first_line = next(_iter_vector_lines(path), (0, ""))
    if " " not in first_line:
        raise ZooError(f"{format_path(path)} contains no word vectors. Each line must be a word and then its numbers.")
    return first_line.count(" ")


def read_word_vectors(path: Path, vocabulary: dict[str, int]) -> dict[int, np.ndarray]:
    """Return the vectors of the words in `vocabulary`, by token id.

    If a word occurs in several casings, the first is used, because these files are sorted by frequency.
    """
    size = read_vector_size(path)
    vectors = {}
    for line_number, line in _iter_vector_lines(path):
        token_id = vocabulary.get(line.partition(" ")[0].lower())
        if token_id is None or token_id in vectors or line.count(" ") > size:  # extra spaces indicate a phrase
            continue
        try:
            vectors[token_id] = np.array(line.split(" ")[1:], np.float32).reshape(size)
        except ValueError as error:
            raise ZooError(f"{format_path(path)}, line {line_number} is not a word and {size} numbers.") from error
    if not vectors:
        raise ZooError(f"{format_path(path)} has no vector for any word in the training texts.")
    return vectors


def load_model_embeddings(name: str, revision: str | None = None) -> tuple[Tokenizer, np.ndarray, str | None]:
    """Return a model's tokenizer, input embeddings and commit hash. None of its code is run.

    Added tokens may have no row in the matrix. `revision` pins the commit hash that an earlier call returned.
    """
    hint = "Expected a text file of word vectors, or the name or directory of a model with a tokenizer and weights."
    with wrap_load_errors(f"`data.embeddings`: could not load {name}", hint):
        pinned_name = f"{name.partition('@')[0]}@{revision}" if revision else name
        repository = ModelRepository.resolve(pinned_name, WEIGHT_FILES)
        tokenizer, matrix = repository.load_tokenizer(), _read_embedding_matrix(repository)
    return tokenizer, matrix[: tokenizer.get_vocab_size()].float().numpy(), repository.revision


def _read_embedding_matrix(repository: ModelRepository) -> torch.Tensor:
    """Read the token embeddings, downloading only the shard that holds them."""
    path = repository.fetch_file(*WEIGHT_FILES)
    if shards := read_shard_index(path):
        path = repository.fetch_file(shards[_find_embedding_key(shards)])
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            return file.get_tensor(_find_embedding_key(file.keys()))
    weights = torch.load(path, map_location="cpu", weights_only=True)
    return weights[_find_embedding_key(weights)].detach()


def _find_embedding_key(keys: Iterable[str]) -> str:
    if not (matches := sorted(filter(EMBEDDING_KEY_PATTERN.search, keys))):
        raise ValueError("its weights include no token embedding matrix")
    return matches[0]
