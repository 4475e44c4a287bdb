"""`crossval` and `tune` reuse stored results only for the same inputs, also in format 3."""

import gzip
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from fake_hub import cache_repository, write_timm_repository
from helpers import (
    REPO_ROOT,
    find_latest_file,
    load_latest_checkpoint,
    make_churn_rows,
    make_review_rows,
    read_csv,
    run_cli,
    write_csv,
)
from lightning.pytorch.callbacks import EMAWeightAveraging

from zoo import load, tune
from zoo.config.resolver import ResolvedConfig
from zoo.data import TabularDataModule
from zoo.workflows.experiments.user_code import find_user_code

TINY = "--config tabular --model.hidden [4] --model.members 2 --trainer.logger false --model.trees 0 --model.kernel_centers 0"
TABLE = f"{TINY} --data.train t.csv --data.target status --trainer.max_epochs 1"
COMMANDS = ["crossval --folds 2", "tune --trials 1"]
# The commands that wrote tests/stored/searches with zoo 0.3.0, on the penguins sample.
STORED_CROSSVAL = f"crossval {TINY} --trainer.max_epochs 2 --folds 2"
STORED_TUNE = f"tune {TINY} --trainer.max_epochs 2 --search.model.hidden [[4],[6]] --trials 4"
USER_MODEL = """
from user_layers import get_width
from zoo.models import TabularEnsemble

class UserModel(TabularEnsemble):
    pass
"""


def is_recomputed(command):
    return bool(re.search(r"^(Plan|Trial \d)", run_cli(command), re.MULTILINE))


def list_result_directories():
    return sorted(path.name for path in Path("runs").glob("*/*_????????"))


@pytest.mark.parametrize("command", COMMANDS)
def test_changed_groups_or_validation_data_are_recomputed(command):
    def write_groups(modulus):
        write_csv("t.csv", [row | {"shop": index % modulus} for index, row in enumerate(make_churn_rows(60))])

    command = f"{command} {TABLE} --data.group shop --data.val val.csv"
    write_groups(12)
    write_csv("val.csv", make_churn_rows(20, seed=1))
    assert is_recomputed(command)
    write_groups(12)
    assert not is_recomputed(command)
    write_groups(15)
    assert is_recomputed(command)
    if command.startswith("crossval"):
        folds = [row["fold"] for row in read_csv(find_latest_file("predictions.csv"))]
        assert folds[:45] == folds[15:]
    write_csv("val.csv", make_churn_rows(20, seed=2))
    assert is_recomputed(command)


def test_changed_times_and_test_data_start_a_new_search():
    def write_times(sign):
        write_csv("t.csv", [row | {"day": sign * index} for index, row in enumerate(make_churn_rows(60))])

    command = f"tune --trials 1 {TABLE} --data.time day --data.test test.csv"
    for sign, seed in ((1, 1), (-1, 1), (-1, 2)):
        write_times(sign)
        write_csv("test.csv", [row | {"day": 99} for row in make_churn_rows(20, seed)])
        assert is_recomputed(command)


@pytest.mark.parametrize("command", COMMANDS)
def test_changed_initial_weights_are_recomputed(command):
    write_csv("t.csv", make_churn_rows(60, seed=1))
    for seed in (0, 1):
        run_cli(f"fit {TABLE} --seed_everything {seed}")
        shutil.copy(find_latest_file(), f"{seed}.ckpt")
    write_csv("t.csv", [row | {"months": row["months"] + 0.05} for row in make_churn_rows(60)])
    outcomes = []
    for seed in (0, 0, 1):
        shutil.copy(f"{seed}.ckpt", "start.ckpt")
        outcomes.append(is_recomputed(f"{command} {TABLE} --model.init_from start.ckpt"))
    assert outcomes == [True, False, True]


def test_changed_embeddings_or_letter_case_start_a_new_search(bilstm_flags):
    command = f"tune --trials 1 {bilstm_flags} --data.embeddings vectors.txt --trainer.max_epochs 1"
    for vector in ("0 1", "1 0"):
        Path("vectors.txt").write_text(f"film {vector}\nbook 1 1\n")
        assert is_recomputed(command)
    write_csv("reviews.csv", [row | {"text": row["text"].upper()} for row in make_review_rows()])
    assert is_recomputed(command)


def test_a_new_hub_revision_starts_a_new_search(image_flags):
    command = (
        "tune --trials 1 --config resnet --model.backbone test_resnet.r160_in1k "
        f"--model.input_size 32 {image_flags} --model.finetune head --trainer.max_epochs 1"
    )
    for directory in ("first", "second"):
        write_timm_repository(directory, "test_resnet")
        Path(directory, "README.md").write_text(directory)
        cache_repository("timm/test_resnet.r160_in1k", directory)
        assert is_recomputed(command)
    assert not is_recomputed(command)


def test_a_change_in_a_module_that_the_users_class_imports_is_recomputed(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    write_csv("t.csv", make_churn_rows(60))
    Path("user_model.py").write_text(USER_MODEL)
    command = f"tune --trials 1 {TABLE} --model user_model.UserModel"
    outcomes = []
    for width in (4, 4, 16):
        Path("user_layers.py").write_text(f"def get_width():\n    return {width}\n")
        outcomes.append(is_recomputed(command))
    del sys.modules["user_model"], sys.modules["user_layers"]
    assert outcomes == [True, False, True]


def test_script_is_keyed_on_the_definitions_that_its_class_uses(monkeypatch):
    def find_script_code(width, trial_count):
        path = Path(f"script_{width}_{trial_count}.py")
        path.write_text(
            f"WIDTH = {width}\nTRIALS = {trial_count}\ndef get_width():\n    return WIDTH\n"
            "class Model:\n    def build(self):\n        return get_width()\n"
        )
        script = type(sys)("__main__")
        monkeypatch.setitem(sys.modules, "__main__", script)
        exec(compile(path.read_text(), path.absolute(), "exec"), vars(script))
        return find_user_code([script.Model])

    assert find_script_code(4, 1) == find_script_code(4, 2) != find_script_code(8, 2)


def test_callback_object_is_keyed_on_its_arguments():
    for decay in (0.5, 0.5, 0.9):
        callbacks = [EMAWeightAveraging(decay=decay)]
        settings = {"trainer.max_epochs": 1, "model.members": 2, "trainer.callbacks": callbacks}
        tune("tabular", train=make_churn_rows(60), target="status", trials=1, settings=settings)
    assert len(list_result_directories()) == 2


def test_a_new_option_at_its_default_keeps_the_key(monkeypatch):
    def get_older_config(resolved, *modules):
        config = get_config(resolved, *modules)
        config["data"]["init_args"].pop("gaps")
        return config

    write_csv("t.csv", make_churn_rows(60))
    command = f"tune --trials 1 {TABLE}"
    get_config = ResolvedConfig.to_dict
    with monkeypatch.context() as patch:  # a release that lacks `data.gaps`
        patch.setattr(ResolvedConfig, "to_dict", get_older_config)
        assert is_recomputed(command)
    assert not is_recomputed(command)
    inputs = json.loads(find_latest_file("inputs.json").read_text())
    assert inputs["settings"]["model.hidden"] == [4] and "data.gaps" not in inputs["settings"]


def test_outputs_name_the_current_location_of_unchanged_data():
    write_csv("t.csv", make_churn_rows(60))
    run_cli(f"tune --trials 1 {TABLE}")
    run_cli(f"crossval --folds 2 {TABLE}")
    header, *lines = Path("t.csv").read_text().splitlines()
    Path("t.csv").write_text("\n".join([header, "", *lines]))
    run_cli(f"crossval --folds 2 {TABLE}")
    assert [int(row["line"]) for row in read_csv(find_latest_file("predictions.csv"))] == list(range(3, 63))
    moved = Path("t.csv").rename("moved.csv").absolute()
    assert not is_recomputed(f"tune --trials 1 {TABLE} --data.train moved.csv")
    assert load_latest_checkpoint("best.ckpt")["datamodule_hyper_parameters"]["train"] == str(moved)
    assert "accuracy" in run_cli("test --ckpt_path best.ckpt")


@pytest.fixture
def stored_directories():
    shutil.copytree(REPO_ROOT / "tests/stored/searches", "runs/tabular")
    return list_result_directories()


def test_an_unfinished_format_3_search_continues(stored_directories):
    """Trials 0 and 1 had finished, and trial 2 was killed."""
    output = run_cli(STORED_TUNE)
    assert re.findall(r"^Trial (\d+)", output, re.MULTILINE) == ["3", "4"]
    assert re.search(r"Trial 3 .*: model.hidden \[6\], model.epochs_per_10k 70\n", output)
    assert not is_recomputed(STORED_TUNE)
    assert list_result_directories() == stored_directories
    assert "accuracy" in run_cli("test --ckpt_path best.ckpt")


def test_format_3_search_continues_after_its_optimizer_and_scheduler_moved():
    """zoo 0.3.0 ran trial 0, and hashed the class paths that these two had in `zoo.models`."""
    shutil.copytree(REPO_ROOT / "tests/stored/searches_with_moved_classes", "runs/tabular")
    flags = "--trainer.max_epochs 2 --optimizer MuonAdamW --lr_scheduler ReduceLROnPlateau"
    output = run_cli(f"tune {TINY} {flags} --trials 2")
    assert re.findall(r"^Trial (\d+)", output, re.MULTILINE) == ["1"]
    assert list_result_directories() == ["tune_f72ec661"]


def test_an_unfinished_format_3_crossval_continues(stored_directories):
    """Fold 1 had finished, and fold 2 was stopped after its first epoch."""
    output = run_cli(STORED_CROSSVAL)
    assert "Fold 1    accuracy 0.8023" in output
    assert re.findall(r"^Epoch (\d+)", output, re.MULTILINE) == ["2"]
    assert list_result_directories() == stored_directories
    assert len(read_csv(find_latest_file("predictions.csv"))) == 344
    load(find_latest_file("ensemble.ckpt"))


@pytest.mark.parametrize("change", ["setting", "range", "split", "new_option", "data"])
def test_format_3_search_is_not_reused_for_other_inputs(stored_directories, change):
    (run,) = Path("runs").glob("*/tune_*/trial_1")
    flags = {"setting": "--model.dropout 0.1", "range": "--search.data.batch_size [8]"}
    if change == "split":
        checkpoint = torch.load(run / "checkpoints/best.ckpt")
        checkpoint["zoo"]["split"]["held_out"]["test"][0] += 1
        torch.save(checkpoint, run / "checkpoints/best.ckpt")
    elif change == "new_option":
        config = yaml.safe_load((run / "config.yaml").read_text())
        assert "sheet" not in config["data"]["init_args"]
        flags[change] = "--data.sheet first"
    elif change == "data":
        content = gzip.decompress(TabularDataModule().resolve_source("train").read_bytes())
        Path("changed.csv").write_bytes(content.replace(b"39.1", b"39.15", 1))
        flags[change] = "--data.train changed.csv --data.target species"
    assert "Trial 0" in run_cli(f"{STORED_TUNE} --trials 1 {flags.get(change, '')}")
