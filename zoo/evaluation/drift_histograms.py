"""The summaries that drift detection compares: a histogram of one signal, and the moments of embeddings."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

MAX_BIN_COUNT = 40
MIN_BIN_ROWS = 5  # so that no bin edge describes a single row
TOLERANCE = 0.1  # in standard deviations: a frequent value that moves by less stays in its bin
UNSEEN = -1  # the value of a category that the model does not know


class Signal(NamedTuple):
    """One number for each row: the values of a column, or a property of a text, an image or a prediction."""

    name: str
    measure: str  # "values", or the property, such as "length"
    values: np.ndarray  # float64, with NaN for a missing value
    categories: list[str] | None = None  # if set, `values` are indices into it, or UNSEEN


@dataclass(frozen=True)
class Histogram:
    """The row counts of a signal. Its fields are plain data, as checkpoints store them."""

    edges: list[float] | None  # between the bins, of which the first and last are unbounded; None for categories
    counts: list[int]
    missing_count: int = 0
    unseen_count: int = 0
    rare_count: int = 0  # the training rows in `counts` whose category would be unseen without that row

    @classmethod
    def from_signal(cls, signal: Signal) -> Self:
        """Return the histogram of `signal`, with bins that are fitted to it."""
        if signal.categories is not None:
            return cls(None, [0] * min(MAX_BIN_COUNT, len(signal.categories))).add_values(signal.values)
        edges = compute_bin_edges(signal.values)
        return cls(edges, [0] * (len(edges) + 1)).add_values(signal.values)

    @property
    def row_count(self) -> int:
        return sum(self.counts) + self.missing_count + self.unseen_count

    def to_empty(self) -> Self:
        """Return a histogram with the same bins and no rows."""
        return type(self)(self.edges, [0] * len(self.counts))

    def add_values(self, values: np.ndarray) -> Self:
        """Return a copy that also counts `values`."""
        present = values[~np.isnan(values)]
        if self.edges is None:
            # Many categories share the bins. Bins for only the most frequent ones would overestimate their frequency.
            bins = present[present != UNSEEN].astype(int) % max(1, len(self.counts))
        else:
            bins = np.searchsorted(self.edges, present)
        return replace(
            self,
            counts=(np.bincount(bins, minlength=len(self.counts)) + np.array(self.counts, int)).tolist(),
            missing_count=self.missing_count + len(values) - len(present),
            unseen_count=self.unseen_count + len(present) - len(bins),
        )


def compute_bin_edges(values: np.ndarray) -> list[float]:
    """Return edges that lie between the distinct `values`, at about equal quantiles.

    A frequent value gets a narrow bin, so that a shift is visible even if it is smaller than the gap to the next value.
    """
    values = values[np.isfinite(values)]
    if len(values) < MIN_BIN_ROWS:
        return []
    distinct, counts = np.unique(values, return_counts=True)
    cuts, row_count = _select_cuts(counts), len(values)
    if counts.max() > row_count / 2:  # the other values get bins as if they were all the rows
        row_count -= int(counts.max())
        cuts = np.union1d(cuts, _select_cuts(np.where(counts == counts.max(), MIN_BIN_ROWS, counts)))
    midpoints = (distinct[:-1] + distinct[1:]) / 2
    bounds = np.concatenate([[-np.inf], midpoints, [np.inf]])  # value i lies between bounds i and i + 1
    frequent = np.flatnonzero(counts >= max(MIN_BIN_ROWS, row_count / MAX_BIN_COUNT))
    margin = TOLERANCE * values.std() + 1e-9 * (1 + abs(distinct[0]))
    lower_edges = np.maximum(distinct[frequent] - margin, bounds[frequent])
    upper_edges = np.minimum(distinct[frequent] + margin, bounds[frequent + 1])
    return np.unique(np.concatenate([midpoints[cuts], lower_edges, upper_edges])).tolist()


def _select_cuts(counts: np.ndarray) -> np.ndarray:
    """Return the indices of the distinct values after which a bin ends, given each value's row count."""
    totals = counts.cumsum()
    bin_count = min(MAX_BIN_COUNT, totals[-1] // MIN_BIN_ROWS)
    cuts = np.unique(totals.searchsorted(np.arange(1, bin_count) * totals[-1] / bin_count))
    return cuts[totals[-1] - totals[cuts] >= MIN_BIN_ROWS]


@dataclass(frozen=True)
class EmbeddingMoments:
    """The mean and the spread of a sample of embeddings."""

    row_count: int
    mean: list[float]
    variance: float  # summed over the dimensions
    effective_dimension: float  # tr(C)² / tr(C²) for the covariance C: the number of independent directions

    @classmethod
    def from_embeddings(cls, embeddings: np.ndarray) -> Self:
        row_count, mean = len(embeddings), embeddings.mean(0)
        centered = embeddings - mean
        gram = centered @ centered.T / (row_count - 1)  # it has the nonzero eigenvalues of the covariance
        variance = float(gram.trace())
        return cls(row_count, mean.tolist(), variance, max(1.0, variance**2 / max(float((gram**2).sum()), 1e-30)))

    def compute_distances(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the distance of each of `embeddings` from the mean."""
        return np.linalg.norm(embeddings - self.mean, axis=1)
