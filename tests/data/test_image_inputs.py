"""Images with a high bit depth, in unusual directory layouts, and labeled by a table."""

import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    approx_row,
    find_latest_file,
    get_cli_error,
    get_predictions,
    get_scores,
    parse_suggested_flags,
    read_csv,
    run_cli,
    setup_data_module,
    write_csv,
    write_images,
)
from PIL import Image

from zoo import ZooError, load
from zoo.data import ImageFolderDataModule

FIT_COMMAND = "fit --config mlp --model.hidden [16] --trainer.max_epochs 6 --trainer.logger false"
RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def write_color_png(path, values):
    """Write a 16-bit RGB PNG, which Pillow cannot do."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [
        (b"IHDR", struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)),
        (b"IDAT", zlib.compress(rows)),
        (b"IEND", b""),
    ]
    body = b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data)) for kind, data in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)


def fit_high_depth_feature(convert, suffix):
    """Write 20 permutations of RAMP, converted by `convert`, and return the feature that is fitted on them."""
    for index in range(20):
        (path := Path("high_depth", "ab"[index % 2], f"{index}.{suffix}")).parent.mkdir(parents=True, exist_ok=True)
        values = convert(np.random.default_rng(index).permutation(RAMP.ravel()).reshape(16, 16))
        write_color_png(path, values) if values.ndim == 3 else Image.fromarray(values).save(path)
    return setup_data_module(ImageFolderDataModule, "high_depth").data_spec.inputs


@pytest.mark.parametrize(
    ("convert", "suffix"),
    [
        (lambda v: (v * 1023).round().astype(np.uint16), "png"),
        (lambda v: (v * 4095).round().astype(np.uint16), "tif"),
        (lambda v: (30_000 + v * 510).round().astype(np.uint16), "png"),
        (lambda v: np.dstack([(v * 4095).round()] * 3).astype(np.uint16), "png"),
        (lambda v: (v * 3000 - 1000).astype(np.float32), "tif"),
    ],
    ids=["10 bits", "12 bits", "an offset", "12 bits in color", "negative"],
)
def test_high_bit_depth_images_use_all_256_levels(convert, suffix):
    images = fit_high_depth_feature(convert, suffix)
    assert len(np.unique(images.decode(f"high_depth/a/0.{suffix}"))) == 256
    np.testing.assert_allclose(images.decode(convert(RAMP / 2))[..., 0], RAMP * 255 / 2, atol=1)


def test_outlier_pixel_does_not_change_the_intensity_range():
    def convert(values):
        return np.where(values == 1, 1.01 if values[0, 0] > 0.5 else 1, values).astype(np.float32)

    images = fit_high_depth_feature(convert, "tif")
    assert images.ranges == {"float": [0, 1]}
    np.testing.assert_array_equal(
        images.decode(RAMP * 0.9 + (RAMP == 1) * 50).ravel()[:-1], images.decode(RAMP * 0.9).ravel()[:-1]
    )


def test_array_shape_determines_the_image_count(image_flags, caplog):
    run_cli(f"{FIT_COMMAND} {image_flags}")
    model, gray = load(find_latest_file()), (RAMP * 255).round().astype(np.uint8)
    assert (
        model.predict(gray[..., None])
        == model.predict(gray)
        == model.predict(RAMP)
        == model.predict(gray[None, ..., None])
    )
    assert len(model.predict(np.stack([gray] * 5))) == 5 and not caplog.text
    with pytest.raises(ZooError, match=r"3, 16, 16|three"):
        model.predict(np.stack([gray] * 3))
    with pytest.raises(ZooError, match=r"\(3, 16, 16\)"):
        model.predict(np.zeros((2, 3, 16, 16), np.uint8))
    model.predict(gray * 0)
    assert "1 of 1 image" in caplog.text and "blank" in caplog.text


def test_directories_with_the_same_subdirectories_are_rejected_as_splits():
    write_images("all/seg_train/seg_train")
    write_images("all/seg_test", seed=1)
    message = get_cli_error(f"{FIT_COMMAND} --data.train all")
    assert "blue, green, red" in message
    assert (
        "2 classes" in run_cli(f"{FIT_COMMAND} --data.train all {parse_suggested_flags(message)[-1]}") and get_scores()
    )


def test_non_utf_8_file_names_are_escaped():
    write_images("photos")
    os.rename("photos/red/00.png", b"photos/red/\xff.png")
    os.rename("photos/red", b"photos/r\xe9d")
    run_cli(f"{FIT_COMMAND} --data.train photos")
    assert get_scores("--data.test photos")["samples"] == 36
    run_cli("predict --ckpt_path best.ckpt --input photos --output out.parquet")
    assert get_predictions("photos")[-1]["path"] == "photos/r\\xe9d/\\xff.png"
    assert "r\\xe9d" in load(find_latest_file()).data_spec.target.names


@pytest.fixture
def table_fit_command():
    """Write images in one directory and a table of their names without extensions, and return the fit command."""
    rows = []
    Path("flat").mkdir()
    for index, path in enumerate(sorted(write_images("photos", 20, noise=20).rglob("*.png"))):
        color = path.parent.name
        redness = np.asarray(Image.open(path))[..., 0].mean().round(1)
        rows.append(
            {
                "file": f"{index:03}",
                "label": color,
                "tags": "warm;bright" if color == "red" else color,
                "redness": redness,
                "session": index % 10,
            }
        )
        path.rename(f"flat/{index:03}.png")
    write_csv("labels.csv", rows)
    return f"{FIT_COMMAND} --data.train labels.csv --data.image file --data.root flat"


@pytest.mark.parametrize(
    ("flags", "metric"),
    [("label", "accuracy"), ("tags --data.label_separator ';' --data.mixup 0.2", "micro_f1"), ("redness", "r2")],
)
def test_images_are_labeled_by_a_table(table_fit_command, flags, metric):
    run_cli(f"{table_fit_command} --data.target {flags} --trainer.max_epochs 25 --optimizer.lr 0.01")
    assert get_scores()[metric] > 0.7
    rows = get_predictions("labels.csv", "--carry file,session")
    assert [(row.pop("file"), row.pop("session")) for row in rows] == [
        (row["file"], row["session"]) for row in read_csv("labels.csv")
    ]
    assert rows == list(map(approx_row, get_predictions("flat")))


def test_image_groups_stay_in_one_split(table_fit_command):
    data = setup_data_module(
        ImageFolderDataModule, "labels.csv", image="file", root="flat", target="label", group="session"
    )
    assert sorted(len(set(data.split.get_rows(split_name) % 10)) for split_name in data.datasets) == [1, 1, 8]


def test_missing_and_ambiguous_image_files_are_reported(table_fit_command):
    fit = f"{table_fit_command} --data.target label"
    assert "--data.root" in get_cli_error(f"{fit} --data.root photos")
    assert "--data.image" in get_cli_error(f"{fit} --data.image null")
    Path("flat/007.png").rename("flat/008.jpg")
    assert "flat/008.jpg or flat/008.png" in get_cli_error(fit)
    Path("flat/008.jpg").unlink()
    message = get_cli_error(fit)
    assert "flat/007" in message and "47 train" in run_cli(f"{fit} {parse_suggested_flags(message)[0]}")
    assert len(get_predictions("labels.csv", "--skip_unreadable true --carry file")) == 59
