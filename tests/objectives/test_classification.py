import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn import metrics
from torch import nn

from zoo import ZooError
from zoo.objectives import LossOptions, create_objective
from zoo.preprocessing import ClassTarget, PredictionOptions


def build_objective(counts, **options):
    return create_objective(ClassTarget([f"c{n}" for n in range(len(counts))], counts), LossOptions(**options))


@pytest.mark.filterwarnings("ignore:y_pred contains class_count not in y_true")
@pytest.mark.parametrize(("class_count", "present_count"), [(2, 2), (5, 5), (6, 4)])
@pytest.mark.parametrize("scale", [0.2, 3])  # at 0.2, logits could be mistaken for probabilities
def test_scores_equal_scikit_learn(class_count, present_count, scale):
    rng = np.random.default_rng(class_count)
    targets = rng.geometric(0.4, 300).clip(max=present_count) - 1
    logits = (scale * (rng.random((300, class_count)) + 0.4 * np.eye(class_count)[targets])).astype("f4")
    probabilities, predicted = softmax(logits.astype("f8"), 1), logits.argmax(1)
    areas = [metrics.roc_auc_score(targets == index, probabilities[:, index]) for index in range(present_count)]
    assert build_objective([1] * class_count).compute_scores({"output": logits, "target": targets}) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(targets, predicted),
            "balanced_accuracy": metrics.balanced_accuracy_score(targets, predicted),
            "macro_f1": metrics.f1_score(targets, predicted, average="macro"),
            "auroc": np.mean(areas),
            "loss": metrics.log_loss(targets, probabilities, labels=range(class_count)),
        },
        abs=1e-4,
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, -(np.log(0.8) + np.log(0.4)) / 2),
        ({"focal_gamma": 2}, -(0.2**2 * np.log(0.8) + 0.6**2 * np.log(0.4)) / 2),
        ({"class_weights": "balanced"}, -(2 / 3 * np.log(0.8) + 2 * np.log(0.4)) / 2),
        ({"class_weights": {"c1": 5}}, -(0.5 * np.log(0.8) + 2.5 * np.log(0.4)) / 2),
        ({"label_smoothing": 0.2}, -(0.9 * np.log(0.8 * 0.4) + 0.1 * np.log(0.2 * 0.6)) / 2),
    ],
)
def test_losses_match_their_formulas(options, expected):
    logits, targets = torch.tensor([[0.8, 0.2], [0.6, 0.4]]).log(), torch.tensor([0, 1])
    for target_format in (targets, torch.eye(2)):
        loss = build_objective([30, 10], **options).compute_loss(nn.Identity(), [logits], target_format)
        assert loss.item() == pytest.approx(expected)


def test_weight_for_an_unknown_class_is_rejected():
    with pytest.raises(ZooError, match=r"model.class_weights.*cat"):
        build_objective([1, 1], class_weights={"cat": 2})


def test_threshold_and_probability_columns():
    binary, outputs = build_objective([1, 1]), {"output": np.log([[0.7, 0.3]], dtype="f4")}
    assert binary.format_predictions(outputs)["prediction"] == ["c0"]
    binary.prediction_options = PredictionOptions(threshold=0.25)
    columns = binary.format_predictions(outputs)
    assert (columns["prediction"], columns["confidence"]) == (["c1"], [pytest.approx(0.3)])
    for class_count, column_count in ((20, 22), (21, 2)):
        assert (
            len(build_objective([1] * class_count).format_predictions({"output": np.zeros((1, class_count))}))
            == column_count
        )


def test_macro_f1_includes_predicted_only_classes_and_excludes_absent_ones():
    targets, predicted = np.array([0, 0, 1, 1]), np.array([0, 2, 1, 1])
    macro_f1 = build_objective([1] * 4).compute_scores({"output": np.eye(4)[predicted], "target": targets})["macro_f1"]
    assert macro_f1 == pytest.approx(metrics.f1_score(targets, predicted, average="macro"))
    assert macro_f1 == pytest.approx((2 / 3 + 1 + 0) / 3)
