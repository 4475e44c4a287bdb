"""Scanning the layout root/<class>/<file>, in which a file's class is the name of its directory."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from zoo.errors import ZooError
from zoo.preprocessing.features.image_decoding import IMAGE_SUFFIXES
from zoo.readers.file_discovery import FileSet, is_visible, list_files_by_suffix
from zoo.readers.multi_file import SPLIT_NAMES
from zoo.utils.formatting import format_count, format_file_name, format_list, format_path

SAMPLE_SUFFIXES = {".txt", *IMAGE_SUFFIXES}  # of files that hold one sample each


def scan_class_directories(
    root: Path | FileSet, suffixes: Collection[str], noun: str, allow_subfolders: bool
) -> tuple[list[Path], list[str]]:
    """Return the files with these `suffixes` under `root`, and the class of each.

    The directories of a FileSet either all contain class directories, or are all class directories themselves.
    `noun` names a sample in messages, such as "image".
    """
    if isinstance(root, Path):
        labeled_files = _scan_root(root, suffixes, noun, allow_subfolders)
    elif not any(_has_sample_files(path, suffixes) for path in root.paths):
        directories = [path for path in root.paths if not path.is_file()] or root.paths
        labeled_files = [pair for path in directories for pair in _scan_root(path, suffixes, noun, allow_subfolders)]
    else:
        given_paths = set(root.paths)
        labeled_files = [
            (file, next((parent for parent in file.parents if parent in given_paths), file.parent).name)
            for file in list_files_by_suffix(root, suffixes, noun)
        ]
    labels = [label for _, label in labeled_files]
    # macOS stores file names in NFD. Class names must not depend on the file system.
    class_names = {label: unicodedata.normalize("NFC", format_file_name(label)) for label in set(labels)}
    return [file for file, _ in labeled_files], [class_names[label] for label in labels]


def _has_sample_files(path: Path, suffixes: Collection[str]) -> bool:
    entries = path.iterdir() if path.is_dir() else [path]
    return any(is_visible(entry.name) and entry.suffix.lower() in suffixes for entry in entries)


def _scan_root(root: Path, suffixes: Collection[str], noun: str, allow_subfolders: bool) -> list[tuple[Path, str]]:
    """Return each file at any depth under root/<class>/, paired with its class."""
    files = list_files_by_suffix(root, suffixes, noun)
    directory_names = {path.name for path in root.iterdir() if path.is_dir() and is_visible(path.name)}
    root_depth = len(root.parts)
    relative_paths = [path.parts[root_depth:] for path in files]
    if unlabeled := [parts[0] for parts in relative_paths if len(parts) == 1]:
        raise ZooError(
            f"{format_path(root)} has {format_count(len(unlabeled), noun)} outside any class directory: "
            f"{format_list(map(format_file_name, unlabeled), 3)}.\n"
            f"Move each into a directory named after its class, such as {format_path(root / 'cat')}/. "
            "If a table holds their labels, pass that table as `data.train`."
        )
    _validate_class_layout(root, directory_names, relative_paths, allow_subfolders)
    labels = [parts[0] for parts in relative_paths]
    if empty := [format_path(root / name) for name in sorted(directory_names - set(labels))]:
        raise ZooError(
            f"These class directories contain no {noun}s: {format_list(empty)}.\nAdd {noun}s, or remove them."
        )
    return list(zip(files, labels, strict=True))


def _validate_class_layout(
    root: Path, directory_names: set[str], relative_paths: list[tuple[str, ...]], allow_subfolders: bool
) -> None:
    """Raise if the directories in `root` are named like splits, or if two have the same subdirectories."""
    remedy = "Pass them separately as `data.train`, `data.val` and `data.test`."
    names = {name.lower() for name in directory_names}
    is_nested = all(len(parts) > 2 for parts in relative_paths)
    if names & {"train", "training"} and ((is_nested and len(names & SPLIT_NAMES) > 1) or names <= SPLIT_NAMES):
        raise ZooError(
            f"{format_path(root)} contains splits, not classes: {format_list(sorted(directory_names))}.\n{remedy}"
        )
    subdirectories: dict[str, set[str]] = defaultdict(set)
    for parts in relative_paths:
        if len(parts) > 2 and not allow_subfolders:
            subdirectories[parts[0]].add(parts[-2])
    largest, *others = sorted(subdirectories, key=lambda name: -len(subdirectories[name])) or [""]
    for other in others:
        shared = subdirectories[largest] & subdirectories[other]
        if len(shared) >= max(2, len(subdirectories[largest]) / 2):
            raise ZooError(
                f"{format_path(root / largest)} and {format_path(root / other)} have the same subdirectories "
                f"({format_list(map(format_file_name, sorted(shared)), 4)}), so they look like splits, not "
                f"classes.\n{remedy} If they are classes, set `data.allow_subfolders=true`"
            )
