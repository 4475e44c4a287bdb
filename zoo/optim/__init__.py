"""Optimizers and learning rate schedules."""

from zoo.optim.factory import ReduceLROnPlateau
from zoo.optim.muon import MuonAdamW

__all__ = ["MuonAdamW", "ReduceLROnPlateau"]
