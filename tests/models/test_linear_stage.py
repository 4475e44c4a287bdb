"""The sparse linear stage of a multimodal model, against scikit-learn."""

import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import find_latest_file, get_scores, load_latest_checkpoint, run_cli
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import zoo
from zoo.models import TabularEnsemble
from zoo.models.initialization.linear_solver import DesignMatrix, LinearProblem
from zoo.models.initialization.variance_components import estimate_weight_variances
from zoo.networks.pretrained.text_encoder import TextEncoder
from zoo.objectives import LossOptions, create_objective
from zoo.preprocessing import NumericTarget

FILLER_WORDS = ["the", "a", "film", "book", "was", "is", "rather", "quite", "and", "then", "it", "very"]
WORD_EFFECTS = {"goodgood": 2.0, "oddodd": 0.0, "badbad": -2.0}


def make_wine_table(row_count):
    """Return rows whose points depend on a mostly unique winery, and on a word beyond the encoder's 36 tokens."""
    rng = np.random.default_rng(0)
    wineries, words = rng.integers(300, size=row_count), rng.choice(list(WORD_EFFECTS), row_count)
    effects = rng.normal(0, 1.5, 300)[wineries] + [WORD_EFFECTS[word] for word in words]
    return pd.DataFrame(
        {
            "winery": [f"estate{chr(97 + code % 26)}{chr(97 + code // 26)}" for code in wineries],
            "title": [" ".join(rng.choice(FILLER_WORDS, 6)) for _ in words],
            "review": [" ".join([*rng.choice(FILLER_WORDS, 40), word]) for word in words],
            "points": (effects + rng.normal(0, 1, row_count)).round(3),
        }
    )


def fit_rival(estimator, table):
    tfidf = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, min_df=2)
    encoders = (OneHotEncoder(handle_unknown="ignore"), ["winery"]), (tfidf, "review")
    return make_pipeline(make_column_transformer(*encoders), estimator).fit(table, table.points)


@pytest.fixture
def fit_wine_model(encoder_directory, monkeypatch):
    """Return a function that fits on the first 300 rows of a table, and returns them and the test rows."""
    monkeypatch.setattr(TabularEnsemble, "preferred_epochs", 1)

    def fit(table):
        table[:300].to_csv("train.csv", index=False)
        table[300:].to_csv("test.csv", index=False)
        run_cli(
            f"fit --config multimodal --model.backbone {encoder_directory} --data.train train.csv --data.test test.csv "
            "--data.target points --data.val_fraction 0 --trainer.max_epochs 1"
        )
        return table[:300], table[300:]

    return fit


def test_regression_matches_ridge_and_reports_importance(fit_wine_model):
    train, test = fit_wine_model(make_wine_table(600))
    with patch.object(TextEncoder, "forward", autospec=True, side_effect=TextEncoder.forward) as encode:
        rmse = get_scores(checkpoint="last.ckpt")["rmse"]
    assert rmse < root_mean_squared_error(test.points, fit_rival(RidgeCV(), train).predict(test))
    assert re.findall(r'class="name">(\w+)', Path("scores/report.html").read_text("utf-8"))[:3] == [
        "review",
        "winery",
        "title",
    ]
    # The test rows, 500 rows for the importance, and the occlusions that explain 6 errors.
    assert sum(len(call.args[1]) for call in encode.call_args_list) < 300 + 500 + 6 * 30

    # With the corrections, the training rows have the errors of new rows.
    corrections = load_latest_checkpoint()["output_corrections"]["values"][:, 0].numpy() * train.points.std()
    fitted = np.array([row["prediction"] for row in zoo.load(find_latest_file("last.ckpt")).predict(train)])
    assert root_mean_squared_error(train.points, fitted) < 0.7 * rmse
    assert root_mean_squared_error(train.points, fitted + corrections) == pytest.approx(rmse, rel=0.2)


def test_classification_matches_logistic_regression(fit_wine_model):
    table = make_wine_table(600)
    train, test = fit_wine_model(table.assign(points=pd.qcut(table.points, 3, ["a", "b", "c"]).astype(str)))
    rival_loss = log_loss(test.points, fit_rival(LogisticRegression(), train).predict_proba(test))
    assert get_scores(checkpoint="last.ckpt")["loss"] < rival_loss


def test_solver_matches_ridge_on_the_masked_samples():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(60, 9, generator=generator).relu()
    targets, mask = features.sum(1) + torch.randn(60, generator=generator), torch.arange(60) < 45
    objective = create_objective(NumericTarget(0.0, 1.0, {}), LossOptions())
    problem = LinearProblem(DesignMatrix(features[:, :5].to_sparse(), features[:, 5:]), targets, objective)
    fit = problem.solve(torch.full((9, 1), 3.0), torch.full((9, 1), 0.2), 100, mask)
    expected = Ridge(3.0, fit_intercept=False).fit(features[mask].numpy(), targets[mask].numpy())
    assert fit.output[:, 0].numpy() == pytest.approx(expected.predict(features.numpy()), abs=0.01)


def test_variance_estimates_recover_the_generating_model():
    generator = torch.Generator().manual_seed(0)
    informative, irrelevant = torch.randn(2, 400, 50, generator=generator)
    weights, noise = 0.2 * torch.randn(50, 1, generator=generator), torch.randn(400, 1, generator=generator)
    targets = informative @ weights + noise
    blocks = [informative.to_sparse(), irrelevant, torch.ones(400, 1)]
    variances, noise_variance = estimate_weight_variances(blocks, targets)
    assert variances[0] / noise_variance == pytest.approx(weights.var() / noise.var(), rel=0.25)
    assert variances[1] < 0.05 * variances[0] and variances[2] == 0
