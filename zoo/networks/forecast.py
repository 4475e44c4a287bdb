"""The global forecasting network: an ensemble of perceptrons, optionally blended with a pretrained model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zoo.networks.base import Dropout, Network
from zoo.networks.forecast_inputs import WindowEncoder, WindowInputs
from zoo.networks.pretrained.chronos import ChronosForecaster
from zoo.networks.tabular.members import BatchedLinear
from zoo.preprocessing import Series
from zoo.preprocessing.targets.forecast import MEDIAN_INDEX, NORMAL_SCORES

MAX_KNOTS = 32  # a longer horizon interpolates the window's direct forecast between this many steps
BACKTEST, FINAL = 0, 1  # the two groups of members


class ForecastNetwork(Network):
    """Forecasts the quantiles of each step from a series' window, the step's seasonal lags and its covariates.

    The members form two groups, which train side by side. The backtest group never sees a value from the first
    backtest origin on, so it can be scored there. The final group sees all values, and forecasts the future.
    """

    head: Any
    prediction_batch_size = 256

    def __init__(
        self,
        inputs: Series,
        backbone_record: dict[str, Any] | None,
        *,
        members: int,
        hidden: Sequence[int],
        step_hidden: int,
        dropout: float,
        **_: Any,
    ) -> None:
        super().__init__()
        self.encoder = encoder = WindowEncoder(inputs)
        self.backtest_member_count = (members + 1) // 2
        member_count = self.backtest_member_count + members
        sizes = [encoder.window_size, *hidden]
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(BatchedLinear(member_count, input_size, size, init_std=1), nn.ReLU(), Dropout(dropout))
                for input_size, size in zip(sizes, hidden, strict=False)
            )
        )
        knot_count = min(inputs.horizon, MAX_KNOTS)
        self.output_sizes = [knot_count, encoder.lag_count, step_hidden]
        self.window_output = BatchedLinear(member_count, sizes[-1], sum(self.output_sizes), init_std=0.1)
        self.skip = BatchedLinear(member_count, encoder.window_size, knot_count)
        self.step_input = BatchedLinear(member_count, encoder.step_size, step_hidden, init_std=1)
        self.head = BatchedLinear(member_count, step_hidden, len(NORMAL_SCORES), init_std=0.1)
        # Training starts from the mean of the last season and the typical seasonal shape.
        self.initial_lag_weights = nn.Buffer(0.5 * (torch.arange(encoder.lag_count) < 2), persistent=False)

        # Members read windows of different lengths, which makes their errors less correlated.
        ages = torch.arange(encoder.recent_length).flip(0).repeat(2)
        ages = torch.cat([ages, ages.new_zeros(encoder.window_size - len(ages))])
        lengths = encoder.recent_length * torch.tensor([0.5, 1, 0.75, 1]).repeat(member_count)[:member_count]
        self.input_masks = nn.Buffer((ages < lengths[:, None, None]).float(), persistent=False)
        basis = nn.functional.interpolate(
            torch.eye(knot_count)[None], inputs.horizon, mode="linear", align_corners=True
        )
        self.knot_basis = nn.Buffer(basis[0], persistent=False)
        self.initial_quantiles = nn.Buffer(0.5 * torch.tensor(NORMAL_SCORES), persistent=False)
        # By group: the weight of the pretrained model, and the factor on each quantile's distance from the median.
        self.pretrained_weights = nn.Buffer(torch.zeros(2))
        self.spread_factors = nn.Buffer(torch.ones(2, len(NORMAL_SCORES)))
        self.pretrained = ChronosForecaster(backbone_record) if backbone_record else None

    def validate_exportable(self) -> None:
        if self.pretrained:
            self.pretrained.validate_exportable()

    def forward(self, history: Tensor, future: Tensor, static: Tensor, folds: Tensor | None = None) -> Tensor:
        """Return the quantiles in the target's units: (batch, horizon, levels). With `folds`, the backtest's."""
        group = FINAL if folds is None else BACKTEST
        pretrained = self.pretrained(history, future) if self.pretrained else None
        return self.blend_forecasts(self.forecast_group(history, future, static, group), pretrained, static, group)

    def forecast_members(self, inputs: WindowInputs) -> Tensor:
        """Return each member's quantiles in the units of `inputs`: (members, batch, horizon, levels)."""
        window = inputs.window * self.input_masks
        knots, lag_weights, state = self.window_output(self.blocks(window)).split(self.output_sizes, 2)
        median = (knots + self.skip(window)) @ self.knot_basis
        median = median + (inputs.lags @ (lag_weights + self.initial_lag_weights).permute(1, 2, 0)).permute(2, 0, 1)
        steps = inputs.steps.flatten(0, 1).expand(window.size(0), -1, -1)
        hidden = self.step_input(steps).unflatten(1, (-1, self.encoder.horizon))
        offsets = self.head((hidden + state[:, :, None]).relu().flatten(1, 2)).unflatten(1, (-1, self.encoder.horizon))
        return offsets.float() + median[..., None] + self.initial_quantiles

    def forecast_group(self, history: Tensor, future: Tensor, static: Tensor, group: int) -> Tensor:
        """Return the mean of the quantiles of one group's members, in the target's units."""
        inputs = self.encoder(history, future, static)
        quantiles, count = self.forecast_members(inputs), self.backtest_member_count
        mean = (quantiles[:count] if group == BACKTEST else quantiles[count:]).mean(0)
        return mean.sort(2).values * inputs.scale[..., None] + inputs.center[..., None]

    def blend_forecasts(self, quantiles: Tensor, pretrained: Tensor | None, static: Tensor, group: int) -> Tensor:
        """Return the calibrated blend of both forecasts. It is not negative for a series that never was."""
        if pretrained is not None:
            quantiles = torch.lerp(quantiles, pretrained, self.pretrained_weights[group])
        median = quantiles[..., MEDIAN_INDEX, None]
        quantiles = (median + (quantiles - median) * self.spread_factors[group]).sort(2).values
        return torch.where(static[:, 1, None, None] > 0, quantiles.clamp_min(0), quantiles)
