"""Training augmentation. Importing this package registers the built-in transforms."""

from xraydet.data.transforms import photometric
from xraydet.data.transforms.pipeline import Transform, TransformPipeline, build_transform_pipeline
from xraydet.data.transforms.pixel_transform import PixelTransform

__all__ = ["PixelTransform", "Transform", "TransformPipeline", "build_transform_pipeline", "photometric"]
