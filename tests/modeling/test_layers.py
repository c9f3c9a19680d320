import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from xraydet.layers.copying import copy_module
from xraydet.layers.hypergraph import HypergraphConv
from xraydet.layers.pola import PolaAttention
from xraydet.layers.psa import AreaAttention
from xraydet.layers.pyramid import GCE
from xraydet.layers.resample import CARAFE, SNI, GSConvE, HaarDownsample, HaarUpsample


def test_pola_attention_equals_quadratic_form():
    torch.manual_seed(0)
    pola = PolaAttention(32, 2).double()
    query, key, value, _ = pola.project(torch.randn(1, 6, 32).double()).chunk(4, -1)
    actual = pola._compute_attention(query, key, pola._split_heads(value))[0, 0]

    def compute_similarity(queries, keys):
        return (queries[0, :, :16] / np.log(2)).relu() ** 3 @ ((keys[0, :, :16] / np.log(2)).relu() ** 3).T

    same_sign = compute_similarity(query, key) + compute_similarity(-query, -key)
    opposite_sign = compute_similarity(-query, key) + compute_similarity(query, -key)
    expected = [
        weights @ values / 6 / (weights.mean(1, keepdim=True) + 1e-6)
        for weights, values in ((same_sign, value[0, :, :8]), (opposite_sign, value[0, :, 8:16]))
    ]
    torch.testing.assert_close(actual, torch.cat(expected, 1))


def test_gce_output_is_independent_of_batch():
    gce = GCE(32)
    x = torch.randn(1, 32, 4, 4)
    torch.testing.assert_close(gce(torch.cat([x, 5 + 9 * x]))[:1], gce(x))


def test_haar_downsample_gives_wavelet_coefficients_and_is_invertible():
    assert HaarDownsample()(torch.tensor([[[[1.0, 2], [4, 8]]]])).flatten().tolist() == [7.5, -4.5, -2.5, 1.5]
    x = torch.randn(2, 8, 4, 6)
    torch.testing.assert_close(HaarUpsample()(HaarDownsample()(x)), x)


def test_sni_preserves_channel_sums():
    x = torch.randn(2, 8, 4, 6)
    torch.testing.assert_close(SNI()(x).sum((2, 3)), x.sum((2, 3)))


def test_gsconve_puts_strided_convolution_in_even_channels():
    module = GSConvE(8, 8).eval()
    x = torch.randn(2, 8, 4, 6)
    torch.testing.assert_close(module(x)[:, ::2], module.reduce(x))


def test_carafe_with_uniform_kernels_is_box_filter():
    carafe = CARAFE(8).eval()
    torch.nn.init.zeros_(carafe.kernels[1].norm.weight)
    x = torch.randn(1, 8, 6, 7)
    torch.testing.assert_close(carafe(x), F.interpolate(F.avg_pool2d(x, 5, 1, 2), scale_factor=2.0))


@torch.no_grad()
def test_area_attention_mixes_locations_only_within_horizontal_band():
    attention = AreaAttention(64, area_count=4).eval()
    torch.nn.init.zeros_(attention.local.conv.weight)
    x = torch.randn(2, 64, 8, 6)
    changed = x.clone()
    changed[1, :, 2, 0] += 1
    expected = torch.zeros(2, 8, 6, dtype=torch.bool)
    expected[1, 2:4] = True
    assert torch.equal((attention(changed) != attention(x)).any(1), expected)


@torch.no_grad()
def test_hypergraph_conv_equals_multi_head_form():
    layer = HypergraphConv(32, edge_count=3).eval().double()
    x = torch.randn(2, 32, 4, 5).double()
    tokens = x[1].flatten(1).T
    offsets = layer.prototype_offsets(torch.cat([tokens.mean(0), tokens.amax(0)]))
    prototypes = layer.prototypes.view(3, 2, 16) + offsets.view(3, 2, 16)
    logits = torch.einsum("nhd,ehd->hne", layer.query(tokens).view(20, 2, 16), prototypes).mean(0) / 4
    participation = logits.softmax(0)
    edges = F.gelu(layer.edge_projection(participation.T @ tokens))
    torch.testing.assert_close(layer(x)[1].flatten(1).T, tokens + F.gelu(layer.node_projection(participation @ edges)))


def test_copy_module_keeps_hooks_and_tied_weights_but_shares_nothing_with_the_source():
    source = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    source[1].weight = source[0].weight
    source[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    inputs = torch.ones(1, 2)
    expected = source(inputs)
    copy = copy_module(source)
    assert torch.equal(copy(inputs), expected)
    assert copy[1].weight is copy[0].weight

    copy[1].register_forward_hook(lambda module, inputs, output: output + 1)
    copy[1].register_buffer("offset", torch.zeros(1), persistent=False)
    nn.init.zeros_(copy[0].weight)
    assert torch.equal(source(inputs), expected)
    assert not copy[0]._non_persistent_buffers_set | source[1]._non_persistent_buffers_set
