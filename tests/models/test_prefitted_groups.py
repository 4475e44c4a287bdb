"""The tree and kernel groups of the `tabular` recipe, and the weights of all groups."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import get_cli_error
from scipy.optimize import minimize_scalar
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.gaussian_process.kernels import Matern

import zoo
from zoo.batching import BatchLoader
from zoo.models.initialization import gaussian_process
from zoo.models.initialization.boosting import TreeBooster
from zoo.models.initialization.prefitted_groups import build_fold_data, fit_prefitted_groups
from zoo.models.tabular_blending import fit_group_logits
from zoo.networks.tabular.prefitted import FIXED_POINT_UNIT, compute_matern_kernel


@pytest.fixture(autouse=True)
def short_prefitting(monkeypatch):
    """Keep the full number of steps, but on smaller batches."""
    monkeypatch.setattr(gaussian_process, "BATCH_SIZE", 96)


def make_frame(row_count=300, seed=0, noise_count=2):
    """Return a frame whose y depends on an interaction, a category and a missing value, beside columns of noise."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 3 + noise_count))).add_prefix("x")
    frame["x2"] = frame.x2.mask(rng.random(row_count) < 0.3)
    frame["color"] = pd.Categorical(rng.choice(["red", "green", "blue"], row_count))
    signal = 2 * np.sin(frame.x0) * frame.x1 + (frame.color == "red") + 0.5 * frame.x2.isna()
    return frame.assign(y=signal + rng.normal(0, 0.1, row_count))


def build_unfitted_model(frame, **options):
    """Return a model whose prefitted groups are not fitted, their training data, and the folds."""
    torch.manual_seed(0)
    model = zoo.models.TabularEnsemble(members=3, **options)
    data = zoo.data.TabularDataModule(train=frame, target="y", test_fraction=0)
    data.prepare_stage("fit", model)
    model.build_from_spec(data.data_spec)
    (batch,) = BatchLoader(data.datasets["train"], len(frame))
    model.network.eval().fit(*batch.inputs.values(), batch.targets, is_new=True)
    return model, build_fold_data(model.network, model.objective, batch), batch.folds


def test_trees_predict_their_training_outputs_and_match_scikit_learn():
    frame = make_frame(400).drop(columns="color")
    model, data, folds = build_unfitted_model(frame, trees=100)
    (trees,) = model.network.prefitted.groups
    booster = TreeBooster(trees, data)
    for index in range(100):
        booster.run_step(index)
    outputs = trees(data.numbers, data.dense, data.codes, folds)[:, 0]
    torch.testing.assert_close(outputs, booster.outputs[folds.long(), 0, torch.arange(400)])
    errors = [
        HistGradientBoostingRegressor(max_iter=60)
        .fit(data.numbers[~rows], data.targets[~rows])
        .predict(data.numbers[rows])
        - data.targets[rows].numpy()
        for rows in data.is_held_out
    ]
    assert (outputs - data.targets).square().mean() < 1.1 * np.mean(np.concatenate(errors) ** 2) < 0.6


def test_tree_member_is_independent_of_its_held_out_targets():
    model, data, _ = build_unfitted_model(make_frame(), trees=10)
    (trees,) = model.network.prefitted.groups
    outputs = []
    for targets in (data.targets, torch.where(data.is_held_out[0], -data.targets, data.targets)):
        booster = TreeBooster(trees, replace(data, targets=targets, generator=torch.Generator().manual_seed(0)))
        for index in range(10):
            booster.run_step(index)
        outputs.append([trees.predict_members(data.numbers, data.dense, data.codes, slice(x, x + 1)) for x in (0, 1)])
    assert outputs[0][0].equal(outputs[1][0]) and not outputs[0][1].equal(outputs[1][1])


def test_kernel_matches_scikit_learn():
    x, centers = torch.randn(5, 3).double(), torch.randn(4, 3).double()
    np.testing.assert_allclose(compute_matern_kernel(x, centers), Matern(3**0.5, nu=1.5)(x.numpy(), centers.numpy()))


def test_kernel_ignores_noise_columns_stores_no_row_and_tolerates_half_precision():
    model, data, folds = build_unfitted_model(make_frame(noise_count=20), kernel_centers=128, ratios=False)
    fit_prefitted_groups(model.network.prefitted, data)
    (kernel,) = model.network.prefitted.groups
    assert (kernel(data.numbers, data.dense, data.codes, folds)[:, 0] - data.targets).square().mean() < 0.25
    assert (kernel(data.numbers, data.dense, data.codes, None)[:, 0] - data.targets).square().mean() < 0.15
    rows = kernel.build_features(data.dense, data.codes) * kernel.scales
    assert torch.cdist(rows, kernel.centers * FIXED_POINT_UNIT).min() > 1e-3
    expected = kernel(data.numbers, data.dense, data.codes, None)
    outputs = kernel.bfloat16()(data.numbers, data.dense.bfloat16(), data.codes, None)
    torch.testing.assert_close(outputs, expected, atol=0.1, rtol=0)


def test_group_weights_minimize_the_squared_error():
    model, _, _ = build_unfitted_model(make_frame())
    rng = np.random.default_rng(0)
    targets = rng.normal(size=2000).astype(np.float32)
    outputs = (targets[:, None] + rng.normal(size=(2000, 2)) * [1, 2]).astype(np.float32)
    weights = fit_group_logits(model.objective, outputs[..., None], targets, torch.device("cpu")).softmax(0)
    expected = minimize_scalar(lambda x: np.mean((outputs @ [x, 1 - x] - targets) ** 2)).x
    assert weights[0] == pytest.approx(expected, abs=0.01)


def test_out_of_fold_score_of_many_groups_on_noise_is_not_optimistic():
    frame = make_frame(200).assign(y=np.random.default_rng(1).normal(size=200))
    settings = {"model.groups": 6, "model.members": 3, "model.hidden": [8], "trainer.max_epochs": 2}
    run = zoo.fit("tabular", train=frame, target="y", test_fraction=0, settings=settings, quiet=True)
    assert zoo.validate(run.ckpt_path, train=frame, quiet=True)["r2"] < 0.03


@pytest.mark.slow
def test_prefitted_groups_improve_an_undertrained_model_and_export():
    frame, test_frame = (make_frame(seed=seed).assign(y=lambda x: pd.qcut(x.y, 3, list("abc"))) for seed in (0, 1))
    settings = {"model.members": 3, "model.trees": 40, "trainer.max_epochs": 1, "trainer.logger": False}
    run = zoo.fit("tabular", train=frame, test=test_frame, target="y", settings=settings, quiet=True)
    network = zoo.load(run.ckpt_path).network
    assert network.get_group_weights()[2:].sum() > 0.8 and run.test()["accuracy"] > 0.7
    assert run.export("onnx")  # export compares the graph with the network


def test_prefitted_groups_do_not_undo_class_balancing():
    frame = make_frame(200).assign(y=lambda x: x.y > 1.5)
    settings = {"model.members": 2, "trainer.max_epochs": 1}
    run = zoo.fit("tabular", train=frame, target="y", balanced=True, settings=settings, quiet=True)
    weights = zoo.load(run.ckpt_path).network.get_group_weights()
    assert len(weights) == 4 and weights[2:].sum() < 1e-6


@pytest.mark.parametrize("flags", ["groups 0", "trees -1", "tree_depths [9]", "kernel_centers -1", "width_factor 0"])
def test_option_out_of_range_is_rejected(tabular_flags, flags):
    assert f"--model.{flags.split()[0]}" in get_cli_error(f"fit {tabular_flags} --data.target price --model.{flags}")
