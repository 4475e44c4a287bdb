"""No output replaces an input or another command's file, and no message contains terminal escape sequences."""

import io
import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import (
    TINY_TABLE_COMMAND,
    find_latest_file,
    get_cli_error,
    make_churn_rows,
    run_cli,
    write_csv,
    write_images,
)

import zoo
from zoo import ZooError
from zoo.storage.remote_outputs import create_output_target
from zoo.utils import log
from zoo.utils.console import ConsoleHandler, ProgressReporter

FIT_COMMAND = f"{TINY_TABLE_COMMAND} --data.target status --trainer.max_epochs 1"
WRITE_AND_WAIT = """
from zoo.storage.remote_outputs import create_output_target
with create_output_target("out", False, []).stage_directory(remove_obsolete=True) as directory:
    with create_output_target("report.csv", False, []).stage_file() as file:
        file.write_text("partial")
        (directory / "model.onnx").write_text("partial")
        print(flush=True)
        input()
"""


def write_file(path, inputs=(), overwrite=True):
    with create_output_target(path, overwrite, inputs).stage_file() as temporary:
        temporary.write_text("output")


def write_export(path, names, inputs=()):
    with create_output_target(path, False, inputs).stage_directory(remove_obsolete=True) as directory:
        for name in names:
            (directory / name).write_text(name)


def test_every_alias_of_an_input_is_rejected(monkeypatch):
    Path("data/nested").mkdir(parents=True)
    Path("data/train.csv").write_text("input")
    Path("symlink.csv").symlink_to("data/train.csv")
    Path("shortcut").symlink_to("data/nested")
    os.link("data/train.csv", "hardlink.csv")
    Path("linked").mkdir()
    Path("linked/part.csv").symlink_to("../data/train.csv")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    aliases = (
        *("missing/../data/train.csv", "shortcut/../train.csv", "missing/../symlink.csv"),
        *("hardlink.csv", "~/data/train.csv", f"local://{Path.cwd()}/data/train.csv"),
    )
    for input_name in ("data/train.csv", "~/data/*.csv", "data", "linked", "symlink.csv"):
        for alias in aliases:
            with pytest.raises(ZooError, match="`output`"):
                write_file(alias, [input_name])
    assert Path("data/train.csv").read_text() == "input" and not Path("missing").exists()


def test_a_missing_directory_does_not_hide_an_existing_file():
    Path("notes.csv").write_text("notes")
    with pytest.raises(ZooError, match="overwrite=true"):
        write_file("missing/../notes.csv", overwrite=False)
    os.mkfifo("pipe.csv")
    with pytest.raises(ZooError, match="`output`"):
        write_file("pipe.csv")


def test_a_new_file_is_rejected_only_if_it_would_be_read_as_data():
    Path("parts").mkdir()
    write_csv("parts/0.csv", make_churn_rows(5))
    write_images("photos", 2)
    write_file("memory://remote_parts/0.csv")
    for path, input_name in (
        ("parts/new.jsonl", "parts"),
        ("parts/sub/new.csv", "parts"),
        ("parts/new.csv", "parts/*.csv"),
        ("memory://remote_parts/new.csv", "memory://remote_parts/"),
        ("photos/red/plot.png", "photos"),
        ("memory://parts [1]/new.csv", "memory:///parts [1]/*.csv"),
    ):
        with pytest.raises(ZooError, match="`output`"):
            write_file(path, [input_name])
    for path, input_name in (("photos/new.csv", "photos"), ("parts/new.jsonl", "parts/*.csv")) * 2:
        write_file(path, [input_name], overwrite=False)


@pytest.mark.parametrize("directory", ["out", "memory://exports"])
def test_an_export_removes_only_unchanged_files_of_the_previous_export(directory):
    from fsspec.core import url_to_fs

    filesystem, path = url_to_fs(directory)
    write_export(directory, ["model.pt2", "edited.txt", "weights.bin", "README.md"])
    write_file(f"{directory}/predictions.csv")
    filesystem.pipe(f"{path}/edited.txt", b"edited by the user")
    write_export(directory, ["model.onnx", "README.md"], [f"{directory}/weights.bin"])
    names = {Path(name).name for name in filesystem.find(path)}
    filesystem.rm(path, recursive=True)
    assert names == {"model.onnx", "README.md", "predictions.csv", "edited.txt", "weights.bin"}


def test_staging_directories_are_removed_only_after_their_process_has_ended():
    def list_staging_directories():
        return {path for path in Path().rglob(".*") if path.name != ".state"}

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITE_AND_WAIT], **pipes) as writer:
        writer.stdout.readline()
        live_paths = list_staging_directories()
        write_export("out", ["README.md"])
        write_file("other.csv")
        assert len(live_paths) == 2 and list_staging_directories() == live_paths
        writer.send_signal(signal.SIGKILL)
    Path("out/README.md").unlink()
    assert not create_output_target("out", False, []).has_foreign_files("preprocessing.json")
    Path(".zoo-settings").mkdir()
    Path(".zoo-settings/notes.txt").touch()
    write_export("out", ["README.md"])
    write_file("other.csv")
    assert list_staging_directories() == {Path(".zoo-settings")}


@pytest.mark.slow
def test_commands_keep_their_inputs_and_each_others_outputs():
    write_csv("train.csv", make_churn_rows(200))
    run_cli(f"{FIT_COMMAND} --data.train train.csv")
    run_cli("export --ckpt_path best.ckpt --format safetensors --output deploy")
    run_cli("threshold --ckpt_path best.ckpt --positive Churned --output deploy/tuned.ckpt")
    run_cli("export --ckpt_path deploy/tuned.ckpt --format pt2 --output deploy")
    assert Path("deploy/tuned.ckpt").is_file() and not Path("deploy/model.safetensors").exists()

    Path("options.yaml").write_text("seed_everything: 0")
    Path("vectors.txt").write_text("word 0.5")
    predict = "predict --ckpt_path best.ckpt --input train.csv"
    threshold = "threshold --ckpt_path deploy/tuned.ckpt --positive Churned"
    for command, path in (
        (predict, "out/../train.csv"),
        (threshold, "out/../deploy/tuned.ckpt"),
        (f"{threshold} --config options.yaml", "options.yaml"),
        ("lr_find --config tabular --config options.yaml", "options.yaml"),
        ("lr_find --config bilstm --data.embeddings vectors.txt", "vectors.txt"),
    ):
        expected = Path(path).resolve().read_bytes()
        assert "--output" in get_cli_error(f"{command} --output {path} --overwrite true")
        assert Path(path).resolve().read_bytes() == expected


def test_each_dataset_has_its_own_report():
    frames = [pd.DataFrame(make_churn_rows(20 + seed, seed)) for seed in range(3)]
    write_csv("train.csv", make_churn_rows(100, seed=9))
    settings = {"model.hidden": [8], "trainer.max_epochs": 1, "trainer.logger": False}
    frames[0].to_csv("val.csv", index=False)
    data = {"train": "train.csv", "val": "val.csv", "test": frames[0], "target": "status"}
    run = zoo.fit("tabular", settings=settings, quiet=True, **data)
    for index in (1, 2):
        Path(f"site{index}").mkdir()
        frames[index].to_csv(f"site{index}/val.csv", index=False)
    results = [run.test(), run.validate("val.csv"), run.test(frames[1]), run.test(frames[2])]
    results += [run.validate("site1/val.csv"), run.validate("site2/val.csv")]
    directories = [result.folder for result in results]
    assert directories[:2] == [run.folder / "test", run.folder / "validate"]
    assert {path.parent for path in directories} == {find_latest_file().absolute().parent.parent}
    stored = [json.loads((path / "metrics.json").read_text()) for path in directories]
    assert [metrics["samples"] for metrics in stored] == [20, 20, 21, 22, 21, 22]
    assert run.test(frames[1].copy()).folder == directories[2]


def test_control_characters_are_escaped_in_every_message(caplog):
    label, escaped = "a\x1b[2J\x9b\u202e\x07", r"a\x1b[2J\x9b\u202e\x07"
    rows = [row | {"status": row["status"].replace("Stayed", label)} for row in make_churn_rows(60)]
    write_csv("train.csv", rows)
    assert escaped in (output := run_cli(f"{FIT_COMMAND} --data.train train.csv")) and "\x1b" not in output
    assert escaped in get_cli_error("threshold --ckpt_path best.ckpt --positive unknown")
    with caplog.at_level(logging.INFO, "zoo"):
        log.log_warning("Check", f"{label}\nforged line, Größe")
    assert caplog.messages == [rf"Check: {escaped}\nforged line, Größe"]


def test_control_characters_are_escaped_in_progress_bars(monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.StringIO())
    terminal.isatty = lambda: True
    with log.redirect_logs(ConsoleHandler()), ProgressReporter("Reading", 2) as progress:
        progress.update(1, "\x1b]0;title\x07")
        assert progress.bar.tasks[0].description == r"\x1b]0;title\x07"
