"""Checkpoints and run directories that releases wrote. Never edit them: a new format adds a new directory."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import REPO_ROOT, approx_row, get_predictions, get_scores, load_latest_checkpoint, run_cli, write_csv
from PIL import Image

import zoo
from zoo.artifacts.checkpoints import read_checkpoint
from zoo.artifacts.migrations import FORMAT_VERSION, STEPS

STORED_DIRECTORY = REPO_ROOT / "tests" / "stored"
CHECKPOINTS = sorted(STORED_DIRECTORY.glob("format_*/*.ckpt"))
UNSTORED_DATA_RECIPES = ("multimodal", "seq2seq_finetune")
RESUMABLE_CHECKPOINTS = [path for path in CHECKPOINTS if path.stem not in UNSTORED_DATA_RECIPES]
RUNS = json.loads((STORED_DIRECTORY / "runs_3" / "expected.json").read_text())
KEYED_BY_DATA = {"kinds", "categories", "formats", "missing_fractions", "stopping_losses"}


def get_test_id(path):
    return f"{path.parent.name}/{path.stem}"


def read_expected(path):
    return json.loads(path.with_suffix(".json").read_text())


def create_run_directory(path):
    """Recreate the run of a checkpoint, which holds its config.yaml. Return the raw checkpoint and the directory."""
    run_directory = Path("runs", path.stem, "version_0")
    (run_directory / "checkpoints").mkdir(parents=True)
    for name in ("best.ckpt", "last.ckpt"):
        shutil.copy(path, run_directory / "checkpoints" / name)
    checkpoint = torch.load(path, weights_only=True)
    (run_directory / "config.yaml").write_text(yaml.safe_dump(checkpoint["zoo"]["config"]))
    return checkpoint, run_directory


def write_inputs(inputs):
    """Write rows, texts or images to files, and return the value for --input."""
    if isinstance(inputs[0], dict):
        return write_csv("new.csv", inputs)
    if isinstance(inputs[0], str):
        Path("new.txt").write_text("\n".join(inputs) + "\n")
        return "new.txt"
    Path("new").mkdir()
    for index, pixels in enumerate(inputs):
        Image.fromarray(np.array(pixels, np.uint8)).save(f"new/{index}.png")
    return "new"


def assert_rows_match(actual, expected):
    without_paths = [{name: value for name, value in row.items() if name != "path"} for row in actual]
    assert without_paths == list(map(approx_row, expected))


def get_key_paths(value, prefix=""):
    """Return the dotted path of every key in a nested dictionary, without column names and epochs."""
    if not isinstance(value, dict):
        return set()
    nested = (get_key_paths(item, f"{prefix}{key}.") for key, item in value.items() if key not in KEYED_BY_DATA)
    return {f"{prefix}{key}" for key in value}.union(*nested)


@pytest.mark.parametrize("path", CHECKPOINTS, ids=get_test_id)
def test_a_checkpoint_predicts_as_it_did(path):
    expected = read_expected(path)
    inputs = [np.array(item, np.uint8) if isinstance(item, list) else item for item in expected["inputs"]]
    assert zoo.load(path).predict(inputs) == list(map(approx_row, expected["rows"]))


@pytest.mark.parametrize("path", RESUMABLE_CHECKPOINTS, ids=get_test_id)
def test_a_run_predicts_scores_and_resumes(path):
    (stored, run_directory), expected = create_run_directory(path), read_expected(path)
    assert_rows_match(get_predictions(write_inputs(expected["inputs"])), expected["rows"])
    assert get_scores("--beam_size 1 --trainer.limit_test_batches 1")["samples"] >= 8
    step_count = stored["global_step"] + 2
    limits = f"--trainer.max_epochs 2 --trainer.max_steps {step_count} --trainer.limit_val_batches 1"
    run_cli(f"fit --ckpt_path last.ckpt --config {run_directory}/config.yaml {limits}")
    resumed = load_latest_checkpoint()
    assert (resumed["global_step"], resumed["zoo"]["format"]) == (step_count, FORMAT_VERSION)
    assert not run_directory.with_name("version_1").exists()
    if stored["zoo"]["format"] == FORMAT_VERSION:  # other keys would need a new format and a migration
        for checkpoint in (stored, resumed):
            del checkpoint["loops"], checkpoint["zoo"]["config"]["trainer"]  # Lightning's own
        assert get_key_paths(resumed) == get_key_paths(stored)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format_1/tabular", "format_1/resnet", "format_2/bilstm", "format_3/tabular"])
def test_a_migrated_checkpoint_exports(name):
    assert "Checked" in run_cli(f"export --ckpt_path {STORED_DIRECTORY / name}.ckpt --format pt2 --output exported")


@pytest.mark.parametrize("name", ["format_1/vit", "format_2/vit", "format_2/tabular"])
def test_a_run_config_builds_the_same_network(name):
    path = STORED_DIRECTORY / f"{name}.ckpt"
    stored, run_directory = create_run_directory(path)
    run_cli(f"fit --config {run_directory}/config.yaml --trainer.max_steps 1")
    stored_shapes, new_shapes = (
        {key: weight.shape for key, weight in checkpoint["state_dict"].items()}
        for checkpoint in (stored, load_latest_checkpoint())
    )
    assert new_shapes == stored_shapes
    model = getattr(zoo.models, stored["zoo"]["model"].rpartition(".")[2]).load_from_checkpoint(path)
    torch.testing.assert_close(dict(model.state_dict()), dict(stored["state_dict"]))


@pytest.mark.parametrize("path", sorted(STORED_DIRECTORY.glob("readings/*.ckpt")), ids=get_test_id)
def test_a_checkpoint_parses_its_files_as_it_did(path):
    """The files have thousands separators, percentages, two-digit years, lists, merged cells, totals and dtypes."""
    expected = read_expected(path)
    shutil.copy(path.with_name(expected["data"]), ".")
    stored, _ = create_run_directory(path)
    assert get_scores()["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert_rows_match(get_predictions(expected["data"])[:12], expected["rows"])
    run_cli("fit --ckpt_path last.ckpt --trainer.max_epochs 2")
    assert load_latest_checkpoint()["global_step"] > stored["global_step"]


@pytest.mark.parametrize("path", RUNS)
def test_a_format_3_run_directory_predicts_scores_and_resumes(path):
    shutil.copytree(STORED_DIRECTORY / "runs_3", ".", dirs_exist_ok=True)
    expected, last_path = RUNS[path], Path(path).with_name("last.ckpt")
    scores = get_scores(checkpoint=path)
    assert {name: scores[name] for name in expected["scores"]} == approx_row(expected["scores"])
    if "rows" in expected:
        assert_rows_match(zoo.load(path).predict(expected["inputs"], **expected["options"]), expected["rows"])
    if last_path.is_file():
        before = torch.load(last_path, weights_only=True)
        run_cli(f"fit --ckpt_path {last_path} --config {last_path.parents[1]}/config.yaml --trainer.max_epochs 3")
        after = torch.load(last_path, weights_only=True)
        assert after["global_step"] > before["global_step"]
        assert after["zoo"]["format"] == FORMAT_VERSION
        assert after["callbacks"].keys() >= before["callbacks"].keys()


def test_there_is_one_migration_from_each_earlier_format():
    assert list(STEPS) == list(range(1, FORMAT_VERSION))


def test_a_migration_keeps_the_leakage_hashes():
    path = STORED_DIRECTORY / "runs_3/runs/tiny_cnn/version_0/checkpoints/best.ckpt"
    stored, migrated = torch.load(path, weights_only=True)["zoo"], read_checkpoint(path)["zoo"]
    assert (stored["format"], migrated["format"]) == (3, FORMAT_VERSION)
    for old_key, new_key in (("trained_on", "train_keys"), ("signatures", "signatures")):
        assert len(stored["split"][old_key])
        assert torch.equal(migrated["split"][new_key], stored["split"][old_key])


def test_a_migration_keeps_each_weight_with_its_optimizer_state():
    """Renaming swaps the alphabetical order of the two directions of the LSTM, whose shapes are equal."""

    def get_states_by_weight(checkpoint):
        (optimizer,) = checkpoint["optimizer_states"]
        return {
            checkpoint["state_dict"][f"network.{name}"].numpy().tobytes(): optimizer["state"][index]["exp_avg"].tolist()
            for group in optimizer["param_groups"]
            for name, index in zip(sorted(group["param_names"]), group["params"], strict=True)
        }

    path = STORED_DIRECTORY / "format_3/bilstm.ckpt"
    assert get_states_by_weight(read_checkpoint(path)) == get_states_by_weight(torch.load(path, weights_only=True))


def test_the_current_format_has_a_checkpoint_of_each_model():
    models = {zoo.load(path).name for path in STORED_DIRECTORY.glob(f"format_{FORMAT_VERSION}/*.ckpt")}
    assert models == set(zoo.models.__all__) - {"ZooModule", "CustomModel"}  # whose network is the user's code
