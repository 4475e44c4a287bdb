"""Atomic writes, their staging directories, and the private state directory."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Literal

from filelock import lock_descriptor
from platformdirs import user_cache_path, user_state_path

from zoo.errors import ZooError

STAGING_PREFIX = ".zoo-"
STAGING_ENTRIES = {"lock", "new", "old"}
PRIVATE_DIRECTORY_MODE = 0o700


def fsync_file(path: Path) -> None:
    """Flush the file's contents to disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def make_private_directory(directory: Path) -> Path:
    """Create `directory` with mode 0700, or restrict the existing one, and return it."""
    with suppress(OSError):  # a read-only directory is still readable, and a write reports its error
        directory.mkdir(PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
        if directory.stat().st_mode & 0o077:
            directory.chmod(PRIVATE_DIRECTORY_MODE)
    return directory


def acquire_lock(path: Path) -> IO[bytes]:
    """Create and lock `path`. It stays locked until every process closes the returned file.

    Unlike a `FileLock`, that includes forked children.
    """
    while True:
        path.parent.mkdir(PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            file = path.open("ab")
            with suppress(OSError):  # without lock support, `lock_if_stale` yields False
                lock_descriptor(file.fileno())
            if os.fstat(file.fileno()).st_nlink:
                return file
            file.close()  # another process removed it as stale before it was locked


@contextmanager
def lock_if_stale(path: Path) -> Iterator[bool]:
    """Yield whether no process holds the lock on `path`, and if so hold it during the block."""
    with path.open("ab") as file:
        is_stale = False
        with suppress(OSError):
            is_stale = lock_descriptor(file.fileno(), blocking=False)
        yield is_stale


def is_staging_directory(path: Path) -> bool:
    """Return whether `path` has the name and the layout of a staging directory."""
    with suppress(OSError):
        is_candidate = path.name.startswith(STAGING_PREFIX) and not path.is_symlink()
        return is_candidate and set(os.listdir(path)) <= STAGING_ENTRIES
    return False


def remove_stale_staging(parent: Path, recursive: bool = False) -> None:
    """Remove the staging directories that killed processes left in `parent`."""
    paths = list((parent.rglob if recursive else parent.glob)(f"{STAGING_PREFIX}*"))
    for path in filter(is_staging_directory, paths):
        with suppress(OSError), lock_if_stale(path / "lock") as is_stale:
            if is_stale:
                shutil.rmtree(path)


@contextmanager
def open_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a temporary directory in `parent`, for entries named "new" and "old"."""
    remove_stale_staging(parent)
    directory = parent / f"{STAGING_PREFIX}{secrets.token_hex(8)}"
    try:
        with acquire_lock(directory / "lock"):
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It replaces `path` if the block succeeds."""
    try:
        with open_staging_directory(path.parent) as directory:
            yield (temporary := directory / "new")
            fsync_file(temporary)
            temporary.replace(path)
    except OSError as error:
        raise ZooError(f"Could not write {path}: {error.strerror or error}.") from error


def atomic_write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def format_json(values: Mapping[str, object]) -> str:
    """Return `values` as indented JSON, with null for NaN and infinity, which JSON lacks."""
    finite_values = json.loads(json.dumps(values), parse_constant=lambda name: None)
    return json.dumps(finite_values, indent=2) + "\n"


def to_absolute_path(path: str | Path | None) -> str | None:
    """Return `path` as checkpoints store it: absolute, with `~` expanded. None is returned as is."""
    return None if path is None else os.path.abspath(os.path.expanduser(path))


def compute_digest(value: object) -> str:
    """Return a 20-character hash of the `ascii()` of `value`, for use as a file name."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]


_temporary_root: ContextVar[Path | None] = ContextVar("temporary_root", default=None)


def get_storage_directory(kind: Literal["cache", "state"]) -> Path:
    """Return zoo's cache or state directory, creating it if necessary."""
    if root := _temporary_root.get():
        return make_private_directory(root / kind)
    return make_private_directory((user_cache_path if kind == "cache" else user_state_path)("zoo"))


@contextmanager
def use_temporary_storage() -> Iterator[Path]:
    """Yield a directory that holds this thread's cache and state during the block, and is removed after it."""
    with TemporaryDirectory(prefix="zoo-", ignore_cleanup_errors=True) as directory:
        token = _temporary_root.set(Path(directory))
        try:
            yield Path(directory)
        finally:
            _temporary_root.reset(token)


def get_state_path(record_type: str, path: Path | str) -> Path:
    """Return the file for a record about a path or URL. Unlike a cache entry, a record cannot be rebuilt."""
    name = path if isinstance(path, str) else os.path.normcase(path.resolve())
    return get_storage_directory("state") / record_type / compute_digest(name)
