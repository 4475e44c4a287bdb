"""The tests and the column rules of drift detection, without a model."""

import numpy as np
import pytest
from scipy import stats

from zoo.evaluation import drift_statistics
from zoo.evaluation.drift_histograms import EmbeddingMoments, Histogram, Signal, compute_bin_edges
from zoo.evaluation.drift_shifts import iter_histogram_shifts, rank_shifts
from zoo.evaluation.sequential_columns import is_sequential


def compare_values(reference_values, new_values):
    signal = Signal("x", "values", reference_values.astype(float))
    reference = Histogram.from_signal(signal)
    shifts = iter_histogram_shifts(signal, reference, reference.to_empty().add_values(new_values), True)
    return rank_shifts(list(shifts), 0.02, 0.1)[0]


def test_the_p_values_and_sizes_match_scipy():
    counts = np.array([[300, 200, 100], [40, 40, 30]])
    assert drift_statistics.compare_categories(counts).p_value == pytest.approx(stats.chi2_contingency(counts).pvalue)
    expected = stats.fisher_exact([[9, 91], [20, 980]], alternative="greater").pvalue
    assert drift_statistics.compare_fractions((20, 9), (1000, 100), True) == pytest.approx((expected, 0.07))
    reference, new = np.random.default_rng(0).normal(size=(2, 50_000))
    assert compare_values(reference, new + 0.5).size == pytest.approx(2 * stats.norm.cdf(0.25) - 1, abs=0.015)


@pytest.mark.parametrize("distribution", [stats.norm(), stats.bernoulli(0.3), stats.poisson(0.1), stats.uniform()])
def test_drift_must_be_both_significant_and_large(distribution):
    reference, new = distribution.rvs((2, 20_000), random_state=0).astype(float)
    assert compare_values(reference, new[:300] + 0.5 * reference.std()).has_drifted
    assert compare_values(reference, new[:500] * 3).has_drifted
    assert not compare_values(reference, new + 0.08 * reference.std()).has_drifted
    assert not compare_values(reference, new[:5]).has_drifted


def test_rare_values_do_not_make_the_p_value_too_small():
    p_value = drift_statistics.compare_ordered_bins(np.array([[2985, 15], [27, 3]])).p_value
    assert p_value > stats.fisher_exact([[3, 27], [15, 2985]]).pvalue


def test_the_embedding_test_is_calibrated_for_correlated_dimensions():
    rng, p_values = np.random.default_rng(0), []
    mixing = rng.normal(size=(64, 64)) / np.arange(1, 65)[:, None]
    for _ in range(200):
        reference, new = rng.normal(size=(2, 50, 64)) @ mixing
        moments = EmbeddingMoments.from_embeddings(reference)
        p_values.append(drift_statistics.compare_means(moments, new.mean(0), new.var(0).sum(), 50).p_value)
    assert 2 <= np.sum(np.array(p_values) < 0.05) <= 18


@pytest.mark.parametrize("row_count", [1, 4, 9, 12, 300])
def test_no_bin_edge_is_a_raw_value_or_isolates_a_row(row_count):
    values = np.random.default_rng(0).lognormal(size=row_count)
    edges = compute_bin_edges(values)
    assert not np.isin(edges, values).any()
    assert np.bincount(np.searchsorted(edges, values)).min() >= min(5, row_count)


def test_only_counters_and_parts_of_dates_are_sequential():
    rng = np.random.default_rng(0)
    days = rng.integers(700, size=500).astype(float)
    sequential = {
        "invoice": 7000 + 3 * days + rng.integers(3, size=500),
        "order_month": days // 30 % 12,
        "year": days // 365,
    }
    sequential |= {"position": np.arange(500) // 3, "ticket_no": rng.permutation(10**5)[:500]}
    ordinary = {"age": np.sort(rng.integers(18, 60, 500)), "income": np.sort(rng.lognormal(10, 1, 500).round())}
    ordinary |= {"visits_last_month": rng.poisson(0.05, 500), "hours_per_week": rng.integers(60, size=500)}
    signals = [Signal(name, "values", values.astype(float)) for name, values in (sequential | ordinary).items()]
    assert [signal.name for signal in signals if is_sequential(signal, [days])] == list(sequential)
