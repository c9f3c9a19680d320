"""Datasets, image I/O and training batches, and the types that a custom reader or transform needs.

Importing this package registers the built-in readers and transforms.
"""

from xraydet.data import datasets, transforms
from xraydet.data.dataset import DatasetIndex
from xraydet.data.records import Item, Listing, Problem, Record
from xraydet.data.split import Split
from xraydet.registry import DATASETS, TRANSFORMS
from xraydet.structures import Sample

__all__ = [
    "DATASETS",
    "TRANSFORMS",
    "DatasetIndex",
    "Item",
    "Listing",
    "Problem",
    "Record",
    "Sample",
    "Split",
    "datasets",
    "transforms",
]
