"""The statistics of the training scans that a model stores: their scale, and the limits of their content."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from xraydet.config.schema import PreprocessConfig, ScaleRange
from xraydet.data.images import read_image
from xraydet.data.preprocess import compute_fit_scale, resize_image
from xraydet.data.split import Split
from xraydet.errors import FileError
from xraydet.inference.content_checks import (
    RARE_COLOR_MASS,
    ColorStatistics,
    ContentLimits,
    ContentMeasures,
    measure_content,
)
from xraydet.progress import track_progress
from xraydet.threads import prefetch_map

MAX_MEASURED_IMAGES = 1000
TAIL_FRACTION = 0.01
"""The fraction of the training scans at each end of a measure that may be faulty themselves, and set no limit."""
MAX_COLOR_INFORMATION = 17
"""The self-information in bits that is assigned to a color that never occurs."""
MIN_COLOR_IMAGES = 10
"""With fewer training images than this, colors are not checked."""


def measure_scale_range(split: Split, preprocess: PreprocessConfig) -> ScaleRange:
    """Return the range of the factors by which `preprocess` resizes the scans of `split`."""
    sizes = split.image_sizes[split.image_sizes[:, 0] > 0].tolist()
    scales = np.array([compute_fit_scale(size, preprocess) for size in sizes])
    low, median, high = np.quantile(scales, (TAIL_FRACTION, 0.5, 1 - TAIL_FRACTION), axis=0, method="nearest").tolist()
    return ScaleRange(low=low, median=median, high=high)


def measure_content_limits(split: Split, preprocess: PreprocessConfig) -> ContentLimits:
    """Fit the content checks to at most MAX_MEASURED_IMAGES evenly spaced scans of `split`."""
    indices = np.linspace(0, len(split) - 1, min(len(split), MAX_MEASURED_IMAGES), dtype=int)
    results = prefetch_map(partial(_measure_file_content, preprocess=preprocess), map(split.get_image_path, indices))
    measures = [result for result in track_progress(results, "Measuring the training scans", len(indices)) if result]
    return fit_content_limits(measures) if measures else ContentLimits()


def fit_content_limits(measures: Sequence[ContentMeasures]) -> ContentLimits:
    """Set each limit a margin beyond the tail of the training scans' `measures`.

    The constants keep a limit from becoming stricter than ordinary bags need, however uniform the training set is.
    """
    return ContentLimits(
        min_contrast=0.25 * _compute_lower_quantile([image.contrast for image in measures]),
        max_decorrelation=max(0.75, 1.5 * _compute_upper_quantile([image.decorrelation for image in measures])),
        max_noise_level=max(8, 3 * _compute_upper_quantile([image.noise_level for image in measures])),
        max_opaque_area=max(0.015, 3 * _compute_upper_quantile([image.opaque_area for image in measures])),
        max_constant_area=max(0.015, 3 * _compute_upper_quantile([image.constant_area for image in measures])),
        max_cut_edge_width=max(0.04, 2 * _compute_upper_quantile([image.cut_edge_width for image in measures])),
        # Bags that are only partly in view are rare but not faulty, so they count however few they are.
        max_cut_edge_height=max(0.06, 1.5 * max(image.cut_edge_height for image in measures)),
        colors=_fit_color_statistics([image for image in measures if image.saturation is not None]),
    )


def _fit_color_statistics(measures: Sequence[ContentMeasures]) -> ColorStatistics | None:
    if len(measures) < MIN_COLOR_IMAGES:
        return None
    mean_histogram = np.mean([image.color_histogram for image in measures], 0, dtype=np.float64)
    information = -np.log2(mean_histogram.clip(min=2.0**-MAX_COLOR_INFORMATION)).round().astype(int)
    cumulative_mass = np.bincount(information, mean_histogram).cumsum()
    statistics = ColorStatistics(
        information=information.tolist(),
        rare_information=int(cumulative_mass.searchsorted(1 - RARE_COLOR_MASS)),
        max_rare_fraction=1,
        max_swap_gain=MAX_COLOR_INFORMATION,
        min_saturation=0.3 * _compute_lower_quantile([image.saturation or 0 for image in measures]),
        min_air_level=0.8 * _compute_lower_quantile([image.air_level for image in measures]),
    )
    comparisons = [statistics.compare_histogram(image.color_histogram) for image in measures]
    rare_fractions, swap_gains = zip(*comparisons, strict=True)
    limits = {
        # A small training set contains few of its scanner's colors.
        "max_rare_fraction": max(0.1 + 2 / len(measures), 4 * _compute_upper_quantile(rare_fractions)),
        "max_swap_gain": max(0.5, _compute_upper_quantile(swap_gains) + 0.5),
    }
    return statistics.model_copy(update=limits)


def _measure_file_content(path: str, preprocess: PreprocessConfig) -> ContentMeasures | None:
    try:
        image = read_image(path, preprocess.white_level)
    except FileError:  # the training loader reports it
        return None
    return measure_content(resize_image(image, preprocess), preprocess.size)


def _compute_lower_quantile(values: Sequence[float]) -> float:
    return float(np.quantile(values, TAIL_FRACTION, method="nearest"))


def _compute_upper_quantile(values: Sequence[float]) -> float:
    return float(np.quantile(values, 1 - TAIL_FRACTION, method="nearest"))
