"""The cache is private to its user, and keeps an entry until its last reader exits."""

import stat
import subprocess
import sys
from pathlib import Path

from zoo.storage.cache import get_or_build_entry
from zoo.storage.eviction import cache_lease
from zoo.utils.files import atomic_write_text, get_state_path

FORK_AND_EXIT = """
import os
from zoo.storage.cache import get_or_build_entry
from zoo.storage.eviction import cache_lease
get_or_build_entry("shared", [], None)
if os.fork():
    cache_lease.release()
else:
    print(flush=True)
    input()
"""


def build_entry(name):
    return get_or_build_entry(name, [], lambda directory: (directory / "data").write_bytes(bytes(1000)))


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_new_and_existing_cache_and_state_directories_are_private():
    for _ in range(2):
        entry = build_entry("entry")
        atomic_write_text(get_state_path("outputs", "name"), "")
        assert get_mode("cache/zoo") == get_mode(".state/zoo") == 0o700
        assert get_mode(entry / "data") == 0o600
        Path("cache/zoo").chmod(0o755)
        Path(".state/zoo").chmod(0o755)


def test_an_entry_stays_until_a_forked_reader_exits(monkeypatch):
    monkeypatch.setenv("ZOO_CACHE_LIMIT_GB", "0")
    entry = build_entry("shared")
    cache_lease.release()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FORK_AND_EXIT], **pipes) as parent:
        parent.stdout.readline()
        parent.wait()
        build_entry("second")
        assert (entry / "data").is_file()
        parent.communicate(b"\n")  # returns when the forked child closes stdout
    for attempt in range(100):  # the child's other descriptors may close after its stdout
        if build_entry(attempt) and not entry.exists():
            break
    assert not entry.exists()


def test_a_nested_command_does_not_release_the_outer_entries(monkeypatch):
    monkeypatch.setenv("ZOO_CACHE_LIMIT_GB", "0")
    outer = build_entry("outer")
    with cache_lease.open_scope():
        inner = build_entry("inner")
    build_entry("next")
    assert outer.exists() and not inner.exists()
