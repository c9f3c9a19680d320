"""A model with the optimizations for inference that every backend shares."""

from typing import cast

from torch import Tensor, nn

from xraydet.acceleration.foreground import CropRegion, extract_crop_features
from xraydet.acceleration.sparse_boxes import make_box_branches_sparse, predict_sparse_boxes
from xraydet.layers.copying import copy_module
from xraydet.modeling import DetectionModel, Detector
from xraydet.modeling.heads.yolo import YOLO11Head, YOLOv8Head
from xraydet.modeling.meta_arch import FasterRCNN
from xraydet.structures import Candidates


class InferenceModel(nn.Module):
    """Wraps a copy of `fused_model`, the result of `fuse_model`.

    An optimization applies only to the exact class that it was written for, since a subclass may compute otherwise.
    """

    def __init__(self, fused_model: DetectionModel) -> None:
        super().__init__()
        self.model = copy_module(fused_model)
        # The types are checked here, since torch.export replaces submodules with proxies of another type.
        self.is_builtin_detector = type(self.model) in (Detector, FasterRCNN)
        self.has_sparse_boxes = False
        if type(self.model) is Detector and type(self.model.head) in (YOLO11Head, YOLOv8Head):
            make_box_branches_sparse(cast(YOLO11Head, self.model.head))
            self.has_sparse_boxes = True
        self.eval()

    def forward(
        self, images: Tensor, crop_region: CropRegion | None = None, min_score: float | Tensor | None = None
    ) -> Candidates:
        """Return the candidates of `images` [B, 3, H, W].

        Args:
            images: RGB with values from 0 to 255.
            crop_region: If given, the images are crops with only air around them, and the boxes are on their canvases.
            min_score: If given, boxes that score less may be wrong. It is a tensor while a graph is exported.
        """
        model = cast(Detector, self.model)
        min_score = min_score if self.has_sparse_boxes else None
        if not self.is_builtin_detector:
            boxes, scores = model.predict_boxes(images)
        elif crop_region is None:
            boxes, scores = _run_head(model, model.extract_features(images), min_score)
        else:
            features = extract_crop_features(model, images, crop_region)
            if not model.head.is_fully_convolutional:
                # Zeros, since such a head would find objects in replicated border features.
                levels = zip(features, model.neck.shapes, strict=True)
                return _run_head(model, [crop_region.pad_with_zeros(x, shape.stride) for x, shape in levels], min_score)
            boxes, scores = _run_head(model, features, min_score)
        return Candidates(boxes if crop_region is None else crop_region.translate_boxes(boxes), scores)


def _run_head(model: Detector, features: list[Tensor], min_score: float | Tensor | None) -> Candidates:
    if min_score is not None:
        return predict_sparse_boxes(cast(YOLO11Head, model.head), features, min_score)
    return model.predict_from_features(features)
