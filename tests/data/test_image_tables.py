"""Tables with embedded images, and with invalid cells in the image column."""

from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from helpers import (
    find_latest_file,
    get_cli_error,
    get_predictions,
    get_scores,
    run_cli,
    setup_data_module,
    write_csv,
    write_images,
)

from zoo import load
from zoo.config import recipe_selection
from zoo.data import ImageFolderDataModule
from zoo.preprocessing.features.image_lookup import ImageLookup
from zoo.preprocessing.features.mixed import PLACEHOLDER_IMAGE, resolve_image_column
from zoo.readers import ReadOptions, read_table

FIT_COMMAND = "fit --data.target label --trainer.max_epochs 1 --trainer.logger false --data.train"


@pytest.fixture
def paths():
    return sorted(write_images("photos").rglob("*.png"))


def write_parquet(name, paths, cells, **columns):
    labels = [path.parent.name for path in paths]
    pq.write_table(pa.table({**columns, "image": cells, "label": labels}), name)
    return Path(name)


def make_structs(paths):
    return [{"bytes": path.read_bytes(), "path": path.name} for path in paths]


def test_embedded_images_give_the_same_predictions_as_files(paths):
    stale_paths = [f"/elsewhere/{index}.png" for index in range(len(paths))]
    write_parquet("struct.parquet", paths, make_structs(paths), file=stale_paths)
    assert "tiny_cnn" in run_cli(f"{FIT_COMMAND} struct.parquet")
    expected = pytest.approx([row["confidence"] for row in get_predictions("photos")], abs=1e-6)

    write_parquet("binary.parquet", paths, [path.read_bytes() for path in paths])
    write_parquet("paths.parquet", paths, [{"bytes": None, "path": str(path)} for path in paths])
    for name in ("struct.parquet", "binary.parquet", "paths.parquet"):
        assert [row["confidence"] for row in get_predictions(name)] == expected
    model = load(find_latest_file())
    for read_parquet in (pd.read_parquet, pl.read_parquet):
        for name in ("struct.parquet", "binary.parquet"):
            assert [row["confidence"] for row in model.predict(read_parquet(name))] == expected
    assert get_scores()["samples"] == 4
    assert get_scores("--data.test binary.parquet")["loss"] == get_scores("--data.test photos")["loss"]


def test_embedded_images_are_read_from_shards_that_exceed_memory(paths, monkeypatch):
    monkeypatch.setattr("zoo.data.caching.large_tables.MAX_IN_MEMORY_BYTES", 2000)
    Path("shards").mkdir()
    write_parquet("shards/0.parquet", paths[:20], make_structs(paths[:20]))
    named = [{"bytes": None, "path": str(path.absolute())} for path in paths[20:]]
    write_parquet("shards/1.parquet", paths[20:], named)
    from_shards = setup_data_module(ImageFolderDataModule, "shards", image="image", target="label")
    from_files = setup_data_module(ImageFolderDataModule, "photos")
    assert from_shards.split.fingerprint == from_files.split.fingerprint  # of contents and labels


def test_embedded_images_with_other_columns_select_multimodal(paths, monkeypatch):
    monkeypatch.setattr(recipe_selection, "has_weights", lambda name: True)
    cells = [None, *make_structs(paths[1:])]
    path = write_parquet("t.parquet", paths, cells, area=[n % 7 / 2 for n in range(len(paths))])
    config = yaml.safe_load(run_cli(f"{FIT_COMMAND} {path} --print_config"))
    assert config["model"]["class_path"] == "zoo.models.Multimodal"
    images = resolve_image_column(read_table(path, [], ReadOptions()), "image", ImageLookup())["image"]
    assert images[0] is PLACEHOLDER_IMAGE and images[1] == paths[1].read_bytes()


def test_invalid_image_cells_are_reported_by_row(paths):
    rows = [{"image": str(path), "label": path.parent.name} for path in paths]
    for index, cell in {0: "", 3: "n/a", 5: "see notes", 8: "", 20: "photos/gone.png"}.items():
        rows[index]["image"] = cell
    write_csv("t.csv", rows)
    expected_rows = [f"t.csv, line {number}" for number in (2, 5, 7, 10, 22)]
    message = get_cli_error(f"{FIT_COMMAND} t.csv")
    assert all(row in message for row in expected_rows) and "--data.skip_unreadable" in message

    run_cli(f"{FIT_COMMAND} t.csv --data.skip_unreadable true")
    message = get_cli_error("predict --ckpt_path best.ckpt --input t.csv")
    assert all(row in message for row in expected_rows)
    assert len(get_predictions("t.csv", "--skip_unreadable true")) == len(paths) - 5

    cells = [path.read_bytes() for path in paths]
    cells[1], cells[4], cells[6] = None, b"<html>404</html>", cells[6][:80]
    write_parquet("t.parquet", paths, cells)
    for command in (FIT_COMMAND, "predict --ckpt_path best.ckpt --input"):
        message = get_cli_error(f"{command} t.parquet")
        assert all(f"t.parquet, row {number}" in message for number in (2, 5, 7))
