"""`zoo drift`, through the CLI and in Python."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    TINY_TABLE_COMMAND,
    find_latest_file,
    fit_once,
    get_cli_error,
    load_latest_checkpoint,
    make_pair_rows,
    make_review_rows,
    run_cli,
    write_csv,
    write_images,
)

import zoo
from zoo.cli import main
from zoo.preprocessing import chunks

TABLE_FLAGS = f"{TINY_TABLE_COMMAND.removeprefix('fit')} --data.train orders.csv --data.target price --model.trees 0 --model.kernel_centers 0"


def make_order_rows(count=600, seed=0, start=0):
    """Return rows with a date, a counter and an ID that grow from `start`, and a target that grows with them."""
    rng, rows = np.random.default_rng(seed), []
    for index in range(start, start + count):
        weight = round(rng.normal(50, 10), 3)
        rows.append(
            {
                "date": str(np.datetime64("2024-01-01") + np.timedelta64(index // 2, "D")),
                "invoice": 9000 + index // 3,
                "customer_id": f"c{index // 4}",
                "weight": weight,
                "distance": round(rng.exponential(30), 3),
                "<i>town</i>": str(rng.choice(["Arles", "Bern", "<script>alert(1)</script>"])),
                "product": f"p{rng.zipf(1.3) % 400}",
                "price": round(weight + index / 20 + rng.normal(), 2),
            }
        )
    return rows


def get_drifted(source, checkpoint="best.ckpt", **options):
    result = zoo.drift(checkpoint, source, quiet=True, **options)
    drifted = [(shift["name"], shift["measure"]) for shift in result["shifts"] if shift["has_drifted"]]
    assert result.has_drifted == bool(drifted)
    return drifted


def get_shifts(source, checkpoint="best.ckpt", **options):
    return zoo.drift(checkpoint, source, quiet=True, **options)["shifts"]


def write_without_reference(path="old.ckpt"):
    checkpoint = load_latest_checkpoint("best.ckpt")
    del checkpoint["zoo"]["drift_reference"]
    torch.save(checkpoint, path)


@pytest.fixture
def later_rows():
    """Train on dated rows, which adds a backtest, and return later rows of the same distribution."""
    write_csv("orders.csv", make_order_rows())
    assert "Backtest" in fit_once(f"{TABLE_FLAGS} --trainer.max_epochs 2")
    return make_order_rows(300, seed=1, start=2000)


def test_the_exit_status_tells_drift_from_later_dates_and_bad_input(later_rows, monkeypatch):
    Path("orders.csv").unlink()
    write_csv("later.csv", later_rows)
    write_csv("shifted.csv", [row | {"weight": row["weight"] + 5} for row in later_rows])
    write_csv("narrow.csv", [{"weight": 1}])
    assert "date, invoice, customer_id" in run_cli("drift --ckpt_path last.ckpt --input later.csv")
    for name, status in [("narrow", 2), ("shifted", 1)]:
        monkeypatch.setattr(sys, "argv", shlex.split(f"zoo drift --ckpt_path best.ckpt --input {name}.csv"))
        with pytest.raises(SystemExit) as exit_request:
            main()
        assert exit_request.value.code == status
    summary = json.loads(find_latest_file("drift.json").read_text())
    assert (summary["has_drifted"], summary["samples"], summary["shifts"][0]["name"]) == (True, 300, "weight")


def test_each_kind_of_change_is_named_first(later_rows):
    changes = {
        ("distance", "values"): lambda row: {"distance": row["distance"] * 1.6},
        ("weight", "missing"): lambda row: {"weight": None} if row["distance"] < 5 else {},
        ("date", "missing"): lambda row: {"date": None} if row["distance"] < 5 else {},
        ("<i>town</i>", "missing"): lambda row: {"<i>town</i>": None} if row["distance"] < 5 else {},
        ("<i>town</i>", "unseen"): lambda row: {"<i>town</i>": "Cork"} if row["distance"] < 5 else {},
        ("<i>town</i>", "values"): lambda row: {"<i>town</i>": "Bern"} if row["distance"] < 20 else {},
    }
    for expected, change in changes.items():
        assert get_drifted([row | change(row) for row in later_rows])[0] == expected
    page = find_latest_file("report.html").read_text("utf-8")
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page and "<i>" not in page
    rescaled = [row | {"weight": row["weight"] * 2} for row in later_rows]
    assert get_drifted(rescaled) == [("weight", "values"), ("prediction", "values")]


def test_chunks_give_the_same_input_shifts(later_rows, monkeypatch):
    expected = [shift for shift in get_shifts(later_rows) if shift["is_input"]]
    monkeypatch.setattr(chunks, "MAX_OUTPUT_CELLS", 70)
    assert [shift for shift in get_shifts(later_rows) if shift["is_input"]] == expected


def test_a_checkpoint_without_a_summary_reads_the_training_data(later_rows):
    write_without_reference()
    checkpoint = torch.load("old.ckpt")
    checkpoint["datamodule_hyper_parameters"]["train"] = str(Path("new.csv").absolute())
    torch.save(checkpoint, "old.ckpt")
    write_csv("new.csv", later_rows)  # it has replaced the training file
    assert "--data.train" in get_cli_error("drift --ckpt_path old.ckpt --input new.csv")
    assert get_shifts("new.csv", "old.ckpt", train="orders.csv") == get_shifts("new.csv")


def test_invalid_options_and_outputs_are_refused(later_rows):
    command = f"drift --ckpt_path best.ckpt --input {write_csv('new.csv', later_rows)}"
    assert "--min_size" in get_cli_error(f"{command} --min_size 2")
    assert "--trainer.devices" in get_cli_error(f"{command} --trainer.devices 2")
    Path("out").mkdir()
    Path("out/drift.json").write_text("mine")
    assert "--overwrite" in get_cli_error(f"{command} --output out")
    assert Path("out/drift.json").read_text() == "mine"


def test_resuming_renews_the_summary_and_an_ensemble_checks_each_member():
    write_csv("orders.csv", make_order_rows())
    run_cli(f"fit {TABLE_FLAGS} --data.time none --trainer.max_epochs 1")
    shutil.copy(find_latest_file("last.ckpt"), "first.ckpt")
    run_cli("fit --ckpt_path last.ckpt --trainer.max_epochs 2")
    rows = make_order_rows(200, seed=1)
    assert (
        get_shifts(rows, "last.ckpt")
        == get_shifts(rows, "last.ckpt", train="orders.csv")
        != get_shifts(rows, "first.ckpt")
    )
    ensemble = zoo.ensemble("first.ckpt", "last.ckpt", quiet=True)
    assert get_drifted(rows, ensemble) == []
    names = [name for name, _ in get_drifted([row | {"weight": 200} for row in rows], ensemble)]
    assert names[0] == "weight" and sorted(names[1:]) == ["prediction of model 1", "prediction of model 2"]


def test_other_words_move_the_embedding_and_no_text_is_stored(bilstm_flags):
    write_csv("reviews.csv", make_review_rows(400))
    run_cli(f"fit {bilstm_flags} --trainer.max_epochs 1")
    assert "film" not in str(load_latest_checkpoint()["zoo"]["drift_reference"])
    texts = [row["text"] for row in make_review_rows(200, seed=1)]
    assert get_drifted(texts) == []
    assert "embedding" in dict(get_drifted([text[::-1] for text in texts]))
    write_csv("new.csv", [{"body": text if index % 4 else "", "id": index} for index, text in enumerate(texts)])
    assert get_drifted(Path("new.csv"), text="body")[0] == ("body", "missing")


def test_cached_image_features_give_the_same_summary_as_the_network(backbone_flags):
    write_images("photos", per_class=40)
    flags = "--data.train photos --data.val_fraction 0.4 --data.test_fraction 0"
    run_cli(f"fit --config vit_finetune {backbone_flags['vit_finetune']} --model.finetune head {flags}")
    assert get_drifted(write_images("same", per_class=20, seed=1)) == []
    stored, recomputed = (
        {shift["name"]: shift["size"] for shift in get_shifts(write_images("red", 60, ["red"], seed=2), **options)}
        for options in ({}, {"train": "photos"})
    )
    assert stored == pytest.approx(recomputed, abs=0.03)
    assert {"embedding", "prediction"} <= dict(get_drifted("red")).keys()


def test_a_generative_model_compares_its_source_texts(seq2seq_flags):
    run_cli(f"fit {seq2seq_flags} --trainer.max_epochs 1 --data.max_length 8")
    sources = [row["digits"] for row in make_pair_rows(100, seed=1)]
    assert get_drifted(sources) == []
    assert list(dict(get_drifted(["7" * len(source) for source in sources]))) == ["embedding"]


@pytest.mark.parametrize("model_flags", ["multimodal", "text_finetune"], indirect=True)
def test_the_summary_of_a_pretrained_encoder_matches_its_training_data(model_flags):
    run_cli(f"fit {model_flags} --trainer.max_epochs 1")
    path = Path(load_latest_checkpoint()["datamodule_hyper_parameters"]["train"])
    stored, recomputed = (
        {shift["name"]: shift["size"] for shift in get_shifts(path, **options)} for options in ({}, {"train": path})
    )
    assert {"text", "embedding", "prediction"} <= stored.keys() and stored == pytest.approx(recomputed, abs=0.03)
