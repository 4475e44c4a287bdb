"""Compare the throughput and latency of `zoo serve` with FastAPI and LitServe serving the same model."""

import base64
import csv
import json
import os
import re
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from commands import DATA_FLAGS
from harness import ZOO_COMMAND, build_environment, build_script_command, print_header, print_row, time_command

LOAD_TEST_SECONDS = 4
SAMPLE_COUNTS = {"tabular": 10_000, "bilstm": 2_000, "tiny_cnn": 500}
# {} is a placeholder for the port. The better of a competitor's two configurations is reported.
SERVER_COMMANDS = {
    "zoo": [[*ZOO_COMMAND, "serve", "--ckpt_path", "best.ckpt", "--port", "{}"]],
    "FastAPI": [build_script_command("rivals/servers.py", kind, "{}") for kind in ("fastapi", "fastapi_async")],
    "LitServe": [build_script_command("rivals/servers.py", "litserve", "{}", timeout) for timeout in (0.001, 0.005)],
}


def build_request(input_path: Path) -> bytes:
    """Return an HTTP request to predict the single sample in `input_path`, a PNG or CSV file."""
    if input_path.suffix == ".png":
        sample = base64.b64encode(input_path.read_bytes()).decode()
    else:
        (row,) = csv.DictReader(input_path.read_text().splitlines())
        sample = row.get("text") or {
            name: float(value) if name.startswith("x") else value for name, value in row.items()
        }
    body = json.dumps({"inputs": [sample]}).encode()
    headers = "POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


def measure_latencies(port: int, request: bytes, client_count: int, seconds: float) -> list[float]:
    """Return the latency of each request, while each client resends `request` after every response for `seconds`.

    The clients are raw sockets, so that they take little CPU time from the server.
    """
    latencies = []
    send_times = {}  # of the pending requests, by client
    responses = {}
    with selectors.DefaultSelector() as selector, ExitStack() as stack:

        def send_request(client: socket.socket) -> None:
            send_times[client] = time.perf_counter()
            responses[client] = b""
            client.sendall(request)

        for _ in range(client_count):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            selector.register(client, selectors.EVENT_READ)
            send_request(client)
        deadline = time.perf_counter() + seconds
        while send_times:
            for client in (key.fileobj for key, _ in selector.select()):
                chunk = client.recv(2**16)
                responses[client] += chunk
                headers, separator, body = responses[client].partition(b"\r\n\r\n")
                if not chunk or (separator and not headers.startswith(b"HTTP/1.1 200")):
                    raise ConnectionError(responses[client])
                if separator and len(body) == int(re.search(rb"(?i)content-length: (\d+)", headers)[1]):
                    now = time.perf_counter()
                    latencies.append(now - send_times.pop(client))
                    if now < deadline:
                        send_request(client)
    return latencies


@contextmanager
def run_server(command_template: list[str], directory: str, request: bytes) -> Iterator[int]:
    """Start a server on a free port, warm it up with `request`, and yield the port. Kill the server on exit."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [str(port) if argument == "{}" else argument for argument in command_template]
    options = {"cwd": directory, "env": build_environment(directory), "stdout": subprocess.DEVNULL}
    with subprocess.Popen(command, start_new_session=True, **options) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError):
                    measure_latencies(port, request, client_count=32, seconds=1)
                    break
                time.sleep(0.2)
            yield port
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def report_serving() -> None:
    """Print the throughput and latency of each server, and the latency of `predict` without a server."""
    if not find_spec("litserve"):
        print("\nSkipped the `serving` suite. Install the package litserve in zoo's environment.")
        return
    print_header("Model", "Server", "Requests per second, 32 clients", "Median ms, one client")
    for recipe, sample_count in SAMPLE_COUNTS.items():
        with TemporaryDirectory() as directory:
            time_command(build_script_command("generate_data.py", recipe, sample_count), directory)
            fit_arguments = f"fit --config {recipe} {DATA_FLAGS[recipe]} --trainer.max_epochs 1"
            time_command([*ZOO_COMMAND, *fit_arguments.split()], directory)
            single_input = "one.png" if recipe == "tiny_cnn" else "one.csv"
            request = build_request(Path(directory, single_input))
            for server_name, commands in SERVER_COMMANDS.items():
                throughputs, median_latencies = [], []
                for command in commands:
                    with run_server(command, directory, request) as port:
                        latencies = measure_latencies(port, request, client_count=32, seconds=LOAD_TEST_SECONDS)
                        throughputs.append(len(latencies) / LOAD_TEST_SECONDS)
                        median_latencies.append(median(measure_latencies(port, request, client_count=1, seconds=1)))
                cells = f"{max(throughputs):,.0f}", f"{1000 * min(median_latencies):.1f}"
                print_row([f"`{recipe}`", server_name, *cells])
            api_result = time_command(build_script_command("python_api.py", single_input, single_input), directory)
            print_row([f"`{recipe}`", "`predict` in Python", "", f"{1000 * api_result['single_seconds']:.1f}"])
