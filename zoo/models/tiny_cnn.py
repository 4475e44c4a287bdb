"""A small convolutional network."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from zoo.errors import ZooError
from zoo.models.base import ZooModule
from zoo.networks.view_averaging import TTAMode
from zoo.optim import MuonAdamW
from zoo.preprocessing import Images


class TinyCNN(ZooModule):
    """A small CNN with a linear head. Each stage has `depth` convolutions and halves the resolution.

    Example:
        >>> zoo.training.Trainer().fit(TinyCNN(widths=[16, 32]), zoo.data.MNISTDataModule())
    """

    architecture = "TinyCNN"
    accepts = (Images,)
    prefers_square_images = False
    preferred_augment = "crop"
    preferred_epochs = 14
    preferred_optimizer = staticmethod(partial(MuonAdamW, lr=5e-3, weight_decay=0.05))

    def __init__(
        self,
        widths: Sequence[int] = (32, 64),
        dropout: float = 0.0,
        depth: int = 2,
        global_pooling: bool = False,
        tta: TTAMode = "none",
        **options: Any,
    ) -> None:
        """
        Args:
            widths: The channel count of each stage. The last stage repeats until the resolution is 7×7 or less.
            dropout: The dropout probability of the head's inputs.
            depth: The number of convolutions per stage. After the first, each pair has a skip connection.
            global_pooling: Give the head the mean over all positions, instead of the flattened feature map.
            tta: Test-time augmentation. flip averages over each image and its mirror image, auto does so if training
                used flips, and shift adds two shifted views to auto.

        Raises:
            ZooError: If `depth` is less than 1.
        """
        super().__init__(**options)
        if depth < 1:
            raise ZooError(f"`model.depth` must be 1 or more, not {depth}.")
