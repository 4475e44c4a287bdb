"""A multi-layer perceptron."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from zoo.batching import EncodedDataset
from zoo.data import ZooDataModule
from zoo.data.requirements import FittedState, ModelDefaults
from zoo.errors import ZooError
from zoo.models.base import ZooModule
from zoo.networks.mlp import TabularMLP
from zoo.preprocessing import Columns, Images

TABLE_BATCH_SIZE = 256


class MLP(ZooModule):
    """Fully connected layers with BatchNorm, on flattened images or on a table's columns.

    Example:
        >>> zoo.training.Trainer().fit(MLP(hidden=[256]), zoo.data.MNISTDataModule())
    """

    architecture = "MLP"
    accepts = (Images, Columns)
    preferred_batch_size = 512
    preferred_image_size = 32
    prefers_square_images = False
    preferred_epochs = 28
    preferred_optimizer = staticmethod(partial(torch.optim.AdamW, lr=3e-3, weight_decay=0.05))

    def __init__(
        self,
        hidden: Sequence[int] = (512, 256),
        dropout: float = 0.0,
        input_dropout: float = 0.1,
        activation: Literal["relu", "gelu", "silu"] | None = None,
        ratios: bool = False,
        extrapolate: bool = True,
        **options: Any,
    ) -> None:
        """
        Args:
            hidden: The width of each hidden layer.
            dropout: The dropout probability of each hidden layer.
            input_dropout: The dropout probability of the pixels or the column embeddings.
            activation: The activation function. By default relu for images and silu for tables.
            ratios: Add the whitened logarithms of a table's numeric columns as inputs.
            extrapolate: For a numeric target, continue each column's linear trend beyond the training range.
        """
        super().__init__(**options)

    def get_defaults(self, data: ZooDataModule, fitted: FittedState) -> ModelDefaults:
        defaults = super().get_defaults(data, fitted)
        return replace(defaults, batch_size=TABLE_BATCH_SIZE) if data.feature_type is Columns else defaults

    def on_fit_start(self) -> None:
        if self.hparams["hidden"] and self.data.batch_size < 2 * self.trainer.world_size:
            raise ZooError("MLP's BatchNorm needs at least 2 samples per device. Increase `data.batch_size`.")
        super().on_fit_start()

    def initialize_from_data(self, data: ZooDataModule) -> None:
        if not isinstance(self.network, TabularMLP):
            return
        if (ratios := self.network.ratios) and not self.warm_start:
            ratios.fit(_subsample_numbers_and_targets(data.datasets["train"], ratios.MAX_FIT_ROWS)[0])
        if trends := self.network.trends:
            trends.fit(*_subsample_numbers_and_targets(data.datasets["train"], trends.MAX_FIT_ROWS))


def _subsample_numbers_and_targets(dataset: EncodedDataset, max_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    assert dataset.targets is not None
    rows = dataset.subsample(max_rows).row_indices
    return torch.from_numpy(dataset.inputs["numbers"][rows]), torch.from_numpy(dataset.targets[rows])
