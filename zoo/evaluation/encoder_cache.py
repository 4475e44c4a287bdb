"""Reusing a pretrained encoder's output for a text or an image that it has already encoded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from zoo.preprocessing.arrays import hash_contents


@contextmanager
def cache_encoder_outputs(network: nn.Module) -> Iterator[None]:
    """Within the context, each text or image encoder of a multimodal `network` runs once per distinct input."""
    encoders = [encoder for module in network.modules() for encoder in getattr(module, "pretrained_encoders", ())]
    for encoder in encoders:
        encoder.forward = partial(_encode_new_rows, encoder.forward, {})
    try:
        yield
    finally:
        for encoder in encoders:
            del encoder.forward


def _encode_new_rows(encode: Callable[[Tensor], Tensor], cache: dict[int, Tensor], inputs: Tensor) -> Tensor:
    """Return `encode(inputs)`, and call it only on the rows that `cache` lacks."""
    keys = hash_contents(row.tobytes().rstrip(b"\0") for row in inputs.cpu().numpy()).tolist()  # ignores the padding
    if new_indices := [index for index, key in enumerate(keys) if key not in cache]:
        cache.update(zip((keys[index] for index in new_indices), encode(inputs[new_indices]), strict=True))
    return torch.stack([cache[key] for key in keys])
