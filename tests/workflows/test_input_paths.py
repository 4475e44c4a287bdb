"""No command replaces one of its inputs, however the input's path is spelled."""

import shutil
import zipfile
from pathlib import Path
from typing import Annotated

import fsspec
import pytest
from helpers import TINY_TABLE_COMMAND, find_latest_file, get_cli_error, make_churn_rows, run_cli, write_csv

from zoo.config.classes import get_builtin_options
from zoo.config.overrides import build_overrides
from zoo.data import TabularDataModule
from zoo.storage.input_paths import InputPaths
from zoo.utils.options import INPUT_PATH
from zoo.workflows.input_paths import list_input_paths

TRAINING_FLAGS = "--data.train train.csv --data.target status --trainer.max_epochs 1"


class LookupDataModule(TabularDataModule):
    def __init__(self, lookup: Annotated[str | None, INPUT_PATH] = None, **options):
        super().__init__(**options)


def assert_output_is_rejected(command, output):
    with fsspec.open(str(output)) as file:
        expected = file.read()
    assert "would overwrite the input" in get_cli_error(f"{command} --output {output} --overwrite true")
    with fsspec.open(str(output)) as file:
        assert file.read() == expected


@pytest.fixture
def input_files():
    Path("pretrained").mkdir()
    Path("pretrained/weights.bin").write_text("weights")
    with zipfile.ZipFile("vectors.zip", "w") as archive:
        archive.writestr("vectors.txt", "word 0.5")


@pytest.mark.parametrize(
    ("flags", "output"),
    [
        ("--config bilstm --data.embeddings pretrained", "pretrained/weights.bin"),
        ("--config bilstm --data.embeddings vectors.zip/vectors.txt", "vectors.zip"),
        ("--config bilstm --model.init_from pretrained/*.bin", "pretrained/weights.bin"),
        ("--config resnet --model.backbone local-dir:pretrained", "pretrained/weights.bin"),
        (f"--model MLP --data {__name__}.LookupDataModule --data.lookup pretrained", "pretrained/weights.bin"),
    ],
)
def test_lr_find_does_not_overwrite_an_input(input_files, flags, output):
    assert_output_is_rejected(f"lr_find {flags}", output)


@pytest.mark.parametrize("value", ["pretrained", "pretrained/*.bin"])
def test_every_declared_input_path_is_protected_without_its_declaration(input_files, value):
    for name in get_builtin_options(INPUT_PATH):
        input_paths = InputPaths(list_input_paths(build_overrides(None, {name: value}, {})))
        assert input_paths.contains(Path("pretrained/weights.bin").resolve(), include_directories=True), name


def test_other_options_that_match_a_directory_are_not_inputs(input_files):
    settings = {"data.target": "pretrained", "data.label_separator": "/", "model.activation": "relu"}
    assert list_input_paths(build_overrides(None, settings, {})) == []


def test_checkpoint_urls_and_the_runs_of_ensemble_members_are_protected():
    write_csv("train.csv", make_churn_rows(100))
    run_cli(f"{TINY_TABLE_COMMAND} {TRAINING_FLAGS}")
    ckpt_path = find_latest_file()
    shutil.copyfile(ckpt_path, "copy.ckpt")
    url = "memory://input_paths/model.ckpt"
    with fsspec.open(url, "wb") as file:
        file.write(ckpt_path.read_bytes())
    assert_output_is_rejected(f"threshold --ckpt_path {url} --positive Churned", url)
    assert_output_is_rejected(f"ensemble {url} copy.ckpt", url)
    assert_output_is_rejected(f"ensemble {ckpt_path} copy.ckpt", ckpt_path.parents[1] / "config.yaml")


def test_crossval_does_not_write_through_a_symlink_to_its_input():
    write_csv("train.csv", make_churn_rows(60))
    expected = Path("train.csv").read_bytes()
    command = f"{TINY_TABLE_COMMAND.replace('fit', 'crossval')} {TRAINING_FLAGS} --folds 2 --overwrite true"
    run_cli(command)
    predictions_path = find_latest_file("predictions.csv")
    predictions_path.unlink()
    predictions_path.symlink_to(Path("train.csv").resolve())
    assert "would overwrite the input" in get_cli_error(command)
    assert Path("train.csv").read_bytes() == expected
