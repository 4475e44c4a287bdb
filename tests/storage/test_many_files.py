"""Data in several files, directories or archives gives the same results as data in one."""

import json
import re
import shutil
import tarfile
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from helpers import (
    TINY_TABLE_COMMAND,
    approx_row,
    find_latest_file,
    get_cli_error,
    get_predictions,
    get_scores,
    load_latest_checkpoint,
    make_churn_rows,
    make_pair_rows,
    make_review_rows,
    read_csv,
    run_cli,
    setup_data_module,
    write_csv,
    write_idx,
    write_images,
)

import zoo
from zoo import ZooError
from zoo.data import ImageFolderDataModule, MNISTDataModule, Seq2SeqDataModule, TabularDataModule, TextDataModule

FIT_COMMAND = f"{TINY_TABLE_COMMAND} --data.target status --trainer.max_epochs 1 --data.train"


@pytest.fixture
def frame():
    """Write one table as whole.csv, and as files of several formats in parts/ and parts.zip. Return it."""
    frame = pd.DataFrame(make_churn_rows(120))
    frame.to_csv("whole.csv", index=False)
    Path("parts").mkdir()
    Path("parts/p0.csv").write_text(frame[:50].to_csv(index=False).replace("\n", ",\n"))
    frame[50:90][frame.columns[::-1]].to_parquet("parts/p1.parquet", index=False)
    frame[:0].to_parquet("parts/p2.parquet", index=False)
    frame[90:].to_json("parts/p3.jsonl", orient="records", lines=True)
    Path("parts/_SUCCESS").touch()
    shutil.make_archive("parts", "zip", ".", "parts")
    return frame


def get_fingerprint(module_class, train, **options):
    return setup_data_module(module_class, train, **options).split.fingerprint


def test_all_path_forms_read_the_same_table(frame):
    files = sorted(Path("parts").glob("p*"))
    names = ("parts", "parts/*", "**/p?.*", files, ",".join(map(str, files)), "parts.zip", "parts.zip/parts/p*")
    fingerprints = {get_fingerprint(TabularDataModule, name, target="status") for name in names}
    assert fingerprints == {get_fingerprint(TabularDataModule, "whole.csv", target="status")}


def test_cli_accepts_shell_expanded_paths(frame):
    run_cli(f"{FIT_COMMAND} parts/p0.csv parts/p1.parquet --data.train+ parts/p3.jsonl")
    assert [Path(path).name for path in load_latest_checkpoint()["datamodule_hyper_parameters"]["train"]] == [
        "p0.csv",
        "p1.parquet",
        "p3.jsonl",
    ]
    assert get_scores()["samples"] == 12
    for row in read_csv("scores/predictions.csv"):
        row_offset = {"parts/p0.csv": -2, "parts/p1.parquet": 49, "parts/p3.jsonl": 89}[row["file"]]
        assert frame.status[row_offset + int(row["line"])] == row["target"]
    expected = list(map(approx_row, get_predictions("whole.csv")))
    assert get_predictions("parts") == get_predictions("parts/p0.csv parts/p1.parquet parts/p3.jsonl") == expected
    assert zoo.predict(find_latest_file(), "parts/p*") == expected
    run_cli(f"fit --config {find_latest_file('config.yaml')}")
    assert len(zoo.compare("runs/*/*/checkpoints/best.ckpt")) == 2
    assert "runs/*/*/checkpoints/best.ckpt" in get_cli_error("test --ckpt_path runs/*/*/checkpoints/best.ckpt")
    for source in ("parts", "parts/*.csv"):
        assert "parts/p0.csv" in get_cli_error(
            f"predict --ckpt_path best.ckpt --input {source} --output parts/p0.csv --overwrite true"
        )


def test_partition_directories_become_columns(frame):
    frame.to_parquet("partitioned", partition_cols=["plan"])
    frame.sort_values("plan", kind="stable").to_csv("sorted.csv", index=False)
    assert get_fingerprint(TabularDataModule, "partitioned", target="status") == get_fingerprint(
        TabularDataModule, "sorted.csv", target="status"
    )


def test_missing_and_inconsistent_files_are_reported(frame):
    assert "parts/*.tsv" in get_cli_error(f"{FIT_COMMAND} parts/*.tsv")
    assert "parts/p9.csv" in get_cli_error(f"{FIT_COMMAND} parts/p0.csv parts/p9.csv")
    assert re.search("parts/p0.csv.*--data.test", get_cli_error(f"{FIT_COMMAND} parts/* --data.test parts/p0.csv"))
    frame[:9].drop(columns="calls").to_csv("parts/p4.csv", index=False)
    assert re.search("parts/p4.csv.*'calls'", get_cli_error(f"{FIT_COMMAND} parts"))
    frame[:3].assign(months=[1, "x", 2]).to_csv("parts/p4.csv", index=False)
    assert "parts/p4.csv, line 3, column 'months'" in get_cli_error(f"{FIT_COMMAND} parts")
    frame[:9].to_csv("parts/p4.csv", index=False, sep=";", decimal=",")
    assert "semicolon" in get_cli_error(f"{FIT_COMMAND} parts")
    Path("both").mkdir()
    frame.to_csv("both/train-0.csv")
    frame.to_csv("both/test-0.csv")
    assert "test, train" in get_cli_error(f"{FIT_COMMAND} both")


def test_images_in_archives_and_in_several_directories():
    write_images("data/train")
    write_images("data/test", 3, seed=1)
    for archive_format in ("zip", "gztar"):
        shutil.make_archive("train", archive_format, "data", "train")
        shutil.make_archive("data", archive_format, ".", "data")
    for name in ("blue", "green", "red"):
        shutil.make_archive(f"shards/{name}", "tar", "data/train", name)
    names = (
        "train.zip",
        "train.tar.gz",
        "data.zip/train",
        "data.tar.gz/data/train",
        "shards",
        "data/train/*",
        "data/train/*/*.png",
    )
    assert {get_fingerprint(ImageFolderDataModule, name) for name in names} == {
        get_fingerprint(ImageFolderDataModule, "data/train")
    }
    assert "tiny_cnn" in run_cli("fit --data.train data.zip/train --data.test data.zip/test --trainer.max_epochs 1")
    assert (
        get_scores()["samples"] == 9
        and read_csv("scores/predictions.csv")[0]["path"] == "data.zip/data/test/blue/00.png"
    )
    expected = get_predictions("data/train")
    assert get_predictions("train.zip") == [
        row | {"path": row["path"].replace("data/", "train.zip/")} for row in expected
    ]
    assert get_predictions("data/train/*/*.png") == expected


def test_webdataset_shards():
    files = sorted(write_images("photos").rglob("*.png"))
    for index, file in enumerate(files):
        (directory := Path(f"shard{index // 20}")).mkdir(exist_ok=True)
        shutil.copyfile(file, directory / f"{index:03}.png")
        (directory / f"{index:03}.cls").write_text(str(100 * (index // 12) ** 2))
        (directory / f"{index:03}.json").write_text(json.dumps({"age": index / 2, "owner": index // 3}))
    for index in range(2):
        shutil.make_archive(f"train-{index:02}", "tar", f"shard{index}")
    data = setup_data_module(ImageFolderDataModule, "train-{00..01}.tar")
    assert data.data_spec.target.names == ["0", "100", "400"]
    assert (
        data.raw_datasets["train"].keys == setup_data_module(ImageFolderDataModule, "photos").raw_datasets["train"].keys
    ).all()
    data = setup_data_module(ImageFolderDataModule, "train-*.tar", target="age", group="owner")
    assert data.raw_datasets["train"].targets.tolist() == [n / 2 for n in range(36)]
    with pytest.raises(ZooError, match=r"train-02\.tar"):
        setup_data_module(ImageFolderDataModule, "train-{00..02}.tar")


def test_image_paths_resolve_relative_to_each_table_file_or_to_an_archive():
    for seed in range(2):
        files = sorted(write_images(f"batch{seed}/photos", 6, seed=seed).rglob("*.png"))
        write_csv(
            f"batch{seed}/labels.csv",
            [{"file": file.relative_to(f"batch{seed}"), "y": file.parent.name} for file in files],
        )
    options = {"image": "file", "target": "y"}
    assert (
        len(set(setup_data_module(ImageFolderDataModule, "batch*/labels.csv", **options).raw_datasets["train"].keys))
        == 36
    )
    shutil.make_archive("photos", "zip", "batch0", "photos")
    shutil.copyfile("batch0/labels.csv", "labels.csv")
    assert get_fingerprint(ImageFolderDataModule, "labels.csv", root="photos.zip", **options) == get_fingerprint(
        ImageFolderDataModule, "batch0/labels.csv", **options
    )


def test_texts_pairs_and_idx_files():
    rows = make_review_rows(60)
    Path("texts").mkdir()
    write_csv("texts/a.csv", rows[:25])
    write_csv("texts/b.csv", rows[25:])
    write_csv("all.csv", rows)
    options = {"text": "text", "target": "label"}
    assert get_fingerprint(TextDataModule, "texts", **options) == get_fingerprint(TextDataModule, "all.csv", **options)
    rows, options = make_pair_rows(60), {"source": "digits", "target": "words"}
    for side in rows[0]:
        for index, shard_rows in enumerate((rows[:25], rows[25:])):
            Path(f"p{index}.{side}").write_text("".join(f"{row[side]}\n" for row in shard_rows))
    fingerprints = {
        get_fingerprint(Seq2SeqDataModule, name, **options) for name in ("p?", "p*.digits", sorted(Path().glob("p?.*")))
    }
    assert fingerprints == {get_fingerprint(Seq2SeqDataModule, write_csv("pairs.csv", rows), **options)}
    shutil.make_archive("idx", "zip", write_idx("idx"))
    (data := MNISTDataModule("idx.zip")).setup("fit")
    assert len(data.datasets["test"]) == 60


def test_truncated_archives_and_path_traversal_are_rejected():
    shutil.make_archive("whole", "tar", write_images("photos"))
    with tarfile.open("whole.tar") as archive:
        between_files = archive.getmembers()[20].offset
    for size in (between_files, between_files + 100, 30_000):
        Path("truncated.tar").write_bytes(Path("whole.tar").read_bytes()[:size])
        assert "truncated.tar" in get_cli_error("fit --data.train truncated.tar")
    with zipfile.ZipFile("bad.zip", "w") as archive:
        archive.writestr("../../../../escaped.txt", "x")
    assert "escaped.txt" in get_cli_error("fit --data.train bad.zip")
    assert not [*Path().rglob("escaped.txt"), *Path("cache").rglob(".seal")]
