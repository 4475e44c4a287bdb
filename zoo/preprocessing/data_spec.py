"""The fitted input feature and target of a model."""

from dataclasses import dataclass
from typing import Any, Self

from zoo.preprocessing.features.base import Feature
from zoo.preprocessing.serialization import Serializable
from zoo.preprocessing.targets.base import Target


@dataclass(frozen=True)
class DataSpec:
    """The fitted input feature and target, from which a model builds its network and decodes its outputs."""

    inputs: Feature
    target: Target

    def to_dict(self) -> dict[str, Any]:
        return {"inputs": self.inputs.to_dict(), "target": self.target.to_dict()}

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        return cls(Serializable.from_dict(state["inputs"]), Serializable.from_dict(state["target"]))
