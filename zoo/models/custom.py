"""The model that trains a user's plain `nn.Module`."""

from functools import partial
from typing import Annotated, Any

import torch

from zoo.models.base import ZooModule
from zoo.networks.base import Network
from zoo.networks.custom import CustomNetwork
from zoo.preprocessing import Columns, Images, Text
from zoo.utils.options import RESUMABLE
from zoo.utils.user_code import describe_code


class CustomModel(ZooModule):
    """Trains any `nn.Module` that maps one tensor to one value for each class, label or numeric target.

    The module gets a table as floats (batch, features), images as standardized floats (batch, channels, height,
    width), and texts as token ids (batch, length) that are padded with 0.

    Example:
        >>> network = torch.nn.Sequential(torch.nn.LazyLinear(64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
        >>> zoo.fit(train="houses.csv", target="price", settings={"model.network": network})
    """

    accepts = (Columns, Images, Text)
    preferred_batch_size = 64
    preferred_epochs = 20
    preferred_optimizer = staticmethod(partial(torch.optim.AdamW, lr=0.003, weight_decay=0.05))

    def __init__(
        self, network: Annotated[Any, RESUMABLE] = None, network_args: dict[str, Any] | None = None, **options: Any
    ) -> None:
        """
        Args:
            network: A module, which is copied, or a class or function that creates one. In a flag or a YAML file, its
                import path.
            network_args: Keyword arguments of that class or function. It also gets input_size and output_size, if it
                has such parameters.
        """
        super().__init__(**options)
        self.user_code["network"] = network
        self.hparams["network"] = describe_code(network)

    def build_network(self, inputs: Any, outputs: int) -> Network:
        return CustomNetwork(inputs, outputs, self.user_code["network"], self.hparams["network_args"])
