"""A training loader that draws its samples at random, for datasets of overlapping windows."""

from dataclasses import dataclass

import numpy as np

from zoo.batching.loader import BatchPlan, TrainingBatchLoader

BATCHES_PER_EPOCH = 100


@dataclass(kw_only=True)
class SamplingBatchLoader(TrainingBatchLoader):
    """Yields BATCHES_PER_EPOCH batches per epoch, drawn with replacement by `sampling_probabilities`."""

    def __len__(self) -> int:
        return BATCHES_PER_EPOCH

    def plan_batches(self) -> list[BatchPlan]:
        seed, epoch, completed_count = self.get_progress()
        rng = np.random.default_rng([seed, epoch])
        batches = rng.choice(len(self.dataset), (len(self), self.batch_size), p=self.sampling_probabilities)
        seeds = rng.integers(2**31, size=len(self)) + self.rank
        return list(map(self._shard_batch, batches, seeds.tolist()))[completed_count:]
