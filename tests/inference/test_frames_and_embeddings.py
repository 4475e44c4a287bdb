"""Predictions as data frames, and the embedding column."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from helpers import find_latest_file, fit_once, get_cli_error, make_house_rows, run_cli

import zoo

ROWS = [{name: str(value) for name, value in row.items()} for row in make_house_rows(6, seed=1)]


def train_model(flags):
    fit_once(flags)
    return zoo.load(find_latest_file())


@pytest.mark.parametrize("model_flags", ["tabular"], indirect=True)
def test_a_frame_has_the_kind_and_index_of_its_input_and_the_values_of_the_rows(model_flags):
    model, options = train_model(model_flags), {"interval": 0.8, "explain": True, "carry": "id"}
    rows = model.predict(ROWS, **options)
    frame = pd.DataFrame(ROWS, index=list("fedcba"))
    pd.testing.assert_frame_equal(model.predict(frame, as_frame=True, **options), pd.DataFrame(rows, index=frame.index))
    assert model.predict(frame.loc["d"], as_frame=True).index.tolist() == ["d"]
    assert model.predict(pl.LazyFrame(ROWS), as_frame=True, **options).to_dicts() == rows
    table = zoo.predict("best.ckpt", pa.Table.from_pylist(ROWS), as_frame=True, embeddings=True, **options)
    assert table.drop_columns("embedding").to_pylist() == rows


@pytest.mark.parametrize("model_flags", ["tiny_cnn"], indirect=True)
def test_skipped_images_leave_the_index(model_flags):
    model = train_model(model_flags)
    Path("broken.png").write_text("not an image")
    image = str(next(Path().rglob("00.png")))
    paths = pd.Series([image, "broken.png", image], index=[7, 8, 9])
    assert model.predict(paths, as_frame=True, skip_unreadable=True).index.tolist() == [7, 9]


@pytest.mark.parametrize("model_flags", ["tiny_cnn", "vit_finetune", "text_finetune"], indirect=True)
def test_the_head_maps_an_embedding_to_its_prediction(model_flags):
    model = train_model(model_flags)
    inputs = ["a very long and good film", "bad", "a film"] if "text" in model_flags else [*Path().rglob("00.png")]
    rows = model.predict(inputs, embeddings=True)
    with torch.no_grad():
        logits = model.network.head(torch.tensor([row["embedding"] for row in rows]))
        confidences = model.objective.postprocess_output(logits).amax(1)
    assert confidences.tolist() == pytest.approx([row["confidence"] for row in rows], abs=1e-5)


@pytest.mark.parametrize("model_flags", ["tabular"], indirect=True)
def test_embeddings_are_the_same_in_parquet_and_in_threads(model_flags):
    model = train_model(model_flags)
    pd.DataFrame(ROWS).to_csv("new.csv", index=False)
    run_cli("predict --ckpt_path best.ckpt --input new.csv --embeddings true --output vectors.parquet")
    column = pyarrow.parquet.read_table("vectors.parquet")["embedding"]
    assert column.type.value_type == pa.float32()
    with ThreadPoolExecutor(3) as pool:
        vectors = list(pool.map(lambda row: model.predict([row], embeddings=True)[0]["embedding"], ROWS))
    np.testing.assert_allclose(vectors, column.to_pylist(), atol=1e-4)


@pytest.mark.parametrize("model_flags", ["seq2seq"], indirect=True)
def test_a_generative_model_has_no_embedding(model_flags):
    fit_once(model_flags)
    assert "does not apply" in get_cli_error("predict --ckpt_path best.ckpt --input pairs.tsv --embeddings true")
