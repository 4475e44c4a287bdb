"""The scikit-learn estimators."""

import pickle
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import make_churn_rows
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import zoo
from zoo.config import resolver
from zoo.config.parser import ZooCLI
from zoo.sklearn import ZooClassifier, ZooRegressor

TINY_SETTINGS = {
    "model.hidden": [8],
    "model.members": 1,
    "model.groups": 1,
    "model.trees": 0,
    "model.kernel_centers": 0,
}
REPEATED_ROWS = "repeating a row changes the batches and the validation split, which a weight does not"
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": REPEATED_ROWS,
    "check_sample_weight_equivalence_on_sparse_data": REPEATED_ROWS,
}


def test_the_classifier_is_the_model_of_zoo_fit_and_leaves_nothing(monkeypatch, capfd):
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    frame, settings = pd.DataFrame(make_churn_rows(100)), {"trainer.max_epochs": 2}
    inputs = frame.drop(columns="status")
    classifier = ZooClassifier(settings=settings).fit(inputs, frame["status"])
    probabilities = pickle.loads(pickle.dumps(classifier)).predict_proba(inputs.assign(plan="unseen"))
    assert capfd.readouterr() == ("", "")
    assert [path for path in Path().rglob("*") if not path.name.startswith("torchinductor")] == []

    run = zoo.fit(train=frame, target="status", test_fraction=0, settings=settings, quiet=True)
    expected = run.predict(inputs.assign(plan="unseen"), as_frame=True)
    assert np.array_equal(probabilities, expected[[f"probability_{name}" for name in classifier.classes_]])
    assert classifier.validation_scores_ == run.scores


def test_a_grid_search_of_a_pipeline_passes_settings_and_weights():
    inputs = np.random.default_rng(0).normal(size=(160, 1))
    is_outlier = np.arange(160) % 4 == 0
    targets = np.hstack([inputs, -inputs]) + 10 * is_outlier[:, None]
    grid = {"zooregressor__settings": [TINY_SETTINGS | {"trainer.max_epochs": count} for count in (1, 5)]}
    rows = np.flatnonzero(~is_outlier)
    search = GridSearchCV(make_pipeline(StandardScaler(), ZooRegressor()), grid, cv=[(np.arange(120), rows[-30:])])
    search.fit(inputs, targets, zooregressor__sample_weight=np.where(is_outlier, 1e-3, 1))
    assert search.best_index_ == 1
    assert search.predict([[0.5]])[0] == pytest.approx([0.5, -0.5], abs=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("estimator_class", [ZooClassifier, ZooRegressor])
def test_check_estimator(estimator_class, monkeypatch):
    # The checks fit about 80 times, and parsing the same settings would take half of each fit.
    parse_arguments = cache(lambda arguments, class_names: ZooCLI(list(arguments), dict(class_names)))
    monkeypatch.setattr(resolver, "ZooCLI", lambda flags, names: parse_arguments(tuple(flags), tuple(names.items())))
    settings = {"trainer.max_epochs": 1, "data.batch_size": 10, "data.val_fraction": 0, "optimizer.lr": 0.15}
    estimator = estimator_class("tabular", settings=TINY_SETTINGS | settings)
    results = check_estimator(estimator, expected_failed_checks=EXPECTED_FAILURES, on_fail=None, on_skip=None)
    assert {
        result["check_name"]: str(result["exception"])[:400] for result in results if result["status"] == "failed"
    } == {}
