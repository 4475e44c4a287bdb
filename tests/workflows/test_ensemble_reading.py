"""Each member of an ensemble reads the input as it would alone."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import find_latest_file, get_predictions, get_scores, run_cli, write_images
from serving.client import run_server, send_request

import zoo
from zoo.deploy.runtime.model import ExportedModel
from zoo.preprocessing.features.ensemble import _align_chunks
from zoo.readers import Table

FIT = "fit --config tabular --model.members 2 --model.hidden [8] --trainer.max_epochs 1 --trainer.logger false"


def make_frame(seed=0, row_count=120):
    a, b = np.random.default_rng(seed).normal(size=(2, row_count)).round(2)
    return pd.DataFrame({"a": a, "b": b, "y": (10 * a + 3 * b).round(2)})


def fit_members(*commands):
    """Train each member, write ensemble.ckpt, and return the members' checkpoints."""
    paths = []
    for command in commands:
        run_cli(command)
        paths.append(find_latest_file())
    run_cli(f"ensemble {' '.join(map(str, paths))}")
    return paths


def get_column(rows, name="prediction"):
    return [float(row[name]) for row in rows]


def predict_mean(paths, source, flags="", name="prediction"):
    columns = [get_column(get_predictions(source, flags, path), name) for path in paths]
    return pytest.approx(np.mean(columns, 0).tolist(), abs=1e-3)


def assert_ensemble_predicts(expected, source, name="prediction"):
    assert get_column(get_predictions(source, "", "ensemble.ckpt"), name) == expected
    get_scores(f"--data.test {source}", "ensemble.ckpt")
    if name == "prediction":
        assert pd.read_csv("scores/predictions.csv").prediction.tolist() == expected


@pytest.mark.slow
def test_missing_value_markers_in_predict_test_serve_and_export():
    make_frame().to_csv("train.csv", index=False)
    new = make_frame(1, 10).assign(a=[-999, 0.5] * 5)
    new.to_csv("new.csv", index=False)
    command = f"{FIT} --data.train train.csv --data.target y"
    paths = fit_members(f"{command} --data.gaps -999", command)
    expected = predict_mean(paths, "new.csv")
    assert_ensemble_predicts(expected, "new.csv")
    model = zoo.load("ensemble.ckpt")
    assert get_column(model.predict(new, explain=True)) == expected
    with run_server("ensemble.ckpt") as port:
        _, response = send_request(port, {"inputs": new[["a", "b"]].to_dict("records")})
    assert get_column(response["predictions"]) == expected
    run_cli("export --format pt2 --ckpt_path ensemble.ckpt --output out")
    assert get_column(ExportedModel(Path("out")).predict(new)) == expected
    flags = "--data.gaps 0.5"  # the caller's markers apply to every member, beside its own
    actual = get_column(get_predictions("new.csv", flags, "ensemble.ckpt"))
    assert actual == predict_mean(paths, "new.csv", flags)


def test_column_names_of_a_file_without_a_header():
    make_frame().to_csv("train.csv", index=False, header=False)
    make_frame(1, 10).to_csv("new.csv", index=False, header=False)
    command = f"{FIT} --data.train train.csv --data.target y --data.columns"
    paths = fit_members(f"{command} a,b,y", f"{command} b,other,y")
    assert_ensemble_predicts(predict_mean(paths, "new.csv"), "new.csv")


def test_decimal_marks_and_date_orders():
    for name, seed in (("train.csv", 0), ("new.csv", 1)):
        days, months, digits = np.random.default_rng(seed).integers(1, 10, (3, 120))
        frame = pd.DataFrame({"y": days * 5 + digits * 3 + months + 20})
        frame["date"] = [f"{day}/{month}/{2020 + seed}" for day, month in zip(days, months, strict=True)]
        frame.assign(size=[f"{digit},125" for digit in digits]).to_csv(name, index=False)
    command = f"{FIT} --data.train train.csv --data.target y --data.task regression --data.time none"
    paths = fit_members(
        f"{command} --data.day_first true --data.decimal ,", f"{command} --data.day_first false --data.decimal ."
    )
    assert_ensemble_predicts(predict_mean(paths, "new.csv"), "new.csv")
    held_out = []
    for path in (*paths, "ensemble.ckpt"):
        get_scores("", path)
        held_out.append(pd.read_csv("scores/predictions.csv", index_col="line").prediction)
    expected = ((held_out[0] + held_out[1]) / 2)[held_out[2].index]
    assert held_out[2].tolist() == pytest.approx(expected.tolist(), abs=1e-3)


def test_image_roots():
    for root, seed in (("first", 0), ("second", 1)):
        write_images(root, seed=seed)
    names = [path.relative_to("first").as_posix() for path in sorted(Path("first").rglob("*.png"))]
    frame = pd.DataFrame({"image": names, "label": [name.split("/")[0] for name in names]})
    frame.to_csv("photos.csv", index=False)
    command = (
        "fit --config mlp --data ImageFolderDataModule --data.train photos.csv --data.image image "
        "--data.target label --trainer.max_epochs 1"
    )
    paths = fit_members(f"{command} --data.root first", f"{command} --data.root second --data.image_size 8")
    actual = get_column(get_predictions("photos.csv", "", "ensemble.ckpt"), "probability_red")
    assert actual == predict_mean(paths, "photos.csv", name="probability_red")


def test_chunks_of_different_sizes_are_aligned():
    def make_stream(*sizes):
        for rows in np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]):
            yield Table("input", ["row"], [rows], rows), {"row": rows.tolist()}

    aligned = list(_align_chunks([make_stream(3, 3, 1), make_stream(5, 2)]))
    for first, second in aligned:
        assert first[0].row_numbers.tolist() == second[0].row_numbers.tolist() == first[1]["row"]
    assert [len(first[0]) for first, _ in aligned] == [3, 2, 1, 1]
    with pytest.raises(zoo.ZooError):
        list(_align_chunks([make_stream(3), make_stream(4)]))


@pytest.mark.parametrize("targets", [("y", "b"), ("is_large", "is_even")])
def test_different_target_columns_are_rejected(targets):
    frame = make_frame().assign(is_large=lambda frame: frame.y > 0, is_even=[True, False] * 60)
    frame.to_csv("train.csv", index=False)
    command = f"{FIT} --data.train train.csv --data.include a --data.target"
    with pytest.raises(zoo.ZooError, match=r"data\.target"):
        fit_members(*(f"{command} {target}" for target in targets))
    assert not Path("ensemble.ckpt").exists()
