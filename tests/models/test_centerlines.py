import numpy as np
import pytest
import torch
from skimage.morphology import dilation, disk, erosion

from fineseg.models.losses import CentreLineLoss, extract_centerlines

LARGE_LOGIT = 30.0


def make_bar_mask(width):
    mask = torch.zeros(1, 1, 20, 30)
    mask[..., 10 : 10 + width] = 1
    return mask


@pytest.mark.parametrize(
    ("width", "columns"), [(1, [10]), (2, [10, 11]), (5, [12]), (8, [13, 14]), (9, [])]
)
def test_centerline_of_bar(width, columns):
    expected = torch.zeros(1, 1, 20, 30)
    expected[..., columns] = 1
    assert torch.equal(extract_centerlines(make_bar_mask(width), depth=4), expected)


@pytest.mark.parametrize("seed", range(5))
def test_centerlines_equal_morphological_skeleton(seed):
    mask = dilation(np.random.default_rng(seed).random((40, 50)) > 0.96, disk(2))
    actual = extract_centerlines(torch.tensor(mask).float()[None, None], depth=3)[0, 0]
    expected = np.zeros_like(mask)
    for _ in range(3):
        eroded = erosion(mask, disk(1))
        expected |= mask & ~dilation(eroded, disk(1))
        mask = eroded
    assert np.array_equal(actual, expected)


def test_loss_penalizes_gaps_but_not_width():
    target, loss = make_bar_mask(5), CentreLineLoss(loss_weight=2)
    logits = torch.full_like(target, -LARGE_LOGIT)
    logits[..., 12] = LARGE_LOGIT
    assert loss(logits, target) == pytest.approx(0, abs=1e-6)
    logits[..., :3, :] = -LARGE_LOGIT
    assert loss(logits, target) == pytest.approx(2 * 3 / 100)


def test_only_centerlines_get_gradient():
    logits = torch.zeros(1, 1, 20, 30, requires_grad=True)
    CentreLineLoss()(logits, make_bar_mask(5)).backward()
    assert logits.grad.any(2).flatten().nonzero().flatten().tolist() == [12]
    assert (logits.grad[..., 12] < 0).all()


@pytest.mark.parametrize("fill", [0, 1, 255])
def test_loss_is_zero_for_empty_full_and_ignored_masks(fill):
    assert CentreLineLoss()(torch.zeros(2, 1, 8, 8), torch.full((2, 8, 8), float(fill))) == 0
