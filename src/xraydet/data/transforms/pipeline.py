"""Running registered transforms on a composed training image, and validating their results."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from xraydet.data.transforms.pixel_transform import PixelTransform
from xraydet.errors import UserError
from xraydet.registry import TRANSFORMS, Spec
from xraydet.structures import Sample

Transform = Callable[[Sample, np.random.Generator], Sample]
"""A transform keeps the image's shape and dtype, and may modify its input in place. It must draw all random numbers
from the generator and keep no state between calls, or a resumed run will differ from an uninterrupted one."""


@dataclass(frozen=True)
class TransformPipeline:
    """A sequence of transforms. It is picklable if they are.

    Attributes:
        transforms: The registered name and the instance of each transform, in the order of application.
    """

    transforms: tuple[tuple[str, Transform], ...]

    def __len__(self) -> int:
        return len(self.transforms)

    def get_pixel_transforms(self) -> list[PixelTransform]:
        """Return the transforms, for augmentation on the device.

        Raises:
            UserError: If one is not a `PixelTransform`.
        """
        pixel_transforms = []
        for name, transform in self.transforms:
            if not isinstance(transform, PixelTransform):
                raise UserError(
                    f"The transform '{name}' runs on the CPU only. Set augment_on_device=false, "
                    "or derive it from xraydet.data.transforms.PixelTransform."
                )
            pixel_transforms.append(transform)
        return pixel_transforms

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """Apply the transforms. After each, boxes are clipped to the image, and those with no area are dropped.

        Raises:
            UserError: If a transform returns an invalid sample.
        """
        image_shape = sample.image.shape
        for name, transform in self.transforms:
            sample = transform(sample, rng)
            violation = _find_contract_violation(sample, image_shape)
            if violation:
                raise UserError(f"The transform '{name}' must return {violation}.")
            sample = _sanitize_boxes(sample)
        return sample


def build_transform_pipeline(specs: Iterable[Spec]) -> TransformPipeline:
    """Build the registered transforms that `specs` select, as in `augment.transforms`.

    Raises:
        UserError: If a name or an option is invalid, or a registered factory does not return a callable.
    """
    transforms = []
    for spec in specs:
        name = TRANSFORMS.resolve_spec(spec)["name"]
        transform = TRANSFORMS.build(spec)
        if not callable(transform):
            raise UserError(f"The transform '{name}' is not callable. Define __call__(self, sample, rng).")
        transforms.append((name, transform))
    return TransformPipeline(tuple(transforms))


def _find_contract_violation(sample: object, image_shape: tuple[int, ...]) -> str | None:
    """Return the expected and the actual value of the first invalid part of `sample`, or None if it is valid."""
    if not isinstance(sample, Sample):
        return f"a Sample, not {type(sample).__name__}"
    for field, value in (("image", sample.image), ("boxes", sample.boxes), ("labels", sample.labels)):
        if not isinstance(value, np.ndarray):
            return f"{field} as a NumPy array, not {type(value).__name__}"
    if sample.image.dtype != np.uint8 or sample.image.shape != image_shape:
        return f"an image of uint8 {list(image_shape)} like its input, not {_format_array_type(sample.image)}"
    if sample.boxes.shape[1:] != (4,) or sample.boxes.dtype.kind not in "fiu":
        return f"numeric boxes of shape [N, 4], not {_format_array_type(sample.boxes)}"
    box_count = len(sample.boxes)
    if sample.labels.shape != (box_count,) or (box_count and sample.labels.dtype.kind not in "iu"):
        return f"integer labels of shape [{box_count}], one per box, not {_format_array_type(sample.labels)}"
    if (sample.labels < 0).any():
        return f"labels that are class indices, not {sample.labels.min()}"
    is_finite = np.isfinite(sample.boxes).all(1)
    if not is_finite.all():
        return f"finite boxes, not {sample.boxes[~is_finite][0].tolist()}"
    # A flip that omits the swap of x1 and x2 would otherwise drop every box without an error.
    is_inverted = (sample.boxes[:, 2:] < sample.boxes[:, :2]).any(1)
    if is_inverted.any():
        return f"xyxy boxes with x1 <= x2 and y1 <= y2, not {sample.boxes[is_inverted][0].tolist()}"
    return None


def _format_array_type(array: np.ndarray) -> str:
    return f"{array.dtype} {list(array.shape)}"


def _sanitize_boxes(sample: Sample) -> Sample:
    """Clip the boxes to the image and drop those with no area. The image is made contiguous, as OpenCV requires."""
    height, width = sample.image.shape[:2]
    boxes = sample.boxes.clip(0, (width, height, width, height)).astype(np.float32)
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
    return Sample(np.ascontiguousarray(sample.image), boxes[has_area], sample.labels[has_area].astype(np.int64))
