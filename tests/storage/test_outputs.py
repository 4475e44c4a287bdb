"""Commands replace only files that zoo wrote, atomically, and find their cached data and runs."""

import json
import os
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import (
    find_latest_file,
    fit_table,
    get_cli_error,
    get_predictions,
    get_scores,
    load_latest_checkpoint,
    make_house_rows,
    parse_suggested_flags,
    run_cli,
    run_cli_subprocess,
    setup_data_module,
    write_csv,
    write_images,
)

from zoo.artifacts import run_directories
from zoo.data import TabularDataModule
from zoo.deploy import export_directory
from zoo.readers import file_discovery

PREDICT_COMMAND = "predict --ckpt_path best.ckpt --input new.csv"
EXPORT_COMMAND = "export --ckpt_path best.ckpt --format pt2 --output out"


@pytest.fixture
def trained_run():
    write_csv("new.csv", make_house_rows(9, seed=1))
    fit_table(make_house_rows(), "--data.exclude price", name="train.csv", target="band")


def read_all_files(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("output", ["train.csv", "runs/../new.csv", "link.csv"])
def test_the_input_and_the_training_data_are_never_replaced(trained_run, output):
    Path("link.csv").symlink_to("train.csv")
    original_files = read_all_files()
    assert "--output" in get_cli_error(f"{PREDICT_COMMAND} --output {output} --overwrite true")
    assert read_all_files() == original_files


@pytest.mark.parametrize(
    ("command", "path"),
    [
        (f"{PREDICT_COMMAND} --output user.csv", "user.csv"),
        ("test --ckpt_path best.ckpt --output .", "metrics.json"),
        ("lr_find --config tabular --steps 10 --output user.png", "user.png"),
    ],
)
def test_overwrite_is_required_only_for_files_that_zoo_did_not_write(trained_run, command, path):
    Path(path).write_text("user content")
    message = get_cli_error(command)
    assert Path(path).read_text() == "user content" and not Path("report.html").exists()
    run_cli(f"{command} {parse_suggested_flags(message)[0]}")
    shutil.rmtree("cache")
    run_cli(command)
    with open(path, "ab") as file:
        file.write(b"my notes")
    assert "--overwrite" in get_cli_error(command)


def test_export_rejects_a_user_directory_with_the_same_file_names(trained_run):
    Path("out").mkdir()
    Path("out/preprocessing.json").write_text("{}")
    Path("out/README.md").write_text("user content")
    original_files = read_all_files("out")
    assert re.search(r"\bout\b", get_cli_error(EXPORT_COMMAND)) and read_all_files("out") == original_files


@pytest.mark.slow
def test_export_is_replaced_atomically(trained_run, monkeypatch):
    run_cli(EXPORT_COMMAND.replace("pt2", "safetensors"))
    Path("out/notes.txt").write_text("user content")
    original_files, rename = read_all_files("out"), Path.rename
    fit_table(None, name="train.csv", target="garden")

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    def rename_or_fail(path, target):
        return raise_disk_full() if path.parent.name == "new" and path.name == "README.md" else rename(path, target)

    for patched, name, failure in (
        (export_directory, "write_runtime", raise_disk_full),
        (Path, "rename", rename_or_fail),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(patched, name, failure)
            assert "No space left" in get_cli_error(EXPORT_COMMAND) and read_all_files("out") == original_files
    run_cli(EXPORT_COMMAND)
    assert Path("out/notes.txt").read_text() == "user content" and not Path("out/model.safetensors").exists()
    assert json.loads(Path("out/preprocessing.json").read_text())["target"]["names"] == ["no", "yes"]


def test_scores_record_the_data_checkpoint_and_options(trained_run):
    assert get_scores().items() >= {"data": "train.csv", "part": "test", "checkpoint": str(find_latest_file())}.items()
    assert get_scores("--data.test new.csv --threshold 0.2").items() >= {"data": "new.csv", "threshold": 0.2}.items()
    page = Path("scores/report.html").read_text(encoding="utf-8")
    assert "TabularEnsemble on new.csv" in page and "threshold 0.2" in page


def zero_file(path):
    path.write_bytes(bytes(path.stat().st_size))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize("model_flags", ["mlp", "tabular", "bilstm"], indirect=True)
def test_a_corrupt_cache_is_rebuilt(model_flags):
    run_cli(f"fit {model_flags} --trainer.max_epochs 1")
    expected = load_latest_checkpoint()["state_dict"]
    for damage_file in (zero_file, truncate_file, Path.unlink):
        paths = list(Path("cache/zoo").glob("*/*/[!.]*"))
        assert paths
        for path in paths:
            damage_file(path)
        run_cli(f"fit {model_flags} --trainer.max_epochs 1")
        assert all(weight.equal(expected[name]) for name, weight in load_latest_checkpoint()["state_dict"].items())


def test_data_frames_keep_their_own_cache_entries():
    frames = [pd.DataFrame(make_house_rows(seed=seed)) for seed in range(12)]
    modules = [
        setup_data_module(TabularDataModule, train, val=val, target="price")
        for train, val in zip(frames[::2], frames[1::2], strict=True)
    ]
    assert all(
        array.path.is_file()
        for data in modules
        for dataset in data.datasets.values()
        for array in dataset.inputs.values()
    )


def test_scoring_does_not_parse_the_training_file_again(trained_run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("zoo.readers.table_reader.read_delimited_chunks", None)
        cached_scores = get_scores()
    shutil.rmtree("cache")
    assert get_scores() == cached_scores
    write_csv("train.csv", make_house_rows(seed=5))
    assert "train.csv" in get_cli_error("test --ckpt_path best.ckpt")


def test_checkpoint_name_resolves_to_the_latest_finished_run(trained_run):
    fit_table(None, "--trainer.default_root_dir other", name="train.csv", target="garden")
    assert "other/tabular/version_0" in run_cli(PREDICT_COMMAND)
    assert "runs/tabular/version_0" in run_cli(f"{PREDICT_COMMAND} --trainer.default_root_dir runs")


def test_checkpoint_name_is_ambiguous_among_concurrent_runs(trained_run):
    with run_directories.track_run(Path("runs/tabular/version_0")):
        fit_table(None, name="train.csv", target="garden")
        error_during_run = get_cli_error(PREDICT_COMMAND)
    for message in (error_during_run, get_cli_error(PREDICT_COMMAND)):
        assert all(f"runs/tabular/version_{n}/checkpoints/best.ckpt" in message for n in (0, 1))
    fit_table(None, name="train.csv", target="garden")
    assert "version_2" in run_cli(PREDICT_COMMAND)


def test_a_path_may_contain_class_path():
    write_images("class_path")
    run_cli("fit --config mlp --data.train class_path --trainer.max_epochs 1")
    assert get_scores()["samples"] == 4 and len(get_predictions("class_path")) == 36


def test_the_order_of_files_is_the_same_with_windows_separators(monkeypatch):
    for name in ("a/1.png", "a1/1.png", "aB/1.png"):
        Path(name).parent.mkdir()
        Path(name).touch()
    expected = [path.as_posix() for path in file_discovery.list_visible_files(Path())]
    scandir = os.scandir

    class WindowsDirEntry:
        def __init__(self, entry):
            self.name, self.path, self.is_dir = (entry.name, entry.path.replace("/", "\\"), entry.is_dir)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: map(WindowsDirEntry, list(scandir(path.replace("\\", "/")))))
        patch.setattr(os, "sep", "\\")
        paths = file_discovery.list_visible_files(Path())
    assert [str(path)[2:].replace("\\", "/") for path in paths] == expected == ["a/1.png", "a1/1.png", "aB/1.png"]


@pytest.mark.slow
def test_configs_are_utf_8_in_any_locale():
    Path("user.yaml").write_text("data: {init_args: {target: Größe}}", encoding="utf-8")
    environment = os.environ | {
        "LC_ALL": "C",
        "PYTHONUTF8": "0",
        "PYTHONCOERCECLOCALE": "0",
        "PYTHONIOENCODING": "utf-8",
    }
    result = run_cli_subprocess(
        "fit --config tabular --config user.yaml --print_config", env=environment, encoding="utf-8"
    )
    assert "target: Größe" in result.stdout
