"""Sharding, ordering and sampling of batches."""

import pickle

import numpy as np
import pytest
import torch
from helpers import write_images

from zoo.batching import BatchLoader, EncodedDataset, TrainingBatchLoader
from zoo.data import ImageFolderDataModule, Seq2SeqDataModule


def make_index_dataset(sample_count):
    return EncodedDataset({"pixels": np.arange(sample_count)}, np.arange(sample_count), np.arange(sample_count))


@pytest.mark.parametrize("seed", range(30))
def test_ranks_get_equal_batch_counts_and_each_sample_once(seed):
    sample_count, batch_size, world_size = np.random.default_rng(seed).integers(1, [200, 40, 5]).tolist()
    dataset = make_index_dataset(sample_count)
    for loader_class, options in ((BatchLoader, {}), (TrainingBatchLoader, {"get_progress": lambda: (seed, 0, 0)})):
        shards = [list(loader_class(dataset, batch_size, rank, world_size, **options)) for rank in range(world_size)]
        assert len({len(batches) for batches in shards}) == 1
        samples = [batch.inputs["pixels"] for batches in shards for batch in batches if batch.loss_weight]
        assert sorted(torch.cat(samples).tolist()) == list(range(sample_count))
        for step in zip(*shards, strict=True):
            assert sum(batch.loss_weight for batch in step) == pytest.approx(world_size)


def test_order_depends_on_seed_and_epoch_and_resumes_mid_epoch():
    def get_order(*progress):
        loader = TrainingBatchLoader(make_index_dataset(65), 8, get_progress=lambda: progress)
        return [batch.indices.tolist() for batch in loader]

    assert get_order(0, 0, 0) != get_order(0, 1, 0) != get_order(1, 1, 0)
    assert get_order(0, 1, 3) == get_order(0, 1, 0)[3:]
    assert {len(batch) for batch in get_order(0, 0, 0)} == {7, 8}


def test_loader_pickles_for_spawned_workers_without_its_progress_callback():
    loader = TrainingBatchLoader(make_index_dataset(9), 4, get_progress=lambda: (0, 0, 0))
    plan = loader.plan_batches()[0]
    assert pickle.loads(pickle.dumps(loader))[plan].targets.equal(loader[plan].targets)


def test_balanced_sampling_equalizes_class_frequencies():
    write_images("photos", 190, ["red"])
    write_images("photos", 10, ["blue"])
    data = ImageFolderDataModule("photos", balanced=True, val_fraction=0, test_fraction=0)
    data.setup("fit")
    assert 0.4 < torch.cat([batch.targets for batch in data.train_dataloader()]).float().mean() < 0.6


@pytest.mark.parametrize("max_tokens", [8, 30, 100])
def test_batches_respect_the_token_limit(seq2seq_flags, max_tokens):
    data = Seq2SeqDataModule("digits", "words", train="pairs.tsv", batch_tokens=max_tokens)
    data.setup("fit")
    batches = list(data.train_dataloader())
    assert max(max(batch.inputs["tokens"].numel(), batch.targets.numel()) for batch in batches) <= max_tokens
    assert sorted(np.concatenate([batch.indices for batch in batches])) == list(range(len(data.datasets["train"])))
    assert len(batches) == len(data.train_dataloader())
