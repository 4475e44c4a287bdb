"""The joint fit of a multimodal network's head and its `SparseLinear` model, on frozen features.

Each block of features, such as the TF-IDF terms, one categorical column or one encoder's features, gets its own L2
penalty. Marginal likelihood sets the ratios of the penalties, and cross-validation their common factor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from zoo.batching import BatchLoader, EncodedDataset
from zoo.models.initialization.linear_solver import DesignMatrix, LinearFit, LinearProblem
from zoo.models.initialization.tfidf import TermOccurrences
from zoo.models.initialization.variance_components import estimate_weight_variances
from zoo.networks.sparse_linear import SparseLinear
from zoo.objectives import Objective

MAX_TOKENS = 3_000_000  # the caller subsamples a larger dataset
MIN_TERM_FREQUENCY, MAX_TERM_WEIGHTS = 2, 2**20
MAX_CATEGORY_BLOCKS = 12  # the columns with the fewest categories share the last block
FOLD_COUNT = 4
PENALTY_STEP, MAX_PENALTY_STEPS = 3.0, 4  # the ratio of adjacent candidates, and their count in each direction
MAX_SOLVER_ITERATIONS = 100
SOLVER_TOLERANCE = 1e-6  # per sample


@dataclass(frozen=True)
class FeatureBlock:
    """Features that share an L2 penalty, and the rows of a weight matrix that receive their fitted weights."""

    features: Tensor  # (samples, features), sparse or dense
    weight: Tensor  # (rows, outputs)
    rows: Tensor | slice


class JointFit(NamedTuple):
    """The head's part of a joint fit, and its out-of-fold outputs."""

    weight: Tensor  # (encoder features, outputs)
    bias: Tensor  # (outputs,)
    coefficient: float  # of the tabular ensemble's predictions
    output: Tensor  # (samples, outputs), of the model that is fitted to all samples
    out_of_fold_output: Tensor


def fit_joint_linear(
    linear: SparseLinear,
    dataset: EncodedDataset,
    objective: Objective,
    encoder_features: Sequence[Tensor],
    predictions: Tensor | None,
    offsets: Tensor,
) -> JointFit:
    """Set the weights of `linear`, and return those of the head.

    Args:
        linear: A new model on the CPU.
        dataset: The training samples.
        objective: Provides the loss.
        encoder_features: Each encoder's features: (samples, features).
        predictions: The tabular ensemble's out-of-fold outputs: (samples, outputs).
        offsets: A fixed term of the output: (samples, outputs).
    """
    assert dataset.targets is not None
    targets = torch.from_numpy(dataset.targets[dataset.row_indices])
    head_weight = torch.zeros(sum(features.size(1) for features in encoder_features), objective.output_count)
    head_weights = head_weight.split([features.size(1) for features in encoder_features])
    sparse_blocks, dense_blocks = _build_blocks(linear, dataset, objective.output_count)
    dense_blocks += [FeatureBlock(*pair, slice(None)) for pair in zip(encoder_features, head_weights, strict=True)]
    blocks = [*sparse_blocks, *dense_blocks]

    is_multiclass = objective.target.is_multiclass
    target_matrix = one_hot(targets, objective.output_count) if is_multiclass else targets.view(len(targets), -1)
    other_outputs = [offsets] if predictions is None else [offsets, predictions]
    matrices = [*(block.features for block in blocks), *other_outputs]
    variances, noise_variance = estimate_weight_variances(matrices, target_matrix.float())

    # Scaling each block by its weights' standard deviation makes one penalty correct for all columns.
    sizes = [block.features.size(1) for block in blocks]
    stds = torch.tensor(variances[: len(blocks)]).sqrt()
    scaled = [block.features * std for block, std in zip(blocks, stds, strict=True)]
    sparse = torch.cat([torch.zeros(len(targets), 1).to_sparse(), *scaled[: len(sparse_blocks)]], 1).coalesce()
    dense = torch.cat(scaled[len(sparse_blocks) :], 1)
    dense_means = dense.mean(0)
    dense = torch.cat([dense - dense_means, torch.ones(len(targets), 1)], 1)  # the last column is for the bias
    prediction_means = 0.0 if predictions is None else predictions.mean(0)
    centered_predictions = None if predictions is None else predictions - prediction_means
    design, sample_weights = DesignMatrix(sparse, dense), dataset.get_weight_tensor()
    problem = LinearProblem(design, targets, objective, centered_predictions, offsets, sample_weights)
    squared_norms = torch.cat([sparse.square().sum(0).to_dense(), dense.square().sum(0)])[:, None]
    fit, out_of_fold_output = _solve_with_cross_validation(problem, squared_norms, noise_variance, _get_folds(dataset))

    for block, weight, std in zip(blocks, fit.weight[1:-1].split(sizes), stds, strict=True):
        block.weight[block.rows] = std * weight
    bias = fit.weight[-1] - dense_means @ fit.weight[sparse.size(1) : -1] - fit.coefficient * prediction_means
    return JointFit(head_weight, bias, fit.coefficient, fit.output, out_of_fold_output)


def _build_blocks(
    linear: SparseLinear, dataset: EncodedDataset, output_count: int
) -> tuple[list[FeatureBlock], list[FeatureBlock]]:
    """Return the sparse and the dense blocks of `linear`, and set its IDF."""
    sparse_blocks = []
    if bag := linear.bag:
        occurrences = TermOccurrences(dataset, bag.extract_terms, len(bag.weight), 2 * MAX_TOKENS)  # keeps all samples
        occurrences.drop_rare_terms(MIN_TERM_FREQUENCY, MAX_TERM_WEIGHTS // output_count)
        tfidf, terms, idf = occurrences.compute_tfidf()
        bag.idf[terms, 0] = idf
        is_token = terms < bag.vocabulary_size  # the others are hashed bigrams and stems
        for columns in (mask.nonzero()[:, 0] for mask in (is_token, ~is_token) if mask.any()):
            sparse_blocks.append(FeatureBlock(tfidf.index_select(1, columns).coalesce(), bag.weight, terms[columns]))
    if linear.categories is not None:
        rows = torch.from_numpy(dataset.inputs["codes"][dataset.row_indices]) + linear.offsets  # (samples, columns)
        category_counts = linear.offsets.diff(append=torch.tensor([len(linear.categories)]))
        columns = category_counts.argsort(descending=True, stable=True)
        for block_columns in columns.tensor_split(list(range(1, min(len(columns), MAX_CATEGORY_BLOCKS)))):
            features, block_rows = _encode_one_hot(rows[:, block_columns])
            sparse_blocks.append(FeatureBlock(features, linear.categories, block_rows))
    inputs = {name: array for name, array in dataset.inputs.items() if name != "pixels"}
    batches = [
        (torch.from_numpy(batch.indices), linear.compute_dense_features(batch.inputs))
        for batch in BatchLoader(replace(dataset, inputs=inputs), 1024)
    ]
    order = torch.cat([indices for indices, _ in batches]).argsort()  # the loader sorts by length
    return sparse_blocks, [
        FeatureBlock(torch.cat([features[name] for _, features in batches])[order], getattr(linear, name), slice(None))
        for name in batches[0][1]
    ]


def _encode_one_hot(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return a sparse indicator matrix of `ids`, (samples, columns), and the ID of each of its columns."""
    distinct_ids, columns = ids.unique(return_inverse=True)
    indices = torch.stack([torch.arange(len(ids)).repeat_interleave(ids.size(1)), columns.flatten()])
    shape = len(ids), len(distinct_ids)
    return torch.sparse_coo_tensor(indices, torch.ones(ids.numel()), shape, check_invariants=False), distinct_ids


def _get_folds(dataset: EncodedDataset) -> Tensor:
    """Return each sample's fold. The dataset's own folds, if it has several, keep groups and duplicates together."""
    if dataset.folds is not None:
        folds = torch.from_numpy(dataset.folds[dataset.row_indices]) % FOLD_COUNT
        if len(folds.unique()) > 1:
            return folds
    return torch.arange(len(dataset)) % FOLD_COUNT


def _solve_with_cross_validation(
    problem: LinearProblem, squared_norms: Tensor, noise_variance: float, folds: Tensor
) -> tuple[LinearFit, Tensor]:
    """Return the fit to all samples at the penalty with the lowest out-of-fold loss, and the out-of-fold outputs."""
    objective = problem.objective
    # Relative to the squared error's. Cross-entropy spreads a lower curvature over the outputs.
    curvature = 1.0 if objective.is_regression else 0.5 / objective.output_count

    def solve(step: int, mask: Tensor | float = 1) -> LinearFit:
        penalties = torch.full_like(squared_norms, curvature * noise_variance * PENALTY_STEP**step)
        scales = (2 * (curvature * squared_norms + penalties)).rsqrt()
        penalties[-1] = 0  # the bias
        return problem.solve(penalties, scales, MAX_SOLVER_ITERATIONS, mask, SOLVER_TOLERANCE * len(folds))

    @cache
    def predict_out_of_fold(step: int) -> Tensor:
        output = torch.zeros(len(folds), objective.output_count)
        for fold in folds.unique():
            output[folds == fold] = solve(step, folds != fold).output[folds == fold]
        return output

    def compute_loss(step: int) -> float:
        losses = objective.compute_sample_losses(predict_out_of_fold(step), problem.targets)
        return (losses * problem.sample_weights).mean().item()

    best_step = _find_local_minimum(compute_loss)
    return solve(best_step), predict_out_of_fold(best_step)


def _find_local_minimum(compute_loss: Callable[[int], float]) -> int:
    """Return the integer at which a descent from 0 ends, within MAX_PENALTY_STEPS."""
    step = 0
    for direction in (1, -1):
        while abs(step) < MAX_PENALTY_STEPS and compute_loss(step + direction) < compute_loss(step):
            step += direction
    return step
