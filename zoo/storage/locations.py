"""Resolving an option's paths, patterns, URLs and archives to local files."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from zoo.errors import ZooError
from zoo.readers.file_discovery import FileSet, get_source_paths, is_visible
from zoo.readers.multi_file import is_marker_file
from zoo.storage.archives import ARCHIVE_SUFFIX, extract_archive, is_archive
from zoo.storage.patterns import find_matches, matches_url, split_pattern
from zoo.storage.remote import DataNotFoundError, fetch_url
from zoo.storage.urls import CACHE_ONLY_PREFIX, LOCAL_PROTOCOL, is_url, normalize_url, redact_url
from zoo.utils.formatting import format_list, format_path

ARCHIVE_BOUNDARY = re.compile(rf"{ARCHIVE_SUFFIX}([/\\])")
RELATIVE_PATH_OPTIONS = ("input", "ckpt_path")  # never stored in a checkpoint, so their paths can stay relative
DOC_FILE_PATTERN = re.compile(r"(?i)(readme|licen[cs]e)\b.*|.*\.md")
BRACE_RANGE = re.compile(r"\{(\d{1,6})\.\.(\d{1,6})\}")  # as in train-{000..099}.tar


def is_path_spec(value: object) -> bool:
    """Return whether `value` is a path or a URL, or a non-empty list of them."""
    names = value if isinstance(value, list) and value else [value]
    return all(isinstance(name, str | os.PathLike) for name in names)


@dataclass(frozen=True, repr=False)
class DataLocation:
    """The paths, patterns or URLs of one option. They are listed, downloaded and extracted on first use."""

    names: tuple[str, ...]  # paths, and URLs with any credentials
    option_name: str

    @classmethod
    def from_value(cls, value: Any, option_name: str) -> Any:
        """Return a DataLocation if `value` is a path spec. Anything else, such as a data frame, is returned as is."""
        if isinstance(value, DataLocation) or not is_path_spec(value):
            return value
        names = value if isinstance(value, list) else _split_names(os.fspath(value))
        keep_relative = option_name in RELATIVE_PATH_OPTIONS
        return cls(tuple(_normalize_name(os.fspath(name), keep_relative) for name in names), option_name)

    @property
    def serialized(self) -> str | list[str]:
        """The value to store in a checkpoint or config.yaml, without credentials."""
        names = self._get_redacted_names()
        return names[0] if len(names) == 1 else names

    def __repr__(self) -> str:
        return format_list(map(format_path, self._get_redacted_names()), 3)

    def _get_redacted_names(self) -> list[str]:
        return [redact_url(name) if is_url(name) else name for name in self.names]

    @cached_property
    def local_source(self) -> Path | FileSet:
        """The local files or directories. A plain path need not exist; its reader reports that."""
        names = (expanded for name in self.names for expanded in _expand_range(name))
        paths = list(dict.fromkeys(path for name in names for path in _resolve_paths(name, self.option_name)))
        return paths[0] if len(paths) == 1 else FileSet(repr(self), paths)

    @property
    def paths(self) -> list[Path]:
        return get_source_paths(self.local_source)

    @property
    def path(self) -> Path:
        """The one local file or directory, for an option that accepts no more."""
        if isinstance(self.local_source, FileSet):
            names = format_list(map(format_path, self.paths), 3)
            raise ZooError(f"`{self.option_name}` takes one path, but {self!r} matches several: {names}.")
        return self.local_source

    def exists(self) -> bool:
        try:
            return all(path.exists() for path in self.paths)
        except DataNotFoundError:
            return False

    def with_suffix(self, old_suffixes: tuple[str, ...], new_suffix: str) -> "DataLocation":
        """Return a copy with `new_suffix` appended to each name, after removing any of `old_suffixes`."""
        pattern = re.compile(f"({'|'.join(map(re.escape, old_suffixes))})$")
        return replace(self, names=tuple(dict.fromkeys(pattern.sub("", name) + new_suffix for name in self.names)))


def serialize_location(value: Any) -> Any:
    """Return `DataLocation.serialized` for a path spec, or None for None."""
    return None if value is None else DataLocation.from_value(value, "").serialized


def list_outer_names(value: Any) -> list[str]:
    """Return the names in `value`, with ranges expanded and each path inside an archive replaced by the archive."""
    location = DataLocation.from_value(value, "")
    names = location.names if isinstance(location, DataLocation) else ()
    return [_split_archive_member(expanded)[0] for name in names for expanded in _expand_range(name)]


def is_in_location(file: Path | str, value: Any, include_directories: bool) -> bool:
    """Return whether the path or URL `file` is among the data that `value` names, without downloading anything."""
    if isinstance(file, str):
        url, patterns = normalize_url(file), map(normalize_url, list_outer_names(value))
        suffixes = ("", "/*") if include_directories else ("",)
        return any(matches_url(url, pattern + suffix) for pattern in patterns for suffix in suffixes)
    parents = file.resolve().parents if include_directories else ()
    paths = (path for name in list_outer_names(value) for path in find_matches(name))
    return any(file.samefile(path) or path.resolve() in parents for path in paths)


def _split_archive_member(name: str) -> tuple[str, str]:
    """Split `name` into an archive and a path inside it, which is empty for any other name."""
    for suffix in ARCHIVE_BOUNDARY.finditer(name):
        outer, inner = name[: suffix.start(1)], name[suffix.end() :]
        if not (os.path.isdir(outer) or (is_url(name) and set(inner) & set("?#"))):
            return outer, inner
    return name, ""


def _split_names(text: str) -> list[str]:
    """Split `text` at commas, if every resulting name is a URL or matches a file."""
    if text.startswith(CACHE_ONLY_PREFIX) or os.path.exists(os.path.expanduser(text)):
        return [text]
    names = [name.strip() for name in text.split(",")]
    return names if all(is_url(name) or find_matches(_normalize_name(name)) for name in names) else [text]


def _is_remote(name: str) -> bool:
    return is_url(name) or name.startswith(CACHE_ONLY_PREFIX)


def _normalize_name(name: str, keep_relative: bool = False) -> str:
    path = LOCAL_PROTOCOL.sub("", name)
    if path == name and _is_remote(name):
        return name
    return str(Path(path).expanduser()) if keep_relative else os.path.abspath(os.path.expanduser(path))


def _expand_range(name: str) -> Iterable[str]:
    if not (match := BRACE_RANGE.search(name, len(split_pattern(name)[0]))):
        return [name]
    first, last = match.groups()
    numbers = (str(n).zfill(len(first)) for n in range(int(first), max(int(first), int(last)) + 1))
    return (name[: match.start()] + number + name[match.end() :] for number in numbers)


def _resolve_paths(name: str, option_name: str) -> Iterator[Path]:
    """Yield the local paths that `name` matches, downloading URLs and extracting archives."""
    outer, inner = _split_archive_member(name)
    if _is_remote(outer):
        directory, pattern = fetch_url(outer, option_name)
        paths = find_matches(pattern, directory)
    elif not (paths := find_matches(outer)):
        if set(split_pattern(outer)[1]) & set("*?"):
            raise DataNotFoundError(f"No file matches {format_path(outer)}.")
        yield Path(name)
    for path in (shard for match in paths for shard in _find_shards(match) or [match]):
        if inner:
            root = extract_archive(path) if is_archive(path) else path
            yield from find_matches(inner, root) or find_matches(inner, _find_content_root(root)) or [root / inner]
        else:
            yield _find_content_root(extract_archive(path)) if is_archive(path) else path


def _find_shards(path: Path) -> list[Path]:
    """Return the archives in the directory `path`, or [] unless it contains only archives and documentation."""
    if not path.is_dir():
        return []
    shards = []
    for entry in path.iterdir():
        if is_archive(entry):
            shards.append(entry)
        elif is_visible(entry.name) and not (DOC_FILE_PATTERN.fullmatch(entry.name) or is_marker_file(entry)):
            return []
    return sorted(shards)


def _find_content_root(directory: Path) -> Path:
    """Return an extracted archive's only file, or else its directory without redundant single-child parents."""
    while len(entries := list(directory.iterdir())) == 1:
        if entries[0].is_file():
            return entries[0]
        if not any(path.is_dir() for path in entries[0].iterdir()):
            break
        directory = entries[0]
    return directory
