"""The plain Lightning baseline's image networks as zoo models, so that a comparison measures only the training loop."""

from rivals import networks
from torch import Tensor, nn

from zoo.models import ZooModule
from zoo.models.layers import Dropout, Network, Normalise
from zoo.networks.base import select_attention_kernel
from zoo.preprocessing import Images


class NetworkAdapter(Network):
    """Wraps `backbone`, which includes its output layer, with zoo's normalization, dropout and attention kernel."""

    def __init__(self, images: Images, backbone: nn.Module) -> None:
        super().__init__()
        self.normalise = Normalise(images.mean, images.std)
        self.backbone = backbone
        self.head = nn.Identity()
        for name, layer in backbone.named_children():
            if isinstance(layer, nn.Dropout):
                setattr(backbone, name, Dropout(layer.p))  # as in zoo's built-in networks
        self.attention_layers = [module for module in backbone.modules() if hasattr(module, "fused_attn")]

    def repeated_blocks(self) -> list[nn.Module]:
        return []

    def forward(self, pixels: Tensor) -> Tensor:
        select_attention_kernel(self.attention_layers, pixels)  # as zoo does for any timm backbone
        return self.backbone(self.normalise(pixels))


class BaselineMLP(ZooModule):
    """The baseline's MLP. Subclasses replace `build_backbone`."""

    accepts = (Images,)
    build_backbone = staticmethod(networks.build_mlp)

    def build_network(self, inputs: Images, outputs: int) -> Network:
        return NetworkAdapter(inputs, self.build_backbone())


class BaselineTinyCNN(BaselineMLP):
    """The baseline's convolutional network."""

    build_backbone = staticmethod(networks.build_tiny_cnn)


class BaselineViT(BaselineMLP):
    """The baseline's vision transformer."""

    build_backbone = staticmethod(networks.build_vit)
