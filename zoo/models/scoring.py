"""The validation, test and prediction hooks that all models share."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from lightning import LightningModule

from zoo.batching import Batch
from zoo.data import ZooDataModule
from zoo.data.splitting.split import Split
from zoo.errors import ZooError
from zoo.inference import OutputCollector, TrainedModel
from zoo.networks.base import Network
from zoo.objectives import BatchOutputs, Objective
from zoo.preprocessing import DataSpec, PredictionOptions, Target


class ScoringModule(LightningModule):
    """The base class of `ZooModule`. It collects the outputs of all batches and computes metrics from them."""

    network: Network
    objective: Objective
    data_spec: DataSpec | None = None  # None until the network is built
    is_prefitted = False  # whether the head is fitted before training, which makes the sanity check a validation

    def __init__(self) -> None:
        super().__init__()
        self.prediction_options = PredictionOptions()  # not used while fitting
        self.output_collector = OutputCollector()
        # The results of the latest evaluation.
        self.batch_outputs: BatchOutputs = {}
        self.scores: dict[str, float] = {}
        self._validated_step = -1
        self._intervals: list[dict[str, Any]] = []  # fitted when a checkpoint first needs them

    @property
    def data(self) -> ZooDataModule:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def has_validation(self) -> bool:
        return self.trainer.enable_validation and "val" in self.data.datasets

    @property
    def is_fit_validation(self) -> bool:
        """Whether the current evaluation is a full validation within `trainer.fit`."""
        return self.trainer.state.fn == "fit" and (self.is_prefitted or not self.trainer.sanity_checking)

    def to_trained_model(self) -> TrainedModel:
        """Return a `TrainedModel` that shares this module's network and objective."""
        assert self.data_spec is not None
        return TrainedModel(type(self).__name__, self.data_spec, self.network, self.objective)

    def resolve_metric_name(self, logged_name: str) -> str:
        """Return the key in `scores` of a logged validation metric: "accuracy" for "val_accuracy"."""
        names = {f"val_{name}": name for name in self.objective.metric_names}
        if logged_name not in names:
            raise ZooError(f"There is no metric {logged_name}. Choose from {', '.join(names)}.")
        return names[logged_name]

    def get_scored_split(self, data: ZooDataModule, split_name: str) -> Split:
        """Return the split whose hashes cover all rows that the weights which score `split_name` were fitted on."""
        return data.split

    def score_batch(self, batch: Batch) -> BatchOutputs:
        """Return the per-sample arrays from which the objective computes its metrics."""
        return self.to_trained_model().score_batch(batch)

    def predict_step(self, batch: Batch) -> BatchOutputs:
        return self.to_trained_model().predict_batch(batch, self.prediction_options)

    def test_step(self, batch: Batch) -> None:
        backtest = getattr(getattr(self.data, "prepared_data", None), "backtest", None)
        if backtest:  # the network was trained on these rows, so the predictions of earlier models are scored
            stored = self.objective.encode_predictions(backtest.predictions[batch.indices])
            network: Any = lambda *_: stored  # noqa: E731
            outputs = replace(self.to_trained_model(), network=network).score_batch(batch)
        else:
            outputs = self.score_batch(batch)
        self.output_collector.add_batch(batch.indices, outputs)

    def validation_step(self, batch: Batch) -> None:
        # 16-bit floats have about three significant digits: enough for class scores, but not for an RMSE.
        needs_full_precision = self.trainer.state.fn == "fit" and self.objective.is_regression
        with torch.autocast(self.device.type, enabled=False) if needs_full_precision else nullcontext():
            self.test_step(batch)

    def on_validation_epoch_start(self) -> None:
        # Each process has its own BatchNorm statistics. Rank zero's are saved, so all ranks validate with those.
        # A weight averaging callback has already swapped in its weights.
        if self.trainer.world_size > 1:
            for buffer in self.network.buffers():
                torch.distributed.broadcast(buffer, 0)

    def on_validation_epoch_end(self) -> None:
        self._update_scores("val")

    def on_test_epoch_end(self) -> None:
        self._update_scores("test")

    def gather_outputs(self) -> BatchOutputs:
        """Return the `score_batch` outputs of all batches and processes."""
        return self.output_collector.gather_outputs(self.trainer.world_size)

    def _update_scores(self, split_name: str) -> None:
        """Gather the outputs of all processes, then compute and log the metrics."""
        self.batch_outputs = self.gather_outputs()
        if self.is_fit_validation:
            self.objective.calibrate(self.batch_outputs)
            self._validated_step, self._intervals = self.global_step, []
        scores = self.objective.compute_scores(self.batch_outputs)
        self.scores = scores | {"samples": len(self.batch_outputs["output"])}
        metrics = {f"{split_name}_{name}": value for name, value in scores.items()}
        if self.trainer.state.fn == "fit":
            metrics["epoch"] = float(self.current_epoch)
            if self.trainer.sanity_checking and self.is_prefitted:  # Lightning does not log a sanity check
                for logger in self.loggers:
                    logger.log_metrics(dict(metrics), 0)
            metrics["step"] = float(self.global_step - 1)  # Lightning's own count drifts when a run resumes
        self.log_dict(metrics)

    def calibrate_target(self, target: Target) -> Target:
        """Return `target` without decision thresholds, and with prediction intervals if this step was validated."""
        is_shuffled = self.data.split.backtest and not self.data.has_split("val")  # the backtest adds the intervals
        if self._validated_step != self.global_step or is_shuffled:
            return target.with_calibration([])
        if not self._intervals:
            val = self.data.datasets["val"]
            rows = val.row_indices[self.batch_outputs["position"]]
            if intervals := self.objective.fit_intervals(self.batch_outputs, val.inputs, rows):
                self._intervals = [vars(intervals)]
        return target.with_calibration(self._intervals)
