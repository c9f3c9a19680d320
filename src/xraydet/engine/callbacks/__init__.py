"""Everything that happens around the training steps. Importing this registers the optional built-in callbacks.

The other modules of this package import torch, so only `xraydet.engine.build` imports them.
"""

from xraydet.engine.callbacks.base import Callback
from xraydet.engine.callbacks.epoch_checkpoints import EpochCheckpoints

__all__ = ["Callback", "EpochCheckpoints"]
