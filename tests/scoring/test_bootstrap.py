import numpy as np
import pytest

from fineseg.metrics import ALL_METRICS, METRICS, Curves, ImageScores, Overlap
from fineseg.scoring import score_methods
from fineseg.scoring.results import BinaryResult
from fineseg.scoring.tables import bootstrap_differences


def make_result(values, set_name="set", curves=None):
    result = BinaryResult("method", set_name)
    for i, value in enumerate(values):
        curve = Curves(*[np.full(256, value) if curves is None else curves[i]] * 4)
        histogram = np.zeros((2, 256), int)
        scores = ImageScores(dict.fromkeys(METRICS, value), (), curve, Overlap(1, 0, 0), histogram)
        result.add(str(i), scores, keep_bootstrap_terms=True)
    return result


def test_paired_interval_matches_normal_approximation():
    rng = np.random.default_rng(1)
    difficulty, gain = rng.uniform(0, 1, 400), rng.normal(0.02, 0.01, 400)
    half_width = 1.96 * gain.std() / 20
    differences = bootstrap_differences(
        make_result(difficulty + gain), make_result(difficulty), METRICS
    )
    assert [difference.metric for difference in differences] == list(METRICS)
    for difference in differences:
        assert difference.difference == pytest.approx(gain.mean())
        assert (
            difference.difference - difference.low,
            difference.high - difference.difference,
        ) == pytest.approx((half_width, half_width), rel=0.1)
    assert differences == bootstrap_differences(
        make_result(difficulty + gain), make_result(difficulty), METRICS
    )


def test_pooled_sets_are_resampled_separately_with_equal_weight():
    gains = np.random.default_rng(2).normal(0.1, 0.01, 100), np.full(300, 0.5)
    candidate, baseline = BinaryResult("ours", "both"), BinaryResult("baseline", "both")
    for name, gain in zip("ab", gains, strict=True):
        candidate.merge_subset(make_result(gain, name))
        baseline.merge_subset(make_result(0 * gain, name))
    (difference,) = bootstrap_differences(candidate, baseline, ["maxF"])
    assert difference.difference == pytest.approx((gains[0].mean() + 0.5) / 2)
    assert difference.high - difference.low == pytest.approx(1.96 * gains[0].std() / 10, rel=0.1)


def test_only_common_images_are_compared():
    (difference,) = bootstrap_differences(
        make_result([0.5, 0.7, 0.0]), make_result([0.4, 0.6]), ["S"]
    )
    assert (
        difference.count,
        difference.low,
        difference.difference,
        difference.high,
    ) == pytest.approx((2, 0.1, 0.1, 0.1))
    assert bootstrap_differences(make_result([0.5, 0.7]), make_result([0.4]), ["S"]) == []


def test_max_f_is_resampled_from_mean_curve():
    candidate = make_result([1.0] * 200, curves=np.eye(256)[np.arange(200) % 2])
    (max_f,) = bootstrap_differences(candidate, make_result([0.0] * 200), ["maxF"])
    assert max_f.difference == 0.5 <= max_f.low < max_f.high < 0.6


@pytest.mark.parametrize("metrics", [(), ALL_METRICS])
def test_differences_match_table_means(root_dir, metrics):
    options = {"baseline": "middle", "pools": {"TE": []}, "metrics": metrics}
    results = score_methods(root_dir / "preds", root_dir / "targets", **options)
    means = {(result.set, result.method): result.mean for result in results.results}
    assert len(results.differences) == 3 * 2 * len(metrics or METRICS)
    for difference in results.differences:
        expected = (
            means[difference.set, difference.method][difference.metric]
            - means[difference.set, "middle"][difference.metric]
        )
        assert difference.difference == pytest.approx(expected, abs=1e-6)
        if difference.metric == "S":
            assert difference.low > 0 if difference.method == "best" else difference.high < 0
