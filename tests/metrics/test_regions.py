"""The region metrics against PySODMetrics."""

import numpy as np
import py_sod_metrics as sod
import pytest

from fineseg.metrics import Accumulator, score_pair
from metrics.shapes import generate_mask_pairs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


class FiniteSMeasure(sod.Smeasure):
    """The one deviation: an empty quadrant has weight 0, where PySODMetrics returns NaN."""

    def ssim(self, pred, gt):
        return super().ssim(pred, gt) if pred.size else 0


def compute_reference_scores(pairs):
    results = {}
    for metric in (
        sod.Fmeasure(),
        sod.WeightedFmeasure(),
        sod.MAE(),
        FiniteSMeasure(),
        sod.Emeasure(),
    ):
        for pair in pairs:
            metric.step(*pair)
        results |= metric.get_results()
    f_curve, e_curve = results["fm"]["curve"], results["em"]["curve"]
    values = {
        "maxF": f_curve.max(),
        "meanF": f_curve.mean(),
        "maxE": e_curve.max(),
        "meanE": e_curve.mean(),
    }
    values |= {"wF": results["wfm"], "MAE": results["mae"], "S": results["sm"]}
    return values, np.array([results["pr"]["p"], results["pr"]["r"], f_curve, e_curve])[:, ::-1]


def assert_matches_reference(values, curves, pairs):
    expected, expected_curves = compute_reference_scores(pairs)
    assert {name: values[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    np.testing.assert_allclose(curves, expected_curves, atol=1e-9)


def assert_pair_matches_reference(prediction, target):
    scores = score_pair(prediction, target)
    assert_matches_reference(scores.values, scores.curves, [(prediction, target)])


@pytest.mark.parametrize("seed", range(4))
def test_random_pairs(seed):
    for pair in generate_mask_pairs(seed, 150):
        assert_pair_matches_reference(*pair)


@pytest.mark.parametrize("intensity", [0, 77, 255])
@pytest.mark.parametrize("label", [0, 255])
def test_one_pixel(intensity, label):
    assert_pair_matches_reference(
        np.full((1, 1), intensity, np.uint8), np.full((1, 1), label, np.uint8)
    )


def test_curves_are_averaged_before_maximum():
    pairs = [pair for pair in generate_mask_pairs(9, 30) if pair[0].size > 1]
    accumulator = Accumulator()
    for pair in pairs:
        accumulator.add(score_pair(*pair))
    assert_matches_reference(accumulator.mean(), accumulator.compute_curves(), pairs)


def test_normalized_intensities_truncate_as_reference():
    rng = np.random.default_rng(0)
    for _ in range(150):
        low, high = sorted(rng.integers(0, 256, 2))
        prediction = np.tile(np.arange(low, high + 1).astype(np.uint8), (2, 1))
        assert_pair_matches_reference(
            prediction, (rng.random(prediction.shape) < 0.5) * np.uint8(255)
        )


def test_constant_quadrants_round_as_reference():
    """PySODMetrics scores such a quadrant 1 or 0, depending on the last bit of its mean."""
    rng = np.random.default_rng(0)
    for _ in range(100):
        target = np.zeros(rng.integers(2, 260, 2), np.uint8)
        target[rng.integers(len(target)), rng.choice([-1, 0, target.shape[1] // 2])] = 255
        assert_pair_matches_reference(np.full_like(target, rng.integers(1, 255)), target)


def test_distant_false_positives():
    target = np.zeros((330, 400), np.uint8)
    target[150:180, 130:170] = 255
    for gap in (20, 70, 99, 101, 200):
        prediction = target.copy()
        prediction[140:200, 170 + gap : 190 + gap] = 200
        assert_pair_matches_reference(prediction, target)


def test_s_measure_is_finite_for_corner_object():
    target = np.zeros((8, 8), np.uint8)
    target[-1, -1] = 255
    assert score_pair(target, target)["S"] == pytest.approx(1, abs=1e-6)
