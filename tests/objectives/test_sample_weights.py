"""`data.sample_weight` in the loss, the closed-form fits and the scores."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cluster import run_distributed
from helpers import (
    fit_table,
    get_cli_error,
    get_fit_table_error,
    get_predictions,
    get_scores,
    load_latest_checkpoint,
    make_review_rows,
    read_csv,
    run_cli,
    write_csv,
)
from sklearn import linear_model, metrics

import zoo
from zoo.batching import Batch, BatchLoader, EncodedDataset
from zoo.data.augmentation.policies import ImageAugmentation
from zoo.evaluation.confidence_intervals import compute_confidence_intervals
from zoo.models.initialization.linear_head import fit_linear_head
from zoo.models.initialization.linear_solver import DesignMatrix, LinearProblem
from zoo.objectives import LossOptions, create_objective
from zoo.preprocessing import ClassTarget, MultiLabelTarget, NumericTarget
from zoo.preprocessing.targets.conformal import ConformalIntervals

CLASSES = ClassTarget(["a", "b", "c"], [1, 1, 1])


def create_regression_objective():
    return create_objective(NumericTarget(0.0, 1.0, {}), LossOptions())


def make_outputs(targets):
    rng = np.random.default_rng(0)
    indicators = np.eye(3)[targets] if targets.ndim == 1 else targets
    logits = (indicators + rng.normal(size=indicators.shape)).astype(np.float32)
    return {"output": logits, "target": targets, "weight": rng.integers(1, 9, len(targets)).astype(np.float32) ** 2}


def make_weighted_rows(count=240):
    """Return rows with y = x and a high weight, among three times as many with y = 3 − x and a low weight."""
    inputs = np.random.default_rng(0).normal(size=count).round(4)
    return [{"x": x, "w": 0.01, "y": 3 - x} if i % 4 else {"x": x, "w": 5, "y": x} for i, x in enumerate(inputs)]


def test_class_scores_equal_those_of_scikit_learn():
    outputs, objective = make_outputs(np.arange(90) % 3), create_objective(CLASSES, LossOptions())
    targets, probabilities = outputs["target"], objective.decode_output(outputs["output"])
    predicted, weights = probabilities.argmax(1), {"sample_weight": outputs["weight"]}
    assert objective.compute_scores(outputs) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(targets, predicted, **weights),
            "balanced_accuracy": metrics.balanced_accuracy_score(targets, predicted, **weights),
            "macro_f1": metrics.f1_score(targets, predicted, average="macro", **weights),
            "auroc": metrics.roc_auc_score(targets, probabilities, multi_class="ovr", **weights),
            "loss": metrics.log_loss(targets, probabilities, **weights),
        }
    )


def test_multi_label_scores_equal_those_of_scikit_learn():
    outputs = make_outputs(targets := np.random.default_rng(1).random((90, 3)) < 0.4)
    objective = create_objective(MultiLabelTarget(["a", "b", "c"], [1, 1, 1], 3, None), LossOptions())
    scores, weights = objective.compute_scores(outputs), {"sample_weight": outputs["weight"]}
    for average in ("micro", "macro"):
        expected = metrics.f1_score(targets, outputs["output"] >= 0, average=average, **weights)
        assert scores[f"{average}_f1"] == pytest.approx(expected)
    assert scores["auroc"] == pytest.approx(metrics.roc_auc_score(targets, outputs["output"], **weights))


def test_the_temperature_equals_that_of_repeated_samples():
    outputs = make_outputs(np.arange(900) % 3)
    outputs["weight"] = np.where(outputs["output"].argmax(1) == outputs["target"], 3, 1)
    weighted, repeated = (create_objective(CLASSES, LossOptions()) for _ in range(2))
    weighted.calibrate(outputs)
    repeated.calibrate({key: outputs[key].repeat(outputs["weight"], 0) for key in ("output", "target")})
    assert weighted.temperature.item() == pytest.approx(repeated.temperature.item(), rel=0.02)


def test_uneven_weights_widen_the_confidence_interval():
    outputs, objective = make_outputs(np.arange(90) % 3), create_objective(CLASSES, LossOptions())
    widths = []
    for weights in (np.ones(90), np.where(np.arange(90) < 10, 100.0, 1)):
        scorer = objective.build_scorer(outputs | {"weight": weights})
        widths.append(np.ptp(compute_confidence_intervals(scorer, 90, weights=weights)["accuracy"]))
    assert widths[1] > 2 * widths[0]


def test_prediction_intervals_cover_their_fraction_of_the_weight():
    is_noisy = np.arange(2000) % 10 == 0
    residuals, weights = np.random.default_rng(0).normal(size=2000) * (1 + 9 * is_noisy), 1.0 + 20 * is_noisy
    low, high = ConformalIntervals.fit(np.zeros((2000, 1)), residuals, weights).get_quantiles(0.9)
    assert np.average((low <= residuals) & (residuals <= high), weights=weights) == pytest.approx(0.9, abs=0.02)


def test_closed_form_fits_equal_weighted_ridge_regression():
    generator = torch.Generator().manual_seed(0)
    features, targets = torch.randn(50, 3, generator=generator), torch.randn(50, generator=generator)
    features = (features - features.mean(0)) / features.std(0, correction=0)
    weights, objective = 3 * torch.rand(50, generator=generator) ** 2, create_regression_objective()
    expected = linear_model.Ridge(2.0).fit(features.numpy(), targets.numpy(), weights.numpy()).coef_

    encoder = SimpleNamespace(has_uniform_feature_scale=False, prediction_feature_count=0)
    head = fit_linear_head(features, targets, objective, encoder, 2.0, weights)
    assert head.weight[0].tolist() == pytest.approx(expected, abs=1e-3)
    design = DesignMatrix(features.to_sparse(), torch.ones(50, 1))
    problem = LinearProblem(design, targets, objective, sample_weights=weights)
    fit = problem.solve(torch.tensor([[2.0], [2], [2], [0]]), torch.ones(4, 1), 50)
    assert fit.weight[:3, 0].tolist() == pytest.approx(expected, abs=1e-3)


def test_the_mean_loss_of_the_shards_equals_the_loss_of_the_batch():
    inputs, targets, weights = np.random.default_rng(0).random((3, 7), np.float32)
    dataset = EncodedDataset({"x": inputs[:, None]}, targets, np.arange(7), weights=weights)
    objective, losses = create_regression_objective(), []
    for rank in range(3):
        (batch,) = BatchLoader(dataset, 7, rank, 3)
        loss = objective.compute_weighted_loss(torch.clone, [batch.inputs["x"]], batch.targets, batch.weights)
        losses.append(loss.item() * batch.loss_weight)
    assert np.mean(losses) == pytest.approx(np.mean(weights * (inputs - targets) ** 2))


def test_mixup_counts_each_label_with_its_own_weight():
    weights = torch.tensor([1.0, 4.0, 9.0])
    batch = Batch({"pixels": torch.zeros(3, 4, 4, 1, dtype=torch.uint8)}, torch.arange(3), np.arange(3), 1, 0)
    augment = ImageAugmentation("none", False, 3, mixup=5)
    mixed = augment(replace(batch, weights=weights))
    torch.testing.assert_close(mixed.targets * mixed.weights[:, None], augment(batch).targets * weights)


def test_a_weighted_run_fits_and_scores_the_weighted_rows():
    rows = make_weighted_rows()
    fit_table(rows, "--data.sample_weight w --model.trees 30 --model.kernel_centers 20", epochs=6)
    model = zoo.load("runs/tabular/version_0/checkpoints/best.ckpt")
    assert model.data_spec.inputs.required_columns == ["x"]
    predictions = get_predictions(write_csv("new.csv", [{"x": -1}, {"x": 0.5}]))
    assert [row["prediction"] for row in predictions] == pytest.approx([-1, 0.5], abs=0.25)  # unweighted: 2.75 and 2

    scores = get_scores("--data.test t.csv")
    pairs = [[float(row[name]) for row in read_csv("scores/predictions.csv")] for name in ("target", "prediction")]
    weights = {"sample_weight": [row["w"] for row in rows]}
    assert scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(*pairs, **weights), rel=1e-4)
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(*pairs, **weights), rel=1e-4)
    assert scores["r2"] == pytest.approx(metrics.r2_score(*pairs, **weights), rel=1e-4)
    assert scores["baseline_r2"] == pytest.approx(0, abs=0.02)  # the weighted mean
    assert scores["rmse_low"] < scores["rmse"] < scores["rmse_high"]

    write_csv("t.csv", [row | {"w": 1} for row in rows])
    assert "has changed" in get_cli_error("fit --ckpt_path last.ckpt --trainer.max_epochs 7")


def test_the_baseline_class_and_the_report_are_weighted():
    rows = [row | {"y": "rare" if row["w"] > 1 else "common"} for row in make_weighted_rows(80)]
    fit_table([*rows, {"x": 0, "w": 0, "y": "ignored"}], "--data.sample_weight w")
    assert get_scores()["baseline_accuracy"] > 0.95
    assert "Weighted samples" in Path("scores/report.html").read_text("utf-8")
    assert "no confidence bounds" in get_cli_error("threshold --ckpt_path best.ckpt --positive rare --recall 0.5")


@pytest.mark.parametrize(
    ("weights", "flags", "message"),
    [
        ([1, -2], "", "is negative"),
        ([1, ""], "", "is missing"),
        ([0, 0], "", "every weight"),
        ([1, 2], "--data.sample_weight y", "also an input or a target"),
        ([1, 2], "--data.sample_weight absent", "absent"),
        ([1, 2], "--model.metrics PearsonCorrCoef", "cannot apply the weights"),
    ],
)
def test_invalid_weights_are_refused_before_training(weights, flags, message):
    rows = [{"x": index**0.5, "w": weights[index % 2], "y": 1 + index / 7} for index in range(30)]
    assert message in get_fit_table_error(rows, f"--data.sample_weight w {flags}")
    assert not Path("runs").exists()


@pytest.mark.parametrize("model_flags", ["text_finetune", "bilstm", "multimodal"], indirect=True)
def test_other_recipes_learn_from_the_heavier_rows(model_flags):
    path = next(Path().glob("*.csv"))
    target, rng = "price" if "multimodal" in model_flags else "label", np.random.default_rng(0)
    is_heavy = rng.random(120) < 0.25  # independent of the inputs
    columns = ({target: "heavy", "w": 100} if flag else {target: "light", "w": 1} for flag in is_heavy)
    write_csv(path, [row | added for row, added in zip(read_csv(path), columns, strict=True)])
    run_cli(f"fit {model_flags} --data.sample_weight w --trainer.max_epochs 1 --trainer.logger false")
    new_texts = [{"text": row["text"]} for row in make_review_rows(seed=1)]
    write_csv(path, [row | text for row, text in zip(read_csv(path), new_texts, strict=True)])
    assert np.mean([row["prediction"] == "heavy" for row in get_predictions(path)]) > 0.5


@pytest.mark.slow
def test_ddp_gives_the_weights_and_the_scores_of_one_process():
    write_csv("t.csv", make_weighted_rows(80))
    command = "fit --config tabular --data.train t.csv --data.target y --data.sample_weight w --model.hidden [8] --model.dropout 0 --model.groups 1"
    command += " --optimizer SGD --optimizer.lr 0.02 --trainer.max_epochs 1 --trainer.logger false"
    run_cli(command)
    expected = load_latest_checkpoint()
    run_distributed(2, f"{command} --trainer.strategy ddp")
    checkpoint = load_latest_checkpoint()
    torch.testing.assert_close(checkpoint["state_dict"], expected["state_dict"], rtol=0, atol=1e-4)
    scores, expected_scores = (item["callbacks"]["RunCheckpoints"]["best"] for item in (checkpoint, expected))
    assert scores == pytest.approx(expected_scores, abs=1e-3)
