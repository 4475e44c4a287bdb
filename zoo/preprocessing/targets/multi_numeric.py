"""The target of multi-output regression."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from zoo.errors import ZooError
from zoo.prediction_options import PredictionOptions
from zoo.preprocessing.arrays import BatchIndexable
from zoo.preprocessing.prediction_columns import PredictionColumns
from zoo.preprocessing.targets.base import Target
from zoo.preprocessing.targets.conformal import ConformalIntervals
from zoo.preprocessing.targets.numeric import NumericTarget
from zoo.readers import Table
from zoo.utils.formatting import format_list


@dataclass(frozen=True)
class MultiNumericIntervals:
    """The fields of a `ConformalIntervals` for each target."""

    states: list[dict[str, Any]]

    def widen_for_drift(self) -> Self:
        return replace(self, states=[vars(ConformalIntervals(**state).widen_for_drift()) for state in self.states])


@dataclass(frozen=True)
class MultiNumericTarget(Target):
    """Several numbers, each of which is standardized separately. Values and outputs have a column for each."""

    type_name: ClassVar = "Numbers"
    supported_options: ClassVar = ("interval",)
    is_numeric: ClassVar[bool] = True

    names: list[str]
    states: list[dict[str, Any]]  # the fields of each `NumericTarget`
    # The fields of a `MultiNumericIntervals` for each ensemble member, and the prefix of its arrays.
    intervals: list[dict[str, Any]] = field(default_factory=list, compare=False, repr=False)

    @classmethod
    def infer(cls, table: Table, columns: Sequence[str]) -> Self:
        """Return an unfitted target with the number format of each of `columns`."""
        if len(set(map(table.get_column_index, columns))) < len(columns):
            raise ZooError(f"`data.target={','.join(columns)}` names a column twice.")
        if reserved := {"baseline", *(f"baseline_{name}" for name in columns)}.intersection(columns):
            raise ZooError(f"Rename the target {format_list(reserved)}: the baseline's scores have that prefix.")
        return cls(list(columns), [])._with_members(NumericTarget.infer(table, name) for name in columns)

    def _with_members(self, members: Iterable[NumericTarget]) -> Self:
        return replace(self, states=[member.to_dict()[member.type_name] for member in members])

    @cached_property
    def members(self) -> list[NumericTarget]:
        """The target of each column, with its prediction intervals."""
        return [
            NumericTarget(**state).with_calibration(
                [item["states"][index] | {"prefix": item.get("prefix", "")} for item in self.intervals]
            )
            for index, state in enumerate(self.states)
        ]

    @property
    def column_prefixes(self) -> list[str]:
        return [f"{name}_" for name in self.names]

    @property
    def output_size(self) -> int:
        return len(self.names)

    @property
    def output_signature(self) -> tuple:
        return type(self), self.names, [member.log_shift for member in self.members]

    def with_log_transform(self, table: Table, *columns: str) -> Self:
        """Return a copy that models the logarithm of each of `columns`."""
        pairs = zip(self.members, columns, strict=True)
        return self._with_members(member.with_log_transform(table, name) for member, name in pairs)

    def read_values(self, table: Table, columns: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        if len(columns) != len(self.names):
            raise ZooError(f"This model predicts {self}, but `data.target` names {format_list(columns)}.")
        pairs = zip(self.members, columns, strict=True)
        values = np.stack([member.read_values(table, [name])[0] for member, name in pairs], 1)
        return values, np.isnan(values).any(1)

    def compute_strata(self, values: np.ndarray) -> np.ndarray:
        return self.members[0].compute_strata(values[:, 0])

    def to_numbers(self, values: np.ndarray) -> np.ndarray:
        return values[:, 0]

    def fit_values(self, values: np.ndarray, source_name: str, initial: Target | None = None) -> Self:
        if constant_names := [name for name, span in zip(self.names, np.ptp(values, 0), strict=True) if not span]:
            raise ZooError(f"The target {constant_names[0]!r} is the same in every training row of {source_name}.")
        pairs = zip(self.members, values.T, strict=True)
        return self._with_members(member.fit_values(column, source_name) for member, column in pairs)

    def fit_weighted_values(self, values: np.ndarray, weights: np.ndarray) -> Self:
        pairs = zip(self.members, values.T, strict=True)
        return self._with_members(member.fit_weighted_values(column, weights) for member, column in pairs)

    def standardize_output(self, output: np.ndarray) -> np.ndarray:
        pairs = zip(self.members, output.T, strict=True)
        return np.stack([member.standardize_output(column) for member, column in pairs], 1)

    def encode_values(self, values: np.ndarray, source_name: str) -> np.ndarray:
        return self.standardize_output(values).astype(np.float32)

    def with_calibration(self, intervals: list[dict[str, Any]]) -> Self:
        return replace(self, intervals=intervals)

    def merge_members(self, targets: Sequence[Any], prefixes: Sequence[str]) -> Self:
        pairs = zip(targets, prefixes, strict=True)
        return self.with_calibration(
            [item | {"prefix": prefix} for target, prefix in pairs for item in target.intervals]
        )

    def validate_options(self, options: PredictionOptions) -> None:
        super().validate_options(options)
        self.members[0].validate_options(options)  # all members have equally many residuals

    def merge_results[T](self, results: Iterable[dict[str, T]]) -> dict[str, T]:
        """Return the items of each member's result in one dict, with `column_prefixes` on their keys."""
        pairs = zip(self.column_prefixes, results, strict=True)
        return {prefix + key: value for prefix, result in pairs for key, value in result.items()}

    def get_output_schemas(self) -> dict[str, dict[str, Any]]:
        return self.merge_results(member.get_output_schemas() for member in self.members)

    def get_predictions(self, output: np.ndarray, options: PredictionOptions) -> PredictionColumns:
        return self.merge_results({"prediction": column} for column in output.T.tolist())

    def compute_intervals(
        self, output: np.ndarray, level: float, arrays: dict[str, BatchIndexable], rows: np.ndarray
    ) -> PredictionColumns:
        pairs = zip(self.members, output.T, strict=True)
        return self.merge_results(member.compute_intervals(x[:, None], level, arrays, rows) for member, x in pairs)

    def __str__(self) -> str:
        return f"{len(self.names):,} numbers: {format_list(self.names, 10)}"
