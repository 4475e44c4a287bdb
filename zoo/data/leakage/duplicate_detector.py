"""Finding the rows that must stay in one split, and the rows that duplicate a model's training inputs."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from zoo.data.leakage import duplicate_images, duplicate_rows, duplicate_texts
from zoo.data.leakage.grouping import get_group_sizes, join_groups
from zoo.data.raw_dataset import RawDataset
from zoo.preprocessing import Columns, Feature, Mixed, Text
from zoo.preprocessing.features.mixed import join_text_columns
from zoo.readers import Table, iter_table_chunks

EMPTY_ARRAY = np.empty(0, np.int64)
MAX_SMALL_GROUP_SIZE = 20
MAX_GROUP_FRACTION = 0.1
MAX_STORED_ROWS = 50_000  # whose text signatures and cell hashes a checkpoint stores
MIN_MIXED_SHINGLE_COUNT = 5  # in a table with other inputs, a shorter text is a category, such as "Great!"
MIN_CELL_MATCHES = 5


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingHashes:
    """Hashes that recognize a model's training inputs, and their near-duplicates, without the training data."""

    train_keys: np.ndarray  # each training row's content hash
    inherited_keys: np.ndarray  # those of any other inputs that the initial weights were trained on
    signatures: np.ndarray  # perceptual hashes of the images among both
    groups: np.ndarray  # hashes of the training rows' groups
    text_signatures: np.ndarray = field(default_factory=EMPTY_ARRAY.copy)
    row_cells: np.ndarray = field(default_factory=EMPTY_ARRAY.copy)  # grid cell hashes of embedded table rows
    column_statistics: np.ndarray = field(default_factory=EMPTY_ARRAY.copy)  # of the embedding behind `row_cells`
    cell_width: np.ndarray = field(default_factory=EMPTY_ARRAY.copy)  # of the grid behind `row_cells`: (1,)

    @property
    def seen_keys(self) -> np.ndarray:
        """The content hashes of all inputs that the weights were trained on."""
        return np.concatenate([self.train_keys, self.inherited_keys])

    def get_seen_mask(self, dataset: RawDataset) -> np.ndarray:
        """Return whether each row is a duplicate or near-duplicate of a training input."""
        return DuplicateDetector(dataset).find_duplicates(self)

    def get_group_overlap(self, dataset: RawDataset) -> np.ndarray:
        """Return whether each row shares its group with a training row."""
        return np.zeros(len(dataset), bool) if dataset.groups is None else np.isin(dataset.groups, self.groups)


class DuplicateDetector:
    """Finds near-duplicates among a dataset's images, texts and table rows, and caches the results."""

    def __init__(self, dataset: RawDataset) -> None:
        self.dataset = dataset
        self.columns = dataset.inputs.get_component(Columns) if dataset.groups_similar_rows else None

    @cached_property
    def text_signatures(self) -> np.ndarray | None:
        """Each row's text signature, or None if the inputs have no text."""
        if not (inputs := self.dataset.inputs).get_component(Text):
            return None
        chunks = iter_table_chunks(self.dataset.table)
        return np.concatenate([_compute_text_signatures(inputs, chunk) for chunk in chunks])

    @cached_property
    def embedding(self) -> duplicate_rows.RowEmbedding | None:
        """The embedding of the table rows, or None if rows are not compared."""
        return duplicate_rows.RowEmbedding.fit(self.columns, self.dataset.table) if self.columns else None

    @cached_property
    def groups(self) -> np.ndarray:
        """A code for each row, which is equal for rows that must stay in one split."""
        dataset = self.dataset
        singletons = np.arange(len(dataset))
        groups = dataset.keys
        for duplicates in self._iter_near_duplicate_groups():
            if (duplicates != singletons).any():
                joined = join_groups(groups, np.where(self._is_small_group(duplicates), duplicates, singletons))
                # The groups of several input types may merge transitively into one that is too large.
                is_small = get_group_sizes(joined) <= _get_max_group_size(len(dataset))
                groups = np.where(is_small, joined, join_groups(groups, singletons))
        if dataset.groups is None:
            return groups
        # Duplicates also join the user's groups, unless that makes a group too large.
        joined = join_groups(dataset.groups, groups)
        max_size = max(float(np.unique_counts(dataset.groups).counts.max()), MAX_GROUP_FRACTION * len(dataset))
        return joined if np.bincount(joined).max() <= max_size else dataset.groups

    def _iter_near_duplicate_groups(self) -> Iterator[np.ndarray]:
        """Yield each row's group of near-duplicates, once for each input type."""
        if self.dataset.signatures is not None:
            yield duplicate_images.group_images(self.dataset.signatures)
        if self.text_signatures is not None:
            yield duplicate_texts.group_texts(self.text_signatures, _get_max_group_size(len(self.dataset)))
        if self.embedding:
            yield duplicate_rows.group_rows(self.embedding, self.dataset.table, self.dataset.keys)

    def _is_small_group(self, groups: np.ndarray) -> np.ndarray:
        """Return whether each row's group is small enough to be held out as a whole."""
        sizes = get_group_sizes(groups)
        is_small: np.ndarray = sizes <= _get_max_group_size(len(groups))
        if self.dataset.target.is_multiclass:  # a group that is most of a class defines the class
            classes = self.dataset.target.compute_strata(self.dataset.targets)
            is_one_class = np.bincount(groups, classes != classes[groups])[groups] == 0
            is_small &= ~(is_one_class & (2 * sizes > get_group_sizes(classes)) & (sizes > 2))
        return is_small

    def hash_training_rows(self, indices: np.ndarray, previous: TrainingHashes | None) -> TrainingHashes:
        """Return the hashes of the rows at `indices`, merged with the `previous` ones of the initial weights."""
        dataset = self.dataset
        keys = dataset.keys[indices]
        signatures = EMPTY_ARRAY if dataset.signatures is None else dataset.signatures[indices]
        inherited = np.setdiff1d(previous.seen_keys, keys) if previous else EMPTY_ARRAY
        if not len(inherited):  # these rows include all that the initial weights have seen
            previous = None
        if previous and len(previous.signatures):
            signatures = np.unique(np.concatenate(list(filter(len, (previous.signatures, signatures)))), axis=0)
        groups = EMPTY_ARRAY if dataset.groups is None else np.setdiff1d(dataset.groups[indices], [0])
        fields = self._hash_texts_and_rows(_subsample_rows(indices), previous)
        return TrainingHashes(train_keys=keys, inherited_keys=inherited, signatures=signatures, groups=groups, **fields)

    def _hash_texts_and_rows(self, indices: np.ndarray, previous: TrainingHashes | None) -> dict[str, np.ndarray]:
        """Return the `TrainingHashes` fields that match near-duplicate texts and table rows."""
        fields = {}
        if self.text_signatures is not None:
            fields["text_signatures"] = self.text_signatures[indices].view(np.int64)
        if embedding := self.embedding:
            width = None
            if previous and len(previous.row_cells):  # the new cells must be on the same grid
                embedding = replace(embedding, statistics=previous.column_statistics)
                width = previous.cell_width.item()
            points = embedding.transform(self.dataset.table.take(indices))
            width = width or duplicate_rows.choose_cell_width(points, self.groups[indices])
            fields["row_cells"] = np.unique(duplicate_rows.hash_stored_cells(points, width), axis=0)
            fields |= {"column_statistics": embedding.statistics, "cell_width": np.array([width])}
        for name in fields.keys() & {"text_signatures", "row_cells"}:
            if previous and len(inherited := getattr(previous, name)):
                fields[name] = _subsample_rows(np.concatenate([inherited, fields[name]]))
        return fields

    def find_duplicates(self, training: TrainingHashes) -> np.ndarray:
        """Return whether each row is a duplicate or near-duplicate of a training input."""
        dataset = self.dataset
        known_keys = np.sort(training.seen_keys)
        is_seen = known_keys[known_keys.searchsorted(dataset.keys).clip(max=len(known_keys) - 1)] == dataset.keys
        if dataset.signatures is not None and len(training.signatures):
            is_seen |= duplicate_images.has_near_duplicate(dataset.signatures, training.signatures)
        if dataset.is_held_out:  # the split already kept near-duplicate texts and rows together
            return is_seen
        if self.columns and len(training.row_cells):
            points = duplicate_rows.RowEmbedding(self.columns, training.column_statistics).transform(dataset.table)
            cells = duplicate_rows.hash_stored_cells(points, training.cell_width.item())
            is_match = np.isin(cells, training.row_cells).any(1) & ~is_seen
            # Some independent rows share a cell with a training row by chance.
            chance_rate = duplicate_rows.MAX_COLLISION_RATE + 1 / len(training.row_cells)
            if is_match.sum() >= MIN_CELL_MATCHES + 4 * chance_rate * len(dataset):
                is_seen |= is_match
        if (train_count := len(training.text_signatures)) and self.text_signatures is not None:
            signatures = np.concatenate([training.text_signatures.view(np.uint64), self.text_signatures])
            max_size = _get_max_group_size(train_count) + len(dataset) / 10
            groups = duplicate_texts.group_texts(signatures, max_size, train_count)
            is_seen |= np.isin(groups[train_count:], groups[:train_count])
        return is_seen


def _compute_text_signatures(inputs: Feature, table: Table) -> np.ndarray:
    """Return each row's text signature. With other inputs, a short text matches only an identical row."""
    if not isinstance(inputs, Mixed):
        return duplicate_texts.compute_signatures(table.get_strings(inputs.required_columns[0]))
    signatures = duplicate_texts.compute_signatures(join_text_columns(table, inputs.text_columns))
    is_short = signatures[:, duplicate_texts.SHINGLE_COUNT] < MIN_MIXED_SHINGLE_COUNT
    if inputs.images:
        signatures[is_short] = 0
    elif inputs.columns:
        signatures[is_short, duplicate_texts.KEY] += inputs.columns.hash_rows(table).view(np.uint64)[is_short]
        signatures[is_short, duplicate_texts.SKETCH] = signatures[is_short, duplicate_texts.KEY, None]
    return signatures


def _get_max_group_size(row_count: int) -> float:
    """Return the size above which a group of similar inputs is a category of input rather than duplicates."""
    return max(MAX_SMALL_GROUP_SIZE, MAX_GROUP_FRACTION * row_count)


def _subsample_rows(array: np.ndarray) -> np.ndarray:
    """Return at most MAX_STORED_ROWS evenly spaced rows of `array`."""
    return array[:: 1 + (len(array) - 1) // MAX_STORED_ROWS]
