"""`zoo predict` and `TrainedModel.predict`: output formats, input types, batching and trainer settings."""

from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from helpers import (
    approx_row,
    find_latest_file,
    fit_once,
    get_cli_error,
    get_predictions,
    read_csv,
    run_cli,
    run_cli_subprocess,
    write_images,
)
from PIL import Image

import zoo
from zoo.inference.prediction_loop import PredictionLoop
from zoo.inference.writers import escape_formula
from zoo.preprocessing import PredictionOptions, RaggedArray
from zoo.preprocessing.features import images


@pytest.fixture
def image_run():
    write_images("photos", classes=["=1+1", "-1", "red"])
    fit_once("--config mlp --data ImageFolderDataModule --data.train photos --trainer.max_epochs 2")


def test_loop_batches_sequences_by_length_and_restores_their_order():
    tokens = RaggedArray.from_lengths(np.ones(26, np.int64), np.array([7, 9, 1, 6, 3]))
    batch_shapes = []

    def count_tokens(arrays, rows):
        batch_shapes.append(arrays["tokens"][rows].shape)
        return arrays["tokens"][rows].sum(1)

    loop = PredictionLoop(None, PredictionOptions(), count_tokens, batch_size=3)
    assert loop.compute_outputs({"tokens": tokens}, np.arange(1, 5)).tolist() == [9, 1, 6, 3]
    assert batch_shapes == [(2, 3), (2, 9)]


def test_all_formats_have_the_same_rows_and_csv_escapes_formulas(image_run):
    rows = get_predictions("photos")
    for name in ("out.csv", "out.parquet"):
        run_cli(f"predict --ckpt_path best.ckpt --input photos --output {name}")
    assert pyarrow.parquet.read_table("out.parquet").to_pylist() == rows
    csv_predictions = [row["prediction"] for row in read_csv("out.csv")]
    assert csv_predictions == [row["prediction"].replace("=", "'=") for row in rows]
    assert "'=1+1" in csv_predictions
    assert [escape_formula(text) for text in ("-1", "-1+A1", "@a")] == ["-1", "'-1+A1", "'@a"]


def test_chunk_size_and_batch_size_do_not_change_predictions(image_run, monkeypatch):
    expected = [pytest.approx(row, abs=1e-5) for row in get_predictions("photos")]
    monkeypatch.setattr(images, "CHUNK_BYTES", 5 * 16 * 16 * 3)
    assert get_predictions("photos", "--data.batch_size 2") == expected


def test_predict_accepts_paths_images_and_arrays(image_run):
    model = zoo.load(find_latest_file())
    path = "photos/red/00.png"
    (expected,) = model.predict([Path(path)])
    assert expected.pop("path") == path
    array = np.asarray(Image.open(path))
    for inputs in (Image.open(path), array, array[None], [array]):
        assert model.predict(inputs) == [expected]
    assert model.predict([]) == []


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_trainer_precision_applies_to_predictions_but_not_to_explanations(image_run, precision):
    expected = get_predictions("photos/red", "--explain true")
    actual = get_predictions("photos/red", f"--explain true --trainer.precision {precision}")
    assert actual != expected
    assert actual == [pytest.approx(row, abs=0.05) for row in expected]  # compares strings exactly


@pytest.mark.slow
def test_predict_launches_its_own_processes(image_run):
    flags = "--trainer.devices 2 --trainer.accelerator cpu --data.batch_size 5"
    result = run_cli_subprocess(f"predict --ckpt_path best.ckpt --input photos --output out.parquet {flags}")
    assert (result.returncode, result.stdout.count("Saved")) == (0, 1)
    assert pyarrow.parquet.read_table("out.parquet").to_pylist() == list(map(approx_row, get_predictions("photos")))


@pytest.mark.parametrize(
    ("flags", "expected_in_message"),
    [
        ("", "--input"),
        ("--input absent_directory", "absent_directory"),
        ("--input photos --output out.xls", "--output out.xls"),
        ("--input photos --threshold 0.3", "--threshold"),
    ],
)
def test_invalid_argument_is_named_and_keeps_the_existing_output(image_run, flags, expected_in_message):
    Path("out.csv").write_text("earlier")
    message = get_cli_error(f"predict --ckpt_path best.ckpt --output out.csv --overwrite true {flags}")
    assert expected_in_message in message
    assert Path("out.csv").read_text() == "earlier" and not list(Path().glob(".zoo-*"))
