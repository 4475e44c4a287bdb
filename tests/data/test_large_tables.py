"""Tables that exceed memory, simulated with a low MAX_IN_MEMORY_BYTES."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from helpers import (
    approx_row,
    find_latest_file,
    get_fit_table_error,
    get_scores,
    make_house_rows,
    read_csv,
    run_cli,
    setup_data_module,
    write_csv,
)

from zoo import load
from zoo.data import TabularDataModule, tabular
from zoo.data.splitting import id_columns, splitters
from zoo.readers import table as tables
from zoo.readers.disk_column import DiskColumn


@pytest.fixture
def limit_memory(monkeypatch):
    def set_limit(size):
        monkeypatch.setattr("zoo.data.caching.large_tables.MAX_IN_MEMORY_BYTES", size)
        monkeypatch.setattr(tables, "CELLS_PER_CHUNK", 900)

    return set_limit


@pytest.mark.parametrize("seed", range(10))
def test_disk_column_take_matches_arrow(seed):
    rng = np.random.default_rng(seed)
    starts = np.unique([0, 200, *rng.integers(200, size=6)])
    expected = pa.array(map(str, range(200)), pa.large_string())
    column = DiskColumn([expected[start:stop] for start, stop in pairwise(starts)], starts, 30)
    for rows in (rng.integers(200, size=120), np.sort(rng.permutation(120)[:50]), rng.integers(50, size=seed)):
        column, expected = column.take(rows), expected.take(rows)
        assert (column.to_arrow() if isinstance(column, DiskColumn) else column) == expected


@pytest.mark.parametrize("options", [{"target": "band", "time": "sold"}, {"target": "price", "group": "zip"}])
def test_spilled_table_is_split_and_encoded_like_an_in_memory_table(options, limit_memory, monkeypatch):
    rows = make_house_rows(3000)
    rows[7]["band"] = rows[7]["price"] = ""
    small = setup_data_module(TabularDataModule, write_csv("t.csv", rows), **options)
    limit_memory(200_000)
    monkeypatch.setattr(id_columns, "ID_SAMPLE_SIZE", 500)
    monkeypatch.setattr(tabular, "LEAKAGE_SAMPLE_SIZE", 500)
    loaded_columns = []  # the length of each, and its second cell to identify it
    to_arrow = DiskColumn.to_arrow

    def record_load(column):
        loaded_columns.append((len(column), column.chunks[0][1].as_py()))
        return to_arrow(column)

    monkeypatch.setattr(DiskColumn, "to_arrow", record_load)
    large = setup_data_module(TabularDataModule, "t.csv", **options)
    columns = large.data_spec.inputs
    assert large.split == small.split and columns.kinds == small.data_spec.inputs.kinds
    assert columns.row_count == len(large.datasets["train"])
    for name, array in columns.encode(small.raw_datasets["train"].table).arrays.items():
        np.testing.assert_array_equal(large.datasets["train"].inputs[name][np.arange(2999)], array)
    in_memory = {cell for count, cell in loaded_columns if count > 1000}
    assert in_memory <= {str(rows[1][options[name]]) for name in options.keys() - {"group"}}


def test_invalid_cell_outside_the_subsample_is_reported(limit_memory):
    limit_memory(20_000)
    rows = make_house_rows(3000)
    rows[2500]["area"] = "large"
    assert "line 2502, column 'area'" in get_fit_table_error(rows, target="price")


@pytest.mark.parametrize(
    "model_flags", ["tabular", "bilstm", "seq2seq", pytest.param("multimodal", marks=pytest.mark.slow)], indirect=True
)
def test_spilled_table_trains_scores_and_resumes(model_flags, limit_memory):
    limit_memory(4000)
    run_cli(f"fit {model_flags} --trainer.max_epochs 1")
    run_cli("fit --ckpt_path last.ckpt --trainer.max_epochs 2")
    assert list(Path("cache").rglob("cells.arrows")) and get_scores()["overlap"] == 0
    source = model_flags.partition("--data.train ")[2].split()[0]
    all_predictions = load(find_latest_file()).predict(Path(source))
    for row in read_csv("scores/predictions.csv"):
        expected = all_predictions[int(row["line"]) - 2]["prediction"]
        assert {"y": type(expected)(row["prediction"])} == approx_row({"y": expected})


def test_split_candidates_are_subsampled_in_whole_groups(monkeypatch):
    monkeypatch.setattr(splitters, "MAX_CANDIDATES", 10_000)
    groups, rows = np.arange(100_000) // 4, np.arange(100_000)
    first, other = (splitters.subsample_candidates(groups, rows, 1000, seed) for seed in (0, 1))
    assert 9000 < len(first) < 11_000 and set(np.unique_counts(groups[first]).counts) == {4}
    assert len(np.intersect1d(first, other)) < 3000
    assert len(splitters.subsample_candidates(rows // 20_000, rows, 1000, 0)) == len(rows)
