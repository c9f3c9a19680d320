"""YOLOv13's hypergraph attention (Lei et al., 2025): HyperACE, and the gates that distribute its output."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xraydet.layers.conv import ConvNorm
from xraydet.layers.csp import CSP, collect_layer_outputs
from xraydet.layers.yolo_blocks import build_separable_c3k
from xraydet.ops.grids import feature_map_to_tokens, get_spatial_size, tokens_to_feature_map

HEAD_DIM = 16


class HypergraphConv(nn.Module):
    """Gathers the locations of a feature map into `edge_count` soft hyperedges, and adds the edges back to them."""

    def __init__(self, channels: int, edge_count: int) -> None:
        super().__init__()
        self.prototypes = nn.Parameter(nn.init.xavier_uniform_(torch.empty(edge_count, channels)))
        self.prototype_offsets = nn.Linear(2 * channels, edge_count * channels)
        self.query = nn.Linear(channels, channels)
        self.dropout = nn.Dropout(0.1)
        self.edge_projection = nn.Linear(channels, channels)
        self.node_projection = nn.Linear(channels, channels)
        # The mean over heads of scaled dot products is one dot product over all channels.
        self.logit_scale = HEAD_DIM**-0.5 / (channels // HEAD_DIM)

    def forward(self, x: Tensor) -> Tensor:
        tokens = feature_map_to_tokens(x)  # [B, N, C]
        context = torch.cat([tokens.mean(1), tokens.amax(1)], -1)
        prototypes = self.prototypes + self.prototype_offsets(context).unflatten(-1, self.prototypes.shape)
        logits = (self.logit_scale * prototypes) @ self.query(tokens).mT  # [B, edges, N]
        participation = self.dropout(logits).softmax(-1)  # over the locations, not over the edges
        edges = F.gelu(self.edge_projection(participation @ tokens))
        messages = F.gelu(self.node_projection(participation.mT @ edges))
        return x + tokens_to_feature_map(messages, get_spatial_size(x))


class HyperACE(nn.Module):
    """Fuses three levels at the middle resolution, and refines them in two global branches and a local one.

    Args:
        in_channels: The channels of each level, highest resolution first.
        out_channels: Channels of the output. The branches have half as many.
        repeats: The number of units in the local branch.
        edge_count: The number of hyperedges in each global branch.
    """

    def __init__(self, in_channels: Sequence[int], out_channels: int, *, repeats: int, edge_count: int) -> None:
        super().__init__()
        half = out_channels // 2
        build_hypergraph_conv = partial(HypergraphConv, edge_count=edge_count)
        self.fuse = ConvNorm(sum(in_channels), out_channels)
        self.split = ConvNorm(out_channels, 3 * half)
        self.chain = nn.ModuleList(build_separable_c3k(half, expansion=0.5) for _ in range(repeats))
        self.global_branches = nn.ModuleList(
            CSP(half, half, build_hypergraph_conv, repeats=1, expansion=1.0) for _ in range(2)
        )
        self.merge = ConvNorm((4 + repeats) * half, out_channels)

    def forward(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> Tensor:
        x = self.fuse(torch.cat([F.avg_pool2d(fine, 2), middle, F.interpolate(coarse, scale_factor=2.0)], 1))
        shortcut, global_input, local_input = self.split(x).chunk(3, 1)
        global_input = global_input.clone()  # four convolutions would each copy the slice
        first_global, second_global = (branch(global_input) for branch in self.global_branches)
        local_outputs = collect_layer_outputs(self.chain, local_input.clone())
        return self.merge(torch.cat([shortcut, first_global, local_input, *local_outputs, second_global], 1))


class FullPADGate(nn.Module):
    """Adds a context to a feature map with a learned scalar gain, after a 1x1 convolution if their channels differ.

    The gain starts at 0, so the modules that compute the context get no gradient in the first step.
    """

    def __init__(self, context_channels: int, channels: int) -> None:
        super().__init__()
        self.project = build_projection(context_channels, channels)
        self.gain = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        return x + self.gain.to(x.dtype) * self.project(context)


def build_projection(in_channels: int, out_channels: int) -> nn.Module:
    """Return a 1x1 convolution, or the identity if the channels are equal."""
    return nn.Identity() if in_channels == out_channels else ConvNorm(in_channels, out_channels)
