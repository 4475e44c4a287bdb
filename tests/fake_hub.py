"""A Hugging Face cache and a loopback hub, with tiny random models."""

import hashlib
import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save_file


def cache_repository(name, directory, write_ref=True):
    """Copy `directory` into the hub cache as repository `name`, and return its commit hash."""
    commit = hashlib.sha1(f"{name} {directory}".encode()).hexdigest()
    root = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    shutil.copytree(directory, root / "snapshots" / commit)
    if write_ref:
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs" / "main").write_text(commit)
    return commit


@contextmanager
def serve_repository(directory, monkeypatch):
    """Serve `directory` under every repository name on loopback, and yield its commit hash."""
    commit = "a" * 40

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = Path(directory, self.path.rpartition("/")[2])
            content = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            if not content:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, monkeypatch.context() as patch:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", endpoint)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield commit
        finally:
            server.shutdown()


def clear_cache():
    shutil.rmtree(constants.HF_HUB_CACHE)


def write_timm_repository(directory, architecture, filename="model.safetensors", **model_args):
    """Write config.json and random weights, and return the network."""
    Path(directory).mkdir()
    torch.manual_seed(0)
    network = timm.create_model(architecture, num_classes=5, **model_args).eval()
    metadata = network.pretrained_cfg | {"mean": [0.1, 0.2, 0.3], "std": [0.3, 0.2, 0.4]}
    config = {
        "architecture": architecture,
        "num_classes": 5,
        "model_args": model_args,
        "pretrained_cfg": metadata | {"input_size": [3, 32, 32], "license": "test-license"},
    }
    Path(directory, "config.json").write_text(json.dumps(config))
    save = save_file if filename.endswith(".safetensors") else torch.save
    save(network.state_dict(), Path(directory, filename))
    return network
