"""The difficult subsets of the YOLO11-ORS paper (section 3.1.2), computed for any split."""

from typing import NamedTuple

import cv2
import numpy as np

from xraydet.data.split import Split
from xraydet.evaluation.matching import compute_box_area, compute_box_iou

MAX_SUBSET_SIZE = 300
SUBSET_FRACTION = 0.3
MIN_OVERLAP = 0.2
CLUTTER_WEIGHTS = (0.45, 0.35, 0.20)  # equation 3: edge density, Laplacian variance, component density

# The paper does not specify these.
CLUTTER_MAX_SIDE = 640
CANNY_THRESHOLDS = (50, 150)
MASK_MARGIN = 2


class Subset(NamedTuple):
    """The images of one difficult subset, hardest first.

    Attributes:
        image_indices: [S], their indices in the split.
        values: [S], the measure by which they are ranked.
    """

    image_indices: np.ndarray
    values: np.ndarray


def measure_clutter(image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Measure the clutter in the background of an image.

    Args:
        image: uint8 RGB [H, W, 3].
        boxes: [B, 4] xyxy pixels, the regions to exclude.

    Returns:
        [3]: edge pixels per pixel, the variance of the Laplacian, and connected edge components per pixel.
    """
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    scale = min(1.0, CLUTTER_MAX_SIDE / max(gray.shape))
    gray = cv2.resize(gray, [max(1, round(side * scale)) for side in gray.shape[::-1]], interpolation=cv2.INTER_AREA)

    background_mask = np.ones_like(gray)
    expanded_boxes = boxes * scale + np.array([-1, -1, 1, 1]) * MASK_MARGIN
    for x1, y1, x2, y2 in expanded_boxes.round().clip(min=0).astype(int):
        background_mask[y1:y2, x1:x2] = 0
    pixel_count = max(cv2.countNonZero(background_mask), 1)

    # Filter before masking; otherwise the filters would respond to the edges of the mask.
    edges = cv2.copyTo(cv2.Canny(gray, *CANNY_THRESHOLDS), background_mask)
    laplacian_std = cv2.meanStdDev(cv2.Laplacian(gray, cv2.CV_16S), mask=background_mask)[1].item()
    component_count = cv2.connectedComponents(edges)[0] - 1
    return np.array([cv2.countNonZero(edges) / pixel_count, laplacian_std**2, component_count / pixel_count])


def find_difficult_subsets(split: Split, clutter: np.ndarray) -> dict[str, Subset]:
    """Select the subsets `small`, `overlap` and `clutter`.

    Only images with annotations are candidates, as in the paper's test set. Without any, the result is empty.

    Args:
        split: A split of N images.
        clutter: [N, 3], the result of `measure_clutter` for each image.
    """
    is_scored = ~split.annotations.crowd
    boxes = split.annotations.boxes[is_scored]
    box_image_indices = split.get_annotation_image_indices()[is_scored]
    image_indices, box_offsets = np.unique(box_image_indices, return_index=True)
    if not len(image_indices):
        return {}

    area_fractions = compute_box_area(boxes) / split.image_sizes[box_image_indices].prod(1)
    min_area_fractions = np.minimum.reduceat(area_fractions, box_offsets)
    max_overlaps = np.array([_compute_max_overlap(image_boxes) for image_boxes in np.split(boxes, box_offsets[1:])])
    low, high = np.percentile(clutter[image_indices], (5, 95), axis=0)
    normalized_clutter = ((clutter[image_indices] - low) / np.maximum(high - low, 1e-12)).clip(0, 1)
    clutter_scores = normalized_clutter @ CLUTTER_WEIGHTS

    def select_hardest(values: np.ndarray, is_candidate: np.ndarray, *, descending: bool) -> Subset:
        order = np.argsort(-values if descending else values, kind="stable")
        order = order[is_candidate[order]][:MAX_SUBSET_SIZE]
        return Subset(image_indices[order], values[order])

    is_small = min_area_fractions <= np.quantile(area_fractions, SUBSET_FRACTION)
    is_cluttered = clutter_scores >= np.quantile(clutter_scores, 1 - SUBSET_FRACTION)
    return {
        "small": select_hardest(min_area_fractions, is_small, descending=False),
        "overlap": select_hardest(max_overlaps, max_overlaps >= MIN_OVERLAP, descending=True),
        "clutter": select_hardest(clutter_scores, is_cluttered, descending=True),
    }


def build_subset_masks(subsets: dict[str, Subset], image_count: int) -> dict[str, np.ndarray]:
    """Return a bool mask [image_count] for each subset, and their union as `difficult`."""
    masks = {name: np.isin(np.arange(image_count), subset.image_indices) for name, subset in subsets.items()}
    if masks:
        masks["difficult"] = np.any(list(masks.values()), 0)
    return masks


def _compute_max_overlap(boxes: np.ndarray) -> float:
    """Return the largest intersection of two of `boxes`, as a fraction of the smaller box's area."""
    overlaps = compute_box_iou(boxes[:, None], boxes[None], use_ioa=True)
    np.fill_diagonal(overlaps, 0)
    return float(overlaps.max())
