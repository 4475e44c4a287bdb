"""From encoded datasets to batches on a device."""

from zoo.batching.batch import AugmentFn, Batch, to_device
from zoo.batching.dataset import EncodedDataset
from zoo.batching.loader import CPU, BatchLoader, TrainingBatchLoader
from zoo.batching.workers import STOP_SIGNALS

__all__ = [
    "CPU",
    "STOP_SIGNALS",
    "AugmentFn",
    "Batch",
    "BatchLoader",
    "EncodedDataset",
    "TrainingBatchLoader",
    "to_device",
]
