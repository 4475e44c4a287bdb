"""Reading the column that `data.sample_weight` names."""

from dataclasses import replace

import numpy as np

from zoo.data.raw_dataset import RawDataset, compute_fingerprint
from zoo.errors import ZooError
from zoo.readers import Table, fold_name
from zoo.readers.out_of_core import load_columns
from zoo.readers.parsing.numbers import infer_number_format, parse_numbers
from zoo.utils.formatting import format_count
from zoo.utils.log import log_info, log_warning


def read_weights(table: Table, name: str) -> np.ndarray:
    """Return the column `name` as numbers. Raise ZooError if one is missing or negative, or if all are 0."""
    table = load_columns(table, [name])
    weights = parse_numbers(table, name, infer_number_format(table, name), "")
    for is_invalid, problem in ((~np.isfinite(weights), "is missing or infinite"), (weights < 0, "is negative")):
        if len(rows := np.flatnonzero(is_invalid)):
            raise table.build_cell_error(name, rows, f"{problem}, but `data.sample_weight` needs numbers of 0 or more.")
    if not weights.any():
        raise ZooError(f"`data.sample_weight`: every weight in column {name!r} of {table.source_name} is zero.")
    return weights


def has_weight_column(table: Table, name: str | None, is_required: bool) -> bool:
    """Return whether the rows of `table` are weighted. If it lacks the column `name`, warn, or raise if required."""
    if name and not (is_required or name in table):
        log_warning("Weights", f"{table.source_name} has no column {name!r}, so its scores are not weighted")
        return False
    return bool(name)


def drop_zero_weights(table: Table, targets: np.ndarray, name: str) -> tuple[Table, np.ndarray]:
    """Return the rows that have a positive weight, so that the others affect neither preprocessing nor the split."""
    rows = np.flatnonzero(read_weights(table, name))
    if len(rows) == len(table):
        return table, targets
    log_info("Left out", f"{format_count(len(table) - len(rows), 'row')} of {table.source_name} with weight 0")
    return table.take(rows), targets[rows]


def assign_weights(raw_dataset: RawDataset, name: str) -> RawDataset:
    """Return `raw_dataset` with the weights in column `name`, and with a fingerprint that depends on them."""
    if fold_name(name) in map(fold_name, (*raw_dataset.inputs.required_columns, *raw_dataset.target.column_names)):
        raise ZooError(f"`data.sample_weight={name}` is also an input or a target. Give the weights their own column.")
    weights = read_weights(raw_dataset.table, name)
    return replace(raw_dataset, weights=weights, fingerprint=compute_fingerprint(weights, [raw_dataset.fingerprint]))
