"""Fitting the tree and kernel groups of a tabular ensemble, and estimating how long that takes."""

import time

import torch
from torch import nn

from zoo.batching import Batch
from zoo.models.initialization.boosting import TreeBooster
from zoo.models.initialization.fold_data import FoldData
from zoo.models.initialization.gaussian_process import KernelFitter
from zoo.networks.tabular.ensemble import TabularEnsembleNetwork
from zoo.networks.tabular.prefitted import KernelRegression, ObliviousTrees, PrefittedGroups
from zoo.objectives import Objective

TIMED_STEP_COUNT = 3
ENCODING_BATCH_SIZE = 1024


def build_fold_data(network: TabularEnsembleNetwork, objective: Objective, batch: Batch) -> FoldData:
    """Return the training rows in `batch`, with their folds, or else with new ones for early stopping."""
    numbers, codes, folds = batch.inputs["numbers"], batch.inputs["codes"], batch.folds
    assert batch.targets is not None
    generator = torch.Generator().manual_seed(torch.initial_seed())
    if folds is None or (folds < 0).all():
        folds = torch.randperm(len(numbers), generator=generator) % network.member_count
    chunks = zip(numbers.split(ENCODING_BATCH_SIZE), codes.split(ENCODING_BATCH_SIZE), strict=True)
    dense = torch.cat([network.inputs(*chunk).dense for chunk in chunks])
    is_held_out = network.get_holdout_mask(folds)
    weights = torch.ones(len(numbers)) if batch.weights is None else batch.weights
    return FoldData(numbers, dense, codes, batch.targets, weights, is_held_out, network.link, objective, generator)


def _create_fitter(group: nn.Module, data: FoldData) -> TreeBooster | KernelFitter:
    assert isinstance(group, ObliviousTrees | KernelRegression)
    return TreeBooster(group, data) if isinstance(group, ObliviousTrees) else KernelFitter(group, data)


def fit_prefitted_groups(prefitted: PrefittedGroups, data: FoldData) -> None:
    """Fit each group on the CPU, where the result depends only on the seed."""
    for group in prefitted.groups:
        _create_fitter(group, data).fit_group()


def estimate_fit_seconds(prefitted: PrefittedGroups, data: FoldData) -> float:
    """Return the duration of `fit_prefitted_groups` without early stopping. This overwrites the groups' weights."""
    seconds = 0.0
    for group in prefitted.groups:
        start_time = time.perf_counter()
        fitter = _create_fitter(group, data)
        fitter.run_step(0)  # the warm-up
        step_start_time = time.perf_counter()
        for _ in range(TIMED_STEP_COUNT):
            fitter.run_step(0)
        end_time = time.perf_counter()
        seconds += step_start_time - start_time + fitter.step_count * (end_time - step_start_time) / TIMED_STEP_COUNT
        if isinstance(fitter, KernelFitter):
            fitter.fit_weights(0)
            seconds += len(fitter.member_rows) * (time.perf_counter() - end_time)
    return seconds
