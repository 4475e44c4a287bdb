"""The server's responses to valid and invalid requests."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import (
    RECIPE_NAMES,
    approx_row,
    find_latest_file,
    fit_once,
    fit_table,
    get_cli_error,
    get_predictions,
    read_csv,
    run_cli,
)
from PIL import Image
from serving.client import get_server_metric, post_multipart, read_base64, run_server, send_request, wait_until

from zoo import load

TABLE_FILES = {"tabular": "houses.csv", "multimodal": "listings.csv"}


def drop_key(row, key):
    return {name: value for name, value in row.items() if name != key}


def read_recipe_inputs(name):
    """Return the path of a recipe's training data, and its samples as request inputs."""
    if name in ("bilstm", "text_finetune"):
        return "reviews.csv", [row["text"] for row in read_csv("reviews.csv")]
    if name.startswith("seq2seq"):
        return "pairs.tsv", [line.split("\t")[0] for line in Path("pairs.tsv").read_text().splitlines()[1:]]
    if name in TABLE_FILES:
        rows = read_csv(TABLE_FILES[name])
        return TABLE_FILES[name], [
            row | {"photo": read_base64(row["photo"])} if "photo" in row else row for row in rows
        ]
    return "photos", list(map(read_base64, sorted(Path("photos").rglob("*.png"))))


@pytest.mark.parametrize("model_flags", RECIPE_NAMES, indirect=True)
def test_concurrent_responses_match_predict(model_flags, request):
    fit_once(model_flags)
    source, inputs = read_recipe_inputs(request.node.callspec.params["model_flags"])
    expected = [drop_key(row, "path") for row in get_predictions(source)]
    with run_server() as port, ThreadPoolExecutor(32) as pool:
        responses = list(pool.map(lambda item: send_request(port, {"inputs": [item]}), inputs))
        batch_response = send_request(port, {"inputs": inputs})
        status, embedded = send_request(port, {"inputs": inputs[:2], "embeddings": True})
    assert status == 422 if "seq2seq" in model_flags else len(embedded["predictions"][1]["embedding"]) > 1
    assert responses == [(200, {"predictions": [approx_row(row)]}) for row in expected]
    assert batch_response == (200, {"predictions": list(map(approx_row, expected))})


def send_queued_requests(port, gate, bodies, while_queued=lambda: None):
    """Return the responses to `bodies`, which are all in flight before the predictor runs."""
    gate.clear()
    with ThreadPoolExecutor(len(bodies)) as pool:
        futures = []
        for body in bodies:
            futures.append(pool.submit(send_request, port, body))
            wait_until(lambda: get_server_metric(port, "zoo_requests_in_flight") == len(futures))
        while_queued()
        gate.set()
    return [future.result() for future in futures]


def test_queued_requests_share_a_batch_and_only_the_invalid_one_fails(tabular_flags, gate):
    fit_once(f"{tabular_flags} --data.target band --data.exclude price")
    rows = read_csv("houses.csv")[:9]
    rows[4]["area"], rows[5]["town"] = "large", "Nowhere"
    with run_server() as port:
        responses = send_queued_requests(port, gate, [{"inputs": [row]} for row in rows])
        assert get_server_metric(port, "zoo_batch_size_count") == 2
        assert get_server_metric(port, "zoo_batch_size_sum") == 9
        assert get_server_metric(port, "zoo_errors_total") == 1
        assert get_server_metric(port, "zoo_request_latency_seconds_count") == 8
        assert get_server_metric(port, 'zoo_unusual_inputs_total{column="town",kind="unseen"}') == 1
    status, body = responses.pop(4)
    assert (status, body["field"]) == (422, "inputs[0].area") and "'large'" in body["error"]
    expected = load(find_latest_file()).predict(rows[:4] + rows[5:])
    assert responses == [(200, {"predictions": [approx_row(row)]}) for row in expected]


def test_ambiguous_values_are_parsed_independently_of_other_requests(gate):
    fit_table([{"day": f"2024-01-{i % 28 + 1:02}", "size": i % 50 * 30, "y": "abc"[i % 3]} for i in range(99)])
    cells = [("2024-01-05", 1), ("01/02/2024", 1), ("25/02/2024", "1,5"), ("2024-01-05", "1,200")]
    bodies = [{"inputs": [{"day": day, "size": size}]} for day, size in cells]
    with run_server() as port:
        unbatched = [send_request(port, body) for body in bodies]
        assert send_queued_requests(port, gate, bodies) == unbatched
    assert [status for status, _ in unbatched] == [200, 422, 200, 422]


def test_error_response_names_the_invalid_field(tabular_flags):
    fit_once(f"{tabular_flags} --data.target price --data.batch_size 24")
    row = read_csv("houses.csv")[1]
    cases = [
        (b"{", 400, "body"),
        (b"[" * 100_000, 400, "body"),
        ({"rows": []}, 422, "inputs"),
        ({"inputs": ["houses.csv"]}, 422, "inputs[0]"),
        ({"inputs": [row, drop_key(row, "town")]}, 422, "inputs[1].town"),
        ({"inputs": [row, row | {"area": [1]}]}, 422, "inputs[1].area"),
        ({"inputs": [row, row | {"area": float("inf")}]}, 422, "inputs[1].area"),
        ({"inputs": [row | {"area": 10**400}]}, 422, "inputs[0].area"),
        ({"inputs": [row | {"town": "\ud800"}]}, 422, "inputs[0].town"),
        ({"inputs": [row | {"sold": "soon"}]}, 422, "inputs[0].sold"),
        ({"inputs": [row | {"garden": "maybe"}]}, 422, "inputs[0].garden"),
        ({"inputs": [row], "top_k": 2}, 422, "top_k"),
        ({"inputs": [row], "interval": 0.9999}, 422, "interval"),
        ({"inputs": [row], "explain": "yes"}, 422, "explain"),
        ({"inputs": [row], "output": "out.csv"}, 422, "output"),
        ({"inputs": [row] * 11}, 413, "inputs"),
        (b" " * 300_000, 413, "body"),
        (iter([b" " * 150_000] * 2), 413, "body"),
    ]
    with run_server(inputs=10, megabytes=0.2) as port:
        responses = [send_request(port, body) for body, *_ in cases]
        assert [(status, body["field"]) for status, body in responses] == [case[1:] for case in cases]
        assert send_request(port, {"inputs": []}) == (200, {"predictions": []})
        uppercase_row = {name.upper(): value for name, value in row.items()} | {"ROOMS": None}
        _, body = send_request(port, {"inputs": [uppercase_row], "explain": True}, "/predict?interval=0.9")
    assert body["predictions"] == load(find_latest_file()).predict([uppercase_row], interval=0.9, explain=True)


def test_full_queue_responds_with_503(review_checkpoint, gate):
    overflow_statuses = []
    with run_server(review_checkpoint, queue=3) as port:
        body = {"inputs": ["a film"]}
        responses = send_queued_requests(
            port, gate, [body] * 3, lambda: overflow_statuses.append(send_request(port, body)[0])
        )
        assert overflow_statuses == [503] and {status for status, _ in [*responses, send_request(port, body)]} == {200}


def test_images_are_accepted_as_contents_but_not_as_paths_or_urls(image_flags):
    fit_once(f"--config mlp {image_flags} --trainer.max_epochs 1")
    files = sorted(Path("photos").rglob("*.png"))[::12]
    expected = [approx_row(drop_key(row, "path")) for row in load(find_latest_file()).predict(files)]
    Image.new("1", (2000, 600)).save("wide.png")
    Path("truncated.png").write_bytes(files[0].read_bytes()[:200])
    with run_server(megapixels=1) as port:
        assert post_multipart(port, [("files", file) for file in files]) == (200, {"predictions": expected})
        assert send_request(port, files[0].read_bytes(), Content_Type="image/png")[1]["predictions"] == expected[:1]
        data_url = f"data:image/png;base64,{read_base64(files[0])}"
        assert send_request(port, {"inputs": [data_url]})[1]["predictions"] == expected[:1]
        for invalid in (
            str(files[0].absolute()),
            f"http://127.0.0.1:{port}/a.png",
            read_base64("truncated.png"),
            "",
            5,
        ):
            status, body = send_request(port, {"inputs": [read_base64(files[0]), invalid]})
            assert (status, body["field"]) == (422, "inputs[1]")
        assert send_request(port, {"inputs": [read_base64("wide.png")]})[0] == 413
        assert send_request(port, b"nonsense", Content_Type="multipart/form-data; boundary=x")[0] == 400


def test_multimodal_ensemble_accepts_a_form_with_an_image(multimodal_flags):
    fit_once(f"{multimodal_flags} --data.batch_size 24")
    run_cli("ensemble best.ckpt last.ckpt --output both.ckpt")
    row = read_csv("listings.csv")[0]
    expected = load("both.ckpt").predict([row, row | {"photo": None}])
    with run_server("both.ckpt") as port:
        form_response = post_multipart(port, (row | {"photo": Path(row["photo"])}).items())
        json_response = send_request(port, {"inputs": [row | {"photo": None}]})
        assert send_request(port, {"inputs": [row]})[1]["field"] == "inputs[0].photo"
    assert form_response[1]["predictions"] + json_response[1]["predictions"] == list(map(approx_row, expected))


def test_the_schema_comes_from_the_checkpoint(tabular_flags):
    from openapi_spec_validator import validate

    fit_once(f"{tabular_flags} --data.target band --data.exclude price")
    with run_server() as port:
        document = send_request(port, path="/openapi.json")[1]
        schemas = document["components"]["schemas"]
        example = {name: column["examples"][0] for name, column in schemas["Input"]["properties"].items()}
        (row,) = send_request(port, {"inputs": [example]})[1]["predictions"]
    validate(document)
    kinds = {name: column["x-kind"] for name, column in schemas["Input"]["properties"].items()}
    assert kinds == load(find_latest_file()).data_spec.inputs.kinds
    assert sorted(schemas["Input"]["properties"]["town"]["examples"]) == ["Arles", "Bern", "Cork"]
    outputs = schemas["Prediction"]["properties"]
    assert outputs["prediction"]["enum"] == ["high", "low"] and row.keys() <= outputs.keys()


def test_token_and_host_checks(review_checkpoint):
    body = {"inputs": ["a film"]}
    assert "--token" in get_cli_error(f"serve --ckpt_path {review_checkpoint} --host 0.0.0.0")
    with run_server(review_checkpoint, token="sesame") as port:
        assert {send_request(port, path=path)[0] for path in ("/metrics", "/openapi.json")} == {401}
        tokens = "", "Bearer", "Bearer sesam", "Basic sesame", "Bearer sésame", "Bearer sesame"
        assert [send_request(port, body, Authorization=token)[0] for token in tokens] == [401] * 5 + [200]
        assert "--port" in get_cli_error(f"serve --ckpt_path {review_checkpoint} --port {port}")
    with run_server(review_checkpoint) as port:
        assert [send_request(port, body, Host=host)[0] for host in ("localhost:80", "rebound.example")] == [200, 403]
