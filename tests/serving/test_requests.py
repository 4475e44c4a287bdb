"""Form fields, drift counts, typed predictions and ensembles, through the server's API."""

import shutil
from pathlib import Path

import pytest
from helpers import approx_row, find_latest_file, fit_table, run_cli, write_images
from openapi_spec_validator import validate
from serving.client import post_multipart, run_server, send_request

from zoo import load


@pytest.fixture(scope="module")
def review_port(review_checkpoint):
    with run_server(review_checkpoint) as port:
        yield port


@pytest.fixture(scope="module")
def car_port(car_checkpoint):
    with run_server(car_checkpoint) as port:
        yield port


def get_example_row(port):
    schema = send_request(port, path="/openapi.json")[1]["components"]["schemas"]["Input"]
    return {name: column["examples"][0] for name, column in schema["properties"].items()}


def test_a_form_has_one_prediction_per_input_field(review_port, review_checkpoint):
    model = load(review_checkpoint)
    fields = [("id", 7), ("Text", "a film"), ("label", "good"), ("top_k", 2), ("explain", "True")]
    expected = model.predict(["a film"], top_k=2, explain=True)
    assert post_multipart(review_port, fields) == (200, {"predictions": list(map(approx_row, expected))})
    expected = list(map(approx_row, model.predict(["a film", "a book"])))
    assert post_multipart(review_port, [("text", "a film"), ("text", "a book")])[1] == {"predictions": expected}


def test_any_other_form_field_is_named_in_the_error(review_port, car_port):
    Path("notes.txt").write_text("a film")
    text, row = [("text", "a film")], list(get_example_row(car_port).items())
    cases = [
        (review_port, [*text, ("topk", 2)], "topk"),
        (review_port, [*text, ("author", "me")], "author"),
        (review_port, [*text, ("top_k", "many")], "top_k"),
        (review_port, [*text, ("top_k", 1), ("top_k", 2)], "top_k"),
        (review_port, [*text, ("top_k", Path("notes.txt"))], "top_k"),
        (review_port, [("text", Path("notes.txt"))], "text"),
        (car_port, [*row, ("intervall", 0.9)], "intervall"),
        (car_port, [*row, ("TOWN", "Cork")], "TOWN"),
        (car_port, [*row, ("top_k", 2)], "top_k"),
    ]
    responses = [post_multipart(port, fields) for port, fields, _ in cases]
    assert [(status, body.get("field")) for status, body in responses] == [(422, name) for *_, name in cases]
    assert post_multipart(review_port, [("id", 7)])[0] == 400


def test_an_image_form_takes_files_under_any_name_and_options(photo_checkpoint):
    files = sorted(write_images("photos", 1).rglob("*.png"))[:2]
    expected = [row["top_2"] for row in load(photo_checkpoint).predict(files, top_k=2)]
    with run_server(photo_checkpoint) as port:
        fields = [("upload", files[0]), ("photo_id", 7), ("file", files[1]), ("top_k", 2)]
        assert [row["top_2"] for row in post_multipart(port, fields)[1]["predictions"]] == expected
        assert post_multipart(port, [*fields, ("caption", "blue")])[1]["field"] == "caption"


def test_drift_counts_are_returned_on_request(car_port):
    row = get_example_row(car_port)
    inputs = [row | {"town": "Brne"}, row | {"town": "Crok", "mileage": 1e9}, row]
    assert send_request(car_port, {"inputs": inputs})[1].keys() == {"predictions"}
    assert send_request(car_port, {"inputs": inputs, "drift_counts": True})[1]["drift_counts"] == [
        {"column": "mileage", "kind": "beyond_range", "count": 1},
        {"column": "town", "kind": "unseen", "count": 2},
    ]


def test_predictions_and_their_schema_have_the_type_of_the_target(typed_model):
    checkpoint, labels = typed_model
    with run_server(checkpoint) as port:
        document = send_request(port, path="/openapi.json")[1]
        (row,) = send_request(port, {"inputs": [{"size": 3}], "top_k": 2})[1]["predictions"]
    validate(document)
    schema = document["components"]["schemas"]["Prediction"]["properties"]["prediction"]
    assert schema["type"] == {bool: "boolean", int: "integer"}[type(labels[0])]
    assert repr(schema["enum"]) == repr(sorted([row["top_1"], row["top_2"]])) == repr(labels)
    assert repr(row["prediction"]) == repr(row["top_1"]) and schema["title"] == "outcome"


def test_each_member_of_an_ensemble_reads_with_its_own_options():
    rows = [{"size": index % 30 if index % 7 else -999, "y": index % 30} for index in range(90)]
    for name, flags in (("a.ckpt", "--data.gaps=-999"), ("b.ckpt", "")):
        fit_table(rows, f"--data.task regression {flags}", epochs=2)
        shutil.copy(find_latest_file(), name)
    run_cli("ensemble a.ckpt b.ckpt --output both.ckpt")
    inputs = [{"size": -999}]
    members = [load(name).predict(inputs)[0]["prediction"] for name in ("a.ckpt", "b.ckpt")]
    with run_server("both.ckpt") as port:
        (row,) = send_request(port, {"inputs": inputs})[1]["predictions"]
    assert row["prediction"] == pytest.approx(sum(members) / 2, rel=1e-5)
