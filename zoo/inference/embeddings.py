"""Recording the vectors that a network passes to its head."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor

from zoo.networks import Network


def predict_with_embeddings(network: Network, predict: Callable[[], np.ndarray]) -> np.ndarray:
    """Return the outputs of `predict`, which runs `network` on one batch, and that batch's embeddings.

    They are the fields "output" and "embedding" of one structured array, so that they stay aligned when the rows are
    reordered or gathered from several processes.
    """
    thread_id, modules = threading.get_ident(), network.get_embedding_modules()
    calls: list[list[Tensor]] = [[] for _ in modules]

    def record_input(vectors: list[Tensor], _: object, inputs: tuple[Tensor, ...]) -> None:
        if threading.get_ident() == thread_id:  # other threads may share the network
            vectors.append(inputs[0].float().movedim(-2, 0).flatten(1))  # (members, batch, width) is concatenated

    with ExitStack() as stack:
        for module, vectors in zip(modules, calls, strict=True):
            stack.enter_context(module.register_forward_pre_hook(partial(record_input, vectors)))
        outputs = predict()
    # Test-time augmentation calls the head once per view.
    embeddings = torch.cat([torch.stack(vectors).mean(0) for vectors in calls], 1).cpu().numpy()
    fields = {"output": outputs, "embedding": embeddings}
    records = np.empty(len(outputs), [(name, array.dtype, array.shape[1:]) for name, array in fields.items()])
    records["output"], records["embedding"] = outputs, embeddings
    return records
