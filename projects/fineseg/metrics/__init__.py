"""Binary (DIS5K) and multi-class metrics of arrays. `docs/metrics.md` defines the protocol."""

from fineseg.metrics.binary import find_corrections, score_pair
from fineseg.metrics.classes import CLASS_METRICS, CLASS_PROTOCOL, Confusion, count_confusion
from fineseg.metrics.ground_truth import Truth
from fineseg.metrics.hce import Corrections
from fineseg.metrics.scores import (
    ALL_METRICS,
    DIS_TEST_SUBSETS,
    EXTRA_METRICS,
    LOWER_IS_BETTER,
    METRICS,
    PROTOCOL,
    Accumulator,
    Curves,
    ImageScores,
    Overlap,
    average_scores,
)

__all__ = [
    "ALL_METRICS",
    "CLASS_METRICS",
    "CLASS_PROTOCOL",
    "DIS_TEST_SUBSETS",
    "EXTRA_METRICS",
    "LOWER_IS_BETTER",
    "METRICS",
    "PROTOCOL",
    "Accumulator",
    "Confusion",
    "Corrections",
    "Curves",
    "ImageScores",
    "Overlap",
    "Truth",
    "average_scores",
    "count_confusion",
    "find_corrections",
    "score_pair",
]
