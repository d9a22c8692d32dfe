"""The graph rewrites for OpenVINO preserve the output."""

import pytest
from timm.models.convnext import ConvNeXtBlock
from torch import nn

from fineseg.inference.backends.onnx_runtime import OnnxSession
from fineseg.inference.onnx import tracing
from fineseg.inference.onnx.graph import compute_relative_error, generate_probe_image
from fineseg.inference.onnx.passes import (
    build_inference_graph,
    convert_to_channels_first,
    split_single_channel_resizes,
)
from fineseg.inference.onnx.quantization import Quantizer
from fineseg.models.layers import resize
from tiny import build_tiny_network

PIXELS = generate_probe_image((21, 34))[None]
parametrize_variants = pytest.mark.parametrize("variant", ["torchscript", "dynamo", "INT8"])


def export_graph(network, variant):
    exporter = (
        tracing.export_with_dynamo if variant == "dynamo" else tracing.export_with_torchscript
    )
    model = tracing.export_network(network, exporter, None)
    if variant == "INT8":
        quantizer = Quantizer(model, [PIXELS])
        model = quantizer(quantizer.layers)
    return model


def compute_logits(model, network):
    return OnnxSession(build_inference_graph(model, network.description, None).content, 1)(PIXELS)[
        0
    ]


@parametrize_variants
def test_channels_first_rewrite_preserves_output(variant):
    network = build_tiny_network(3, None)
    block = ConvNeXtBlock(16, mlp_ratio=64, ls_init_value=1.0).eval()  # small weights would fold
    nn.init.normal_(block.norm.weight), nn.init.normal_(block.norm.bias)
    network.model.first = nn.Sequential(network.model.first, block, block)
    model = export_graph(network, variant)
    expected = compute_logits(model, network)
    convert_to_channels_first(model)
    op_types = [node.op_type for node in model.graph.node]
    assert (op_types.count("Transpose"), op_types.count("MatMul")) == (1, 0)
    assert compute_relative_error(compute_logits(model, network), expected) < (
        0.02 if variant == "INT8" else 1e-5
    )


class Gates(nn.Module):
    """Resizes one channel with and without `align_corners`, and then all channels."""

    def __init__(self):
        super().__init__()
        self.gates = nn.ModuleList(nn.Conv2d(16, channels, 3, (2, 3)) for channels in (1, 1, 16))

    def forward(self, x):
        for gate, align_corners in zip(self.gates, (False, True, False), strict=True):
            x = x * resize(gate(x), x.shape[2:], align_corners).sigmoid()
        return x


@parametrize_variants
def test_separable_resize_preserves_output(variant):
    network = build_tiny_network(3, None)
    network.model.first = nn.Sequential(network.model.first, Gates().eval())
    model = export_graph(network, variant)
    expected = compute_logits(model, network)
    split_single_channel_resizes(model.graph)
    assert [node.op_type for node in model.graph.node].count("Resize") == 2 + 2 + 1
    assert compute_relative_error(compute_logits(model, network), expected) < (
        0.02 if variant == "INT8" else 1e-5
    )
