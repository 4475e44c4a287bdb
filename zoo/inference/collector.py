"""Collecting the outputs of an evaluation across batches and processes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import distributed

from zoo.batching import Batch, BatchLoader
from zoo.objectives import BatchOutputs


class OutputCollector:
    """Accumulates the outputs of each batch, with the dataset indices of its samples."""

    def __init__(self) -> None:
        self.batches: list[tuple[np.ndarray, BatchOutputs]] = []

    def add_batch(self, indices: np.ndarray, outputs: BatchOutputs) -> None:
        self.batches.append((indices, outputs))

    def gather_outputs(self, world_size: int = 1) -> BatchOutputs:
        """Return the outputs of all ranks in dataset order, with each sample once, and clear the collector."""
        batches, self.batches = self.batches, []
        if world_size > 1:
            batches_by_rank: list = [None] * world_size
            distributed.all_gather_object(batches_by_rank, batches)
            batches = [batch for rank_batches in batches_by_rank for batch in rank_batches]
        unique_indices = np.unique(np.concatenate([indices for indices, _ in batches]))
        gathered = {
            key: np.empty((len(unique_indices), *values.shape[1:]), values.dtype)
            for key, values in batches[0][1].items()
        }
        while batches:  # popping frees each batch, and the reverse order keeps a repeated sample's first output
            indices, outputs = batches.pop()
            rows = unique_indices.searchsorted(indices)
            for key, values in outputs.items():
                gathered[key][rows] = values
        return gathered


@torch.no_grad()
def run_batches(step: Callable[[Batch], BatchOutputs], loader: BatchLoader, device: torch.device) -> BatchOutputs:
    """Run `step` on each batch of `loader` on `device`, and return the outputs in dataset order."""
    collector = OutputCollector()
    for batch in loader:
        collector.add_batch(batch.indices, step(batch.to(device)))
    return collector.gather_outputs(loader.world_size)
