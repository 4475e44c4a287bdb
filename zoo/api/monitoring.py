"""The `drift` command, and its result."""

from pathlib import Path
from typing import Any

from zoo.api.command import PathLike, define_command, run_isolated
from zoo.api.evaluation import READ_HELP
from zoo.api.scores import Scores
from zoo.config.overrides import SettingsLike, build_overrides


class DriftResult(Scores):
    """The contents of drift.json, as `zoo.drift` returns them. A notebook displays the report.

    Args:
        values: `has_drifted`, the ranked `shifts`, and the other entries of drift.json.
        folder: The directory or URL that holds drift.json and report.html. It is also an attribute.

    Example:
        >>> result = zoo.drift("best.ckpt", "last_week.csv")
        >>> result.has_drifted, result["shifts"][0]["name"]
    """

    @property
    def has_drifted(self) -> bool:
        """Whether any shift is both significant and large enough to matter."""
        return self["has_drifted"]


@define_command(train="The reference data, in place of the checkpoint's summary of its training data.", **READ_HELP)
def drift(
    ckpt_path: PathLike,
    input: Any,
    *,
    significance: float = 0.02,
    min_size: float = 0.1,
    skip_unreadable: bool = False,
    output: str | Path | None = None,
    overwrite: bool = False,
    settings: SettingsLike = None,
    quiet: bool = False,
    **data: Any,
) -> DriftResult:
    """Compare new data with a checkpoint's training data, and rank what has shifted.

    The command exits with status 1 if the data has drifted. `input` takes the same values as in `zoo.predict`.

    Args:
        ckpt_path: The checkpoint. A bare best.ckpt or last.ckpt is the latest run's.
        input: Images, tables or texts: paths, patterns or URLs. They need no target.
        significance: The accepted probability of a false alarm, over all tests. By default 0.02.
        min_size: The fraction of the rows that a shift must move to count as drift. By default 0.1.
        skip_unreadable: List unreadable images and skip them, instead of failing.
        output: The directory for report.html and drift.json. By default drift/ in the run.
        overwrite: Replace files that zoo did not write.

    Returns:
        The contents of drift.json, with the attributes `has_drifted` and `folder`.

    Raises:
        ZooError: If the checkpoint or `input` cannot be read, the model is a forecaster, the checkpoint has no
            summary and its training data is unavailable, or `output` cannot be written.

    Example:
        >>> result = zoo.drift("best.ckpt", "last_week.csv")
        >>> [shift["name"] for shift in result["shifts"] if shift["has_drifted"]]
    """
    from zoo.workflows.drift import run_drift

    with run_isolated(quiet):
        overrides = build_overrides(None, settings, data)
        options = significance, min_size, skip_unreadable, output, overwrite
        return DriftResult(*run_drift(overrides, ckpt_path, input, *options))
