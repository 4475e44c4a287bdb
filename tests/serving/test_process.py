"""`zoo serve` as a subprocess: under load, and during a graceful shutdown."""

import json
import re
import signal
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import fit_once, read_csv
from serving.client import get_server_metric, send_request, wait_until


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the server's memory from /proc")
def test_no_valid_request_fails_under_load_or_after_sigterm(tabular_flags):
    fit_once(f"{tabular_flags} --data.target price --data.batch_size 24")
    command = [sys.executable, "-m", "zoo", "serve", "--ckpt_path=best.ckpt", "--port=0", "--max_megabytes=0.5"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stdout if line.startswith("Serving"))
            port = int(re.search(r"127\.0\.0\.1:(\d+)", line)[1])
            row = read_csv("houses.csv")[1]
            valid_body = {"inputs": [row]}
            bodies = [valid_body] * 17 + [b"{", {"inputs": [row | {"area": "x"}]}, b" " * 600_000]
            memory_bytes = []
            with ThreadPoolExecutor(32) as pool:
                for _ in range(4):
                    statuses = Counter(pool.map(lambda body: send_request(port, body)[0], bodies * 30))
                    assert statuses == {200: 510, 400: 30, 422: 30, 413: 30}
                    memory_bytes.append(get_server_metric(port, "process_resident_memory_bytes"))
            assert memory_bytes[-1] - memory_bytes[1] < 20e6  # the last two rounds sent 36 MB

            body = json.dumps(valid_body).encode()
            with socket.create_connection(("127.0.0.1", port)) as slow_client:
                slow_client.sendall(
                    b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
                )
                wait_until(lambda: get_server_metric(port, "zoo_requests_in_flight"))
                server.send_signal(signal.SIGTERM)
                with pytest.raises(ConnectionError):
                    while True:
                        send_request(port, path="/health")
                slow_client.sendall(body)
                response = slow_client.makefile("rb").read()
            assert response.startswith(b"HTTP/1.1 200") and b'"prediction"' in response
            assert (server.wait(60), server.stderr.read()) == (0, "")
        finally:
            server.kill()
