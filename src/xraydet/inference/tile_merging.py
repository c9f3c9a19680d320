"""Merging the detections of a scan's tiles."""

from collections.abc import Sequence

import numpy as np

from xraydet.evaluation.matching import compute_box_iou
from xraydet.evaluation.merging import concatenate_detections
from xraydet.inference.tiling import Tile
from xraydet.structures import Detections

EDGE_MARGIN = 4
"""Pixels at the network's scale. A box this close to an edge that another tile overlaps is taken as cut by it."""
DUPLICATE_OVERLAP = 0.5
"""The IoU above which two tiles' boxes are duplicates. For a cut box it is the intersection over its own area."""


def merge_tile_detections(tiles: Sequence[Tile], detections: Sequence[Detections]) -> Detections:
    """Return one detection for each object, in descending order of score.

    A cut box is dropped if the adjacent tile shows more of its object. Of the rest, a box is dropped if another tile
    has a duplicate of the same class with a higher score. Neither rule depends on lower scores, so a higher threshold
    gives a prefix of the same list.

    Args:
        tiles: The tiles of one scan.
        detections: For each tile, in the scan's original pixels.
    """
    if len(tiles) == 1:
        return detections[0]
    candidates, cut_masks = zip(*map(_drop_redundant_cut_boxes, tiles, detections), strict=True)
    windows = np.array([tile.window for tile in tiles])
    has_candidates = np.array([len(candidate) > 0 for candidate in candidates])
    kept = [Detections.create_empty()]
    for index in np.flatnonzero(has_candidates):
        current = candidates[index]
        is_duplicate = np.zeros(len(current), bool)
        for other_index in np.flatnonzero(has_candidates & (compute_box_iou(windows[index], windows) > 0)):
            if other_index == index:
                continue
            other = candidates[other_index]
            compare_scores = np.greater_equal if other_index < index else np.greater  # ties go to the earlier tile
            has_same_label = current.labels[:, None] == other.labels
            rows, columns = np.nonzero(has_same_label & compare_scores(other.scores, current.scores[:, None]))
            overlaps = compute_box_iou(current.boxes[rows], other.boxes[columns], cut_masks[index][rows])
            is_duplicate[rows[overlaps > DUPLICATE_OVERLAP]] = True
        kept.append(current.select(~is_duplicate))
    merged = concatenate_detections(kept)
    return merged.select(np.argsort(-merged.scores, kind="stable"))


def _drop_redundant_cut_boxes(tile: Tile, detections: Detections) -> tuple[Detections, np.ndarray]:
    """Return the remaining detections, and a mask of those among them that an edge of the tile cuts."""
    margins = EDGE_MARGIN / np.array(tile.preprocessed.transform.scale * 2)
    inward_signs = np.array([1, 1, -1, -1])
    near_distances = (detections.boxes - tile.window) * inward_signs  # [N, 4] from each edge to the box's nearer side
    far_distances = (detections.boxes[:, [2, 3, 0, 1]] - tile.window) * inward_signs
    is_cut = (near_distances < margins) & (np.array(tile.overlaps) > 0)
    keep = ~(is_cut & (far_distances + 2 * margins < tile.overlaps)).any(1)
    return detections.select(keep), is_cut.any(1)[keep]
