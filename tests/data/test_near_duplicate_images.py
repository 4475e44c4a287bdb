"""Perceptual hashes group re-encoded images, and keep merely similar ones apart."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from zoo.data import builtin
from zoo.data.leakage.duplicate_images import compute_image_signatures, group_images, has_near_duplicate
from zoo.preprocessing.features.images import Images
from zoo.readers.formats.idx import read_idx


def to_uint8(values):
    return np.clip(values, 0, 255).astype(np.uint8)


def draw_color_field(rng, size=96):
    coarse = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8))
    return coarse.resize((size, size), Image.Resampling.BICUBIC)


def draw_shapes(rng):
    image = Image.new("RGB", (128, 128), "white")
    for _ in range(6):
        corner = rng.integers(0, 90, 2)
        box = [*corner, *corner + rng.integers(20, 60, 2)]
        ImageDraw.Draw(image).ellipse(box, fill=tuple(rng.integers(0, 256, 3)))
    return image


def draw_noise(rng):
    return Image.fromarray(rng.integers(0, 256, (64, 64, 3), np.uint8))


def encode_image(image, format="JPEG", scale=1, **options):
    file = io.BytesIO()
    image = image.resize((round(image.width * scale), round(image.height * scale)))
    image.save(file, format, **options)
    return file


def hash_images(sources, shape=(32, 32, 3)):
    return compute_image_signatures(np.stack([Images(*shape).decode(source) for source in sources]))


def count_merged(signatures):
    """Return the number of images that were merged into another image's group."""
    return (group_images(signatures) != np.arange(len(signatures))).sum()


QUALITIES = [{"quality": quality} for quality in (95, 60, 30)]
SIZES = [{"scale": scale} for scale in (1, 2, 0.5, 0.25)]
FORMATS = [{"format": format} for format in ("PNG", "JPEG", "WEBP")]


@pytest.mark.parametrize("shape", [(32, 32, 3), (48, 64, 1), (224, 224, 3)])
@pytest.mark.parametrize(
    ("draw", "encodings"),
    [
        (draw_color_field, QUALITIES),
        (draw_color_field, SIZES),
        (draw_color_field, FORMATS),
        (draw_shapes, QUALITIES),
        (draw_noise, [{"quality": quality} for quality in (95, 85, 70)]),
    ],
)
def test_encodings_of_one_image_are_one_group(draw, encodings, shape):
    rng = np.random.default_rng(0)
    originals = [draw(rng) for _ in range(10)]
    signatures = hash_images(
        [encode_image(original, **options) for options in encodings for original in originals], shape
    )
    assert group_images(signatures).tolist() == list(range(10)) * len(encodings)


def test_slightly_brighter_image_is_a_near_duplicate():
    rng = np.random.default_rng(0)
    originals = np.stack([draw_color_field(rng) for _ in range(10)])
    darker, brighter = to_uint8(originals * 0.9), to_uint8(originals * 0.97)
    assert has_near_duplicate(compute_image_signatures(brighter), compute_image_signatures(darker)).all()


def test_has_near_duplicate_matches_only_the_references():
    rng = np.random.default_rng(0)
    seen, other, new = (draw_color_field(rng) for _ in range(3))
    is_duplicate = has_near_duplicate(
        hash_images([new, encode_image(seen), encode_image(new)]), hash_images([other, seen])
    )
    assert is_duplicate.tolist() == [False, True, False]


@pytest.mark.parametrize("size", [28, 64])
def test_distinct_fashion_items_are_not_near_duplicates(size):
    items = read_idx(builtin.SAMPLE_DIRECTORY / "train-images-idx3-ubyte.gz", 3)
    assert count_merged(hash_images(items, (size, size, 1))) == 0


def test_reencoded_fashion_item_is_a_near_duplicate():
    items = read_idx(builtin.SAMPLE_DIRECTORY / "train-images-idx3-ubyte.gz", 3)
    copies = [encode_image(Image.fromarray(item), scale=2, quality=60) for item in items[:100]]
    assert has_near_duplicate(hash_images(copies, (28, 28, 1)), hash_images(items, (28, 28, 1))).mean() >= 0.95


@pytest.mark.parametrize("noise_std", [0, 2, 20])
def test_flat_colors_are_not_near_duplicates(noise_std):
    rng = np.random.default_rng(0)
    colors = rng.normal(128, 5, (300, 1, 1, 3))
    assert count_merged(compute_image_signatures(to_uint8(colors + rng.normal(0, noise_std, (300, 16, 16, 3))))) == 0


def test_gradients_are_not_near_duplicates():
    y, x = np.indices((32, 32))[..., None] - 16
    angles = np.linspace(0, 2 * np.pi, 500)[:, None, None, None]
    assert count_merged(compute_image_signatures(to_uint8(128 + 8 * (x * np.cos(angles) + y * np.sin(angles))))) == 0


def test_one_shape_at_other_positions_or_in_other_colors_is_not_a_near_duplicate():
    def draw_disc(top, left, color):
        y, x = np.indices((64, 64))[..., None]
        return to_uint8(np.where(np.hypot(y - top, x - left) < 12, color, 230))

    moved = [draw_disc(top, left, (200, 0, 0)) for top in range(20, 40) for left in range(20, 40)]
    colored = [draw_disc(32, 32, color) for color in np.random.default_rng(0).random((50, 3)) * 200]
    assert count_merged(compute_image_signatures(np.stack(moved))) == 0
    assert count_merged(compute_image_signatures(np.stack(colored))) == 0


def test_a_shared_background_with_a_defect_is_not_a_near_duplicate():
    pixels = np.stack([draw_color_field(np.random.default_rng(0), 64)] * 26)
    for image, (row, column) in zip(pixels[1:], np.ndindex(5, 5), strict=True):
        image[4 + 12 * row :, 4 + 12 * column :][:5, :5] = 255
    assert count_merged(compute_image_signatures(pixels)) == 0


def test_gradual_blend_is_not_chained_into_one_group():
    rng = np.random.default_rng(0)
    start, end = draw_color_field(rng, 32), draw_color_field(rng, 32)
    frames = hash_images([Image.blend(start, end, step / 100) for step in range(101)])
    assert np.bincount(group_images(frames)).max() <= 5


def test_many_copies_of_one_image_are_one_group():
    original = draw_color_field(np.random.default_rng(0))
    signatures = hash_images([encode_image(original, quality=quality) for quality in range(30, 96)])
    assert not group_images(np.tile(signatures, (300, 1))).any()


@pytest.mark.parametrize("shape", [(1, 1, 1), (8, 8, 3), (28, 28, 1), (5, 300, 3), (224, 224, 3)])
def test_a_signature_is_small_and_does_not_depend_on_the_batch(shape):
    pixels = np.random.default_rng(0).integers(0, 256, (20, *shape), np.uint8)
    signatures = compute_image_signatures(pixels)
    assert (signatures.shape, signatures.dtype) == ((20, 64), np.uint8)
    assert np.array_equal(signatures, np.concatenate([compute_image_signatures(image[None]) for image in pixels]))


def test_empty_inputs():
    empty = compute_image_signatures(np.zeros((0, 28, 28, 1), np.uint8))
    single = hash_images([draw_color_field(np.random.default_rng(0))])
    assert group_images(empty).shape == has_near_duplicate(empty, single).shape == (0,)
    assert has_near_duplicate(single, empty).tolist() == [False]
