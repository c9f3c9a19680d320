"""The training loop and its callbacks. Importing this package does not import torch."""

from xraydet.engine.callbacks import Callback
from xraydet.registry import CALLBACKS

__all__ = ["CALLBACKS", "Callback"]
