"""An export's graphs with the interface of a network, so that zoo predicts and scores with them as it does with one."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zoo.errors import ZooError
from zoo.inference.graph_decoder import GraphDecoder
from zoo.inference.graph_loading import GRAPH_BATCH_SIZE, NO_EMBEDDINGS_MESSAGE, Graph, to_graph_inputs
from zoo.networks import Network
from zoo.networks.pretrained.encoder_decoder import MASKED_LOG_PROBABILITY
from zoo.objectives import Objective
from zoo.preprocessing import Feature
from zoo.preprocessing.features.text import SPECIAL_TOKEN_COUNT, START


class GraphNetwork(Network):
    """Runs `graphs` on the CPU, and converts their predictions back to the raw outputs that `objective` decodes."""

    prediction_batch_size = GRAPH_BATCH_SIZE

    def __init__(self, graphs: dict[str, Graph], feature: Feature, objective: Objective, parameter_count: int) -> None:
        super().__init__()
        self.graphs, self.feature, self.objective = graphs, feature, objective
        # The graphs hold the weights. This view of one element gives `TrainedModel` their count and device.
        self.placeholder = nn.Parameter(torch.zeros(()).expand(parameter_count), requires_grad=False)

    def get_embedding_modules(self) -> list[nn.Module]:
        raise ZooError(NO_EMBEDDINGS_MESSAGE)

    def forward(self, *inputs: Tensor, search: Callable[[Any], Tensor] | None = None) -> Tensor:
        """Return the raw outputs. For text generation, `inputs` end with the targets unless `search` is given."""
        arrays = {name: tensor.numpy() for name, tensor in zip(self.feature.dynamic_axes, inputs, strict=False)}
        arrays = to_graph_inputs(self.feature, arrays, slice(None))
        if "decoder" not in self.graphs:
            return self.objective.encode_predictions(self.graphs["model"](**arrays)[0])
        decoder = GraphDecoder(self.graphs, arrays["tokens"])
        return search(decoder) if search else self._compute_token_logits(decoder, inputs[-1].long())

    def _compute_token_logits(self, decoder: GraphDecoder, targets: Tensor) -> Tensor:
        """Return the logits, (tokens, vocabulary), of `targets`, (batch, length), by teacher forcing."""
        objective: Any = self.objective
        prompt = [SPECIAL_TOKEN_COUNT + token_id for token_id in getattr(objective.target, "prompt_ids", [])] or [START]
        previous_tokens = [*(np.full(len(targets), token) for token in prompt), *targets.numpy().T[:-1]]
        steps = list(map(decoder.compute_log_probabilities, previous_tokens))[len(prompt) - 1 :]
        positions = objective.select_positions(torch.arange(targets.numel()).view_as(targets), targets)
        scores = torch.from_numpy(np.stack(steps, 1)).flatten(0, 1)[positions]
        # A pretrained backbone's end token has several of zoo's ids, of which the decoder masks all but one.
        indices = objective.to_logit_indices(torch.arange(scores.size(1))).expand_as(scores)
        logits = torch.full_like(scores, MASKED_LOG_PROBABILITY).scatter_reduce_(1, indices, scores, "amax")
        # The decoder also masks tokens that it never generates. They share the rest, so that softmax changes nothing.
        is_masked = logits <= MASKED_LOG_PROBABILITY
        remainder = (1 - logits.exp().sum(1, keepdim=True)).clamp_min(1e-12) / is_masked.sum(1, keepdim=True)
        return torch.where(is_masked, remainder.log(), logits)
