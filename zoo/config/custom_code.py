"""Importing the networks, losses and metrics that the user's settings name, and keeping a checkpoint's from running."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from zoo.config.classes import find_class
from zoo.config.overrides import ConfigOverrides, Layer, RawArgument, parse_list
from zoo.errors import ZooError
from zoo.models import CustomModel
from zoo.utils.user_code import CODE_SETTINGS, import_code


def import_user_code(overrides: ConfigOverrides) -> ConfigOverrides:
    """Return the user's `overrides`, with objects for the import paths in CODE_SETTINGS."""
    layers = []
    for values, is_explicit in overrides.layers:
        imported = {key: _import_value(key, value) for key, value in values.items() if key.rstrip("+") in CODE_SETTINGS}
        layers.append(Layer(values | imported, is_explicit))
    return replace(overrides, layers=layers)


def select_custom_model(overrides: ConfigOverrides) -> ConfigOverrides:
    """Return `overrides`, with CustomModel in place of a recipe's model and optimizer if `model.network` is set."""
    options = overrides.options
    if options.get("model.network") is None or find_class("model", options.get("model")) is CustomModel:
        return overrides
    layers = [Layer({"model": "CustomModel"}, is_explicit=False)]
    for values, is_explicit in overrides.layers:
        if "ladder" in values and "model" in values:  # a recipe, of which only the data settings apply
            values = {key: value for key, value in values.items() if key.partition(".")[0] == "data"}
        layers.append(Layer(values, is_explicit))
    return replace(overrides, layers=layers, recipe="custom")


def drop_stored_code(hparams: dict[str, Any], user_options: dict[str, Any], is_resuming: bool) -> dict[str, Any]:
    """Return a checkpoint's model options without its custom network, loss and metrics.

    Raises:
        ZooError: If the user has not given one again that is needed. Evaluation needs only the network.
    """
    paths = {
        "network": hparams.get("network"),
        "loss": hparams.get("loss"),
        "metrics": next(_iter_custom_metrics(hparams.get("metrics")), None),
    }
    for name, path in paths.items():
        if path and (is_resuming or name == "network") and f"model.{name}" not in user_options:
            raise ZooError(
                f"This run uses {path}, which zoo does not import from a checkpoint. If you trust it, give "
                f"`model.{name}` again."
            )
    return hparams | {name: None for name, path in paths.items() if path}


def _is_custom_metric(name: str) -> bool:
    return "<" in name or ("." in name and not name.strip().startswith("torchmetrics."))


def _iter_custom_metrics(spec: Any) -> Iterator[str]:
    """Yield the import paths in `spec`, a value of `model.metrics`, that are not torchmetrics' own."""
    if isinstance(spec, str):
        yield from filter(_is_custom_metric, spec.split(","))
    elif isinstance(spec, Mapping | list | tuple):
        items = [item for key, item in spec.items() if key != "init_args"] if isinstance(spec, Mapping) else spec
        for item in items:
            yield from _iter_custom_metrics(item)


def _import_value(key: str, value: Any) -> Any:
    if not key.startswith("model.metrics"):
        return import_code(key, value) if isinstance(value, str) else value
    spec = parse_list("model.metrics", value) if isinstance(value, RawArgument) else value
    return _import_metrics(spec) if next(_iter_custom_metrics(spec), None) else value


def _import_metrics(spec: Any) -> Any:
    if isinstance(spec, str):
        names = [name.strip() for name in spec.split(",")]
        metrics = [import_code("model.metrics", name) if _is_custom_metric(name) else name for name in names]
        return metrics if len(metrics) > 1 else metrics[0]
    if isinstance(spec, Mapping):
        return {key: item if key == "init_args" else _import_metrics(item) for key, item in spec.items()}
    return list(map(_import_metrics, spec)) if isinstance(spec, list | tuple) else spec
