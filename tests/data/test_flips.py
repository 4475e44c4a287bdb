"""The decision to flip training images, and test-time augmentation."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import get_cli_error, get_predictions, run_cli, run_exported_script, write_images
from PIL import Image, ImageDraw, ImageFont

import zoo
from zoo.data import ImageFolderDataModule, MNISTDataModule
from zoo.data.augmentation.flip_invariance import are_flips_label_preserving
from zoo.networks.view_averaging import ViewAveraging
from zoo.preprocessing import Images


def draw_letters(letters, count=120):
    """Return noisy images of `letters` at random positions, their class indices and their x coordinates."""
    rng, font = np.random.default_rng(0), ImageFont.load_default(16)
    labels, positions = np.arange(count) % len(letters), rng.integers(9, 16, (count, 2))
    images = [Image.fromarray(rng.integers(60, size=(24, 24), dtype=np.uint8)) for _ in labels]
    for image, label, position in zip(images, labels, positions, strict=True):
        ImageDraw.Draw(image).text(position.tolist(), letters[label], 255, font, "mm")
    return np.stack(images)[..., None], labels, positions[:, 0]


@pytest.mark.parametrize(("letters", "expected"), [("OXTH", True), ("OXbd", False)])
def test_auto_flips_only_if_no_class_mirrors_another(letters, expected):
    pixels, labels, _ = draw_letters(letters)
    data = ImageFolderDataModule((pixels, labels), augment="auto", max_shift=0)
    data.setup("fit")
    batch, train = next(iter(data.train_dataloader())), data.datasets["train"]
    is_flipped = (batch.inputs["pixels"].numpy() != pixels[train.row_indices[batch.indices]]).any()
    assert data.data_spec.inputs.uses_flips == is_flipped == expected


def test_clothes_are_flipped():
    data = MNISTDataModule(augment="auto")
    data.setup("fit")
    assert data.data_spec.inputs.uses_flips


def test_a_horizontal_position_or_an_unpredictable_target_is_not_flipped():
    pixels, labels, positions = draw_letters("OX")
    rows = np.arange(len(pixels))
    assert are_flips_label_preserving(pixels, rows, labels.astype(np.float32))
    for targets in (positions.astype(np.float32), np.random.default_rng(0).permutation(labels), 0 * labels):
        assert not are_flips_label_preserving(pixels, rows, targets)


@pytest.mark.parametrize("uses_flips", [False, True])
def test_shift_mode_averages_the_views_only_in_evaluation(uses_flips):
    layer = ViewAveraging(Images(1, 3, 1, uses_flips=uses_flips), "shift")
    pixels = torch.tensor([0.0, 3, 6]).view(1, 1, 3, 1)
    assert layer(torch.flatten, pixels).tolist() == [0, 3, 6]
    views = [[0, 3, 6], [3, 6, 6], *([[6, 3, 0], [6, 6, 3]] if uses_flips else [[0, 0, 3]])]
    assert layer.eval()(torch.flatten, pixels).tolist() == pytest.approx(np.mean(views, 0).tolist())


@pytest.mark.parametrize("recipe", ["tiny_cnn", "vit", "vit_finetune"], indirect=True)
def test_auto_tta_gives_a_mirror_image_the_same_prediction(recipe, image_flags):
    run_cli(f"fit {recipe} {image_flags} --model.tta auto --data.augment flip --trainer.max_steps 1")
    network = zoo.load(next(Path("runs").rglob("best.ckpt"))).network
    pixels = torch.randint(256, (4, 16, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert network(pixels).equal(network(pixels.flip(2)))


@pytest.mark.slow
def test_an_export_pads_and_averages_views_as_predict_does(image_flags):
    run_cli(f"fit --config tiny_cnn {image_flags} --model.tta shift --data.augment flip --trainer.max_steps 2")
    run_cli("export --ckpt_path best.ckpt --format onnx --output exported")
    for path in write_images("wide", per_class=1, noise=120).rglob("*.png"):
        Image.open(path).resize((40, 16)).save(path)
    actual, expected = run_exported_script("exported", "wide"), get_predictions("wide")
    assert [row["confidence"] for row in actual] == pytest.approx([row["confidence"] for row in expected], abs=1e-4)


@pytest.mark.parametrize("option", ["cutmix -1", "erasing 2", "crop_scale -0.5"])
def test_an_augmentation_option_out_of_range_is_rejected(option):
    assert f"--data.{option.split()[0]} must be" in get_cli_error(f"fit --config tiny_cnn --data.{option}")
