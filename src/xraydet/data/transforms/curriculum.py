"""How the windows of a `CropMosaic` change in the course of a run.

A young model learns from the number of objects that it sees, so early windows are tight, small and nearly all
annotated. Rotations and flips only help against overfitting, so a run ends without them, and a short one has few.
The jitter of scale and color likewise slows early learning, so it can start late.
Few large objects fit into an image, so their windows stay tighter to the end.
"""

from typing import NamedTuple

from xraydet.config.augment import AugmentConfig

INITIAL_FRACTION = 0.2
"""The fraction of `context` and of `clutter` with which the curriculum starts."""
LARGE_BOX_FRACTION = 0.14
"""If the median box is longer than this fraction of the image, `context` and `clutter` shrink in proportion."""
INITIAL_BOX_SIZE = 36.0
"""Windows start at the scale at which the median box has the area of a square with this side, in pixels."""
MIN_INITIAL_ZOOM = 0.5
FADED_OPTIONS = ("turn", "flip_vertical", "flip_horizontal")
JITTER_OPTIONS = ("scale", "stretch", "saturation", "value")


class RunProgress(NamedTuple):
    """A position in a run.

    Attributes:
        fraction: The used fraction of the epochs or of the time budget, whichever is higher.
        elapsed_epochs: The number of epochs so far, with the fraction of the current one.
        remaining_epochs: The number of epochs until the end, at the speed so far.
    """

    fraction: float
    elapsed_epochs: float
    remaining_epochs: float


def compute_run_progress(elapsed_epochs: float, epochs: int, time_budget_fraction: float) -> RunProgress:
    fraction = min(max(elapsed_epochs / epochs, time_budget_fraction), 1)
    total_epochs = elapsed_epochs / fraction if fraction else epochs
    return RunProgress(fraction, elapsed_epochs, max(total_epochs - elapsed_epochs, 0))


def apply_curriculum(
    config: AugmentConfig, progress: RunProgress, median_box_size: float, median_side_fraction: float
) -> tuple[AugmentConfig, float]:
    """Return the options of the windows at `progress`, and the factor on their scale.

    Args:
        config: The options before the curriculum.
        progress: The position in the run.
        median_box_size: The square root of the boxes' median area, in pixels.
        median_side_fraction: The median of the boxes' longer sides, as a fraction of the training image's longer side.
    """
    remaining_ramp = max(1 - progress.fraction / config.curriculum, 0) if config.curriculum else 0
    ramp_factor = 1 - remaining_ramp * (1 - INITIAL_FRACTION)
    if config.curriculum:
        ramp_factor *= min(LARGE_BOX_FRACTION / median_side_fraction, 1)
    fade_factor = min(progress.remaining_epochs / config.fade_epochs, 1) ** 2 if config.fade_epochs else 1
    updates = {option: ramp_factor * getattr(config, option) for option in ("context", "clutter")}
    updates |= {option: fade_factor * getattr(config, option) for option in FADED_OPTIONS}
    if progress.elapsed_epochs < config.jitter_delay:
        updates |= dict.fromkeys(JITTER_OPTIONS, 0)
    initial_zoom = min(max(INITIAL_BOX_SIZE / median_box_size, MIN_INITIAL_ZOOM), 1)
    return config.model_copy(update=updates), initial_zoom**remaining_ramp
