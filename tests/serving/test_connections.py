"""Slow and disconnected clients, and the timeouts that bound them."""

import json
import signal
import socket
import threading
from contextlib import suppress

import pytest
from serving.client import get_server_metric, run_server, send_request, wait_until

from zoo.config.overrides import ConfigOverrides
from zoo.serving import Limits, app, server
from zoo.workflows.serve import open_server

BODY = json.dumps({"inputs": ["a film"]}).encode()
HEADERS = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
REQUEST = HEADERS % len(BODY) + BODY
CLIENT_TIMEOUT_SECONDS = 20


@pytest.fixture(scope="module")
def port(review_checkpoint):
    with run_server(review_checkpoint) as port:
        yield port


def open_connection(port, data):
    client = socket.create_connection(("127.0.0.1", port), CLIENT_TIMEOUT_SECONDS)
    client.sendall(data)
    return client


def read_until_closed(client, repeated_data=b""):
    """Return what the server sends until it closes, while sending `repeated_data` every 20 ms."""
    received = bytearray()

    def poll_connection():
        with suppress(BlockingIOError):
            client.send(repeated_data)
            received.extend(chunk := client.recv(2**16))
            return not chunk

    client.setblocking(False)
    with suppress(ConnectionError):
        wait_until(poll_connection, CLIENT_TIMEOUT_SECONDS)
    return bytes(received)


@pytest.mark.parametrize(
    ("initial_data", "repeated_data"),
    [
        (b"", b""),
        (b"GET /health HTTP/1.1\r\nX-Slow: ", b"a"),
        (REQUEST + b"GET /health HTTP/1.1\r\nX-Slow: ", b"a"),
        (REQUEST, b"\r\n"),
        (HEADERS % 10**9, b" "),
    ],
    ids=["no bytes", "slow headers", "second request", "blank lines", "rejected body"],
)
def test_the_header_timeout_closes_the_connection(port, monkeypatch, initial_data, repeated_data):
    monkeypatch.setattr("zoo.serving.server.HEADER_TIMEOUT_SECONDS", 0.2)
    with suppress(ConnectionError), open_connection(port, initial_data) as client:
        read_until_closed(client, repeated_data)


def test_the_header_timeout_does_not_close_running_or_idle_connections(port, gate, monkeypatch):
    gate.clear()
    with open_connection(port, REQUEST) as running, open_connection(port, b"") as idle:
        idle.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        wait_until(lambda: b'"ok"' in idle.recv(2**16))
        wait_until(lambda: get_server_metric(port, "zoo_requests_in_flight") == 1)
        monkeypatch.setattr(server, "HEADER_TIMEOUT_SECONDS", 0.1)
        idle.sendall(REQUEST)
        with open_connection(port, b"") as silent:
            read_until_closed(silent)
        gate.set()
        assert running.recv(12) == idle.recv(12) == b"HTTP/1.1 200"


def test_the_body_timeout_responds_with_408_and_closes(port, monkeypatch):
    monkeypatch.setattr(app, "BODY_TIMEOUT_SECONDS", 0.1)
    with open_connection(port, HEADERS % 1000 + b"{") as client:
        assert read_until_closed(client).startswith(b"HTTP/1.1 408")


def test_a_queued_job_is_dropped_when_its_client_disconnects(port, gate):
    input_count = get_server_metric(port, "zoo_batch_size_sum")
    gate.clear()
    with open_connection(port, REQUEST):
        wait_until(lambda: get_server_metric(port, "zoo_batch_size_sum") == input_count + 1)
        with open_connection(port, REQUEST):
            wait_until(lambda: get_server_metric(port, "zoo_requests_in_flight") == 2)
    wait_until(lambda: get_server_metric(port, "zoo_requests_in_flight") == 0)
    gate.set()
    assert send_request(port, BODY)[0] == 200
    assert get_server_metric(port, "zoo_batch_size_sum") == input_count + 2
    assert get_server_metric(port, 'zoo_requests_total{status="499"}') == 2


def test_the_shutdown_timeout_closes_a_slow_connection(review_checkpoint, monkeypatch, caplog):
    monkeypatch.setattr("zoo.serving.server.SHUTDOWN_TIMEOUT_SECONDS", 0.2)
    server = open_server(ConfigOverrides(), review_checkpoint, "127.0.0.1", 0, None, False, Limits())
    port = server.socket.getsockname()[1]
    (thread := threading.Thread(target=server.run_until_stopped)).start()
    try:
        with open_connection(port, HEADERS % 10**6) as client:
            wait_until(lambda: get_server_metric(port, "zoo_requests_in_flight") == 1)
            server.handle_exit(signal.SIGTERM, None)
            read_until_closed(client, b" ")
            thread.join(CLIENT_TIMEOUT_SECONDS)
            assert not thread.is_alive()
    finally:
        server.should_exit = True
        thread.join()
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
