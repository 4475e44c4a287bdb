"""Finding ID columns: those whose repeated values predict the target, and so leak across a random split."""

import re
from dataclasses import dataclass

import numpy as np

from zoo.data.caching.redaction import is_hashed
from zoo.data.raw_dataset import RawDataset
from zoo.data.splitting.split_columns import read_groups
from zoo.preprocessing.features.column_types import ID_NAME_PATTERN
from zoo.readers import Table
from zoo.readers.parsing.categories import parse_categories
from zoo.readers.parsing.numbers import parse_plain_numbers

ID_SAMPLE_SIZE = 50_000
MIN_IDS, MIN_NAMED_IDS = 30, 10  # the minimum distinct values: in general, and if the name matches ID_NAME_PATTERN
ID_ERROR_RATIO = 0.25  # an ID column with a lower `error_ratio` determines the target
MIN_ERROR_REDUCTION = 0.1
MAX_GROUP_FRACTION = 0.25
# In text or image data, only IDs and columns with these names define groups. Others may be finer-grained labels.
ENTITY_NAME_PATTERN = re.compile(
    r"(?i)(^|[\W_])(author|user|speaker|patient|subject|participant|customer|device|session)[\W_]?(name)?$"
)


@dataclass(frozen=True)
class IdColumn:
    """A column whose repeated values predict the target."""

    name: str
    value_count: int
    error_ratio: float  # the target error between rows with equal values, divided by that between random rows
    max_fraction: float  # of the rows that have its most frequent value

    @property
    def determines_target(self) -> bool:
        """Whether a model could score well by memorizing this column."""
        min_count = MIN_NAMED_IDS if ID_NAME_PATTERN.search(self.name) else MIN_IDS
        return self.error_ratio < ID_ERROR_RATIO and self.value_count >= min_count


def choose_group_column(columns: list[IdColumn]) -> str:
    """Return the name of the coarsest of the most predictive columns (patient ID, not visit ID), or ""."""
    columns = [column for column in columns if column.max_fraction <= MAX_GROUP_FRACTION]
    max_ratio = min((column.error_ratio for column in columns), default=0) + MIN_ERROR_REDUCTION
    best = [column for column in columns if column.error_ratio <= max_ratio]
    return min(best, key=lambda column: column.value_count).name if best else ""


def find_id_columns(dataset: RawDataset, names: list[str]) -> list[IdColumn]:
    """Return those of the columns `names` whose many repeated values predict the target, ID-like names first.

    Repeats within one of `dataset.groups` do not count, because those rows stay together in any case.
    """
    if not names:
        return []
    # A random sample without duplicate inputs.
    rows = np.random.default_rng(0).permutation(len(dataset))[:ID_SAMPLE_SIZE]
    rows = rows[np.sort(np.unique(dataset.keys[rows], return_index=True)[1])]
    table = dataset.table.take(rows)
    groups = (dataset.keys if dataset.groups is None else dataset.groups)[rows]
    targets = dataset.target.to_numbers(dataset.targets)[rows]
    if is_regression := targets.dtype.kind == "f":  # ranks, so that no outlier dominates
        targets = np.sort(targets).searchsorted(targets).astype(float)

    def compute_error(differences: np.ndarray) -> float:
        return float(np.mean(differences**2 if is_regression else differences != 0))

    baseline_error = compute_error(np.diff(targets))
    # A column with few values per class is a relabeling of the target, not an ID.
    min_value_count = max(MIN_NAMED_IDS, 0 if is_regression else 3 * len(np.unique(targets)))
    min_repeat_count = 0.1 * (len(rows) / len(dataset)) * len(rows)  # sampling makes repeats rarer
    columns = []
    for name in names:
        values, is_numeric = _read_id_values(table, name)
        # Compare each row with the next in the order of their values. Missing values sort last.
        order = np.argsort(values, kind="stable")[: np.count_nonzero(~np.isnan(values))]
        is_equal = values[order[:-1]] == values[order[1:]]
        is_repeat = is_equal & (groups[order[:-1]] != groups[order[1:]])
        value_count, repeat_count = 1 + int((~is_equal).sum()), int(is_repeat.sum())
        chance_error_count = repeat_count * min(1, baseline_error)  # repeats whose targets would differ by chance
        if repeat_count < min_repeat_count or chance_error_count < 10 or value_count < min_value_count:
            continue
        differences = np.diff(targets[order])
        within_error, between_error = compute_error(differences[is_repeat]), compute_error(differences[~is_equal])
        # In a quantity such as age, adjacent values predict the target about as well as equal ones.
        max_between_error = max(baseline_error / 2, min(4 * within_error, (within_error + baseline_error) / 2))
        is_quantity = is_numeric and not ID_NAME_PATTERN.search(name) and between_error < max_between_error
        chance_reduction = min(1 - ID_ERROR_RATIO, 4 / chance_error_count**0.5)
        if within_error < (1 - max(MIN_ERROR_REDUCTION, chance_reduction)) * baseline_error and not is_quantity:
            max_fraction = float(np.unique_counts(values[order]).counts.max() / len(rows))
            columns.append(IdColumn(name, value_count, within_error / baseline_error, max_fraction))
    return sorted(columns, key=lambda column: not ID_NAME_PATTERN.search(column.name))


def _read_id_values(table: Table, name: str) -> tuple[np.ndarray, bool]:
    """Return a number for each row, NaN if its cell cannot be an ID, and whether the column is numeric."""
    if is_hashed(table[name]):
        hashes = read_groups(table, name)
        return np.where(hashes == 0, np.nan, np.unique(hashes, return_inverse=True)[1]), False
    if (values := parse_plain_numbers(table, name)) is not None:
        return (np.full(len(table), np.nan) if (values % 1 > 0).any() else values), True
    categories, codes = parse_categories(table, name, keep_na=True)
    return np.where(np.array(categories, object)[codes] == "", np.nan, codes), False
