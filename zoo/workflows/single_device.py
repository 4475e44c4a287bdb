"""The trainer of the commands that cannot run on several processes."""

from zoo.config.resolver import ResolvedConfig
from zoo.errors import ZooError
from zoo.training import Trainer


def build_single_device_trainer(config: ResolvedConfig, command: str) -> Trainer:
    """Return the configured trainer. Raise ZooError, naming `command`, if it would launch other processes."""
    if (trainer := config.build_trainer()).strategy.launcher:
        raise ZooError(f"zoo {command} runs on one device. Remove `trainer.strategy` and `trainer.devices`")
    return trainer
