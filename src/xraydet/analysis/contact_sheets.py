"""Contact sheets of suspect annotations, each cropped around its boxes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from xraydet.analysis.label_errors import ERROR_KINDS, Suspect
from xraydet.data import Split
from xraydet.data.images import read_image, write_image
from xraydet.drawing import WHITE, Color, draw_detections, make_image_grid
from xraydet.structures import GroundTruth

MAX_SUSPECTS_PER_SHEET = 20
TILE_SIZE = 384
CONTEXT_FACTOR = 1.8
"""The side of a crop, as a multiple of the longer side of the region that its boxes cover."""
MIN_CROP_SIZE = 96
OTHER_ANNOTATION_COLOR: Color = (110, 110, 110)


def write_contact_sheets(
    output_directory: Path, ranking: Sequence[tuple[Split, Suspect]], white_level: int | None
) -> None:
    """Write `suspect_<kind>.png` with the first MAX_SUSPECTS_PER_SHEET suspects of each kind that has any.

    Args:
        output_directory: The directory of the files.
        ranking: The result of `rank_suspects`. A caption starts with the suspect's rank in it, from 1.
        white_level: The 16-bit value that maps to 255, or None to estimate it.
    """
    for kind in ERROR_KINDS:
        tiles = []
        captions = []
        entries = ((rank, split, suspect) for rank, (split, suspect) in enumerate(ranking, 1) if suspect.kind == kind)
        for rank, split, suspect in islice(entries, MAX_SUSPECTS_PER_SHEET):
            image = read_image(split.get_image_path(suspect.image_index), white_level)
            tiles.append(draw_suspect(image, split, suspect))
            file_name = Path(split.files[suspect.image_index]).name
            captions.append(f"#{rank}  {suspect.score:.2f}  {split.name}  {file_name}")
        if tiles:
            sheet = make_image_grid(tiles, captions, tile_size=TILE_SIZE)
            write_image(output_directory / f"suspect_{kind}.png", sheet)


def draw_suspect(image: np.ndarray, split: Split, suspect: Suspect) -> np.ndarray:
    """Return the crop [TILE_SIZE, TILE_SIZE, 3] of `image` [H, W, 3] around `suspect`, in uint8 RGB.

    The suspect annotation is green, the suggestion has its class's color, and the other annotations are gray.
    """
    height, width = image.shape[:2]
    ground_truth = split.get_ground_truth(suspect.image_index)
    boxes = ground_truth.boxes.clip(0, (width, height, width, height))
    is_suspect = np.arange(len(boxes)) == suspect.annotation_index
    corners = np.concatenate([boxes[is_suspect], suspect.suggestion.boxes]).reshape(-1, 2)
    crop_size = max(CONTEXT_FACTOR * np.ptp(corners, axis=0).max(), MIN_CROP_SIZE)
    crop_size = min(crop_size, max(height, width))
    centered_origin = (corners.min(0) + corners.max(0) - crop_size) / 2
    origin = centered_origin.clip(0, np.maximum(np.array([width, height]) - crop_size, 0)).astype(int)
    tile, scale = _crop_square(image, origin, int(np.ceil(crop_size)))

    def transform_boxes(image_boxes: np.ndarray) -> np.ndarray:
        return (image_boxes - np.tile(origin, 2)) * scale

    for x1, y1, x2, y2 in transform_boxes(boxes[~is_suspect]).round().astype(int).tolist():
        cv2.rectangle(tile, (x1, y1), (x2, y2), OTHER_ANNOTATION_COLOR)
    suggestion = replace(suspect.suggestion, boxes=transform_boxes(suspect.suggestion.boxes))
    annotation = GroundTruth(
        transform_boxes(boxes[is_suspect]), ground_truth.labels[is_suspect], ground_truth.crowd[is_suspect]
    )
    return draw_detections(tile, suggestion, split.class_names, annotation)


def _crop_square(image: np.ndarray, origin: np.ndarray, size: int) -> tuple[np.ndarray, float]:
    """Return the square at `origin` (x, y), padded with white and resized to TILE_SIZE, and the resize factor."""
    left, top = origin
    crop = image[top : top + size, left : left + size]
    crop = cv2.copyMakeBorder(crop, 0, size - crop.shape[0], 0, size - crop.shape[1], cv2.BORDER_CONSTANT, value=WHITE)
    interpolation = cv2.INTER_AREA if size > TILE_SIZE else cv2.INTER_CUBIC
    return cv2.resize(crop, (TILE_SIZE, TILE_SIZE), interpolation=interpolation), TILE_SIZE / size
