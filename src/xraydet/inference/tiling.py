"""Running a scan at the training scale, in overlapping tiles if it does not fit the input there."""

import logging
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from xraydet.config.schema import PreprocessConfig, ScaleRange
from xraydet.data.foreground import compute_foreground_mask
from xraydet.data.image_formats import MAX_PIXELS
from xraydet.data.preprocess import PreprocessedImage, compute_fit_scale, pad_to_canvas, resize_image
from xraydet.faults import Fault, ScanError
from xraydet.structures import ResizePadTransform

SCALE_TOLERANCE = 0.9
"""A scale counts as in range from `scale_range.low` times this factor to `scale_range.high` divided by it."""
MIN_FITTED_SCALE = 0.6
"""Down to this multiple of `scale_range.low`, the model still detects objects in a scan that is shrunk to fit."""
MIN_SIDE = 32
"""In original pixels."""
MAX_UPSCALING = 2
"""Relative to `scale_range.high`, or to 1 if that is less. Beyond it, a scan lacks the training scans' detail."""
MAX_UPSCALING_WITHOUT_RANGE = 4
MAX_ELONGATION_WITHOUT_RANGE = 3.5
"""The scan's aspect ratio over the input's. Scans of single bags stay below it."""
SEGMENT_GAP = 32
"""Foreground that is separated by more air than this, in pixels at the network's scale, needs no common tile."""

log = logging.getLogger(__name__)


class Tile(NamedTuple):
    """One network input of a scan.

    Attributes:
        preprocessed: The input's pixels, and the transform from the scan to them.
        window: The region that the tile covers, xyxy in original pixels.
        overlaps: The overlap with the adjacent tile at the left, top, right and bottom, in original pixels.
    """

    preprocessed: PreprocessedImage
    window: tuple[float, ...]
    overlaps: tuple[float, ...] = (0, 0, 0, 0)


class TiledImage(NamedTuple):
    """The network inputs of a scan, and the scan at the scale at which its content is checked."""

    tiles: list[Tile]
    resized: np.ndarray


class Interval(NamedTuple):
    """A tile's extent along one axis, and its overlaps with the previous and the next tile, in resized pixels."""

    start: int
    end: int
    start_overlap: int
    end_overlap: int


def tile_image(image: np.ndarray, preprocess: PreprocessConfig, stride: int) -> TiledImage:
    """Turn a scan, uint8 RGB [H, W, 3], into network inputs whose sides are multiples of `stride`.

    A scan that fits the input at a scale in the training range is one tile. Any other is resized to the training
    scale. Size does not distinguish a longer belt from a finer resolution, so a scan that may be the latter is also
    resized to fit the input, as one more tile.

    Raises:
        ScanError: At the training scale, the scan has more than MAX_PIXELS.
    """
    height, width = image.shape[:2]
    scale_range = preprocess.scale_range if preprocess.tiling else None
    fit_scale = compute_fit_scale((height, width), preprocess)
    scale = _select_scale(fit_scale, scale_range) if scale_range else fit_scale
    if scale_range is None or scale == fit_scale:
        return _resize_to_single_tile(image, preprocess, stride)

    resized_width, resized_height = np.maximum(np.multiply(scale, (width, height)).round(), 1).astype(int).tolist()
    if resized_width * resized_height > MAX_PIXELS:
        raise ScanError(
            "too_large",
            f"At the training scale it is {resized_width} x {resized_height}, and the limit is "
            f"{MAX_PIXELS // 10**6} million pixels. Split it into shorter scans.",
        )
    resized = cv2.resize(image, (resized_width, resized_height))
    foreground = compute_foreground_mask(resized)
    tiles = _crop_tiles(resized, foreground, (height, width), preprocess, stride)
    if not _may_differ_in_resolution((height, width), preprocess, scale_range):
        return TiledImage(tiles, resized)

    _log_resolution_hint_once()
    # Content is measured as if the foreground were no larger than the input, since it may be one finely scanned bag.
    fitted = _resize_to_single_tile(image, preprocess, stride)
    _, _, foreground_width, foreground_height = cv2.boundingRect(foreground)
    downscale = max(foreground_height / preprocess.size[0], foreground_width / preprocess.size[1], 1)
    resized = cv2.resize(resized, [max(round(side / downscale), 1) for side in (resized_width, resized_height)])
    return TiledImage(tiles + fitted.tiles, max(resized, fitted.resized, key=np.size))


def find_scale_fault(size: tuple[int, int], preprocess: PreprocessConfig) -> Fault | None:
    """Return a fault if a scan of `size`, height and width, cannot be run at the training scale."""
    height, width = size
    scale_range = preprocess.scale_range
    max_scale = MAX_UPSCALING * max(1, *scale_range.high) if scale_range else MAX_UPSCALING_WITHOUT_RANGE
    input_height, input_width = preprocess.size
    if min(size) < MIN_SIDE or min(compute_fit_scale(size, preprocess)) > max_scale:
        message = f"It has only {width} x {height} pixels, for a model whose input is {input_width} x {input_height}."
        return Fault("too_small", message)
    elongation = (width / input_width) / (height / input_height)
    if not (scale_range and preprocess.tiling) and max(elongation, 1 / elongation) > MAX_ELONGATION_WITHOUT_RANGE:
        remedy = "Set tiling=true" if scale_range else "Tiling needs a stored scale_range. Fine-tune the model"
        message = f"It is {width} x {height}, and was shrunk to fit {input_width} x {input_height}. {remedy}."
        return Fault("unknown_scale", message)
    return None


def plan_intervals(is_foreground: np.ndarray, tile_length: int) -> list[Interval]:
    """Cover the foreground positions of one axis, bool [length], with tiles. Air gets none.

    Within a foreground segment, adjacent tiles overlap by half or more. So an object of up to half of `tile_length`
    lies entirely in at least one of them.
    """
    length = len(is_foreground)
    tile_length = min(tile_length, length)
    starts: list[int] = []
    for segment_start, segment_end in _find_segments(is_foreground, tile_length):
        excess = segment_end - segment_start - tile_length
        if excess <= 0:
            starts.append(_choose_tile_start(segment_start, segment_end, length, tile_length))
        else:
            tile_count = 1 + int(np.ceil(excess / (tile_length // 2)))
            starts += np.linspace(segment_start, segment_start + excess, tile_count).round().astype(int).tolist()
    starts = sorted(set(starts))
    overlaps = [0, *(tile_length - np.diff(starts)).clip(min=0).tolist(), 0]
    return [
        Interval(start, start + tile_length, overlaps[index], overlaps[index + 1]) for index, start in enumerate(starts)
    ]


def _choose_tile_start(segment_start: int, segment_end: int, length: int, tile_length: int) -> int:
    """Return the start of a single tile that covers a segment of an axis of `length` pixels.

    Scores vary with a shift of a few pixels. A tile at either end or in the middle is preferred, since it is the
    original frame of a scan that was padded on one side or evenly.
    """
    centered_start = (segment_start + segment_end - tile_length) // 2
    preferred_starts = (0, (length - tile_length) // 2, length - tile_length)
    covering_starts = [start for start in preferred_starts if segment_end - tile_length <= start <= segment_start]
    return min(covering_starts, key=lambda start: abs(start - centered_start), default=centered_start)


def _find_segments(is_foreground: np.ndarray, tile_length: int) -> list[tuple[int, int]]:
    """Return the start and end of each foreground segment. Segments that fit one tile together are merged."""
    positions = np.flatnonzero(is_foreground)
    if not len(positions):
        return [(0, 1)]  # a blank scan keeps one tile
    segments: list[tuple[int, int]] = []
    for run in np.split(positions, np.flatnonzero(np.diff(positions) > SEGMENT_GAP) + 1):
        start = int(run[0])
        end = int(run[-1]) + 1
        if segments and end - segments[-1][0] <= tile_length:
            start = segments.pop()[0]
        segments.append((start, end))
    return segments


def _select_scale(fit_scale: tuple[float, float], scale_range: ScaleRange) -> tuple[float, ...]:
    """For each axis, return `fit_scale` if it is in the training range, and otherwise the median of that range."""
    axes = zip(fit_scale, scale_range.low, scale_range.median, scale_range.high, strict=True)
    return tuple(
        scale if SCALE_TOLERANCE * low <= scale <= high / SCALE_TOLERANCE else median
        for scale, low, median, high in axes
    )


def _may_differ_in_resolution(size: tuple[int, int], preprocess: PreprocessConfig, scale_range: ScaleRange) -> bool:
    """Whether a scan of an out-of-range `size` is smaller, slightly larger, or larger on both axes, unlike a belt."""
    low = np.array(scale_range.low)
    axis_scales = np.divide(preprocess.size, size)[::-1]
    is_larger_on_both_axes = (axis_scales < SCALE_TOLERANCE * low).all()
    is_detectable_when_fitted = (MIN_FITTED_SCALE * low <= compute_fit_scale(size, preprocess)).all()
    return bool(is_larger_on_both_axes or is_detectable_when_fitted)


@cache
def _log_resolution_hint_once() -> None:
    log.info(
        "Some scans have another size than the training scans, and run both at the training scale and whole. "
        "If they only differ in resolution, set tiling=false."
    )


def _resize_to_single_tile(image: np.ndarray, preprocess: PreprocessConfig, stride: int) -> TiledImage:
    height, width = image.shape[:2]
    resized = resize_image(image, preprocess)
    transform = ResizePadTransform((height, width), (resized.shape[1] / width, resized.shape[0] / height))
    return TiledImage([Tile(pad_to_canvas(resized, transform, preprocess, stride), (0, 0, width, height))], resized)


def _crop_tiles(
    resized: np.ndarray,
    foreground: np.ndarray,
    original_size: tuple[int, int],
    preprocess: PreprocessConfig,
    stride: int,
) -> list[Tile]:
    scale = (resized.shape[1] / original_size[1], resized.shape[0] / original_size[0])
    tiles = []
    for x in plan_intervals(foreground.any(0), preprocess.size[1]):
        for y in plan_intervals(foreground[:, x.start : x.end].any(1), preprocess.size[0]):
            transform = ResizePadTransform(original_size, scale, (-x.start, -y.start))
            preprocessed = pad_to_canvas(resized[y.start : y.end, x.start : x.end], transform, preprocess, stride)
            window = np.divide((x.start, y.start, x.end, y.end), scale * 2)
            overlaps = np.divide((x.start_overlap, y.start_overlap, x.end_overlap, y.end_overlap), scale * 2)
            tiles.append(Tile(preprocessed, tuple(window), tuple(overlaps)))
    return tiles
