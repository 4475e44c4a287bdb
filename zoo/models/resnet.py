"""Fine-tuning a pretrained ResNet."""

from typing import Any

from zoo.models.timm_model import TimmModel


class ResNet(TimmModel):
    """A pretrained ResNet from timm, with a new head.

    Example:
        >>> zoo.training.Trainer().fit(ResNet("resnet18.tv_in1k"), zoo.data.ImageFolderDataModule("photos"))
    """

    architecture = "ResNet"

    def __init__(
        self,
        backbone: str = "resnet50.a1_in1k",
        two_stages: bool = True,
        backbone_lr_factor: float = 0.5,
        **options: Any,
    ) -> None:
        """
        Args:
            backbone: The timm name of pretrained weights, such as resnet18.tv_in1k.
            two_stages: Also give the head the features of the second-to-last stage, which encode color and texture.
            backbone_lr_factor: The backbone's learning rate, as a fraction of the head's.
        """
        super().__init__(backbone, two_stages=two_stages, backbone_lr_factor=backbone_lr_factor, **options)
