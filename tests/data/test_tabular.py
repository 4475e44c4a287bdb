"""TabularDataModule: column types, targets, splits and leakage warnings."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    find_latest_file,
    get_cli_error,
    get_predictions,
    get_scores,
    load_latest_checkpoint,
    make_house_rows,
    read_csv,
    run_cli,
    write_csv,
)
from sklearn import metrics

import zoo
from zoo.data import TabularDataModule
from zoo.networks.tabular.column_layers import PiecewiseLinearEncoding

PRICE_FLAGS = "--data.target price --data.exclude band"


def setup_table(rows, **options):
    data = TabularDataModule(train=pd.DataFrame(rows), **{"target": "price", "exclude": "band"} | options)
    data.setup("fit")
    return data


@pytest.mark.slow
def test_regression_is_inferred_and_scored_in_target_units(tabular_flags):
    held_out = make_house_rows(50, seed=1)
    write_csv("held_out.csv", held_out)
    output = run_cli(f"fit {tabular_flags} {PRICE_FLAGS} --data.test held_out.csv --trainer.max_epochs 30")
    for line in ("Number +area, rooms", "Category +town, zip", "Boolean +garden", "Date +sold", "Target +a number"):
        assert re.search(line, output)
    assert "id (ID), country (constant), notes (free text)" in output

    rows, scores = get_predictions("held_out.csv", "--carry id,zip"), get_scores()
    assert [(row["id"], row["zip"]) for row in rows] == [(str(row["id"]), row["zip"]) for row in held_out]
    targets_and_predictions = [row["price"] for row in held_out], [row["prediction"] for row in rows]
    assert scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(*targets_and_predictions), rel=1e-5)
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(*targets_and_predictions), rel=1e-5)
    assert scores["r2"] == pytest.approx(metrics.r2_score(*targets_and_predictions), rel=1e-5)
    assert scores["r2"] > 0.7


@pytest.mark.parametrize(("loss", "reference"), [("l1", torch.nn.L1Loss()), ("huber", torch.nn.HuberLoss())])
def test_regression_loss_matches_torch(tabular_flags, loss, reference):
    run_cli(f"fit {tabular_flags} {PRICE_FLAGS} --model.regression_loss {loss}")
    std = load_latest_checkpoint()["zoo"]["description"]["target"]["Number"]["std"]
    errors = [(row["prediction"] - float(row["price"])) / std for row in get_predictions("houses.csv", "--carry price")]
    expected = reference(torch.tensor(errors), torch.zeros(120)).item()
    assert get_scores("--data.test houses.csv")["loss"] == pytest.approx(expected, rel=1e-4)


def test_task_can_be_overridden(tabular_flags):
    assert "6 classes" in run_cli(f"fit {tabular_flags} --data.target rooms")
    output = run_cli(f"fit {tabular_flags} --data.target rooms --data.task regression")
    assert "a number" in output and "14 rows" in output and "line 2, 11" in output


def test_other_csv_dialect_trains_the_same_model(tabular_flags):
    run_cli(f"fit {tabular_flags} {PRICE_FLAGS}")
    expected, rows = load_latest_checkpoint()["state_dict"], get_predictions("houses.csv")
    variant = []
    for index, row in enumerate(make_house_rows()):
        row["area"] = str(row["area"]).replace(".", ",")
        row["sold"] = ".".join(row["sold"].split("-")[::-1])
        row["garden"] = "TRUE" if row["garden"] == "yes" else "FALSE"
        missing_marker = ["NA", "N/A", "null", "?"][index % 4]
        variant.append({name.upper(): f" {value or missing_marker} " for name, value in reversed(row.items())})
    write_csv("variant.csv", variant, delimiter=";")
    assert get_predictions("variant.csv") == rows
    run_cli(f"fit {tabular_flags} {PRICE_FLAGS} --data.train variant.csv")
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected, rtol=0, atol=0)


def test_stored_schema_is_applied_to_new_rows(tabular_flags):
    run_cli(f"fit {tabular_flags} {PRICE_FLAGS}")
    model, row = zoo.load(find_latest_file()), make_house_rows()[1]
    assert model.data_spec.inputs.categories["zip"][0].startswith("0123")

    def predict_price(**changes):
        return model.predict([row | changes])[0]["prediction"]

    assert predict_price() == pytest.approx(get_predictions("houses.csv")[1]["prediction"])
    assert (
        predict_price() == predict_price(id=999, notes="other") == model.predict(pd.DataFrame([row]))[0]["prediction"]
    )
    assert (
        predict_price(town="Oslo")
        == predict_price(town="Rome")
        not in [predict_price(town=town) for town in ("Arles", "Bern", "Cork", "")]
    )
    assert np.isfinite(
        [predict_price(area=None), predict_price(sold=""), predict_price(garden="NA"), predict_price(area=1e20)]
    ).all()
    with pytest.raises(zoo.ZooError, match="column 'area': 'large'"):
        predict_price(area="large")
    with pytest.raises(zoo.ZooError, match="'zip'"):
        model.predict([{name: value for name, value in row.items() if name != "zip"}])


def test_one_non_numeric_cell_does_not_change_the_column_type(tabular_flags):
    rows = make_house_rows()
    rows[40]["area"] = "unknown"
    write_csv("houses.csv", rows)
    assert "houses.csv, line 42, column 'area': 'unknown'" in get_cli_error(f"fit {tabular_flags} {PRICE_FLAGS}")
    assert re.search("Number +area", run_cli(f"fit {tabular_flags} {PRICE_FLAGS} --data.gaps unknown"))
    assert re.search("Category +area", run_cli(f"fit {tabular_flags} {PRICE_FLAGS} --data.types.area category"))


def test_include_exclude_and_types_select_columns():
    assert setup_table(make_house_rows(), include="id,town").data_spec.inputs.kinds == {
        "id": "number",
        "town": "category",
    }
    kinds = setup_table(make_house_rows(), exclude=["band", "AREA"], types={"rooms": "category"}).data_spec.inputs.kinds
    assert "area" not in kinds and kinds["rooms"] == "category"


def test_na_and_none_are_valid_labels_and_categories():
    rows = [{"region": ["NA", "EU", "AS", ""][n % 4], "y": ["NA", "None", "007"][n % 3]} for n in range(60)]
    data_spec = setup_table(rows, target="y", exclude=None, test_fraction=0, val_fraction=0).data_spec
    assert data_spec.target.names == ["007", "NA", "None"]
    assert sorted(data_spec.inputs.categories["region"]) == ["", "AS", "EU", "NA"]


def test_nothing_is_fitted_on_held_out_rows():
    rows = make_house_rows()
    first = setup_table(rows, time="id")
    assert first.split.get_rows("test").tolist() == list(range(108, 120))
    assert first.split.get_rows("val").tolist() == list(range(96, 108))
    for row in rows[96:]:
        row |= {"area": row["area"] * 9, "town": "Oslo", "price": -1, "sold": "1990-01-01"}
    second = setup_table(rows, time="id").data_spec
    # Column formats are inferred from the whole file.
    assert replace(second.inputs, formats=first.data_spec.inputs.formats) == first.data_spec.inputs
    assert second.target == first.data_spec.target


@pytest.mark.parametrize("seed", range(3))
def test_groups_and_times_do_not_overlap_between_splits(seed):
    frame = pd.DataFrame(make_house_rows(seed=seed)).assign(owner=np.random.default_rng(seed).integers(0, 40, 120))
    grouped = setup_table(frame, group="owner", split_seed=seed)
    owners = [set(frame.owner[grouped.split.get_rows(name)]) for name in ("train", "val", "test")]
    assert sum(map(len, owners)) == frame.owner.nunique() and "owner" not in grouped.data_spec.inputs.kinds
    train, val, test = (
        frame.sold[setup_table(frame, time="sold").split.get_rows(name)] for name in ("train", "val", "test")
    )
    assert train.max() < val.min() <= val.max() < test.min()


def test_rows_that_differ_only_in_their_id_stay_in_one_split():
    rows = [row | {"id": index} for index, row in enumerate(make_house_rows(60) * 2)]
    held_out = setup_table(rows).split.get_rows("test")
    assert set(held_out[held_out < 60] + 60) == set(held_out[held_out >= 60])


def test_target_leakage_is_reported(tabular_flags):
    assert re.search("Warning .*'price'", run_cli(f"fit {tabular_flags} --data.target band"))
    assert "Warning" not in run_cli(f"fit {tabular_flags} --data.target band --data.exclude price")
    write_csv(
        "houses.csv",
        [row | {"a": n % 17, "b": n % 13, "sum": n % 17 + n % 13} for n, row in enumerate(make_house_rows())],
    )
    assert re.search("Warning .*'a', 'b'", run_cli(f"fit {tabular_flags} --data.target sum"))


@pytest.mark.slow
def test_multi_label_columns_and_separated_lists_are_equivalent(tabular_flags):
    rows = [row | {"big": int(row["area"] > 120), "swiss": int(row["town"] == "Bern")} for row in make_house_rows()]
    write_csv("houses.csv", [row | {"tags": "; ".join(tag for tag in ("swiss", "big") if row[tag])} for row in rows])
    fit = f"fit {tabular_flags} --data.include area,town --trainer.max_epochs 20"
    run_cli(f"{fit} --data.target big,swiss")
    predicted, scores = get_predictions("houses.csv"), get_scores("--data.test houses.csv")
    true_labels = [[row["big"], row["swiss"]] for row in rows]
    predicted_labels = [[tag in row["prediction"].split(";") for tag in ("big", "swiss")] for row in predicted]
    probabilities = [[row["probability_big"], row["probability_swiss"]] for row in predicted]
    assert scores["micro_f1"] == pytest.approx(metrics.f1_score(true_labels, predicted_labels, average="micro"))
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(true_labels, predicted_labels, average="macro"))
    assert scores["auroc"] == pytest.approx(metrics.roc_auc_score(true_labels, probabilities))
    assert scores["accuracy"] == metrics.accuracy_score(true_labels, predicted_labels) > 0.8
    assert {row["prediction"] for row in get_predictions("houses.csv", "--threshold 0")} == {"big;swiss"}
    run_cli(f"{fit} --data.target tags --data.label_separator ';'")
    assert get_predictions("houses.csv") == predicted


@pytest.mark.parametrize("seed", range(6))
def test_numeric_encoding_is_bounded_and_monotonic(seed):
    rng = np.random.default_rng(seed)
    column = np.sort(rng.choice([0, 1.7e9]) + rng.lognormal(0, 3, 200).round(seed % 3) * (rng.random(200) < 0.6))
    data = setup_table({"x": column, "price": rng.normal(size=200)}, exclude=None)
    numbers = data.data_spec.inputs.encode(data.raw_datasets["train"].table).arrays["numbers"]
    encoded = PiecewiseLinearEncoding(data.data_spec.inputs.edges)(torch.tensor(numbers))
    assert encoded.abs().max() <= 1 and (encoded.diff(dim=0) >= 0).all()
    train_indices = data.split.get_rows("train")
    assert len(encoded[train_indices].unique(dim=0)) == len(np.unique(column[train_indices]))


def test_training_file_encoding_does_not_apply_to_other_files(tabular_flags):
    rows = [row | {"town": row["town"].replace("Bern", "Zürich")} for row in make_house_rows()]
    text = write_csv("new.csv", rows).read_text(encoding="utf-8")
    Path("houses.csv").write_text(text, encoding="cp1252")
    run_cli(f"fit {tabular_flags} {PRICE_FLAGS} --data.encoding cp1252")
    assert get_predictions("new.csv") == get_predictions("houses.csv", "--data.encoding cp1252")
    assert get_scores()["samples"] == 12


def test_carried_formula_is_escaped_in_csv(tabular_flags):
    run_cli(f"fit {tabular_flags} {PRICE_FLAGS}")
    write_csv("new.csv", [make_house_rows()[0] | {"notes": "=SUM(A1)"}])
    run_cli("predict --ckpt_path best.ckpt --input new.csv --carry notes --output out.csv")
    assert read_csv("out.csv")[0]["notes"] == "'=SUM(A1)"
    assert get_predictions("new.csv", "--carry notes")[0]["notes"] == "=SUM(A1)"
    assert "new.csv" in get_cli_error("predict --ckpt_path best.ckpt --input new.csv --output new.csv")


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [
        ("", "--data.target .*id, area"),
        ("--data.target prize", "prize.*price"),
        ("--data.target price --data.exclude arae", "arae.*area"),
        ("--data.target country", "'here'"),
        ("--data.target price --data.balanced true", "--data.balanced"),
        ("--data.target price --model.focal_gamma 2", "--model.focal_gamma"),
        ("--data.target price --model TinyCNN", "TinyCNN.*TabularDataModule"),
    ],
)
def test_invalid_options_are_reported(tabular_flags, flags, pattern):
    assert re.search(pattern, get_cli_error(f"fit {tabular_flags} {flags}"), re.DOTALL)


def test_recipe_learns_the_built_in_sample():
    assert "sample data" in run_cli("fit --config tabular --trainer.max_epochs 5")
    assert get_scores()["accuracy"] > 0.85


def test_spelling_variants_and_a_totals_row_do_not_change_the_encoding(caplog):
    options = {"target": "band", "exclude": "price", "time": "id"}
    rows = make_house_rows()
    clean = setup_table(rows, **options)
    rows[1] |= {name: rows[1][name].upper() + "." for name in ("town", "band", "garden")}
    variant = setup_table([*rows, {"id": "Total", "area": sum(row["area"] for row in rows), "band": "low"}], **options)
    assert variant.data_spec == clean.data_spec
    for actual, expected in zip(
        variant.datasets["train"].inputs.values(), clean.datasets["train"].inputs.values(), strict=True
    ):
        np.testing.assert_array_equal(actual[np.arange(120)], expected[np.arange(120)])
    assert re.search("(?s)Left out: .*row 120.*Spelling", caplog.text)
