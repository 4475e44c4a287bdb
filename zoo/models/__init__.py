"""The models, as LightningModules."""

from zoo.models.base import ZooModule
from zoo.models.bilstm import BiLSTM
from zoo.models.custom import CustomModel
from zoo.models.forecast import Forecaster
from zoo.models.mlp import MLP
from zoo.models.multimodal import Multimodal
from zoo.models.pretrained_seq2seq import PretrainedSeq2Seq
from zoo.models.resnet import ResNet
from zoo.models.seq2seq import Seq2Seq
from zoo.models.tabular import TabularEnsemble
from zoo.models.text_transformer import TextTransformer
from zoo.models.tiny_cnn import TinyCNN
from zoo.models.vit import ViT

__all__ = [
    "MLP",
    "BiLSTM",
    "CustomModel",
    "Forecaster",
    "Multimodal",
    "PretrainedSeq2Seq",
    "ResNet",
    "Seq2Seq",
    "TabularEnsemble",
    "TextTransformer",
    "TinyCNN",
    "ViT",
    "ZooModule",
]
