"""Conversion of features and targets to and from the dicts that checkpoints store."""

from abc import ABC
from dataclasses import dataclass, fields
from typing import Any, ClassVar


@dataclass(frozen=True)
class Serializable:
    """A dataclass of built-in values, which a checkpoint stores as `{type_name: fields}`."""

    REGISTRY: ClassVar[dict[str, type]] = {}  # the concrete subclasses, by `type_name`
    type_name: ClassVar[str]  # part of the checkpoint format: it must not change when a class is renamed

    def __init_subclass__(cls) -> None:
        if "type_name" not in vars(cls):
            if ABC in cls.__bases__:
                return
            if cls.__module__.startswith(f"{__package__}."):
                raise TypeError(f"{cls.__name__} must declare `type_name`.")
            cls.type_name = cls.__name__  # a user's subclass must not replace its parent in the registry
        Serializable.REGISTRY[cls.type_name] = cls

    def to_dict(self) -> dict[str, Any]:
        return {self.type_name: {field.name: getattr(self, field.name) for field in fields(self)}}

    @staticmethod
    def from_dict(state: dict[str, Any]) -> Any:
        ((type_name, values),) = state.items()
        return Serializable.REGISTRY[type_name](**values)
