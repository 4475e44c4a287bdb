"""The work on a wide table is linear in its number of columns."""

import cProfile
import pstats

import numpy as np
import pandas as pd
import pytest
from helpers import TINY_TABLE_COMMAND, get_predictions, get_scores, run_cli

import zoo
from zoo.networks.tabular.ensemble import TabularEnsembleNetwork
from zoo.preprocessing import Columns, DataSpec, NumericTarget, PredictionOptions
from zoo.preprocessing.explanations import compute_explanations
from zoo.readers import ReadOptions, read_table

PACKAGE_DIRECTORY = zoo.__path__[0]


@pytest.mark.slow
def test_operations_of_fit_test_and_predict_are_linear_in_the_columns(monkeypatch):
    def count_cells(network, numbers, features):
        cell_counts.append(numbers.numel())
        return forward_members(network, numbers, features)

    def count_operations(function, *arguments):
        """Return the numbers of calls to zoo's functions, and of cells that enter the network."""
        cell_counts.clear()
        with cProfile.Profile(builtins=False) as profile:
            function(*arguments)
        calls = pstats.Stats(profile).stats.items()
        return sum(stats[1] for (path, _, _), stats in calls if path.startswith(PACKAGE_DIRECTORY)), sum(cell_counts)

    cell_counts, forward_members = [], TabularEnsembleNetwork.forward_members
    monkeypatch.setattr(TabularEnsembleNetwork, "forward_members", count_cells)
    counts = []
    for width in (330, 660):
        frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, width)).round(2))
        frame.add_prefix("c").assign(y=frame[0] + 0.5 * frame[1]).to_csv("wide.csv", index=False)
        frame[:2].add_prefix("c").to_csv("new.csv", index=False)
        fit = f"{TINY_TABLE_COMMAND} --data.train wide.csv --data.target y --model.members 1"
        counts.append(
            [
                count_operations(run_cli, f"{fit} --trainer.max_epochs 1"),
                count_operations(get_scores),
                count_operations(get_predictions, "new.csv", "--explain true"),
            ]
        )
    assert (np.divide(counts[1], counts[0]) < 2.5).all(), counts


@pytest.mark.parametrize("width", [40, 257, 1100])
def test_explanation_finds_each_rows_largest_effects(width):
    rng = np.random.default_rng(0)
    values = rng.uniform(-1, 1, (30, width)).round(2)
    names = [f"c{index}" for index in range(width)]
    table = read_table(dict(zip(names, values.T, strict=True)), [], ReadOptions())
    columns = Columns.infer(table, dict.fromkeys(names, "number")).fit(table, np.arange(30))
    causes = np.stack([rng.choice(width, 3, replace=False) for _ in range(4)])
    causes[0, 0] = width - 1
    np.put_along_axis(values[:4], causes, [90, -60, 30], 1)
    table = read_table(dict(zip(names, values[:4].T, strict=True)), [], ReadOptions())
    row_counts = []

    def run_model(arrays, rows):
        row_counts.append(len(rows))
        return arrays["numbers"][rows].sum(1, keepdims=True)

    data_spec, arrays = DataSpec(columns, NumericTarget(0, 1, {})), columns.encode(table).arrays
    texts = compute_explanations(data_spec, table, arrays, np.arange(4), PredictionOptions(), run_model)
    explained_names = [[term.split()[0] for term in text.split("; ")] for text in texts]
    assert explained_names == [[names[index] for index in row] for row in causes]
    assert len(row_counts) <= 257
