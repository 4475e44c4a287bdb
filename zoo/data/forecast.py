"""The data module for time series in a long table."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np

from zoo.batching import EncodedDataset
from zoo.batching.sampling import SamplingBatchLoader
from zoo.data import windows
from zoo.data.leakage.duplicate_detector import EMPTY_ARRAY
from zoo.data.pipeline import PreparedData
from zoo.data.raw_dataset import RawDataset
from zoo.data.requirements import FittedState
from zoo.data.series_inference import fit_covariates, infer_series
from zoo.data.splitting.origins import plan_cutoffs, select_future_origins
from zoo.data.splitting.split import Split
from zoo.data.tabular import LEAKAGE_SAMPLE_SIZE, TabularDataModule, log_target_leakage
from zoo.errors import ZooError
from zoo.preprocessing import DataSpec, Feature, ForecastTarget, NumericTarget, Series
from zoo.preprocessing.series.rows import SeriesRows
from zoo.readers import NameList, Table, parse_names, read_table
from zoo.utils.formatting import format_count
from zoo.utils.log import log_info, log_warning
from zoo.utils.options import COLUMN, FITTED, UNSEARCHABLE, VERBATIM_LIST

INAPPLICABLE_OPTIONS = ("val", "task", "label_separator", "group", "target_transform", "balanced", "sample_weight")
SAMPLE_OPTIONS = {"time": "day", "series": "store", "horizon": 14}
STEPS_PER_BATCH, MIN_BATCH_SIZE = 4096, 32


class ForecastDataModule(TabularDataModule):
    """Time series in a long table, with a row for each series and time. All other columns are covariates.

    Without `train`, it reads built-in simulated sales.

    Args:
        series: The column, or columns, whose values identify a series. By default the table is one series.
        horizon: The number of steps to forecast.
        season: The number of steps in the shortest seasonal cycle, or 1 for none. By default it follows from the
            frequency, such as 7 for daily data.
        **options: The options of `TabularDataModule`, such as `train`, `time`, `target` and `exclude`.

    Raises:
        ZooError: If an option is invalid or, in `setup`, if timestamps are irregular or the history is too short.

    Example:
        >>> data = zoo.data.ForecastDataModule(train="sales.csv", time="day", target="units", horizon=28)
    """

    feature_type: ClassVar[type[Feature]] = Series
    sample_name = "sales.csv.gz"
    sample_target = "units"

    def __init__(
        self,
        series: Annotated[NameList, COLUMN, VERBATIM_LIST, FITTED, UNSEARCHABLE] = None,
        horizon: Annotated[int | None, FITTED, UNSEARCHABLE] = None,
        season: Annotated[int | None, FITTED, UNSEARCHABLE] = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if name := next(filter(options.get, INAPPLICABLE_OPTIONS), None):
            raise ZooError(f"`data.{name}` does not apply to forecasts. Remove it.")
        if self.is_sample:
            self.hparams.update({name: value for name, value in SAMPLE_OPTIONS.items() if self.hparams[name] is None})
        for name, value in (("horizon", horizon), ("season", season)):
            if value is not None and value < 1:
                raise ZooError(f"`data.{name}` must be 1 or more, not {value}.")

    def read_split(self, split_name: str, fitted: FittedState) -> RawDataset:
        """Return the rows of a split, for the feature in `fitted` or else a newly inferred one."""
        if fitted.data_spec:
            return windows.build_raw_dataset(fitted.data_spec, self._read_rows(split_name, fitted))
        rows, data_spec, _ = self._fit_series(self._read_table(split_name, fitted))
        return windows.build_raw_dataset(data_spec, rows)

    def _read_table(self, split_name: str, fitted: FittedState) -> Table:
        options = self.hparams
        required = {"time": options["time"], "target": self.target_names, "horizon": options["horizon"]}
        if unset := [f"`data.{name}`" for name, value in required.items() if not value]:
            raise ZooError(f"Forecasting needs {' and '.join(unset)}. For several series, also set `data.series`.")
        if len(self.target_names) > 1:
            raise ZooError("A forecast has one `data.target`. Put several in one column, and name it in `data.series`.")
        columns = fitted.input_columns or [options["time"], *self.target_names, *parse_names(options["series"])]
        table = read_table(self.resolve_source(split_name), columns, self._get_read_options(split_name, fitted))
        return table if self.has_split(split_name) else replace(table, source_name="sales sample")

    def _read_rows(self, split_name: str, fitted: FittedState) -> SeriesRows:
        assert isinstance(fitted.inputs, Series)
        rows = fitted.inputs.parse_rows(self._read_table(split_name, fitted))
        rows.validate_times(fitted.inputs.frequency)
        return rows

    def prepare_training_data(self, fitted: FittedState) -> PreparedData:
        if self.has_split("test") and self.hparams["test_fraction"]:
            raise ZooError("`data.test_fraction` has no effect, because a test set is given. Remove it.")
        if fitted.data_spec and fitted.split:
            rows, data_spec, split = self._read_rows("train", fitted), fitted.data_spec, fitted.split
        else:
            rows, data_spec, split = self._fit_series(self._read_table("train", fitted))
        feature: Any = data_spec.inputs
        train, panel = windows.build_raw_dataset(data_spec, rows), feature.build_panel(rows)[0]
        windows.validate_same_data(train, split)
        log_info("Inputs", str(feature))
        log_info("Target", str(data_spec.target))
        raw_datasets = {"train": train}
        datasets: dict[str, EncodedDataset] = {"train": windows.build_training_windows(train, panel, split)}
        for name in split.eval_splits:
            raw_datasets[name], datasets[name] = windows.build_backtest_windows(train, panel, split, name)
        if self.has_split("test"):
            raw_datasets["test"], datasets["test"] = self._build_future_windows(rows, data_spec, split)
        sizes = (f"{len(datasets[name]):,} {name}" for name in ("train", "val", "test") if name in datasets)
        log_info("Data", f"{train.source_name}: {len(panel.starts):,} series; {', '.join(sizes)} windows")
        for name in reversed(split.eval_splits):
            log_info("Backtest", f"{name}: {train.format_time_range(split.held_out[name])}")
        return PreparedData((self.model_defaults, fitted), data_spec, split, raw_datasets, datasets)

    def _fit_series(self, table: Table) -> tuple[SeriesRows, DataSpec, Split]:
        """Infer the feature, choose the backtest's periods, and fit the covariates on the rows before them."""
        options, series_columns = self.hparams, parse_names(self.hparams["series"])
        feature, rows = infer_series(
            table, options["time"], series_columns, self.target_names[0], options["horizon"], options["season"]
        )
        feature.validate_history(rows)
        observed = np.flatnonzero(~np.isnan(rows.values))
        steps = feature.frequency.to_steps(rows.times.take(observed))[0]
        fractions = {"val": options["val_fraction"], "test": 0 if self.has_split("test") else options["test_fraction"]}
        held_out, is_earlier = {}, np.ones(len(observed), bool)
        for name, cutoff in plan_cutoffs(*rows.get_step_ranges(feature.frequency), feature.horizon, fractions).items():
            held_out[name], is_earlier = observed[is_earlier & (steps >= cutoff)], steps < cutoff
            if not (len(held_out[name]) and is_earlier.any()):
                raise windows.build_period_error(table.source_name, name)
        earlier = observed[is_earlier]
        columns = self.infer_columns(table, [feature.time_column, *series_columns])
        feature = fit_covariates(feature, columns, rows, earlier)
        target = ForecastTarget(feature.horizon, feature.seasons[0], feature.target_format)
        data_spec = DataSpec(feature, replace(target, column_names=[feature.target_column]))
        train = windows.build_raw_dataset(data_spec, rows)
        if feature.covariates:
            as_regression = replace(train, inputs=feature.covariates, target=NumericTarget(0, 1, feature.target_format))
            log_target_leakage(as_regression, earlier[:: 1 + len(earlier) // LEAKAGE_SAMPLE_SIZE])
        hashes: dict[str, Any] = dict.fromkeys(("inherited_keys", "signatures", "groups"), EMPTY_ARRAY)
        split = Split(fingerprint=train.fingerprint, held_out=held_out, train_keys=train.keys.take(earlier), **hashes)
        return rows, data_spec, replace(split, time_column=feature.time_column)

    def prepare_evaluation_data(
        self, fitted: FittedState, split_name: str, reference_split: Split | None = None
    ) -> PreparedData:
        data_spec, split, feature = fitted.data_spec, fitted.split, fitted.inputs
        assert data_spec and split and isinstance(feature, Series)
        rows = self._read_rows("train", fitted)
        if self.has_split(split_name):
            raw_dataset, dataset = self._build_future_windows(rows, data_spec, split)
        elif split_name in split.held_out:
            windows.validate_same_data(train := windows.build_raw_dataset(data_spec, rows), split)
            raw_dataset, dataset = windows.build_backtest_windows(
                train, feature.build_panel(rows)[0], split, split_name
            )
        else:
            hint = " Pass the steps that follow its training data as `data.test`" if split_name == "test" else ""
            raise ZooError(f"This model was trained with no {split_name} period.{hint}")
        log_info("Data", f"{raw_dataset.source_name}: {format_count(len(dataset), f'{split_name} window')}")
        raw_datasets, datasets = {split_name: raw_dataset}, {split_name: dataset}
        return PreparedData((self.model_defaults, fitted), data_spec, split, raw_datasets, datasets)

    def _build_future_windows(
        self, history: SeriesRows, data_spec: DataSpec, split: Split
    ) -> tuple[RawDataset, EncodedDataset]:
        """Return the windows of the steps in `data.test` that follow the training rows, `history`."""
        feature: Any = data_spec.inputs
        windows.validate_same_data(
            windows.build_raw_dataset(data_spec, history), split
        )  # or trained steps could be scored
        rows = self._read_rows("test", FittedState(feature, data_spec.target, split))
        rows = _drop_trained_steps(feature, rows, history)
        origins = EMPTY_ARRAY
        if len(rows.table):
            panel = feature.build_panel(history, rows)[0]
            origins = panel.find_origins(feature.window_length, feature.horizon)
            origins = select_future_origins(panel, origins, len(history.table), feature.horizon)
        if not len(origins):
            raise ZooError(
                f"{rows.table.source_name} has no target value in the steps that follow {history.table.source_name}. "
                "`data.test` must continue the training series. Without it, zoo test scores the backtest."
            )
        panel = replace(panel, rows=panel.rows - len(history.table))
        return windows.build_scored_windows(windows.build_raw_dataset(data_spec, rows), panel, origins, np.inf)

    @property
    def batch_size(self) -> int:
        """The `batch_size` option, or else fewer windows for a longer horizon."""
        suitable = 2 ** ((STEPS_PER_BATCH // (self.hparams["horizon"] or 1)).bit_length() - 1)
        return self.hparams["batch_size"] or int(min(max(MIN_BATCH_SIZE, suitable), super().batch_size))

    def train_dataloader(self) -> SamplingBatchLoader:
        dataset: Any = self.datasets["train"]
        return SamplingBatchLoader(
            dataset,
            get_progress=self._get_progress,
            sampling_probabilities=dataset.probabilities,
            **self._get_loader_options(),
        )


def _drop_trained_steps(feature: Series, rows: SeriesRows, history: SeriesRows) -> SeriesRows:
    """Return the `rows` that are later than the last value of their series in `history`."""
    last_steps = dict(zip(history.labels, history.get_step_ranges(feature.frequency)[1].tolist(), strict=True))
    limits = np.array([last_steps.get(label, -np.inf) for label in rows.labels])
    kept = np.flatnonzero(feature.frequency.to_steps(rows.times)[0] > limits.take(rows.codes))
    if 0 < len(kept) < len(rows.table):
        log_warning("Left out", f"{len(rows.table) - len(kept):,} test rows that do not follow the training data")
    return SeriesRows(rows.table.take(kept), rows.labels, rows.codes[kept], rows.times[kept], rows.values[kept])
