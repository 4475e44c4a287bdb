"""Small built-in datasets, on which recipes run by default. README.md in this directory has their licenses."""

from pathlib import Path

from PIL import Image

from zoo.readers.formats.idx import read_idx
from zoo.storage.cache import get_or_build_entry
from zoo.utils.log import log_info

SAMPLE_DIRECTORY = Path(__file__).parent
FASHION_CLASSES = (
    "T-shirt", "Trouser", "Pullover", "Dress", "Coat",
    "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip
SAMPLE_IMAGE_COUNT = 600  # small enough to fine-tune on two CPU cores


def log_sample_notice(option_name: str) -> None:
    """Log that the run uses sample data, and name the option that replaces it."""
    log_info("Sample", f"This run uses built-in sample data. To use your own data, set `{option_name}`")


def extract_fashion_sample() -> Path:
    """Return a cache directory with a subset of the Fashion-MNIST sample, as class directories of PNG files."""
    image_file = SAMPLE_DIRECTORY / "train-images-idx3-ubyte.gz"
    label_file = SAMPLE_DIRECTORY / "train-labels-idx1-ubyte.gz"

    def fill_entry(directory: Path) -> None:
        pairs = zip(read_idx(image_file, 3)[:SAMPLE_IMAGE_COUNT], read_idx(label_file, 1), strict=False)
        for index, (pixels, label) in enumerate(pairs):
            (directory / FASHION_CLASSES[label]).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(directory / FASHION_CLASSES[label] / f"{index:03}.png")

    return get_or_build_entry(("sample folders", str(SAMPLE_DIRECTORY)), [image_file, label_file], fill_entry)
