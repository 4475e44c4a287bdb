"""Near-duplicate texts: equal but for case, punctuation, spacing, Unicode form or a few tokens.

A text's shingles are its token bigrams, and a token is a word, or one character of a script without
spaces. MinHash proposes candidate pairs, and an odd sketch (a parity bit vector) counts the shingles that differ.
Checkpoints store signatures, so `compute_signatures` must not change.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from zoo.data.leakage.grouping import iter_neighbor_pairs, merge_groups
from zoo.data.leakage.hashing import MULTIPLIER, get_fixed_bytes, mix_bits
from zoo.readers.parsing.words import UNSPACED_CHARACTER

# A signature is six uint64 values. It is all zero for a text with no letter or digit.
SIGNATURE_SIZE = 6
KEY = 0  # a hash of the normalized text
SKETCH = slice(1, 3)  # each shingle flips one of these 128 bits
SHINGLE_COUNT = 3  # the index of the number of shingles
MINHASHES = slice(4, 6)  # one byte for each of 16 permutations
PERMUTATIONS = get_fixed_bytes("permutations", 16, 4).view("<u4")[:, 0] | np.uint32(1)
# The fraction of two texts' shingles that may differ: 0.2 is one replaced word in 9, and 0.4 is one
# in 4. Independent short texts share templates ("What is the capital of ..."), so looser tolerances
# are conditional: each tolerance maps to the fraction of all texts that it must group.
TOLERANCES = {0.1: 0.0, 0.2: 0.0, 0.3: 0.25, 0.4: 0.5}
MIN_SHINGLE_TOTAL = 8  # of a pair. With fewer, two sketches can match by chance
MAX_SKETCH_DISTANCE = 36  # unrelated long texts have 64 ± 6
MAX_OUTLIER_FRACTION = 0.1
MAX_GROUP_RADIUS = 0.7
MAX_TEXT_LENGTH = 8000
CHARACTER_CHUNK_SIZE = 2**17
SEPARATOR, IGNORED, CONTINUATION, TOKEN_START = range(4)


@cache
def _classify_character(code: int) -> int:
    """Return the role of a code point in tokenization."""
    character = chr(code)
    category = unicodedata.category(character)
    is_accent, is_variation_selector = 0x300 <= code < 0x370, 0xFE00 <= code < 0xFE10
    if is_accent or is_variation_selector or category == "Cf" or character in "'’":
        return IGNORED
    if category[0] == "L" and UNSPACED_CHARACTER.match(character):
        return TOKEN_START
    return CONTINUATION if category[0] in "LMN" else SEPARATOR


@cache
def _get_powers(base: int) -> np.ndarray:
    """Return `base` to the powers from 1, modulo 2**64, for the longest possible chunk."""
    return np.full(CHARACTER_CHUNK_SIZE + MAX_TEXT_LENGTH + 2, base, np.uint64).cumprod()


def compute_signatures(texts: Sequence[str]) -> np.ndarray:
    """Return each text's signature: (count, SIGNATURE_SIZE) uint64."""
    signatures = np.zeros((len(texts), SIGNATURE_SIZE), np.uint64)
    chunk: list[str] = []
    length = 0
    for stop, text in enumerate(texts, 1):
        chunk.append(unicodedata.normalize("NFKD", text[:MAX_TEXT_LENGTH]).casefold()[:MAX_TEXT_LENGTH])
        length += len(chunk[-1]) + 1
        if length >= CHARACTER_CHUNK_SIZE or stop == len(texts):
            _write_signatures(chunk, signatures[stop - len(chunk) : stop])
            chunk, length = [], 0
    return signatures


def _hash_tokens(texts: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each token's hash, each text's token count, and a hash of each text's letters."""
    codes = np.frombuffer(f" {' '.join(texts)}".encode("utf-32-le", "surrogatepass"), "<u4")
    roles_by_code = np.bincount(codes).astype(bool).astype(np.uint8)
    unique_codes = np.flatnonzero(roles_by_code)
    roles_by_code[unique_codes] = list(map(_classify_character, unique_codes.tolist()))
    roles = roles_by_code[codes]
    indices = np.flatnonzero(roles != IGNORED)
    roles = roles[indices]
    is_letter = roles != SEPARATOR
    is_start = (roles == TOKEN_START) | ~np.roll(is_letter, 1)
    letters = indices[is_letter]
    # Both are offsets into `letters`, and end with its length.
    token_bounds = np.append(np.flatnonzero(is_start[is_letter]), len(letters))
    text_bounds = letters.searchsorted(np.cumsum([0, *(len(text) + 1 for text in texts)]))
    # With prefix sums, the polynomial hash of any substring takes constant time.
    sums = np.zeros(len(letters) + 1, np.uint64)
    powers: np.ndarray = _get_powers(MULTIPLIER)[: len(letters)]
    terms: np.ndarray = codes[letters] * powers
    terms.cumsum(out=sums[1:])
    inverse_powers = _get_powers(pow(MULTIPLIER, -1, 2**64))

    def hash_spans(bounds: np.ndarray) -> np.ndarray:
        differences: np.ndarray = np.diff(sums.take(bounds))
        return mix_bits(differences * inverse_powers.take(bounds[:-1]))

    return hash_spans(token_bounds), np.diff(token_bounds.searchsorted(text_bounds)), hash_spans(text_bounds)


def _write_signatures(texts: list[str], output: np.ndarray) -> None:
    """Write the signature of each normalized text to `output`."""
    tokens, token_counts, keys = _hash_tokens(texts)
    # A boundary token before each text and after the last gives n tokens n + 1 shingles.
    offsets = np.append(0, token_counts.cumsum())
    tokens = np.insert(tokens, offsets, 1)
    shingles = mix_bits(tokens[:-1] * np.uint64(MULTIPLIER) + tokens[1:])
    starts = offsets[:-1] + np.arange(len(texts))
    bits, halves = np.uint64(1) << (shingles & np.uint64(63)), shingles & np.uint64(64)
    output[:, SKETCH] = np.stack([np.bitwise_xor.reduceat(bits * (halves == half), starts) for half in (0, 64)], 1)
    high_bits = (shingles >> np.uint64(32)).astype(np.uint32)
    minima = np.stack([np.minimum.reduceat(high_bits * factor, starts) for factor in PERMUTATIONS], 1)
    output[:, MINHASHES] = (minima >> 8).astype(np.uint8).view("<u8")
    output[:, KEY], output[:, SHINGLE_COUNT] = keys, token_counts + 1
    output[token_counts == 0] = 0


def _compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the fraction of their shingles that two signatures differ in, row by row."""
    differences = np.bitwise_count(first[:, SKETCH] ^ second[:, SKETCH])
    first_counts, second_counts = first[:, SHINGLE_COUNT].astype(np.int64), second[:, SHINGLE_COUNT].astype(np.int64)
    # Two shingles that flip one bit cancel out, so the sketches give a lower bound. So do the lengths.
    totals = first_counts + second_counts
    length_bound = abs(first_counts - second_counts) / totals
    totals = np.minimum(totals, MAX_SKETCH_DISTANCE / max(TOLERANCES))
    sketch_bound = (differences[:, 0] + differences[:, 1]) / totals
    return np.where(totals < MIN_SHINGLE_TOTAL, 1, np.maximum(sketch_bound, length_bound))


def _iter_candidate_pairs(signatures: np.ndarray) -> Iterator[np.ndarray]:
    """Yield (2, pairs) row indices: neighbors when sorted by each rotation of the MinHashes."""
    minhashes = np.tile(signatures[:, MINHASHES].copy().view(np.uint8), 2)
    for start in range(len(PERMUTATIONS)):
        keys = minhashes[:, start : start + 8].copy().view(">u8")[:, 0].astype(np.uint64)
        yield from iter_neighbor_pairs(keys, 48 if len(keys) < 100_000 else 40)


def group_texts(signatures: np.ndarray, max_group_size: float, query_start: int = 0) -> np.ndarray:
    """Return each text's group of near-duplicates, as the index of one of its texts: (count,).

    Only the texts from index `query_start` on count toward the fractions in TOLERANCES.
    """
    groups = np.arange(len(signatures))
    rows = np.flatnonzero(signatures[:, SHINGLE_COUNT])
    if not len(rows):
        return groups
    keys: np.ndarray = signatures[rows, KEY]
    _, first_rows, variant_of_row, row_counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    variants = signatures[rows[first_rows]]  # one signature per distinct normalized text
    components = [np.arange(len(variants)) for _ in TOLERANCES]
    for pairs in _iter_candidate_pairs(variants):
        distances = _compute_distances(*variants.take(pairs, 0))
        for roots, tolerance in zip(components, TOLERANCES, strict=True):
            merge_groups(roots, pairs[:, distances <= tolerance])
    variant_groups = np.arange(len(variants))
    queries = variant_of_row[rows >= query_start]
    for roots, (tolerance, min_fraction) in zip(components, TOLERANCES.items(), strict=True):
        # Near-duplicates are all close to their root. In a group that is only linked transitively, many are not.
        is_outlier = _compute_distances(variants, variants[roots]) > min(2 * tolerance, MAX_GROUP_RADIUS)
        sizes = np.bincount(roots)
        is_valid = (sizes > 1) & (np.bincount(roots, is_outlier) <= MAX_OUTLIER_FRACTION * sizes)
        is_valid &= np.bincount(roots, row_counts) <= max_group_size
        if is_valid[roots[queries]].sum() >= min_fraction * len(queries):
            variant_groups = np.where(is_valid[roots], roots, variant_groups)
    groups[rows] = rows[first_rows[variant_groups[variant_of_row]]]
    return groups
