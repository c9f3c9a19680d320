"""Any timm model as a backbone."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from xraydet.config.base import ImageSide
from xraydet.config.model import MinLevel
from xraydet.errors import UserError
from xraydet.extras import format_install_command
from xraydet.layers.conv import build_batch_norm
from xraydet.modeling.stages import Stage
from xraydet.registry import BACKBONES
from xraydet.structures import FeatureShape

PROBE_IMAGE_SIDE = 256
MAX_LEVEL = 5


@BACKBONES.register("timm")
class TimmBackbone(Stage):
    """The last feature maps of a timm model.

    Args:
        model: The name of the model in timm.
        pretrained: Whether a new run downloads timm's weights. Inputs are then normalized as those weights expect.
        img_size: For models that derive their attention windows from it. They still take inputs of any size.
        unstride: The name of a convolution whose stride is set to 1, for a model whose total stride is 64.
        widen: The output channels of a 1x1 convolution that is appended to the last level.
        min_level: The first level that is returned, where the last one counts as P5.
    """

    def __init__(
        self,
        *,
        model: str,
        pretrained: bool = False,
        img_size: ImageSide | None = None,
        unstride: str | None = None,
        widen: Annotated[int, Field(gt=0, le=8192)] | None = None,
        min_level: MinLevel = 3,
    ) -> None:
        super().__init__()
        self.model_name = model
        self.pretrained = pretrained
        self.img_size = img_size
        self.num_levels = MAX_LEVEL + 1 - min_level
        self.body = _create_timm_model(model, img_size, self.num_levels)
        if pretrained:
            for name in ("mean", "std"):
                self.register_buffer(name, torch.tensor(self.body.pretrained_cfg[name])[:, None, None])
        if unstride:
            conv = dict(self.body.named_modules()).get(unstride)
            if not isinstance(conv, nn.Conv2d):
                raise UserError(f"unstride='{unstride}' is not a convolution of {model}.")
            conv.stride = (1, 1)
        self.outputs_nhwc = getattr(self.body, "output_fmt", "NCHW") == "NHWC"
        self.tail = nn.Sequential()
        if widen:
            conv = nn.Conv2d(self.body.feature_info.channels()[-1], widen, 1, bias=False)
            self.tail.extend([conv, build_batch_norm(widen), nn.ReLU()])
        self.shapes = self._infer_output_shapes()

    def forward(self, x: Tensor) -> list[Tensor]:
        if self.pretrained:
            x = (x - self.get_buffer("mean")) / self.get_buffer("std")
        features = self.body(x)
        if self.outputs_nhwc:
            features = [feature_map.permute(0, 3, 1, 2) for feature_map in features]
        return [*features[:-1], self.tail(features[-1])]

    def load_pretrained_weights(self) -> None:
        if self.pretrained:
            source = _create_timm_model(self.model_name, self.img_size, self.num_levels, pretrained=True)
            self.body.load_state_dict(source.state_dict())

    def _infer_output_shapes(self) -> list[FeatureShape]:
        try:
            with torch.no_grad():
                features = self.eval()(torch.zeros(1, 3, PROBE_IMAGE_SIDE, PROBE_IMAGE_SIDE))
        except (AssertionError, RuntimeError) as error:
            raise UserError(
                f"The timm model {self.model_name} takes one input size only, but a backbone must take any: {error}"
            ) from None
        self.train()
        return [FeatureShape(x.shape[1], PROBE_IMAGE_SIDE // x.shape[-1]) for x in features]


def _create_timm_model(name: str, img_size: int | None, num_levels: int, *, pretrained: bool = False) -> Any:
    try:
        import timm
    except ImportError:
        raise UserError(f"This backbone needs timm. Run: {format_install_command('timm')}") from None
    if not timm.is_model(name) or ":" in name:  # with `hf-hub:`, a checkpoint could trigger a download
        raise UserError(f"timm has no model '{name}'. timm.list_models() gives their names.")
    out_indices = tuple(range(-num_levels, 0))
    try:
        return timm.create_model(name, pretrained, features_only=True, out_indices=out_indices, img_size=img_size)
    except (RuntimeError, AssertionError, IndexError, TypeError, OSError) as error:
        requested = "the weights" if pretrained else f"{num_levels} feature maps"
        raise UserError(f"timm cannot provide {requested} of {name}: {error}") from None
