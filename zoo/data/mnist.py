"""The data module for MNIST, Fashion-MNIST, KMNIST and any other directory of idx files."""

import shutil
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import numpy as np
from torchvision import datasets

from zoo.data import builtin
from zoo.data.caching.memory_mapped import MemoryMappedArray
from zoo.data.image_base import ImageDataModule
from zoo.data.leakage.duplicate_images import compute_image_signatures
from zoo.data.raw_dataset import RawDataset, compute_fingerprint
from zoo.data.requirements import FittedState
from zoo.errors import ZooError
from zoo.preprocessing import ClassTarget, Images, hash_contents
from zoo.readers import Table
from zoo.readers.formats.idx import find_idx_file, read_idx
from zoo.storage.cache import get_cache_root, get_or_build_entry
from zoo.utils.clock import pause_clock
from zoo.utils.files import atomic_write
from zoo.utils.formatting import format_path
from zoo.utils.log import log_info
from zoo.utils.options import DATA_PATH, SELECTS_SAMPLES

TORCHVISION_DATASETS = {"mnist": datasets.MNIST, "fashion_mnist": datasets.FashionMNIST, "kmnist": datasets.KMNIST}
CLASS_NAMES = {"fashion_mnist": builtin.FASHION_CLASSES, "kmnist": datasets.KMNIST.classes}
SIGNATURE_CHUNK_SIZE = 4096


class MNISTDataModule(ImageDataModule):
    """Grayscale images in idx files. Without `root` and `dataset`, it reads a built-in sample of Fashion-MNIST.

    Args:
        root: A directory with train-images-idx3-ubyte, its labels and, optionally, the t10k pair. The files may be
            gzipped.
        dataset: A published dataset. It supplies the class names, and is downloaded if root has no idx files.
        **options: The options of `ImageDataModule`, such as `augment`, and of `ZooDataModule`.

    Raises:
        ZooError: In `setup`, if a file is missing or damaged, or if the download fails.

    Example:
        >>> data = zoo.data.MNISTDataModule(dataset="mnist", augment="crop")
    """

    def __init__(
        self,
        root: Annotated[str | Path | None, DATA_PATH] = None,
        dataset: Annotated[Literal["mnist", "fashion_mnist", "kmnist"] | None, SELECTS_SAMPLES] = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.is_sample = self.register_location("root", root) is None and dataset is None
        self.dataset = "fashion_mnist" if self.is_sample else dataset

    @property
    def root(self) -> Path:
        """The local directory of the idx files."""
        if self.locations["root"]:
            return self.locations["root"].path
        return builtin.SAMPLE_DIRECTORY if self.is_sample else get_cache_root() / str(self.dataset)

    def has_split(self, split_name: str) -> bool:
        # A directory that does not exist yet will be downloaded, with its test files.
        return split_name == "test" and (not self.root.is_dir() or any(self._find_idx_files("test")))

    def _find_idx_files(self, split_name: str) -> list[Path | None]:
        return [find_idx_file(self.root, split_name, content) for content in ("images", "labels")]

    def read_split(self, split_name: str, fitted: FittedState) -> RawDataset:
        is_empty = not (self.root.is_dir() and any(self._find_idx_files("train") + self._find_idx_files("test")))
        if self.dataset and is_empty:
            if fitted.split:  # a checkpoint must never trigger a download
                raise ZooError(f"{format_path(self.root)} contains no idx files. Set `data.root` to their directory.")
            download_dataset(self.dataset, self.root)
        image_file, label_file = self._find_idx_files(split_name)
        if image_file is None or label_file is None:
            prefix = "train" if split_name == "train" else "t10k"
            file_name = f"{prefix}-labels-idx1-ubyte" if image_file else f"{prefix}-images-idx3-ubyte"
            raise ZooError(
                f"{format_path(self.root)} has no {file_name}, gzipped or not.\nTo download a published dataset "
                "into an empty directory, add `data.dataset=mnist`, fashion_mnist or kmnist. For image "
                "files in class directories, use `data.train`."
            )
        if self.is_sample and split_name == "train":
            builtin.log_sample_notice("data.root")
        fitted_images = fitted.inputs.get_component(Images) if fitted.inputs else None
        directory = unpack_idx_images(image_file, fitted_images)
        keys, signatures = (np.load(directory / f"{name}.npy") for name in ("keys", "signatures"))
        pixels = MemoryMappedArray(directory / "pixels.npy")
        if len(class_indices := read_idx(label_file, 1)) != len(keys):
            raise ZooError(
                f"{format_path(image_file)} has {len(keys):,} images, but {format_path(label_file)} has "
                f"{len(class_indices):,} labels."
            )
        class_names = CLASS_NAMES.get(self.dataset or "", [])
        labels = np.array([*class_names, *map(str, range(len(class_names), 256))], object)[class_indices]
        source_name = "Fashion-MNIST sample" if self.is_sample else format_path(self.root)
        images = fitted_images or Images(*pixels.array.shape[1:])
        table = Table(source_name, [images.column], [pixels], np.arange(len(keys)), row_unit="index")
        target = fitted.target or ClassTarget([], [])
        return RawDataset(table, images, target, labels, keys, compute_fingerprint(keys, labels), signatures=signatures)


def unpack_idx_images(image_file: Path, feature: Images | None) -> Path:
    """Return a cache directory with the images' keys, signatures and pixels, resized for `feature` if it is given."""

    def fill_entry(directory: Path) -> None:
        pixels = read_idx(image_file, 3)
        np.save(directory / "keys.npy", hash_contents(image.tobytes() for image in pixels))
        chunks = np.split(pixels[..., None], range(SIGNATURE_CHUNK_SIZE, len(pixels), SIGNATURE_CHUNK_SIZE))
        np.save(directory / "signatures.npy", np.concatenate(list(map(compute_image_signatures, chunks))))
        if feature and feature.shape != (*pixels.shape[1:], 1):
            np.save(directory / "pixels.npy", np.stack([feature.decode(image) for image in pixels]))
        else:
            np.save(directory / "pixels.npy", pixels[..., None])

    identity = "idx with signatures", str(image_file), feature and (feature.shape, feature.resize)
    return get_or_build_entry(identity, [image_file], fill_entry)


@pause_clock()
def download_dataset(dataset_name: str, root: Path) -> None:
    """Download the four files of a published dataset. They appear in `root` only after all checksums match."""
    dataset_class = TORCHVISION_DATASETS[dataset_name]
    log_info("Download", f"{dataset_name} into {format_path(root)}")
    with TemporaryDirectory() as staging_directory:
        for mirror in dataset_class.mirrors:
            try:
                for file_name, md5 in dataset_class.resources:
                    datasets.utils.download_url(mirror + file_name, staging_directory, file_name, md5)
                break
            except (OSError, RuntimeError, HTTPException) as error:
                last_error = error
        else:
            raise ZooError(
                f"Could not download {dataset_name}: {last_error}.\nDownload these files from {mirror} "
                "manually, and set `data.root` to their directory:\n"
                + "\n".join(f"  {file_name}" for file_name, _ in dataset_class.resources)
            )
        for file_name, _ in dataset_class.resources:
            with atomic_write(root / file_name) as temporary_path:
                shutil.copyfile(Path(staging_directory, file_name), temporary_path)
