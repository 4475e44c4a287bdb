"""Fitting a bag-of-words model to the training texts, and choosing its weight in the blend with the RNN."""

from itertools import product

import torch
from torch import Tensor

from zoo.batching import Batch, BatchLoader, EncodedDataset
from zoo.inference import run_batches
from zoo.models.initialization.linear_solver import DesignMatrix, LinearProblem
from zoo.models.initialization.tfidf import TermOccurrences
from zoo.networks.bag_of_words import BagOfWords
from zoo.networks.recurrent import RecurrentClassifier
from zoo.objectives.base import BatchOutputs, Objective, to_numpy

MAX_TOKENS = 1_500_000  # larger datasets are subsampled
L2_PENALTY, REGRESSION_L2_PENALTY = 0.01, 0.5  # relative to the loss summed over the samples
MAX_SOLVER_ITERATIONS = 30
BIAS_SCALE = 0.1  # preconditions the bias, whose gradient is much larger than the weights'
MAX_RNN_WEIGHT, FULL_WEIGHT_SAMPLES = 0.2, 1000  # the RNN's default weight grows with the sample count
BLEND_WEIGHTS, LOGIT_SCALES = (0.5, 0.25, 0.0), (0.7, 1.0, 1.4, 2.0)  # the search grid
MAX_BLEND_SAMPLES = 500
MIN_Z_SCORE = 3.0  # of an improvement over the default weight


def fit_bag_of_words(bag: BagOfWords, train: EncodedDataset, objective: Objective) -> None:
    """Set the IDF, the weights and the default blend weight of `bag`."""
    assert train.targets is not None
    bag.blend_weight.fill_(get_default_blend_weight(len(train)))
    occurrences = TermOccurrences(train, bag.extract_terms, len(bag.weight), MAX_TOKENS)
    tfidf, terms, idf = occurrences.compute_tfidf()
    targets = torch.from_numpy(train.targets[occurrences.dataset.row_indices])
    sample_weights = occurrences.dataset.get_weight_tensor()
    bag.weight[terms], bag.bias[:] = _fit_linear_model(tfidf, targets, sample_weights, objective)
    bag.idf[terms, 0] = idf


def get_default_blend_weight(sample_count: int) -> float:
    """Return the default weight of the bag-of-words output. The RNN's output gets the remainder."""
    return 1 - MAX_RNN_WEIGHT * min(1, sample_count / FULL_WEIGHT_SAMPLES)


def _fit_linear_model(
    tfidf: Tensor, targets: Tensor, sample_weights: Tensor, objective: Objective
) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias that minimize the L2-regularized loss."""
    penalty = REGRESSION_L2_PENALTY if objective.is_regression else L2_PENALTY
    if targets.ndim > 1:  # the multi-label loss is a mean over the labels
        penalty /= objective.output_count
    design = DesignMatrix(tfidf, torch.ones(len(targets), 1))
    penalties, scales = torch.full((tfidf.size(1) + 1, 1), penalty), torch.ones(tfidf.size(1) + 1, 1)
    penalties[-1], scales[-1] = 0, BIAS_SCALE
    problem = LinearProblem(design, targets, objective, sample_weights=sample_weights)
    weight = problem.solve(penalties, scales, MAX_SOLVER_ITERATIONS).weight
    return weight[:-1], weight[-1]


def select_blend_weight(
    network: RecurrentClassifier, val: EncodedDataset, objective: Objective, default_weight: float
) -> float:
    """Return `default_weight`, unless a lower weight is significantly better on `val`, as when word order matters."""

    def compute_components(batch: Batch) -> BatchOutputs:
        assert batch.targets is not None
        outputs = network(batch.inputs["tokens"], return_components=True)  # (batch, 2, outputs): RNN, bag of words
        return {"outputs": to_numpy(outputs), "targets": to_numpy(batch.targets)}

    device = next(network.parameters()).device
    val = val.subsample(MAX_BLEND_SAMPLES)
    arrays = run_batches(compute_components, BatchLoader(val, 64), device)
    outputs, targets = (torch.from_numpy(arrays[key]).to(device) for key in ("outputs", "targets"))
    scales = [1.0] if objective.is_regression else LOGIT_SCALES
    losses = {
        (weight, scale): objective.compute_sample_losses(scale * outputs[:, 0].lerp(outputs[:, 1], weight), targets)
        for weight, scale in product((default_weight, *BLEND_WEIGHTS), scales)
    }
    sample_weights = val.get_weight_tensor().to(device)
    losses = {candidate: values * sample_weights for candidate, values in losses.items()}
    ranked = sorted(losses, key=lambda candidate: losses[candidate].mean().item())
    best_default = next(candidate for candidate in ranked if candidate[0] == default_weight)
    gains = losses[best_default] - losses[ranked[0]]
    is_significant = len(gains) > 1 and gains.mean() * len(gains) ** 0.5 > MIN_Z_SCORE * gains.std()
    return ranked[0][0] if is_significant else default_weight
