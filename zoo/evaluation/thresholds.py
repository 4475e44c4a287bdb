"""Precision and recall at each decision threshold for one class, and the choice of a threshold."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import Self

import numpy as np

from zoo.errors import ZooError
from zoo.evaluation.confidence_intervals import Interval, estimate_proportion, get_unit_indices
from zoo.evaluation.lower_bounds import CONFIDENCE_LEVEL, GroupedProportions, choose_sequence_starts


@dataclass(frozen=True)
class ThresholdGoal:
    """A minimum recall or precision, or the error costs to minimize. With none, the goal is the best F1."""

    recall: float | None = None
    precision: float | None = None
    false_positive_cost: float | None = None
    false_negative_cost: float | None = None

    def __post_init__(self) -> None:
        has_costs = self.false_positive_cost is not None or self.false_negative_cost is not None
        if sum((self.recall is not None, self.precision is not None, has_costs)) > 1:
            raise ZooError("Set only one of `recall`, `precision`, and the false positive and false negative costs.")
        for name, value in vars(self).items():
            maximum = math.inf if name.endswith("cost") else 1
            if value is not None and not (0 < value <= maximum and math.isfinite(value)):
                limit = "" if maximum > 1 else ", and at most 1"
                raise ZooError(f"`{name}` must be above 0{limit}, not {value}.")


@dataclass(frozen=True)
class PrecisionRecallCurve:
    """The counts at each threshold, from the highest, which flags no sample, to 0, which flags all."""

    thresholds: np.ndarray  # each halfway between two samples' probabilities
    true_positives: np.ndarray
    predicted_positives: np.ndarray
    # For each sample, from the highest probability to the lowest.
    is_positive: np.ndarray
    unit_indices: np.ndarray  # equal within a group

    @classmethod
    def from_predictions(
        cls,
        probabilities: np.ndarray,
        labels: np.ndarray,
        groups: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> Self:
        """Return the curve for the positive class's `probabilities`, given boolean `labels`.

        With sample `weights`, its counts are sums of weights, for which `select_index` has no lower bounds.
        """
        negated, ranks = np.unique(-probabilities, return_inverse=True)
        thresholds = np.concatenate([[(1 - negated[0]) / 2], -(negated[:-1] + negated[1:]) / 2, [0]])
        true_positives = np.append(0, np.bincount(ranks, labels if weights is None else labels * weights).cumsum())
        predicted_positives = np.append(0, np.bincount(ranks, weights).cumsum())
        true_positives = true_positives.astype(predicted_positives.dtype)
        order = np.argsort(ranks)
        units = get_unit_indices(len(labels), groups)
        return cls(thresholds, true_positives, predicted_positives, labels[order], units[order])

    @property
    def recalls(self) -> np.ndarray:
        return self.true_positives / self.true_positives[-1]

    @property
    def precisions(self) -> np.ndarray:
        return self.true_positives / np.where(self.predicted_positives, self.predicted_positives, np.nan)

    @property
    def f1_scores(self) -> np.ndarray:
        return 2 * self.true_positives / (self.predicted_positives + self.true_positives[-1])

    def select_index(self, goal: ThresholdGoal) -> int:
        """Return the index of the best threshold for `goal`. Raise ZooError if none reaches it."""
        if goal.recall == 1:  # no lower bound reaches 1, but the threshold 0 has that recall by definition
            return len(self.thresholds) - 1
        if goal.recall:
            return self._select_by_lower_bound("recall", goal.recall)
        if goal.precision:
            return self._select_by_lower_bound("precision", goal.precision)
        if not (goal.false_positive_cost or goal.false_negative_cost):
            return int(self.f1_scores.argmax())
        false_positive_costs = (self.predicted_positives - self.true_positives) * (goal.false_positive_cost or 1)
        false_negative_costs = (self.true_positives[-1] - self.true_positives) * (goal.false_negative_cost or 1)
        return int((false_positive_costs + false_negative_costs).argmin())

    def _select_by_lower_bound(self, metric: str, minimum: float) -> int:
        """Return the best threshold's index among those whose lower bound reaches `minimum`."""
        find_index = self._find_recall_index if metric == "recall" else self._find_precision_index
        if (index := find_index(minimum)) is not None:
            return index
        percents = range(1, math.ceil(100 * minimum))
        max_percent = bisect_left(percents, True, key=lambda percent: find_index(percent / 100) is None)
        unit_count = self.unit_indices.max() + 1
        groups = f" in {unit_count:,} groups" if unit_count < len(self.unit_indices) else ""
        lower_goal = f", or lower the goal: `{metric}={max_percent / 100}`" if max_percent else "."
        raise ZooError(
            f"No threshold reaches `{metric}={minimum}` with {CONFIDENCE_LEVEL:.0%} confidence, on "
            f"{len(self.unit_indices):,} validation samples{groups}, of which {self.true_positives[-1]:,} are "
            f"positive.\nProvide more validation data with `data.val`{lower_goal}"
        )

    def _find_recall_index(self, minimum: float) -> int | None:
        """Return the index of the highest threshold that passes. Recall is monotonic, so one sequence suffices."""
        recalls = GroupedProportions.compute_recalls(self.is_positive, self.unit_indices)
        indices = np.arange(len(self.predicted_positives))[::-1]
        passed = recalls.run_sequential_tests(self.predicted_positives[indices], minimum, [0])
        return int(indices[passed].min()) if passed.any() else None

    def _find_precision_index(self, minimum: float) -> int | None:
        """Return the index of the highest threshold with the best recall, among those that pass."""
        precisions = GroupedProportions.compute_precisions(self.is_positive, self.unit_indices)
        starts = choose_sequence_starts(self.predicted_positives, minimum)
        passed = precisions.run_sequential_tests(self.predicted_positives, minimum, starts)
        return int(np.where(passed, self.true_positives, -1).argmax()) if passed.any() else None

    def get_row(self, index: int) -> dict[str, float]:
        """Return the threshold at `index`, with its flagged count and scores."""
        return {
            "threshold": float(self.thresholds[index]),
            "flagged": int(self.predicted_positives[index]),
            "precision": float(self.precisions[index]),
            "recall": float(self.recalls[index]),
            "f1": float(self.f1_scores[index]),
        }


def estimate_precision_recall(
    is_flagged: np.ndarray, is_positive: np.ndarray, groups: np.ndarray | None = None, weights: np.ndarray | None = None
) -> dict[str, tuple[float, Interval]]:
    """Return the precision and the recall of the decisions `is_flagged`, each with its confidence interval."""
    return {
        "precision": estimate_proportion(is_positive, is_flagged, groups, weights),
        "recall": estimate_proportion(is_flagged, is_positive, groups, weights),
    }
