"""Near-duplicate table rows: clusters that are much tighter than the distances between them.

No fixed tolerance suits every table, so the radius comes from a gap in the distribution of the
single-linkage merge distances. Independent rows have no such gap, and are never grouped.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched

import numpy as np

from zoo.data.leakage.grouping import get_group_sizes, get_unmerged_pairs, iter_neighbor_pairs, merge_groups
from zoo.data.leakage.hashing import MULTIPLIER, get_fixed_bytes, mix_bits
from zoo.preprocessing import Columns, hash_contents
from zoo.readers import Table, iter_table_chunks, subsample_table
from zoo.readers.parsing.categories import parse_categories

DIMENSIONS = 16
GRID_DIMENSIONS = 6  # the leading dimensions, which define a point's grid cell
COLUMN_CHUNK_SIZE = 16
MISSING_VALUE = 3.0  # in a column's standardized units
SAMPLE_SIZE = 1000
NEIGHBORHOOD_COUNT, NEIGHBORHOOD_SIZE = 4, 500
# A distance is about the root mean square difference over the standardized columns.
RADII = 0.5 * 2 ** (-np.arange(26) / 2)
# Pairs of a gap's width, as a ratio of distances, and the number of merges below it that rules out chance.
GAP_THRESHOLDS = ((1.4, 300), (2, 12), (8, 5))
MIN_CLUSTER_COUNT = 8
CELL_WIDTHS = (8, 8, 4, 4, 4, 2, 2, 1, 0.5, 0.25)  # in radii, for each pass of `_link_points`
GRID_COUNT = 4  # shifted grids, whose cell hashes a checkpoint stores
MAX_COLLISION_RATE = 0.002


@dataclass(frozen=True)
class RowEmbedding:
    """A random projection of a table's standardized input columns."""

    columns: Columns
    statistics: np.ndarray  # (columns, 2): each column's center and scale

    @classmethod
    def fit(cls, columns: Columns, table: Table) -> "RowEmbedding":
        """Return the embedding that standardizes each column by its median and its median absolute deviation."""
        table = subsample_table(table)[0]
        statistics = np.ones((len(columns.kinds), 2))
        for index, (name, kind) in enumerate(columns.kinds.items()):
            if kind == "category":
                continue
            values = columns.parse_column(table, name)[:: 1 + len(table) // 5000]
            if len(values := values[np.isfinite(values)]):
                deviations = abs(values - (center := np.median(values)))
                deviations = deviations[deviations > 0]
                statistics[index] = center, np.median(deviations) if len(deviations) else 1
        return cls(columns, statistics)

    def transform(self, table: Table) -> np.ndarray:
        """Return a point for each row: (rows, DIMENSIONS) float32."""
        return np.concatenate(list(map(self._transform_chunk, iter_table_chunks(table))))

    def _transform_chunk(self, table: Table) -> np.ndarray:
        points = np.zeros((len(table), DIMENSIONS), np.float32)
        numeric_columns = []
        for index, (name, kind) in enumerate(self.columns.kinds.items()):
            if kind != "category":
                numeric_columns.append((index, name))
                continue
            names, codes = parse_categories(table, name, name in self.columns.na_category_columns)
            keys = hash_contents(f"{index} {category}".encode() for category in names)
            hashes = np.stack([keys.view(np.uint64), mix_bits(keys.view(np.uint64))], 1)
            points += _to_unit_variance(hashes.view(np.uint8)).take(codes, 0)
        directions = get_fixed_bytes("directions", len(self.statistics), DIMENSIONS)
        for chunk in batched(numeric_columns, COLUMN_CHUNK_SIZE):
            values = np.empty((len(chunk), len(table)), np.float32)
            for output, (index, name) in zip(values, chunk, strict=True):
                center, scale = self.statistics[index]
                output[:] = ((self.columns.parse_column(table, name) - center) / scale).clip(-1e9, 1e9)
                np.arcsinh(output, out=output)  # so that outliers do not dominate
                output[np.isnan(output)] = MISSING_VALUE
            points += values.T @ _to_unit_variance(directions[[index for index, _ in chunk]])
        points /= np.sqrt(len(self.statistics))
        return points


def _to_unit_variance(random_bytes: np.ndarray) -> np.ndarray:
    """Return uniform bytes as float32 values with mean 0 and variance 1."""
    return (random_bytes.astype(np.float32) - 127.5) / 73.9


def _compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the root mean square difference between corresponding points."""
    differences = first - second
    return np.sqrt(np.einsum("ij,ij->i", differences, differences) / DIMENSIONS)


def _compute_merge_distances(points: np.ndarray) -> np.ndarray:
    """Return the edge lengths of the minimum spanning tree, by Prim's algorithm."""
    points = points.astype(np.float64)
    norms = (points**2).sum(1)
    squared_distances = norms[:, None] + norms - 2 * points @ points.T
    nearest = np.full(len(points), np.inf)  # each point's squared distance from the tree
    visited = np.zeros(len(points), bool)
    lengths = np.empty(len(points) - 1)
    row = 0
    for step in range(len(lengths)):
        visited[row] = True
        np.minimum(nearest, squared_distances[row], out=nearest)
        nearest[visited] = np.inf
        row = int(nearest.argmin())
        lengths[step] = nearest[row]
    return np.sqrt(lengths.clip(0) / DIMENSIONS)


def _iter_samples(embedding: RowEmbedding, table: Table) -> Iterator[list[np.ndarray]]:
    """Yield row indices: a uniform sample for large clusters, and neighborhoods for small ones."""
    rows = np.random.default_rng(0).choice(len(table), min(len(table), SAMPLE_SIZE), replace=False)
    yield [rows]
    if len(table) <= SAMPLE_SIZE:
        return
    centers = embedding.transform(table.take(rows[:NEIGHBORHOOD_COUNT]))
    start = 0
    candidates, distances = [], []
    for points in map(embedding.transform, iter_table_chunks(table)):
        squared_distances = np.einsum("ij,ij->i", points, points) - 2 * centers @ points.T  # up to a constant
        nearest = _find_smallest_indices(squared_distances)
        candidates.append(start + nearest)
        distances.append(np.take_along_axis(squared_distances, nearest, 1))
        start += len(points)
    yield list(np.take_along_axis(np.hstack(candidates), _find_smallest_indices(np.hstack(distances)), 1))


def _find_smallest_indices(values: np.ndarray) -> np.ndarray:
    """Return the column indices of the NEIGHBORHOOD_SIZE smallest values in each row."""
    count = min(NEIGHBORHOOD_SIZE, values.shape[1])
    return values.argpartition(count - 1)[:, :count]


def _find_radius(samples: list[np.ndarray]) -> float | None:
    """Return the largest radius at which the samples form compact, isolated clusters."""
    lengths = np.concatenate(list(map(_compute_merge_distances, samples)))
    for radius in RADII:
        for ratio, min_merge_count in GAP_THRESHOLDS:
            below, inside, above = np.histogram(lengths, [0, radius, ratio * radius, np.inf])[0]
            # Overlapping neighborhoods count the same merges again.
            is_significant = below >= min_merge_count * len(samples) and above >= MIN_CLUSTER_COUNT
            if not is_significant or inside > min(0.1 * below, 0.3 * above):
                continue
            points = np.concatenate(samples)
            groups = _link_points(points, radius)
            is_grouped = get_group_sizes(groups) > 1
            if _is_compact_group(points, groups, radius)[is_grouped].sum() > 0.8 * is_grouped.sum():
                return float(radius)
    return None


def _hash_cells(points: np.ndarray, width: float, grid_index: int) -> np.ndarray:
    """Return the uint64 hash of each point's cell, in one of many shifted grids."""
    shifts = get_fixed_bytes(f"grid {grid_index}", GRID_DIMENSIONS) / np.float32(256)
    cells = np.floor(points[:, :GRID_DIMENSIONS] / np.float32(width) + shifts).astype(np.int64)
    factors = np.full(GRID_DIMENSIONS, MULTIPLIER, np.uint64).cumprod()
    return mix_bits(cells.view(np.uint64) @ factors + np.uint64(grid_index))


def _link_points(points: np.ndarray, radius: float) -> np.ndarray:
    """Return approximate connected components of the pairs within `radius`, in linear passes."""
    groups = np.arange(len(points))
    for index, width in enumerate(CELL_WIDTHS):
        # The low bits order a cell's points along one of the remaining dimensions.
        offsets = (points[:, GRID_DIMENSIONS + index] * 2**20).astype(np.int64) + 2**23
        keys = _hash_cells(points, width * radius, index) << np.uint64(24)
        keys |= offsets.clip(0, 2**24 - 1).view(np.uint64)
        for candidates in iter_neighbor_pairs(keys, 24):
            pairs = get_unmerged_pairs(groups, candidates)
            distances = _compute_distances(*points.take(pairs, 0))
            merge_groups(groups, pairs.compress(distances <= radius, axis=1))
    return groups


def _is_compact_group(points: np.ndarray, groups: np.ndarray, radius: float) -> np.ndarray:
    """Return whether each row's group is a cluster, rather than a chain of neighbors."""
    squared_distances = _compute_distances(points, points[groups]) ** 2
    is_compact: np.ndarray = np.bincount(groups, squared_distances) <= radius**2 * np.bincount(groups)
    return is_compact[groups]


def group_rows(embedding: RowEmbedding, table: Table, keys: np.ndarray) -> np.ndarray:
    """Return each row's group of near-duplicates, as the index of the group's first row."""
    rows = np.arange(len(table))
    for samples in _iter_samples(embedding, table):
        # Exact duplicates, which have equal `keys`, are no evidence of a gap.
        distinct = (sample[np.unique(keys[sample], return_index=True)[1]] for sample in samples)
        if radius := _find_radius([embedding.transform(table.take(sample)) for sample in distinct]):
            break
    else:
        return rows
    points = embedding.transform(table)
    final_groups = rows.copy()
    for link_radius in (radius, radius / 2):  # the smaller radius separates clusters that the larger one merged
        groups = _link_points(points, link_radius)
        is_compact = _is_compact_group(points, groups, radius)
        final_groups[rows[is_compact]] = rows[groups[is_compact]]
        rows, points = rows[~is_compact], points[~is_compact]
        if not len(rows):
            break
    return final_groups


def hash_stored_cells(points: np.ndarray, width: float) -> np.ndarray:
    """Return each point's cell in every stored grid: (rows, GRID_COUNT) int64."""
    return np.stack([_hash_cells(points, width, index) for index in range(GRID_COUNT)], 1).view(np.int64)


def choose_cell_width(points: np.ndarray, groups: np.ndarray) -> float:
    """Return the largest cell width at which rows of different `groups` rarely share a cell."""
    for width in 2.0 ** np.arange(1, -22, -1):
        has_collision = np.zeros(len(points), bool)
        for index in range(GRID_COUNT):
            cells = _hash_cells(points, width, index)
            order = cells.argsort()
            is_collision = (np.diff(cells[order]) == 0) & (np.diff(groups[order]) != 0)
            has_collision[order[1:][is_collision]] = has_collision[order[:-1][is_collision]] = True
            if has_collision.mean() > MAX_COLLISION_RATE:
                break
        else:
            break
    return float(width)
