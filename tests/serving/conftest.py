"""Checkpoints that are trained once per session, and a gate that blocks the predictor."""

import contextlib
import os
import threading
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from helpers import find_latest_file, fit_table, make_review_rows, run_cli, write_csv, write_images

from zoo.serving.predictor import Predictor


@contextlib.contextmanager
def isolate_environment(tmp_path_factory):
    """Isolate a session-scoped fixture, which runs outside the per-test environment."""
    directory = tmp_path_factory.mktemp("serving")
    variables = {"XDG_CACHE_HOME": f"{directory}/cache", "XDG_STATE_HOME": f"{directory}/state"}
    with contextlib.chdir(directory), mock.patch.dict(os.environ, variables):
        yield


@pytest.fixture(scope="session")
def car_checkpoint(tmp_path_factory):
    """A regression on 24 columns in non-alphabetical order, written with decimal commas."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(120):
        mileage, town = int(rng.integers(10, 200)), str(rng.choice(["Arles", "Bern", "Cork"]))
        row = {"town": town, "mileage": f"{mileage}.{rng.choice([0, 500]):03}"}
        for name in ("hidden", "2024", "2023", *(f"sensor_{letter}" for letter in "srqponmlkjihgfedcba")):
            row[name] = f"{rng.uniform(1, 2):.3f}1".replace(".", ",")
        rows.append(row | {"resale_price": f"{900 - 4 * mileage},25"})
    with isolate_environment(tmp_path_factory):
        write_csv("cars.csv", rows, delimiter=";")
        fit_table(None, name="cars.csv", target="resale_price", epochs=4)
        return find_latest_file().absolute()


@pytest.fixture(scope="session")
def review_checkpoint(tmp_path_factory):
    with isolate_environment(tmp_path_factory):
        write_csv("reviews.csv", make_review_rows())
        run_cli(
            "fit --config bilstm --data.train reviews.csv --data.text text --data.target label "
            "--model.hidden 8 --model.embedding_size 16 --trainer.max_epochs 2"
        )
        return find_latest_file().absolute()


@pytest.fixture(scope="session")
def photo_checkpoint(tmp_path_factory):
    with isolate_environment(tmp_path_factory):
        write_images("photos")
        run_cli("fit --config mlp --data ImageFolderDataModule --data.train photos --trainer.max_epochs 2")
        return find_latest_file().absolute()


@pytest.fixture(scope="session", params=[[False, True], [0, 2**53 + 1]], ids=["boolean", "integer"])
def typed_model(request, tmp_path_factory):
    """The checkpoint of a classifier with a typed target, and its class labels."""
    labels = request.param
    frame = pd.DataFrame({"size": np.arange(60) % 20 + 0.5})
    frame["outcome"] = [labels[size > 10] for size in frame["size"]]
    with isolate_environment(tmp_path_factory):
        frame.to_parquet("typed.parquet")
        fit_table(None, name="typed.parquet", target="outcome", epochs=2)
        return find_latest_file().absolute(), labels


@pytest.fixture
def gate(monkeypatch):
    """An event that blocks the predictor while it is cleared, so that requests queue."""
    gate = threading.Event()
    predict_requests = Predictor.predict_requests
    gate.set()
    monkeypatch.setattr(
        Predictor, "predict_requests", lambda *arguments: gate.wait(60) and predict_requests(*arguments)
    )
    yield gate
    gate.set()
