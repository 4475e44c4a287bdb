"""The image input: 8-bit pixels of one shape."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from PIL import Image

from zoo.errors import ZooError
from zoo.preprocessing.arrays import EncodedInputs
from zoo.preprocessing.features import image_decoding
from zoo.preprocessing.features.base import ColumnSchema, Feature, Occlusion, TableChunk, slice_chunk
from zoo.preprocessing.features.image_decoding import IMAGE_SUFFIXES
from zoo.preprocessing.features.image_lookup import ImageLookup
from zoo.preprocessing.prediction_columns import PredictionColumns
from zoo.readers import FileSet, MinVersion, ReadOptions, Table, is_frame, is_table_source
from zoo.readers.cells import to_object_array
from zoo.readers.file_discovery import is_directory_source, list_files_by_suffix
from zoo.readers.formats.idx import is_idx_images, read_idx
from zoo.utils.formatting import format_count, format_file_name, format_path
from zoo.utils.threads import map_in_threads

MAX_STATISTICS_PIXELS = 2_000_000  # sampled for `mean` and `std`
CHUNK_BYTES = 2**25
OCCLUSION_REGIONS = ((0, 40), (20, 60), (40, 80), (60, 100))  # along each axis, in percent


@dataclass(frozen=True)
class Images(Feature):
    """Images, each resized to one shape.

    A network's `forward` receives uint8 `pixels` of shape (batch, height, width, channels). zoo fits
    the instance that `build_network` receives.

    Args:
        height: The height in pixels.
        width: The width in pixels.
        channels: 1 for grayscale, or 3 for RGB.
        mean: The mean of each channel in the training images, on a scale from 0 to 1.
        std: The standard deviation of each channel, on the same scale.
        ranges: The black and white levels of images with more than 8 bits, under "integer" and "float".
        column: The table column that holds or names the images.
        resize: How an image of another aspect ratio gets this shape: stretch, crop or pad.
        uses_flips: Whether training mirrors the images.

    Example:
        >>> def build_network(self, inputs: Images, outputs: int) -> Network:
        ...     return MyNetwork(Normalise(inputs.mean, inputs.std), inputs.channels, outputs)
    """

    type_name: ClassVar = "Images"
    dynamic_axes: ClassVar = {"pixels": {0: "batch"}}
    input_help: ClassVar = "an image, a directory of images, an idx file, or a table that names image files"
    required_packages: ClassVar = "pillow"

    height: int
    width: int
    channels: int
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    ranges: dict[str, image_decoding.IntensityRange] = field(default_factory=dict)
    column: str = "image"
    resize: image_decoding.ResizeMode = "stretch"
    uses_flips: bool = field(default=False, compare=False)  # it does not affect the encoding

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def schema(self) -> dict[str, ColumnSchema]:
        return {self.column: ColumnSchema("image")}

    @property
    def drift_keys(self) -> list[tuple[str, str]]:
        return [(self.column, "blank"), (self.column, "brightness")]

    @property
    def parser_key(self) -> tuple:
        return *super().parser_key, self.shape, self.resize

    def without_images(self) -> None:
        return None

    def with_input_column(self, column: str | None) -> Self:
        return replace(self, column=column) if column else self

    def decode(self, source: image_decoding.ImageSource) -> np.ndarray:
        """Return one image as uint8 pixels of `shape`. Raise ImageDecodeError if it cannot be decoded."""
        return image_decoding.resize_image(self.load_image(source), self.height, self.width, self.resize)

    def load_image(self, source: image_decoding.ImageSource) -> Image.Image:
        """Return one 8-bit image with `channels`, before it is resized."""
        with image_decoding.open_image(source) as image:
            if (values := image_decoding.read_high_depth_pixels(image, include_color=bool(self.ranges))) is not None:
                fitted = self.ranges.get(image_decoding.get_dtype_kind(values), next(iter(self.ranges.values()), None))
                tolerance = 0.5 if self.reader_version >= MinVersion.INTENSITY_TOLERANCE else 0
                black, white = fitted or image_decoding.infer_intensity_range(values, tolerance)
                return image_decoding.convert_image(image_decoding.to_8bit_image(values, black, white), self.channels)
            assert isinstance(image, Image.Image)
            if image is not source:  # a large JPEG decodes much faster at a fraction of its size
                image.draft(None, (2 * max(self.height, self.width),) * 2)
            return image_decoding.convert_image(image, self.channels)

    def _is_decoded(self, images: Any) -> bool:
        return getattr(images, "dtype", None) == np.uint8 and images.shape[1:] == self.shape

    def fit(self, table: Table, rows: np.ndarray) -> Self:
        stride = 1 + len(rows) * self.height * self.width // MAX_STATISTICS_PIXELS
        sample = np.stack(self.get_previews(table.take(rows[::stride])))
        values = sample.reshape(-1, self.channels).T.astype(np.float32, order="C") / 255
        return replace(self, mean=tuple(values.mean(1).tolist()), std=tuple(values.std(1).clip(1e-3).tolist()))

    def encode(self, table: Table) -> EncodedInputs:
        images = pixels = table[self.column]
        unreadable = {}

        def decode_row(row: int) -> np.ndarray | None:
            try:
                return self.decode(images[row])
            except image_decoding.ImageDecodeError as error:
                unreadable[row] = str(error)
                return None

        if not self._is_decoded(images):
            decoded = [image for image in map_in_threads(decode_row, range(len(table))) if image is not None]
            pixels = np.array(decoded, np.uint8).reshape(-1, *self.shape)
        return EncodedInputs({"pixels": pixels}, self._count_drift(pixels), unreadable)

    def _count_drift(self, pixels: Any) -> np.ndarray:
        """Count the images that are nearly blank, and those much lighter or darker than the training images."""
        counts = np.zeros(2, np.int64)
        chunk_size = 1 + CHUNK_BYTES // math.prod(self.shape)
        mean, std = 255 * np.mean(self.mean), 255 * np.mean(self.std)
        for start in range(0, len(pixels), chunk_size):
            chunk = pixels[np.arange(start, min(start + chunk_size, len(pixels)))]
            sampled = chunk[:, :: 1 + self.height // 32, :, self.channels // 2].reshape(len(chunk), -1)
            is_blank = np.ptp(sampled, 1) < 0.1 * std
            counts += is_blank.sum(), (~is_blank & (abs(sampled.mean(1) - mean) > 2.2 * std)).sum()
        return counts

    def iter_drift_warnings(self, drift_counts: np.ndarray, row_count: int) -> Iterator[tuple[str, str]]:
        descriptions = "nearly blank", "far lighter or darker than the training images"
        for count, description in zip(drift_counts.tolist(), descriptions, strict=True):
            if count:
                yield "Unusual", f"{count:,} of {format_count(row_count, 'image')}: {description}"

    def iter_occlusions(self, table: Table, arrays: dict[str, np.ndarray]) -> Iterator[Occlusion]:
        """Fill each of 16 overlapping regions with the mean color of the training images."""
        for (top, bottom), (left, right) in product(OCCLUSION_REGIONS, repeat=2):
            y_slice = slice(top * self.height // 100, math.ceil(bottom * self.height / 100))
            x_slice = slice(left * self.width // 100, math.ceil(right * self.width / 100))
            pixels = arrays["pixels"].copy()
            pixels[:, y_slice, x_slice] = np.multiply(self.mean, 255).round()
            name = f"x {left}-{right}%, y {top}-{bottom}%"
            yield Occlusion(np.arange(len(table)), [name] * len(table), {"pixels": pixels})

    def get_previews(self, table: Table) -> list:
        images = table[self.column][np.arange(len(table))]
        return list(images if self._is_decoded(images) else map(self.decode, images))

    def create_example_inputs(self, count: int, length: int, rng: np.random.Generator) -> dict[str, Any]:
        return {"pixels": rng.integers(256, size=(count, *self.shape), dtype=np.uint8)}

    def iter_tables(self, source: Any, carry: list[str], read_options: ReadOptions) -> Iterator[TableChunk]:
        if is_frame(source) or (isinstance(source, str | Path | FileSet) and is_table_source(source, IMAGE_SUFFIXES)):
            lookup = ImageLookup()
            for table, carried in super().iter_tables(source, carry, read_options):
                images = lookup.resolve_images(table, self.column)
                paths = _build_path_column(images, format_path)
                yield from self.iter_chunks(table.with_column(self.column, images), paths | carried)
        elif carry:
            raise ZooError("`carry` needs a table as the input. The output always has each image's path.")
        else:
            images, paths = self._list_images(source)
            table = Table("the input", [self.column], [images], np.arange(len(images)), row_unit="image")
            yield from self.iter_chunks(table, paths)

    def iter_chunks(self, table: Table, carried: PredictionColumns) -> Iterator[TableChunk]:
        """Yield `table` and `carried` in chunks whose decoded images fit in CHUNK_BYTES."""
        chunk_size = min(4096, max(1, CHUNK_BYTES // math.prod(self.shape)))
        for start in range(0, len(table), chunk_size):
            yield slice_chunk((table, carried), slice(start, start + chunk_size))

    def _list_images(self, source: Any) -> tuple[np.ndarray, PredictionColumns]:
        """Return the images of a `source` that is not a table, and their `path` column if they have one."""
        root = source
        if isinstance(source, str | Path):
            if not (root := Path(source)).exists():
                raise ZooError(f"{format_file_name(source)} does not exist.")
            if is_idx_images(root):
                images = read_idx(root, 3)[..., None]
                return images, {"path": [f"{format_file_name(source)}#{index}" for index in range(len(images))]}
        if is_directory_source(root):
            source = list_files_by_suffix(root, IMAGE_SUFFIXES, "image")
        images = self._to_image_batch(source)
        return images, _build_path_column(images, format_file_name)

    def _to_image_batch(self, source: Any) -> np.ndarray:
        """Return one image or a sequence of them as an array whose first axis is the batch."""
        if isinstance(source, str | Path | bytes | Image.Image):
            return to_object_array([source])
        if getattr(source, "ndim", 1) == 1:
            return to_object_array(list(source))
        array = np.asarray(source)
        if array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4)):
            return array[None]
        if array.ndim == 3 and len(array) == 3 == self.channels:
            raise ZooError(
                f"An array of shape {array.shape} may be one image or three. Put the channels last, or pass a list."
            )
        return array

    def __str__(self) -> str:
        ranges = "".join(f", with intensities from {black:g} to {white:g}" for black, white in self.ranges.values())
        return f"{self.width}×{self.height} {'grayscale' if self.channels == 1 else 'color'} images{ranges}"


def _build_path_column(images: np.ndarray, formatter: Callable[[Path], str]) -> PredictionColumns:
    """Return the `path` output column, or no column unless all `images` are files."""
    are_files = len(images) and all(isinstance(image, str | Path | None) for image in images)
    return {"path": [formatter(image) if image else "" for image in images]} if are_files else {}
