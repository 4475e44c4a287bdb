"""Train a tabular library with its default settings, and print the test accuracy, log loss or RMSE.

Usage: tables.py LIBRARY TARGET_COLUMN {accuracy,loss,rmse} DATA_DIRECTORY SEED

The library autogluon:SECONDS is AutoGluon's best_quality preset with that time limit.
"""

import sys
from collections.abc import Callable

import numpy as np
import pandas as pd
from scoring import report_test_score

# Returns regression predictions, or class probabilities ordered by class index.
PredictFunction = Callable[[pd.DataFrame], np.ndarray]


def get_predict_method(model: object, metric: str) -> PredictFunction:
    return model.predict if metric == "rmse" else model.predict_proba


def fit_autogluon(
    train: pd.DataFrame, targets: np.ndarray, metric: str, seed: int, time_limit: str = ""
) -> PredictFunction:
    from autogluon.tabular import TabularPredictor

    model = TabularPredictor(
        "y",
        problem_type="regression" if metric == "rmse" else None,
        eval_metric={"loss": "log_loss"}.get(metric, metric),
    )
    # AutoGluon detects dates and texts only in columns of dtype object.
    object_dtypes = dict.fromkeys(train.select_dtypes("category"), object)
    options = {"presets": "best_quality", "time_limit": float(time_limit)} if time_limit else {}
    predict = get_predict_method(model.fit(train.astype(object_dtypes).assign(y=targets), **options), metric)
    return lambda test: predict(test.astype(object_dtypes)).to_numpy()


def fit_catboost(train: pd.DataFrame, targets: np.ndarray, metric: str, seed: int) -> PredictFunction:
    from catboost import CatBoostClassifier, CatBoostRegressor

    def to_string_categories(table: pd.DataFrame) -> pd.DataFrame:  # CatBoost rejects missing categorical values
        return table.assign(**{name: table[name].astype(object).fillna("").astype(str) for name in categorical_columns})

    categorical_columns = list(train.select_dtypes("category"))
    model_class = CatBoostRegressor if metric == "rmse" else CatBoostClassifier
    model = model_class(random_seed=seed, cat_features=categorical_columns, verbose=0)
    model.fit(to_string_categories(train), targets)
    return lambda test: get_predict_method(model, metric)(to_string_categories(test))


def fit_realmlp(train: pd.DataFrame, targets: np.ndarray, metric: str, seed: int) -> PredictFunction:
    from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

    model_class = RealMLP_TD_Regressor if metric == "rmse" else RealMLP_TD_Classifier
    medians = train.median(numeric_only=True)  # RealMLP rejects missing numeric values
    model = model_class(random_state=seed).fit(train.fillna(medians), targets)
    return lambda test: get_predict_method(model, metric)(test.fillna(medians))


def fit_lightgbm(train: pd.DataFrame, targets: np.ndarray, metric: str, seed: int) -> PredictFunction:
    from lightgbm import LGBMClassifier, LGBMRegressor

    model_class = LGBMRegressor if metric == "rmse" else LGBMClassifier
    return get_predict_method(model_class(random_state=seed).fit(train, targets), metric)


def fit_fastai(train: pd.DataFrame, targets: np.ndarray, metric: str, seed: int) -> PredictFunction:
    from fastai.tabular import all as tabular

    tabular.set_seed(seed)
    is_regression = metric == "rmse"
    medians = train.median(numeric_only=True)
    loaders = tabular.TabularDataLoaders.from_df(
        # fastai does not scale a regression target, and underfits an unscaled one.
        train.fillna(medians).assign(y=targets / targets.std() if is_regression else targets),
        procs=[tabular.Categorify, tabular.Normalize],
        cat_names=list(train.select_dtypes("category")),
        cont_names=list(medians.index),
        y_names="y",
        y_block=tabular.RegressionBlock() if is_regression else tabular.CategoryBlock(),
    )
    learner = tabular.tabular_learner(loaders)
    learner.fit_one_cycle(5)

    def predict(test: pd.DataFrame) -> np.ndarray:
        outputs = learner.get_preds(dl=loaders.test_dl(test.fillna(medians)))[0].numpy()
        return outputs[:, 0] * targets.std() if is_regression else outputs

    return predict


def compute_score(predictions: np.ndarray, test_targets: np.ndarray, metric: str) -> float:
    if metric == "rmse":
        return ((predictions - test_targets) ** 2).mean() ** 0.5
    if metric == "loss":
        return -np.log(predictions[np.arange(len(test_targets)), test_targets].clip(1e-15)).mean()
    return (predictions.argmax(1) == test_targets).mean()


FIT_FUNCTIONS = {
    "autogluon": fit_autogluon,
    "catboost": fit_catboost,
    "realmlp": fit_realmlp,
    "lightgbm": fit_lightgbm,
    "fastai": fit_fastai,
}


def main(library: str, target_column: str, metric: str, data_directory: str, seed: str) -> None:
    splits = [pd.read_csv(f"{data_directory}/{split}.csv") for split in ("train", "test")]
    table = pd.concat(splits, ignore_index=True)
    train_row_count = len(splits[0])
    values = table.pop(target_column).to_numpy()
    train_targets, test_targets = np.split(values if metric == "rmse" else pd.factorize(values)[0], [train_row_count])
    table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
    library, *options = library.split(":")
    predict = FIT_FUNCTIONS[library](table[:train_row_count], train_targets, metric, int(seed), *options)
    report_test_score(lambda: compute_score(predict(table[train_row_count:]), test_targets, metric))


if __name__ == "__main__":
    main(*sys.argv[1:])
