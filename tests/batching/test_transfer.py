"""Host-to-device transfers. The meta device stands in for a GPU: it has no values, so any synchronization fails."""

import math
import shlex
import threading

import numpy as np
import pytest
import torch
from helpers import RECIPE_NAMES
from torch.utils._python_dispatch import TorchDispatchMode

from zoo.batching import CPU, Batch, BatchLoader, EncodedDataset, TrainingBatchLoader, transfer
from zoo.cli.arguments import parse_command
from zoo.config.resolver import resolve_config
from zoo.models import ZooModule
from zoo.networks.transformer import select_scored_tokens
from zoo.preprocessing import RaggedArray

META = torch.device("meta")


class TransferRecorder(TorchDispatchMode):
    """Records the size of each host tensor that reaches the device, as a copy or as an index."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        operands = [item for arg in args for item in (arg if isinstance(arg, list) else [arg])]
        if torch.is_tensor(result) and result.is_meta:
            self.sizes += [x.numel() for x in operands if torch.is_tensor(x) and x.is_cpu and x.ndim]
        return result


def set_memory_budget(monkeypatch, byte_count):
    monkeypatch.setattr("zoo.batching.loader.get_memory_budget", lambda device: byte_count)


def build_model_and_data(flags):
    model, data = resolve_config(
        parse_command("fit", shlex.split(flags)).overrides, None, is_training=True
    ).build_modules()
    data.prepare_stage("fit", model)
    model.build_from_data(data)
    return model, data


def compute_loss(model, batch):
    return model.compute_loss(**model.get_step_tensors(batch))


@pytest.mark.parametrize("model_flags", RECIPE_NAMES, indirect=True)
def test_step_copies_no_data_and_does_not_synchronize(model_flags, monkeypatch):
    set_memory_budget(monkeypatch, math.inf)
    has_images = "ImageFolder" in model_flags
    model, data = build_model_and_data(model_flags + (" --data.augment trivial --data.mixup 0.2" if has_images else ""))
    model.to(META).train()
    monkeypatch.setattr(ZooModule, "data", data)  # normally provided by the trainer
    loader = data.train_dataloader()
    loader.device = META
    batches = iter(loader)
    compute_loss(model, next(batches)).backward()
    with TransferRecorder() as transfers:
        compute_loss(model, batch := next(batches)).backward()
    assert batch.targets.is_meta
    # Augmentation transfers its random parameters: a few numbers per image row and column.
    assert sum(transfers.sizes) <= (40 * len(batch.indices) if has_images else 0)


def make_dataset():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 9, 50)
    tokens = RaggedArray.from_lengths(rng.integers(3, 99, lengths.sum()).astype(np.int32), lengths)
    inputs = {"numbers": rng.random((50, 3)), "codes": np.empty((50, 0), np.int32), "tokens": tokens}
    return EncodedDataset(inputs, tokens, rng.permutation(50)[:40], lengths, None, np.arange(50), np.arange(50) % 8)


def to_comparable(batch):
    tensors = *batch.inputs.values(), batch.targets, batch.folds
    return list(batch.inputs), [(x.dtype, x.tolist()) for x in tensors], batch.references.tolist(), batch.seed


@pytest.mark.parametrize("memory_budget", [0, math.inf])
def test_prefetched_and_device_resident_batches_equal_host_batches(memory_budget, monkeypatch):
    set_memory_budget(monkeypatch, memory_budget)
    monkeypatch.setattr(transfer, "TRANSFER_CHUNK_SIZE", 300)
    accelerator = torch.device("cpu", 0)  # takes the accelerator code path, but has values
    for loader_class, options in ((BatchLoader, {}), (TrainingBatchLoader, {"get_progress": lambda: (0, 1, 2)})):
        expected, actual = (
            loader_class(make_dataset(), 8, 1, 2, device=device, **options) for device in (CPU, accelerator)
        )
        assert list(map(to_comparable, actual)) == list(map(to_comparable, expected))
        assert bool(actual.device_arrays) == bool(memory_budget)


def test_later_epochs_transfer_only_the_sample_order(monkeypatch):
    set_memory_budget(monkeypatch, math.inf)
    loader = TrainingBatchLoader(make_dataset(), 8, device=META, get_progress=lambda: (0, 0, 0))
    list(loader)
    with TransferRecorder() as transfers:
        assert len(list(loader)) == 5
    assert transfers.sizes == [40]


def test_next_batch_is_prefetched():
    fetch_count = threading.Semaphore(0)

    def iter_batches():
        for index in range(3):
            fetch_count.release()
            yield Batch({"x": torch.ones(1)}, None, np.array([index]), 1, 0)

    batches = transfer.prefetch_to_device(iter_batches(), META)
    assert next(batches).inputs["x"].is_meta
    assert fetch_count.acquire(timeout=30) and fetch_count.acquire(timeout=30)
    assert [batch.indices.item() for batch in batches] == [1, 2]


def test_generation_loss_is_the_same_with_padding_positions(seq2seq_flags, monkeypatch):
    model, data = build_model_and_data(seq2seq_flags)
    batch = next(iter(BatchLoader(data.datasets["train"], 200)))

    @torch.no_grad()
    def compute_losses():
        return compute_loss(model.eval(), batch).item(), *model.to_trained_model().score_batch(batch)["loss"]

    expected = compute_losses()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert len(select_scored_tokens(batch.targets, batch.targets)) > batch.targets.count_nonzero()
    assert compute_losses() == pytest.approx(expected, rel=1e-5)
