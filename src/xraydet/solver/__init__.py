"""Optimizers, learning rate schedulers, freezing and the EMA. Importing this registers the built-in components."""

from xraydet.registry import OPTIMIZERS, SCHEDULERS
from xraydet.solver.ema import ModelEMA
from xraydet.solver.freezing import freeze_modules
from xraydet.solver.optimizers import build_optimizers
from xraydet.solver.schedulers import WarmupScheduler, build_scheduler

__all__ = [
    "OPTIMIZERS",
    "SCHEDULERS",
    "ModelEMA",
    "WarmupScheduler",
    "build_optimizers",
    "build_scheduler",
    "freeze_modules",
]
