"""Encoders, which add global context to the lowest-resolution level."""

from xraydet.modeling.encoders import aifi, identity, pola_cglu, yolo

__all__ = ["aifi", "identity", "pola_cglu", "yolo"]
