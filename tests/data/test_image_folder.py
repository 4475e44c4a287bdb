"""ImageFolderDataModule with class directories, and its cache of decoded images."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import get_cli_error, get_predictions, get_scores, run_cli, write_images
from PIL import Image

from zoo.data import ImageFolderDataModule
from zoo.data.caching.memory_mapped import MemoryMappedArray
from zoo.models import TinyCNN
from zoo.preprocessing import Images
from zoo.storage.cache import get_or_build_entry
from zoo.utils import threads

FIT_COMMAND = "fit --config mlp --trainer.max_epochs 6"


def setup_photos(model=None, **options):
    data = ImageFolderDataModule("photos", **{"val_fraction": 0, "test_fraction": 0} | options)
    data.prepare_stage("fit", model)
    return data


def get_train_pixels(data):
    return data.datasets["train"].inputs["pixels"][data.datasets["train"].row_indices]


def test_class_missing_from_one_split_keeps_label_indices(image_flags):
    write_images("held_out", classes=["green", "red"], seed=1, noise=5)
    run_cli(f"{FIT_COMMAND} {image_flags} --data.test held_out --data.val_fraction 0")
    assert get_scores()["accuracy"] == 1


def test_hidden_and_non_image_files_are_skipped_at_every_depth(image_flags, caplog):
    for name in (
        ".ipynb_checkpoints/a.png",
        "__MACOSX/red/a.png",
        "red/._00.png",
        "red/deep/.hidden/a.png",
        "red/Thumbs.db",
        "red/notes.txt",
    ):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Path("photos", name).write_text("junk")
    shutil.move("photos/red/00.png", "photos/red/deep/00.PNG")
    Path("photos/red/loop").symlink_to("..")
    target = setup_photos().data_spec.target
    assert (target.names, target.counts) == (["blue", "green", "red"], [12, 12, 12])
    assert "1 file" in caplog.text and "photos/red/notes.txt" in caplog.text


@pytest.mark.parametrize("suffix", ["gif", "avif", "webp", "bmp", "tiff", "jfif"])
def test_other_formats_are_read(image_flags, suffix):
    Image.new("RGB", (30, 20), "red").save(f"photos/red/zz.{suffix}")
    np.testing.assert_allclose(get_train_pixels(setup_photos())[-1, 8, 8], [255, 0, 0], atol=6)


def test_all_unreadable_images_are_reported_before_training(image_flags):
    write_images("held_out", seed=1)
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (99, 99, 3), np.uint8)).save("a.jpg")
    broken = {
        "photos/red/truncated.jpg": Path("a.jpg").read_bytes()[:2000],
        "photos/blue/empty.png": b"",
        "held_out/red/phone.heic": b"\0\0\0\x18ftypheic",
    }
    for path, content in broken.items():
        Path(path).write_bytes(content)
    message = get_cli_error(f"{FIT_COMMAND} {image_flags} --data.test held_out")
    assert all(path in message for path in broken) and "--data.skip_unreadable" in message
    assert not Path("runs").exists()

    output = run_cli(f"{FIT_COMMAND} {image_flags} --data.test held_out --data.skip_unreadable true")
    assert all(path in output for path in broken) and get_scores()["samples"] == 36
    assert "truncated.jpg" in get_cli_error("predict --ckpt_path best.ckpt --input photos --output out.csv")
    assert not Path("out.csv").exists()
    assert len(get_predictions("photos", "--skip_unreadable true")) == 36


def test_invalid_directory_layouts_are_rejected(image_flags):
    fit = f"{FIT_COMMAND} --data ImageFolderDataModule --data.train"
    write_images("single", classes=["red"])
    assert "'red'" in get_cli_error(f"{fit} single")
    assert "00.png" in get_cli_error(f"{fit} photos/red")
    write_images("both/train")
    write_images("both/test")
    assert "--data.val" in get_cli_error(f"{fit} both")
    write_images("held_out", classes=["red", "violet"])
    assert "'violet'" in get_cli_error(f"{fit} photos --data.test held_out")
    Path("photos/yellow").mkdir()
    assert "photos/yellow" in get_cli_error(f"{fit} photos")


def test_image_shape_is_inferred(image_flags):
    assert setup_photos().data_spec.inputs.shape == (16, 16, 3)
    assert setup_photos(image_size=[8, 12], channels=1).data_spec.inputs.shape == (8, 12, 1)
    for path in Path("photos").rglob("*.png"):
        Image.open(path).convert("L").resize((300, 200)).save(path)
    assert setup_photos().data_spec.inputs.shape == (64, 64, 1)
    assert setup_photos(TinyCNN()).data_spec.inputs.shape == (52, 80, 1)
    assert setup_photos(TinyCNN(), resize="stretch").data_spec.inputs.shape == (64, 64, 1)


def test_statistics_come_from_training_rows_only(image_flags):
    data = setup_photos(val_fraction=0.3, test_fraction=0.3)
    expected = get_train_pixels(data).mean((0, 1, 2)) / 255
    np.testing.assert_allclose(data.data_spec.inputs.mean, expected, atol=1e-5)


def test_threads_decode_the_same_pixels_in_the_same_order(image_flags, monkeypatch):
    monkeypatch.setattr(threads, "THREAD_CHUNK_SIZE", 7)
    results = []
    for seconds in (0, 1000):
        monkeypatch.setattr(threads, "MIN_THREADED_ITEM_SECONDS", seconds)
        results.append(np.array(get_train_pixels(setup_photos())))
        shutil.rmtree("cache")
    np.testing.assert_array_equal(*results)


def test_images_are_decoded_once_until_one_changes(image_flags, monkeypatch):
    path = Path("photos/red/zz.bmp")
    Image.new("RGB", (16, 16), "black").save(path)
    first = get_train_pixels(setup_photos())
    with monkeypatch.context() as patch:
        patch.delattr(Images, "decode")
        np.testing.assert_array_equal(get_train_pixels(setup_photos()), first)

    original_stat = path.stat()
    Image.new("RGB", (16, 16), "white").save(path)  # same file size; the next line restores the mtime
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert get_train_pixels(setup_photos())[-1].min() == 255
    assert len(list(Path("cache").rglob("pixels.npy"))) == 1
    assert not list(Path("photos").rglob("*.npy"))


def test_interrupted_cache_build_is_discarded():
    def build_and_interrupt(directory):
        (directory / "partial.npy").write_text("partial")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        get_or_build_entry("name", [], build_and_interrupt)
    directory = get_or_build_entry("name", [], lambda directory: np.save(directory / "complete.npy", np.arange(10_000)))
    assert [path.name for path in directory.iterdir()] == [".seal", "complete.npy"]
    assert len(pickle.dumps(MemoryMappedArray(directory / "complete.npy"))) < 1000


@pytest.mark.parametrize(("resize", "width", "height"), [("pad", 8, 8), ("crop", 16, 16), ("stretch", 8, 16)])
def test_resize_mode_sets_the_shape_of_a_square_object(resize, width, height):
    pixels = np.full((64, 128), 200, np.uint8)
    pixels[16:48, 48:80] = 0
    decoded = Images(32, 32, 1, resize=resize).decode(pixels)[..., 0]
    assert ((decoded < 100).any(0).sum(), (decoded < 100).any(1).sum()) == (width, height)
    assert (decoded[[0, -1]] == 200).all()


def test_padding_matches_prediction_and_does_not_change_duplicate_detection():
    for path in write_images("photos", per_class=2).rglob("*.png"):
        Image.open(path).resize((48, 16)).save(path)
    padded, stretched = (setup_photos(image_size=16, resize=resize) for resize in (None, "stretch"))
    train = padded.raw_datasets["train"]
    assert np.array_equal(get_train_pixels(padded), list(map(train.inputs.decode, train.paths)))
    assert not np.array_equal(get_train_pixels(padded), get_train_pixels(stretched))
    assert np.array_equal(train.signatures, stretched.raw_datasets["train"].signatures)
