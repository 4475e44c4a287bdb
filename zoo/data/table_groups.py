"""Assigning a table's rows to groups, each of which stays in one split: by `data.group`, or by a detected ID."""

from collections.abc import Iterable
from dataclasses import replace

from zoo.data.raw_dataset import RawDataset
from zoo.data.requirements import FittedState
from zoo.data.splitting.id_columns import choose_group_column, find_id_columns
from zoo.data.splitting.split_columns import group_by_id, read_groups
from zoo.errors import ZooError
from zoo.utils.log import log_info

NO_GROUP = "none"


def assign_groups(raw_dataset: RawDataset, group: str | None, split_name: str, fitted: FittedState) -> RawDataset:
    """Return `raw_dataset` grouped by the column `group`, or else by the ID column of a trained model's split."""
    if not group:
        stored_column = fitted.split.group_column if fitted.split and fitted.data_spec else ""
        has_column = stored_column and stored_column in raw_dataset.table
        return group_by_id(raw_dataset, stored_column) if has_column else raw_dataset
    if group not in raw_dataset.table and (split_name != "train" or group == NO_GROUP):
        return replace(raw_dataset, groups_similar_rows=group != NO_GROUP)
    return replace(raw_dataset, groups=read_groups(raw_dataset.table, group))


def group_by_detected_id(raw_dataset: RawDataset, candidates: list[str]) -> RawDataset:
    """Return `raw_dataset` grouped by one of the `candidates` columns, if any predicts the target."""
    if not (name := choose_group_column(find_id_columns(raw_dataset, candidates))):
        return raw_dataset
    log_info(
        "Groups",
        f"rows with the same {name!r} stay in one split, as they have similar targets. If new "
        f"rows will have these same values, set `data.group={NO_GROUP}`",
    )
    return group_by_id(raw_dataset, name)


def validate_id_columns(
    raw_dataset: RawDataset, candidates: list[str], typed_columns: Iterable[str] | None
) -> RawDataset:
    """Raise if one of the `candidates` columns determines the target, unless `data.types` keeps it as an input.

    `typed_columns` are the keys of `data.types`, or None if the module has no such option. If one of them is such an
    ID, new rows are expected to have the same IDs, so the returned dataset does not group near-duplicate rows.
    """
    id_columns = [column for column in find_id_columns(raw_dataset, candidates) if column.determines_target]
    if not id_columns:
        return raw_dataset
    typed_names = set(map(str.casefold, typed_columns or ()))
    if any(column.name.casefold() in typed_names for column in id_columns):
        return replace(raw_dataset, groups_similar_rows=False)
    name = id_columns[0].name
    keep_option = f"`data.group={NO_GROUP}`" if typed_columns is None else f"`data.types.{name}=category`"
    raise ZooError(
        f"In {raw_dataset.source_name}, {name!r} has {id_columns[0].value_count:,} values that repeat, and each nearly "
        "determines the target. With the same values in training and evaluation, the scores would measure only "
        f"memorization.\nIf new rows will have new values, group the split: `data.group={name}`\n"
        f"If they will have the same values: {keep_option}"
    )
