import numpy as np
import pytest
from PIL import ExifTags, Image

from zoo.preprocessing import Images
from zoo.preprocessing.features.image_decoding import ImageDecodeError

GRAY, RGB = Images(8, 8, 1), Images(8, 8, 3)
RAMP = np.arange(0, 256, 4, np.uint8).reshape(8, 8)


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotate 90° clockwise to display
    Image.fromarray(np.rot90(RAMP)).save("rotated.jpg", exif=exif, quality=100)
    np.testing.assert_allclose(GRAY.decode("rotated.jpg")[..., 0], RAMP, atol=2)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("uint16.png", RAMP.astype(np.uint16) * 257),
        ("uint16.tif", RAMP.astype(">u2") * 257),
        ("uint16.pgm", RAMP.astype(np.uint16) * 257),
        ("int32.tif", RAMP.astype(np.int32)),
        ("float.tif", RAMP.astype(np.float32) / 255),
    ],
)
def test_high_depth_images_keep_their_intensities(name, values):
    Image.fromarray(values).save(name)
    np.testing.assert_array_equal(RGB.decode(name), np.dstack([RAMP] * 3))


def test_negative_intensities_raise_an_error():
    with pytest.raises(ImageDecodeError, match="-5"):
        GRAY.decode(RAMP.astype(np.float32) - 5)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_pixels_are_white(mode):
    Image.new("RGBA", (8, 8), (90, 0, 0, 0)).convert(mode).save("transparent.png")
    assert RGB.decode("transparent.png").min() == 255


@pytest.mark.parametrize("mode", ["CMYK", "P", "YCbCr"])
def test_other_color_modes_are_converted_to_rgb(mode):
    Image.new("RGB", (20, 9), (255, 0, 0)).convert(mode).save("red.tif")
    np.testing.assert_allclose(RGB.decode("red.tif")[4, 4], [255, 0, 0], atol=3)
