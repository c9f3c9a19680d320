"""YOLO11's spatial pyramid pooling, and the attention block that makes it YOLO11-ORS's BRSP (section 2.2)."""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from xraydet.layers.conv import ConvNorm


class SPPF(nn.Module):
    """Concatenates a feature map with its max pooling over 5x5, 9x9 and 13x13 windows."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        hidden_channels = in_channels // 2
        self.reduce = ConvNorm(in_channels, hidden_channels)
        self.merge = ConvNorm(4 * hidden_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        features = [self.reduce(x)]
        for _ in range(3):
            features.append(F.max_pool2d(features[-1], 5, stride=1, padding=2))
        return self.merge(torch.cat(features, 1))


class GCE(nn.Module):
    """Attention within `groups` channel groups: it passes responses above the group's mean and attenuates the rest."""

    def __init__(self, channels: int, *, groups: PositiveInt = 4) -> None:
        super().__init__()
        self.groups = groups
        self.transform = nn.Conv2d(channels, channels, 1)
        self.channel_gate = nn.Sequential(
            nn.Conv2d(channels, channels // 4, 1, groups=groups),
            nn.ReLU(),
            nn.Conv2d(channels // 4, channels, 1, groups=groups),
            nn.Sigmoid(),
        )
        self.spatial_gate = nn.Sequential(nn.Conv2d(channels, groups, 1, groups=groups), nn.Sigmoid())
        self.merge = nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        transformed = self.transform(x)
        weighted = transformed * self.channel_gate(transformed.mean((2, 3), keepdim=True))
        weighted = weighted.unflatten(1, (self.groups, -1)) * self.spatial_gate(weighted).unsqueeze(2)
        response = weighted.float().sigmoid()  # the values are too close to 0.5 for half precision
        mean = response.mean((2, 3, 4), keepdim=True)  # per image, so the result is independent of the batch
        mask = torch.where(response > mean, 1.0, response)  # equation 1
        return x + self.merge(transformed * mask.flatten(1, 2))
