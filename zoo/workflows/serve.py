"""`zoo serve`: an HTTP server for a checkpoint."""

import os
from dataclasses import replace
from ipaddress import ip_address
from typing import Any

from zoo.config.overrides import ConfigOverrides
from zoo.errors import ZooError
from zoo.serving import Limits, application
from zoo.serving.server import Server, resolve_address
from zoo.utils.hardware import get_default_device
from zoo.utils.log import log_info
from zoo.workflows.model_loading import list_trainer_settings, load_trained_model

TOKEN_ENV_VAR = "ZOO_TOKEN"


def open_server(
    overrides: ConfigOverrides, ckpt_path: Any, host: str, port: int, token: str | None, no_token: bool, limits: Limits
) -> Server:
    """Return a server whose socket is listening. It handles requests once `run_until_stopped` is called."""
    if no_token and token:
        raise ZooError("`token` and `no_token` are mutually exclusive. Remove one of them.")
    if token == "":
        raise ZooError("`token` must not be empty.")
    token = None if no_token else token or os.environ.get(TOKEN_ENV_VAR) or None
    local_only = not (token or no_token)
    family, address = resolve_address(host, port)
    if local_only and not ip_address(address[0]).is_loopback:
        raise ZooError(
            f"Other machines can reach `host={host}`, so it needs a token. Set {TOKEN_ENV_VAR} or "
            "`token`. If a proxy or firewall protects the port, add `no_token=true`"
        )
    if unsupported := list_trainer_settings(overrides):
        raise ZooError(f"zoo serve runs in float32 on one device, and does not support `{unsupported[0]}`.")
    model, _, _ = load_trained_model(overrides, ckpt_path, get_default_device(), accepts_export=True)
    model = replace(model, read_options=model.read_options.with_overrides(**overrides.get_read_options()))
    server = Server(application(model, token, limits, local_only), family, address)
    log_info("Model", repr(model))
    log_info("Serving", f"{server.url}, with {'a' if token else 'no'} token. Stop with Ctrl-C")
    return server
