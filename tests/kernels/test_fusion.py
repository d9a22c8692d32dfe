from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytest.importorskip("triton", minversion="3.8")
from fineseg.catalog import load_config
from fineseg.checkpoint.from_config import build_metadata
from fineseg.checkpoint.io import build_model
from fineseg.models.deploy import InferenceNetwork, fuse_segmentor
from fineseg.ops.kernels import launching
from fineseg.ops.kernels.fusion import count_traffic, fuse_graph, trace_function

pytestmark = pytest.mark.usefixtures("interpreter")


def count_calls(graph):
    nodes = [node for node in graph.graph.nodes if node.op == "call_function"]
    return Counter(node.target.__name__.removesuffix(".default") for node in nodes)


def make_input(channels=16):
    return torch.randn(1, 6, 10, channels).permute(0, 3, 1, 2)


def make_conv(*args, **kwargs):
    return nn.Conv2d(*args, **kwargs).to(memory_format=torch.channels_last)


def resize(x, **options):
    return F.interpolate(x, mode="bilinear", **options)


@torch.no_grad()
def fuse_and_compare(function):
    """Trace on one input, compare with `function` on another, and return the call counts."""
    fused, other = fuse_graph(trace_function(function, make_input())), make_input()
    torch.testing.assert_close(fused(other), function(other))
    return count_calls(fused)


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)


def test_gate_convolution_and_sum_are_fused():
    gate, narrow = make_conv(16, 1, 1, stride=2), make_conv(16, 16, 3, padding=1)

    def function(x):
        return (narrow(resize(gate(x), size=(6, 10)).sigmoid() * x).relu_() - x).relu()

    assert fuse_and_compare(function) == {"convolution": 1, "add": 1, "convolve": 1}


def test_wide_convolution_bias_moves_to_next_kernel():
    wide, projection, narrow = (
        make_conv(16, 80, 1),
        make_conv(80, 16, 1),
        make_conv(16, 16, 3, padding=1),
    )
    assert fuse_and_compare(lambda x: narrow(projection(wide(x)))) == {
        "convolution": 2,
        "add": 1,
        "convolve": 1,
    }


def test_node_with_two_users_is_computed_once():
    narrow = make_conv(16, 16, 1)

    def function(x):
        y = narrow(x)
        return y.relu() + y, y + y

    assert fuse_and_compare(function) == {"convolve": 1, "add": 2}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: resize(x, size=(9, 13), align_corners=True),
        lambda x: resize(x, scale_factor=1.7),
        lambda x: torch.add(x, x.sin(), alpha=2),
        lambda x: x + x.mean((2, 3), keepdim=True) + 1,
        lambda x: x.sigmoid() * x,
        lambda x: x.contiguous().relu().view(1, -1),
        lambda x: x.double().relu(),
    ],
)
def test_unsupported_patterns_are_not_fused(function):
    assert not {"add", "convolve"} & set(fuse_and_compare(function))


def test_traffic_matches_manual_count():
    narrow = make_conv(16, 16, 1)
    traced = trace_function(lambda x: narrow(x).relu(), make_input())
    feature_map_bytes, parameter_bytes = 2 * 16 * 6 * 10, 2 * (16 * 16 + 16)
    assert count_traffic(traced) == (3, 6 * feature_map_bytes + parameter_bytes)
    assert count_traffic(fuse_graph(traced)) == (1, 2 * feature_map_bytes + parameter_bytes)


@pytest.mark.parametrize("name", ["udun_r18", "mpdnet_r18"])
@torch.no_grad()
def test_fused_network_matches_eager_logits(name, monkeypatch):
    monkeypatch.setattr(launching, "TILE_ROWS", 64)  # the interpreter's cost is per tile
    monkeypatch.setattr(launching, "TILE_COLUMNS", 64)
    monkeypatch.setattr(launching, "SUM_BLOCK_SIZE", 2**16)
    metadata = build_metadata(load_config(name))
    model = build_model(metadata, None, Path(name))
    for key, value in model.state_dict().items():
        if key.endswith(("bias", "running_mean")):
            value.normal_(std=0.1)
    network = InferenceNetwork(fuse_segmentor(model), metadata)
    example, pixels = torch.randint(256, (2, 1, 35, 50, 3), dtype=torch.uint8)
    fused, expected = fuse_graph(trace_function(network, example)), network(pixels)
    assert not {"relu", "add.Tensor", "sigmoid"} & set(count_calls(fused))
    torch.testing.assert_close(fused(pixels), expected, atol=1e-5 * expected.abs().max(), rtol=0)
