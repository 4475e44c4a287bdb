"""Sparse TF-IDF matrices of tokenized texts, with binary term frequencies."""

from collections.abc import Callable

import torch
from torch import Tensor

from zoo.batching import BatchLoader, EncodedDataset
from zoo.preprocessing.features.text import PAD


def get_max_text_count(dataset: EncodedDataset, max_tokens: int) -> int:
    """Return the number of texts of the mean length in `dataset` that have `max_tokens` tokens."""
    assert dataset.lengths is not None
    return int(max_tokens / dataset.lengths[dataset.row_indices].mean())


class TermOccurrences:
    """The distinct (text, term) pairs of a dataset, which is subsampled to about `max_tokens` tokens.

    `extract_terms` maps token IDs (batch, length) to term IDs (batch, any length) below `term_count`, or PAD.
    """

    def __init__(
        self, dataset: EncodedDataset, extract_terms: Callable[[Tensor], Tensor], term_count: int, max_tokens: int
    ) -> None:
        self.dataset = dataset.subsample(get_max_text_count(dataset, max_tokens))
        pair_ids = []
        for batch in BatchLoader(self.dataset, 1024):
            terms = extract_terms(batch.inputs["tokens"])
            pair_ids.append((torch.from_numpy(batch.indices)[:, None] * term_count + terms)[terms != PAD])
        unique_ids = torch.cat(pair_ids).unique()
        self.text_indices, self.term_ids = unique_ids // term_count, unique_ids % term_count

    def compute_squared_norms(self, idf: Tensor) -> Tensor:
        """Return the squared L2 norm of each pair's text, given each pair's `idf`."""
        return torch.bincount(self.text_indices, idf.square())[self.text_indices]

    def build_matrix(self, values: Tensor, columns: Tensor, column_count: int) -> Tensor:
        """Return a sparse (texts, column_count) matrix, given each pair's value and column."""
        indices = torch.stack([self.text_indices, columns])
        return torch.sparse_coo_tensor(indices, values, (len(self.dataset), column_count), check_invariants=False)

    def compute_tfidf(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the sparse matrix (texts, terms) with L2-normalized rows, and its columns' term IDs and IDFs."""
        terms, columns, frequencies = self.term_ids.unique(return_inverse=True, return_counts=True)
        idf = 1 + ((1 + len(self.dataset)) / (1 + frequencies)).log()
        values = idf[columns] * self.compute_squared_norms(idf[columns]).rsqrt()
        return self.build_matrix(values, columns, len(terms)), terms, idf

    def drop_rare_terms(self, min_frequency: int, max_term_count: int) -> None:
        """Keep the `max_term_count` most frequent terms, of those that occur in `min_frequency` or more texts."""
        frequencies = torch.bincount(self.term_ids)
        frequencies[frequencies.argsort(descending=True, stable=True)[max_term_count:]] = 0
        is_kept = frequencies[self.term_ids] >= min_frequency
        self.text_indices, self.term_ids = self.text_indices[is_kept], self.term_ids[is_kept]
