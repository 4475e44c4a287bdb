"""The tabular input: a table's columns, encoded as numbers and category codes."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from zoo.errors import ZooError
from zoo.preprocessing.arrays import EncodedInputs, hash_contents
from zoo.preprocessing.features.base import ColumnSchema, Feature, Occlusion, TableChunk
from zoo.preprocessing.features.column_occlusion import occlude_columns
from zoo.preprocessing.features.column_types import ColumnKind
from zoo.readers import MinVersion, ReadOptions, Table
from zoo.readers.formats.arrays import count_matrix_columns, is_matrix, split_matrix
from zoo.readers.parsing import categories as category_parsing
from zoo.readers.parsing import dates
from zoo.readers.parsing.categories import CategoryMatcher, is_na_category, parse_categories
from zoo.readers.parsing.numbers import infer_number_format, parse_numbers
from zoo.utils.formatting import format_count, format_list

MAX_BINS = 128  # per column
MAX_TOTAL_BINS = 4096
MAX_COMMON_VALUES = 2048  # over all columns
MAX_CATEGORIES = 50_000  # per column; the rarer ones get UNSEEN_CODE
UNSEEN_CODE = 0
DATE_FEATURE_COUNT = 5  # numeric inputs per date column
REPLACEMENT_COUNT = 4  # typical values over which an occluded column is averaged
MAX_OUT_OF_RANGE_FRACTION = 0.02  # of new rows, which may lie just outside the training range by chance
# The keys of each column's drift counts. The last two have no key, because only warnings use them: they count
# the values far outside the training range, and those outside `quantile_ranges`.
NUMERIC_DRIFT_KEYS = ("missing", "beyond_range", "", "")
CATEGORY_DRIFT_KEYS = ("missing", "unseen", "", "")


@dataclass(frozen=True)
class Columns(Feature):
    """A table's numeric, categorical, boolean, date and time columns.

    Their kinds and formats are inferred from the training table once, and applied by name to every
    later table. A network's `forward` receives two arrays: float32 `numbers` of shape
    (batch, len(edges)), minus their medians and with NaN for missing values, and integer `codes` of
    shape (batch, len(categories)). zoo fits the instance that `build_network` receives.

    Args:
        kinds: The kind of each column, sorted by name.
        formats: The `NumberFormat` or `DateFormat` of each numeric or date column.
        na_category_columns: The columns in which "NA" is a category, and not a missing value.
        categories: Each categorical column's categories. Their codes start at 1, and 0 is an unseen one.
        missing_fractions: The fraction of each column's training values that are missing.
        edges: Each numeric input's bin edges, minus its median. A date column gives five inputs.
        common_values: Each numeric input's most frequent values, if it has few distinct ones.
        quantile_ranges: Each numeric input's 1% and 99% quantiles, minus its median.
        medians: Subtracted in float64, so that float32 keeps the differences between large numbers.
        row_count: The number of training rows.
        column_order: The column names in the order of the training table.
        min_category_count: The number of training rows that a category needs to get its own code.
        matrix_width: The number of columns of a training array, including the unused ones. 0 for named columns.

    Example:
        >>> def build_network(self, inputs: Columns, outputs: int) -> Network:
        ...     embedding_counts = [len(names) + 1 for names in inputs.categories.values()]
        ...     return MyNetwork(len(inputs.edges), embedding_counts, outputs)
    """

    type_name: ClassVar = "Columns"
    dynamic_axes: ClassVar = {"numbers": {0: "batch"}, "codes": {0: "batch"}}
    input_help: ClassVar = "a CSV, TSV, JSON, Parquet or xlsx file with the model's columns"

    kinds: dict[str, ColumnKind]
    formats: dict[str, Any]
    na_category_columns: list[str]
    categories: dict[str, list[str]] = field(default_factory=dict)
    missing_fractions: dict[str, float] = field(default_factory=dict)
    edges: list[list[float]] = field(default_factory=list)
    common_values: list[list[float]] = field(default_factory=list)
    quantile_ranges: list[list[float]] = field(default_factory=list)
    medians: list[float] = field(default_factory=list)
    row_count: int = 0
    column_order: list[str] = field(default_factory=list, compare=False, repr=False)
    min_category_count: int = 2
    matrix_width: int = field(default=0, compare=False, repr=False)

    @classmethod
    def infer(cls, table: Table, kinds: dict[str, ColumnKind]) -> Self:
        """Return an unfitted feature for the columns in `kinds`, with their formats inferred from `table`."""
        formats: dict[str, Any] = {}
        for name, kind in kinds.items():
            if kind == "number":
                formats[name] = infer_number_format(table, name, _format_type_hint(name))
            elif kind == "date":
                formats[name] = dates.infer_date_format(table, name)
        na_columns = [name for name, kind in kinds.items() if kind == "category" and is_na_category(table, name)]
        order = sorted(kinds, key=table.get_column_index)
        return cls(kinds, formats, na_columns, column_order=order, matrix_width=count_matrix_columns(table.names))

    @cached_property
    def layout(self) -> dict[str, tuple[str, slice]]:
        """For each column, the key of the array that `encode` puts it in, and its slice of that array's inputs."""
        layout, sizes = {}, {"numbers": 0, "codes": 0}
        for name, kind in self.kinds.items():
            key = "codes" if kind == "category" else "numbers"
            start = sizes[key]
            sizes[key] += DATE_FEATURE_COUNT if kind == "date" else 1
            layout[name] = key, slice(start, sizes[key])
        return layout

    @property
    def required_columns(self) -> list[str]:
        return list(self.kinds)

    @cached_property
    def schema(self) -> dict[str, ColumnSchema]:
        return {name: self._build_column_schema(name) for name in self.column_order or self.kinds}

    def _build_column_schema(self, name: str) -> ColumnSchema:
        if (kind := self.kinds[name]) == "category":
            choices = list(filter(None, self.categories[name]))
            return ColumnSchema(kind, next(iter(choices), None), choices)
        median = self.medians[self.layout[name][1].start]
        if kind == "date":
            return ColumnSchema(kind, (dates.EPOCH + timedelta(int(median))).date().isoformat())
        if kind == "time":
            return ColumnSchema(kind, "{}:{:02}".format(*divmod(round(60 * abs(median)), 60)))
        if kind == "boolean":
            return ColumnSchema(kind, median > 0.5)
        return ColumnSchema(kind, float(f"{median:.6g}"), decimal=self.formats[name]["decimal"])

    @property
    def drift_keys(self) -> list[tuple[str, str]]:
        return [
            (name, key)
            for name, kind in self.kinds.items()
            for key in (CATEGORY_DRIFT_KEYS if kind == "category" else NUMERIC_DRIFT_KEYS)
        ]

    @property
    def input_offsets(self) -> dict[str, list[float]]:
        return {"numbers": self.medians}

    @property
    def parser_key(self) -> tuple:
        return *super().parser_key, self.formats  # a table caches the formats that it was parsed with

    def iter_tables(self, source: Any, carry: list[str], read_options: ReadOptions) -> Iterator[TableChunk]:
        if self.matrix_width and is_matrix(source) and (width := len(split_matrix(source[:1]))) != self.matrix_width:
            raise ZooError(f"The array has {width} columns, but the model was trained on {self.matrix_width}.")
        return super().iter_tables(source, carry, read_options)

    def parse_column(self, table: Table, name: str) -> np.ndarray:
        """Return a non-categorical column as float64, with NaN for missing values."""
        kind = self.kinds[name]
        if (key := (name, kind, str(self.formats.get(name)))) not in table.cache:
            if kind == "number":
                hint = "" if self.medians else _format_type_hint(name)  # a fitted column's kind cannot change
                table.cache[key] = parse_numbers(table, name, self.formats[name], hint)
            elif kind == "date":
                table.cache[key] = dates.parse_dates(table, name, self.formats[name])
            else:
                parse = dates.parse_times if kind == "time" else category_parsing.parse_booleans
                table.cache[key] = parse(table, name)
        return table.cache[key]

    def _iter_numeric_inputs(self, table: Table) -> Iterator[np.ndarray]:
        for name, kind in self.kinds.items():
            if kind != "category":
                column = self.parse_column(table, name)
                yield from dates.compute_date_features(column) if kind == "date" else [column]

    def hash_rows(self, table: Table) -> np.ndarray:
        """Return a hash of each row's parsed values, which does not depend on the file format."""
        hashes = np.zeros(len(table), np.uint64)
        for name, kind in self.kinds.items():
            if kind == "category":
                is_legacy = self.reader_version < MinVersion.ROW_HASHES
                keep_na = is_na_category(table, name) if is_legacy else name in self.na_category_columns
                categories, codes = parse_categories(table, name, keep_na)
                bits = hash_contents(category.encode() for category in categories)[codes]
            else:
                bits = self.parse_column(table, name) + 0.0  # a copy, in which -0.0 is 0.0
                bits[np.isnan(bits)] = np.inf
            hashes ^= bits.view(np.uint64)
            hashes *= np.uint64(0x9E3779B97F4A7C15)
            hashes ^= hashes >> np.uint64(32)
        return hashes.view(np.int64)

    def fit(self, table: Table, rows: np.ndarray) -> Self:
        input_count = sum(span.stop - span.start for key, span in self.layout.values() if key == "numbers")
        bin_count = int(np.clip(min(MAX_TOTAL_BINS / max(1, input_count), len(rows) ** 0.75 / 10), 4, MAX_BINS))
        fitted: dict[str, Any] = {"edges": [], "common_values": [], "quantile_ranges": [], "medians": []}
        nan_fractions = []
        for column in self._iter_numeric_inputs(table):
            values = np.sort(column[rows])
            values = values[: np.searchsorted(values, np.nan)]
            nan_fractions.append(1 - len(values) / len(rows))
            values = values if len(values) else np.zeros(1)
            median = float(values[[(len(values) - 1) // 2, len(values) // 2]].mean())
            centered = (values - median).astype(np.float32)
            fitted["medians"].append(median)
            fitted["edges"].append(_compute_bin_edges(centered, bin_count))
            fitted["common_values"].append(_find_common_values(centered, MAX_COMMON_VALUES // input_count))
            fitted["quantile_ranges"].append(_get_quantiles(centered, np.array([0.01, 0.99])).tolist())
        categories, missing_fractions = {}, {}
        for name, (key, span) in self.layout.items():
            if key == "numbers":
                missing_fractions[name] = nan_fractions[span.start]
            else:
                categories[name], missing_fractions[name] = self._fit_categories(table, name, rows)
        row_count = round(len(rows) * table.subsample_factor)
        return replace(self, categories=categories, missing_fractions=missing_fractions, row_count=row_count, **fitted)

    def _fit_categories(self, table: Table, name: str, rows: np.ndarray) -> tuple[list[str], float]:
        """Return the categories that occur `min_category_count` times, most frequent first, and the missing fraction.

        The rarer ones get UNSEEN_CODE, so that its embedding is trained too.
        """
        categories, codes = parse_categories(table, name, name in self.na_category_columns)
        counts = category_parsing.count_canonical_names(categories, codes[rows])
        ranked = sorted((-count, category) for category, count in counts.items() if count >= self.min_category_count)
        return [category for _, category in ranked[:MAX_CATEGORIES]], counts[""] / len(rows)

    def extend_vocabulary(self, table: Table, rows: np.ndarray) -> Self:
        categories = {}
        for name, known in self.categories.items():
            matcher = CategoryMatcher(known)
            observed, _ = self._fit_categories(table, name, rows)
            categories[name] = known + [new for new in observed if matcher.resolve_name(new) not in matcher.known_names]
        overrides = {"decimal": table.read_options.decimal, "day_first": table.read_options.day_first}
        formats = {
            name: format | {key: value for key, value in overrides.items() if key in format and value is not None}
            for name, format in self.formats.items()
        }
        return replace(self, categories=categories, formats=formats)

    @cached_property
    def _category_codes(self) -> dict[str, tuple[CategoryMatcher, dict[str, int]]]:
        return {
            name: (CategoryMatcher(known), {category: code for code, category in enumerate(known, 1)})
            for name, known in self.categories.items()
        }

    @cached_property
    def _drift_bounds(self) -> np.ndarray:
        """The (low, high) of the training range, of a wider one, and of `quantile_ranges`: (3, 2, inputs, 1)."""
        extremes = np.array([[edges[0], edges[-1]] for edges in self.edges]).reshape(-1, 2)
        quantiles = np.reshape(self.quantile_ranges, (-1, 2))
        margins = np.diff(extremes) * [-1, 1]
        ranges = extremes + 1e-5 * margins, extremes + 0.25 * margins, quantiles + 1e-5 * margins
        return np.stack(ranges).astype(np.float32).transpose(0, 2, 1)[..., None]

    def encode(self, table: Table) -> EncodedInputs:
        numbers = np.empty((len(self.edges), len(table)), np.float32)
        for index, column in enumerate(self._iter_numeric_inputs(table)):
            np.subtract(column, self.medians[index], out=numbers[index], casting="same_kind")
        masks = np.isnan(numbers), *((numbers < low) | (numbers > high) for low, high in self._drift_bounds)
        numeric_drift_counts = np.stack([mask.view(np.uint8).sum(1, np.int32) for mask in masks], 1)
        codes = np.empty((len(table), len(self.categories)), np.int32)
        drift_counts = np.zeros((len(self.kinds), len(NUMERIC_DRIFT_KEYS)), np.int64)
        for index, (name, (key, span)) in enumerate(self.layout.items()):
            if key == "numbers":
                drift_counts[index] = numeric_drift_counts[span.start]
                continue
            matcher, code_by_name = self._category_codes[name]
            values, value_indices = parse_categories(table, name, "NA" in code_by_name)
            categories = map(matcher.resolve_name, values)
            value_codes = np.array([code_by_name.get(category, UNSEEN_CODE) for category in categories], np.int32)
            codes[:, span.start] = value_codes[value_indices]
            counts = np.bincount(value_indices, minlength=len(values))
            is_missing = np.array(values, object) == ""
            drift_counts[index, :2] = counts[is_missing].sum(), counts[(value_codes == UNSEEN_CODE) & ~is_missing].sum()
        return EncodedInputs({"numbers": np.ascontiguousarray(numbers.T), "codes": codes}, drift_counts)

    def iter_drift_warnings(self, drift_counts: np.ndarray, row_count: int) -> Iterator[tuple[str, str]]:
        columns_by_warning: dict[tuple[str, str], list[str]] = {}
        for name, counts in zip(self.kinds, drift_counts.reshape(-1, len(NUMERIC_DRIFT_KEYS)).tolist(), strict=True):
            for topic, message, count in self._iter_column_drift(name, counts, row_count):
                columns_by_warning.setdefault((topic, message), []).append(f"{name} ({count:,} of {row_count:,})")
        for (topic, message), columns in columns_by_warning.items():
            yield topic, f"{message}: {format_list(columns, 20)}"

    def _iter_column_drift(self, name: str, counts: list[int], row_count: int) -> Iterator[tuple[str, str, int]]:
        """Yield the (topic, message, affected row count) of each drift warning for one column."""
        missing_count, outside_count, far_outside_count, rare_count = counts
        expected = self.missing_fractions.get(name, 0.5)  # checkpoint formats 1 and 2 lack it
        # Three standard errors, plus 0.1, above the training fraction.
        max_fraction = expected + 3 * (expected * (1 - expected) / row_count) ** 0.5 + 0.1 if expected else 0
        if missing_count / row_count > max_fraction or (missing_count == row_count >= 10 and expected < 0.7):
            yield "Missing", "more often than in training", missing_count
        if self.kinds[name] == "category" and outside_count:
            yield "Unseen", "categories that were rare or absent in training", outside_count
        elif far_outside_count or outside_count > MAX_OUT_OF_RANGE_FRACTION * row_count:
            yield "Unusual", "values beyond the training range", outside_count
        if row_count >= 10 and rare_count > row_count / 2 > outside_count:
            yield "Unusual", "values that were rare in training", rare_count

    def iter_occlusions(self, table: Table, arrays: dict[str, np.ndarray]) -> Iterator[Occlusion]:
        """Replace each column with values from across its range, or with its most frequent categories."""
        levels = (np.arange(REPLACEMENT_COUNT) + 0.5) / REPLACEMENT_COUNT
        replacements = {}
        for name, (key, span) in self.layout.items():
            if key == "numbers":
                quantiles = [_get_quantiles(np.array(edges), levels) for edges in self.edges[span]]
                replacements[name] = np.stack(quantiles, 1)
            elif category_count := len(self.categories[name]):
                replacements[name] = np.arange(REPLACEMENT_COUNT)[:, None] % category_count + 1
            else:
                replacements[name] = np.full((REPLACEMENT_COUNT, 1), UNSEEN_CODE)
        return occlude_columns(table, arrays, self.layout, replacements)

    def create_example_inputs(self, count: int, length: int, rng: np.random.Generator) -> dict[str, Any]:
        numbers = np.empty((count, len(self.edges)), np.float32)
        for index, edges in enumerate(self.edges):
            numbers[:, index] = rng.choice(edges, count)
        numbers[rng.random(numbers.shape) < 0.1] = np.nan
        code_counts = np.array([len(known) + 1 for known in self.categories.values()], int)
        codes = rng.integers(2**31, size=(count, len(code_counts))) % code_counts
        return {"numbers": numbers, "codes": codes.astype(np.int32)}

    def __str__(self) -> str:
        return format_count(len(self.kinds), "column")


def _format_type_hint(name: str) -> str:
    return f", or use `data.types.{name}=category`"


def _get_quantiles(sorted_values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return sorted_values[np.around(levels * (len(sorted_values) - 1)).astype(int)]


def _find_run_starts(sorted_values: np.ndarray) -> np.ndarray:
    """Return the index of the first occurrence of each distinct value."""
    return np.flatnonzero(np.append(True, sorted_values[1:] != sorted_values[:-1]))


def _compute_bin_edges(sorted_values: np.ndarray, bin_count: int) -> list[float]:
    """Return quantiles, half of them of the distinct values, because most rows may have one value."""
    levels = np.linspace(0, 1, bin_count // 2 + 1)
    midpoints = np.append(levels[1:] - levels[1] / 2, 1)
    distinct_quantiles = _get_quantiles(sorted_values[_find_run_starts(sorted_values)], midpoints)
    return np.union1d(_get_quantiles(sorted_values, levels), distinct_quantiles).tolist()


def _find_common_values(sorted_values: np.ndarray, max_count: int) -> list[float]:
    """Return the most frequent values, or [] if there is more than one distinct value per 100 rows."""
    starts = _find_run_starts(sorted_values)
    if not 2 < len(starts) <= len(sorted_values) / 100:
        return []
    counts = np.diff(starts, append=len(sorted_values))
    ranked = np.argsort(-counts, kind="stable")[:max_count]
    frequent: np.ndarray = ranked[counts[ranked] >= 5]
    return sorted_values[starts[frequent]].tolist()
