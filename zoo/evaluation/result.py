"""A model's outputs on one split, and the scores computed from them."""

from functools import cached_property

import numpy as np

from zoo.data.pipeline import PreparedData
from zoo.errors import ZooError
from zoo.evaluation.confidence_intervals import (
    Interval,
    compute_confidence_intervals,
    estimate_proportion,
    format_interval,
)
from zoo.evaluation.importance import compute_permutation_importance
from zoo.evaluation.thresholds import estimate_precision_recall
from zoo.inference import TrainedModel
from zoo.objectives import MAX_STORED_LOGITS, BatchOutputs
from zoo.objectives.base import Scorer, get_sample_weights
from zoo.preprocessing.explanations import compute_explanations
from zoo.preprocessing.targets.conformal import compute_effective_size
from zoo.utils.formatting import format_number

DEFAULT_INTERVAL_LEVEL = 0.9
MAX_EXPLAINED_ERRORS = 6  # each takes up to a few hundred forward passes
MAX_PERIOD_COUNT, MIN_PERIOD_SIZE = 8, 10  # of the scores by period
TIME_BLOCK_COUNT = 20


class EvaluationResult:
    """The scores of one split, with their confidence intervals, baselines and overlap with training.

    With `explain`, it also has a table's feature importance, and explanations of the worst errors.
    """

    def __init__(
        self, model: TrainedModel, data: PreparedData, split_name: str, outputs: BatchOutputs, explain: bool = False
    ) -> None:
        self.model = model
        self.objective = model.objective
        self.target = model.data_spec.target
        self.split_name = split_name
        self.batch_outputs = outputs
        self.dataset = data.datasets[split_name].subset(outputs["position"])
        self.raw_dataset = data.raw_datasets[split_name].take(self.dataset.row_indices)
        self.sample_count = len(self.raw_dataset)
        self.weights = get_sample_weights(outputs) if "weight" in outputs else None
        self._scorer = self.objective.build_scorer(outputs)
        self.scores = self._scorer(np.ones(self.sample_count))
        self.metric = self.objective.metric_names[0]
        self.options = self.objective.prediction_options
        self.positive_class = self.target.get_applied_options(self.options).get("positive")  # of a decision threshold
        self.interval_level = self.options.interval or DEFAULT_INTERVAL_LEVEL
        # A row with a fold is scored by members that were not trained on it, its duplicates or its group.
        can_overlap = True if self.dataset.folds is None else self.dataset.folds[self.dataset.row_indices] < 0
        self.is_in_train = data.split.get_seen_mask(self.raw_dataset) & can_overlap
        self.overlap_mask = self.is_in_train | (data.split.get_group_overlap(self.raw_dataset) & can_overlap)
        self.backtest, self.time_column = data.backtest, data.split.time_column
        # These are not lazy, because under FSDP every process must run the network.
        runs_network, table = explain and not self.backtest, self.raw_dataset.table
        self.importance = compute_permutation_importance(model, self.dataset, table) if runs_network else {}
        self.explanations = self._explain_worst_errors() if runs_network else {}
        if self.backtest:  # earlier models predicted these rows
            self.is_in_train = self.overlap_mask = self.backtest.is_seen.take(self.dataset.row_indices)
            self.importance = self.backtest.importance
            if self.target.is_numeric:
                self.target = self.target.with_calibration(self.backtest.val_intervals)
        self.overlap_count = int(self.overlap_mask.sum())

    @property
    def can_resample(self) -> bool:
        """Whether there are enough independent units for a bootstrap."""
        return True

    @cached_property
    def groups(self) -> np.ndarray | None:
        """The units that confidence intervals resample: groups, or else blocks of time, whose errors are correlated."""
        if self.raw_dataset.groups is not None or not self.periods:
            return self.raw_dataset.groups
        blocks = self._bin_times(TIME_BLOCK_COUNT)
        return 1 + blocks if len(np.unique(blocks)) >= TIME_BLOCK_COUNT / 2 else None

    @cached_property
    def periods(self) -> list[tuple[str, int, float, float]]:
        """The time range, the sample count, the main metric and its baseline of each period. Empty without times."""
        if (times := self.raw_dataset.times) is None or np.isnan(times).all() or self.target.is_generative:
            return []
        bins = self._bin_times(int(np.clip(self.sample_count // MIN_PERIOD_SIZE, 1, MAX_PERIOD_COUNT)))
        objective = self.objective.copy_without_thresholds()
        baseline_scorer = objective.build_weighted_scorer(objective.get_baseline_outputs(self.batch_outputs))
        periods = []
        for mask in (bins == index for index in np.unique(bins[~np.isnan(times)])):
            scores = (scorer(mask.astype(float))[self.metric] for scorer in (self._scorer, baseline_scorer))
            periods.append((self.raw_dataset.format_time_range(np.flatnonzero(mask)), int(mask.sum()), *scores))
        return periods  # type: ignore[return-value]

    def _bin_times(self, bin_count: int) -> np.ndarray:
        """Return each sample's index among `bin_count` periods of similar size, or -1 if its time is missing."""
        times = self.raw_dataset.times
        assert times is not None
        edges = np.nanquantile(times, np.arange(1, bin_count) / bin_count)
        return np.where(np.isnan(times), -1, np.searchsorted(edges, times))

    def build_subset_scorer(self, mask: np.ndarray) -> Scorer:
        """Return a scorer of only the samples that `mask` selects."""
        return self.objective.build_scorer({key: values[mask] for key, values in self.batch_outputs.items()})

    @cached_property
    def target_columns(self) -> dict[str, list]:
        """The true values: `target`, or a column for each of several numeric targets."""
        return {f"{prefix}target": self.columns[f"{prefix}target"] for prefix in self.target.column_prefixes}

    def _decode_target_columns(self) -> dict[str, list]:
        targets, prefixes = self.objective.decode_targets(self.batch_outputs), self.target.column_prefixes
        if len(prefixes) == 1:
            return {"target": targets}
        return {f"{prefix}target": [row[index] for row in targets] for index, prefix in enumerate(prefixes)}

    @cached_property
    def columns(self) -> dict[str, list]:
        """The columns of predictions.csv: each sample's location, target and prediction."""
        return (
            self.raw_dataset.get_row_locations(np.arange(self.sample_count))
            | self._decode_target_columns()
            | self.objective.format_predictions(self.batch_outputs)
            | (self.prediction_intervals if self.options.interval else {})
        )

    def get_column(self, name: str) -> np.ndarray:
        """Return one of `columns` as an array of objects."""
        return np.array(self.columns[name], object)

    @cached_property
    def error_indices(self) -> np.ndarray:
        """Sample indices by descending absolute error or, for classes, the misclassified by descending confidence."""
        if len(self.target_columns) > 1:  # their errors have different units
            return np.argsort(-self.objective.compute_eval_losses(self.batch_outputs))
        targets, predictions = self.get_column("target"), self.get_column("prediction")
        if self.target.is_numeric:
            return np.argsort(-abs(predictions - targets).astype(float))
        misclassified = np.flatnonzero(targets != predictions)
        return misclassified[np.argsort(-np.array(self.columns["confidence"])[misclassified])]

    def _explain_worst_errors(self) -> dict[int, str]:
        """Return an explanation for each of the worst errors, by sample index."""
        if "explain" not in self.target.supported_options or self.objective.output_count > MAX_STORED_LOGITS:
            return {}
        samples = self.error_indices[:MAX_EXPLAINED_ERRORS]
        table = self.raw_dataset.table.take(samples)
        arrays, rows = self.dataset.inputs, self.dataset.row_indices[samples]
        forward = self.model.create_prediction_loop(self.options).compute_outputs
        explanations = compute_explanations(self.model.data_spec, table, arrays, rows, self.options, forward)
        return dict(zip(samples.tolist(), explanations, strict=True))

    @cached_property
    def prediction_intervals(self) -> dict[str, list]:
        """The lower and upper bound of each prediction at `interval_level`, or {} if the model has none."""
        if not self.target.is_numeric:
            return {}
        output = self.objective.decode_output(self.batch_outputs["output"])
        arrays, rows = self.dataset.inputs, self.dataset.row_indices
        try:
            return self.target.compute_intervals(output, self.interval_level, arrays, rows)
        except ZooError:  # too few validation samples
            if self.options.interval:
                raise
            return {}

    @cached_property
    def extra_scores(self) -> dict[str, tuple[float, Interval]]:
        """The scores of a decision threshold or of the prediction intervals, with their confidence intervals."""
        if (positive := self.positive_class) is not None:
            is_flagged = self.get_column("prediction") == positive
            return estimate_precision_recall(
                is_flagged, self.get_column("target") == positive, self.groups, self.weights
            )
        scores: dict[str, tuple[float, Interval]] = {}
        for prefix in self.target.column_prefixes if self.prediction_intervals else []:
            low, high = (np.array(self.prediction_intervals[f"{prefix}prediction_{side}"]) for side in ("low", "high"))
            targets = self.get_column(f"{prefix}target")
            is_covered, is_trial = (low <= targets) & (targets <= high), np.ones(self.sample_count, bool)
            scores[f"{prefix}coverage"] = estimate_proportion(is_covered, is_trial, self.groups, self.weights)
            scores[f"{prefix}interval_width"] = float(np.average(high - low, weights=self.weights)), (np.nan, np.nan)
        return scores

    @cached_property
    def confidence_intervals(self) -> dict[str, Interval]:
        return compute_confidence_intervals(self._scorer, self.sample_count, self.groups, self.weights)

    @cached_property
    def baseline_scores(self) -> dict[str, float]:
        outputs, objective = self.batch_outputs, self.objective.copy_without_thresholds()
        if self.target.is_generative:  # the baseline copies the source text
            sources = self.raw_dataset.get_previews(np.arange(self.sample_count))
            outputs = outputs | {"source": np.array(sources, object)}
        return objective.compute_scores(objective.get_baseline_outputs(outputs))

    @cached_property
    def scores_without_overlap(self) -> dict[str, float]:
        """The scores without the samples whose input or group occurs in training, or {} if none or all do."""
        if not 0 < self.overlap_count < self.sample_count:
            return {}
        return self.build_subset_scorer(~self.overlap_mask)(np.ones(self.sample_count - self.overlap_count))

    @property
    def metric_notes(self) -> dict[str, str]:
        """The texts that are reported with the scores, by name."""
        if self.weights is None:
            return self.objective.metric_notes
        note = f"applied to all scores, with an effective sample size of {compute_effective_size(self.weights):,.0f}"
        return self.objective.metric_notes | {"sample_weight": note}

    def format_metric_rows(self) -> list[list[str]]:
        """Return each metric's name, score, confidence interval and baseline score."""
        scores, intervals, baselines = self.scores, self.confidence_intervals, self.baseline_scores
        return [
            [name, format_number(scores[name]), format_interval(intervals[name]), format_number(baselines[name])]
            for name in self.objective.metric_names
        ]

    def format_extra_rows(self) -> list[list[str]]:
        """Return `extra_scores` in the layout of `format_metric_rows`."""
        subject = self.positive_class or f"{self.interval_level:.0%} prediction intervals"
        return [
            [f"{name} of {subject}", format_number(score), format_interval(interval), ""]
            for name, (score, interval) in self.extra_scores.items()
        ]

    def format_period_rows(self) -> list[list[str]]:
        """Return `periods` as the cells of a table."""
        return [[label, *map(format_number, numbers)] for label, *numbers in self.periods]

    def format_overlap_warning(self) -> str:
        """Return a data leakage warning, with the number of samples that occur in training."""
        groups = "" if self.overlap_count == self.is_in_train.sum() else ", or their groups,"
        summary = f"{self.overlap_count:,} of the {self.sample_count:,} inputs{groups} also occur in training."
        if not self.scores_without_overlap:
            return f"{summary} These scores do not measure generalization."
        return f"{summary} Without them, {self.metric} is {format_number(self.scores_without_overlap[self.metric])}."

    def to_metrics_dict(self) -> dict[str, object]:
        """Return the scores as metrics.json stores them."""
        metrics: dict[str, object] = {"samples": self.sample_count, **self.scores}
        for name, (low, high) in self.confidence_intervals.items():
            metrics |= {f"{name}_low": low, f"{name}_high": high}
        metrics |= {f"baseline_{name}": score for name, score in self.baseline_scores.items()}
        for name, (score, (low, high)) in self.extra_scores.items():
            metrics |= {name: score} | ({} if np.isnan(low) else {f"{name}_low": low, f"{name}_high": high})
        metrics["overlap"] = self.overlap_count
        metrics |= {f"{name}_without_overlap": score for name, score in self.scores_without_overlap.items()}
        return metrics | self.metric_notes
