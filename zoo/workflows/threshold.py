"""`zoo threshold`: choose a decision threshold on validation data, and store it in a new checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.artifacts.checkpoints import write_checkpoint
from zoo.artifacts.run_directories import resolve_output_target
from zoo.config.overrides import ConfigOverrides
from zoo.errors import ZooError
from zoo.evaluation.thresholds import PrecisionRecallCurve, ThresholdGoal
from zoo.objectives.calibration import CalibratedObjective
from zoo.objectives.many_classes import MAX_STORED_LOGITS
from zoo.preprocessing import CategoricalTarget, DataSpec, PredictionOptions
from zoo.utils.formatting import format_list, format_number, format_path, format_scores, format_suggestion
from zoo.utils.log import log_info, log_warning
from zoo.workflows.checkpoint_evaluator import CheckpointEvaluator

MIN_RELIABLE_POSITIVES = 30


def run_threshold(
    overrides: ConfigOverrides, ckpt_path: Any, positive: str, goal: ThresholdGoal, output: Any, overwrite: bool
) -> Path | str:
    """Write a checkpoint whose threshold for the class `positive` meets `goal`, and return its location."""
    evaluator = CheckpointEvaluator(overrides, ckpt_path, single_device_command="threshold")
    data_spec = DataSpec.from_dict(evaluator.checkpoint["zoo"]["description"])
    if not isinstance(target := data_spec.target, CategoricalTarget) or target.output_size > MAX_STORED_LOGITS:
        raise ZooError(f"A threshold requires up to {MAX_STORED_LOGITS:,} classes, but this model predicts {target}.")
    if (positive := target.get_name(positive)) not in target.names:
        suggestion = format_suggestion(positive, target.names)
        raise ZooError(f"`positive={positive}` is not among {format_list(target.names)}.{suggestion}")
    output_target = resolve_output_target(evaluator.path, "tuned.ckpt", output, overwrite, evaluator.input_paths)
    output_target.validate_writable()

    evaluation = evaluator.evaluate("validate", PredictionOptions())
    assert isinstance(evaluation.model.objective, CalibratedObjective)
    probabilities, labels = evaluation.model.objective.get_auroc_inputs(evaluation.batch_outputs)  # (samples, classes)
    is_unseen, class_index = ~evaluation.overlap_mask, target.names.index(positive)
    if not (is_positive := labels[is_unseen, class_index]).any():
        raise ZooError(f"No validation sample outside the training set is {positive!r}. Give other data as `data.val`")
    weights = None if evaluation.weights is None else evaluation.weights[is_unseen]
    if weights is not None and (goal.recall or goal.precision):
        raise ZooError(
            "`recall` and `precision` have no confidence bounds under `data.sample_weight`. Set the error costs "
            "instead, or give validation data without the weight column as `data.val`"
        )
    if goal.recall == 1:
        log_warning("Warning", "`recall=1` holds on new data only if every sample is flagged")
    if is_positive.sum() < MIN_RELIABLE_POSITIVES and not (goal.recall or goal.precision):
        log_warning("Warning", f"only {is_positive.sum()} validation samples are {positive!r}, so this is imprecise")

    groups = None if evaluation.groups is None else evaluation.groups[is_unseen]
    curve = PrecisionRecallCurve.from_predictions(probabilities[is_unseen, class_index], is_positive, groups, weights)
    scores = curve.get_row(curve.select_index(goal))
    threshold = scores.pop("threshold")
    scores["flagged"] = int((probabilities[is_unseen, class_index] >= threshold).sum())  # a count, even with weights
    log_info("Threshold", f"{format_number(threshold)} for {positive!r}. On validation: {format_scores(scores)}")

    data_spec = replace(data_spec, target=target.with_threshold(positive, threshold))
    evaluator.checkpoint["zoo"]["description"] = data_spec.to_dict()
    with output_target.stage_file() as staged_path:
        write_checkpoint(evaluator.checkpoint, staged_path)
    log_info("Saved", format_path(output_target.location))
    return output_target.location
