"""The `tabular` recipe: an ensemble whose members each leave out one fold."""

from pathlib import Path
from string import ascii_lowercase

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    find_latest_file,
    get_cli_error,
    get_scores,
    load_latest_checkpoint,
    make_house_rows,
    read_csv,
    run_cli,
    write_csv,
)
from sklearn.metrics import root_mean_squared_error, root_mean_squared_log_error
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import zoo
from zoo.batching import BatchLoader
from zoo.networks.tabular import ensemble


def fit_frame(frame, epochs=15, **options):
    settings = {"trainer.max_epochs": epochs, "trainer.logger": False}
    return zoo.fit("tabular", train=frame, target="y", settings=settings, quiet=True, **options)


def make_skewed_frame(count=400, seed=0):
    """Return a frame in which y grows exponentially with x."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count)
    return pd.DataFrame({"x": x, "y": 100 * np.exp(x + rng.normal(0, 0.2, count))})


def predict_values(run, frame):
    return np.array([row["prediction"] for row in run.predict(frame)])


def test_every_row_trains_and_validates_and_val_loss_is_monitored(tabular_flags):
    output = run_cli(f"fit {tabular_flags} --data.target band --data.test_fraction 0")
    assert "120 train, 120 val" in output and "out of fold" in output
    assert "the best val_loss" in output
    best = load_latest_checkpoint("best.ckpt")["callbacks"]["RunCheckpoints"]["best"]
    scores = get_scores(command="validate")
    assert scores["loss"] == pytest.approx(best["loss"], rel=1e-5)
    assert (scores["samples"], scores["overlap"]) == (120, 0)


@pytest.mark.slow
def test_out_of_fold_scores_do_not_reflect_memorization():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(100, 12)), columns=list("abcdefghijkl"))
    frame = pd.concat([frame.assign(y=rng.choice(["p", "q"], 100))] * 2)  # duplicates must share a fold
    run = fit_frame(frame, 30, test_fraction=0)
    last = run.ckpt_path.with_name("last.ckpt")
    assert zoo.test(last, test=frame, quiet=True)["accuracy"] > 0.8
    assert zoo.validate(last, train=frame, quiet=True)["accuracy"] < 0.65


def build_model_and_data(monkeypatch):
    """Return an untrained model with non-zero output layers, and its prepared data module."""
    model = zoo.models.TabularEnsemble()
    data = zoo.data.TabularDataModule(train=make_skewed_frame(160), target="y", test_fraction=0)
    data.prepare_stage("fit", model)
    model.build_from_data(data)
    monkeypatch.setattr(zoo.models.ZooModule, "data", data)  # in place of a trainer's
    for layer in model.network.head.deep:
        torch.nn.init.normal_(layer.weight, std=0.1)
    return model, data


def test_member_gets_no_gradient_from_its_own_fold(monkeypatch):
    model, data = build_model_and_data(monkeypatch)
    train = data.datasets["train"]
    (batch,) = BatchLoader(train.subset(np.flatnonzero(train.folds == 3)), 99)
    model.compute_loss(**model.get_step_tensors(batch)).backward()
    for layer in model.network.head.deep:
        assert layer.weight.grad.flatten(1).any(1).tolist() == [fold != 3 for fold in range(8)]


class OperatorRecorder(TorchDispatchMode):
    """Records each operator with its non-tensor arguments, which a CUDA graph would store as constants."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, [value for value in tree_leaves((args, kwargs)) if not torch.is_tensor(value)]))
        return operator(*args, **(kwargs or {}))


def test_compute_loss_gets_the_noise_and_the_loss_weight_as_tensors(monkeypatch):
    model, data = build_model_and_data(monkeypatch)
    batch = next(iter(data.train_dataloader()))
    calls, losses = [], []
    for noise, loss_weight in ((0.5, 1.0), (0.1, 1.0), (0.1, 0.5)):
        model.noise_level, batch.loss_weight = noise, loss_weight
        for member_group in model.network.member_groups:
            member_group.set_dropout_strength(model.regularization_strength)
        tensors = model.get_step_tensors(batch)
        torch.manual_seed(0)
        with OperatorRecorder() as recorder:
            losses.append(model.compute_loss(**tensors).detach())
        calls.append(recorder.calls)
    assert calls[0] == calls[1] == calls[2]
    assert losses[0] != losses[1] == 2 * losses[2]


@pytest.mark.parametrize("flags", ["--data.val_fraction 0.2", "--data.val houses.csv", "--model.members 1"])
def test_requested_validation_set_replaces_out_of_fold_validation(tabular_flags, flags):
    assert "out of fold" not in run_cli(f"fit {tabular_flags} --data.target price {flags}")
    assert not len(load_latest_checkpoint()["zoo"]["split"]["folds"])


def test_large_table_gets_one_member_and_a_validation_set(tabular_flags, monkeypatch):
    monkeypatch.setattr(ensemble, "LARGE_ROW_COUNT", 50)
    output = run_cli(f"fit {tabular_flags} --data.target price")
    assert "12 val" in output and "out of fold" not in output
    assert zoo.load(find_latest_file()).network.member_count == 1


def test_init_from_never_validates_on_trained_rows(tabular_flags):
    fit = f"fit {tabular_flags} --data.target price --data.test_fraction 0"
    run_cli(fit)
    split, source_path = load_latest_checkpoint()["zoo"]["split"], find_latest_file()
    run_cli(f"{fit} --model.init_from {source_path}")
    assert load_latest_checkpoint()["zoo"]["split"]["folds"].equal(split["folds"])
    write_csv("houses.csv", make_house_rows() + make_house_rows(40, seed=1))
    run_cli(f"{fit} --model.init_from {source_path}")
    assert load_latest_checkpoint()["zoo"]["split"]["out_of_fold"].tolist() == list(range(120, 160))


def test_skewed_target_is_predicted_accurately_and_non_negative():
    run, test_frame = fit_frame(make_skewed_frame(), 25), pd.DataFrame({"x": [-50, -4, -1.5, 0, 1.5]})
    predictions = predict_values(run, test_frame)
    assert predictions.min() >= 0
    np.testing.assert_allclose(predictions[2:], 102 * np.exp(test_frame.x[2:]), rtol=0.15)


def test_sparse_count_predictions_match_the_mean():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1500)
    frame = pd.DataFrame({"x": x, "y": rng.poisson(0.15 * np.exp(x)) * 1.5})
    predictions = predict_values(fit_frame(frame, 8), frame)
    assert predictions.min() >= 0 and predictions.mean() == pytest.approx(frame.y.mean(), rel=0.15)


@pytest.mark.slow
def test_log_transform_scores_in_log_space_and_predicts_in_original_units():
    test_frame = make_skewed_frame(200, seed=1)
    run = fit_frame(make_skewed_frame(), test=test_frame, target_transform="log")
    predictions, scores = predict_values(run, test_frame), run.test()
    assert scores["rmsle"] == pytest.approx(root_mean_squared_log_error(test_frame.y, predictions), rel=1e-5)
    assert scores["rmse"] == pytest.approx(root_mean_squared_error(test_frame.y, predictions), rel=1e-5)
    assert scores["rmsle"] < 0.3
    assert float(read_csv(scores.folder / "predictions.csv")[0]["target"]) == pytest.approx(test_frame.y[0])
    assert Path(run.export("onnx"), "model.onnx").is_file()  # export compares it with the network


def test_log_transform_handles_tiny_positive_values():
    frame = make_skewed_frame().assign(y=lambda frame: frame.y * 1e-6)
    run = fit_frame(frame, target_transform="log")
    assert np.log(predict_values(run, frame) / frame.y).std() < 0.3


def test_log_transform_rejects_negative_and_class_targets(tabular_flags):
    write_csv("houses.csv", [row | {"price": row["price"] - 200_000} for row in make_house_rows()])
    fit = f"fit {tabular_flags} --data.target_transform log"
    assert "--data.target_transform" in get_cli_error(f"{fit} --data.target price")
    assert "--data.task" in get_cli_error(f"{fit} --data.target band --data.task classes")


def test_mlp_accepts_a_table():
    write_csv("houses.csv", make_house_rows(400))
    run_cli(
        "fit --model MLP --data TabularDataModule --data.train houses.csv --data.target price --trainer.max_epochs 8"
    )
    assert get_scores()["r2"] > 0.7 and "network.embed.numbers" in torch.load(find_latest_file())["state_dict"]


@pytest.mark.slow
def test_default_run_validates_at_growing_intervals_and_stops_early_on_noise():
    zoo.fit("tabular", train=make_skewed_frame(100).assign(y=lambda frame: frame.x**2), target="y")
    rows = [row for row in read_csv(find_latest_file("metrics.csv")) if row["val_loss"]]
    expected = [*range(1, 8), *range(8, 16, 2), *range(16, 32, 4), *range(32, 60, 8), 60]
    assert [int(row["epoch"]) + 1 for row in rows] == expected
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 26)), columns=[*ascii_lowercase])
    zoo.fit("tabular", train=noise, target="y")
    assert (stopped := load_latest_checkpoint())["epoch"] < 20
    zoo.fit(ckpt_path="last.ckpt", train=noise)
    assert load_latest_checkpoint()["global_step"] == stopped["global_step"]
