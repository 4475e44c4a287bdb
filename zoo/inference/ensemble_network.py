"""A network that averages the predictions of several trained networks."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor, nn

from zoo.networks import Network
from zoo.objectives import Objective


class EnsembleNetwork(Network):
    """Averages the calibrated predictions of its members.

    `forward` takes the inputs of all members in sequence: `input_counts[i]` tensors for member `i`.
    """

    def __init__(
        self,
        networks: Sequence[Network],
        objectives: Sequence[Objective],
        input_counts: Sequence[int],
        ensemble_objective: Objective,
    ) -> None:
        super().__init__()
        self.networks, self.objectives = nn.ModuleList(networks), nn.ModuleList(objectives)
        self.input_counts = input_counts
        self.average_predictions = ensemble_objective.average_predictions
        self.prediction_batch_size = min(network.prediction_batch_size for network in networks)

    def get_embedding_modules(self) -> list[nn.Module]:
        networks: list[Network] = list(self.networks)  # type: ignore[arg-type]
        return [module for network in networks for module in network.get_embedding_modules()]

    def combine_outputs(self, outputs: Sequence[Tensor]) -> Tensor:
        """Return the ensemble's raw output, given the raw output of each member."""
        objectives: list[Objective] = list(self.objectives)  # type: ignore[arg-type]
        pairs = zip(objectives, outputs, strict=True)
        predictions = torch.stack([objective.postprocess_output(output) for objective, output in pairs])
        return self.average_predictions(predictions).float()

    def forward(self, *inputs: Tensor) -> Tensor:
        remaining_inputs = iter(inputs)
        members = zip(self.networks, self.input_counts, strict=True)
        return self.combine_outputs([network(*islice(remaining_inputs, count)) for network, count in members])
