"""Scaling each window of a series by its own history, and deriving a network's inputs from it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from zoo.preprocessing import Series

MAX_RECENT_STEPS = 96  # a longer window is also read as the means of BLOCK_COUNT blocks
BLOCK_COUNT = 16
MAX_CYCLES = 6  # of each season, for its typical shape
MAX_INPUT = 10
FUTURE_DROPOUT = 0.15  # the fraction of training windows without future covariates, which a user may lack


class WindowInputs(NamedTuple):
    """A batch of windows in units of `scale`, relative to `center`."""

    window: Tensor  # (batch, window_size)
    lags: Tensor  # (batch, horizon, lag_count): the inputs of each step that act linearly on its median
    steps: Tensor  # (batch, horizon, step_size): all inputs of each step
    center: Tensor  # (batch, 1)
    scale: Tensor  # (batch, 1)


class WindowEncoder(nn.Module):
    """Converts the arrays of `Series` into `WindowInputs`. It has no parameters."""

    def __init__(self, inputs: Series) -> None:
        super().__init__()
        self.horizon, self.seasons = inputs.horizon, inputs.seasons
        self.window_length, self.context_length = inputs.window_length, inputs.context_length
        self.recent_length = min(self.window_length, MAX_RECENT_STEPS)
        self.block_count = BLOCK_COUNT if self.window_length > MAX_RECENT_STEPS else 0
        self.covariate_count, calendar_size, static_size = inputs.input_sizes
        self.window_size = 2 * self.recent_length + self.block_count + 3 + static_size
        self.lag_count = 4 * len(self.seasons) + self.covariate_count * (1 + len(self.seasons))
        self.step_size = self.lag_count + len(self.seasons) + 2 * self.covariate_count + calendar_size + 1
        # The center is the mean of the last season. Earlier values count only if that is missing.
        ages = torch.arange(self.window_length).flip(0)
        weights = torch.where(ages < self.seasons[0], 1, 1e-4 / (1 + ages) ** 2)
        self.center_weights = nn.Buffer(weights, persistent=False)

    def forward(self, history: Tensor, future: Tensor, static: Tensor) -> WindowInputs:
        history, naive_scale = history[:, -self.context_length :], static[:, :1]
        window = history[:, -self.window_length :, 0]
        center = _compute_mean(window, 1, self.center_weights)
        deviation = _compute_mean((window - _compute_mean(window, 1)).abs(), 1)
        scale = deviation + 0.5 * naive_scale
        values = ((history[..., 0] - center) / scale).clamp(-MAX_INPUT, MAX_INPUT)
        values = torch.where(history[..., 0].isnan(), history[..., 0], values)  # ONNX's Clip may drop NaN

        recent = values[:, -self.recent_length :]
        level = center / (center.abs() + 4 * scale)  # tells how far the series is from 0
        parts = [_fill_missing(recent), recent.isnan().float() / 2, level, naive_scale / scale - 1, static[:, 1:]]
        if self.block_count:
            blocks = values[:, -(self.window_length // BLOCK_COUNT * BLOCK_COUNT) :].unflatten(1, (BLOCK_COUNT, -1))
            parts.append(_compute_mean(blocks, 2)[..., 0])

        summaries = [self._summarize_season(values, season) for season in self.seasons]
        lags, others = [summary[..., :4] for summary in summaries], [summary[..., 4:] for summary in summaries]
        others.append(future[..., self.covariate_count :])
        others.append(
            (2 / torch.arange(1, self.horizon + 1, device=values.device))[:, None].expand(values.size(0), -1, 1)
        )
        if self.covariate_count:
            changes, levels = self._encode_covariates(history[..., 1:], future[..., : self.covariate_count])
            lags, others = lags + changes, others + levels
        return WindowInputs(torch.cat(parts, 1), torch.cat(lags, 2), torch.cat(lags + others, 2), center, scale)

    def _get_cycles(self, values: Tensor, season: int) -> Tensor:
        """Return the last cycles of `values` (batch, length, ...) as (batch, cycles, season, ...), oldest first."""
        cycle_count = min(MAX_CYCLES, self.context_length // season)
        return values[:, -cycle_count * season :].unflatten(1, (cycle_count, season))

    def _repeat_phases(self, phases: Tensor) -> Tensor:
        """Return the values of each future step, given those of the first `phases` (batch, phases, values)."""
        return phases.repeat(1, -(-self.horizon // phases.size(1)), 1)[:, : self.horizon]

    def _summarize_season(self, values: Tensor, season: int) -> Tensor:
        """Return four summaries of each step's phase in earlier cycles, and a missing flag: (batch, horizon, 5)."""
        all_cycles = self._get_cycles(values, season)
        cycles = all_cycles[..., : self.horizon]
        mean = _compute_mean(cycles, 1)
        filled = torch.where(cycles.isnan(), mean, cycles)
        shape = _compute_mean(cycles - _compute_mean(all_cycles, 2), 1)[:, 0]  # without each cycle's level
        median = filled.sort(1).values[:, (filled.size(1) - 1) // 2 : filled.size(1) // 2 + 1].mean(1)
        # The change that followed the same origin one cycle ago.
        previous_center = _compute_mean(values[:, -season - self.seasons[0] : -season], 1)
        change = _fill_missing(cycles[:, -1] - previous_center)
        return self._repeat_phases(
            torch.stack([filled[:, -1], shape, median, change, cycles[:, -1].isnan().float()], 2)
        )

    def _encode_covariates(self, past: Tensor, future: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return how the `future` covariates differ from the `past` ones, and their values and missingness."""
        if self.training:
            future = future.masked_fill(torch.rand_like(future[:, :1, :1]) < FUTURE_DROPOUT, torch.nan)
        window = past[:, -self.window_length :]
        mean = _compute_mean(window, 1)
        scale = 2 * _compute_mean((window - mean).abs(), 1) + 0.1
        phases = (
            _compute_mean(self._get_cycles(past, season)[:, :, : self.horizon], 1)[:, 0] for season in self.seasons
        )
        references = [mean, *map(self._repeat_phases, phases)]
        changes = [_fill_missing((future - reference) / scale).clamp(-MAX_INPUT, MAX_INPUT) for reference in references]
        return changes, [_fill_missing(future), future.isnan().float()]


def _fill_missing(values: Tensor) -> Tensor:
    return values.masked_fill(values.isnan(), 0)


def _compute_mean(values: Tensor, dim: int, weights: Tensor | float = 1.0) -> Tensor:
    """Return the weighted mean of the `values` that are not NaN, or 0 if there are none. `dim` is kept."""
    weights = (~values.isnan()).float() * weights
    return (_fill_missing(values) * weights).sum(dim, keepdim=True) / weights.sum(dim, keepdim=True).clamp_min(1e-20)
