"""Reading images whose labels are in sidecar files, as in WebDataset: 0001.jpg and 0001.cls."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from zoo.errors import ZooError
from zoo.preprocessing.features.image_decoding import IMAGE_SUFFIXES
from zoo.readers import FileSet, ReadOptions, Table, get_source_paths, list_visible_files
from zoo.readers.cells import cells_from_python, to_object_array
from zoo.readers.file_discovery import is_visible, warn_skipped_files
from zoo.readers.formats.text_lines import read_lines
from zoo.utils.formatting import format_list, format_path

CLASS_EXTENSION = "cls"


def read_sidecar_table(
    source: Path | FileSet, image_column: str, target_names: list[str], read_options: ReadOptions
) -> Table | None:
    """Return a table with a row per image, and a column per sidecar extension and JSON key.

    Return None if the first sample has no sidecar with a target.
    """
    target_names = target_names or [CLASS_EXTENSION]
    if _read_sidecar_row(_find_first_sample(source), target_names, read_options).keys().isdisjoint(target_names):
        return None
    images, rows, skipped_files = [], [], []
    for files in _group_sample_files(list_visible_files(source)):
        if len(sample_images := list(filter(_is_image, files))) > 1:
            raise ZooError(f"One sample has several images: {format_list(map(format_path, sample_images), 3)}.")
        if sample_images:
            images += sample_images
            rows.append(_read_sidecar_row(files, target_names, read_options))
        else:
            skipped_files += files
    warn_skipped_files(skipped_files, "matching image")
    other_names = dict.fromkeys(name for row in rows for name in row if name not in (image_column, *target_names))
    names = [*other_names, *target_names]
    cells = [to_object_array(images), *(cells_from_python([row.get(name) for row in rows]) for name in names)]
    return Table(format_path(source), [image_column, *names], cells, np.arange(len(rows)) + 1, read_options, "sample")


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def _group_sample_files(files: Iterable[Path]) -> Iterable[list[Path]]:
    """Group the files of each directory by their name up to the first dot."""
    samples = defaultdict(list)
    for path in files:
        samples[path.parent, path.name.partition(".")[0]].append(path)
    return samples.values()


def _find_first_sample(source: Path | FileSet) -> list[Path]:
    """Return the files of the sample with the most sidecars, in the first directory that has images."""
    for directory, _, names in (entry for root in get_source_paths(source) for entry in os.walk(root)):
        samples = _group_sample_files(Path(directory, name) for name in names if is_visible(name))
        if candidates := [files for files in samples if sum(map(_is_image, files)) == 1]:
            return max(candidates, key=len)
    return []


def _read_sidecar_row(files: list[Path], target_names: list[str], read_options: ReadOptions) -> dict[str, Any]:
    """Return the values in one sample's sidecars, by extension or JSON key."""
    row: dict[str, Any] = {}
    for path in files:
        extension = path.name.partition(".")[2]
        if extension in (CLASS_EXTENSION, *target_names) and extension != "json":
            row[extension] = "".join(read_lines(path, read_options.encoding))
        elif extension == "json" and (target_names != [CLASS_EXTENSION] or path.with_suffix(".cls") in files):
            try:
                row = dict(json.loads("".join(read_lines(path, read_options.encoding)))) | row
            except (TypeError, ValueError) as error:
                raise ZooError(f"{format_path(path)} is not a JSON object: {error}") from error
    return row
