"""A test server on a free loopback port, and an HTTP client for it."""

import base64
import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

from helpers import find_latest_file

from zoo.config.overrides import ConfigOverrides
from zoo.serving import Limits
from zoo.workflows.serve import open_server


@contextmanager
def run_server(checkpoint=None, token=None, **limits):
    """Serve `checkpoint`, by default the latest best.ckpt, in a thread, and yield the port."""
    server = open_server(
        ConfigOverrides(), checkpoint or find_latest_file(), "127.0.0.1", 0, token, False, Limits(**limits)
    )
    port = server.socket.getsockname()[1]
    (thread := threading.Thread(target=server.run_until_stopped)).start()
    try:
        assert send_request(port, path="/health") == (200, {"status": "ok"})
        yield port
    finally:
        server.should_exit = True
        thread.join()


def send_request(port, body=None, path="/predict", **headers):
    """Return the response's status and body. A dict `body` is sent as JSON."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, data, headers)
        response = connection.getresponse()
        text = response.read().decode()
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, json.loads(text) if is_json else text


def post_multipart(port, fields, path="/predict"):
    """Post (name, value) pairs as a form, and upload each `Path` as a file."""
    body = b""
    for name, value in fields:
        filename = f'; filename="{value.name}"' if isinstance(value, Path) else ""
        body += f'--boundary\r\nContent-Disposition: form-data; name="{name}"{filename}\r\n\r\n'.encode()
        body += (value.read_bytes() if filename else str(value).encode()) + b"\r\n"
    return send_request(port, body + b"--boundary--\r\n", path, Content_Type="multipart/form-data; boundary=boundary")


def read_base64(path):
    return base64.b64encode(Path(path).read_bytes()).decode()


def wait_until(condition, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"The condition was false for {timeout_seconds} s"
        time.sleep(0.02)


def get_server_metric(port, name):
    lines = send_request(port, path="/metrics")[1].splitlines()
    return float(next(line for line in lines if line.startswith(name)).rpartition(" ")[2])
