"""A vision transformer, trained from scratch or fine-tuned."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

from zoo.errors import ZooError
from zoo.models.finetuning.base import FineTuningModule
from zoo.models.timm_model import TimmModel
from zoo.optim import MuonAdamW


class ViT(TimmModel):
    """A vision transformer. It trains from scratch at any image size, or fine-tunes a pretrained `backbone`.

    Example:
        >>> zoo.training.Trainer().fit(ViT(depth=4), zoo.data.MNISTDataModule())
    """

    architecture = "ViT"
    prefers_square_images = False
    preferred_augment = "crop"
    preferred_batch_size = 256
    preferred_epochs = 19
    preferred_optimizer = staticmethod(partial(MuonAdamW, lr=5e-3, weight_decay=0.05))

    def __init__(
        self,
        patch_size: int | None = None,
        width: int = 96,
        depth: int = 2,
        heads: int = 3,
        mlp_ratio: float = 2.0,
        dropout: float = 0.0,
        stem: Sequence[int] = (32, 64),
        **options: Any,
    ) -> None:
        """
        Args:
            patch_size: The stride between patches, without a backbone. By default a quarter of the image's side
                length, from 4 to 16.
            width: The embedding size, without a backbone.
            depth: The number of transformer blocks, without a backbone.
            heads: The number of attention heads, without a backbone.
            mlp_ratio: The feed-forward size as a multiple of the width, without a backbone.
            dropout: The dropout probability of each block's output, without a backbone.
            stem: The channel counts of the convolutions before the patch embedding, without a backbone. Each halves
                the resolution.

        Raises:
            ZooError: If one of these options is set together with `backbone`, or a fine-tuning option without it.
        """
        super().__init__(**options)
        if self.hparams["backbone"]:
            self._validate_defaults(ViT, "is for a ViT trained from scratch, with no `model.backbone`")
        else:
            for base in (FineTuningModule, TimmModel):
                self._validate_defaults(base, "needs a pretrained `model.backbone`")

    def _validate_defaults(self, cls: type, explanation: str) -> None:
        """Raise if an option that the constructor of `cls` declares differs from its default."""
        for name, parameter in inspect.signature(cls).parameters.items():
            value = self.hparams.get(name, parameter.default)
            if name != "tta" and (tuple(value) if isinstance(value, list) else value) != parameter.default:
                raise ZooError(f"`model.{name}` {explanation}.")
