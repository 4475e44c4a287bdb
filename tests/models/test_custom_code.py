"""A user's plain module, loss function and metric."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import find_latest_file, get_cli_error, get_predictions, get_scores, make_house_rows, run_cli, write_csv
from sklearn.metrics import mean_pinball_loss
from torch import nn
from torchmetrics.classification import MulticlassCohenKappa

import zoo
from zoo.objectives.custom_loss import CustomLoss
from zoo.preprocessing import ClassTarget

USER_CODE = """
import torchmetrics
from torch import nn

class Net(nn.Sequential):
    def __init__(self, input_size, output_size, width=8):
        super().__init__(nn.Linear(input_size, width), nn.ReLU(), nn.Linear(width, output_size))

def pinball(predictions, targets):
    errors = targets - predictions
    return (errors * (0.9 - (errors < 0).float())).mean()

class Worst(torchmetrics.MaxMetric):
    def update(self, predictions, targets):
        super().update((predictions - targets).abs())
"""
FIT = "fit --data.train houses.csv --data.target price --data.exclude band --trainer.logger false"


@pytest.fixture(autouse=True)
def user_module(monkeypatch):
    Path("user_code.py").write_text(USER_CODE)
    write_csv("houses.csv", make_house_rows(200))
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("user_code", None)


def test_a_network_by_path_trains_and_is_never_imported_from_its_checkpoint():
    code = "--model.network user_code.Net --model.metrics user_code.Worst"
    assert "--model.network user_code.Net" in run_cli(
        f"{FIT} {code} --model.network_args.width 16 --optimizer AdamW --optimizer.lr 0.02 --trainer.max_epochs 8"
    )
    scores = get_scores(code)
    assert scores["r2"] > 0.8 and scores["worst"] > scores["rmse"]
    assert len(get_predictions("houses.csv", "--model.network user_code.Net --embeddings true")[0]["embedding"]) == 16
    del sys.modules["user_code"]
    for command in (
        "test --ckpt_path best.ckpt",
        "predict --ckpt_path best.ckpt --input houses.csv",
        "fit --ckpt_path last.ckpt",
    ):
        assert "does not import" in get_cli_error(command)
    assert "user_code" not in sys.modules
    assert "user_code.Worst" in get_cli_error("fit --ckpt_path last.ckpt --model.network user_code.Net")
    run_cli(f"fit --ckpt_path last.ckpt {code} --trainer.max_epochs 9")


def test_objects_are_copied_and_the_run_passes_them_on(image_flags):
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LazyLinear(3))
    initial_weight = network[0].weight.clone()
    settings = {"model.network": network, "model.loss": nn.CrossEntropyLoss(), "model.metrics": MulticlassCohenKappa(3)}
    run = zoo.fit(train="photos", settings=settings | {"trainer.max_epochs": 2}, quiet=True)
    assert torch.equal(network[0].weight, initial_weight)
    assert {"custom_loss", "multiclass_cohen_kappa"} <= run.test().keys()
    assert zoo.load(run, network=network).predict("photos") == run.predict("photos")
    assert "has no import path" in get_cli_error(f"fit --config {find_latest_file('config.yaml')}")


def test_a_quantile_loss_gives_that_quantile():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=600)}).eval("y = 1000 + 100 * x") + [[0, 1]] * rng.normal(
        0, 50, (600, 1)
    )
    settings = {"model.loss": "user_code.pinball", "model.members": 2, "model.hidden": [8], "trainer.max_epochs": 10}
    run = zoo.fit("tabular", train=frame[:300], test=frame[300:], target="y", settings=settings, quiet=True)
    predictions = zoo.load(run).predict(frame[300:], as_frame=True).prediction
    assert 0.8 < (frame.y[300:] < predictions).mean() < 0.97
    assert run.test()["custom_loss"] == pytest.approx(
        mean_pinball_loss(frame.y[300:], predictions, alpha=0.9), rel=1e-4
    )


def test_class_weights_of_a_loss_module_survive_per_sample():
    weights, logits, targets = torch.tensor([1.0, 5.0]), torch.tensor([[0.5, 0.0], [2.0, 1.0]]), torch.tensor([0, 1])
    losses = CustomLoss(nn.CrossEntropyLoss(weights), ClassTarget(["a", "b"], [1, 1]), 2)(logits, targets)
    torch.testing.assert_close(losses, nn.functional.cross_entropy(logits, targets, weights, reduction="none"))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model.network": nn.LazyLinear(5)}, r"shape \(batch, 1\).*returns shape \(batch, 5\)"),
        ({"model.network": nn.Linear(999, 1)}, "fails on a torch.float32 input of shape"),
        ({"model.network": nn.Linear}, "cannot be created"),
        ({"model.network": "user_code.Missing"}, "cannot be imported"),
        ({"model.loss": lambda outputs, targets: (outputs > targets).float()}, "must be differentiable"),
        ({"model.loss": nn.NLLLoss()}, "fails on outputs and targets"),
    ],
)
def test_unsuitable_code_is_refused_before_training(settings, expected):
    with pytest.raises(zoo.ZooError, match=expected):
        zoo.fit("tabular", train="houses.csv", target="price", settings=settings, quiet=True)
    assert not Path("runs").exists()
