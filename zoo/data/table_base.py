"""The options and the read stage of all data modules whose samples are the rows of a table."""

from abc import abstractmethod
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np

from zoo.data import builtin
from zoo.data.base import FRAME_PLACEHOLDER, ZooDataModule
from zoo.data.caching.encoded_tables import get_cached_rows
from zoo.data.caching.large_tables import map_chunks, read_full_table
from zoo.data.caching.redaction import Redaction
from zoo.data.column_selection import ColumnFilter, SingleColumn
from zoo.data.raw_dataset import RawDataset, compute_fingerprint
from zoo.data.requirements import FittedState
from zoo.data.sample_weights import assign_weights, drop_zero_weights, has_weight_column
from zoo.data.sources.class_directories import SAMPLE_SUFFIXES
from zoo.data.splitting.split_columns import drop_missing_targets
from zoo.data.splitting.time_column import NO_TIME, assign_times, detect_time_column, is_interleaved
from zoo.data.table_groups import assign_groups, group_by_detected_id, validate_id_columns
from zoo.errors import ZooError
from zoo.preprocessing import Feature, Images, MultiNumericTarget, NumericTarget, Target
from zoo.preprocessing.targets.task_inference import Task, infer_target
from zoo.readers import READER_VERSION, MinVersion, NameList, ReadOptions, Table, parse_names
from zoo.readers.file_discovery import is_single_file
from zoo.readers.formats.arrays import frame_from_tuple
from zoo.readers.formats.datasets import convert_dataset
from zoo.readers.multi_file import is_table_source, list_table_files
from zoo.readers.out_of_core import iter_table_chunks, load_columns, subsample_table
from zoo.readers.table_reader import DataFrameLike, is_frame, read_chunks, read_table
from zoo.storage.locations import DataLocation, is_in_location, serialize_location
from zoo.storage.urls import is_url
from zoo.utils.files import compute_digest
from zoo.utils.formatting import format_list, format_path
from zoo.utils.log import discard_message, redirect_logs
from zoo.utils.options import COLUMN, DATA_PATH, FITTED, UNSEARCHABLE, VERBATIM, VERBATIM_LIST

if TYPE_CHECKING:
    TableSource = str | Path | list | DataFrameLike | tuple | None
else:  # given a class in the annotation, jsonargparse would import any `class_path` in the value
    TableSource = str | Path | None


class TableDataModule(ZooDataModule):
    """The base class of the data modules that read a table. A subclass sets `input_selector` and infers the inputs.

    Args:
        train: The training data: a file, directory, pattern or URL. A table may be CSV, TSV, Parquet, JSON or xlsx,
            in one file or several. In Python, it may be a data frame, a tuple (X, y), or a Hugging Face or torch
            dataset. Texts may also be in class directories.
        val: The validation data. By default it is split from the training data.
        test: The test data. By default it is split from the training data.
        target: The column to predict. Several columns are one multi-label target if they hold 0 and 1, and
            otherwise several numeric targets.
        task: The kind of target. By default it is inferred from the target's values, and printed.
        label_separator: Splits the target into a list of labels, such as ; for "news;sport".
        group: A column whose equal values stay in one split, such as an ID. By default, an unused ID column that
            predicts the target. Set it to none if new rows will have the same IDs.
        time: A column of dates or numbers that orders the rows. A backtest on the latest rows then gives the scores.
            By default, a date column that looks like the time of each observation. Set it to none for a shuffled split.
        columns: The column names in order, for a file with no header.
        encoding: The character encoding of text files.
        decimal: The decimal mark, if the file is ambiguous.
        day_first: Whether 01/02/2024 is in February, if the file is ambiguous.
        last_year: The latest year that a two-digit year, as in 1/31/50, can mean.
        gaps: Additional values that count as missing, such as -999.
        target_transform: With log, a numeric target is trained and scored on its logarithm, as in RMSLE.
        sheet: The name of the worksheet to read. By default, the one that has the target column.
        sample_weight: A column with each row's weight in the loss and in the scores. It is not an input.
        **options: The options of `ZooDataModule`.
    """

    sample_name: ClassVar[str]  # the built-in file that is read without `train`
    sample_target: ClassVar[str]
    caches_held_out_rows = True  # False if rows refer to image files, which can change while the table does not
    input_selector: SingleColumn | ColumnFilter

    def __init__(
        self,
        train: Annotated[TableSource, DATA_PATH] = None,
        val: Annotated[TableSource, DATA_PATH] = None,
        test: Annotated[TableSource, DATA_PATH] = None,
        target: Annotated[NameList, COLUMN, VERBATIM_LIST, UNSEARCHABLE] = None,
        task: Annotated[Task | None, FITTED, UNSEARCHABLE] = None,
        label_separator: Annotated[str | None, VERBATIM] = None,
        group: Annotated[str | None, COLUMN, FITTED, UNSEARCHABLE] = None,
        time: Annotated[str | None, COLUMN, FITTED, UNSEARCHABLE] = None,
        columns: NameList = None,
        encoding: str = "utf-8",
        decimal: Literal[".", ","] | None = None,
        day_first: bool | None = None,
        last_year: int | None = None,
        gaps: NameList = None,
        target_transform: Annotated[Literal["log"] | None, FITTED, UNSEARCHABLE] = None,
        sheet: str | None = None,
        sample_weight: Annotated[str | None, COLUMN, FITTED, UNSEARCHABLE] = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        for split_name, source in (("train", train), ("val", val), ("test", test)):
            self.register_location(split_name, convert_dataset(source))
        if sample_weight and self.is_generative:
            raise ZooError(f"`data.sample_weight` does not apply to {type(self).__name__}. Remove it.")
        self.read_options = ReadOptions(encoding, columns, decimal, day_first, last_year, gaps, sheet=sheet)
        self.is_sample = train is None
        self.target_names = parse_names(target or (self.sample_target if self.is_sample else None))

    def has_split(self, split_name: str) -> bool:
        return self.locations[split_name] is not None

    def read_split(self, split_name: str, fitted: FittedState) -> RawDataset:
        table = self.load_table(self.resolve_source(split_name), self._get_read_options(split_name, fitted), fitted)
        if not self.has_split(split_name):
            table.source_name = self.sample_name.partition(".")[0] + " sample"
        raw_dataset = self._parse_table(table, split_name, fitted)
        if split_name == "train" and not (fitted.data_spec or self.hparams["time"]):
            raw_dataset = assign_times(raw_dataset, self._detect_time_column(raw_dataset, fitted), is_required=False)
        return self._apply_id_columns(raw_dataset, split_name, fitted)

    def read_holdout(self, split_name: str, fitted: FittedState, train: RawDataset | None = None) -> RawDataset:
        """Read the held-out rows through a cache that training fills, so that scoring need not parse a large file."""
        read_uncached = cache(partial(super().read_holdout, split_name, fitted, train))
        location, path = self.locations["train"], self.hparams["train"]
        read_options = self._get_read_options("train", fitted)
        is_in_memory = path == FRAME_PLACEHOLDER
        is_cacheable = self.caches_held_out_rows and read_options.version >= MinVersion.CHUNKED_TABLES
        if not (is_cacheable and (is_in_memory or is_table_location(location))):
            return read_uncached()
        assert fitted.split
        rows = fitted.split.get_scored_rows(split_name)
        identity = path, fitted.split.fingerprint, compute_digest(rows.tobytes())
        with redirect_logs(discard_message):  # `read_split` reports skipped files
            files = [] if is_in_memory else list_table_files(location)
        columns = {*self._build_redaction(fitted).required, *fitted.input_columns, fitted.split.time_column}
        required = tuple(sorted(columns - {""}))
        redaction = Redaction(required, group_column=self.hparams["group"] or fitted.split.group_column)
        table = get_cached_rows(identity, files, read_options, redaction, lambda: read_uncached().table)
        if train is not None:
            return read_uncached()
        table = table if is_in_memory else replace(table, source_name=format_path(location.local_source))
        return replace(self._parse_table(table, split_name, fitted), cache_key=f"{path}#{split_name}", is_held_out=True)

    # Hooks for subclasses, in the order in which `read_split` calls them.

    def resolve_source(self, split_name: str) -> Any:
        """Return the local files or the data frame of a split, for `load_table`."""
        if (source := self.locations[split_name]) is None:
            builtin.log_sample_notice("data.train")
            return builtin.SAMPLE_DIRECTORY / self.sample_name
        if isinstance(source, tuple):
            weight_column = self.hparams["sample_weight"]
            return frame_from_tuple(source, self.input_selector.column, self.target_names, weight_column)
        if not isinstance(source, DataLocation):
            if not is_frame(source):
                raise ZooError(
                    f"`data.{split_name}` takes a path, a data frame or (X, y), not {type(source).__name__}."
                )
            return source
        if self.hparams[split_name] == FRAME_PLACEHOLDER:
            raise ZooError(f"This model's {split_name} data was a data frame. Pass it again as `data.{split_name}`")
        if split_name == "train":
            validate_disjoint_files(source, self.locations["val"])
            validate_disjoint_files(source, self.locations["test"])
        return source.local_source

    def load_table(self, source: Any, read_options: ReadOptions, fitted: FittedState) -> Table:
        """Return the cells of `source`. Raise if an option that must name a column is unset."""
        named_columns = self.input_selector.get_named_columns() | {"target": self.target_names}
        if unset_options := [f"`data.{option}`" for option, names in named_columns.items() if not names]:
            header = next(read_chunks(source, [], read_options), None) or read_table(source, [], read_options)
            raise ZooError(f"Choose {' and '.join(unset_options)} from these columns: {format_list(header.names, 30)}.")
        required_columns = [name for names in named_columns.values() for name in names]
        return read_full_table(source, required_columns, read_options, self._build_redaction(fitted))

    def infer_target(self, table: Table) -> Target:
        """Return the unfitted target that the options and the training table imply."""
        columns = self.get_target_columns(table)
        task: Any = self.hparams["task"] or ("regression" if self.hparams["target_transform"] else None)
        target = infer_target(table, columns, task, self.hparams["label_separator"])
        if not self.hparams["target_transform"]:
            return target
        if not isinstance(target, NumericTarget | MultiNumericTarget):
            raise ZooError(f"`data.target_transform` requires a numeric target, not `data.task={task}`.")
        return target.with_log_transform(table, *columns)

    def read_targets(self, table: Table, target: Target) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's target value, and a mask of the missing ones."""
        return target.read_values(table, self.get_target_columns(table))

    @abstractmethod
    def infer_inputs(self, table: Table) -> Feature:
        """Return the unfitted feature that suits the training table, which is a subsample if it is large."""

    def build_raw_dataset(
        self, table: Table, inputs: Any, target: Target, targets: np.ndarray, cache_key: str
    ) -> RawDataset:
        """Return the dataset, with a hash of each row's inputs and a fingerprint of all rows."""
        keys = map_chunks(inputs.hash_rows, table, "Checking")
        if target.is_numeric and inputs.reader_version >= MinVersion.ROW_HASHES:  # `str` is slow on floats
            fingerprint = compute_fingerprint(np.append(keys, targets.view(np.int64)), [])
        else:
            fingerprint = compute_fingerprint(keys, map(str, targets.tolist()))
        return RawDataset(table, inputs, target, targets, keys, fingerprint, cache_key)

    # Helpers

    def get_target_columns(self, table: Table) -> list[str]:
        """Return the columns of `data.target`, or else the last one, which holds the labels of class directories."""
        return self.target_names or [name for name in table.names if name != self.hparams["sample_weight"]][-1:]

    def get_cache_key(self, split_name: str) -> str:
        """Return the location that identifies a split's cache entries, or "" for a data frame."""
        path = self.hparams[split_name]
        return "" if path == FRAME_PLACEHOLDER else str(path or self.sample_name)

    def _get_read_options(self, split_name: str, fitted: FittedState) -> ReadOptions:
        version = fitted.inputs.reader_version if fitted.inputs else READER_VERSION
        if split_name == "train" and fitted.is_same_data:  # the fitted columns store their own formats
            return replace(self.read_options, decimal=None, day_first=None, version=version)
        return replace(self.read_options, version=version)

    def _build_redaction(self, fitted: FittedState) -> Redaction:
        required = [*self.target_names, *filter(None, [self.hparams["time"], self.hparams["sample_weight"]])]
        return self.input_selector.build_redaction(required, fitted.input_columns, self.hparams["group"] or "")

    def _parse_table(self, table: Table, split_name: str, fitted: FittedState) -> RawDataset:
        """Return the rows of `table` that have a target, with their weights, times and groups."""
        target, targets, is_missing = self._parse_targets(table, fitted)
        table, targets = drop_missing_targets(table, is_missing), targets[~is_missing]
        weight_column = self.hparams["sample_weight"]
        if is_weighted := has_weight_column(table, weight_column, is_required=split_name == "train"):
            table, targets = drop_zero_weights(table, targets, weight_column)
        if fitted.inputs:
            inputs = fitted.inputs.with_input_column(self.input_selector.column)
        else:
            inputs = self.infer_inputs(subsample_table(table)[0])
        raw_dataset = self.build_raw_dataset(table, inputs, target, targets, self.get_cache_key(split_name))
        if is_weighted:
            raw_dataset = assign_weights(raw_dataset, weight_column)
        if (time_column := self.hparams["time"]) and (time_column != NO_TIME or time_column in table):
            raw_dataset = assign_times(raw_dataset, time_column, is_required=split_name == "train")
        elif fitted.data_spec and fitted.split:
            raw_dataset = assign_times(raw_dataset, fitted.split.time_column, is_required=False)
        return assign_groups(raw_dataset, self.hparams["group"], split_name, fitted)

    def _detect_time_column(self, train: RawDataset, fitted: FittedState) -> str:
        """Return the column by which to split `train` in the absence of `data.time`, or "" for a shuffled split."""
        if fitted.split and fitted.split.fingerprint == train.fingerprint:  # `model.init_from` keeps its split
            return fitted.split.time_column
        given_names = list(filter(self.has_split, ("val", "test")))
        holds_out_rows = any(self.hparams[f"{name}_fraction"] != 0 for name in {"val", "test"} - set(given_names))
        if self.is_generative or self.feature_type is Images or not holds_out_rows:
            return ""
        if not (column := detect_time_column(train, self.get_target_columns(train.table))):
            return ""
        for name in given_names:
            # An unreadable set is reported when it is read in full.
            with suppress(ZooError), redirect_logs(discard_message):
                chunk = next(read_chunks(self.resolve_source(name), [column], self.read_options), None)
                if chunk and is_interleaved(train, chunk, column):
                    return ""
        return column

    def _parse_targets(self, table: Table, fitted: FittedState) -> tuple[Target, np.ndarray, np.ndarray]:
        table = load_columns(table, self.get_target_columns(table))  # freed on return
        target = fitted.target or self.infer_target(table)
        return target, *self.read_targets(table, target)

    def _apply_id_columns(self, raw_dataset: RawDataset, split_name: str, fitted: FittedState) -> RawDataset:
        """Raise if an ID column would leak the target, and group a new split by an unused ID column."""
        group, selector = self.hparams["group"], self.input_selector
        is_time_named = self.hparams["time"] not in (None, NO_TIME)
        if self.is_generative or is_time_named or (group and raw_dataset.groups is None):
            return raw_dataset
        target_columns = self.get_target_columns(raw_dataset.table)
        if raw_dataset.weights is not None:  # they may be derived from the target, and are no IDs
            target_columns = [*target_columns, self.hparams["sample_weight"]]
        if fitted.inputs is None and not raw_dataset.time_column:  # a backtest shows whether IDs recur in later rows
            first_chunk = replace(raw_dataset, table=next(iter_table_chunks(raw_dataset.table)))
            candidates = selector.get_id_candidates(first_chunk, target_columns)
            raw_dataset = validate_id_columns(raw_dataset, candidates, selector.types)
        if split_name == "train" and not fitted.data_spec and raw_dataset.groups_similar_rows and not group:
            candidates = selector.get_group_candidates(raw_dataset, target_columns)
            return group_by_detected_id(raw_dataset, [name for name in candidates if name != raw_dataset.time_column])
        return raw_dataset


def is_table_location(location: DataLocation | None) -> bool:
    """Return whether `location` exists and holds table files, rather than class directories or parallel files."""
    if not (location and location.exists()):
        return False
    return is_single_file(location.local_source) or is_table_source(location, SAMPLE_SUFFIXES)


def validate_disjoint_files(train: DataLocation, evaluation: object) -> None:
    """Raise if the pattern or directory `train` includes a file that `evaluation` names."""
    if not isinstance(evaluation, DataLocation) or evaluation.names == train.names:
        return
    for name in map(serialize_location, evaluation.names):
        file = name if is_url(name) else Path(name)
        if (is_url(name) or file.is_file()) and is_in_location(file, train, is_table_location(train)):
            raise ZooError(
                f"`data.train` includes {evaluation!r}, which is `{evaluation.option_name}`. Use separate files."
            )
