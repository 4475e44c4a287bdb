"""Permutation feature importance for a table's columns, including those of texts and images."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from zoo.batching import BatchLoader, EncodedDataset
from zoo.evaluation.encoder_cache import cache_encoder_outputs
from zoo.inference import TrainedModel, run_batches
from zoo.preprocessing import BatchIndexable, Columns, Mixed
from zoo.preprocessing.arrays import get_sequence_lengths
from zoo.preprocessing.features.mixed import get_text_cells, join_texts
from zoo.readers import Table

MAX_PERMUTATIONS = 300
INITIAL_GROUP_COUNT = 60  # for a table with more than MAX_PERMUTATIONS columns
MIN_ROWS, MAX_ROWS = 100, 2000
ROW_BUDGET = 100_000  # over all permutations
CELL_BUDGET = 100_000_000  # input and output values, over all permutations
MAX_BATCH_CELLS = 10_000_000
ENCODER_ROW_BUDGET, MIN_ENCODER_ROWS = 500, 30  # the rows that a pretrained encoder processes, over all permutations

ColumnGroup = tuple[str, ...]


def compute_permutation_importance(model: TrainedModel, dataset: EncodedDataset, table: Table) -> dict[str, float]:
    """Return the increase in loss when each column is shuffled, in descending order, or {} for other inputs.

    `table` has the raw rows of `dataset`. A wide table's columns are shuffled in groups, and the most important
    group is halved repeatedly. The result then has only the single columns that this isolates.
    """
    if not isinstance(feature := model.data_spec.inputs, Columns | Mixed):
        return {}
    assert dataset.targets is not None
    rng = np.random.default_rng(0)
    names = tuple(feature.required_columns)
    cells_per_row = len(names) + model.objective.output_count
    batch_size = min(model.network.prediction_batch_size, max(1, MAX_BATCH_CELLS // cells_per_row))
    indices = rng.permutation(len(dataset))[: _get_max_row_count(feature, cells_per_row)]
    rows = dataset.row_indices[indices]
    inputs, targets = {key: array[rows] for key, array in dataset.inputs.items()}, dataset.targets[rows]
    folds, weights = (None if array is None else array[rows] for array in (dataset.folds, dataset.weights))
    text_columns = feature.text_columns if isinstance(feature, Mixed) else []
    texts = {name: get_text_cells(table.take(indices), name) for name in text_columns}

    def compute_loss(shuffled_names: ColumnGroup) -> float:
        permutation = rng.permutation(len(rows)) if shuffled_names else np.arange(len(rows))
        arrays = _shuffle_columns(feature, inputs, texts, shuffled_names, permutation)
        shuffled = EncodedDataset(arrays, targets, np.arange(len(rows)), get_sequence_lengths(arrays), folds=folds)
        outputs = run_batches(
            model.score_batch, BatchLoader(replace(shuffled, weights=weights), batch_size), model.device
        )
        return model.objective.build_weighted_scorer(outputs)(np.ones(len(rows)))["loss"]

    with cache_encoder_outputs(model.network):
        return _rank_columns(names, compute_loss)


def _get_max_row_count(feature: Columns | Mixed, cells_per_row: int) -> int:
    """Return the number of rows to shuffle that keeps the total cost within the budgets."""
    permutation_count = min(len(feature.required_columns), MAX_PERMUTATIONS)
    row_count = min(ROW_BUDGET, CELL_BUDGET // cells_per_row) // permutation_count
    row_count = min(max(row_count, MIN_ROWS), MAX_ROWS)
    if isinstance(feature, Columns):
        return row_count
    # Only shuffling one of several text columns gives an encoder new inputs.
    pass_count = 1 + len(feature.text_columns) if len(feature.text_columns) > 1 else 1
    return min(row_count, max(ENCODER_ROW_BUDGET // pass_count, MIN_ENCODER_ROWS))


def _shuffle_columns(
    feature: Columns | Mixed,
    inputs: dict[str, np.ndarray],
    texts: dict[str, np.ndarray],
    names: ColumnGroup,
    permutation: np.ndarray,
) -> dict[str, BatchIndexable]:
    """Return the encoded `inputs` with the rows of the columns `names` permuted. `texts` are the raw text columns."""
    arrays: dict = dict(inputs)
    if columns := feature.get_component(Columns):
        arrays |= {key: inputs[key].copy() for key in columns.dynamic_axes}
        for key, span in (columns.layout[name] for name in names if name in columns.layout):
            arrays[key][:, span] = inputs[key][permutation, span]
    if isinstance(feature, Mixed) and feature.text:
        cells = [column[permutation] if name in names else column for name, column in texts.items()]
        arrays |= feature.text.tokenize(join_texts(cells, len(permutation))).arrays
    if isinstance(feature, Mixed) and feature.images and feature.images.column in names:
        arrays["pixels"] = inputs["pixels"][permutation]
    return arrays


def _rank_columns(names: ColumnGroup, compute_loss: Callable[[ColumnGroup], float]) -> dict[str, float]:
    """Return each isolated column's increase in loss, given the loss with a group of columns shuffled."""
    base_loss = compute_loss(())

    def score_subgroups(group: ColumnGroup, count: int) -> dict[ColumnGroup, float]:
        subgroups = (group[start::count] for start in range(count))
        return {subgroup: compute_loss(subgroup) - base_loss for subgroup in subgroups}

    increases = score_subgroups(names, len(names) if len(names) <= MAX_PERMUTATIONS else INITIAL_GROUP_COUNT)
    for _ in range((min(len(names), MAX_PERMUTATIONS) - len(increases)) // 2):
        top_group = max((group for group in increases if len(group) > 1), key=increases.__getitem__)
        del increases[top_group]
        increases |= score_subgroups(top_group, 2)
    ranked = sorted(increases.items(), key=lambda item: -item[1])
    return {group[0]: increase for group, increase in ranked if len(group) == 1}
