"""The loss, metrics and decoding for each type of target."""

from zoo.objectives.base import BatchOutputs, LossOptions, Objective
from zoo.objectives.classification import ClassificationObjective
from zoo.objectives.forecast import ForecastObjective
from zoo.objectives.generation import GenerationObjective, PretrainedGenerationObjective
from zoo.objectives.many_classes import MAX_STORED_LOGITS, LargeClassificationObjective, LargeMultiLabelObjective
from zoo.objectives.multi_regression import MultiRegressionObjective
from zoo.objectives.multilabel import MultiLabelObjective
from zoo.objectives.regression import RegressionObjective
from zoo.preprocessing import (
    ClassTarget,
    ForecastTarget,
    MultiLabelTarget,
    MultiNumericTarget,
    NumericTarget,
    PretrainedTextTarget,
    Target,
    TextTarget,
)


def create_objective(target: Target, options: LossOptions) -> Objective:
    """Return the objective for the type of `target`."""
    match target:
        case ClassTarget() if len(target.names) > MAX_STORED_LOGITS:
            return LargeClassificationObjective(target, options)
        case MultiLabelTarget() if len(target.names) > MAX_STORED_LOGITS:
            return LargeMultiLabelObjective(target, options)
        case ClassTarget():
            return ClassificationObjective(target, options)
        case MultiLabelTarget():
            return MultiLabelObjective(target, options)
        case MultiNumericTarget():
            return MultiRegressionObjective(target, options)
        case NumericTarget():
            return RegressionObjective(target, options)
        case ForecastTarget():
            return ForecastObjective(target, options)
        case PretrainedTextTarget():
            return PretrainedGenerationObjective(target, options)
        case TextTarget():
            return GenerationObjective(target, options)
    raise TypeError(f"There is no objective for {type(target).__name__}.")


__all__ = ["BatchOutputs", "LossOptions", "Objective", "create_objective"]
