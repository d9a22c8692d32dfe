from contextlib import nullcontext

import pytest
import torch
from torch import nn

from fineseg.models.layers import BATCH_NORM, ConvBNReLU, checkpoint_activations
from fineseg.utils.profiling import measure_peak_bytes


def measure_step(context, autocast):
    torch.manual_seed(0)
    blocks = nn.ModuleList(ConvBNReLU(4, 4, 1, BATCH_NORM) for _ in range(12))
    blocks[3].eval()
    image = torch.randn(2, 4, 32, 32)

    def run_step():
        with torch.autocast("cpu", enabled=autocast), context(blocks):
            x = skip = blocks[0](image)
            for block in blocks[1:]:
                x = block(x) + skip
        x.float().square().mean().backward()

    peak_bytes = measure_peak_bytes(run_step, image.device)
    assert "forward" not in vars(blocks[0])
    return peak_bytes, [parameter.grad for parameter in blocks.parameters()], list(blocks.buffers())


@pytest.mark.parametrize("autocast", [False, True])
def test_checkpointing_preserves_gradients_and_buffers_with_less_memory(autocast):
    (checkpointed_peak, *actual), (baseline_peak, *expected) = (
        measure_step(checkpoint_activations, autocast),
        measure_step(nullcontext, autocast),
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert checkpointed_peak < 0.6 * baseline_peak
