"""Chronos-2, a pretrained forecasting model, with frozen weights."""

import inspect
from importlib.util import find_spec
from typing import Any, Self

import torch
from torch import Tensor, nn

from zoo.errors import ZooError
from zoo.preprocessing.targets.forecast import QUANTILE_LEVELS
from zoo.storage.hub import ModelRepository, wrap_load_errors

DEFAULT_BACKBONE = "amazon/chronos-2"
WEIGHT_FILE = "model.safetensors"
MAX_BATCH_STEPS = 2**15  # over all channels of a batch
MAX_BATCH_CHANNELS = 128  # attention between channels is quadratic in their number
INSTALL_HINT = "Chronos-2 needs another package: pip install chronos-forecasting"


class ChronosForecaster(nn.Module):
    """Forecasts each series from its own history and covariates, independently of the rest of its batch.

    Args:
        record: The "name", "revision" and "config" of the model, as a checkpoint stores them.
    """

    def __init__(self, record: dict[str, Any]) -> None:
        super().__init__()
        if not find_spec("chronos"):
            raise ZooError(INSTALL_HINT)
        from chronos.chronos2.config import Chronos2CoreConfig
        from chronos.chronos2.model import Chronos2Model
        from transformers.initialization import no_init_weights

        self.record = record
        # Only the architecture's own options, as a checkpoint is untrusted and others can name code.
        names = inspect.signature(Chronos2CoreConfig.__init__).parameters.keys() - {"attn_implementation"}
        options = {name: value for name, value in record["config"].items() if name in names}
        config = Chronos2CoreConfig(**options, chronos_config=dict(record["config"]["chronos_config"]))
        with no_init_weights():
            self.model = Chronos2Model(config).requires_grad_(False).eval()
        self.patch_size = self.model.chronos_config.input_patch_size
        self.level_indices = [self.model.chronos_config.quantiles.index(level) for level in QUANTILE_LEVELS]

    @classmethod
    def load_pretrained(cls, record: dict[str, Any]) -> Self:
        """Return the model with the weights that `fetch_record` has downloaded."""
        from safetensors.torch import load_file

        forecaster = cls(record)
        path = ModelRepository(record["name"], record["revision"]).fetch_file(WEIGHT_FILE)
        forecaster.model.load_state_dict(load_file(path))
        return forecaster

    def validate_exportable(self) -> None:
        raise ZooError(
            f"zoo export does not support this model, which includes {self.record['name']}. "
            "Use zoo serve, or train the network alone with `model.backbone=null`"
        )

    def forward(self, history: Tensor, future: Tensor) -> Tensor:
        """Return the quantiles, (batch, horizon, levels), given these arrays of `Series`."""
        channel_count = history.size(2)
        lengths = history.size(1) - (~history[..., 0].isnan()).int().argmax(1)
        order = lengths.argsort(stable=True)  # similar lengths need the least padding
        batch_size = max(1, min(MAX_BATCH_STEPS // int(lengths.max()), MAX_BATCH_CHANNELS) // channel_count)
        outputs = []
        for rows in order.split(batch_size):
            length = -(-int(lengths[rows].max()) // self.patch_size) * self.patch_size
            outputs.append(self._forecast_batch(history[rows, -length:], future[rows, :, : channel_count - 1]))
        return torch.cat(outputs)[order.argsort()]

    def _forecast_batch(self, history: Tensor, covariates: Tensor) -> Tensor:
        (batch_size, _, channel_count), horizon = history.shape, covariates.size(1)
        future = nn.functional.pad(covariates, (1, 0), value=torch.nan)  # the target is unknown
        output = self.model(
            context=history.transpose(1, 2).flatten(0, 1),
            future_covariates=future.transpose(1, 2).flatten(0, 1),
            group_ids=torch.arange(batch_size, device=history.device).repeat_interleave(channel_count),
            num_output_patches=-(-horizon // self.patch_size),
        )
        quantiles = output.quantile_preds[::channel_count, self.level_indices, :horizon]
        return quantiles.transpose(1, 2).float().sort(2).values


def fetch_record(name: str) -> dict[str, Any]:
    """Download the Chronos-2 model `name`, and return the record from which `ChronosForecaster` builds it."""
    if not find_spec("chronos"):
        raise ZooError(INSTALL_HINT)
    with wrap_load_errors(
        f"`model.backbone={name}` cannot be loaded", "To train without it, set `model.backbone=null`"
    ):
        repository = ModelRepository.resolve(name)
        config = repository.read_config()
        if config.get("architectures") != ["Chronos2Model"]:
            raise ValueError("it is not a Chronos-2 model")
        if not set(QUANTILE_LEVELS) <= set(config["chronos_config"]["quantiles"]):
            raise ValueError(f"it does not predict the quantiles {QUANTILE_LEVELS}")
        repository.fetch_file(WEIGHT_FILE)
    return {"name": repository.name, "revision": repository.revision, "config": config}


def get_max_horizon(record: dict[str, Any]) -> int:
    """Return the number of steps that the model was trained to forecast at once."""
    config = record["config"]["chronos_config"]
    return config["output_patch_size"] * config.get("max_output_patches", 1)


def count_flops(record: dict[str, Any], step_count: float) -> float:
    """Return the approximate floating-point operations for `step_count` steps of history and future."""
    config = record["config"]
    layer_size = config["d_model"] * (8 * config["d_kv"] * config["num_heads"] + 2 * config["d_ff"])
    return 2 * config["num_layers"] * layer_size * step_count / config["chronos_config"]["input_patch_size"]
