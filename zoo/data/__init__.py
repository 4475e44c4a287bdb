"""The LightningDataModules. `pipeline` has the stages that they share: read, split, fit and encode."""

from zoo.data.base import ZooDataModule
from zoo.data.forecast import ForecastDataModule
from zoo.data.image_folder import ImageFolderDataModule
from zoo.data.mnist import MNISTDataModule
from zoo.data.multimodal import MultimodalDataModule
from zoo.data.seq2seq import Seq2SeqDataModule
from zoo.data.tabular import TabularDataModule
from zoo.data.text import TextDataModule

__all__ = [
    "ForecastDataModule",
    "ImageFolderDataModule",
    "MNISTDataModule",
    "MultimodalDataModule",
    "Seq2SeqDataModule",
    "TabularDataModule",
    "TextDataModule",
    "ZooDataModule",
]
