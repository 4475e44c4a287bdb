import os

import pytest
import timm
import torch
from encoder_decoders import write_encoder_decoder
from helpers import (
    make_house_rows,
    make_listing_rows,
    make_pair_rows,
    make_review_rows,
    write_csv,
    write_encoder,
    write_images,
)
from huggingface_hub import constants

from zoo.models.initialization import boosting, gaussian_process


@pytest.fixture(scope="session", autouse=True)
def trained_runs_directory(tmp_path_factory, worker_id):
    """The directory of `fit_once`'s runs, which all xdist workers share."""
    root = tmp_path_factory.getbasetemp()
    os.environ["TRAINED_RUNS_DIRECTORY"] = str((root if worker_id == "master" else root.parent) / "trained_runs")


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Give each test its own working, cache and state directories, and no access to the model hub."""
    monkeypatch.chdir(tmp_path)
    original_environment = dict(os.environ)
    os.environ.update(
        XDG_CACHE_HOME=str(tmp_path / "cache"), XDG_STATE_HOME=str(tmp_path / ".state"), HF_HUB_OFFLINE="1"
    )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # it read the environment on import
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache" / "hub"))
    yield
    os.environ.clear()  # Lightning leaves its seed and ranks there
    os.environ.update(original_environment)


@pytest.fixture(autouse=True)
def short_prefitting(monkeypatch):
    """Shorten the fits of a tabular ensemble's trees and kernels. test_prefitted_groups.py overrides this fixture."""
    monkeypatch.setattr(gaussian_process, "STEP_COUNT", 2)
    monkeypatch.setattr(boosting, "MIN_TREES_AFTER_BEST", -3)


@pytest.fixture
def image_flags():
    """The flags for a small ImageFolder dataset."""
    write_images("photos")
    return "--data ImageFolderDataModule --data.train photos"


@pytest.fixture(scope="session")
def backbone_flags(tmp_path_factory):
    """The flags for timm's smallest ResNet and ViT, with random weights in local files."""
    directory, flags = tmp_path_factory.mktemp("weights"), {}
    for recipe, name in (("resnet", "test_resnet.r160_in1k"), ("vit_finetune", "test_vit.r160_in1k")):
        torch.manual_seed(0)
        options = {"zero_init_last": False} if recipe == "resnet" else {}
        torch.save(timm.create_model(name, **options).state_dict(), directory / f"{recipe}.pt")
        flags[recipe] = f"--model.backbone {name} --model.weights {directory / recipe}.pt --model.input_size 32"
    # Both recipes train only a head, so one of them also covers a backbone that learns.
    flags["resnet"] += " --model.finetune top --data.augment crop_flip"
    return flags


@pytest.fixture
def recipe(request, backbone_flags):
    """The flags for the recipe that the test is parametrized with, needing no download."""
    return f"--config {request.param} {backbone_flags.get(request.param, '')}"


@pytest.fixture
def tabular_flags():
    write_csv("houses.csv", make_house_rows())
    return "--config tabular --data.train houses.csv --trainer.max_epochs 2"


@pytest.fixture
def bilstm_flags():
    write_csv("reviews.csv", make_review_rows())
    return (
        "--config bilstm --data.train reviews.csv --data.text text --data.target label "
        "--model.hidden 8 --model.embedding_size 16 --trainer.max_epochs 2"
    )


@pytest.fixture(scope="session")
def encoder_directory(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def text_finetune_flags(encoder_directory):
    write_csv("reviews.csv", make_review_rows())
    return (
        "--config text_finetune --data.train reviews.csv --data.text text --data.target label "
        f"--model.backbone {encoder_directory} --trainer.max_epochs 2"
    )


@pytest.fixture
def multimodal_flags(encoder_directory, backbone_flags):
    write_csv("listings.csv", make_listing_rows())
    image = backbone_flags["vit_finetune"].replace("model.backbone", "model.image_backbone")
    return (
        "--config multimodal --data.train listings.csv --data.target price --trainer.max_epochs 2 "
        f"--model.backbone {encoder_directory} {image.replace('model.weights', 'model.image_weights')}"
    )


@pytest.fixture
def seq2seq_flags():
    write_csv("pairs.tsv", make_pair_rows(), delimiter="\t")
    return (
        "--config seq2seq --data.train pairs.tsv --data.source digits --data.target words "
        "--model.width 32 --model.encoder_layers 1 --model.decoder_layers 2 --trainer.max_epochs 2"
    )


@pytest.fixture(scope="session")
def encoder_decoder_directory(tmp_path_factory):
    return write_encoder_decoder(tmp_path_factory.mktemp("encoder_decoder"), "flan-t5")


@pytest.fixture
def seq2seq_finetune_flags(encoder_decoder_directory):
    write_csv("pairs.tsv", make_pair_rows(), delimiter="\t")
    return (
        "--config seq2seq_finetune --data.train pairs.tsv --data.source digits --data.target words "
        f"--model.backbone {encoder_decoder_directory} --data.max_length 8 --trainer.max_epochs 2"
    )


@pytest.fixture
def model_flags(request, backbone_flags):
    """The flags that train the model that the test is parametrized with, on a small dataset."""
    name = request.param
    if name in ("tabular", "bilstm", "seq2seq", "seq2seq_finetune", "text_finetune", "multimodal"):
        flags = request.getfixturevalue(f"{name}_flags")
        extra = {"tabular": "--data.target price", "seq2seq": "--data.max_length 8"}.get(name, "")
        return f"{flags} {extra} --data.batch_size {40 if 'seq2seq' in name else 24}"
    data = request.getfixturevalue("image_flags")
    return f"--config {name} {backbone_flags.get(name, '')} {data} --data.batch_size 7 --trainer.max_epochs 2"
