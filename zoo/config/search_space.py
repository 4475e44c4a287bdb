"""The search space of `zoo tune`: a range or a list of choices for each setting."""

import json
import math
import random
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import yaml
from optuna import Trial
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from zoo.config.classes import get_builtin_options
from zoo.config.overrides import RawArgument
from zoo.errors import ZooError
from zoo.utils.options import UNSEARCHABLE

SEARCH_SYNTAX_HINT = "choices such as [16, 32], or a range such as {low: 0.001, high: 0.1, log: true}"
RANGE_KEYS = ("low", "high", "log", "step")


@dataclass(frozen=True)
class SearchSpace:
    """Optuna distributions by dotted setting name. Choices are JSON strings, because Optuna cannot store lists."""

    distributions: dict[str, BaseDistribution]

    @classmethod
    def from_dict(cls, search: dict[str, Any]) -> Self:
        """Return the space that a config's `search` section defines. A value of None removes a setting."""
        parsed = {name: _parse_search_value(name, value) for name, value in search.items()}
        if not (values := {name: value for name, value in parsed.items() if value is not None}):
            raise ZooError(f"There is nothing to search. Give `search.optimizer.lr` {SEARCH_SYNTAX_HINT}.")
        unsearchable = {*get_builtin_options(UNSEARCHABLE), "trainer.monitor"}
        if invalid := [name for name in values if name.rstrip("+") in unsearchable]:
            raise ZooError(f"`{invalid[0]}` cannot be searched, because it changes what is scored.")
        return cls({name: _build_distribution(name, value) for name, value in values.items()})

    def decode_params(self, params: dict[str, Any]) -> dict[str, Any]:
        """Return a trial's Optuna `params` as setting values."""
        return {name: _decode_param(self.distributions[name], value) for name, value in params.items()}

    def get_choices(self) -> dict[str, list]:
        """Return the decoded choices of each categorical setting."""
        return {
            name: [json.loads(str(choice)) for choice in distribution.choices]
            for name, distribution in self.distributions.items()
            if isinstance(distribution, CategoricalDistribution)
        }

    def to_list(self) -> list[list]:
        """Return each name with its choices or range as JSON data. Trials vary the settings in this order."""
        choices = self.get_choices()
        return [[name, choices.get(name) or _get_range(value)] for name, value in self.distributions.items()]

    def select_varied_options(self, trial_index: int) -> set[str]:
        """Return the settings that a trial resamples: one at a time from trial 1, and after that a random half."""
        names = list(self.distributions)
        if trial_index <= len(names):
            return {names[trial_index - 1]}
        return set(random.Random(trial_index).sample(names, math.ceil(len(names) / 2)))

    def get_first_alternatives(self, recipe_values: dict[str, Any]) -> dict[str, Any]:
        """Return, for each categorical setting, the first encoded choice that differs from the recipe's value."""
        alternatives = {}
        for name, choices in self.get_choices().items():
            encoded, current = list(map(json.dumps, choices)), json.dumps(recipe_values.get(name))
            alternatives[name] = next((choice for choice in encoded if choice != current), encoded[0])
        return alternatives

    def suggest_params(self, trial: Trial, names: Collection[str]) -> dict[str, Any]:
        """Sample the settings `names` for `trial`, and return their values."""
        for name, distribution in self.distributions.items():
            if name not in names:
                continue
            if isinstance(distribution, CategoricalDistribution):
                trial.suggest_categorical(name, distribution.choices)
            else:
                suggest = trial.suggest_int if isinstance(distribution, IntDistribution) else trial.suggest_float
                suggest(name, **_get_range(distribution))
        return self.decode_params(trial.params)


def _get_range(distribution: BaseDistribution) -> dict[str, Any]:
    return {key: getattr(distribution, key) for key in RANGE_KEYS}


def _decode_param(distribution: BaseDistribution, value: Any) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return json.loads(value)
    if isinstance(distribution, FloatDistribution) and distribution.step:
        return float(f"{value:.12g}")  # 0.3, not 0.30000000000000004
    return value


def _parse_search_value(name: str, value: Any) -> Any:
    try:
        return yaml.safe_load(str(value)) if isinstance(value, RawArgument) else value
    except yaml.YAMLError as error:
        raise ZooError(f"`search.{name}` takes {SEARCH_SYNTAX_HINT}.") from error


def _build_distribution(name: str, value: Any) -> BaseDistribution:
    if isinstance(value, Mapping) and (unknown := [key for key in value if key not in RANGE_KEYS]):
        raise ZooError(f"`search.{name}` has the unknown key {unknown[0]!r}. A range takes {', '.join(RANGE_KEYS)}.")
    try:
        if isinstance(value, list | tuple):
            return CategoricalDistribution(list(map(json.dumps, value)))
        return _parse_range(**value)
    except (TypeError, ValueError) as error:
        reason = f" ({error})".replace("`", "") if isinstance(error, ValueError) else ""
        raise ZooError(f"`search.{name}` takes {SEARCH_SYNTAX_HINT}, not {value}{reason}.") from error


def _parse_range(low: Any, high: Any, log: Any = False, step: Any = None) -> BaseDistribution:
    numbers = {"low": low, "high": high} | ({} if step is None else {"step": step})
    floats = {key: float(number) for key, number in numbers.items()}  # YAML reads 1e-3 as text
    if not all(map(math.isfinite, floats.values())):
        raise ValueError("low, high and step must be finite")
    if not isinstance(log, bool):
        raise ValueError("log must be true or false")
    with warnings.catch_warnings(action="ignore"):  # Optuna warns when it lowers `high` to the last whole step
        if all(isinstance(number, Integral) for number in numbers.values()):
            return IntDistribution(log=log, **{key: int(number) for key, number in numbers.items()})
        return FloatDistribution(log=log, **floats)
