"""Fetching model files from the Hugging Face Hub or a directory, and reporting why a download failed."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer

from zoo.errors import ZooError
from zoo.utils.clock import pause_clock

MAX_ERROR_LENGTH = 600  # of each error's message
MAX_TIMEOUT_SECONDS = 86_400
INDEX_SUFFIX = ".index.json"  # of the file that maps each weight's name to its shard
WEIGHT_FILES = (  # in order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class ModelRepository:
    """A directory, or a hub repository at one commit, so that all its files are of one version."""

    name: str
    revision: str | None = None  # the commit hash; None for a directory

    @classmethod
    def resolve(cls, model: str, filenames: Sequence[str] = ("config.json",)) -> Self:
        """Pin `model`, a directory or `owner/name[@revision]`, by fetching one of `filenames`.

        If the hub is unreachable, a cached commit that has weights is used.
        """
        from huggingface_hub.errors import LocalEntryNotFoundError

        if Path(model).is_dir():
            return cls(model)
        name, _, revision = model.partition("@")
        try:
            return cls(name, cls(name, revision or None).fetch_file(*filenames).parent.name)
        except LocalEntryNotFoundError:
            if revision or not (snapshot := find_cached_snapshot(name)):
                raise
            return cls(name, snapshot.name)

    def fetch_file(self, *filenames: str) -> Path:
        """Return the local path of the first of `filenames` that exists, preferring cached ones."""
        from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        # Hub proxies recommend values of decades, which overflow the 32-bit milliseconds of the client's `poll`.
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
        if Path(self.name).is_dir():
            for filename in filenames:
                if (path := Path(self.name, filename)).is_file():
                    return path
        else:

            def is_uncached(filename: str) -> bool:
                return not isinstance(try_to_load_from_cache(self.name, filename, revision=self.revision), str)

            for filename in sorted(filenames, key=is_uncached):
                try:
                    with pause_clock():
                        return Path(hf_hub_download(self.name, filename, revision=self.revision))
                except LocalEntryNotFoundError:  # the hub is unreachable
                    raise
                except EntryNotFoundError:
                    continue
        raise FileNotFoundError(f"{self.name} has no {' or '.join(filenames)}")

    def read_config(self, filename: str = "config.json") -> dict[str, Any]:
        return json.loads(self.fetch_file(filename).read_bytes())

    def fetch_weights(self) -> Path:
        """Download the weights with all their shards, and return their directory."""
        path = self.fetch_file(*WEIGHT_FILES)
        for shard in sorted(set(read_shard_index(path).values())):
            self.fetch_file(shard)
        return path.parent

    def load_tokenizer(self) -> Tokenizer:
        """Return the tokenizer without padding or truncation, as zoo does both."""
        try:
            serialized = self.fetch_file("tokenizer.json").read_text("utf-8")
        except FileNotFoundError:  # offline too, where the cache cannot tell whether it exists
            serialized = self._convert_tokenizer()
        tokenizer = Tokenizer.from_str(fill_unused_token_ids(serialized))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def _convert_tokenizer(self) -> str:
        """Build tokenizer.json from vocab.txt, vocab.json and merges.txt, or SentencePiece."""
        from transformers import AutoTokenizer

        with suppress_transformers_logs():
            converted: Any = AutoTokenizer.from_pretrained(self.name, revision=self.revision, trust_remote_code=False)
        if not converted.is_fast:
            raise ValueError(f"{type(converted).__name__} has no tokenizer.json equivalent")
        # Without vocabulary files, transformers returns a tokenizer of special tokens alone.
        if len(converted.get_vocab().keys() - converted.get_added_vocab().keys()) < 2:
            raise FileNotFoundError(f"{self.name} has no tokenizer.json or vocabulary file")
        return converted.backend_tokenizer.to_str()


def read_shard_index(path: Path) -> dict[str, str]:
    """Return each weight's shard file if `path` is an index, and otherwise an empty dictionary."""
    return json.loads(path.read_bytes())["weight_map"] if path.name.endswith(INDEX_SUFFIX) else {}


def fill_unused_token_ids(serialized: str) -> str:
    """Add a placeholder for each unused token id, so that every id is below the vocabulary size.

    A duplicate line in vocab.txt leaves an id unused.
    """
    content = json.loads(serialized)
    vocabulary = content["model"].get("vocab")
    if not isinstance(vocabulary, dict):  # Unigram's is a list
        return serialized
    unused_ids = set(range(max(vocabulary.values(), default=0))).difference(vocabulary.values())
    for token in content.get("added_tokens", []):
        if token["id"] in unused_ids:
            vocabulary[token["content"]] = token["id"]
            unused_ids.remove(token["id"])
    vocabulary.update({f"<unused id {token_id}>": token_id for token_id in unused_ids})
    return json.dumps(content)


@contextmanager
def suppress_transformers_logs() -> Iterator[None]:
    """Suppress transformers' progress bars and its report of unused weights."""
    from transformers.utils import logging

    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


@contextmanager
def wrap_load_errors(failure: str, advice: str) -> Iterator[None]:
    """Convert any exception in the block to a ZooError with the text `failure`, its cause, and `advice`."""
    try:
        yield
    except Exception as error:  # from the hub's client, or from whatever reads its files
        raise ZooError(f"{failure}: {format_error_cause(error)}\n{get_gated_repo_hint(error) or advice}") from error


def find_cached_snapshot(repository: str) -> Path | None:
    """Return the newest cached commit directory of `repository` that has all its weights.

    The client looks only at the commit in refs/main, which a download by commit does not write.
    """
    from huggingface_hub import constants

    def is_complete(path: Path) -> bool:
        return path.is_file() and all((path.parent / shard).is_file() for shard in read_shard_index(path).values())

    cache = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    snapshots = [path.parent for name in WEIGHT_FILES for path in cache.glob(f"*/{name}") if is_complete(path)]
    return max(snapshots, key=lambda snapshot: snapshot.stat().st_mtime_ns, default=None)


def has_weights(repository: str) -> bool:
    """Return whether a default model's weights are in the cache, or can be downloaded now."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if Path(repository).is_dir() or find_cached_snapshot(repository):
        return True
    with suppress(Exception):  # the client's errors depend on its HTTP library
        return bool(get_hf_file_metadata(hf_hub_url(repository, WEIGHT_FILES[0]), timeout=5))
    return False


def _get_cause_chain(error: BaseException) -> list[BaseException]:
    return [error, *(_get_cause_chain(error.__cause__) if error.__cause__ else [])]


def format_error_cause(error: BaseException) -> str:
    """Return the message of `error` on one line, with that of its root cause if it adds anything."""
    message = textwrap.shorten(str(error), MAX_ERROR_LENGTH)
    root_message = textwrap.shorten(str(_get_cause_chain(error)[-1]), MAX_ERROR_LENGTH)
    return message if root_message in message else f"{message} ({root_message})"


def get_gated_repo_hint(error: BaseException) -> str | None:
    """Return the remedy if `error` was caused by a gated repository, or else None."""
    from huggingface_hub.errors import GatedRepoError

    if not any(isinstance(cause, GatedRepoError) for cause in _get_cause_chain(error)):
        return None
    return "It is gated: accept its terms on huggingface.co, and set HF_TOKEN to your access token."
