"""Write the "clothes" dataset: the first Fashion-MNIST images, as PNG files in class directories.

Usage: clothes.py DATA
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from PIL import Image

SPLITS = {"train": ("train", 3000), "test": ("t10k", 2000)}  # the IDX file prefix and the image count


def read_idx_values(path: Path, header_size: int) -> np.ndarray:
    """Return the values of a gzipped IDX file as a flat uint8 array."""
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_size)


if __name__ == "__main__":
    data_root = Path(sys.argv[1])
    for split_name, (prefix, image_count) in SPLITS.items():
        images = read_idx_values(data_root / "fashion-mnist" / f"{prefix}-images-idx3-ubyte.gz", 16)
        labels = read_idx_values(data_root / "fashion-mnist" / f"{prefix}-labels-idx1-ubyte.gz", 8)
        for index, pixels in enumerate(images.reshape(-1, 28, 28)[:image_count]):
            class_directory = data_root / "clothes" / split_name / str(labels[index])
            class_directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(class_directory / f"{index}.png")
