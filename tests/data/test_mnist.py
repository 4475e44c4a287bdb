"""MNISTDataModule: reading and downloading idx files."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from helpers import get_cli_error, get_predictions, get_scores, run_cli, write_idx
from PIL import Image
from torchvision import datasets

from zoo.data import MNISTDataModule

FIT_COMMAND = "fit --config mlp --trainer.max_epochs 5"


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    """Serve a directory on localhost as KMNIST's only mirror, and yield it."""
    directory = write_idx(tmp_path / "served", gzipped=True)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    files = [(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in directory.iterdir()]
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(datasets.KMNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
    monkeypatch.setattr(datasets.KMNIST, "resources", files)
    yield directory
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("gzipped", [False, True])
def test_idx_reader_matches_torchvision(gzipped):
    write_idx("reference/MNIST/raw")
    reference = datasets.MNIST("reference", train=False)
    write_idx("custom/nested", gzipped=gzipped)
    data = MNISTDataModule("custom")
    data.setup("fit")
    batches = list(data.test_dataloader())
    np.testing.assert_array_equal(np.concatenate([batch.inputs["pixels"] for batch in batches])[..., 0], reference.data)
    np.testing.assert_array_equal(np.concatenate([batch.targets for batch in batches]), reference.targets)


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("name", ["train-images*", "t10k-labels*"])
def test_truncated_file_is_reported(gzipped, name):
    path = next(write_idx("digits", gzipped=gzipped).glob(name))
    path.write_bytes(path.read_bytes()[:-10])
    assert path.name in get_cli_error(f"{FIT_COMMAND} --data.root digits")


def test_missing_file_is_reported():
    (write_idx("digits") / "t10k-labels-idx1-ubyte").unlink()
    assert "t10k-labels-idx1-ubyte" in get_cli_error(f"{FIT_COMMAND} --data.root digits")


def test_test_set_is_split_from_train_without_test_files():
    write_idx("digits", prefixes=["train"])
    run_cli(f"{FIT_COMMAND} --data.root digits")
    assert get_scores()["samples"] == 6
    Image.new("RGB", (50, 40), (210, 210, 210)).save("bright.jpg")
    assert get_predictions("bright.jpg")[0]["prediction"] == "2"


def test_dataset_is_downloaded_once_and_has_class_names(mirror):
    assert "Download" in run_cli(f"{FIT_COMMAND} --data.dataset kmnist")
    output = run_cli(f"{FIT_COMMAND} --data.dataset kmnist")
    assert "Download" not in output and "3 classes: ki (18), o (18), su (18)" in output


def test_failed_download_lists_the_files_and_writes_nothing(mirror):
    (mirror / "t10k-labels-idx1-ubyte.gz").write_text("a proxy's error page")
    message = get_cli_error(f"{FIT_COMMAND} --data.dataset kmnist --data.root digits")
    assert "--data.root" in message and "train-images-idx3-ubyte.gz" in message
    assert not Path("digits").exists()


def test_checkpoint_never_triggers_a_download(mirror):
    run_cli(f"{FIT_COMMAND} --data.dataset kmnist --data.root digits")
    Path("digits").rename("moved")
    assert "--data.root" in get_cli_error("test --ckpt_path best.ckpt")
    assert not Path("digits").exists()
