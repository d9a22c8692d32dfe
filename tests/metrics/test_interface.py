import pickle

import numpy as np
import pytest

from fineseg.metrics import EXTRA_METRICS, METRICS, Accumulator, Truth, score_pair
from fineseg.utils.concurrency import map_in_threads
from metrics.shapes import generate_mask_pairs

PAIRS = [pair for pair in generate_mask_pairs(3, 60) if min(pair[0].shape) > 8]


def test_target_encodings_score_equally():
    for prediction, target in PAIRS:
        expected = score_pair(prediction, target).values
        encodings = [
            target > 0,
            target // 255,
            target.view(bool),
            np.maximum(target, 128),
            Truth(target),
        ]
        assert all(score_pair(prediction, encoding).values == expected for encoding in encodings)


def test_memory_layouts_score_equally_and_are_unmodified():
    for pair in PAIRS:
        before = [array.copy() for array in pair]
        expected = score_pair(*pair).values
        assert score_pair(*map(np.asfortranarray, pair)).values == expected
        assert score_pair(*(array.repeat(2, 1)[:, ::2] for array in pair)).values == expected
        assert all(map(np.array_equal, pair, before, strict=True))
        assert pair[0].flags.writeable


def test_threaded_scores_match_serial():
    def compute_values(pair):
        return score_pair(*pair).values

    assert list(map_in_threads(compute_values, PAIRS, 4)) == list(map(compute_values, PAIRS))


def test_accumulators_merge_in_constant_memory():
    combined, shards = Accumulator(), [Accumulator(), Accumulator()]
    for index, pair in enumerate(PAIRS):
        scores = pickle.loads(pickle.dumps(score_pair(*pair)))
        combined.add(scores)
        shards[index % 3 == 0].add(scores)
    shards[0].merge(pickle.loads(pickle.dumps(shards[1])))
    shards[0].merge(Accumulator())
    assert shards[0].count == len(PAIRS)
    assert shards[0].mean() == pytest.approx(combined.mean(), abs=1e-12)
    assert tuple(combined.mean()) == METRICS + EXTRA_METRICS
    assert len(pickle.dumps(combined)) == len(pickle.dumps(Accumulator()))


def test_empty_accumulator_raises():
    with pytest.raises(ValueError, match="No image"):
        Accumulator().mean()


@pytest.mark.parametrize(
    ("prediction", "target", "message"),
    [
        (np.zeros((4, 4)), np.zeros((4, 4), bool), "must be uint8"),
        (np.zeros((4, 4), np.uint8), np.zeros((4, 4), int), "uint8 or bool"),
        (np.zeros((4, 4, 3), np.uint8), np.zeros((4, 4, 3), np.uint8), "H×W"),
        (np.zeros((4, 5), np.uint8), np.zeros((4, 4), bool), "Resize"),
        (np.zeros((0, 4), np.uint8), np.zeros((0, 4), bool), "0 pixels"),
        (np.zeros((4, 4), np.uint8), np.broadcast_to(False, (30_000, 30_000)), "900,000,000"),
    ],
)
def test_invalid_arrays_raise(prediction, target, message):
    with pytest.raises(ValueError, match=message):
        score_pair(prediction, target)
