"""Loading a checkpoint and predicting with it, without Lightning."""

from zoo.inference.collector import OutputCollector, run_batches
from zoo.inference.trained_model import TrainedModel, load

__all__ = ["OutputCollector", "TrainedModel", "load", "run_batches"]
