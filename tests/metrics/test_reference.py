"""Scores from PySODMetrics 1.6.2 and from the DIS authors' HCE script under OpenCV 4.12."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fineseg.metrics import METRICS, Accumulator, score_pair

REFERENCE = Path(__file__).parents[1] / "reference" / "metrics"
EXPECTED = json.loads((REFERENCE / "expected.json").read_text())


def score_image(name):
    return score_pair(
        *(np.asarray(Image.open(REFERENCE / kind / f"{name}.png")) for kind in ("pred", "gt"))
    )


@pytest.mark.parametrize("name", EXPECTED["images"])
def test_image_scores_match_reference(name):
    scores, expected = score_image(name), EXPECTED["images"][name]
    assert list(scores.hce_parts) == expected["HCE_parts"]
    for metric in METRICS:
        assert scores[metric] == pytest.approx(expected[metric], abs=1e-6), metric


def test_mean_scores_match_reference():
    accumulator = Accumulator()
    for name in EXPECTED["images"]:
        accumulator.add(score_image(name))
    assert {name: accumulator.mean()[name] for name in METRICS} == pytest.approx(
        EXPECTED["mean"], abs=1e-6
    )
