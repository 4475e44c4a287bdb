"""The data module for tables of numbers, categories, booleans and dates."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import numpy as np

from zoo.data.column_selection import ColumnFilter
from zoo.data.leakage.target_leakage import find_target_leakage
from zoo.data.raw_dataset import RawDataset
from zoo.data.requirements import FittedState
from zoo.data.table_base import TableDataModule
from zoo.data.table_groups import NO_GROUP
from zoo.errors import ZooError
from zoo.preprocessing import Columns, DataSpec, Feature
from zoo.preprocessing.features.column_types import ColumnKind, select_columns
from zoo.readers import MinVersion, NameList, ReadOptions, Table, parse_names
from zoo.readers.formats.footer import drop_named_total
from zoo.readers.parsing.categories import factorize_column
from zoo.utils.log import log_warning
from zoo.utils.options import COLUMN, FITTED, VERBATIM_LIST

LEAKAGE_SAMPLE_SIZE = 20_000


class TabularDataModule(TableDataModule):
    """A table with a column to predict. Without `train`, it reads the built-in Palmer penguins.

    Args:
        include: The only input columns to use, even if they look like IDs.
        exclude: Columns not to use as inputs.
        types: Overrides the inferred types of columns, as in {zip: category, born: date}.
        **options: The options of `TableDataModule`, such as `train` and `target`, and of `ZooDataModule`.

    Raises:
        ZooError: If an option is invalid or, in `setup`, if the table is unreadable or has no usable input column.

    Example:
        >>> data = zoo.data.TabularDataModule(train="houses.csv", target="price", exclude="notes")
    """

    feature_type: ClassVar[type[Feature]] = Columns
    sample_name = "penguins.csv.gz"
    sample_target = "species"
    input_selector: ColumnFilter

    def __init__(
        self,
        include: Annotated[NameList, COLUMN, VERBATIM_LIST, FITTED] = None,
        exclude: Annotated[NameList, COLUMN, VERBATIM_LIST, FITTED] = None,
        types: Annotated[dict[str, ColumnKind] | None, VERBATIM_LIST, FITTED] = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.input_selector = ColumnFilter(tuple(parse_names(include)), tuple(parse_names(exclude)), types or {})

    def load_table(self, source: Any, read_options: ReadOptions, fitted: FittedState) -> Table:
        table = super().load_table(source, read_options, fitted)
        return drop_named_total(table) if read_options.version < MinVersion.FOOTERS else table

    def infer_inputs(self, table: Table) -> Feature:
        if not (columns := self.infer_columns(table, [])).kinds:
            raise ZooError(
                f"{table.source_name} has no usable input column. For texts, use the recipe text_finetune or bilstm."
            )
        return columns

    def infer_columns(self, table: Table, reserved: list[str], categorical: Sequence[str] = ()) -> Columns:
        """Return the feature of all usable columns, except the excluded and the `reserved` ones.

        The columns `categorical` are categories, unless `data.types` gives them another kind.
        """
        excluded = [*self.get_excluded_columns(table), *reserved]
        types: dict[str, Any] = dict.fromkeys(categorical, "category") | self.input_selector.types
        kinds = select_columns(table, types, list(self.input_selector.include), excluded)
        return Columns.infer(table, kinds)

    def get_excluded_columns(self, table: Table) -> list[str]:
        """Return the columns that `data.target`, `data.exclude`, `data.group` and `data.sample_weight` name."""
        group = self.hparams["group"]
        has_group_column = group and (group != NO_GROUP or group in table)
        optional_names: list[str | None] = [group if has_group_column else None, self.hparams["sample_weight"]]
        return [*self.target_names, *self.input_selector.exclude, *filter(None, optional_names)]

    def fit_data_spec(self, train: RawDataset, rows: np.ndarray, fitted: FittedState) -> DataSpec:
        data_spec = super().fit_data_spec(train, rows, fitted)
        log_target_leakage(train, rows[:: 1 + len(rows) // LEAKAGE_SAMPLE_SIZE])
        return data_spec


def log_target_leakage(raw_dataset: RawDataset, rows: np.ndarray) -> None:
    """Warn of input columns that nearly determine a class or numeric target in `rows`."""
    columns, target = raw_dataset.inputs.get_component(Columns), raw_dataset.target
    if not (columns and (target.is_multiclass or target.is_numeric)):
        return
    table = raw_dataset.table.take(rows)
    values = {
        name: factorize_column(table, name)[1] if kind == "category" else columns.parse_column(table, name)
        for name, kind in columns.kinds.items()
    }
    targets = raw_dataset.targets[rows]
    for numbers in targets.T if targets.ndim > 1 else [target.to_numbers(targets)]:
        for finding in find_target_leakage(values, numbers, target.is_numeric):
            log_warning("Warning", f"{finding}. If that is not known at prediction time, use `data.exclude`")
