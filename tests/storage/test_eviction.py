"""LRU eviction keeps the cache under its limit, and skips the entries in use."""

import subprocess
import sys

import pytest

from zoo import ZooError
from zoo.storage.cache import get_or_build_entry
from zoo.storage.eviction import cache_lease

LEASE_AND_WAIT = (
    "from zoo.storage.cache import get_or_build_entry; print(get_or_build_entry('a', [], None), flush=True); input()"
)


@pytest.fixture(autouse=True)
def limit_cache_to_three_entries(isolated_environment, monkeypatch):
    monkeypatch.setenv("ZOO_CACHE_LIMIT_GB", "0.0000035")


def use_entries(*names):
    """Build or reuse these entries as one command, and return their paths."""
    entries = [
        get_or_build_entry(name, [], lambda directory: (directory / "data").write_bytes(bytes(1000))) for name in names
    ]
    cache_lease.release()
    return entries


def test_least_recently_used_entry_is_evicted():
    a, b, c = (use_entries(name)[0] for name in "abc")
    use_entries("a")
    (d,) = use_entries("d")
    assert [entry.exists() for entry in (a, b, c, d)] == [True, False, True, True]


def test_entries_are_kept_until_their_command_ends():
    entries = use_entries(*"abcde")
    assert all(entry.exists() for entry in entries)
    use_entries("f")
    assert sum(entry.exists() for entry in entries) == 2


def test_entry_is_kept_until_the_process_that_uses_it_exits():
    (a,) = use_entries("a")
    with subprocess.Popen(
        [sys.executable, "-c", LEASE_AND_WAIT], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        for name in "bcd":
            use_entries(name)
        assert a.exists()
        process.kill()
    use_entries("e")
    assert not a.exists()


def test_invalid_limit_is_rejected(monkeypatch):
    monkeypatch.setenv("ZOO_CACHE_LIMIT_GB", "plenty")
    with pytest.raises(ZooError, match=r"ZOO_CACHE_LIMIT_GB.*plenty"):
        use_entries("a")
