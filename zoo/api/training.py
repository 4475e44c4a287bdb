"""The commands that train: `fit`, `crossval`, `tune` and `lr_find`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from zoo.api.command import PathLike, define_command, run_isolated
from zoo.api.run import Run
from zoo.api.scores import Scores
from zoo.config.overrides import SettingsLike, build_overrides
from zoo.utils.clock import read_clock
from zoo.utils.user_code import CODE_SETTINGS, is_code

if TYPE_CHECKING:
    from zoo.config.resolver import ResolvedConfig

ConfigLike = PathLike | dict | list | None
TRAINING_DATA_HELP = {
    "train": "Tables or class directories: paths, patterns, archives or URLs.",
    "target": "The column to predict.",
    "text": "The column that holds the texts.",
    "image": "The column that holds the images, or their file names.",
    "val": "The validation set. By default it is split from the training data.",
    "test": "The test set. By default it is split from the training data.",
    "sample_weight": "The column with each row's weight in the loss and the scores.",
    "group": "A column, such as a patient ID, whose groups each stay in one split.",
    "time": "The date column that orders the rows for a backtest, or none. By default it is detected.",
}


@define_command(**TRAINING_DATA_HELP)
def fit(
    config: ConfigLike = None,
    *,
    minutes: float | None = None,
    ckpt_path: PathLike | None = None,
    settings: SettingsLike = None,
    quiet: bool = False,
    **data: Any,
) -> Run:
    """Train a model, or resume a run.

    The run is written to runs/<recipe>/version_N/. Arrays are given as `train=(inputs, targets)`.

    Args:
        config: A recipe or a YAML file, or several. By default selected from the data.
        minutes: The time limit, without downloads. It selects the model's size and the number of steps.
        ckpt_path: The checkpoint to resume. A bare last.ckpt is the latest run's.

    Returns:
        The `Run`, with its directory, best checkpoint and validation scores.

    Raises:
        ZooError: If a setting or the data is invalid, `minutes` is too short, or memory runs out.
        KeyboardInterrupt: On Ctrl-C, after saving last.ckpt.

    Example:
        >>> run = zoo.fit("tabular", train="houses.csv", target="price", settings={"trainer.max_epochs": 5})
        >>> run.test()["rmse"]
    """
    start_time = read_clock()  # the time limit includes the imports
    from zoo.workflows.fit import run_fit

    with run_isolated(quiet):
        resolved = _resolve_training_config(config, settings, data, ckpt_path)
        checkpoints, prepared = run_fit(resolved, minutes, start_time)
    return _build_run(checkpoints.run_directory, checkpoints.best, checkpoints.config, prepared, resolved, quiet)


@define_command(**TRAINING_DATA_HELP)
def crossval(
    config: ConfigLike = None,
    *,
    folds: int = 5,
    overwrite: bool = False,
    settings: SettingsLike = None,
    quiet: bool = False,
    **data: Any,
) -> Scores:
    """Cross-validate a recipe. If repeated, it continues where it stopped.

    Args:
        config: A recipe or a YAML file, or several. By default selected from the data.
        folds: The number of folds. By default 5.
        overwrite: Replace result files that have been edited.

    Returns:
        Each metric's mean and standard deviation over the folds. The result's `folder` also holds the
        out-of-fold predictions.

    Raises:
        ZooError: If `folds` is below 2, or a setting or the data is invalid.

    Example:
        >>> zoo.crossval("tabular", train="houses.csv", target="price", folds=3)["rmse"]
    """
    from zoo.workflows.crossval import run_crossval

    with run_isolated(quiet):
        return Scores(*run_crossval(_resolve_training_config(config, settings, data), folds, overwrite))


@define_command(**TRAINING_DATA_HELP)
def tune(
    config: ConfigLike = None,
    *,
    minutes: float | None = None,
    trials: int | None = None,
    storage: str | None = None,
    settings: SettingsLike = None,
    quiet: bool = False,
    **data: Any,
) -> Run:
    """Search for a recipe's best hyperparameters. If repeated, it continues the search.

    The recipe defines the search space. A setting such as `{"search.data.batch_size": [16, 32]}` changes it.

    Args:
        config: A recipe or a YAML file, or several. By default selected from the data.
        minutes: The time limit of this call.
        trials: The total number of trials. By default 20, if there is no time limit.
        storage: The URL of a database, through which several machines share a search.

    Returns:
        The `Run` of the best trial.

    Raises:
        ZooError: If a setting, the search space or the data is invalid, or there is no validation set.

    Example:
        >>> zoo.tune("tabular", train="houses.csv", target="price", minutes=2).scores
    """
    from zoo.workflows.tune import run_tune

    with run_isolated(quiet):
        resolved = _resolve_training_config(config, settings, data)
        return _build_run(*run_tune(resolved, minutes, trials, storage), resolved, quiet)


@define_command(**TRAINING_DATA_HELP)
def lr_find(
    config: ConfigLike = None,
    *,
    steps: int = 120,
    output: str | Path | None = None,
    overwrite: bool = False,
    settings: SettingsLike = None,
    quiet: bool = False,
    **data: Any,
) -> float:
    """Run a learning rate range test, and suggest a learning rate.

    Args:
        config: A recipe or a YAML file, or several. By default selected from the data.
        steps: The number of steps in the test. By default 120.
        output: The plot's PNG file. By default lr_find.png beside the recipe's runs.
        overwrite: Replace a file that zoo did not write.

    Returns:
        The suggested value of `optimizer.lr`.

    Raises:
        ZooError: If a setting or the data is invalid, or `output` cannot be written.

    Example:
        >>> zoo.lr_find("tabular", train="houses.csv", target="price")
    """
    from zoo.workflows.lr_find import run_lr_find

    with run_isolated(quiet):
        return run_lr_find(_resolve_training_config(config, settings, data), steps, output, overwrite)


def _resolve_training_config(
    config: ConfigLike, settings: SettingsLike, data: dict[str, Any], ckpt_path: PathLike | None = None
) -> "ResolvedConfig":
    from zoo.config.data_keywords import normalize_data_keywords
    from zoo.config.resolver import resolve_config

    overrides = build_overrides(config, settings, normalize_data_keywords(data))
    return resolve_config(overrides, ckpt_path, is_training=True)


def _build_run(
    directory: Path | None, scores: dict, config: dict, prepared_data: Any, resolved: "ResolvedConfig", quiet: bool
) -> Run:
    """Return the `Run` for a training workflow's results."""
    from zoo.storage.locations import is_path_spec

    sources = {name: resolved.unparsed_values.get(f"data.{name}") for name in ("train", "val", "test")}
    in_memory_data = {name: source for name, source in sources.items() if not (source is None or is_path_spec(source))}
    split_names = tuple(dict.fromkeys([*prepared_data.datasets, *prepared_data.split.scored_splits]))
    user_code = {name: value for name in CODE_SETTINGS if is_code(value := resolved.unparsed_values.get(name))}
    return Run(directory and directory.absolute(), scores, config, split_names, in_memory_data, user_code, quiet)
