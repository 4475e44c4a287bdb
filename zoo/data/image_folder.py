"""The data module for image files, labeled by class directories, sidecar files or a table."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from zoo.data import builtin
from zoo.data.caching.decoded_images import decode_image_dataset, infer_image_feature
from zoo.data.column_selection import SingleColumn
from zoo.data.image_base import ImageDataModule
from zoo.data.pipeline import read_splits
from zoo.data.raw_dataset import RawDataset
from zoo.data.requirements import FittedState
from zoo.data.sources.class_directories import scan_class_directories
from zoo.data.sources.sidecars import CLASS_EXTENSION, read_sidecar_table
from zoo.data.table_base import TableDataModule, TableSource
from zoo.errors import ZooError
from zoo.preprocessing import ClassTarget, Images, Target
from zoo.preprocessing.chunks import UnreadableImagesError
from zoo.preprocessing.features.image_decoding import IMAGE_SUFFIXES, ResizeMode
from zoo.preprocessing.features.image_lookup import ImageLookup
from zoo.readers import ReadOptions, Table, is_frame, is_table_source, read_table
from zoo.readers.cells import to_object_array
from zoo.readers.file_discovery import is_single_file
from zoo.readers.formats.arrays import frame_from_tuple
from zoo.utils.formatting import format_path
from zoo.utils.options import COLUMN, DATA_PATH, FITTED, RESUMABLE, SELECTS_SAMPLES

MAX_IMAGE_SIZE = 4096


class ImageFolderDataModule(TableDataModule, ImageDataModule):
    """Images of any size and color mode, in class directories or listed in a table.

    Without `train`, it reads a built-in sample of Fashion-MNIST. In Python, a split may be a pair (images, labels).

    Args:
        train: The training data: a directory or archive of class directories, WebDataset shards, or a table that
            lists images. It may also be several paths, a pattern or a URL.
        val: The validation data. By default it is split from the training data.
        test: The test data. By default it is split from the training data.
        image_size: The side, or [height, width], that images are resized to. By default the model's preferred size,
            or the images' median size if that is smaller.
        channels: 1 for grayscale, 3 for color. By default 3 if any image is in color.
        skip_unreadable: List unreadable images and drop them, instead of failing.
        image: The table's column of image file names. The extension is optional.
        root: The directory of the image files. By default, the table's directory.
        allow_subfolders: Accept class directories that have the same subdirectories.
        resize: How an image of another aspect ratio is resized. pad keeps all of it, crop keeps its center, and
            stretch distorts it. By default it depends on the model.
        **options: The options of `TableDataModule`, such as `target`, of `ImageDataModule` and of `ZooDataModule`.

    Raises:
        ZooError: If `image_size` is out of range or, in `setup`, if an image is unreadable.

    Example:
        >>> data = zoo.data.ImageFolderDataModule(train="photos", image_size=64, augment="crop_flip")
    """

    sample_name = "Fashion-MNIST"
    sample_target = "label"
    caches_held_out_rows = False

    def __init__(
        self,
        train: TableSource = None,
        val: TableSource = None,
        test: TableSource = None,
        image_size: Annotated[int | list[int] | None, FITTED] = None,
        channels: Annotated[Literal[1, 3] | None, FITTED] = None,
        skip_unreadable: Annotated[bool, SELECTS_SAMPLES] = False,
        image: Annotated[str | None, COLUMN] = None,
        root: Annotated[str | Path | None, DATA_PATH] = None,
        allow_subfolders: Annotated[bool, RESUMABLE] = False,
        resize: Annotated[ResizeMode | None, FITTED] = None,
        **options: Any,
    ) -> None:
        super().__init__(train, val, test, **options)
        self.read_options = replace(self.read_options, root=self.register_location("root", root))
        self.input_selector = SingleColumn("image", image)
        self.image_size = sides = [image_size] * 2 if isinstance(image_size, int) else image_size
        if sides is not None and not (len(sides) == 2 and all(1 <= side <= MAX_IMAGE_SIZE for side in sides)):
            raise ZooError(f"`data.image_size` takes one or two numbers from 1 to {MAX_IMAGE_SIZE}, not {image_size}.")

    def read_split(self, split_name: str, fitted: FittedState) -> RawDataset:
        try:
            raw_dataset = super().read_split(split_name, fitted)
        except UnreadableImagesError as error:
            # Decode the other splits too, at 8x8 pixels, so that one error lists every unreadable image.
            other_names = [name for name in ("val", "test") if split_name == "train" and self.has_split(name)]
            try:
                read_splits(self, other_names, replace(fitted, inputs=Images(8, 8, 1)))
            except ZooError as other_error:
                raise ZooError(f"{error}\n{other_error}") from error
            raise
        split = fitted.split
        is_same_sample = not self.has_split(split_name) and split and split.row_count == len(raw_dataset)
        if split and is_same_sample and (raw_dataset.keys[split.get_rows("train")] == split.train_keys).all():
            # The built-in sample's PNG files are written locally, so their bytes depend on Pillow's version.
            return replace(raw_dataset, fingerprint=split.fingerprint)
        return raw_dataset

    def resolve_source(self, split_name: str) -> Any:
        if (source := self.locations[split_name]) is None:
            builtin.log_sample_notice("data.train")
            return builtin.extract_fashion_sample()
        return source if isinstance(source, tuple) else super().resolve_source(split_name)

    def load_table(self, source: Any, read_options: ReadOptions, fitted: FittedState) -> Table:
        """Return a table whose image column holds paths or in-memory images."""
        column = self.input_selector.column or next(iter(fitted.input_columns), "image")
        names = [column, next(iter(self.target_names), "label")]
        if isinstance(source, tuple):
            frame = frame_from_tuple(source, column, self.target_names or names[1:], self.hparams["sample_weight"])
            table = read_table(frame, names, read_options)
        elif is_frame(source) or is_single_file(source) or is_table_source(source, IMAGE_SUFFIXES):
            table = super().load_table(source, read_options, fitted)
        elif sidecar_table := read_sidecar_table(source, column, self.target_names, read_options):
            return sidecar_table
        else:
            allow_subfolders = self.hparams["allow_subfolders"] or fitted.target is not None
            files, labels = scan_class_directories(source, IMAGE_SUFFIXES, "image", allow_subfolders)
            cells = [to_object_array(files), to_object_array(labels)]
            return Table(format_path(source), names, cells, np.arange(len(files)), read_options, "file")
        return table.with_column(column, ImageLookup().resolve_images(table, column))

    def infer_target(self, table: Table) -> Target:
        if self.hparams["task"]:
            return super().infer_target(table)
        if table.row_unit == "sample" and self.get_target_columns(table) == [CLASS_EXTENSION]:
            return ClassTarget.infer(table, CLASS_EXTENSION)
        return ClassTarget([], []) if table.row_unit == "file" else super().infer_target(table)

    def read_targets(self, table: Table, target: Target) -> tuple[np.ndarray, np.ndarray]:
        if table.row_unit == "file" and target.is_multiclass:  # directory names are used verbatim
            return table.cells[-1], np.zeros(len(table), bool)
        return super().read_targets(table, target)

    def infer_inputs(self, table: Table) -> Images:
        column = self.input_selector.column or "image"
        defaults = self.model_defaults
        resize = self.hparams["resize"] or defaults.resize
        is_square = defaults.is_square or resize == "stretch"
        images = infer_image_feature(self.get_cache_key("train"), table[column], defaults.image_size, column, is_square)
        height, width = self.image_size or images.shape[:2]
        channels = self.hparams["channels"] or images.channels
        return replace(images, height=height, width=width, channels=channels, resize=resize)

    def build_raw_dataset(
        self, table: Table, inputs: Images, target: Target, targets: np.ndarray, cache_key: str
    ) -> RawDataset:
        return decode_image_dataset(table, inputs, target, targets, cache_key, self.hparams["skip_unreadable"])
