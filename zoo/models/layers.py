"""The base class and the layers for writing your own network."""

from zoo.networks.base import Dropout, Network, Normalise

__all__ = ["Dropout", "Network", "Normalise"]
