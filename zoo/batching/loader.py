"""Loaders that fetch whole batches, sharded over any number of processes."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from zoo.batching.batch import AugmentFn, Batch, to_device
from zoo.batching.dataset import EncodedDataset
from zoo.batching.transfer import DeviceArray, get_byte_count, get_memory_budget, prefetch_to_device
from zoo.batching.workers import start_workers
from zoo.preprocessing import BatchIndexable

CPU = torch.device("cpu")
TARGETS_KEY, FOLDS_KEY, WEIGHTS_KEY = "<targets>", "<folds>", "<weights>"  # distinct from every input name


class BatchPlan(NamedTuple):
    """The fields of a `Batch` that are known before its data is fetched."""

    indices: np.ndarray
    loss_weight: float
    seed: int


@dataclass
class BatchLoader(Dataset):
    """Yields one process's batches in a fixed order, for evaluation.

    All processes get the same number of batches, so that collective operations never hang. A process whose shard
    is empty repeats a sample, which `OutputCollector` later drops by its index.
    """

    dataset: EncodedDataset
    batch_size: int  # global, over all processes
    rank: int = 0
    world_size: int = 1
    num_workers: int = 0
    device: torch.device = CPU

    def __post_init__(self) -> None:
        self._loader: Any = None
        self._iterator: Any = None  # Lightning stops the workers through this attribute, then sets it to None

    def __getstate__(self) -> dict:
        return vars(self) | {"_loader": None, "_iterator": None}

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so that planning happens only after Lightning has restored the training progress.
        plans = self.plan_batches()
        if self.device != CPU and self.device_arrays:
            yield from self._iter_from_device(plans)
            return
        batches = self._iter_from_workers(plans) if self.num_workers else map(self.__getitem__, plans)
        yield from (batches if self.device == CPU else prefetch_to_device(batches, self.device))

    def __getitem__(self, plan: BatchPlan) -> Batch:
        rows = self.dataset.row_indices[plan.indices]
        return self._build_batch(plan, {name: torch.from_numpy(array[rows]) for name, array in self._arrays.items()})

    def _build_batch(self, plan: BatchPlan, tensors: dict[str, Tensor]) -> Batch:
        targets, folds, weights = (tensors.pop(key, None) for key in (TARGETS_KEY, FOLDS_KEY, WEIGHTS_KEY))
        rows = self.dataset.row_indices[plan.indices]
        references = None if self.dataset.references is None else self.dataset.references[rows]
        return Batch(tensors, targets, *plan, references, folds, weights)

    @property
    def _arrays(self) -> dict[str, BatchIndexable]:
        arrays = self.dataset.inputs | {TARGETS_KEY: self.dataset.targets, FOLDS_KEY: self.dataset.folds}
        arrays[WEIGHTS_KEY] = self.dataset.weights
        return {name: array for name, array in arrays.items() if array is not None}

    @cached_property
    def device_arrays(self) -> dict[str, DeviceArray]:
        """The dataset's arrays on `device`. Empty if they exceed its memory budget."""
        rows = self.dataset.row_indices
        if sum(get_byte_count(array, rows) for array in self._arrays.values()) > get_memory_budget(self.device):
            return {}
        with torch.inference_mode(False):  # the first access may happen during validation
            return {name: DeviceArray.from_array(array, rows, self.device) for name, array in self._arrays.items()}

    def _iter_from_device(self, plans: list[BatchPlan]) -> Iterator[Batch]:
        """Gather batches from `device_arrays`, copying the indices of the whole epoch to the device at once."""
        # The empty array sets the dtype when there are no plans.
        order = np.concatenate([self.dataset.row_indices[:0], *(plan.indices for plan in plans)])
        index_tensors = to_device(order, self.device).split([len(plan.indices) for plan in plans])
        for plan, device_indices in zip(plans, index_tensors, strict=True):
            tensors = {
                name: array.take_rows(plan.indices, device_indices) for name, array in self.device_arrays.items()
            }
            yield self._build_batch(plan, tensors)

    def _iter_from_workers(self, plans: list[BatchPlan]) -> Iterator[Batch]:
        """Fetch batches in worker processes. They persist across epochs, as spawning them takes seconds."""
        if self._iterator is not None:
            self._loader.sampler[:] = plans
            return iter(self._loader)
        # A copy avoids a reference cycle, so the workers exit as soon as this object is released.
        self._loader, self._iterator = start_workers(copy(self), plans, self.num_workers)
        return self._iterator

    def plan_batches(self) -> list[BatchPlan]:
        """Return this process's remaining batches of the current epoch."""
        order = self._sort_by_length(np.arange(len(self.dataset)))
        return [self._shard_batch(indices, seed=0) for indices in np.array_split(order, len(self))]

    def _sort_by_length(self, indices: np.ndarray, jitter: np.ndarray | float = 1) -> np.ndarray:
        if self.dataset.lengths is None:
            return indices
        lengths = self.dataset.lengths[self.dataset.row_indices[indices]]
        return indices[np.argsort(lengths * jitter, kind="stable")]

    def _shard_batch(self, indices: np.ndarray, seed: int) -> BatchPlan:
        """Return this process's shard of the global batch `indices`, weighted by its fraction of the loss terms."""
        shard = indices[self.rank :: self.world_size]
        if (term_counts := self.dataset.loss_term_counts) is None:
            fraction = len(shard) / len(indices)
        else:
            batch_counts: np.ndarray = term_counts.take(self.dataset.row_indices.take(indices))
            fraction = int(batch_counts[self.rank :: self.world_size].sum()) / int(batch_counts.sum())
        return BatchPlan(shard if len(shard) else indices[:1], fraction * self.world_size, seed)


@dataclass(kw_only=True)
class TrainingBatchLoader(BatchLoader):
    """Yields shuffled and augmented batches. Each depends only on the seed, the epoch and the batch index."""

    get_progress: Callable[[], tuple[int, int, int]]  # returns the seed, the epoch and its completed batch count
    sampling_probabilities: np.ndarray | None = None  # per sample, for class-balanced sampling with replacement
    augment: AugmentFn | None = None
    max_tokens: int | None = None  # per batch, including padding; replaces `batch_size`

    @cached_property
    def _batch_starts(self) -> list[int]:
        """The index of each batch's first sample in length-sorted order, under `max_tokens`."""
        assert self.dataset.lengths is not None and self.max_tokens
        starts = [0]
        for index, length in enumerate(np.sort(self.dataset.lengths[self.dataset.row_indices]).tolist()):
            if index > starts[-1] and (index - starts[-1] + 1) * length > self.max_tokens:
                starts.append(index)
        return starts

    def __len__(self) -> int:
        if self.max_tokens:
            return len(self._batch_starts)
        # Batches have near-equal sizes and no small remainder, as BatchNorm requires two samples per process.
        max_batch_count = len(self.dataset) // min(self.batch_size, 2 * self.world_size)
        return max(1, min(super().__len__(), max_batch_count))

    def __iter__(self) -> Iterator[Batch]:
        for batch in super().__iter__():
            yield self.augment(batch) if self.augment else batch

    def __getstate__(self) -> dict:
        return super().__getstate__() | {"get_progress": None}  # it references the trainer, which workers do not need

    def plan_batches(self) -> list[BatchPlan]:
        seed, epoch, completed_count = self.get_progress()
        rng = np.random.default_rng([seed, epoch])
        sample_count = len(self.dataset)
        if self.sampling_probabilities is None:
            order = rng.permutation(sample_count)
        else:
            order = rng.choice(sample_count, sample_count, p=self.sampling_probabilities)
        if self.max_tokens:
            batches = np.split(self._sort_by_length(order), self._batch_starts[1:])
        else:  # jitter varies which samples share a batch from epoch to epoch
            jitter = 1 if self.dataset.lengths is None else rng.uniform(1, 1.1, sample_count)
            batches = np.array_split(self._sort_by_length(order, jitter), len(self))
        if self.dataset.lengths is not None:
            batches = [batches[index] for index in rng.permutation(len(batches))]
        seeds = rng.integers(2**31, size=len(batches)) + self.rank
        return list(map(self._shard_batch, batches, seeds.tolist()))[completed_count:]
