"""Reproducible untrained models for the benchmarks."""

import torch

import xraydet
from xraydet.modeling import DetectionModel

NUM_CLASSES = 5  # as in OPIXray and SIXray


def build_seeded_model(*overrides: str) -> DetectionModel:
    """Seed the global RNG with the config's `seed`, and build the model that the Hydra `overrides` select."""
    config = xraydet.load_config(["data=synthetic", *overrides])
    torch.manual_seed(config.seed)
    return xraydet.build_model(config, num_classes=NUM_CLASSES)
