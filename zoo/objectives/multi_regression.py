"""Regression of several numeric targets."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from zoo.errors import ZooError
from zoo.objectives.base import LOWER_IS_BETTER, BatchOutputs, LossOptions, Objective, Scorer
from zoo.objectives.extra_metrics import MetricInputs, MetricTask
from zoo.objectives.regression import RegressionObjective
from zoo.preprocessing import BatchIndexable, MultiNumericTarget
from zoo.preprocessing.targets.multi_numeric import MultiNumericIntervals


class MultiRegressionObjective(Objective):
    """The mean loss of the standardized targets, and each target's metrics with their means."""

    target: MultiNumericTarget
    baseline_name = RegressionObjective.baseline_name
    is_regression = True

    def __init__(self, target: MultiNumericTarget, options: LossOptions) -> None:
        super().__init__(target, options, target.output_size)
        self._members = [RegressionObjective(member, options) for member in target.members]
        names = self._members[0].metric_names
        # The main metric must not depend on the targets' units, as the mean RMSE does.
        self.mean_names = tuple(dict.fromkeys(["rmsle" if "rmsle" in names else "r2", *names]))
        self.metric_names = (*self.mean_names, *(prefix + name for prefix in target.column_prefixes for name in names))

    @property
    def members(self) -> list[RegressionObjective]:
        """The objective of each target."""
        for member, target in zip(self._members, self.target.members, strict=True):
            member.target = target  # a backtest replaces `self.target`
        return self._members

    def compute_sample_losses(self, output: Tensor, targets: Tensor) -> Tensor:
        return self._members[0].loss_fn(output, targets.float(), reduction="none").mean(1)

    def postprocess_output(self, output: Tensor) -> Tensor:
        return torch.cat([member.postprocess_output(output[:, i : i + 1]) for i, member in enumerate(self.members)], 1)

    def average_predictions(self, predictions: Tensor) -> Tensor:
        members = enumerate(self.members)
        return torch.cat([member.average_predictions(predictions[..., i : i + 1]) for i, member in members], 1)

    def decode_output(self, output: np.ndarray) -> np.ndarray:
        return self.postprocess_output(torch.from_numpy(output)).numpy()

    def _iter_member_outputs(self, outputs: BatchOutputs) -> Iterator[tuple[RegressionObjective, BatchOutputs]]:
        """Yield each member, and `outputs` with only its target's column."""
        for index, member in enumerate(self.members):
            columns = {key: outputs[key][:, index] for key in ("target", "reference") if key in outputs}
            yield member, outputs | columns | {"output": outputs["output"][:, index : index + 1]}

    def fit_intervals(
        self, outputs: BatchOutputs, arrays: dict[str, BatchIndexable], rows: np.ndarray
    ) -> MultiNumericIntervals:
        pairs = self._iter_member_outputs(outputs)
        return MultiNumericIntervals([vars(member.fit_intervals(columns, arrays, rows)) for member, columns in pairs])

    def compute_eval_losses(self, outputs: BatchOutputs) -> np.ndarray:
        pairs = self._iter_member_outputs(outputs)
        return np.mean([member.compute_eval_losses(columns) for member, columns in pairs], 0)

    def build_default_scorer(self, outputs: BatchOutputs) -> Scorer:
        scorers = [member.build_default_scorer(columns) for member, columns in self._iter_member_outputs(outputs)]

        def compute_metrics(counts: np.ndarray) -> dict[str, float]:
            results = [scorer(counts) for scorer in scorers]
            means = {name: sum(result[name] for result in results) / len(results) for name in self.mean_names}
            return means | self.target.merge_results(results)

        return compute_metrics

    def is_lower_better(self, name: str) -> bool:
        return name.rpartition("_")[2] in LOWER_IS_BETTER

    def get_baseline_outputs(self, outputs: BatchOutputs) -> BatchOutputs:
        return outputs | {"output": np.zeros_like(outputs["output"])}

    def get_metric_task(self) -> MetricTask:
        raise ZooError("`model.metrics` does not apply to several numeric targets. Remove it.")

    def get_metric_inputs(self, outputs: BatchOutputs) -> MetricInputs:
        raise NotImplementedError  # `get_metric_task` refuses extra metrics
