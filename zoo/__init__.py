"""A PyTorch Lightning model zoo: train, evaluate and deploy a model on your own files.

Every command of the CLI is a function here. Start with `help(zoo.fit)`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zoo.api.deployment import export, predict, serve
from zoo.api.evaluation import compare, ensemble, runs, test, threshold, validate
from zoo.api.monitoring import DriftResult, drift
from zoo.api.run import Run
from zoo.api.scores import Scores
from zoo.api.training import crossval, fit, lr_find, tune
from zoo.errors import ZooError

if TYPE_CHECKING:
    from zoo import data, models, preprocessing, training
    from zoo.inference import TrainedModel, load

__version__ = "0.5.0"
__all__ = [
    "DriftResult",
    "Run",
    "Scores",
    "TrainedModel",
    "ZooError",
    "compare",
    "crossval",
    "data",
    "drift",
    "ensemble",
    "export",
    "fit",
    "load",
    "lr_find",
    "models",
    "predict",
    "preprocessing",
    "runs",
    "serve",
    "test",
    "threshold",
    "training",
    "tune",
    "validate",
]


def __getattr__(name: str) -> Any:
    """Import the names that need torch on first use: that takes seconds, and `zoo --help` needs none."""
    if name in ("load", "TrainedModel"):
        return getattr(import_module("zoo.inference"), name)
    if name in ("data", "models", "preprocessing", "training"):
        return import_module(f"zoo.{name}")
    raise AttributeError(f"module 'zoo' has no attribute {name!r}")
