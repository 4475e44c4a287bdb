"""Testing whether a write would change a command's inputs, without downloading or extracting them."""

import mimetypes
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from zoo.errors import ZooError
from zoo.readers.file_discovery import list_visible_files
from zoo.readers.multi_file import TABLE_SUFFIXES, get_format_suffix
from zoo.storage.locations import is_in_location, list_outer_names
from zoo.storage.patterns import find_matches, is_visible_match, would_match
from zoo.storage.urls import is_url, normalize_url


class InputPaths:
    """The files, directories, patterns and URLs that a command reads."""

    def __init__(self, values: Iterable[object]) -> None:
        names = {name for value in values for name in list_outer_names(value)}
        self.urls = [name for name in names if is_url(name)]
        self.local_names = names.difference(self.urls)
        self.paths = {path.resolve() for name in self.local_names for path in find_matches(name)}

    def contains(self, target: Path | str, include_directories: bool) -> bool:
        """Return whether the resolved path or URL `target` is an input, or a hard link to one.

        With `include_directories`, every file in an input directory is an input.
        """
        if isinstance(target, str):
            return any(is_in_location(target, url, include_directories) for url in self.urls)
        if not target.exists():
            return False
        if include_directories and not self.paths.isdisjoint(target.parents):
            return True
        return any(
            _is_same_file(target, file)
            for path in self.paths
            for file in (_list_files(path) if include_directories and path.is_dir() else [path])
        )

    def would_include(self, target: Path | str, walk_directory: Callable[[str], Iterable[str]]) -> bool:
        """Return whether a new file at `target` would be read as data through these inputs.

        `walk_directory` lists the file names below a parent of `target`.
        """
        if isinstance(target, str):
            url = normalize_url(target)
            is_match = self.contains(target, include_directories=False)
            parents = {parent for parent in map(normalize_url, self.urls) if url.startswith(f"{parent}/")}
        else:
            is_match = any(would_match(target, name) for name in self.local_names)
            parents = set(map(str, self.paths.intersection(target.parents)))
        kind = _get_file_kind(Path(target).name)
        return is_match or any(
            kind and _get_data_kind(walk_directory(parent)) == kind
            for parent in parents
            if is_visible_match(str(target), parent)
        )


def _is_same_file(first: Path, second: Path) -> bool:
    with suppress(OSError):  # such as a dangling symlink
        return first.samefile(second)
    return False


def _list_files(directory: Path) -> list[Path]:
    with suppress(ZooError):  # a directory that cannot be listed is not read either
        return list_visible_files(directory)
    return []


def _get_file_kind(name: str) -> str | None:
    if (suffix := get_format_suffix(Path(name))) in TABLE_SUFFIXES:
        return "table"
    if suffix == ".txt":
        return "text"
    return "image" if (mimetypes.guess_type(name)[0] or "").startswith("image/") else None


def _get_data_kind(file_names: Iterable[str]) -> str | None:
    """Return the kind of file that readers take from a directory, deciding as `is_table_source` does."""
    counts: Counter[str | None] = Counter()
    for kind in map(_get_file_kind, file_names):
        counts[kind] += 1
        if kind in ("image", "text") and counts[kind] > 1:
            return kind
    return max(("table", "image", "text"), key=counts.__getitem__) if any(counts) else None
