"""A linear model on TF-IDF features of tokens, hashed stems and hashed bigrams."""

from zlib import crc32

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from zoo.preprocessing.features.text import PAD, SPECIAL_TOKEN_COUNT, Text

MAX_WEIGHT_COUNT = 2**23
MAX_BUCKETS, BUCKETS_PER_TOKEN = 2**19, 32  # hash buckets for bigrams and stems
STEM_LENGTHS = (4, 5, 7)  # in characters, including the word-start marker
BIGRAM_MULTIPLIERS = (2_654_435_761, 40_503)  # hash the first and the second token


class BagOfWords(nn.Module):
    """A linear classifier or regressor that is fitted once before training, and then stays frozen."""

    def __init__(self, text: Text, output_count: int) -> None:
        super().__init__()
        self.vocabulary_size = text.vocabulary_size
        available_buckets = MAX_WEIGHT_COUNT // output_count - self.vocabulary_size
        self.bucket_count = min(available_buckets, MAX_BUCKETS, BUCKETS_PER_TOKEN * self.vocabulary_size) | 1  # odd
        stem_ids = [[PAD] * len(STEM_LENGTHS)] * self.vocabulary_size
        for token, token_id in text.tokenizer.get_vocab().items():
            stem_ids[SPECIAL_TOKEN_COUNT + token_id] = [self._hash_stem(token, length) for length in STEM_LENGTHS]
        self.stem_ids = nn.Buffer(torch.tensor(stem_ids), persistent=False)  # (vocabulary, stems)
        self.weight = nn.Parameter(torch.zeros(self.vocabulary_size + self.bucket_count, output_count))
        self.idf = nn.Parameter(torch.zeros(len(self.weight), 1))  # 0 for terms absent from the training data
        self.bias = nn.Parameter(torch.zeros(output_count))
        self.blend_weight = nn.Buffer(torch.ones(()))  # of this model in the parent network's output
        self.requires_grad_(False)

    def _hash_stem(self, token: str, length: int) -> int:
        """Return the term ID of the first `length` characters of `token`, or PAD if it is shorter."""
        bucket = crc32(token[:length].encode()) % self.bucket_count
        return self.vocabulary_size + bucket if len(token) >= length else PAD

    @staticmethod
    def is_supported(vocabulary_size: int, output_count: int) -> bool:
        """Return whether the tokens and as many hash buckets fit within MAX_WEIGHT_COUNT."""
        return 2 * vocabulary_size * output_count <= MAX_WEIGHT_COUNT

    def extract_terms(self, tokens: Tensor) -> Tensor:
        """Return each text's term IDs, with duplicates replaced by PAD: (batch, 5 × length)."""
        hashes = _shift_right(tokens) * BIGRAM_MULTIPLIERS[0] + tokens * BIGRAM_MULTIPLIERS[1]
        bigrams = (self.vocabulary_size + hashes % self.bucket_count).masked_fill(tokens == PAD, PAD)
        terms = torch.cat([tokens, bigrams, self.stem_ids[tokens].flatten(1)], 1).sort(1).values
        return terms.masked_fill(terms == _shift_right(terms), PAD)

    def forward(self, tokens: Tensor) -> Tensor:
        terms = self.extract_terms(tokens)
        tf_idf = embedding(terms, self.idf)  # (batch, terms, 1), with binary term frequencies
        tf_idf = tf_idf * (tf_idf.square().sum(1, keepdim=True) + 1e-4).rsqrt()  # L2 normalization
        return (tf_idf * embedding(terms, self.weight)).sum(1) + self.bias  # (batch, outputs)


def _shift_right(ids: Tensor) -> Tensor:
    return pad(ids, (1, 0), value=PAD)[:, :-1]
