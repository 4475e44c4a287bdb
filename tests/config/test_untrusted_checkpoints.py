"""A checkpoint cannot make zoo import code, download a model or choose an output path."""

import os
from pathlib import Path

import pytest
import torch
from helpers import find_latest_file, fit_once, get_cli_error, get_scores, load_latest_checkpoint, run_cli

import zoo

CUSTOM_MODEL = """
from torch import nn
from zoo.models import ZooModule
from zoo.models.layers import Network, Normalise
from zoo.preprocessing import Images

class Linear(Network):
    def __init__(self, images, outputs):
        super().__init__()
        self.blocks = nn.Sequential(Normalise(images.mean, images.std), nn.Flatten())
        self.head = nn.Linear(images.height * images.width * images.channels, outputs)

    def forward(self, pixels):
        return self.head(self.blocks(pixels))

class CustomModel(ZooModule):
    accepts = (Images,)

    def build_network(self, inputs, outputs):
        return Linear(inputs, outputs)
"""


class MaliciousPickle:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.fixture
def checkpoint(image_flags):
    """A valid checkpoint. The test fails if anything creates the directory "ran"."""
    Path("marker.py").write_text("import os; os.mkdir('ran')")
    fit_once(f"--config mlp --model.hidden [4] {image_flags} --trainer.max_epochs 1")
    yield load_latest_checkpoint()
    assert not Path("ran").exists()


def test_invalid_checkpoint_file_is_named_in_the_error(checkpoint):
    Path("text.ckpt").write_text("hello")
    Path("truncated.ckpt").write_bytes(find_latest_file().read_bytes()[:5000])
    torch.save({"state_dict": {}}, "foreign.ckpt")
    torch.save(checkpoint | {"extra": MaliciousPickle()}, "pickled.ckpt")
    for name in ("text.ckpt", "truncated.ckpt", "foreign.ckpt", "pickled.ckpt"):
        for command in ("test --ckpt_path", "fit --ckpt_path", "fit --config mlp --model.init_from"):
            assert name in get_cli_error(f"{command} {name}")
        with pytest.raises(zoo.ZooError, match=name):
            zoo.load(name)


def test_a_newer_format_is_rejected(checkpoint):
    checkpoint["zoo"]["format"] += 1
    torch.save(checkpoint, "newer.ckpt")
    assert f"format {checkpoint['zoo']['format']}" in get_cli_error("test --ckpt_path newer.ckpt")


@pytest.mark.parametrize(
    ("key_path", "value"),
    [
        ("zoo.model", "marker.Model"),
        ("zoo.data", "marker.Data"),
        ("hyper_parameters.class_weights", {"class_path": "marker.Weights"}),
        ("hyper_parameters.class_path", "marker.Model"),
        ("hyper_parameters.init_args", "marker.Model"),
        ("zoo.config.optimizer", "marker.Optimizer"),
        ("zoo.config.optimizer.class_path", "marker.Optimizer"),
        (
            "zoo.config.lr_scheduler",
            {"class_path": "torch.optim.lr_scheduler.LambdaLR", "init_args": {"lr_lambda": "marker.f"}},
        ),
        ("zoo.config.trainer.callbacks", [{"class_path": "marker.Callback"}]),
        ("zoo.config.trainer.strategy", "marker.Strategy"),
    ],
)
def test_a_checkpoint_cannot_import_a_module(checkpoint, key_path, value):
    *parents, key = key_path.split(".")
    node = checkpoint
    for parent in parents:
        node = node[parent]
    node[key] = value
    torch.save(checkpoint, "untrusted.ckpt")
    assert get_cli_error("fit --ckpt_path untrusted.ckpt --trainer.max_epochs 2")


def test_a_checkpoint_cannot_choose_output_paths(checkpoint):
    logger = {"class_path": "lightning.pytorch.loggers.CSVLogger", "init_args": {"save_dir": "ran"}}
    checkpoint["zoo"]["config"]["trainer"] |= {"default_root_dir": "ran", "logger": logger}
    torch.save(checkpoint, "untrusted.ckpt")
    assert "runs/mlp/version_1" in run_cli("fit --ckpt_path untrusted.ckpt --trainer.max_epochs 2")


def test_a_custom_class_needs_an_explicit_flag(image_flags):
    Path("custom_model.py").write_text(CUSTOM_MODEL)
    run_cli(f"fit --model custom_model.CustomModel {image_flags} --trainer.max_epochs 2")
    assert "--model custom_model.CustomModel" in get_cli_error("test --ckpt_path best.ckpt")
    assert get_scores("--model custom_model.CustomModel")["samples"] == 4
    with pytest.raises(zoo.ZooError, match="model_class"):
        zoo.load(find_latest_file())
    from custom_model import CustomModel

    assert len(zoo.load(find_latest_file(), model_class=CustomModel).predict("photos")) == 36


@pytest.mark.parametrize(
    "value", ["marker.Table", '{"class_path": "marker.Table"}', '{"class\\x5fpath": "marker.Table"}']
)
def test_a_table_path_cannot_import_a_module(checkpoint, tabular_flags, value):
    fit_once(f"{tabular_flags} --data.target price")
    untrusted = load_latest_checkpoint()
    untrusted["datamodule_hyper_parameters"]["train"] = value
    torch.save(untrusted, "untrusted.ckpt")
    assert get_cli_error("test --ckpt_path untrusted.ckpt")


@pytest.mark.parametrize("name", ["hf-hub:someone/model", "local-dir:."])
def test_a_checkpoint_cannot_name_a_download(image_flags, backbone_flags, name):
    fit_once(f"--config resnet {backbone_flags['resnet']} {image_flags} --trainer.max_epochs 1")
    untrusted = load_latest_checkpoint()
    untrusted["hyper_parameters"]["backbone"] = name
    torch.save(untrusted, "untrusted.ckpt")
    assert name in get_cli_error("test --ckpt_path untrusted.ckpt")
    with pytest.raises(zoo.ZooError, match=name):
        zoo.load("untrusted.ckpt")
