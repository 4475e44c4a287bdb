"""The base class of all networks, and the layers that they share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from zoo.errors import ZooError

ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU}


class Network(nn.Module):
    """An `nn.Module` that exposes its head and blocks to the training code.

    Attributes:
        head: The output layer. `model.init_from` extends or replaces it when the classes differ.
        blocks: A container of the repeated blocks. Alternatively, override `repeated_blocks`.
        refit_prefixes: Prefixes of the state_dict keys that are fitted to the data, not loaded by `model.init_from`.
        prediction_batch_size: The default batch size for prediction.

    Example:
        class Perceptron(Network):
            def __init__(self, input_size: int, output_count: int) -> None:
                super().__init__()
                self.blocks = nn.Sequential(nn.Sequential(nn.Linear(input_size, 64), nn.ReLU()))
                self.head = nn.Linear(64, output_count)

            def forward(self, x):
                return self.head(self.blocks(x))
    """

    head: nn.Linear
    refit_prefixes: tuple[str, ...] = ()
    prediction_batch_size = 128

    def repeated_blocks(self) -> list[nn.Module]:
        """Return the modules that FSDP and activation checkpointing wrap. Muon optimizes their matrices.

        Returns:
            By default, the children of `self.blocks`.

        Raises:
            AttributeError: If the network has no `blocks`.
        """
        return list(self.get_submodule("blocks").children())

    def get_embedding_modules(self) -> list[nn.Module]:
        """Return the modules whose inputs, (..., batch, width), are concatenated into a sample's embedding."""
        return [self.head]

    def validate_exportable(self) -> None:
        """Raise ZooError if `zoo export` cannot trace this network. By default it can."""


class Normalise(nn.Module):
    """Converts uint8 images (batch, height, width, channels) to standardized floats (batch, channels, height, width).

    Args:
        mean: The mean of each channel, for pixels scaled to [0, 1].
        std: The standard deviation of each channel, on the same scale.

    Example:
        >>> Normalise([0.5] * 3, [0.25] * 3)(torch.zeros(8, 32, 32, 3, dtype=torch.uint8)).shape
        torch.Size([8, 3, 32, 32])
    """

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(mean) * 255)
        self.std = nn.Buffer(torch.tensor(std) * 255)

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = pixels.expand(-1, -1, -1, len(self.mean))  # grayscale input to an RGB backbone
        # Operate on flattened image rows: broadcasting over a last dimension of 3 is not vectorized.
        mean, scale = (values.repeat(pixels.size(2)) for values in (self.mean, 1 / self.std))  # (width × channels,)
        return (pixels.flatten(2) - mean).mul_(scale).view_as(pixels).permute(0, 3, 1, 2)


class Dropout(nn.Dropout):
    """A drop-in `nn.Dropout` that is faster on the CPU, where each 64-bit random number masks four elements.

    Args:
        p: The probability of zeroing an element. On the CPU it is rounded down to a multiple of 2**-16.

    Raises:
        ValueError: If `p` is outside [0, 1].

    Example:
        >>> block = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), Dropout(0.1))
    """

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and x.is_cpu):
            return super().forward(x)
        uniform = sample_int16_like(x)
        keep_mask = torch.ge(uniform, int(self.p * 2**16) - 2**15, out=uniform).to(x.dtype)
        return x * keep_mask.div_(1 - self.p)


def sample_int16_like(x: Tensor) -> Tensor:
    """Return uniform random int16 values with the shape and device of `x`."""
    if not x.is_cpu:
        return torch.randint(-(2**15), 2**15, x.shape, dtype=torch.int16, device=x.device)
    random_bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    return random_bits.view(torch.int16)[: x.numel()].view(x.shape)


def is_fused_attention_slow(x: Tensor) -> bool:
    """Return whether `x` is used for CPU training, where the fused backward pass is slower than two matmuls."""
    return x.device.type == "cpu" and torch.is_grad_enabled()


def select_attention_kernel(layers: Sequence[Any], x: Tensor) -> None:
    """Switch timm's attention `layers` to the faster kernel for the input `x`."""
    for layer in layers:
        layer.fused_attn = not is_fused_attention_slow(x)


def compute_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return scaled dot-product attention over tensors of shape (batch, heads, length, head_size).

    `mask` is true where a query may attend to a key.
    """
    if not is_fused_attention_slow(query):
        return scaled_dot_product_attention(query, key, value, mask)
    scores = (query * query.size(-1) ** -0.5) @ key.transpose(-2, -1)  # (batch, heads, queries, keys)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1) @ value


def split_heads(x: Tensor, tensor_count: int, head_count: int) -> tuple[Tensor, ...]:
    """Split (batch, length, tensor_count × width) into tensors of shape (batch, heads, length, head_size)."""
    return x.unflatten(-1, (tensor_count, head_count, -1)).permute(2, 0, 3, 1, 4).unbind()


class SelfAttention(nn.Module):
    """Multi-head self-attention on (batch, length, width)."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        if width % head_count:
            raise ZooError(f"`model.width={width}` must be a multiple of `model.heads={head_count}`.")
        self.head_count = head_count
        self.project = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor | None = None, cache: list[Tensor] | None = None) -> Tensor:
        """Attend over `x`. `cache` holds the keys and values of earlier tokens, and is extended in place."""
        query, key, value = split_heads(self.project(x), 3, self.head_count)
        if cache:
            key, value = torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2)
        if cache is not None:
            cache[:] = key, value
        return self.output(compute_attention(query, key, value, mask).transpose(1, 2).flatten(2))


class EncoderBlock(nn.Module):
    """A pre-norm transformer block on (batch, length, width)."""

    def __init__(self, width: int, head_count: int, mlp_ratio: float, dropout: float) -> None:
        super().__init__()
        hidden_size = round(mlp_ratio * width)
        self.attention_norm = nn.LayerNorm(width)
        self.attention = SelfAttention(width, head_count)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, hidden_size), nn.GELU(), nn.Linear(hidden_size, width)
        )
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), mask))
        return x + self.dropout(self.feed_forward(x))
