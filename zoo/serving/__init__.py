"""An HTTP server for a trained model."""

from zoo.serving.app import application
from zoo.serving.protocol import Limits

__all__ = ["Limits", "application"]
