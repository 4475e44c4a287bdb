"""A recipe's ladder: the model sizes, or rungs, that a time limit or a GPU selects from."""

from dataclasses import dataclass, field, replace
from typing import Any

import yaml

from zoo.config.classes import find_class
from zoo.config.overrides import Layer, RawArgument
from zoo.config.resolver import ResolvedConfig
from zoo.errors import ZooError

RUNG_EXAMPLE = "{cost: 4, epochs_per_10k: [20, 60], model.width: 192}"


@dataclass(frozen=True)
class Rung:
    """One size of a recipe."""

    cost: float = 1.0  # the approximate CPU time at the fewest epochs, relative to the plain recipe's
    epochs_per_10k: tuple[float, float] | None = None  # the fewest that suffice and the most that help
    min_samples: int = 0  # smaller training sets skip this rung
    gpu: bool = False  # whether a GPU gets this rung without a time limit
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted name


def read_ladder(config: ResolvedConfig) -> list[Rung]:
    """Return the rungs of `config`, smallest first. Without a ladder that applies, the only rung changes nothing."""
    options = config.overrides.options
    if not (entries := options.get("ladder")) or options.get("model.init_from"):  # which fixes the architecture
        return [Rung()]
    recipe_layers = config.overrides.layers[: _find_ladder_layer(config) + 1]
    recipe_model = replace(config.overrides, layers=recipe_layers).options.get("model", options["model"])
    if find_class("model", recipe_model) is not find_class("model", options["model"]):
        return [Rung()]
    try:
        entries = yaml.safe_load(str(entries)) if isinstance(entries, RawArgument) else entries
        return [_parse_rung(entry) for entry in entries]
    except (AttributeError, KeyError, TypeError, ValueError, yaml.YAMLError) as error:
        raise ZooError(f"`ladder` must be a list of rungs such as {RUNG_EXAMPLE}: {error}") from error


def apply_rung(config: ResolvedConfig, settings: dict[str, Any], final_settings: dict | None = None) -> ResolvedConfig:
    """Return `config` with a rung's `settings` between the recipe's and the user's, and `final_settings` last."""
    if not (settings or final_settings):
        return config
    layers = [*config.overrides.layers, Layer(final_settings or {}, is_explicit=False)]
    layers.insert(_find_ladder_layer(config) + 1, Layer(settings, is_explicit=False))
    return config.with_layers(layers)


def get_user_settings(config: ResolvedConfig) -> set[str]:
    """Return the names of the settings that are given as flags or keywords, or in a file after the recipe."""
    ladder_index = _find_ladder_layer(config)
    return {
        name
        for index, layer in enumerate(config.overrides.layers)
        if layer.is_explicit or index > ladder_index
        for name in layer.values
    }


def _find_ladder_layer(config: ResolvedConfig) -> int:
    """Return the index of the last layer that has a ladder, or else of the last layer."""
    layers = config.overrides.layers
    return max((index for index, layer in enumerate(layers) if "ladder" in layer.values), default=len(layers) - 1)


def _parse_rung(entry: dict[str, Any]) -> Rung:
    settings = {name: value for name, value in entry.items() if "." in name}
    fields = {name: value for name, value in entry.items() if name not in settings}
    min_epochs, max_epochs = map(float, fields.pop("epochs_per_10k"))
    rung = Rung(**fields, epochs_per_10k=(min_epochs, max_epochs), settings=settings)
    if not (rung.cost > 0 and 0 < min_epochs <= max_epochs and rung.min_samples >= 0):
        raise ValueError(f"{entry} needs a positive cost and an ascending range of positive epochs_per_10k")
    return rung
