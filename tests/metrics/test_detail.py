"""IoU, Dice, BIoU, mBA and clDice against reference implementations."""

import cv2
import numpy as np
import pytest

from fineseg.metrics import Accumulator, bitmap, score_pair
from fineseg.ops.masks import threshold_probability
from metrics.reference_detail import REFERENCE_METRICS
from metrics.shapes import generate_mask_pairs, generate_masks, unpack_bitmap


def test_optional_metrics_match_reference():
    pairs = list(generate_mask_pairs(5, 150))
    # Large enough for mBA's five radii to differ, and for BIoU's band to exceed a 64-bit word.
    for pair, size in zip(pairs[:6], [(1500, 700), (3400, 200), (130, 2500)] * 2, strict=True):
        pairs.append([cv2.resize(array, size, interpolation=cv2.INTER_NEAREST) for array in pair])
    accumulator, expected = Accumulator(), []
    for prediction, target in pairs:
        scores = score_pair(prediction, target, extra=REFERENCE_METRICS)
        expected.append(
            [reference(prediction > 128, target > 128) for reference in REFERENCE_METRICS.values()]
        )
        assert [scores[name] for name in REFERENCE_METRICS] == pytest.approx(
            expected[-1], abs=1e-12
        )
        accumulator.add(scores)
    assert [accumulator.mean()[name] for name in REFERENCE_METRICS] == pytest.approx(
        np.mean(expected, axis=0)
    )


@pytest.mark.parametrize("radius", [1, 2, 7, 31, 64, 70])
def test_morphology_matches_opencv(radius):
    kernel_size = (2 * radius + 1,) * 2
    for mask in generate_masks(radius, 12):
        packed, width, values = bitmap.pack_mask(mask), mask.shape[1], mask.view(np.uint8)
        dilated = cv2.dilate(values, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, kernel_size))
        eroded = cv2.erode(values, np.ones(kernel_size, np.uint8), borderValue=0)
        assert np.array_equal(
            unpack_bitmap(bitmap.dilate_disk(packed, radius).copy(), width), dilated
        )
        assert np.array_equal(bitmap.erode_square(packed, radius), bitmap.pack_mask(eroded))
        assert bitmap.count_bits(packed) == mask.sum()


@pytest.mark.parametrize("threshold", [0.1, 0.5, 0.8])
def test_iou_and_dice_count_pixels_over_all_images(threshold):
    accumulator, masks, targets = Accumulator(), [], []
    for prediction, target in generate_mask_pairs(6, 60):
        scores = score_pair(prediction, target, threshold)
        mask, target = threshold_probability(prediction, threshold).ravel(), target.ravel() > 0
        union = (mask | target).sum()
        assert scores["IoU"] == ((mask & target).sum() / union if union else 1)
        accumulator.add(scores)
        masks.append(mask)
        targets.append(target)
    mask, target = np.concatenate(masks), np.concatenate(targets)
    assert accumulator.mean()["IoU"] == (mask & target).sum() / (mask | target).sum()
    assert accumulator.mean()["Dice"] == 2 * (mask & target).sum() / (mask.sum() + target.sum())
    assert accumulator.compute_overlap(threshold) == accumulator.compute_overlap()
