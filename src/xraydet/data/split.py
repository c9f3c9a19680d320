"""One split of a dataset, stored in flat arrays.

One Python object per image would be copied into every data loader worker, because updating a reference count triggers
copy-on-write.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from xraydet.data.directories import get_stem
from xraydet.data.records import Problem
from xraydet.structures import GroundTruth


def compute_rounded_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the areas [N] of xyxy `boxes` [N, 4], without the error of float32 corners: 32 x 32 is exactly 1024."""
    sides = np.subtract(boxes[:, 2:], boxes[:, :2], dtype=np.float64).round(3)
    return sides[:, 0] * sides[:, 1]


class PackedStrings(Sequence[str]):
    """An immutable sequence of strings, stored in one buffer. It supports only non-negative integer indices.

    Args:
        strings: The elements. They must not contain a null character, which is the terminator.
    """

    def __init__(self, strings: Iterable[str]) -> None:
        self._buffer = os.fsencode("\0".join([*strings, ""]))
        terminator_offsets = np.flatnonzero(np.frombuffer(self._buffer, np.uint8) == 0)
        self._offsets = np.append(0, terminator_offsets + 1)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        return os.fsdecode(self._buffer[self._offsets[index] : self._offsets[index + 1] - 1])

    def __iter__(self) -> Iterator[str]:
        return iter(os.fsdecode(self._buffer).split("\0")[:-1])

    def select(self, indices: np.ndarray) -> list[str]:
        """Return the elements at `indices`, several times faster than by indexing each."""
        bounds = zip(self._offsets[indices].data, self._offsets[indices + 1].data, strict=True)
        selected_buffer = bytearray()
        for start, end in bounds:
            selected_buffer += self._buffer[start:end]
        return os.fsdecode(bytes(selected_buffer)).split("\0")[:-1]


class BagGrouping(NamedTuple):
    """The grouping of a split's N images into B bags.

    Attributes:
        bag_indices: int [N], the bag of each image, from 0 to B - 1.
        bag_ids: The id of each bag. For an image without one, its relative path.
        is_incomplete: bool [B], whether a view of the bag is missing from the split.
    """

    bag_indices: np.ndarray
    bag_ids: PackedStrings
    is_incomplete: np.ndarray


@dataclass(frozen=True)
class Split:
    """The N images and M annotations of one split.

    Attributes:
        name: "train", "val" or "test".
        class_names: Class names in label order.
        root_directory: The directory to which `files` are relative.
        files: The path of each image.
        image_sizes: int32 [N, 2], height and width in pixels. Zero for an image that has not been opened.
        has_threat: bool [N], whether the image's bag contains a threat. The other images are benign.
        annotation_offsets: int64 [N + 1]. The annotations of image i are at `offsets[i]:offsets[i + 1]`.
        annotations: The M annotations of all images, concatenated.
        subsets: A bool [N] mask for each evaluation subset.
        views: The grouping of images into bags, or None if each image is a separate bag.
        image_ids: The id of each image, for COCO data. Ids may repeat between annotation files.
        categories: For each image of COCO data, the label of each category id of its annotation file, or None if
            `data.class_map` drops the class. The images of one file share one object.
        problems: The errors and warnings from validating the split.
        class_map: `data.class_map` with normalized keys: the new name of a class, or None if it is dropped. It also
            applies to the classes of a model or a predictions file, through `map_class_indices`.
        repeated_count: The number of annotations that were dropped as exact repeats of another one.
        stated_areas: [M], the area that the label file gives each annotation, or NaN if it gives none.
    """

    name: str
    class_names: Sequence[str]
    root_directory: str
    files: PackedStrings
    image_sizes: np.ndarray
    has_threat: np.ndarray
    annotation_offsets: np.ndarray
    annotations: GroundTruth
    subsets: dict[str, np.ndarray]
    views: BagGrouping | None = None
    image_ids: Sequence[int | str] | None = None
    categories: Sequence[Mapping[int | str, int | None]] | None = None
    problems: Sequence[Problem] = ()
    class_map: Mapping[str, str | None] = field(default_factory=dict)
    repeated_count: int = 0
    stated_areas: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.files)

    def get_image_path(self, index: int) -> str:
        """Return `files[index]` joined to `root_directory`."""
        return os.path.join(self.root_directory, self.files[index])

    def get_ground_truth(self, index: int) -> GroundTruth:
        """Return the annotations of the image at `index`. The arrays are views of `annotations`."""
        rows = slice(self.annotation_offsets[index], self.annotation_offsets[index + 1])
        return GroundTruth(self.annotations.boxes[rows], self.annotations.labels[rows], self.annotations.crowd[rows])

    def get_annotation_image_indices(self) -> np.ndarray:
        """Return int [M], the image index of each annotation."""
        return np.repeat(np.arange(len(self)), np.diff(self.annotation_offsets))

    def compute_annotation_areas(self) -> np.ndarray:
        """Return the area [M] of each object in square pixels: the stated one, or else that of its box."""
        box_areas = compute_rounded_areas(self.annotations.boxes)
        if self.stated_areas is None:
            return box_areas
        return np.where(np.isnan(self.stated_areas), box_areas, self.stated_areas)

    def get_annotated_indices(self) -> np.ndarray:
        """Return the sorted indices of the images that have an annotation other than a crowd region."""
        return np.unique(self.get_annotation_image_indices()[~self.annotations.crowd])

    def get_bag_indices(self) -> np.ndarray:
        """Return int [N], the bag index of each image."""
        return self.views.bag_indices if self.views else np.arange(len(self))

    def count_annotations_per_class(self, image_mask: np.ndarray | None = None) -> dict[str, int]:
        """Return the number of annotations for each class name, excluding crowd regions.

        Args:
            image_mask: bool [N], the images to count in. By default, all.
        """
        is_counted = ~self.annotations.crowd
        if image_mask is not None:
            is_counted &= image_mask[self.get_annotation_image_indices()]
        counts = np.bincount(self.annotations.labels[is_counted], minlength=len(self.class_names))
        return dict(zip(self.class_names, counts.tolist(), strict=True))

    def compute_fingerprint(self) -> str:
        """Return a hex digest of the file stems, their order and their annotations.

        It does not depend on directories, pixel data, or the order and letter case of classes. Boxes are rounded to
        whole pixels.
        """
        stems = "\0".join(map(get_stem, self.files))
        digest = blake2b(stems.encode(errors="replace"), digest_size=8)
        label_names = np.array([name.casefold() for name in self.class_names])[self.annotations.labels]
        for array in (self.annotation_offsets, self.annotations.boxes.round(), self.annotations.crowd, label_names):
            digest.update(array.tobytes())
        return digest.hexdigest()
