"""A global forecasting model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor

from zoo.artifacts.checkpoints import Checkpoint
from zoo.batching import Batch, BatchLoader, EncodedDataset
from zoo.data import ZooDataModule
from zoo.data.windows import count_window_steps
from zoo.errors import ZooError
from zoo.inference import run_batches
from zoo.models.base import ZooModule
from zoo.models.cost import SAVED_BYTES_PER_SECOND, BatchTimer, RunCost
from zoo.models.forecast_calibration import BacktestForecasts
from zoo.networks.forecast import BACKTEST, FINAL, ForecastNetwork
from zoo.networks.pretrained import chronos
from zoo.objectives import BatchOutputs
from zoo.objectives.base import to_numpy
from zoo.preprocessing import Series
from zoo.storage.hub import has_weights
from zoo.utils.hardware import disable_tf32
from zoo.utils.log import log_info

MAX_LOSS_WEIGHT = 4  # of a window whose own variation far exceeds its series' scale
PRETRAINED_LOAD_SECONDS, PRETRAINED_BYTES = 8, 5e8
MATMUL_EFFICIENCY = 0.8  # of the pretrained model, relative to one large matrix product


class Forecaster(ZooModule):
    """An ensemble of perceptrons that is trained on all series. A backtest decides its blend with Chronos-2.

    Example:
        >>> data = zoo.data.ForecastDataModule(train="sales.csv", time="day", target="units", horizon=28)
        >>> zoo.training.Trainer().fit(Forecaster(backbone=None), data)
    """

    architecture = "Forecaster"
    accepts = (Series,)
    network: ForecastNetwork
    preferred_batch_size = 256
    preferred_epochs = 5
    preferred_optimizer = staticmethod(partial(torch.optim.AdamW, lr=0.05, betas=(0.9, 0.95), weight_decay=0.02))

    def __init__(
        self,
        backbone: str | None = "auto",
        members: int = 4,
        hidden: Sequence[int] = (128, 128),
        step_hidden: int = 24,
        dropout: float = 0.1,
        **options: Any,
    ) -> None:
        """
        Args:
            backbone: The Chronos-2 model to blend with: a hub name, a directory, or null for none. auto is
                amazon/chronos-2 if it can be loaded.
            members: The number of perceptrons that forecast. Half as many more are trained for the backtest.
            hidden: The width of each hidden layer that reads a window.
            step_hidden: The width of the hidden layer that reads each future step's lags and covariates.
            dropout: The dropout probability of the layers in `hidden`.
        """
        super().__init__(**options)
        if self.init_from:
            raise ZooError("`model.init_from` does not apply to forecasts, as it would bias the backtest. Remove it.")
        if min(members, step_hidden, *hidden) < 1:
            raise ZooError("`model.members`, `model.hidden` and `model.step_hidden` must be 1 or more.")
        self.backbone_record: dict[str, Any] | None = None  # of the pretrained model, once it is downloaded
        self._is_backbone_resolved = False
        self._stored_record: dict[str, Any] | None = None  # of the pretrained model in the loaded checkpoint
        self._pretrained_forecasts: dict[str, np.ndarray] = {}  # by split name; they do not change during a fit

    def build_network(self, inputs: Any, outputs: int) -> ForecastNetwork:
        return ForecastNetwork(inputs, self._stored_record, **self.hparams)

    def build_from_data(self, data: ZooDataModule) -> None:
        super().build_from_data(data)
        if "train" in data.datasets and not (self._is_backbone_resolved or self.network.pretrained):
            self.backbone_record, self._is_backbone_resolved = self._fetch_backbone(data), True

    def _fetch_backbone(self, data: ZooDataModule) -> dict[str, Any] | None:
        """Download the pretrained model, or return None if there is none to use."""
        name, horizon = self.hparams["backbone"], data.hparams["horizon"]
        if name in (None, "none"):
            return None
        if "val" not in data.datasets:
            problem = "the blend needs a validation period"
        elif name == "auto" and not find_spec("chronos"):
            problem = chronos.INSTALL_HINT
        elif name == "auto" and not has_weights(chronos.DEFAULT_BACKBONE):
            problem = f"{chronos.DEFAULT_BACKBONE} cannot be downloaded"
        else:
            record = chronos.fetch_record(chronos.DEFAULT_BACKBONE if name == "auto" else name)
            if horizon <= chronos.get_max_horizon(record):
                return record
            problem = f"{record['name']} forecasts at most {chronos.get_max_horizon(record):,} steps"
        if name != "auto":
            raise ZooError(f"`model.backbone={name}` cannot be used, as {problem}. Set `model.backbone=null`")
        log_info("Backbone", f"none: {problem}")
        return None

    def setup(self, stage: str) -> None:
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            raise ZooError("`trainer.strategy=fsdp` does not apply to forecasts, whose network is small. Use ddp.")
        if self.trainer.precision in ("16-true", "bf16-true", "64-true"):
            raise ZooError(f"Forecasts do not support `trainer.precision={self.trainer.precision}`. Use 32-true.")
        super().setup(stage)

    def compute_loss(self, inputs: list[Tensor], targets: Tensor, loss_weight: Tensor, **extras: Tensor) -> Tensor:
        """Return the members' mean pinball loss, relative to the scale of MASE. Each group has its own `targets`."""
        network, windows = self.network, self.network.encoder(*inputs)
        quantiles = network.forecast_members(windows)
        targets = (targets.transpose(0, 1) - windows.center) / windows.scale
        count = network.backtest_member_count
        targets = torch.cat([targets[:1].expand(count, -1, -1), targets[1:].expand(len(quantiles) - count, -1, -1)])
        weights = (windows.scale[:, 0] / inputs[2][:, 0]).clamp_max(MAX_LOSS_WEIGHT)
        return (self.objective.compute_sample_losses(quantiles, targets) * weights).mean() * loss_weight

    def scale_epoch_count(self, epochs_per_10k: float, sample_count: int) -> float:
        """Return more epochs for more windows, because an epoch has a fixed number of batches."""
        return epochs_per_10k * (sample_count / 10_000) ** 0.25

    def estimate_cost(self, timer: BatchTimer) -> RunCost:
        final_seconds = 3 * timer.time_validation()  # with the calibration
        if record := self._fetch_backbone(self.data):
            val: Any = self.data.raw_datasets["val"]
            step_count = count_window_steps(val.inputs, val.panel, val.origins).sum() * len(self.data.split.held_out)
            matrix = torch.ones(768, 768, device=timer.device)
            flops_per_second = MATMUL_EFFICIENCY * 2 * 768**3 / timer.time_call(lambda: matrix @ matrix, 0.1)
            final_seconds += chronos.count_flops(record, step_count) / flops_per_second
            final_seconds += PRETRAINED_LOAD_SECONDS + 2 * PRETRAINED_BYTES / SAVED_BYTES_PER_SECOND
        return RunCost(timer.time_training_step(), timer.estimate_saving(), final_seconds=float(final_seconds))

    # Calibration

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        if self.is_fit_validation:
            with torch.autocast(self.device.type, enabled=False), disable_tf32:
                self._calibrate_network()

    def _calibrate_network(self) -> None:
        """Fit the blend and the interval widths: the backtest's on the validation period, the final ones on both."""
        network, datasets = self.network, self.data.datasets
        if self.backbone_record and not network.pretrained:  # only now, which keeps the earlier checkpoints small
            log_info("Backbone", f"forecasting the backtest with {self.backbone_record['name']}")
            network.pretrained = chronos.ChronosForecaster.load_pretrained(self.backbone_record).to(self.device).eval()
        val = both = self._forecast_backtest("val", datasets["val"])
        if "test" in self.data.split.held_out:
            both = val.concatenate(self._forecast_backtest("test", datasets["test"].subsample(len(datasets["val"]))))
        for group, forecasts in ((BACKTEST, val), (FINAL, both)):
            weight = forecasts.fit_pretrained_weight() if network.pretrained else 0.0
            network.pretrained_weights[group] = weight
            network.spread_factors[group] = torch.from_numpy(forecasts.fit_spread_factors(weight))
        if network.pretrained:
            log_info("Blend", f"{weight:.0%} {network.pretrained.record['name']}, {1 - weight:.0%} the trained network")

    def _forecast_backtest(self, split_name: str, dataset: EncodedDataset) -> BacktestForecasts:
        """Return the uncalibrated forecasts of all of `dataset`. Every process computes the same ones."""
        pretrained = None if split_name in self._pretrained_forecasts else self.network.pretrained

        def forecast_batch(batch: Batch) -> BatchOutputs:
            history, future, static = batch.inputs.values()
            quantiles = self.network.forecast_group(history, future, static, BACKTEST)
            outputs: dict[str, Any] = {"network": quantiles, "targets": batch.targets, "static": static}
            outputs["pretrained"] = pretrained(history, future) if pretrained else quantiles
            return {name: to_numpy(tensor) for name, tensor in outputs.items()}

        outputs = run_batches(forecast_batch, BatchLoader(dataset, self.network.prediction_batch_size), self.device)
        if self.network.pretrained:
            outputs["pretrained"] = self._pretrained_forecasts.setdefault(split_name, outputs["pretrained"])
        return BacktestForecasts(**outputs)

    def score_batch(self, batch: Batch) -> BatchOutputs:
        if not (self.is_fit_validation and self.network.pretrained):
            return super().score_batch(batch)
        pretrained = torch.from_numpy(self._pretrained_forecasts["val"][batch.indices]).to(self.device)

        def forecast(history: Tensor, future: Tensor, static: Tensor, folds: Tensor) -> Tensor:
            quantiles = self.network.forecast_group(history, future, static, BACKTEST)
            return self.network.blend_forecasts(quantiles, pretrained, static, BACKTEST)

        network: Any = forecast
        return replace(self.to_trained_model(), network=network).score_batch(batch)

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.network.pretrained:
            checkpoint["zoo"]["backbone"] = self.network.pretrained.record

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._stored_record = checkpoint.get("zoo", {}).get("backbone")
        super().on_load_checkpoint(checkpoint)
