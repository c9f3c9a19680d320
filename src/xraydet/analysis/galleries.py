"""Image grids of selected images of a split, with the ground truth in green and detections in other colors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from xraydet.data import Split
from xraydet.data.images import read_image, write_image
from xraydet.drawing import draw_detections, draw_ground_truth, make_image_grid
from xraydet.errors import FileError
from xraydet.evaluation.matching import FALSE_POSITIVE, Matches
from xraydet.fonts import format_class_names
from xraydet.structures import Detections

MAX_IMAGES = 12
MAX_DETECTIONS_PER_IMAGE = 10


@dataclass(frozen=True)
class Gallery:
    """A writer of image grids for one split.

    Attributes:
        split: The images and their ground truth.
        white_level: The 16-bit value that maps to 255, or None to estimate it.
        detections: The detections of each image, or None to draw the ground truth only.
        threshold: The lowest score that is drawn.
    """

    split: Split
    white_level: int | None
    detections: Sequence[Detections] | None = None
    threshold: float = 0.0

    def write_grid(self, path: Path, captions: Mapping[int, str]) -> None:
        """Write a grid of the first MAX_IMAGES images in `captions`, or no file if none of them is readable.

        Args:
            path: The image file to write.
            captions: By image index, the text that follows the file name.
        """
        images = []
        full_captions = []
        for image_index, caption in islice(captions.items(), MAX_IMAGES):
            try:
                images.append(self._draw_image(image_index))
            except FileError:  # the evaluation or the audit has reported it
                continue
            full_captions.append(f"{Path(self.split.files[image_index]).name}  {caption}")
        if images:
            write_image(path, make_image_grid(images, full_captions))

    def write_samples(self, path: Path) -> None:
        """Write a grid of evenly spaced images, a quarter of them benign if the split has enough of both kinds."""
        threat_indices = np.flatnonzero(self.split.has_threat)
        benign_count = max(MAX_IMAGES // 4, MAX_IMAGES - len(threat_indices))
        benign_samples = _sample_evenly(np.flatnonzero(~self.split.has_threat), benign_count)
        threat_samples = _sample_evenly(threat_indices, MAX_IMAGES - len(benign_samples))
        self.write_grid(path, dict.fromkeys(threat_samples, "") | dict.fromkeys(benign_samples, "benign"))

    def write_false_negatives(self, path: Path, matches: Matches) -> None:
        """Write a grid of the images with missed annotations, lowest score first."""
        annotations = self.split.annotations
        class_names = format_class_names(self.split.class_names)
        image_indices = self.split.get_annotation_image_indices()
        missed_indices = np.flatnonzero((matches.found < self.threshold) & ~annotations.crowd)
        captions: dict[int, str] = {}
        for index in missed_indices[np.argsort(matches.found[missed_indices], kind="stable")]:
            score = matches.found[index]
            score_text = "never found" if score < 0 else f"only {score:.3f}"
            captions.setdefault(image_indices[index], f"{class_names[annotations.labels[index]]}: {score_text}")
        self.write_grid(path, captions)

    def write_false_positives(self, path: Path, matches: Matches) -> None:
        """Write a grid of the images with false positives at IoU 0.5, highest score first."""
        class_names = format_class_names(self.split.class_names)
        indices = np.flatnonzero((matches.outcomes[0] == FALSE_POSITIVE) & (matches.scores >= self.threshold))
        captions: dict[int, str] = {}
        for index in indices[np.argsort(-matches.scores[indices], kind="stable")]:
            caption = f"false {class_names[matches.labels[index]]} {matches.scores[index]:.2f}"
            captions.setdefault(matches.scans[index], caption)
            if len(captions) == MAX_IMAGES:
                break
        self.write_grid(path, captions)

    def _draw_image(self, image_index: int) -> np.ndarray:
        class_names = self.split.class_names
        image = read_image(self.split.get_image_path(image_index), self.white_level)
        ground_truth = self.split.get_ground_truth(image_index)
        if self.detections is None:
            return draw_ground_truth(image, ground_truth, class_names)
        detections = self.detections[image_index].filter_by_score([self.threshold] * len(class_names))
        return draw_detections(image, detections.select(slice(MAX_DETECTIONS_PER_IMAGE)), class_names, ground_truth)


def _sample_evenly(indices: np.ndarray, max_count: int) -> list[int]:
    positions = np.linspace(0, len(indices) - 1, min(max_count, len(indices))).astype(int)
    return indices[positions].tolist()
