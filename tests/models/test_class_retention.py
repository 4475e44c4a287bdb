"""`init_from` on data that lacks some of the model's classes."""

from pathlib import Path

import numpy as np
import pytest
from helpers import (
    find_latest_file,
    get_scores,
    load_latest_checkpoint,
    make_review_rows,
    run_cli,
    write_csv,
    write_images,
)

from zoo import load
from zoo.models import TabularEnsemble


def make_cluster_rows(seed, count=200):
    rng = np.random.default_rng(seed)
    centers, codes = 1.5 * np.eye(4), rng.integers(4, size=count)
    points = centers[codes] + 0.5 * rng.normal(size=(count, 4))
    return [
        dict(zip("pqrs", point, strict=True)) | {"label": "abcd"[code]}
        for point, code in zip(points, codes, strict=True)
    ]


def make_multilabel_rows(seed, count=200):
    return [row | {"label": f"{row['label']};any"} for row in make_cluster_rows(seed, count)]


@pytest.mark.parametrize(
    ("flags", "make_rows", "absent"),
    [
        ("--config tabular", make_cluster_rows, ("a", "c")),
        ("--model MLP --data TabularDataModule --data.batch_size 32", make_cluster_rows, ("a", "c")),
        ("--config tabular --data.label_separator ';'", make_multilabel_rows, ("a;any",)),
        ("--config bilstm --data.text text", lambda seed: make_review_rows(150, seed), ("bad",)),
    ],
    ids=["ensemble", "mlp", "multilabel", "bilstm"],
)
@pytest.mark.slow
def test_accuracy_on_the_old_test_set_is_retained(flags, make_rows, absent):
    write_csv("old.csv", make_rows(0))
    write_csv("new.csv", [row for row in make_rows(1) if row["label"] not in absent])
    write_csv("test.csv", make_rows(2))
    fit = f"fit {flags} --data.target label --trainer.max_epochs 6"
    run_cli(f"{fit} --data.train old.csv")
    names = load(find_latest_file()).data_spec.target.names
    before = get_scores("--data.test test.csv")
    run_cli(f"{fit} --data.train new.csv --model.init_from {find_latest_file()}")
    run_cli("fit --ckpt_path last.ckpt --trainer.max_epochs 7")
    assert load(find_latest_file()).data_spec.target.names == names
    after = get_scores("--data.test test.csv", checkpoint="last.ckpt")
    assert after["accuracy"] > before["accuracy"] - 0.06 > 0.6


def test_class_list_is_the_union_and_absent_head_rows_do_not_change():
    write_images("old", classes=["b", "c", "d"])
    write_images("new", classes=["a", "c"], seed=1)
    fit = "fit --config tiny_cnn --trainer.max_epochs 1"
    run_cli(f"{fit} --data.train old")
    before = load_latest_checkpoint()["state_dict"]["network.head.weight"]
    run_cli(f"{fit} --data.train new --model.init_from {find_latest_file('last.ckpt')}")
    assert load(find_latest_file()).data_spec.target.names == ["a", "b", "c", "d"]
    after = load_latest_checkpoint()["state_dict"]["network.head.weight"]
    np.testing.assert_allclose(after[[1, 3]], before[[0, 2]], atol=1e-6)


def test_multimodal_model_retains_old_classes_and_adds_a_new_one(encoder_directory, monkeypatch):
    monkeypatch.setattr(TabularEnsemble, "preferred_epochs", 4)  # the length of the tabular stage
    rows = [row | {"size": 3 * (index % 3) + np.sin(index)} for index, row in enumerate(make_review_rows(90))]
    write_csv("old.csv", rows)
    renamed = [row | {"label": row["label"].replace("odd", "new")} for row in rows]
    write_csv("new.csv", [row | {"size": row["size"] + 0.1} for row in renamed])
    fit = f"fit --config multimodal --model.backbone {encoder_directory} --data.text text --data.target label"
    run_cli(f"{fit} --data.train old.csv --trainer.max_epochs 1")
    flags = f"--model.init_from {find_latest_file()} --data.test_fraction 0 --data.val_fraction 0"
    run_cli(f"{fit} --data.train new.csv --trainer.max_epochs 1 {flags}")
    model = load(find_latest_file("last.ckpt"))
    assert model.data_spec.target.names == ["bad", "good", "new", "odd"]
    assert "odd" in {row["prediction"] for row in model.predict(Path("old.csv"))}
