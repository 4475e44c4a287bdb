"""The encoded arrays of one split."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from zoo.preprocessing import BatchIndexable


@dataclass(frozen=True)
class EncodedDataset:
    """A selection of rows from encoded arrays. Sample `i` is row `row_indices[i]` of every array."""

    inputs: dict[str, BatchIndexable]  # in the order of the network's arguments
    targets: BatchIndexable | None
    row_indices: np.ndarray
    lengths: np.ndarray | None = None  # sequence lengths, for batching similar lengths together
    loss_term_counts: np.ndarray | None = None  # loss terms per row, such as target tokens; None means 1
    references: np.ndarray | None = None  # the target texts or numbers before encoding
    folds: np.ndarray | None = None  # the index of the ensemble member that holds each row out
    weights: np.ndarray | None = None  # of each row in the loss and the scores, with a mean of about 1

    def __len__(self) -> int:
        return len(self.row_indices)

    def get_weight_tensor(self) -> Tensor:
        """Return each sample's weight, which is 1 in an unweighted dataset: (samples,)."""
        return torch.ones(len(self)) if self.weights is None else torch.from_numpy(self.weights[self.row_indices])

    def subset(self, indices: np.ndarray) -> Self:
        """Return the samples at `indices`, without copying the arrays."""
        return replace(self, row_indices=self.row_indices[indices])

    def subsample(self, max_count: int) -> Self:
        """Return a reproducible random subset of at most `max_count` samples, in their original order."""
        return self.subset(np.sort(np.random.default_rng(0).permutation(len(self))[:max_count]))
