"""The cache of derived data. Each entry is a directory, `<cache root>/<key digest>/<version digest>`."""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from zoo.errors import ZooError
from zoo.storage import eviction
from zoo.storage.eviction import MANIFEST_FILE, cache_lease, list_entry_files
from zoo.utils.files import PRIVATE_DIRECTORY_MODE, compute_digest, fsync_file, get_storage_directory

LAYOUT_VERSION = 2  # increment it when a change to decoding or encoding invalidates cached data
MAX_FSYNC_FILES = 1000  # for more files, one sync of the file system is faster


def get_cache_root() -> Path:
    """Return zoo's cache directory, creating it if necessary."""
    return get_storage_directory("cache")


def get_or_build_entry(
    key: object, sources: Iterable[Path], build: Callable[[Path], None], version: object = None, max_versions: int = 1
) -> Path:
    """Return the cache entry for `key`, after calling `build(directory)` to fill it if it is missing or stale.

    An entry is stale if `version`, one of `sources` or one of its own files has changed. It appears atomically,
    and concurrent processes wait for a single build. The newest `max_versions` entries of a key are kept.
    """
    key_directory = _get_key_directory(key)
    entry = key_directory / compute_digest((version, [_get_fingerprint(source) for source in sources]))
    if _acquire_entry(entry):
        return entry
    try:
        key_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(key_directory.with_suffix(".lock")):
            if not _acquire_entry(entry):
                _build_entry(entry, build, max_versions)
    except OSError as error:
        raise ZooError(
            f"Could not write the cache in {key_directory}: {error.strerror or error}.\n"
            "Free disk space there, or set XDG_CACHE_HOME to another directory."
        ) from error
    eviction.evict_lru_entries(entry)
    return entry


def find_latest_entry(key: object) -> Path | None:
    """Return the most recently used entry for `key` without checking its sources, or None if it is corrupt."""
    manifests = _get_key_directory(key).glob(f"*/{MANIFEST_FILE}")
    latest = max(manifests, key=lambda path: path.stat().st_mtime_ns, default=None)
    return latest.parent if latest and _acquire_entry(latest.parent) else None


def _get_key_directory(key: object) -> Path:
    return get_cache_root() / compute_digest((LAYOUT_VERSION, key))


def _compute_manifest(entry: Path) -> bytes:
    """Return the total size of an entry's files, and a digest of their names, sizes and timestamps."""
    file_stats = [(path.name, *_get_fingerprint(path)[1:]) for path in list_entry_files(entry)]
    total_size = sum(int(stats[1]) for stats in file_stats if len(stats) > 1)
    return f"{total_size} {compute_digest(file_stats)}".encode()


def _acquire_entry(entry: Path) -> bool:
    """Protect `entry` from eviction, and return whether it exists and matches its manifest."""
    cache_lease.acquire(entry)
    try:
        is_valid = (entry / MANIFEST_FILE).read_bytes() == _compute_manifest(entry)
    except OSError:
        return False
    with suppress(OSError):  # a read-only cache is still usable
        os.utime(entry / MANIFEST_FILE)
    return is_valid


def _build_entry(entry: Path, build: Callable[[Path], None], max_versions: int) -> None:
    """Build `entry` in a staging directory, rename it, and remove old versions. The caller holds the key's lock."""
    staging = entry.with_name("building")
    for stale_path in (staging, entry):  # an interrupted build, or a corrupt entry
        shutil.rmtree(stale_path, ignore_errors=True)
    staging.mkdir(PRIVATE_DIRECTORY_MODE)
    try:
        build(staging)
        for file in (files := list_entry_files(staging)):
            file.chmod(0o600)
        if len(files) > MAX_FSYNC_FILES and hasattr(os, "sync"):
            os.sync()
        else:
            for file in files:
                fsync_file(file)
        (staging / MANIFEST_FILE).write_bytes(_compute_manifest(staging))
        staging.rename(entry)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    older_entries = sorted(set(entry.parent.iterdir()) - {entry}, key=lambda path: -path.stat().st_mtime)
    for outdated in older_entries[max_versions - 1 :]:
        if outdated not in eviction.find_leased_entries(get_cache_root(), exclude=cache_lease):
            eviction.remove_unused_entry(outdated, exclude=cache_lease)


def _get_fingerprint(path: Path) -> tuple:
    """Return the path with its size and timestamps, or the path alone if `stat` fails."""
    try:
        file_stat = os.stat(path)
    except OSError:  # such as a broken link, which the reader reports
        return (str(path),)
    # ctime catches a file that was replaced by one with the same size and modification time.
    return str(path), file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns
