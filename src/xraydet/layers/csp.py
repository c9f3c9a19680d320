"""Cross-stage partial blocks, in which half of the channels bypass a deeper branch. All keep the spatial size."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from xraydet.layers.conv import ConvNorm, RepConv

UnitBuilder = Callable[[int], nn.Module]
"""Returns a module whose input and output both have the given number of channels."""


class RGCSPELAN(nn.Module):
    """RPR-DETR's backbone block (section 2.2): it concatenates the shortcut with every output of the deep branch.

    Args:
        in_channels: Channels of the input.
        out_channels: Channels of the output.
        depth: The number of 3x3 convolutions in the deep branch.
        hidden_channels: Channels within the deep branch.
    """

    def __init__(self, in_channels: int, out_channels: int, *, depth: int, hidden_channels: int) -> None:
        super().__init__()
        self.split = ConvNorm(in_channels, out_channels)
        self.chain = nn.ModuleList([RepConv(out_channels // 2, hidden_channels)])
        self.chain.extend(ConvNorm(hidden_channels, hidden_channels, 3) for _ in range(depth - 1))
        self.chain.append(ConvNorm(hidden_channels, hidden_channels))
        self.merge = ConvNorm(out_channels // 2 + (depth + 1) * hidden_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        shortcut, deep = self.split(x).chunk(2, 1)
        return self.merge(torch.cat([shortcut, *collect_layer_outputs(self.chain, deep.clone())], 1))


class Residual(nn.Module):
    """Adds its input to the output of `layers`, which run in sequence."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(x)


class CSP(nn.Module):
    """Two parallel 1x1 convolutions, of which the first continues through the units. Both are then concatenated.

    Args:
        in_channels: Channels of the input.
        out_channels: Channels of the output.
        build_unit: Returns one unit.
        repeats: The number of units.
        expansion: The channels of each branch, as a fraction of `out_channels`.
    """

    def __init__(
        self, in_channels: int, out_channels: int, build_unit: UnitBuilder, *, repeats: int, expansion: float = 0.5
    ) -> None:
        super().__init__()
        hidden_channels = int(out_channels * expansion)
        self.deep = nn.Sequential(ConvNorm(in_channels, hidden_channels))
        self.deep.extend([build_unit(hidden_channels) for _ in range(repeats)])
        self.short_cut = ConvNorm(in_channels, hidden_channels)
        self.merge = ConvNorm(2 * hidden_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([self.deep(x), self.short_cut(x)], 1))


class C2f(nn.Module):
    """Concatenates both halves of a 1x1 convolution with the output of every unit, which run on the second half.

    The arguments are those of `CSP`.
    """

    def __init__(
        self, in_channels: int, out_channels: int, build_unit: UnitBuilder, *, repeats: int, expansion: float = 0.5
    ) -> None:
        super().__init__()
        hidden_channels = int(out_channels * expansion)
        self.split = ConvNorm(in_channels, 2 * hidden_channels)
        self.chain = nn.ModuleList(build_unit(hidden_channels) for _ in range(repeats))
        self.merge = ConvNorm((2 + repeats) * hidden_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.split(x)
        _, deep = x.chunk(2, 1)
        return self.merge(torch.cat([x, *collect_layer_outputs(self.chain, deep.clone())], 1))


class RELAN(nn.Module):
    """YOLOv12's R-ELAN: `C2f` without the first half.

    Args:
        in_channels: Channels of the input.
        out_channels: Channels of the output. The units have half as many.
        build_unit: Returns one unit.
        repeats: The number of units.
        residual: Whether the result is scaled by a learned gain for each channel, and added to the input.
    """

    def __init__(
        self, in_channels: int, out_channels: int, build_unit: UnitBuilder, *, repeats: int, residual: bool = False
    ) -> None:
        super().__init__()
        hidden_channels = out_channels // 2
        self.reduce = ConvNorm(in_channels, hidden_channels)
        self.merge = ConvNorm((1 + repeats) * hidden_channels, out_channels)
        self.chain = nn.ModuleList(build_unit(hidden_channels) for _ in range(repeats))
        self.gain = nn.Parameter(torch.full((out_channels,), 0.01)) if residual else None

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.reduce(x)
        merged = self.merge(torch.cat([reduced, *collect_layer_outputs(self.chain, reduced)], 1))
        return merged if self.gain is None else x + self.gain.to(merged.dtype)[:, None, None] * merged


def collect_layer_outputs(layers: Iterable[nn.Module], x: Tensor) -> list[Tensor]:
    """Run `layers` in sequence, and return the output of each.

    Pass a clone of a channel slice. In channels-last format the view is strided, and every consumer would copy it.
    """
    outputs = []
    for layer in layers:
        x = layer(x)
        outputs.append(x)
    return outputs
