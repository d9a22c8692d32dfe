from types import SimpleNamespace

import pytest
import torch
from mmseg.models.losses import CrossEntropyLoss
from mmseg.structures import OHEMPixelSampler

from fineseg.models.decode_head import StaticOHEMSampler
from fineseg.models.loss_adapters import apply_loss
from fineseg.utils.profiling import OperatorCounter


def make_batch(seed, ignored_fraction):
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(2, 4, 9, 11, generator=generator)
    labels = torch.randint(4, (2, 1, 9, 11), generator=generator)
    ignored = torch.rand(labels.shape, generator=generator) < ignored_fraction
    return logits, labels.masked_fill(ignored, 255)


@pytest.mark.parametrize("thresh", [None, 0.01, 0.7])
@pytest.mark.parametrize("min_kept", [2, 40, 99, 500])
@pytest.mark.parametrize("ignored_fraction", [0, 0.6, 1])
def test_selection_matches_mmseg(thresh, min_kept, ignored_fraction):
    context = SimpleNamespace(loss_decode=CrossEntropyLoss(), ignore_index=255)
    for seed in range(5):
        batch = make_batch(seed, ignored_fraction)
        with OperatorCounter() as counter:
            actual = StaticOHEMSampler(context, thresh, min_kept).sample(*batch)
        assert actual.equal(OHEMPixelSampler(context, thresh, min_kept).sample(*batch))
        assert not counter.synchronizations


@pytest.mark.parametrize("ignored_fraction", [0, 0.6, 1])
def test_valid_pixel_mean_matches_mmseg(ignored_fraction):
    logits, labels = make_batch(0, ignored_fraction)
    loss, weight = CrossEntropyLoss(avg_non_ignore=True), torch.rand(2, 9, 11)
    expected = loss(logits, labels[:, 0], weight, ignore_index=255)
    torch.testing.assert_close(apply_loss(loss, logits, labels[:, 0], weight, 255), expected)
