"""The commands that score or list checkpoints, and those that derive a new checkpoint from them."""

from pathlib import Path
from typing import Any, Literal

from zoo.api.command import PathLike, define_command, run_isolated
from zoo.api.scores import Scores
from zoo.config.overrides import SettingsLike, build_overrides
from zoo.prediction_options import PredictionOptions
from zoo.utils.options import SCORING, add_options, pop_options

READ_HELP = {
    "encoding": "The encoding of a file that is not UTF-8.",
    "columns": "The column names, for a file with no header.",
    "decimal": "The decimal mark, if it differs from the training file's.",
    "day_first": "Whether 01/02/2024 is in February, if the file is ambiguous.",
    "root": "The directory of the images that a table names.",
}


@define_command(val="Other data to score.", **READ_HELP)
@add_options(PredictionOptions, SCORING)
def validate(
    ckpt_path: PathLike,
    *,
    output: str | Path | None = None,
    overwrite: bool = False,
    settings: SettingsLike = None,
    quiet: bool = False,
    **data: Any,
) -> Scores:
    """Score a checkpoint on its validation set, or on other data.

    Args:
        ckpt_path: The checkpoint or ONNX export. A bare best.ckpt or last.ckpt is the latest run's.
        output: The directory for the results. By default validate/ in the run. Data other than the run's
            own gets its own directory, validate-<name>-<hash>/.
        overwrite: Replace files that zoo did not write.
        interval: The coverage of the prediction intervals to score. By default 0.9.

    Returns:
        The contents of metrics.json. The result's `folder` also holds report.html and predictions.csv.

    Raises:
        ZooError: If the checkpoint or the data cannot be read, a setting conflicts with the checkpoint,
            or `output` cannot be written.

    Example:
        >>> zoo.validate("best.ckpt")["rmse"]
    """
    from zoo.workflows.evaluate import run_score

    with run_isolated(quiet):
        prediction_options = PredictionOptions(**pop_options(PredictionOptions, data, SCORING))
        overrides = build_overrides(None, settings, data)
        return Scores(*run_score(overrides, ckpt_path, "validate", prediction_options, output, overwrite))


@define_command(test="Other data to score.", **READ_HELP)
@add_options(PredictionOptions, SCORING)
def test(
    ckpt_path: PathLike,
    *,
    output: str | Path | None = None,
    overwrite: bool = False,
    settings: SettingsLike = None,
    quiet: bool = False,
    **data: Any,
) -> Scores:
    """Score a checkpoint on its test set, or on other data.

    Args:
        ckpt_path: The checkpoint or ONNX export. A bare best.ckpt or last.ckpt is the latest run's.
        output: The directory for the results. By default test/ in the run. Data other than the run's own
            gets its own directory, test-<name>-<hash>/.
        overwrite: Replace files that zoo did not write.
        interval: The coverage of the prediction intervals to score. By default 0.9.

    Returns:
        The contents of metrics.json. The result's `folder` also holds report.html and predictions.csv.

    Raises:
        ZooError: If the checkpoint or the data cannot be read, a setting conflicts with the checkpoint,
            or `output` cannot be written.

    Example:
        >>> scores = zoo.test("best.ckpt", test="new-houses.csv")
        >>> scores["rmse"], scores["rmse_low"], scores["rmse_high"]
    """
    from zoo.workflows.evaluate import run_score

    with run_isolated(quiet):
        prediction_options = PredictionOptions(**pop_options(PredictionOptions, data, SCORING))
        overrides = build_overrides(None, settings, data)
        return Scores(*run_score(overrides, ckpt_path, "test", prediction_options, output, overwrite))


@define_command(test="Other data to score.")
def compare(
    *checkpoints: PathLike,
    part: Literal["test", "val"] = "test",
    metric: str | None = None,
    beam_size: int | None = None,
    settings: SettingsLike = None,
    quiet: bool = False,
    **data: Any,
) -> list[dict[str, Any]]:
    """Score checkpoints on the first one's test set, and rank them.

    Args:
        *checkpoints: Two or more checkpoints or `Run`s, or one list of them.
        part: The split to score. val leaves the test set unused until the end.
        metric: The metric to rank by. By default the task's main metric.
        beam_size: The beam width for generation. By default 5; 1 is greedy search.

    Returns:
        One dictionary per checkpoint, from best to worst. It holds `checkpoint`, the score, the confidence
        interval of the difference from the best, and the `settings` in which the checkpoint differs.

    Raises:
        ZooError: If there are fewer than two checkpoints, or they do not predict the same target.

    Example:
        >>> best, other = zoo.compare("a.ckpt", "b.ckpt")
        >>> best["checkpoint"], other["difference_low"], other["difference_high"]
    """
    from zoo.workflows.compare import run_compare

    paths = _unpack_checkpoints(checkpoints)
    with run_isolated(quiet):
        overrides = build_overrides(None, settings, _get_in_memory_data(paths[0]) | data if paths else data)
        return run_compare(overrides, paths, part, metric, PredictionOptions(beam_size=beam_size))


@define_command()
def runs(root: str | Path | None = None, *, quiet: bool = False) -> list[dict[str, Any]]:
    """List the runs, with their validation scores and the settings in which they differ.

    Args:
        root: The directory that holds the runs. By default runs.

    Returns:
        One dictionary per run, from oldest to newest, with the keys `run`, `scores` and `settings`.

    Raises:
        ZooError: If `root` holds no run with a checkpoint.

    Example:
        >>> zoo.runs()[-1]["scores"]
    """
    from zoo.workflows.runs import list_runs

    with run_isolated(quiet):
        return list_runs(root)


@define_command()
def ensemble(
    *checkpoints: PathLike, output: str | Path = "ensemble.ckpt", overwrite: bool = False, quiet: bool = False
) -> Path | str:
    """Combine checkpoints into one that averages their predictions.

    Args:
        *checkpoints: Two or more checkpoints or `Run`s, or one list of them.
        output: The checkpoint to write. By default ensemble.ckpt.
        overwrite: Replace a file that zoo did not write.

    Returns:
        The new checkpoint's path, or its URL.

    Raises:
        ZooError: If there are fewer than two checkpoints, their targets differ, or they generate text.

    Example:
        >>> zoo.test(zoo.ensemble("a.ckpt", "b.ckpt"))
    """
    from zoo.workflows.ensemble import run_ensemble

    with run_isolated(quiet):
        return run_ensemble(_unpack_checkpoints(checkpoints), output, overwrite)


@define_command(val="Other data on which to select the threshold.")
def threshold(
    ckpt_path: PathLike,
    *,
    positive: str,
    recall: float | None = None,
    precision: float | None = None,
    false_positive_cost: float | None = None,
    false_negative_cost: float | None = None,
    output: str | Path | None = None,
    overwrite: bool = False,
    settings: SettingsLike = None,
    quiet: bool = False,
    **data: Any,
) -> Path | str:
    """Select and store a class's decision threshold, by default for the best validation F1.

    Args:
        ckpt_path: The checkpoint. A bare best.ckpt or last.ckpt is the latest run's.
        positive: The positive class or label.
        recall: Select the highest threshold that reaches this recall with 95% confidence.
        precision: Select the highest recall that reaches this precision with 95% confidence.
        false_positive_cost: The cost of a false positive, to minimize the total cost. By default 1.
        false_negative_cost: The cost of a false negative, to minimize the total cost. By default 1.
        output: The checkpoint to write. By default tuned.ckpt in the run.
        overwrite: Replace a file that zoo did not write.

    Returns:
        The new checkpoint's path, or its URL.

    Raises:
        ZooError: If the model is not a classifier, `positive` is not one of its classes, or the goal
            cannot be reached.

    Example:
        >>> tuned = zoo.threshold("best.ckpt", positive="Churned", recall=0.9)
    """
    from zoo.evaluation.thresholds import ThresholdGoal
    from zoo.workflows.threshold import run_threshold

    with run_isolated(quiet):
        goal = ThresholdGoal(recall, precision, false_positive_cost, false_negative_cost)
        overrides = build_overrides(None, settings, _get_in_memory_data(ckpt_path) | data)
        return run_threshold(overrides, ckpt_path, str(positive), goal, output, overwrite)


def _unpack_checkpoints(checkpoints: tuple) -> list:
    """Return the checkpoints, whether they were passed as separate arguments or as one list."""
    is_one_list = len(checkpoints) == 1 and isinstance(checkpoints[0], list | tuple)
    return list(checkpoints[0] if is_one_list else checkpoints)


def _get_in_memory_data(checkpoint: PathLike) -> dict[str, Any]:
    """Return the data frames that `checkpoint` was trained on, if it is a `Run`."""
    return getattr(checkpoint, "in_memory_data", {})
