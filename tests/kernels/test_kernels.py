import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton", minversion="3.8")
from fineseg.ops.kernels.launching import SumTerm, add, convolve, resize_and_argmax

pytestmark = pytest.mark.usefixtures("interpreter")
SIZE = (11, 19)  # not a multiple of the tile size


def resize(x, size=SIZE, align_corners=False):
    return F.interpolate(x, size, mode="bilinear", align_corners=align_corners)


def make_feature_maps(channels, *sizes):
    return [torch.randn(2, channels, *size) for size in sizes]


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)


@pytest.mark.parametrize("channels", [1, 19, 130])
def test_add_supports_all_term_options(channels):
    full_size, small, one_pixel = make_feature_maps(channels, SIZE, (4, 7), (1, 1))
    bias, (gate,) = torch.randn(channels), make_feature_maps(1, (6, 10))
    terms = [
        SumTerm(full_size, gate=gate),
        SumTerm(small, bias, relu=True, negated=True),
        SumTerm(one_pixel),
    ]
    expected = (
        full_size * resize(gate).sigmoid()
        - (resize(small) + bias[:, None, None]).relu()
        + one_pixel
    )
    torch.testing.assert_close(add(full_size.shape, terms, relu=True), expected.relu())


@pytest.mark.parametrize(
    ("in_channels", "out_channels", "kernel_size"), [(4, 16, 3), (32, 1, 3), (64, 19, 1)]
)
def test_convolve_with_prologue_and_epilogue(in_channels, out_channels, kernel_size):
    full_size, small = make_feature_maps(in_channels, SIZE, (5, 9))
    (gate,), (residual,) = make_feature_maps(1, SIZE), make_feature_maps(out_channels, (6, 10))
    weight, bias = (
        torch.randn(out_channels, in_channels, kernel_size, kernel_size) / in_channels,
        torch.randn(out_channels),
    )
    offset = torch.randn(in_channels)
    inputs = [SumTerm(full_size, gate=gate), SumTerm(small, offset)]
    actual = convolve(
        (2, out_channels, *SIZE), inputs, weight, bias, True, [SumTerm(residual)], True
    )
    total = full_size * gate.sigmoid() + resize(small) + offset[:, None, None]
    expected = F.conv2d(total, weight, bias, padding="same").relu() + resize(residual)
    torch.testing.assert_close(actual, expected.relu())


def test_fp16_convolution_accumulates_in_fp32():
    x, weight = torch.randn(1, 32, 8, 16).half(), torch.randn(32, 32, 3, 3).half()
    expected = F.conv2d(x.float(), weight.float(), padding=1).half()
    torch.testing.assert_close(
        convolve(x.shape, [SumTerm(x)], weight, None), expected, atol=1e-4, rtol=1e-3
    )


def test_relu_propagates_nan():
    x = torch.full((1, 16, 2, 2), float("nan"))
    assert add(x.shape, [SumTerm(x)], relu=True).isnan().all()


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [SIZE, (5, 6), (3, 4)])
def test_argmax_of_resized_logits(size, align_corners):
    (logits,) = make_feature_maps(7, (5, 6))
    expected = resize(logits, size, align_corners).argmax(1).byte()
    assert torch.equal(resize_and_argmax(logits, size, align_corners), expected)


def test_kernels_compile_for_h100_without_register_spills(monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    script = Path(__file__).with_name("compile_for_h100.py")
    process = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count(" STACK:0 ") == len(process.stdout.splitlines()) == 5
