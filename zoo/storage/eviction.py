"""LRU eviction of cache entries, and the leases that protect the entries in use."""

import math
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from filelock import FileLock

from zoo.errors import ZooError
from zoo.utils.files import acquire_lock, lock_if_stale

MANIFEST_FILE = ".seal"  # in each entry; starts with the entry's size, and its mtime is the last use
LIMIT_ENV_VAR = "ZOO_CACHE_LIMIT_GB"
DEFAULT_LIMIT_GB = 20
CHECK_INTERVAL_FRACTION = 0.01  # of the limit, written between two size checks; a check scans every entry


@dataclass
class CacheLease:
    """A file that lists the entries in use. It is valid while this process or a fork of it holds its lock."""

    list_path: Path | None = None
    lock: IO[bytes] | None = None
    unchecked_bytes: float = math.inf  # written since the last size check

    def acquire(self, entry: Path) -> None:
        """Protect `entry` from eviction until `release`."""
        directory = entry.parent.parent / "in_use"
        with suppress(OSError):
            path = self.list_path
            if not (path and path.parent == directory and path.exists()):
                self.release()
                path = directory / f"{secrets.token_hex(8)}.txt"
                self.lock, self.list_path = acquire_lock(path.with_suffix(".lock")), path
            with path.open("a") as file:
                file.write(f"{entry.parent.name}/{entry.name}\n")

    def release(self) -> None:
        """End the lease on the listed entries. Forked processes keep it until they exit."""
        if self.lock and self.list_path:
            self.lock.close()
            _read_entry_list(self.list_path)  # removes the list, unless a fork holds the lock
        self.list_path, self.lock, self.unchecked_bytes = None, None, math.inf

    @contextmanager
    def open_scope(self) -> Iterator[None]:
        """Release the entries that the block uses at its end, and keep those held before it."""
        outer = self.list_path, self.lock
        self.list_path, self.lock, self.unchecked_bytes = None, None, math.inf
        try:
            yield
        finally:
            self.release()
            self.list_path, self.lock = outer


cache_lease = CacheLease()


def _read_entry_list(path: Path) -> list[str]:
    """Return the entries listed in `path`, or remove the list if no process holds its lock."""
    lock_path = path.with_suffix(".lock")
    with suppress(OSError), lock_if_stale(lock_path) as is_stale:
        if not is_stale:
            return path.read_text().split()
        path.unlink(missing_ok=True)
        lock_path.unlink()
    return []


def find_leased_entries(root: Path, exclude: CacheLease | None = None) -> set[Path]:
    """Return the entries that running processes have leased, ignoring the lease `exclude`."""
    list_paths = set((root / "in_use").glob("*.txt")) - {exclude.list_path if exclude else None}
    return {root / name for path in list_paths if path for name in _read_entry_list(path)}


def remove_unused_entry(entry: Path, exclude: CacheLease | None = None) -> bool:
    """Remove `entry` unless it is leased, and return whether it was removed. The caller holds its key's lock.

    A reader leases an entry and then reads its manifest. The manifest is hidden before the check, so each
    reader either has its lease by then, or finds no manifest and waits for the lock.
    """
    manifest, hidden_manifest = entry / MANIFEST_FILE, entry / f"{MANIFEST_FILE}.hidden"
    with suppress(OSError):
        manifest.rename(hidden_manifest)
    if entry in find_leased_entries(entry.parent.parent, exclude):
        with suppress(OSError):
            hidden_manifest.rename(manifest)
        return False
    shutil.rmtree(entry, ignore_errors=True)
    return not entry.exists()


def list_entry_files(entry: Path) -> list[Path]:
    """Return the sorted files of `entry`, without its manifest."""
    files = (Path(directory, name) for directory, _, names in os.walk(entry) for name in names if name != MANIFEST_FILE)
    return sorted(files, key=str)


def get_cache_limit() -> float:
    """Return the cache's size limit in bytes."""
    value = os.environ.get(LIMIT_ENV_VAR) or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if float(value) >= 0:
            return float(value) * 1e9
    raise ZooError(f"{LIMIT_ENV_VAR} must be a number of gigabytes, such as 50, not {value!r}.")


def _read_last_use_and_size(entry: Path) -> tuple[float, int]:
    try:
        return (entry / MANIFEST_FILE).stat().st_mtime, int((entry / MANIFEST_FILE).read_bytes().partition(b" ")[0])
    except (OSError, ValueError):  # it is corrupt, or still being built
        with suppress(OSError):
            return 0, sum(file.stat().st_size for file in list_entry_files(entry))
        return 0, 0


def evict_lru_entries(new_entry: Path) -> None:
    """Remove the least recently used entries that are not leased, if `new_entry` takes the cache over its limit."""
    cache_lease.unchecked_bytes += _read_last_use_and_size(new_entry)[1]
    if cache_lease.unchecked_bytes < CHECK_INTERVAL_FRACTION * (limit := get_cache_limit()):
        return
    cache_lease.unchecked_bytes = 0
    root = new_entry.parent.parent
    entries = sorted((*_read_last_use_and_size(path), path) for path in root.glob("[0-9a-f]" * 20 + "/*"))
    excess_bytes = sum(size for _, size, _ in entries) - limit
    leased_entries = find_leased_entries(root)
    for _, size, entry in entries:
        if excess_bytes > 0 and entry not in leased_entries:
            with suppress(OSError), FileLock(entry.parent.with_suffix(".lock"), timeout=0):
                excess_bytes -= size if remove_unused_entry(entry) else 0
