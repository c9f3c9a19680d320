"""The `augment` group of a config."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from xraydet.config.base import BaseConfig, Fraction, ProperFraction


class AugmentConfig(BaseConfig):
    """Options of the training augmentation. With the defaults, images are unchanged.

    Attributes:
        mosaic: Probability that a training image is a mosaic of four scans.
        close_mosaic: Number of final epochs without mosaic.
        scale: Images and windows are scaled by a factor in 1 ± `scale`.
        unscaled: Probability that the factor is exactly 1. It does not apply to windows.
        shift: Maximum translation, as a fraction of the image size. It does not apply to windows.
        hue: The hue is multiplied by a gain in 1 ± `hue`. It does not apply to windows.
        saturation: The saturation is multiplied by a gain in 1 ± `saturation`.
        value: The brightness is multiplied by a gain in 1 ± `value`.
        flip_horizontal: Probability of a horizontal flip.
        flip_vertical: Probability of a vertical flip.
        windows: Probability that a training image is a `CropMosaic` of windows, which are crops of many scans.
        context: Mean margin that a window adds to its box's width and height, in units of the median box's longer side.
        clutter: Fraction of windows that are not sampled from annotations.
        mined: Fraction of the `clutter` windows that are sampled from mined false positives.
        turn: Probability that a window is rotated by 90 degrees.
        stretch: A window's aspect ratio is multiplied or divided by up to 1 + `stretch`.
        balance: Annotations are sampled for windows in proportion to their class's count to the power -`balance`.
        curriculum: Fraction of the run in which the windows' `context`, `clutter` and scale rise to their full values.
            Unless it is 0, the first two are also reduced for large objects.
        fade_epochs: Number of final epochs in which the windows' probabilities of `turn` and the flips fall to 0.
        jitter_delay: Number of initial epochs in which the windows' `scale`, `stretch`, `saturation` and `value` are 0.
        overlay: Probability that a training image is multiplied by a second one, as if the bags were stacked. The
            boxes of both are targets.
        overlay_delay: Number of initial epochs without `overlay`.
        transforms: Specs of registered transforms, applied in order after all of the above. They are resolved when
            the pipeline is built, so that a stored config can be read without its plugins.
    """

    mosaic: Fraction = 0
    close_mosaic: NonNegativeInt = 0
    scale: ProperFraction = 0
    unscaled: Fraction = 0
    shift: Fraction = 0
    hue: Annotated[float, Field(ge=0, le=0.4)] = 0
    saturation: Fraction = 0
    value: Fraction = 0
    flip_horizontal: Fraction = 0
    flip_vertical: Fraction = 0
    windows: Fraction = 0
    context: Annotated[float, Field(ge=0, le=10)] = 0.5
    clutter: ProperFraction = 0.3
    mined: Fraction = 0
    turn: Fraction = 0
    stretch: Fraction = 0
    balance: Fraction = 0
    curriculum: Fraction = 0
    fade_epochs: NonNegativeFloat = 0
    jitter_delay: NonNegativeInt = 0
    overlay: Fraction = 0
    overlay_delay: NonNegativeInt = 0
    transforms: list[str | dict[str, Any]] = Field(default_factory=list)
