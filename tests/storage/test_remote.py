"""Data, checkpoints and outputs at URLs, on servers that these tests start on loopback."""

import io
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pandas as pd
import pytest
import s3fs
import torch
from helpers import (
    TINY_TABLE_COMMAND,
    approx_row,
    find_latest_file,
    get_cli_error,
    get_predictions,
    get_scores,
    load_latest_checkpoint,
    make_churn_rows,
    run_cli,
    write_csv,
    write_images,
)
from moto.server import ThreadedMotoServer

import zoo
from zoo import ZooError
from zoo.data import TabularDataModule
from zoo.storage import remote

FIT_COMMAND = f"{TINY_TABLE_COMMAND} --trainer.logger true --data.target status --trainer.max_epochs 1 --data.train"


@pytest.fixture
def bucket(monkeypatch):
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "s3cret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    filesystem = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    filesystem.mkdir("bucket")
    yield filesystem
    filesystem.rm("bucket", recursive=True)
    server.stop()


@pytest.mark.slow
def test_a_run_trains_from_a_bucket_and_predicts_into_it(bucket):
    frame = pd.DataFrame(make_churn_rows(120))
    frame.to_csv("whole.csv", index=False)
    for start in (0, 60):
        bucket.pipe(f"bucket/sales/{start}.parquet", frame[start : start + 60].to_parquet(index=False))
    assert "2 files" in run_cli(f"{FIT_COMMAND} s3://bucket/sales/*.parquet")
    remote_scores = get_scores()
    run_cli(f"{FIT_COMMAND} whole.csv")
    assert get_scores()["loss"] == remote_scores["loss"] and remote_scores["data"] == "s3://bucket/sales/*.parquet"

    bucket.put(str(find_latest_file()), "bucket/best.ckpt")
    predict = "predict --ckpt_path s3://bucket/best.ckpt --input s3://bucket/sales --output s3://bucket/"
    for _ in range(2):  # zoo may replace its own output
        assert "s3://bucket/out.parquet" in run_cli(f"{predict}out.parquet")
    rows = pd.read_parquet(io.BytesIO(bucket.cat("bucket/out.parquet"))).to_dict("records")
    assert rows == list(map(approx_row, get_predictions("whole.csv")))
    assert zoo.load("s3://bucket/best.ckpt").predict("s3://bucket/sales/0.parquet") == list(map(approx_row, rows[:60]))

    bucket.pipe("bucket/foreign.csv", b"mine")
    assert "--overwrite" in get_cli_error(f"{predict}foreign.csv") and bucket.cat("bucket/foreign.csv") == b"mine"
    assert "s3://bucket/sales/0.parquet" in get_cli_error(f"{predict}sales/0.parquet --overwrite true")
    assert zoo.test(find_latest_file(), output="s3://bucket/scores").folder == "s3://bucket/scores"
    assert len(bucket.ls("bucket/scores")) == 3
    assert "s3://bucket/scores" in get_cli_error("export --ckpt_path best.ckpt --output s3://bucket/scores")
    assert "s3://bucket/nothing.csv" in get_cli_error(f"{FIT_COMMAND} s3://bucket/nothing.csv")

    bucket.pipe("bucket/sales/60.parquet", frame[60:100].to_parquet(index=False))
    run_cli(f"{predict}out.parquet")
    assert len(pd.read_parquet(io.BytesIO(bucket.cat("bucket/out.parquet")))) == 100


def test_class_directories_in_a_bucket(bucket):
    bucket.put(str(write_images("photos", 4)), "bucket/photos", recursive=True)
    run_cli("fit --data.train s3://bucket/photos --trainer.max_epochs 1")
    assert get_predictions("s3://bucket/photos") == [
        row | {"path": f"s3://bucket/{row['path']}"} for row in get_predictions("photos")
    ]


@pytest.fixture
def http_server(monkeypatch):
    """An HTTP server of the working directory, which truncates the next `drop_count` downloads."""

    class FileHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requested_paths.append(self.path)
            self.content = Path(self.path[1:].partition("?")[0]).read_bytes()
            self.send_response(200)
            self.send_header("Content-Length", len(self.content))
            self.send_header("ETag", hash(self.content))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            server.drop_count -= 1
            self.wfile.write(self.content[: len(self.content) // 2 if server.drop_count >= 0 else None])

        def log_message(self, *_):
            pass

    monkeypatch.setattr(remote, "RETRY_DELAYS", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as server:
        server.drop_count, server.requested_paths, server.address = 0, [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        write_csv("t.csv", make_churn_rows(200))
        yield server
        server.shutdown()


def test_a_dropped_connection_is_retried_or_reported_and_leaves_no_partial_file(http_server):
    http_server.drop_count = 3
    assert f"Could not download http://{http_server.address}/t.csv" in get_cli_error(
        f"{FIT_COMMAND} http://{http_server.address}/t.csv"
    )
    assert not list(Path("cache").rglob("*.csv"))
    http_server.drop_count = 2
    run_cli(f"{FIT_COMMAND} http://{http_server.address}/t.csv")
    assert [path.read_bytes() for path in Path("cache").rglob("*.csv")] == [Path("t.csv").read_bytes()]


def test_credentials_are_never_stored(http_server):
    output = run_cli(f"{FIT_COMMAND} http://user:s3cret@{http_server.address}/t.csv?signature=s3cret")
    shutil.copyfile(find_latest_file(), "start.ckpt")
    output += run_cli(
        f"{FIT_COMMAND} t.csv --model.init_from http://user:s3cret@{http_server.address}/start.ckpt?signature=s3cret"
    )
    output += run_cli("test --ckpt_path start.ckpt")
    written = [path for path in Path().rglob("*") if path.is_file()]
    assert "s3cret" not in output and "signature=s3cret" in http_server.requested_paths[0]
    assert not [path for path in written if b"s3cret" in path.read_bytes() or "s3cret" in str(path)]


def test_a_checkpoint_opens_no_url_that_the_user_did_not_name(http_server):
    run_cli(f"{FIT_COMMAND} {(url := f'http://{http_server.address}/t.csv')}")
    http_server.requested_paths.clear()
    original_scores = get_scores()
    run_cli("fit --ckpt_path last.ckpt --trainer.max_epochs 2")
    assert load_latest_checkpoint()["datamodule_hyper_parameters"]["train"] == url
    shutil.rmtree("cache")
    for command in ("test", "validate", "fit --trainer.max_epochs 3", "compare last.ckpt"):
        flag = "" if "compare" in command else "--ckpt_path"
        assert f"--data.train {url}" in get_cli_error(f"{command} {flag} last.ckpt")
    with pytest.raises(ZooError, match=f"data.train={url}"):
        TabularDataModule.load_from_checkpoint(find_latest_file()).setup("fit")
    for name in ([url], f"t.csv,{url}", f"simplecache::{url}", f"file://{url}"):
        checkpoint = load_latest_checkpoint()
        checkpoint["datamodule_hyper_parameters"]["train"] = name
        torch.save(checkpoint, "foreign.ckpt")
        get_cli_error("test --ckpt_path foreign.ckpt")
    assert not http_server.requested_paths
    assert get_scores(f"--data.train {url}")["data_fingerprint"] == original_scores["data_fingerprint"]
