"""Glob patterns. A leading directory that exists is literal, whatever its characters."""

import glob
import os
import re
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path, PurePath

from zoo.readers.file_discovery import is_visible
from zoo.readers.multi_file import is_marker_file

PATTERN_COMPONENT = re.compile(rf"[^/{re.escape(os.sep)}]*[*?\[{{][^/{re.escape(os.sep)}]*")


def split_pattern(name: str, exists: Callable[[str], bool] = os.path.exists) -> tuple[str, str]:
    """Split `name` into a literal prefix and a pattern, which is empty for a plain path.

    The pattern starts at the first component that has wildcards and does not exist. So the working
    directory in an absolute pattern, such as a checkpoint stores, is never expanded.
    """
    for component in PATTERN_COMPONENT.finditer(name):
        if not exists(name[: component.end()]):
            return name[: component.start()], name[component.start() :]
    return name, ""


def is_visible_match(path: str, pattern: str) -> bool:
    """Return whether every hidden or temporary component of `path` is literal in `pattern`."""
    hidden = [part for part in PurePath(path).parts if not is_visible(part)]
    return not hidden or set(hidden) <= set(PurePath(pattern).parts)


def find_matches(name: str, directory: Path = Path()) -> list[Path]:
    """Return the existing paths that `name` matches in `directory`, except those inside another match."""
    prefix, pattern = split_pattern(name, lambda path: os.path.exists(directory / path))
    base = directory / prefix
    if not pattern:
        return [base] if os.path.exists(base) else []
    matches = glob.glob(pattern, root_dir=base, recursive=True)
    paths = {base / match for match in matches if is_visible_match(match, pattern) and not is_marker_file(Path(match))}
    return sorted((path for path in paths if paths.isdisjoint(path.parents)), key=Path.as_posix)


def would_match(path: Path, name: str) -> bool:
    """Return whether the pattern `name` would match the resolved `path` once that exists."""
    from fsspec.utils import glob_translate

    prefix, pattern = split_pattern(name)
    if not (pattern and path.is_relative_to(base := Path(prefix).resolve())):
        return False
    relative = path.relative_to(base).as_posix()
    # As in `glob`, `**` is recursive only as a whole component.
    components = (part if part == "**" else re.sub(r"\*+", "*", part) for part in PurePath(pattern).parts)
    regex = glob_translate("/".join(components))
    return is_visible_match(relative, pattern) and re.match(regex, relative) is not None


def matches_url(url: str, pattern: str) -> bool:
    """Return whether `pattern` matches `url`. Their common leading directories are literal."""
    prefix, rest = split_pattern(pattern, lambda path: f"{url}/".startswith(f"{path}/"))
    return url.startswith(prefix) and fnmatch(url[len(prefix) :], rest)
