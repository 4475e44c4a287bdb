"""`zoo compare`: score several checkpoints on the same samples."""

from collections.abc import Sequence
from typing import Any

from zoo.artifacts.run_directories import find_checkpoints
from zoo.config.diff import diff_configs, format_config_diff
from zoo.config.overrides import ConfigOverrides
from zoo.errors import ZooError
from zoo.evaluation.comparison import compare_evaluations
from zoo.preprocessing import PredictionOptions
from zoo.utils.formatting import format_path
from zoo.utils.log import log_info, log_table
from zoo.workflows.checkpoint_evaluator import CheckpointEvaluator


def run_compare(
    overrides: ConfigOverrides, ckpt_paths: Sequence[Any], part: str, metric: str | None, options: PredictionOptions
) -> list[dict[str, Any]]:
    """Score each checkpoint on the first one's `part` set with its own preprocessing, and return a row for each."""
    paths = find_checkpoints(ckpt_paths, overrides.options.get("trainer.default_root_dir"))
    if len(paths) < 2:
        raise ZooError("zoo compare needs two or more checkpoints: zoo compare A.ckpt B.ckpt")
    evaluators = [CheckpointEvaluator(overrides, path, single_device_command="compare") for path in paths]
    stage = "validate" if part == "val" else "test"
    evaluations = [evaluator.evaluate(stage, options, reference_data=evaluators[0].data) for evaluator in evaluators]
    names = [format_path(evaluator.path) for evaluator in evaluators]
    comparison = compare_evaluations(evaluations, names, metric)
    diffs = dict(zip(names, diff_configs([evaluator.checkpoint for evaluator in evaluators]), strict=True))
    log_table("Scores", comparison.table)
    if any(diffs.values()):
        log_table("Settings", [[name, format_config_diff(diff)] for name, diff in diffs.items()])
    for conclusion in comparison.conclusions:
        log_info("Verdict", conclusion)
    return [row | {"settings": diffs[row["checkpoint"]]} for row in comparison.rows]
