"""Selectors of a table's input columns: one named column, or a filter over all columns.

A selector also decides which other columns are redacted in the cache, and which are checked for IDs.
"""

from dataclasses import dataclass

from zoo.data.caching.redaction import Redaction
from zoo.data.raw_dataset import RawDataset
from zoo.data.splitting.id_columns import ENTITY_NAME_PATTERN
from zoo.preprocessing import Columns
from zoo.preprocessing.features.column_types import ID_NAME_PATTERN, ColumnKind
from zoo.readers.parsing.numbers import parse_plain_numbers


@dataclass(frozen=True)
class SingleColumn:
    """Selects the one column of texts or images that an option names."""

    option_name: str
    column: str | None
    types = None  # these modules have no `types` option

    def get_named_columns(self) -> dict[str, list[str]]:
        """Return the columns that the user must name, by option name. An unset option has an empty list."""
        return {self.option_name: [self.column] if self.column else []}

    def build_redaction(self, required: list[str], fitted_columns: list[str], group: str) -> Redaction:
        """Return a rule that redacts all columns except the input and `required`."""
        return Redaction((*([self.column] if self.column else fitted_columns), *required), group_column=group)

    def get_id_candidates(self, raw_dataset: RawDataset, target_columns: list[str]) -> list[str]:
        """Return the columns that require `data.group` if they determine the target."""
        return list(filter(ID_NAME_PATTERN.search, _get_unused_columns(raw_dataset, target_columns)))

    def get_group_candidates(self, raw_dataset: RawDataset, target_columns: list[str]) -> list[str]:
        """Return the columns that group the split if they predict the target."""
        names = _get_unused_columns(raw_dataset, target_columns)
        return [name for name in names if ID_NAME_PATTERN.search(name) or ENTITY_NAME_PATTERN.search(name)]


@dataclass(frozen=True)
class ColumnFilter:
    """Selects every usable column, subject to `include` and `exclude`. It has the interface of `SingleColumn`."""

    include: tuple[str, ...]
    exclude: tuple[str, ...]
    types: dict[str, ColumnKind]
    modality_columns: tuple[str, ...] = ()  # those that `data.text` and `data.image` name
    column = None  # no option replaces a fitted input column

    def get_named_columns(self) -> dict[str, list[str]]:
        return {}

    def build_redaction(self, required: list[str], fitted_columns: list[str], group: str) -> Redaction:
        """Return a rule that redacts the columns that are excluded or not included."""
        # The weights of `model.init_from` fix the inputs, regardless of `include` and `exclude`.
        included = self.include or fitted_columns
        filtered_out = [name for name in fitted_columns if name in self.exclude or name not in included]
        return Redaction((*required, *filtered_out, *self.modality_columns), self.include or None, self.exclude, group)

    def get_id_candidates(self, raw_dataset: RawDataset, target_columns: list[str]) -> list[str]:
        """Return the categorical and plain numeric inputs and, if rows have groups, the dropped columns too."""
        table, columns = raw_dataset.table, raw_dataset.inputs.get_component(Columns)
        kinds = columns.kinds if columns else {}
        texts_and_images = [name for name in raw_dataset.inputs.required_columns if name not in kinds]
        skipped_indices = set(map(table.get_column_index, (*target_columns, *self.exclude, *texts_and_images)))
        return [
            name
            for name in (kinds if self.include or raw_dataset.groups is None else table.readable_names)
            if table.get_column_index(name) not in skipped_indices
            and (kinds.get(name, "category") == "category" or parse_plain_numbers(table, name) is not None)
        ]

    def get_group_candidates(self, raw_dataset: RawDataset, target_columns: list[str]) -> list[str]:
        return _get_unused_columns(raw_dataset, target_columns)


def _get_unused_columns(raw_dataset: RawDataset, target_columns: list[str]) -> list[str]:
    table = raw_dataset.table
    used_indices = set(map(table.get_column_index, (*raw_dataset.inputs.required_columns, *target_columns)))
    return [name for name in table.readable_names if table.get_column_index(name) not in used_indices]
