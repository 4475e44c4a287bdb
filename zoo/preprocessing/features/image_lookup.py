"""Finding the image files that a table names."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from zoo.preprocessing.features.image_decoding import IMAGE_SUFFIXES
from zoo.readers import Table, get_source_paths, list_visible_files
from zoo.readers.cells import TEXT_TYPE, format_cell, to_object_array
from zoo.readers.formats.encoded_images import is_image_array
from zoo.readers.parsing.missing_values import get_missing_mask
from zoo.utils.formatting import format_file_name, format_path
from zoo.utils.log import log_info

CELL_SAMPLE_SIZE = 50


def is_image_column(table: Table, name: str) -> bool:
    """Return whether a column has images, or mostly the names of image files."""
    if isinstance(table[name], np.ndarray) or is_image_array(table[name]):
        return True
    names = table.get_text(name).filter(~get_missing_mask(table, name))
    sample = names[:: 1 + len(names) // CELL_SAMPLE_SIZE].to_pylist()
    return sum(Path(name[-9:]).suffix.lower() in IMAGE_SUFFIXES for name in sample) > len(sample) / 2


def find_image_column(table: Table, names: Iterable[str]) -> str | None:
    """Return the first of `names` that holds images, or else the first that names image files."""
    columns = [name for name in names if is_image_column(table, name)]
    return min(columns, key=lambda name: getattr(table[name], "type", None) == TEXT_TYPE, default=None)


def find_empty_cells(table: Table, column: str) -> np.ndarray:
    """Return a mask of the rows that neither hold nor name an image."""
    if not isinstance(cells := table[column], np.ndarray):
        return get_missing_mask(table, column)
    return np.array([not hasattr(cell, "__array_interface__") and not format_cell(cell) for cell in cells], bool)


def _get_cell_values(table: Table, column: str) -> list[Any]:
    """Return each row's file name, file contents or image object."""
    if is_image_array(cells := table[column]):
        return [cell["bytes"] or cell["path"] for cell in cells.to_pylist()]
    return list(cells) if isinstance(cells, np.ndarray) else table.get_strings(column)


class ImageLookup:
    """Resolves the file names in a table. Its chunks share one instance, so each directory is listed once."""

    def __init__(self) -> None:
        self.finders: dict[Path, ImageFinder] = {}  # by the directory of a table file

    def _get_finder(self, table: Table, file_index: int) -> "ImageFinder":
        directory = table.metadata.paths[file_index].parent if table.metadata.paths else Path()
        if (root := table.read_options.root) is not None and not self.finders:
            log_info("Images", f"of {table.source_name} are read from {format_path(root)}")
        if directory not in self.finders:
            self.finders[directory] = ImageFinder(get_source_paths(root or directory), directory)
        return self.finders[directory]

    def resolve_images(self, table: Table, column: str) -> np.ndarray:
        """Return each row's image path, or the image that its cell holds, or None if the cell is empty."""
        if isinstance(cells := table[column], np.ndarray) and cells.ndim > 1:
            return cells
        values = _get_cell_values(table, column)
        is_empty = find_empty_cells(table, column)
        file_indices = table.get_file_indices().tolist()
        finders = {index: self._get_finder(table, index) for index in sorted(set(file_indices))}
        matches = [
            finders[index].find_paths(value) if isinstance(value, str) else [value]
            for value, index in zip(values, file_indices, strict=True)
        ]
        root = finders[file_indices[0]].roots[0]
        match_counts = np.array(list(map(len, matches)))
        if len(ambiguous_rows := np.flatnonzero(match_counts > 1)):
            first, second = map(format_path, matches[ambiguous_rows[0]][:2])
            problem = f"could be {first} or {second}.\nUse its full name, or a more specific `data.root`."
            raise table.build_cell_error(column, ambiguous_rows, problem)
        if not match_counts.any() and not is_empty.all():
            problem = f"is not a file in {format_path(root)}.\nSet `data.root` to the image directory."
            raise table.build_cell_error(column, np.flatnonzero(~is_empty), problem)
        # A missing file gets a path too, so that it is reported with the other unreadable images.
        pairs = zip(matches, values, strict=True)
        images = to_object_array([paths[0] if paths else root / name.replace("\0", "\\0") for paths, name in pairs])
        is_file = np.array([bool(paths) and isinstance(paths[0], Path) for paths in matches])
        images[is_empty & ~is_file] = None  # "NA" is not a missing value if NA.png exists
        return images


@dataclass
class ImageFinder:
    """Finds image files under the `roots`, and then in `table_directory`."""

    roots: list[Path]
    table_directory: Path

    def find_paths(self, name: str) -> list[Path]:
        """Return the files that `name` matches. It may omit the directory or the extension."""
        if not name:
            return []
        if len(self.roots) == 1 and os.path.isfile(self.roots[0] / name):
            return [self.roots[0] / name]
        name = name.replace("\\", "/")
        if matches := self._path_index.get(_normalize_file_name(name)):
            return [path for path in matches if path.name.startswith(Path(name).name)] or matches
        return [self.table_directory / name] if os.path.isfile(self.table_directory / name) else []

    @cached_property
    def _path_index(self) -> dict[str, list[Path]]:
        """The images by relative path, by file name and by root name plus path, with and without the extension."""
        by_path: dict[str, list[Path]] = {}
        by_name: dict[str, list[Path]] = {}
        by_root_path: dict[str, list[Path]] = {}
        for root in filter(Path.is_dir, self.roots):
            for path in (path for path in list_visible_files(root) if path.suffix.lower() in IMAGE_SUFFIXES):
                relative = path.relative_to(root).as_posix()
                names = relative, path.name, f"{root.name}/{relative}"
                for index, name in zip((by_path, by_name, by_root_path), names, strict=True):
                    for spelling in (name, name.removesuffix(path.suffix)):
                        index.setdefault(_normalize_file_name(spelling), []).append(path)
        return by_root_path | by_name | by_path


def _normalize_file_name(name: str) -> str:
    """Return a lookup key that ignores case, as Windows does, and leading zeros, which spreadsheets drop."""
    if name.isdecimal():
        return name.lstrip("0") or "0"
    return format_file_name(name).removeprefix("./").casefold()
