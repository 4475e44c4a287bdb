"""Batched beam search. With one beam, it is greedy search."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from zoo.preprocessing.features.text import END, PAD, START

DEFAULT_BEAM_SIZE = 5
ReduceAll = Callable[[bool], bool]  # returns whether all processes have finished, given whether this one has


class Decoder(Protocol):
    """A decoder with a key-value cache. Each sentence's beams are consecutive rows."""

    def decode_step(self, tokens: np.ndarray, count: int, /) -> tuple[np.ndarray, np.ndarray]:
        """Return the log-probabilities and ids of the `count` most probable tokens to follow `tokens`.

        Both have shape (rows, up to `count`), and exclude the ids below END.
        """

    def reorder_cache(self, rows: np.ndarray, sentences: np.ndarray | None, /) -> None:
        """Keep these `rows` of the cache, in this order.

        `sentences` lists the sentences that remain. It is None if they, and the number of rows of each, are unchanged.
        """


def beam_search(
    decoder: Decoder, max_lengths: np.ndarray, beam_size: int | None, reduce_all: ReduceAll = bool
) -> np.ndarray:
    """Return the best output tokens for each sentence, padded: (sentences, length).

    Beams are ranked by their mean log-probability. No sentence's result depends on another's.

    Args:
        decoder: The decoder, with the source sentences already encoded.
        max_lengths: The maximum number of output tokens for each sentence.
        beam_size: The number of beams, or None for DEFAULT_BEAM_SIZE.
        reduce_all: Returns whether all processes have finished, given whether this one has.
    """
    beam_size = beam_size or DEFAULT_BEAM_SIZE
    shape = len(max_lengths), beam_size
    results = np.full((len(max_lengths), max_lengths.max() + 1), PAD)
    active = np.arange(len(max_lengths))  # the sentences that are still being searched
    tokens = np.full((*shape, 1), START)
    scores = np.full(shape, -np.inf, np.float32)  # summed log-probabilities
    scores[:, 0] = 0  # all beams are equal at first, so only one may branch
    lengths, finished = np.zeros(shape, np.float32), np.zeros(shape, bool)
    while True:
        step_output = decoder.decode_step(tokens[..., -1].flatten(), beam_size)
        log_probs, next_ids = (values.reshape(len(active), beam_size, -1) for values in step_output)
        # A finished beam has one continuation: PAD, at no cost.
        log_probs[finished], next_ids[finished] = -np.inf, PAD
        log_probs[finished, 0] = 0
        candidate_scores = scores[..., None] + log_probs
        lengths = lengths + ~finished
        mean_scores = (candidate_scores / lengths[..., None]).reshape(len(active), -1)
        sentences = np.arange(len(active))[:, None]
        parents, ranks = np.divmod(np.argsort(-mean_scores, kind="stable")[:, :beam_size], log_probs.shape[2])
        new_tokens, scores = next_ids[sentences, parents, ranks], candidate_scores[sentences, parents, ranks]
        lengths = lengths[sentences, parents]
        tokens = np.concatenate([tokens[sentences, parents], new_tokens[..., None]], 2)
        finished = (new_tokens <= END) | (lengths >= max_lengths[active, None]) | np.isinf(scores)

        is_done = finished.all(1)
        outputs = tokens[is_done, 0, 1 : results.shape[1] + 1]
        results[active[is_done], : outputs.shape[1]] = outputs
        if reduce_all(bool(is_done.all())):
            return results
        cache_rows = parents + beam_size * sentences
        if is_done.any() and not is_done.all():
            remaining = np.flatnonzero(~is_done)
            state: tuple[Any, ...] = (active, tokens, scores, lengths, finished)
            active, tokens, scores, lengths, finished = (values[remaining] for values in state)
            decoder.reorder_cache(cache_rows[remaining].flatten(), remaining)
        elif beam_size > 1:
            decoder.reorder_cache(cache_rows.flatten(), None)


def pooled_beam_search(
    decoder: Decoder, prompt: list[int], max_lengths: np.ndarray, beam_size: int | None, reduce_all: ReduceAll = bool
) -> np.ndarray:
    """Return the same outputs as transformers' `generate` with a length penalty of 1. See `beam_search`.

    Here a finished hypothesis moves to a pool and frees its beam. A sentence is complete once `beam_size`
    hypotheses have a mean log-probability as high as its best beam's. `prompt` is the decoder's start token and
    any forced tokens, which count toward each length.
    """
    beam_size = beam_size or DEFAULT_BEAM_SIZE
    results = np.full((len(max_lengths), max_lengths.max()), PAD)
    active = np.arange(len(max_lengths))  # the sentences that the decoder holds
    for token in prompt[:-1]:
        decoder.decode_step(np.full(len(active), token), 1)
    tokens = np.full((len(active), 1, 1), prompt[-1])  # the first step has one beam per sentence
    scores = np.zeros((len(active), 1), np.float32)  # summed log-probabilities
    pool = np.full((len(active), beam_size), -np.inf, np.float32)  # the best mean log-probabilities, ascending
    is_done = np.zeros(len(active), bool)
    while True:
        # At most half of the candidates end in END, so `beam_size` of them can continue.
        step_output = decoder.decode_step(tokens[..., -1].flatten(), 2 * beam_size)
        log_probs, next_ids = (values.reshape(*scores.shape, -1) for values in step_output)
        sentences, (_, beam_count, length) = np.arange(len(active))[:, None], tokens.shape
        candidate_scores = (scores[..., None] + log_probs).reshape(len(active), -1)
        order = np.argsort(-candidate_scores, kind="stable")[:, : 2 * beam_size]
        parents, scores = order // log_probs.shape[2], np.take_along_axis(candidate_scores, order, 1)
        new_tokens = np.take_along_axis(next_ids.reshape(len(active), -1), order, 1)
        tokens = np.concatenate([tokens[sentences, parents], new_tokens[..., None]], 2)

        is_end, is_last_step = new_tokens == END, length >= max_lengths[active]
        mean_scores = scores / np.float32(length + len(prompt) - 1)
        is_finished = (is_end | is_last_step[:, None]) & ~is_done[:, None]
        finished_scores = np.where(is_finished, mean_scores, -np.inf)[:, :beam_size]
        if len(improved := np.flatnonzero(finished_scores.max(1) > pool[:, -1])):
            results[active[improved], :length] = tokens[improved, finished_scores.argmax(1)[improved], 1:]
        pool = np.sort(np.hstack([pool, finished_scores]))[:, -beam_size:]
        is_done |= is_last_step | (np.where(is_end, -np.inf, mean_scores).max(1) <= pool[:, 0])
        if reduce_all(bool(is_done.all())):
            return results

        # A process that has finished keeps its sentences, to step along with the others.
        remaining = np.flatnonzero(~is_done | is_done.all())
        beams = remaining[:, None], np.argsort(is_end[remaining], kind="stable")[:, :beam_size]
        cache_rows = parents[beams] + beam_count * remaining[:, None]
        is_same_shape = cache_rows.shape == (len(active), beam_count)
        tokens, scores = tokens[beams], np.where(is_end, -np.inf, scores)[beams]
        active, pool, is_done = active[remaining], pool[remaining], is_done[remaining]
        if beam_size > 1 or not is_same_shape:
            decoder.reorder_cache(cache_rows.flatten(), None if is_same_shape else remaining)
