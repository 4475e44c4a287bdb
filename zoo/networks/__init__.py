"""The networks: plain `nn.Module`s, independent of Lightning and of training."""

from collections.abc import Mapping
from typing import Any

from zoo.networks.base import Network
from zoo.networks.pretrained.encoder import EncoderWithHead
from zoo.preprocessing import DataSpec, Images

# The class names in `zoo.models` that `build_network` accepts.
ARCHITECTURES = (
    "MLP",
    "TabularEnsemble",
    "TinyCNN",
    "ViT",
    "ResNet",
    "BiLSTM",
    "TextTransformer",
    "Multimodal",
    "Seq2Seq",
    "PretrainedSeq2Seq",
    "CustomModel",
    "Forecaster",
)


def build_network(
    architecture: str,
    data_spec: DataSpec,
    output_count: int,
    hparams: Mapping[str, Any],
    pretrained: bool = False,
    backbone_record: dict[str, Any] | None = None,
) -> Network:
    """Build the network of a built-in model, importing only the module that defines it.

    Args:
        architecture: One of `ARCHITECTURES`.
        data_spec: The fitted inputs and target.
        output_count: The width of the head.
        hparams: All of the model's hyperparameters. Each network ignores those that it does not name.
        pretrained: Load the backbone's pretrained weights. False when a checkpoint provides them.
        backbone_record: A checkpoint's `zoo.backbone` entry, which describes its timm or Chronos backbone.
    """
    inputs: Any = data_spec.inputs  # each model's `accepts` guarantees the types that its network takes
    target: Any = data_spec.target
    match architecture:
        case "MLP":
            from zoo.networks.mlp import ImageMLP, TabularMLP

            return (ImageMLP if isinstance(inputs, Images) else TabularMLP)(inputs, target, **hparams)
        case "TabularEnsemble":
            from zoo.networks.tabular.ensemble import TabularEnsembleNetwork

            return TabularEnsembleNetwork(inputs, target, **hparams)
        case "TinyCNN":
            from zoo.networks.convnet import ConvNet

            return ConvNet(inputs, output_count, **hparams)
        case "ViT" if not hparams.get("backbone"):
            from zoo.networks.vision_transformer import VisionTransformer

            return VisionTransformer(inputs, output_count, **hparams)
        case "ViT" | "ResNet":
            from zoo.networks.pretrained.timm_encoder import TimmEncoder

            return EncoderWithHead(TimmEncoder(inputs, pretrained, backbone_record, **hparams), output_count)
        case "BiLSTM":
            from zoo.networks.recurrent import RecurrentClassifier

            return RecurrentClassifier(inputs, output_count, **hparams)
        case "TextTransformer":
            from zoo.networks.pretrained.text_encoder import TextEncoder

            return EncoderWithHead(TextEncoder(inputs, pretrained, **hparams), output_count)
        case "Multimodal":
            from zoo.networks.pretrained.fusion import FusionEncoder, FusionNetwork

            encoder = FusionEncoder(inputs, target, pretrained, backbone_record, **hparams)
            return FusionNetwork(encoder, inputs, output_count, hparams["linear_stage"])
        case "Seq2Seq":
            from zoo.networks.transformer import Transformer

            return Transformer(inputs, target, **hparams)
        case "PretrainedSeq2Seq":
            from zoo.networks.pretrained.encoder_decoder import EncoderDecoder

            return EncoderDecoder(inputs, target, pretrained, **hparams)
        case "CustomModel":
            from zoo.networks.custom import CustomNetwork

            return CustomNetwork(inputs, output_count, hparams["network"], hparams["network_args"])
        case "Forecaster":
            from zoo.networks.forecast import ForecastNetwork

            return ForecastNetwork(inputs, backbone_record, **hparams)
    raise ValueError(f"architecture={architecture!r} is not one of {ARCHITECTURES}.")
