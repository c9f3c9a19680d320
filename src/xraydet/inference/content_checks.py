"""Checks that an image shows a scan like the training scans, so that an absence of detections means something.

All measures are taken on a thumbnail that samples the scan at the network's scale, without averaging. Areas are
fractions of the network's input, so they do not depend on how much air surrounds the bag.
"""

from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from pydantic import Field

from xraydet.config.base import BaseConfig
from xraydet.faults import ContentCause, Fault

THUMBNAIL_SIDE = 80
"""Samples along the longer side of the network's input."""
OPAQUE_LEVEL = 56
"""A pixel is opaque if every channel is below this."""
MATERIAL_LEVEL = 190
"""A pixel shows material, as opposed to air, if any channel is below this."""
EMPTY_ROW_RANGE = 16
"""A row is empty if its luminance varies by no more than this, which allows for JPEG ringing."""
CUT_CONTRAST = 40
"""Gray levels by which cut material differs from the empty rows next to it."""
MIN_CUT_PIXELS = 8
"""Fewer cut-edge pixels are ignored, since the corners of an intact bag can give them at any input size."""
MIN_COLOR_SAMPLES = 32
"""With fewer material samples than this, an image's colors are not measured."""
COLOR_BINS = 12
"""Bins of the RGB histogram along each channel."""
RARE_COLOR_MASS = 0.01
"""Rare colors are the smallest histogram bins that together hold this fraction of the training scans' material."""

REGION_KERNEL = np.ones((3, 3), np.uint8)
RUN_KERNEL = np.ones((1, 7), np.uint8)


class ContentMeasures(NamedTuple):
    """The content measures of one image.

    Attributes:
        contrast: Gray levels between the darkest and the brightest patch.
        air_level: The 97th percentile of the darkest channel.
        decorrelation: Between adjacent samples: near 0 for a smooth image, and 1 for white noise.
        noise_level: Gray levels by which three quarters of adjacent samples differ, at least.
        opaque_area: The area of the largest opaque region.
        constant_area: The area of the largest region of material that does not vary along one axis.
        cut_edge_width: The edge pixels that run into empty rows at the top or bottom, over the input's width.
        cut_edge_height: Likewise for empty columns at the left or right, over the input's height.
        saturation: The material's mean chroma over its mean darkness. None if there is too little material.
        color_histogram: Of the material, [COLOR_BINS ** 3]. It sums to 1, or is zero if `saturation` is None.
    """

    contrast: float
    air_level: float
    decorrelation: float
    noise_level: float
    opaque_area: float
    constant_area: float
    cut_edge_width: float
    cut_edge_height: float
    saturation: float | None
    color_histogram: np.ndarray


class ColorStatistics(BaseConfig):
    """The colors of the training scans, and the limits within which a scan resembles them."""

    information: list[int] = Field(min_length=COLOR_BINS**3, max_length=COLOR_BINS**3)
    """The self-information of each histogram bin, in bits."""
    rare_information: int
    """Bins with more information than this are rare."""
    max_rare_fraction: float
    max_swap_gain: float
    min_saturation: float
    min_air_level: float

    @cached_property
    def _bin_weights(self) -> np.ndarray:
        """[2, COLOR_BINS ** 3]: whether each bin is rare, and its gain in bits from swapping red and blue."""
        information = np.array(self.information, np.float32).reshape((COLOR_BINS,) * 3)
        return np.stack([information > self.rare_information, information - information.T]).reshape(2, -1)

    def compare_histogram(self, histogram: np.ndarray) -> tuple[float, float]:
        """Return the fraction of rare colors, and the bits per pixel gained by swapping red and blue."""
        rare_fraction, swap_gain = (self._bin_weights * histogram).sum(1).tolist()
        return rare_fraction, swap_gain

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ColorStatistics) and self.to_dict() == other.to_dict()  # without the cached array


class ContentLimits(BaseConfig):
    """The range of each measure within which a scan can be cleared. The defaults need no training statistics."""

    min_contrast: float = 16
    max_decorrelation: float = 0.75
    max_noise_level: float = 24
    max_opaque_area: float = 0.05
    max_constant_area: float = 0.05
    max_cut_edge_width: float = 0.06
    max_cut_edge_height: float = 1  # some scanners show bags that are only partly in view
    colors: ColorStatistics | None = None


def measure_content(image: np.ndarray, input_size: tuple[int, int]) -> ContentMeasures:
    """Compute the measures that `find_content_fault` compares with a model's limits.

    Args:
        image: The scan at the network's scale, uint8 RGB [H, W, 3]. It may be larger than the input.
        input_size: Height and width of the network's input.
    """
    step = max(input_size) / THUMBNAIL_SIDE
    thumbnail_size = [max(2, round(side / step)) for side in image.shape[1::-1]]
    thumbnail = cv2.resize(image, thumbnail_size, interpolation=cv2.INTER_NEAREST)
    sample_area = step**2 / (input_size[0] * input_size[1])
    red, green, blue = cv2.split(thumbnail)
    darkest = cv2.min(cv2.min(red, green), blue)
    brightest = cv2.max(cv2.max(red, green), blue)
    luminance = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY)
    material = (darkest < MATERIAL_LEVEL).view(np.uint8)

    min_level, max_level, _, _ = cv2.minMaxLoc(cv2.medianBlur(darkest, 3))
    differences = cv2.absdiff(darkest[1:], darkest[:-1])
    variance = max(cv2.meanStdDev(darkest)[1].item() ** 2, 1)
    constant_mask = _find_constant_samples(cv2.add(luminance, darkest, dtype=cv2.CV_16U), material)

    saturation = None
    histogram = np.zeros(COLOR_BINS**3, np.float32)
    material_count = cv2.countNonZero(material)
    if material_count >= MIN_COLOR_SAMPLES:
        saturation = cv2.mean(brightest - darkest, material)[0] / (255 - cv2.mean(darkest, material)[0])
        counts = cv2.calcHist([thumbnail], [0, 1, 2], material, [COLOR_BINS] * 3, [0, 256] * 3)
        histogram = counts.ravel() / np.float32(material_count)
    return ContentMeasures(
        contrast=max_level - min_level,
        air_level=_compute_quantile(darkest, 0.97),
        decorrelation=cv2.norm(differences, cv2.NORM_L2SQR) / differences.size / (2 * variance),
        noise_level=_compute_quantile(differences, 0.25),
        opaque_area=_measure_largest_region((brightest < OPAQUE_LEVEL).view(np.uint8)) * sample_area,
        constant_area=_measure_largest_region(constant_mask) * sample_area,
        cut_edge_width=_count_cut_edge_pixels(image, luminance) / input_size[1],
        cut_edge_height=_count_cut_edge_pixels(image.swapaxes(0, 1), cv2.transpose(luminance)) / input_size[0],
        saturation=saturation,
        color_histogram=histogram,
    )


def find_content_fault(measures: ContentMeasures, limits: ContentLimits) -> Fault | None:
    """Return the fault of the first check that `measures` fail, or None if they are within `limits`."""
    if measures.contrast < limits.min_contrast:
        return _build_limit_fault("blank", "It is blank", "contrast", measures.contrast, limits.min_contrast)
    upper_limits: list[tuple[ContentCause, str, str]] = [
        ("opaque_region", "A large region is opaque", "opaque_area"),
        ("noise", "It is noise", "decorrelation"),
        ("noise", "It is too noisy", "noise_level"),
        ("constant_region", "A large region is constant", "constant_area"),
        ("truncated_content", "The bag ends abruptly in empty rows", "cut_edge_width"),
        ("truncated_content", "The bag ends abruptly in empty columns", "cut_edge_height"),
    ]
    for cause, description, name in upper_limits:
        value = getattr(measures, name)
        limit = getattr(limits, f"max_{name}")
        if value > limit:
            return _build_limit_fault(cause, description, name, value, limit)
    fault = _find_color_fault(measures, limits.colors) if limits.colors else None
    if fault is None:
        return None
    return fault._replace(message=f"{fault.message} For another scanner's scans, set check_colors=false.")


def _find_color_fault(measures: ContentMeasures, colors: ColorStatistics) -> Fault | None:
    if measures.air_level < colors.min_air_level:
        description = "It is darker than the training scans"
        return _build_limit_fault("color", description, "air_level", measures.air_level, colors.min_air_level)
    if measures.saturation is None:
        return None
    if measures.saturation < colors.min_saturation:
        description = "It is grayer than the training scans"
        return _build_limit_fault("color", description, "saturation", measures.saturation, colors.min_saturation)
    rare_fraction, swap_gain = colors.compare_histogram(measures.color_histogram)
    if swap_gain > colors.max_swap_gain:
        description = "Its red and blue seem swapped, as in BGR"
        return _build_limit_fault("color", description, "swap_gain", swap_gain, colors.max_swap_gain)
    if rare_fraction > colors.max_rare_fraction:
        description = "Its colors are rare in the training scans"
        return _build_limit_fault("color", description, "rare_fraction", rare_fraction, colors.max_rare_fraction)
    return None


def _build_limit_fault(cause: ContentCause, description: str, name: str, value: float, limit: float) -> Fault:
    return Fault(cause, f"{description}: {name} is {value:.3g}, and the model's limit is {limit:.3g}.")


def _compute_quantile(values: np.ndarray, fraction: float) -> int:
    """Return a quantile of a third of the uint8 `values`, which a radix sort orders faster than np.quantile would."""
    ordered = np.sort(values.ravel()[::3], kind="stable")
    return int(ordered[int(fraction * len(ordered))])


def _find_constant_samples(values: np.ndarray, material: np.ndarray) -> np.ndarray:
    """Return a mask of the `material` samples that lie in a horizontal or vertical run of 8 equal `values`."""
    mask = np.zeros(values.shape, np.uint8)
    for shift, kernel in ((1, RUN_KERNEL), (values.shape[1], RUN_KERNEL.T)):
        equals_next = np.zeros_like(mask)
        equals_next.ravel()[:-shift] = values.ravel()[:-shift] == values.ravel()[shift:]
        run_centers = cv2.erode(equals_next & material, kernel, borderValue=0)
        if cv2.countNonZero(run_centers):
            cv2.bitwise_or(mask, cv2.dilate(run_centers, kernel), dst=mask)
    return mask


def _measure_largest_region(mask: np.ndarray) -> int:
    """Return the sample count of the largest connected region of `mask`, ignoring parts under 3 samples wide."""
    interior = cv2.erode(mask, REGION_KERNEL)
    if not cv2.countNonZero(interior):
        return 0
    statistics = cv2.connectedComponentsWithStats(cv2.dilate(interior, REGION_KERNEL), connectivity=4)[2]
    return int(statistics[1:, cv2.CC_STAT_AREA].max())


def _count_cut_edge_pixels(image: np.ndarray, luminance: np.ndarray) -> int:
    """Count the pixels where vertical edges run into the empty rows at the top or the bottom of `image`.

    A bag's own outline is parallel to those rows, whereas a partly written file cuts through the bag's contents.
    `luminance` is the image's thumbnail, which locates the rows.
    """
    (rows,) = _find_nonempty_rows(luminance).nonzero()
    if not len(rows):
        return 0
    step = len(image) / len(luminance)
    counts = [0]
    for row, direction in ((int(rows[0]), 1), (int(rows[-1]), -1)):
        if 1 < row < len(luminance) - 2:
            empty_row = int((row - direction) * step)
            band = image[empty_row::direction][: int(step) + 5]  # from the empty rows inward
            band = cv2.cvtColor(np.ascontiguousarray(band), cv2.COLOR_RGB2GRAY)
            first_row = int(_find_nonempty_rows(band[:-2]).argmax())
            # Resizing may have blended the first row with the empty ones.
            outer, inner = band[first_row + 1 : first_row + 3].astype(np.int16)
            horizontal_gradient = np.abs(outer[2:] - outer[:-2])
            vertical_gradient = np.abs(outer - inner)[1:-1]
            is_vertical_edge = (horizontal_gradient > EMPTY_ROW_RANGE) & (horizontal_gradient > 2 * vertical_gradient)
            is_material = np.abs(outer - band[0])[1:-1] > CUT_CONTRAST
            counts.append(int(np.count_nonzero(is_vertical_edge & is_material)))
    return max(counts) if max(counts) >= MIN_CUT_PIXELS else 0


def _find_nonempty_rows(luminance: np.ndarray) -> np.ndarray:
    ranges = cv2.reduce(luminance, 1, cv2.REDUCE_MAX) - cv2.reduce(luminance, 1, cv2.REDUCE_MIN)
    return ranges.ravel() > EMPTY_ROW_RANGE
