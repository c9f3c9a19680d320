"""The part that the built-in meta-architectures share: backbone, encoder and neck, with attention after each."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from xraydet.errors import UserError
from xraydet.modeling.attention import LevelAttention, LevelAttentionSpec
from xraydet.modeling.meta_arch.base import DetectionModel
from xraydet.modeling.stages import Stage
from xraydet.ops.grids import get_spatial_size
from xraydet.registry import BACKBONES, ENCODERS, NECKS, Spec
from xraydet.structures import Candidates, FeatureShape

FeatureStageName = Literal["backbone", "encoder", "neck"]
StageAttentionSpecs = dict[FeatureStageName, LevelAttentionSpec | None]
StageEpsilons = dict[Literal[FeatureStageName, "head"], PositiveFloat]


class StagedModel(DetectionModel):
    """Base class for models that predict from a neck's feature maps. Each stage is built from the shapes of the last.

    A subclass's constructor builds its own modules from `neck.shapes`, and then calls `insert_attention` and
    `set_batch_norm_eps`.

    Args:
        backbone: Extracts feature maps from images.
        encoder: Adds global context to them.
        neck: Fuses them across levels.
    """

    attention: nn.ModuleDict | None

    def __init__(self, backbone: Spec, encoder: Spec, neck: Spec) -> None:
        super().__init__()
        self.backbone: Stage = BACKBONES.build(backbone)
        self.encoder: Stage = ENCODERS.build(encoder, _get_declared_shapes(self.backbone))
        self.neck: Stage = NECKS.build(neck, _get_declared_shapes(self.encoder))
        self.stride = max(shape.stride for stage in self.get_stages().values() for shape in _get_declared_shapes(stage))

    def insert_attention(self, specs: StageAttentionSpecs | None) -> None:
        """Build the attention blocks that follow each stage.

        They come last, so that under one seed the other modules have the same initial weights with and without them.
        """
        attention_modules: dict[str, nn.Module] = {
            name: LevelAttention(self.get_stages()[name].shapes, spec)
            for name, spec in sorted((specs or {}).items())
            if spec is not None
        }
        self.attention = nn.ModuleDict(attention_modules) if attention_modules else None

    def set_batch_norm_eps(self, epsilons: StageEpsilons | None) -> None:
        """Set the epsilon of every BatchNorm in each stage that `epsilons` names."""
        for stage_name, eps in (epsilons or {}).items():
            for module in self.get_submodule(stage_name).modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eps = eps

    def predict_boxes(self, images: Tensor) -> Candidates:
        return self.predict_from_features(self.extract_features(images))

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Return the head's input feature maps for `images` [B, 3, H, W] of any size."""
        features = self.apply_attention("backbone", self.backbone(self.preprocess_images(images)))
        features = self.apply_attention("encoder", self.encoder(features))
        return self.apply_attention("neck", self.neck(features))

    @abstractmethod
    def predict_from_features(self, features: list[Tensor]) -> Candidates:
        """Return the candidates for the result of `extract_features`."""

    def preprocess_images(self, images: Tensor) -> Tensor:
        """Pad `images` at the right and the bottom to a multiple of the stride, and scale their values to [0, 1]."""
        height, width = get_spatial_size(images)
        if height % self.stride or width % self.stride:
            images = F.pad(images, (0, -width % self.stride, 0, -height % self.stride), value=self.pad_value)
        return images / 255

    def has_attention(self, stage_name: FeatureStageName) -> bool:
        return self.attention is not None and stage_name in self.attention

    def apply_attention(self, stage_name: FeatureStageName, features: list[Tensor]) -> list[Tensor]:
        """Apply the attention blocks that follow a stage, if there are any, to its output `features`."""
        if self.attention is None or stage_name not in self.attention:
            return features
        return self.attention[stage_name](features)

    def get_stages(self) -> dict[FeatureStageName, Stage]:
        """Return the stages that output feature maps, in the order in which they run."""
        return {"backbone": self.backbone, "encoder": self.encoder, "neck": self.neck}

    def check_shapes(self, images: Tensor) -> None:
        images = self.preprocess_images(images)
        image_size = get_spatial_size(images)
        features: Any = images
        for name, stage in self.get_stages().items():
            features = stage(features)
            _check_feature_shapes(features, stage.shapes, image_size, f"The {name} {type(stage).__name__}")
            features = self.apply_attention(name, features)
            _check_feature_shapes(features, stage.shapes, image_size, f"The attention after the {name}")

    def load_pretrained_weights(self) -> None:
        self.backbone.load_pretrained_weights()


def _get_declared_shapes(stage: Stage) -> Sequence[FeatureShape]:
    if not getattr(stage, "shapes", None):
        raise UserError(f"{type(stage).__name__} must set self.shapes to a FeatureShape for each of its outputs.")
    stage.shapes = [FeatureShape(*shape) for shape in stage.shapes]
    return stage.shapes


def _check_feature_shapes(
    features: Any, declared_shapes: Sequence[FeatureShape], image_size: tuple[int, int], description: str
) -> None:
    if not isinstance(features, list | tuple):
        raise UserError(f"{description} must return a list of feature maps, not {type(features).__name__}.")
    height, width = image_size
    expected = [[channels, height // stride, width // stride] for channels, stride in declared_shapes]
    actual = [list(feature_map.shape[1:]) for feature_map in features]
    if actual != expected:
        raise UserError(
            f"{description} returns feature maps of [channels, height, width] {actual} for a {height}x{width} image, "
            f"but the declared `shapes` {list(declared_shapes)} require {expected}."
        )
