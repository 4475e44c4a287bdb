"""Columns that store the contents of image files: binary, or Hugging Face's struct<bytes, path>."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

# A row with null bytes names a file in its path. A row with neither is missing.
IMAGE_TYPE = pa.struct([("bytes", pa.large_binary()), ("path", pa.large_string())])
BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
# JPEG, PNG, GIF, WebP, BMP, TIFF, AVIF, HEIC, JPEG 2000 and Netpbm.
IMAGE_SIGNATURE = (
    r"(?s)\A(\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\x00{4}|II\*\x00|MM\x00\*"
    r"|....ftyp(avi[fs]|hei[cx]|mif1)|....jP  |P[4-6]\s+\d+\s+\d+\s)"
)


def parse_arrow_images(array: pa.Array) -> pa.Array | None:
    """Return `array` as IMAGE_TYPE, or None if it contains no images.

    A struct that has paths and no bytes is returned as its paths.
    """
    contents, paths = array, pa.nulls(len(array))
    if pa.types.is_struct(array.type) and {field.name for field in array.type} == {"bytes", "path"}:
        contents, paths = pc.struct_field(array, "bytes"), pc.struct_field(array, "path")
        if contents.null_count == len(contents):
            return _cast_paths(paths)
    if contents.type not in BINARY_TYPES:
        return None
    contents = contents.cast(pa.large_binary())
    if not pc.match_substring_regex(contents, IMAGE_SIGNATURE).true_count:
        return None
    return pa.StructArray.from_arrays([contents, _cast_paths(paths)], fields=list(IMAGE_TYPE))


def parse_python_images(values: Sequence[Any]) -> pa.Array | None:
    """Return `parse_arrow_images` of a column of bytes or dicts, as pandas reads such a file."""
    has_other_dicts = any(isinstance(value, dict) and value.keys() != {"bytes", "path"} for value in values)
    if has_other_dicts or any(isinstance(value, str) for value in values):  # a string may be a file name
        return None
    try:
        return parse_arrow_images(pa.array([value if isinstance(value, bytes | dict) else None for value in values]))
    except pa.ArrowException:  # values of several types
        return None


def is_image_array(cells: Any) -> bool:
    return isinstance(cells, pa.StructArray) and cells.type == IMAGE_TYPE


def format_image_cells(images: pa.Array) -> pa.Array:
    """Return each row's path, "<image>" if it has only bytes, and "" if it is missing."""
    contents, paths = images.flatten()
    is_unnamed = pc.and_(contents.is_valid(), pc.equal(paths, ""))
    return pc.if_else(is_unnamed, pa.scalar("<image>", paths.type), paths)


def wrap_image_paths(paths: pa.Array) -> pa.Array:
    """Return a chunk of file names as IMAGE_TYPE, so that it can be concatenated with chunks of images."""
    return pa.StructArray.from_arrays([pa.nulls(len(paths), pa.large_binary()), paths], fields=list(IMAGE_TYPE))


def _cast_paths(paths: pa.Array) -> pa.Array:
    return paths.cast(pa.large_string()).fill_null("")
