"""A prediction depends only on its own input and the checkpoint."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import (
    approx_row,
    find_latest_file,
    get_predictions,
    make_house_rows,
    make_review_rows,
    run_cli,
    write_images,
)
from PIL import Image

from zoo import load
from zoo.preprocessing.features import images, text
from zoo.readers import table as tables


def make_table_case(rng):
    frame = pd.DataFrame(make_house_rows(90, seed=rng.integers(99))).replace("", None)
    frame["rooms"], frame["sold"] = frame.rooms.astype(float), pd.to_datetime(frame.sold)
    frame["garden"] = frame.garden == "yes"
    frame["tax"] = rng.integers(1000, 9999, 90) / 1000  # the decimal point could be a thousands separator
    frame.loc[0, "tax"] = 0.5
    frame["code"] = rng.choice(["NA", "EU", "AS"], 90)
    return frame, "--config tabular --data.target band --data.exclude price"


def make_text_case(rng):
    frame = pd.DataFrame(make_review_rows(90, seed=rng.integers(99)))
    frame.loc[:6, "text"] = ['say "hi", twice', "two\nlines", "1.500", "Ünseen 漢字", "NA", "a;b\tc", "long " * 99]
    return frame, "--config bilstm --data.text text --data.target label --model.hidden 8 --model.embedding_size 16"


def make_image_case(rng):
    paths = sorted(write_images("photos", 30, seed=rng.integers(99)).rglob("*.png"))
    for path in paths[::3]:  # vary the sizes and bit depths
        Image.open(path).resize(rng.integers(9, 40, 2).tolist()).save(path)
    for path in paths[1::9]:
        Image.fromarray(rng.integers(4096, size=(16, 16), dtype=np.uint16)).save(path)
    frame = pd.DataFrame({"file": map(str, paths), "label": [path.parent.name for path in paths]})
    return frame, "--config tiny_cnn --model.widths [4,8] --data.image file --data.target label"


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("make_case", [make_table_case, make_text_case, make_image_case])
def test_prediction_is_independent_of_file_format_batch_and_chunk(make_case, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    frame, flags = make_case(rng)
    writers = {
        "all.csv": partial(frame.to_csv, index=False),
        "all.xlsx": partial(frame.to_excel, index=False),
        "all.parquet": frame.to_parquet,
        "all.jsonl": partial(frame.to_json, orient="records", lines=True, date_format="iso"),
    }
    for name, write in writers.items():
        write(name)
    run_cli(f"fit {flags} --data.train {rng.choice(list(writers))} --trainer.max_epochs 2")
    model = load(find_latest_file())
    expected = list(map(approx_row, model.predict(frame)))
    assert len({row["confidence"] for row in model.predict(frame)}) > 60

    for name in writers:
        assert get_predictions(name) == expected
    assert model.predict(pl.read_parquet("all.parquet")) == model.predict(frame.to_dict("records")) == expected
    for row_count in (1, 1, 1, 1, 2, 7, 40):
        rows = rng.permutation(90)[:row_count]
        frame.iloc[rows].to_csv("subset.csv", index=False)
        for source in (frame.iloc[rows], Path("subset.csv")):
            assert model.predict(source, batch_size=int(rng.integers(1, 9))) == [expected[row] for row in rows]
    monkeypatch.setattr(tables, "CELLS_PER_CHUNK", int(rng.integers(10, 60)))
    monkeypatch.setattr("zoo.readers.formats.footer.MAX_FOOTER_ROWS", 0)  # footer detection merges small chunks
    monkeypatch.setattr(text, "TEXT_CHUNK_SIZE", 3)
    monkeypatch.setattr(images, "CHUNK_BYTES", 4000)
    for source in (frame, *map(Path, writers)):
        assert model.predict(source) == expected
