"""Data leakage through repeated IDs and near-duplicate images."""

from pathlib import Path

import numpy as np
import pytest
from helpers import (
    fit_table,
    get_cli_error,
    get_fit_table_error,
    get_scores,
    make_review_rows,
    parse_suggested_flags,
    run_cli,
    setup_data_module,
    write_csv,
)
from PIL import Image

from zoo.data import ImageFolderDataModule, TabularDataModule


def make_visit_rows(id_column="patient_id", id_format="P{:03}", count=200, visit_count=10, first_id=0, noise=0.0):
    """Return `visit_count` rows for each of `count` patients, whose label depends only on the patient."""
    rng = np.random.default_rng(first_id)
    labels = rng.integers(2, size=count)
    return [
        {
            id_column: id_format.format(first_id + patient),
            "pulse": round(rng.normal(70, 9), 6),
            "y": labels[patient] ^ (rng.random() < noise),
        }
        for patient in rng.permutation(np.repeat(np.arange(count), visit_count))
    ]


@pytest.mark.parametrize(
    "rows",
    [
        make_visit_rows(),
        make_visit_rows("patient_id", "{}"),
        make_visit_rows("subject", "{}"),
        make_visit_rows("who", visit_count=2),
        make_visit_rows(noise=0.03),
        [row | {"y": 9.5 * row["y"] + int(row["patient_id"][1:]) * 37 % 101} for row in make_visit_rows()],
    ],
    ids=["codes", "numbers", "other_name", "two_rows_each", "noisy", "regression"],
)
def test_id_that_determines_the_target_requires_an_explicit_option(rows):
    name = next(iter(rows[0]))
    assert parse_suggested_flags(get_fit_table_error(rows)) == [f"--data.group {name}", f"--data.types.{name} category"]


def test_grouping_by_the_id_prevents_memorization_and_keeping_it_does_not():
    group_flag, keep_flag = parse_suggested_flags(get_fit_table_error(make_visit_rows()))
    fit_table(None, group_flag, epochs=3)
    assert get_scores()["accuracy"] < 0.8
    fit_table(None, keep_flag, epochs=3)
    assert get_scores()["accuracy"] > 0.9


def test_unpredictive_id_and_predictive_quantity_stay_inputs():
    rows = [row | {"age": 20 + index % 60, "y": index % 60 > 30} for index, row in enumerate(make_visit_rows())]
    kinds = setup_data_module(TabularDataModule, rows, target="y").data_spec.inputs.kinds
    assert kinds == {"age": "number", "patient_id": "category", "pulse": "number"}


def test_id_beside_texts_requires_an_explicit_option(bilstm_flags):
    write_csv("reviews.csv", [row | {"author_id": index % 30} for index, row in enumerate(make_review_rows())])
    suggested = parse_suggested_flags(get_cli_error(f"fit {bilstm_flags}"))
    assert suggested == ["--data.group author_id", "--data.group none"]
    assert all(
        "Done" in run_cli(f"fit {bilstm_flags} {flag} --trainer.max_epochs 1 --trainer.logger false")
        for flag in suggested
    )


def test_groups_shared_with_a_given_test_set_are_overlap():
    write_csv("test.csv", make_visit_rows(count=20, visit_count=3, first_id=190))
    output = fit_table(make_visit_rows(), "--data.group patient_id --data.test test.csv --data.val_fraction 0")
    assert "30 of the 60 test rows" in output
    assert get_scores()["overlap"] == 30 and "accuracy_without_overlap" in get_scores()


def write_jpeg_variants(root, seeds, qualities):
    for seed in seeds:
        rng = np.random.default_rng(seed)
        image = Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8))
        (directory := Path(root, "ab"[seed % 2])).mkdir(parents=True, exist_ok=True)
        for quality in qualities:
            image.resize((quality + 20,) * 2, Image.BICUBIC).save(directory / f"{seed}_{quality}.jpg", quality=quality)


def test_near_duplicate_images_stay_in_one_split():
    write_jpeg_variants("photos", range(40), (50, 75, 95))
    data = setup_data_module(ImageFolderDataModule, "photos")
    paths = data.raw_datasets["train"].paths
    photos = [{path.name.split("_")[0] for path in paths[data.split.get_rows(name)]} for name in data.datasets]
    assert sorted(map(len, photos)) == [4, 4, 32]


def test_near_duplicate_images_are_overlap_without_the_training_data():
    write_jpeg_variants("photos", range(30), [90])
    write_jpeg_variants("test", range(24, 40), [60])
    assert "6 of the 16 test inputs" in run_cli(
        "fit --config mlp --data.train photos --data.test test --data.val_fraction 0 --trainer.max_epochs 1"
    )
    Path("photos").rename("moved")
    assert get_scores()["overlap"] == 6


def test_confidence_intervals_resample_whole_groups():
    fit_table(make_visit_rows(), "--data.group patient_id")
    scores = get_scores()
    # 200 rows would give about ±0.07, but they are of only 20 patients.
    assert scores["samples"] == 200 and scores["accuracy_high"] - scores["accuracy_low"] > 0.2
