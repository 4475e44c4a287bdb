"""Inferring the feature of a table's image column, and decoding that column. Both results are cached."""

import json
from collections.abc import Callable
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from zoo.data.caching.memory_mapped import MemoryMappedArray, append_rows
from zoo.data.leakage.duplicate_images import compute_image_signatures
from zoo.data.raw_dataset import RawDataset, compute_fingerprint
from zoo.errors import ZooError
from zoo.preprocessing import Images, Target, hash_contents
from zoo.preprocessing.chunks import format_image_location, report_unreadable
from zoo.preprocessing.features import image_decoding
from zoo.readers import Table
from zoo.storage.cache import get_or_build_entry
from zoo.utils.console import ProgressReporter
from zoo.utils.formatting import format_list, format_path
from zoo.utils.threads import map_in_threads

MAX_CHUNK_IMAGES = 256
MAX_CHUNK_BYTES = 2**26


def infer_image_feature(
    cache_key: str, images: np.ndarray, image_size: int, column: str, is_square: bool = True
) -> Images:
    """Return a feature with the median size of `images`, their maximum channel count and their intensity ranges.

    If the median size exceeds `image_size**2` pixels, the feature is a square of side `image_size` or,
    unless `is_square`, has about that area and the median aspect ratio.
    """

    def fill_entry(directory: Path) -> None:
        properties = [*filter(None, map_in_threads(_inspect_image, list(images)))] or [(1, 1, 1, None, [])]
        heights, widths, channels, dtype_kinds, _ = zip(*properties, strict=True)
        has_8_bit_images = dtype_kinds.count(None) > len(dtype_kinds) / 10
        ranges = {}
        for kind in sorted(set(dtype_kinds) - {None}):
            intensities = np.array([stats for *_, dtype_kind, stats in properties if dtype_kind == kind])
            ranges[kind] = image_decoding.fit_intensity_range(intensities, has_8_bit_images)
        shape = median_low(heights), median_low(widths), max(channels)
        (directory / "survey.json").write_text(json.dumps([shape, ranges]), "utf-8")

    directory = _get_image_cache("survey", cache_key, images, fill_entry)
    (height, width, channels), ranges = json.loads((directory / "survey.json").read_bytes())
    if height * width > image_size**2:
        stretch = 1 if is_square else (height / width) ** 0.5
        height, width = (_round_side(image_size * factor, image_size) for factor in (stretch, 1 / stretch))
    return Images(height, width, channels, ranges=ranges, column=column)


def _round_side(side: float, image_size: int) -> int:
    """Return `side` rounded to `image_size` plus a multiple of 4, which pooling layers divide evenly."""
    return max(1, image_size + 4 * round((side - image_size) / 4))


def _inspect_image(source: Any) -> tuple[int, int, int, str | None, list[float]] | None:
    """Return an image's height, width and channels and, above 8 bits, its dtype kind and intensity statistics."""
    try:
        with image_decoding.open_image(source) as image:
            if (pixels := image_decoding.read_high_depth_pixels(image)) is not None:
                channels = 3 if pixels.ndim == 3 and pixels.shape[2] > 2 else 1
                stats = image_decoding.compute_intensity_stats(pixels)
                return len(pixels), pixels.shape[1], channels, image_decoding.get_dtype_kind(pixels), stats
            assert isinstance(image, Image.Image)
            exif: Any = image.getexif() if image.format == "JPEG" else {}
            is_transposed = exif.get(ExifTags.Base.Orientation, 1) > 4
            height, width = image.size if is_transposed else image.size[::-1]
            return height, width, 1 if Image.getmodebase(image.mode) == "L" else 3, None, []
    except image_decoding.ImageDecodeError:  # `decode_image_dataset` reports it
        return None


def decode_image_dataset(
    table: Table, inputs: Images, target: Target, targets: np.ndarray, cache_key: str, skip_unreadable: bool
) -> RawDataset:
    """Return a dataset with decoded pixels in the image column.

    Raise if an image is unreadable, unless `skip_unreadable` is set, which drops its row.
    """
    images = table[inputs.column]
    directory = _decode_to_cache(cache_key, images, inputs)
    errors_by_row = dict(json.loads((directory / "problems.json").read_bytes()))
    rows = np.delete(np.arange(len(images)), list(errors_by_row))
    errors_by_location = {}
    for row, error in errors_by_row.items():
        path = format_path(images[row]) if isinstance(images[row], Path) else None
        errors_by_location[format_image_location(table, row, path)] = error
    report_unreadable(errors_by_location, skip_unreadable and len(rows) > 0, "data.skip_unreadable")
    if target.is_multiclass and (unreadable_classes := sorted(set(targets) - set(targets[rows]))):
        raise ZooError(f"In {table.source_name}, no image of class {format_list(unreadable_classes)} can be read.")
    # Pixel hashes do not depend on the file format, and file hashes do not depend on Pillow's version.
    pixel_keys, file_keys = np.load(directory / "keys.npy")[rows].T.copy()
    table = table.take(rows).with_column(inputs.column, MemoryMappedArray(directory / "pixels.npy", rows))
    fingerprint = compute_fingerprint(file_keys, map(str, targets[rows].tolist()))
    signatures = np.load(directory / "signatures.npy")[rows]
    paths = images[rows] if all(isinstance(image, Path) for image in images[rows]) else None
    return RawDataset(table, inputs, target, targets[rows], pixel_keys, fingerprint, signatures=signatures, paths=paths)


def _decode_to_cache(cache_key: str, images: np.ndarray, feature: Images) -> Path:
    """Return a cache directory with the pixels, hashes, signatures and errors of `images`, decoded by `feature`."""

    def decode_image(source: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, str | None]:
        """Return the pixels, the stretched pixels, the hashes of those and of the file, and an error or None.

        Duplicates are found among the stretched pixels, because padding would make different images look alike.
        """
        try:
            content = _read_image_bytes(source)
            image = feature.load_image(content if isinstance(source, Path) else source)
        except (OSError, image_decoding.ImageDecodeError) as error:
            blank = np.zeros(feature.shape, np.uint8)
            return blank, blank, np.zeros(2, np.int64), getattr(error, "strerror", None) or str(error)
        pixels = stretched = image_decoding.resize_image(image, feature.height, feature.width, "stretch")
        if feature.resize != "stretch" and image.height * feature.width != image.width * feature.height:
            pixels = image_decoding.resize_image(image, feature.height, feature.width, feature.resize)
        return pixels, stretched, hash_contents([stretched.tobytes(), content]), None

    def fill_entry(directory: Path) -> None:
        keys = np.empty((len(images), 2), np.int64)
        errors, chunk, signatures = [], [], []
        chunk_size = min(MAX_CHUNK_IMAGES, 1 + MAX_CHUNK_BYTES // np.prod(feature.shape))
        with ProgressReporter("Caching", len(images)) as progress:
            for row, (pixels, stretched, keys[row], error) in enumerate(map_in_threads(decode_image, list(images))):
                chunk.append((pixels, stretched))
                if error is not None:
                    errors.append((row, error))
                if len(chunk) == chunk_size or row + 1 == len(images):
                    (stacked, stacked_stretched), chunk = np.stack(chunk, 1), []
                    append_rows(directory / "pixels.npy", stacked)
                    signatures.append(compute_image_signatures(stacked_stretched))
                    progress.update(row + 1)
        np.save(directory / "keys.npy", keys)
        np.save(directory / "signatures.npy", np.concatenate(signatures))
        (directory / "problems.json").write_text(json.dumps(errors), "utf-8")

    entry_id = "pixels", feature.shape, feature.resize, feature.ranges, feature.reader_version
    return _get_image_cache(entry_id, cache_key, images, fill_entry)


def _get_image_cache(entry_id: object, cache_key: str, images: np.ndarray, fill_entry: Callable[[Path], None]) -> Path:
    """Return a cache directory that is rebuilt if a file's size or timestamps, or an in-memory image, change."""
    files = [image for image in images if isinstance(image, Path)]
    in_memory_rows = np.flatnonzero([not isinstance(image, Path) for image in images])
    keys = hash_contents(_read_image_bytes(images[row]) for row in in_memory_rows)
    fingerprint = compute_fingerprint(np.append(keys, in_memory_rows), [] if cache_key else map(str, files))
    return get_or_build_entry((entry_id, cache_key or fingerprint), files, fill_entry, fingerprint)


def _read_image_bytes(image: Any) -> bytes:
    if isinstance(image, Path):
        return image.read_bytes()
    if isinstance(image, bytes | None):
        return image or b""
    array = np.asarray(image)
    return f"{array.shape}{array.dtype}".encode() + array.tobytes()
