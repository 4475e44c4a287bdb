"""Initial token embeddings from latent semantic analysis (LSA) of the training texts."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from zoo.batching import EncodedDataset
from zoo.models.initialization.tfidf import TermOccurrences
from zoo.preprocessing.features.text import PAD, SPECIAL_TOKEN_COUNT

MAX_TOKENS = 2_000_000  # larger datasets are subsampled
RARE_TOKEN_FREQUENCY = 5  # embeddings of tokens with a lower document frequency are noisy, and scaled down


def compute_lsa_embeddings(train: EncodedDataset, vocabulary_size: int, embedding_size: int) -> Tensor | None:
    """Return embeddings (vocabulary_size, embedding_size) with standard deviation 1.

    Tokens that occur in similar texts get similar vectors. Return None if there are too few texts or tokens.
    """
    occurrences = TermOccurrences(
        train, lambda tokens: tokens.masked_fill(tokens < SPECIAL_TOKEN_COUNT, PAD), vocabulary_size, MAX_TOKENS
    )
    tokens, text_count = occurrences.term_ids, len(occurrences.dataset)
    frequencies = torch.bincount(tokens, minlength=vocabulary_size)
    if min(text_count, int(frequencies.count_nonzero())) < 2 * embedding_size:
        return None
    idf = (1 + text_count / (frequencies + 1)).log()
    values = idf[tokens] / occurrences.compute_squared_norms(idf[tokens]).sqrt()
    tfidf = occurrences.build_matrix(values, tokens, vocabulary_size)
    left_vectors, singular_values, _ = torch.svd_lowrank(tfidf, embedding_size)
    topics = (left_vectors - left_vectors.mean(0)) * singular_values  # (texts, embedding_size)
    norms = idf * (frequencies / (frequencies + RARE_TOKEN_FREQUENCY)).sqrt()
    vectors = normalize(tfidf.t() @ topics) * norms[:, None]
    return vectors / vectors.std().clamp_min(1e-9)
