"""The Trainer that the command line uses, with its run directory, callbacks and strategies."""

from zoo.training.trainer import Trainer

__all__ = ["Trainer"]
