"""How recipes, files and overrides combine."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import REPO_ROOT, get_cli_error, make_house_rows, run_cli

import zoo


def get_config(flags):
    return yaml.safe_load(run_cli(f"fit --print_config {flags}"))


@pytest.mark.parametrize("flags", ["--model MLP", "--model.class_path MLP", "--config mlp.yml"])
def test_shared_options_survive_a_change_of_class(flags):
    Path("mlp.yml").write_text("model: MLP")
    model = get_config(f"--config vit --model.label_smoothing 0.3 {flags}")["model"]
    assert model["class_path"] == "zoo.models.MLP"
    assert (model["init_args"]["label_smoothing"], model["init_args"]["epochs_per_10k"]) == (0.3, 19)


def test_recipe_values_that_the_new_class_rejects_are_dropped():
    options = get_config("--config tabular --model MLP")["model"]["init_args"]
    assert (options["hidden"], options["dropout"]) == ([512, 256], 0.25)  # the recipe's `hidden` is null
    assert "members" not in options
    assert get_config("--config mlp --model BiLSTM")["model"]["init_args"]["hidden"] == 64  # the recipe's is a list


def test_a_custom_class_may_have_the_name_of_a_builtin_class(monkeypatch):
    Path("custom_resnet.py").write_text(
        "from zoo.models import ZooModule\nclass ResNet(ZooModule):\n    def build_network(self, inputs, outputs): ...\n"
    )
    monkeypatch.syspath_prepend(".")
    model = get_config("--config resnet --model custom_resnet.ResNet")["model"]
    assert model["class_path"] == "custom_resnet.ResNet" and "backbone" not in model["init_args"]
    assert get_config("--config resnet")["model"]["class_path"] == "zoo.models.ResNet"


def test_optimizer_options_carry_over_only_within_one_class():
    assert get_config("--config tabular --optimizer torch.optim.AdamW")["optimizer"]["init_args"]["lr"] == 0.05
    assert get_config("--config tabular --optimizer SGD")["optimizer"]["init_args"]["lr"] == 0.001


@pytest.mark.parametrize("value", ["mlp.yaml", "'{class_path: MLP, init_args: {dropout: 0.5}}'"])
def test_a_section_flag_takes_a_file_or_inline_yaml(value):
    Path("mlp.yaml").write_text("{class_path: MLP, init_args: {dropout: 0.5}}")
    model = get_config(f"--config vit --model {value}")["model"]
    assert (model["class_path"], model["init_args"]["dropout"]) == ("zoo.models.MLP", 0.5)


def test_verbatim_options_are_not_parsed_as_yaml():
    flags = "--data.train a#1 b,c --data.target 007 --data.gaps [1,no] --data.gaps+ x,y --data.types.1 category"
    options = get_config(f"--config tabular {flags}")["data"]["init_args"]
    assert (options["train"], options["target"]) == (["a#1", "b,c"], "007")
    assert (options["gaps"], options["types"]) == (["1", "no", "x", "y"], {"1": "category"})


def test_config_of_a_released_run_is_migrated():
    path = REPO_ROOT / "tests/stored/runs_3/runs/tiny_cnn/version_0/config.yaml"
    assert "zoo.models.MuonAdamW" in path.read_text()
    assert get_config(f"--config {path}")["optimizer"]["class_path"] == "zoo.optim.MuonAdamW"
    assert get_config(f"--config {path}")["data"]["init_args"]["resize"] == "stretch"


def test_a_recipe_keeps_its_augmentation_on_an_image_directory():
    data = get_config("--config tiny_cnn --data.train photos")["data"]
    assert data["class_path"] == "zoo.data.ImageFolderDataModule"
    assert data["init_args"]["augment"] == "crop"


@pytest.mark.parametrize(
    ("flags", "option"),
    [
        ("--model.depth 3 --model MLP", "--model.depth"),
        ("--model.depth 3 --config mlp", "--model.depth"),
        ("--optimizer.lr 0.5 --optimizer SGD", "--optimizer.lr"),
        ("--config tabular --model.hidden null --model MLP", "--model.hidden"),
        ("--model.weights w.pt --model MLP", "--model.weights"),
        ("--model MLP --model.depth 3", "--model.depth"),
    ],
)
def test_an_override_is_never_discarded_silently(flags, option):
    assert option in get_cli_error(f"fit --config vit {flags}")


@pytest.mark.parametrize(
    ("class_flags", "option"),
    [
        ("--model MLP", "model.hidden"),
        ("", "data.num_workers"),
        ("", "data.encoding"),  # verbatim, so it bypasses the parser
        ("", "optimizer.lr"),
        ("--lr_scheduler StepLR --lr_scheduler.step_size 1", "lr_scheduler.gamma"),
        ("", "trainer.devices"),
        ("--trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor val_loss", "trainer.callbacks.min_delta"),
        ("", "seed_everything"),
    ],
)
def test_null_is_rejected_for_a_non_optional_option(class_flags, option):
    assert f"--{option}" in get_cli_error(f"fit --config tabular {class_flags} --{option} null --print_config")


def test_null_is_rejected_in_a_file_and_as_a_keyword():
    Path("null.yaml").write_text("trainer: {num_nodes: null}")
    assert "--trainer.num_nodes" in get_cli_error("fit --config tabular --config null.yaml")
    Path("null.yaml").write_text("trainer: null")
    assert "--trainer" in get_cli_error("fit --config tabular --config null.yaml")
    with pytest.raises(zoo.ZooError, match=r"model\.dropout"):
        zoo.fit("tabular", settings={"model.dropout": None})


def test_null_read_option_is_rejected_without_the_parser(tabular_flags):
    Path("rows.csv").write_text("a,b\n1,2\n")
    assert "--data.encoding" in get_cli_error("fit --data.train rows.csv --data.target b --data.encoding null")
    run_cli(f"fit {tabular_flags} --data.target price --trainer.max_epochs 1")
    assert "--data.encoding" in get_cli_error("predict --ckpt_path best.ckpt --input rows.csv --data.encoding null")


class OptionalDropoutMLP(zoo.models.MLP):
    """A user's model with an optional option whose default is not None, in a string annotation."""

    def __init__(self, dropout: "float | None" = 0.1, **options):
        super().__init__(dropout=dropout or 0.0, **options)


def test_null_is_accepted_for_an_optional_option():
    config = get_config("--config mlp --model OptionalDropoutMLP --model.dropout null --trainer.max_epochs null")
    assert config["model"]["init_args"]["dropout"] is config["trainer"]["max_epochs"] is None


def test_null_in_a_checkpoint_is_accepted(tabular_flags):
    run_cli(f"fit {tabular_flags} --data.target price --trainer.max_epochs 1")
    (path,) = Path("runs").rglob("best.ckpt")
    checkpoint = torch.load(path)
    checkpoint["datamodule_hyper_parameters"]["balanced"] = None
    torch.save(checkpoint, path)
    assert zoo.test(path, quiet=True)


def test_numpy_values_work_as_settings():
    frame = pd.DataFrame(make_house_rows(60))
    settings = {
        "trainer.max_epochs": np.int64(1),
        "optimizer.lr": np.float32(0.5),
        "model.hidden": [np.int32(4)],
        "model": {"init_args": {"ratios": np.False_}},
        "optimizer.betas": np.array([0.5, 0.75]),
    }
    run = zoo.fit(
        "tabular",
        train=frame,
        target=np.str_("price"),
        exclude=frame.columns[:1],
        batch_size=np.int64(32),
        settings=settings,
        quiet=True,
    )
    config = yaml.safe_load((run.folder / "config.yaml").read_text())
    model, data, optimizer = (config[key]["init_args"] for key in ("model", "data", "optimizer"))
    assert (config["trainer"]["max_epochs"], model["hidden"], model["ratios"]) == (1, [4], False)
    assert (optimizer["lr"], optimizer["betas"]) == (0.5, [0.5, 0.75])
    assert (data["batch_size"], data["exclude"]) == (32, [frame.columns[0]])
