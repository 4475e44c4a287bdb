"""`ZooClassifier` and `ZooRegressor`: zoo's recipes as scikit-learn estimators."""

from collections.abc import Collection
from itertools import count
from typing import Any, Self

import numpy as np

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("zoo.sklearn needs scikit-learn 1.6 or later. Install zoo's `sklearn` extra.") from error

from zoo.api.training import ConfigLike, fit
from zoo.artifacts.checkpoints import read_checkpoint, validate_and_migrate
from zoo.artifacts.run_directories import get_custom_classes
from zoo.config.classes import find_class
from zoo.inference.trained_model import restore_model
from zoo.prediction_options import PredictionOptions
from zoo.readers import fold_name
from zoo.readers.formats import arrays
from zoo.readers.formats.frames import list_frame_columns
from zoo.utils.files import use_temporary_storage
from zoo.utils.log import discard_message, redirect_logs

# The caller does the scoring, so there is no test split and no backtest.
DEFAULT_SETTINGS = {"data.test_fraction": 0, "data.time": "none", "trainer.logger": False, "trainer.devices": 1}


class ZooEstimator(BaseEstimator):
    """The base class of the estimators. It trains as `zoo.fit` does, prints nothing, and leaves no files.

    Args:
        config: A recipe or a YAML file, or several. By default selected from the data.
        minutes: The time limit of each fit.
        settings: Any settings by dotted name, such as {"model.members": 4}.
        random_state: The seed of the initial weights and of the batch order. By default zoo's fixed seed.

    Attributes:
        model_: The `TrainedModel`, on the CPU.
        validation_scores_: The scores of the selected weights, by metric.
    """

    def __init__(
        self,
        config: ConfigLike = None,
        *,
        minutes: float | None = None,
        settings: dict[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.config = config
        self.minutes = minutes
        self.settings = settings
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "model_"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_checkpoint" in state:  # unlike the network's classes, a checkpoint stays readable in later versions
            self._restore_model()

    def _restore_model(self) -> None:
        validate_and_migrate(self._checkpoint, "The checkpoint of this estimator")
        self.model_ = restore_model(self._checkpoint, model_class=self._model_class, network=self._network)

    def _validate_targets(self, y: Any) -> np.ndarray:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        return check_array(y, ensure_2d=False, dtype=None, ensure_min_samples=2, input_name="y", estimator=self)

    def _read_columns(self, X: Any, is_training: bool) -> dict[str, Any]:
        """Return the columns of `X`, under the names that they had in `fit`."""
        is_frame = hasattr(type(X), "columns")
        if isinstance(X, list) and arrays.is_matrix(X) and any(isinstance(cell, str) for row in X for cell in row):
            X = np.array(X, object)  # NumPy would convert the numbers to strings
        options = {"dtype": None, "accept_sparse": "csr", "ensure_all_finite": "allow-nan"}
        X = validate_data(self, X, reset=is_training, skip_check_array=is_frame, **options)
        columns = list_frame_columns(X) if is_frame else list(arrays.frame_from_matrix(X).items())
        if is_training:
            self._column_names = [str(name) for name, _ in columns]
            if len(set(self._column_names)) < len(columns):
                raise ValueError("The columns of X must have different names.")
        return {name: values for name, (_, values) in zip(self._column_names, columns, strict=True)}

    def _fit_model(self, X: Any, targets: np.ndarray, sample_weight: Any, task: str) -> Self:
        """Train on `targets`, of shape (samples, outputs)."""
        self.__dict__.pop("model_", None)
        self.__dict__.pop("_checkpoint", None)
        frame = self._read_columns(X, is_training=True)
        check_consistent_length(next(iter(frame.values()), []), targets)
        settings: dict[str, Any] = dict(DEFAULT_SETTINGS)
        if not hasattr(type(X), "columns"):  # all columns of an array are features, even those that look like IDs
            settings |= {"data.include": self._column_names, "data.group": "none"}
        if self.random_state is not None:
            is_seed = isinstance(self.random_state, int | np.integer)
            seed = self.random_state if is_seed else check_random_state(self.random_state).randint(2**31 - 1)
            settings["seed_everything"] = seed
        data: dict[str, Any] = {"train": frame, "target": [], "task": task}
        for values in targets.T:
            data["target"].append(_select_unused_name(arrays.TARGET_COLUMN, frame))
            frame[data["target"][-1]] = values
        if sample_weight is not None:
            weights = np.full(len(targets), sample_weight) if np.isscalar(sample_weight) else np.asarray(sample_weight)
            if weights.shape != (len(targets),):
                raise ValueError(f"sample_weight must have the shape {(len(targets),)}, not {weights.shape}.")
            data["sample_weight"] = _select_unused_name(arrays.WEIGHT_COLUMN, frame)
            frame[data["sample_weight"]] = weights.astype(float)

        with use_temporary_storage() as directory:
            settings |= (self.settings or {}) | {"trainer.default_root_dir": str(directory / "runs")}
            run = fit(self.config, minutes=self.minutes, settings=settings, quiet=True, **data)
            self._checkpoint = read_checkpoint(run.ckpt_path)
        self._checkpoint.pop("optimizer_states", None)
        class_paths = get_custom_classes(run.config)  # the caller has trusted these to train
        self._model_class = find_class("model", run.config["model"]["class_path"]) if class_paths else None
        self._network = run.user_code.get("model.network", class_paths.get("model.network"))
        self.validation_scores_ = run.scores
        self._restore_model()
        return self

    def _compute_outputs(self, X: Any) -> np.ndarray:
        """Return the probabilities, or the numbers in the targets' units: (samples, outputs)."""
        check_is_fitted(self)
        loop = self.model_.create_prediction_loop(PredictionOptions())
        outputs = [np.empty((0, self.model_.data_spec.target.output_size))]
        with redirect_logs(discard_message):
            chunks = self.model_.iter_chunks(self._read_columns(X, is_training=False), None, skip_unreadable=False)
            outputs += [loop.compute_outputs(chunk.encoded.arrays, chunk.rows) for chunk in chunks]
        return np.concatenate(outputs)


class ZooClassifier(ClassifierMixin, ZooEstimator):
    """A classifier for arrays and data frames, with calibrated probabilities. `ZooEstimator` lists its parameters.

    Example:
        >>> cross_val_score(make_pipeline(StandardScaler(), ZooClassifier()), X, y)
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on the rows of `X`, with one class per row in `y`.

        Raises:
            ValueError: If the data or a setting is invalid.
        """
        labels = column_or_1d(self._validate_targets(y), warn=True)
        check_classification_targets(labels)
        self.classes_, indices = np.unique(labels, return_inverse=True)
        return self._fit_model(X, indices[:, None], sample_weight, "classes")

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_`: (samples, classes)."""
        outputs = self._compute_outputs(X)
        target: Any = self.model_.data_spec.target
        probabilities = np.zeros((len(outputs), len(self.classes_)))
        probabilities[:, list(map(int, target.names))] = outputs  # the model lacks a class whose weights are all 0
        return probabilities

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each row of `X`."""
        indices = self.predict_proba(X).argmax(1)
        return self.classes_[indices]


class ZooRegressor(RegressorMixin, ZooEstimator):
    """A regressor of one or several targets, for arrays and data frames. `ZooEstimator` lists its parameters.

    Example:
        >>> ZooRegressor().fit(X, y, sample_weight=weights).predict(X_new)
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on the rows of `X`, with `y` of shape (samples,) or (samples, targets).

        Raises:
            ValueError: If the data or a setting is invalid.
        """
        targets = self._validate_targets(y).astype(float)
        self._target_shape = targets.shape[1:]
        return self._fit_model(X, targets.reshape(len(targets), -1), sample_weight, "regression")

    def predict(self, X: Any) -> np.ndarray:
        """Return the predictions for the rows of `X`, in the shape that `y` had in `fit`."""
        outputs = self._compute_outputs(X)
        return outputs.reshape(len(outputs), *self._target_shape)


def _select_unused_name(stem: str, names: Collection[str]) -> str:
    """Return `stem`, with a number appended if it is among the column `names`."""
    used_names = set(map(fold_name, names))
    return next(name for index in count() if fold_name(name := f"{stem}{index or ''}") not in used_names)
