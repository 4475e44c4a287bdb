"""Reading the IDX format, in which MNIST and similar datasets are published."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from zoo.errors import ZooError
from zoo.readers.file_discovery import list_visible_files
from zoo.utils.formatting import format_list

UBYTE_MAGIC = b"\0\0\x08"
SPLIT_PREFIXES = {"train": "train", "test": "(t10k|test)"}


def is_idx_images(path: Path) -> bool:
    """Return whether `path` is named like an IDX image file, such as train-images-idx3-ubyte.gz."""
    return re.search(r"idx3[-._]ubyte(\.gz)?$", path.name) is not None


def find_idx_file(root: Path, split_name: str, content: str) -> Path | None:
    """Return the file below `root` with the `content` ("images" or "labels") of a split, or None if there is none."""
    pattern = re.compile(rf"{SPLIT_PREFIXES[split_name]}[-_]{content}[-._]idx\d[-._]ubyte(\.gz)?$")
    paths = [path for path in list_visible_files(root) if pattern.search(path.name)]
    paths = [path for path in paths if path.suffix != ".gz" or path.with_suffix("") not in paths]
    if len(paths) > 1:
        raise ZooError(
            f"{root} contains several sets of {split_name} {content}: {format_list(paths)}.\n"
            "Set `data.root` to a directory that has only one."
        )
    return paths[0] if paths else None


def read_idx(path: Path, ndim: int) -> np.ndarray:
    """Return the uint8 array in an IDX file, which may be gzipped and must have `ndim` dimensions."""
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):  # not by suffix: browsers decompress a .gz file and keep its name
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise ZooError(f"{path} is corrupt or truncated: {error}. Download it again.") from error
    header_size = 4 + 4 * ndim
    if content[:4] != UBYTE_MAGIC + bytes([ndim]) or len(content) < header_size:
        raise ZooError(f"{path} is not an idx file of bytes in {ndim} dimensions.")
    shape = struct.unpack(f">{ndim}I", content[4:header_size])
    if len(content) - header_size != math.prod(shape) or 0 in shape:
        raise ZooError(
            f"{path} is corrupt or truncated: its header declares {math.prod(shape):,} values, "
            f"but it has {len(content) - header_size:,}. Download it again."
        )
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape)
