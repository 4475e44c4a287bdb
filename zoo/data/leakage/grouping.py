"""Operations on groups of rows. A grouping is an array that holds a code for each row."""

from collections.abc import Iterator

import numpy as np


def get_group_sizes(groups: np.ndarray) -> np.ndarray:
    """Return the size of each row's group. The codes must be small non-negative integers."""
    return np.bincount(groups).take(groups)


def join_groups(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the connected components of the rows that share a group in either grouping."""
    groups = np.arange(len(first))
    for codes in (first, second):
        _, first_rows, row_groups = np.unique(codes, return_index=True, return_inverse=True)
        merge_groups(groups, np.stack([np.arange(len(codes)), first_rows[row_groups]]))
    return groups


def get_unmerged_pairs(groups: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return those of the (2, count) `pairs` of rows that are in different groups."""
    first, second = groups[pairs]
    return pairs.compress(first != second, axis=1)


def merge_groups(groups: np.ndarray, pairs: np.ndarray) -> None:
    """Merge the groups of each pair of rows, in place. A group's code is the index of its first row."""
    while (pairs := get_unmerged_pairs(groups, pairs)).size:
        codes: np.ndarray = groups[pairs]
        np.minimum.at(groups, codes.max(0), codes.min(0))
        while not np.array_equal(roots := groups[groups], groups):
            groups[:] = roots


def iter_neighbor_pairs(keys: np.ndarray, suffix_bits: int) -> Iterator[np.ndarray]:
    """Yield (2, count) pairs of rows that are at most two apart in key order, and whose key prefixes are equal.

    The prefix of a uint64 key is all but its lowest `suffix_bits`.
    """
    order = keys.argsort(kind="stable")
    prefixes = keys[order] >> np.uint64(suffix_bits)
    for offset in (1, 2):
        matches = np.flatnonzero(prefixes[offset:] == prefixes[:-offset])
        yield np.stack([order[matches], order[matches + offset]])
