"""Padding batches of sequences to a small number of distinct shapes."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from zoo.batching.batch import Batch
from zoo.batching.dataset import EncodedDataset
from zoo.preprocessing import BatchIndexable, RaggedArray

MIN_BUCKET_WIDTH = 8


def round_up_to_bucket(size: int) -> int:
    """Return the first of 8, 16, ..., 64, 80, 96, 112, 128, 160, ... that is at least `size`."""
    width = max(MIN_BUCKET_WIDTH, 2 ** size.bit_length() // 8)
    return size + -size % width


class ShapeBucketer:
    """Pads the batches of `dataset` in ways that do not change their loss.

    No sequence is padded beyond the longest one of `dataset`, since a network may have a maximum length.
    With `pads_rows`, the row count is rounded up too. That requires sequence targets and a loss per token.
    """

    def __init__(self, dataset: EncodedDataset, pads_rows: bool) -> None:
        def get_max_length(array: BatchIndexable | None) -> int:
            return int(array.lengths[dataset.row_indices].max()) if isinstance(array, RaggedArray) else 0

        self.max_input_lengths = {name: get_max_length(array) for name, array in dataset.inputs.items()}
        self.max_target_length = get_max_length(dataset.targets)
        self.pads_rows = pads_rows

    @property
    def has_sequences(self) -> bool:
        return any(self.max_input_lengths.values())

    def pad_batch(self, batch: Batch) -> Batch:
        """Return `batch` with its sequences right-padded with 0."""
        if not self.has_sequences:
            return batch
        assert batch.targets is not None
        inputs = {name: _pad_length(x, self.max_input_lengths.get(name, 0)) for name, x in batch.inputs.items()}
        targets, indices = _pad_length(batch.targets, self.max_target_length), batch.indices
        if self.pads_rows and (extra_count := round_up_to_bucket(len(indices)) - len(indices)):
            # The extra rows have no target tokens. They repeat an input, as attention over padding alone is NaN.
            inputs = {name: torch.cat([x, x[:1].expand(extra_count, *x.shape[1:])]) for name, x in inputs.items()}
            targets = pad(targets, (0, 0, 0, extra_count))
            indices = np.append(indices, indices[:1].repeat(extra_count))
        return replace(batch, inputs=inputs, targets=targets, indices=indices)


def _pad_length(sequences: Tensor, max_length: int) -> Tensor:
    """Pad (batch, length) to a bucket of at most `max_length`, which is 0 for a dense array."""
    extra_count = max_length and min(round_up_to_bucket(sequences.size(1)), max_length) - sequences.size(1)
    return pad(sequences, (0, extra_count)) if extra_count > 0 else sequences
