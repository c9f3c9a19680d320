"""ResNet (He et al., 2016), and ResNet-D (He et al., 2019) as RT-DETR has it."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from xraydet.config.model import MinLevel
from xraydet.errors import UserError
from xraydet.extras import format_install_command
from xraydet.layers.conv import ConvNorm
from xraydet.layers.resample import HaarDownsample
from xraydet.modeling.stages import SequentialBackbone
from xraydet.registry import BACKBONES

Variant = Literal["d", "plain"]

BLOCK_COUNTS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}
STANDARD_WIDTH = 64
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
DEFAULT_TIMM_TAGS = {
    "resnet18": "a1_in1k",
    "resnet34": "a1_in1k",
    "resnet50": "tv_in1k",  # as in torchvision's Faster R-CNN. The features of a1_in1k are up to 16 times as large
    "resnet18d": "ra2_in1k",
    "resnet34d": "ra2_in1k",
    "resnet50d": "ra2_in1k",
}


class BasicBlock(nn.Module):
    """Two 3x3 convolutions, the first with `stride`, whose result is added to that of the module `shortcut`."""

    expansion = 1

    def __init__(self, in_channels: int, channels: int, stride: int, shortcut: nn.Module) -> None:
        super().__init__()
        self.short_cut = shortcut
        self.body = nn.Sequential(
            ConvNorm(in_channels, channels, 3, stride=stride, activation=nn.ReLU),
            ConvNorm(channels, channels, 3, activation=None),
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x).add_(self.short_cut(x)), inplace=True)


class Bottleneck(nn.Module):
    """Like `BasicBlock`, with a 1x1 convolution to `channels`, a 3x3 with `stride`, and a 1x1 to four times as many."""

    expansion = 4

    def __init__(self, in_channels: int, channels: int, stride: int, shortcut: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(
            ConvNorm(in_channels, channels, activation=nn.ReLU),
            ConvNorm(channels, channels, 3, stride=stride, activation=nn.ReLU),
            ConvNorm(channels, self.expansion * channels, activation=None),
        )
        self.short_cut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x).add_(self.short_cut(x)), inplace=True)


@BACKBONES.register("resnet", capture_safe=True)
class ResNet(SequentialBackbone):
    """A ResNet with basic blocks, or at depth 50 with bottlenecks.

    If it is `plain` or `pretrained`, it is exactly timm's model: it normalizes its input by ImageNet's statistics, and
    has PyTorch's BatchNorm settings. Otherwise it has RT-DETR's projection in the first shortcut at any depth.

    Args:
        depth: The number of layers.
        variant: `d` has a stem of three 3x3 convolutions, and shortcuts that downsample by average pooling. `plain`
            has one 7x7 convolution, and strided shortcuts.
        width: The channels of the stem's output. Those of all levels are proportional to it.
        pool: The stem's downsampling: max pooling, or a Haar wavelet transform.
        pretrained: Whether a new run downloads timm's ImageNet weights.
        timm_tag: Selects other weights of the same architecture in timm, such as `a1_in1k`.
        freeze_norm: Whether BatchNorm keeps its statistics and parameters in training. By default it does in a
            pretrained ResNet-50, as in the recipes of torchvision and RT-DETR.
        min_level: The first level that is returned.
    """

    input_mean: Tensor
    input_std: Tensor

    def __init__(
        self,
        *,
        depth: Literal[18, 34, 50] = 18,
        variant: Variant = "d",
        width: Annotated[int, Field(gt=0, le=256, multiple_of=8)] = STANDARD_WIDTH,
        pool: Literal["max", "haar"] = "max",
        pretrained: bool = False,
        timm_tag: Annotated[str, Field(pattern=r"^\w+$")] | None = None,
        freeze_norm: bool | None = None,
        min_level: MinLevel = 3,
    ) -> None:
        if pretrained and (pool != "max" or width != STANDARD_WIDTH):
            raise UserError(
                f"No ImageNet weights fit a ResNet with pool={pool} and width={width}. They need pool=max and "
                f"width={STANDARD_WIDTH}. Set those under model.backbone, or model.backbone.pretrained=false."
            )
        matches_timm = pretrained or variant == "plain"
        stem = _build_stem(variant, width)
        stem.append(HaarDownsample() if pool == "haar" else nn.MaxPool2d(3, stride=2, padding=1))
        block_class = Bottleneck if depth == 50 else BasicBlock
        in_channels = 4 * width if pool == "haar" else width
        levels: list[list[nn.Module]] = []
        level_channels = []
        for level, block_count in enumerate(BLOCK_COUNTS[depth]):
            channels = width * 2**level
            out_channels = block_class.expansion * channels
            stride = 2 if level else 1
            shortcut = nn.Sequential()
            if stride > 1 or in_channels != out_channels or not matches_timm:
                shortcut = _build_projection(variant, in_channels, out_channels, stride)
            blocks = [block_class(in_channels, channels, stride, shortcut)]
            blocks += [block_class(out_channels, channels, 1, nn.Sequential()) for _ in range(block_count - 1)]
            levels.append([*blocks] if level else [*stem, *blocks])
            level_channels.append(out_channels)
            in_channels = out_channels
        super().__init__(levels, level_channels, min_level)

        architecture = f"resnet{depth}d" if variant == "d" else f"resnet{depth}"
        self.timm_name = f"{architecture}.{timm_tag or DEFAULT_TIMM_TAGS[architecture]}" if pretrained else None
        self.normalizes_input = matches_timm
        self.freeze_norm = pretrained and depth == 50 if freeze_norm is None else freeze_norm
        if matches_timm:
            self.register_buffer("input_mean", torch.tensor(IMAGENET_MEAN)[:, None, None], persistent=False)
            self.register_buffer("input_std", torch.tensor(IMAGENET_STD)[:, None, None], persistent=False)
        for layer in _iterate_conv_norms(self):
            if matches_timm:
                nn.init.kaiming_normal_(layer.conv.weight, mode="fan_out", nonlinearity="relu")
                layer.norm = nn.BatchNorm2d(layer.norm.num_features)
            layer.norm.requires_grad_(not self.freeze_norm)
        self.train()

    def forward(self, x: Tensor) -> list[Tensor]:
        return super().forward((x - self.input_mean) / self.input_std if self.normalizes_input else x)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_norm:
            for layer in _iterate_conv_norms(self):
                layer.norm.eval()
        return self

    def load_pretrained_weights(self) -> None:
        if self.timm_name is None:
            return
        source = _download_timm_model(self.timm_name)
        convs = [module for module in source.modules() if isinstance(module, nn.Conv2d)]
        norms = [module for module in source.modules() if isinstance(module, nn.BatchNorm2d)]
        for layer, conv, norm in zip(_iterate_conv_norms(self), convs, norms, strict=True):
            layer.conv.load_state_dict(conv.state_dict())
            layer.norm.load_state_dict(norm.state_dict())


def _build_stem(variant: Variant, width: int) -> list[nn.Module]:
    if variant == "plain":
        return [ConvNorm(3, width, 7, stride=2, activation=nn.ReLU)]
    return [
        ConvNorm(3, width // 2, 3, stride=2, activation=nn.ReLU),
        ConvNorm(width // 2, width // 2, 3, activation=nn.ReLU),
        ConvNorm(width // 2, width, 3, activation=nn.ReLU),
    ]


def _build_projection(variant: Variant, in_channels: int, out_channels: int, stride: int) -> nn.Sequential:
    if variant == "d" and stride > 1:
        return nn.Sequential(nn.AvgPool2d(stride, ceil_mode=True), ConvNorm(in_channels, out_channels, activation=None))
    return nn.Sequential(ConvNorm(in_channels, out_channels, stride=stride, activation=None))


def _iterate_conv_norms(module: nn.Module) -> Iterator[ConvNorm]:
    """Yield the ConvNorm layers under `module` in timm's order, in which a block's shortcut follows its body."""
    if isinstance(module, ConvNorm):
        yield module
    for child in (module.body, module.short_cut) if isinstance(module, BasicBlock) else module.children():
        yield from _iterate_conv_norms(child)


def _download_timm_model(name: str) -> nn.Module:
    try:
        import timm
    except ImportError:
        raise UserError(f"model.backbone.pretrained=true needs timm. Run: {format_install_command('timm')}") from None
    try:
        weights_config = timm.get_pretrained_cfg(name)
        if weights_config is None or (weights_config.mean, weights_config.std) != (IMAGENET_MEAN, IMAGENET_STD):
            raise UserError(
                f"The weights {name} do not expect ImageNet's input normalization. Choose another "
                f"model.backbone.timm_tag, or model/backbone=timm model.backbone.model={name}."
            )
        with torch.random.fork_rng(devices=[]):
            return timm.create_model(name, pretrained=True)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"timm cannot provide the weights of {name}. Check model.backbone.timm_tag and the connection to the "
            f"Hugging Face Hub, or set model.backbone.pretrained=false. {error!s:.300}"
        ) from None
