"""Formatting of lists, numbers, paths and option names for messages."""

import math
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

OPTION_PATTERN = re.compile(r"`([a-z_]+(?:\.[^`=\n]+)?)(?:=([^`\n]*))?`")
# C0, DEL and C1; line separators; bidirectional overrides and isolates; undecodable bytes.
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_path_aliases: dict[str, str] = {}  # see `register_path_alias`


def escape_control_characters(text: str, keep: str = "") -> str:
    """Return `text` with Python escapes for its control characters, except those in `keep`."""
    return CONTROL_CHARACTER.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def format_cli_message(message: str) -> str:
    """Return `message` with its options as command-line flags: `data.decimal=,` becomes --data.decimal ,"""

    def format_flag(match: re.Match) -> str:
        name, value = match.groups()
        return shlex.join([f"--{name}"] if value is None else [f"--{name}", value])

    return OPTION_PATTERN.sub(format_flag, message)


def format_list(items: Iterable[object], limit: int = 8) -> str:
    """Return `items` separated by commas, truncated to the first `limit`."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the choice closest to `word`, or "" if none is close."""
    matches = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def format_count(count: int, noun: str) -> str:
    """Return a phrase such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_number(value: object) -> str:
    """Return a float with at least four significant digits, or "n/a" for NaN. Large numbers get commas."""
    if isinstance(value, float):
        if math.isnan(value):
            return "n/a"
        return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:#.4g}".rstrip(".")
    return f"{value:,}" if isinstance(value, int) else str(value)


def format_duration(seconds: float) -> str:
    """Return a duration such as "45 s", "2.5 min" or "3.2 h"."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{round(seconds / 60, 1):g} min" if seconds < 6000 else f"{round(seconds / 3600, 1):g} h"


def format_scores(scores: Mapping[str, object]) -> str:
    """Return `scores` on one line, such as "accuracy 0.9120, loss 0.2750"."""
    return ", ".join(f"{name} {format_number(value)}" for name, value in scores.items())


def format_file_name(name: str | Path) -> str:
    """Return `name` with any path alias applied, and with bytes that are not UTF-8 escaped."""
    return escape_surrogates(_find_path_alias(str(name)) or str(name))


def escape_surrogates(text: str) -> str:
    """Return `text` with the undecodable bytes of a file name escaped, as in `caf\\xe9`."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def format_path(path: Any) -> str:
    """Return `path` relative to the working directory if it is inside it. A URL or other value is only cast to str."""
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        return str(path)
    absolute = Path(os.path.abspath(path))
    is_inside = absolute.is_relative_to(Path.cwd()) and not _find_path_alias(str(absolute))
    return format_file_name(absolute.relative_to(Path.cwd()) if is_inside else absolute)


def register_path_alias(directory: Path, alias: str) -> None:
    """Show paths below the cache `directory` as below `alias`, the archive or URL that it is a copy of.

    The aliases are process-wide, because a path is formatted far from where it was resolved.
    """
    _path_aliases[str(directory)] = alias


def _find_path_alias(path: str) -> str | None:
    directory = path
    while _path_aliases and directory:
        if directory in _path_aliases:
            return _path_aliases[directory] + path[len(directory) :].replace(os.sep, "/")
        directory = directory.rpartition(os.sep)[0]
    return None
