"""Listing the data files in directories."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.errors import ZooError
from zoo.utils.formatting import format_count, format_list, format_path
from zoo.utils.log import log_warning

IGNORED_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"}
# Uncommitted output and logs of Spark, Hadoop, Hive and Impala jobs, and S3 directory markers.
JOB_ARTIFACT = re.compile(
    r"_temporary|_spark_metadata|_logs|_impala_insert_staging|__magic(_job-.*)?"
    r"|_(task_)?tmp\.(-ext-)?\d[\d_]*|_(SCRATCH|DYN)\d.*|.*(\._COPYING_|_\$folder\$)"
)


@dataclass(frozen=True)
class FileSet:
    """Several files or directories that are read as one source."""

    name: str  # for messages
    paths: list[Path]

    def __str__(self) -> str:
        return self.name


def get_source_paths(source: Any) -> list[Path]:
    """Return the paths of a `FileSet` or a `DataLocation`, or `[source]` for a single path."""
    return source.paths if hasattr(source, "paths") else [Path(source)]


def is_single_file(source: object) -> bool:
    return isinstance(source, Path) and source.is_file()


def is_directory_source(source: object) -> bool:
    """Return whether `source` is a directory, or a `FileSet`, which is read like one."""
    return isinstance(source, FileSet) or (isinstance(source, Path) and source.is_dir())


def is_visible(name: str) -> bool:
    """Return False for the name of a hidden file, a system file or a job artifact."""
    return not (name.startswith(".") or name.lower() in IGNORED_NAMES or JOB_ARTIFACT.fullmatch(name))


def walk_file_names(directory: Path) -> Iterator[str]:
    """Yield the names of the visible files below `directory`, lazily and in no defined order."""
    for _, subdirectories, names in os.walk(directory):
        subdirectories[:] = filter(is_visible, subdirectories)
        yield from filter(is_visible, names)


def list_visible_files(root: Path | FileSet) -> list[Path]:
    """Return the visible files below `root`, sorted by path. Symlinks are followed."""
    if isinstance(root, FileSet):
        return [file for path in root.paths for file in ([path] if path.is_file() else list_visible_files(path))]
    if not root.is_dir():
        problem = "is a file, not a directory" if root.exists() else "does not exist"
        raise ZooError(f"{format_path(root)} {problem}.")

    def walk_directory(directory: str, ancestors: set[str]) -> Iterator[str]:
        if (real_path := os.path.realpath(directory)) in ancestors:  # a symlink cycle
            return
        try:
            entries = [entry for entry in os.scandir(directory) if is_visible(entry.name)]
        except OSError as error:
            raise ZooError(f"Could not read {format_path(directory)}: {error.strerror}.") from error
        for entry in entries:
            yield from walk_directory(entry.path, ancestors | {real_path}) if entry.is_dir() else [entry.path]

    # The order must be the same on every OS, because a checkpoint stores its split as sample indices.
    paths = sorted(walk_directory(str(root), set()), key=lambda path: path.replace(os.sep, "/"))
    return list(map(Path, paths))


def list_files_by_suffix(root: Path | FileSet, suffixes: Collection[str], noun: str) -> list[Path]:
    """Return the files below `root` that have one of `suffixes`, and warn of the others. `noun` is for messages."""
    files = list_visible_files(root)
    if not (matches := [path for path in files if path.suffix.lower() in suffixes]):
        raise ZooError(f"{format_path(root)} contains no {noun}s.")
    warn_skipped_files([path for path in files if path.suffix.lower() not in suffixes], f"{noun} extension")
    return matches


def warn_skipped_files(files: list[Path], requirement: str) -> None:
    """Warn that `files` are skipped for lack of `requirement`, such as "image extension"."""
    if files:
        names = format_list(map(format_path, files), 3)
        log_warning("Left out", f"{format_count(len(files), 'file')} with no {requirement}: {names}")
