"""Image decoding, for training, prediction and exports alike."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

IMAGE_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000", "ICO", "TGA"]
# The formats from .heic on cannot be decoded. They are listed so that such files are reported, not skipped.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".ico", ".tga"),
    *(".heic", ".heif", ".jxl", ".svg", ".dcm", ".dng", ".cr2", ".nef", ".arw"),
}
WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
# Pillow keeps the high bytes of 16-bit color. With the byte order swapped, it keeps the low bytes.
SWAPPED_RAW_MODES = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}
ImageSource = str | Path | bytes | IO[bytes] | Image.Image | np.ndarray | None  # None is an empty cell
ResizeMode = Literal["stretch", "crop", "pad"]
IntensityRange = list[float]  # the black level and the white level


class ImageDecodeError(Exception):
    """An image cannot be decoded. The message is only the cause, and the caller adds the image's name."""


@contextmanager
def open_image(source: ImageSource) -> Iterator[Image.Image | np.ndarray]:
    """Yield a lazily decoded image or, for an array that is not 8-bit, that array: (height, width[, channels]).

    Any exception, including one in the `with` block, is raised as ImageDecodeError.
    """
    source = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        if source is None:
            raise ValueError("the cell is empty")
        if isinstance(source, Image.Image):
            yield source
        elif isinstance(source, str | Path) or hasattr(source, "read"):
            with Image.open(source, formats=IMAGE_FORMATS) as image:  # type: ignore[arg-type]
                yield image
        else:
            array = np.asarray(source)
            if not array.ndim:
                raise ValueError(f"{source!r:.40} is neither an image nor a file name")
            if not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
                raise ValueError(f"its shape is {array.shape}, not (height, width, channels)")
            array = array[..., 0] if array.shape[2:] == (1,) else array
            yield Image.fromarray(array) if array.dtype in (np.uint8, bool) else array
    except UnidentifiedImageError as error:
        raise ImageDecodeError("not an image in a format that zoo reads") from error
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        raise ImageDecodeError(getattr(error, "strerror", None) or str(error)) from error


def read_high_depth_pixels(image: Any, include_color: bool = True) -> np.ndarray | None:
    """Return the EXIF-rotated pixels of an image with more than 8 bits per channel, or None for any other."""
    if isinstance(image, np.ndarray):
        return image
    if image.mode[:4] in ("I;16", "I", "F"):
        return np.asarray(ImageOps.exif_transpose(image))
    tiles = getattr(image, "tile", None) if include_color and image.mode == "RGB" else None
    if not tiles or image.format not in ("PNG", "TIFF"):
        return None
    raw_mode = tiles[0].args if isinstance(tiles[0].args, str) else tiles[0].args[0]
    if not (swapped_mode := SWAPPED_RAW_MODES.get(raw_mode)):
        return None
    swapped = Image.open(image.fp, formats=IMAGE_FORMATS)
    swapped.tile = [
        tile._replace(args=swapped_mode if tile.args == raw_mode else (swapped_mode, *tile.args[1:])) for tile in tiles
    ]
    low, high = (np.asarray(ImageOps.exif_transpose(half), np.uint16) for half in (swapped, image))
    return high << 8 | low


def get_dtype_kind(values: np.ndarray) -> str:
    """Return the key of `Images.ranges` that applies to `values`."""
    return "float" if values.dtype.kind == "f" else "integer"


def compute_intensity_stats(values: np.ndarray) -> list[float]:
    """Return an image's minimum, its 0.1% and 99.9% quantiles, and its maximum."""
    finite = np.sort(values[np.isfinite(values)], None)
    margin = 1 + len(finite) // 1000 if len(finite) > 3 else 0
    return finite[[0, margin, -1 - margin, -1]].tolist() if len(finite) else [0.0] * 4


def fit_intensity_range(stats: np.ndarray, has_8bit_images: bool) -> IntensityRange:
    """Return the intensity range of a dataset's high-depth images, from the `compute_intensity_stats` of each.

    It is a standard range, such as 0 to 4095, if they span over half of it or the dataset also has
    8-bit images. Otherwise it is their full range, without extreme outliers.
    """
    minima, lows, highs, maxima = stats.T
    low, high = np.quantile(lows, 0.02, method="higher"), np.quantile(highs, 0.98, method="lower")
    white = next((level for level in WHITE_LEVELS if high <= 1.05 * level), np.inf)
    if has_8bit_images and white > 255 and np.array_equal(stats, stats.round()):
        white = white if white < 16383 else 65535
    if low >= -0.05 * white and white < np.inf and (has_8bit_images or high - low > white / 2):
        return [0.0, float(white)]
    margin = high - low or np.inf
    black = float(max(minima.min(), low - margin))
    return [black, max(float(min(maxima.max(), high + margin)), black + 1e-30)]


def infer_intensity_range(values: np.ndarray, tolerance: float) -> IntensityRange:
    """Return the smallest standard range that holds `values`, for a model trained on no high-depth images."""
    levels = [1, 255, 65535] if get_dtype_kind(values) == "float" else [255, 65535]
    if values.dtype.name == "uint16":
        levels = [65535]
    minimum, maximum = values.min(), values.max()
    if not -tolerance <= minimum <= maximum <= levels[-1]:
        raise ValueError(f"its values range from {minimum:g} to {maximum:g}, not within 0 to 65535")
    return [0, next(level for level in levels if maximum <= level * (1 + tolerance))]


def to_8bit_image(values: np.ndarray, black: float, white: float) -> Image.Image:
    """Return `values` as an image in which `black` is 0 and `white` is 255."""
    scaled = (values.astype(np.float32) - np.float32(black)) * (255 / (white - black))
    return Image.fromarray(np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8))


def convert_image(image: Image.Image, channels: int) -> Image.Image:
    """Return an EXIF-rotated, opaque copy of `image`, in grayscale or RGB."""
    if not (image.width and image.height):
        raise ValueError("it has no pixels")
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:  # composite on white as viewers do, because transparent pixels can have any color
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")


def resize_image(image: Image.Image, height: int, width: int, mode: ResizeMode) -> np.ndarray:
    """Return the pixels of `image` as (height, width, channels). `crop` and `pad` keep the aspect ratio."""
    resample, channels = Image.Resampling.BILINEAR, len(image.getbands())
    if mode == "crop":
        return np.asarray(ImageOps.fit(image, (width, height), resample)).reshape(height, width, channels)
    inner_width, inner_height = width, height
    if mode == "pad":
        scale = min(width / image.width, height / image.height)
        inner_width, inner_height = (max(1, round(scale * side)) for side in image.size)
    inner = np.asarray(image.resize((inner_width, inner_height), resample)).reshape(inner_height, inner_width, channels)
    if (inner_height, inner_width) == (height, width):
        return inner
    # The median color of the edges extends a plain background.
    edges = np.concatenate([inner[0], inner[-1], inner[:, 0], inner[:, -1]])
    pixels = np.tile(np.median(edges, 0).astype(np.uint8), (height, width, 1))
    top, left = (height - inner_height) // 2, (width - inner_width) // 2
    pixels[top : top + inner_height, left : left + inner_width] = inner
    return pixels
