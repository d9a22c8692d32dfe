"""The scores of one binary prediction, and their mean over a dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fineseg.ops.masks import threshold_probability

METRICS = ("maxF", "wF", "MAE", "S", "meanE", "HCE")
EXTRA_METRICS = ("meanF", "maxE", "IoU", "Dice")
OPTIONAL_METRICS = ("BIoU", "mBA", "clDice")
ALL_METRICS = METRICS + EXTRA_METRICS + OPTIONAL_METRICS
DIS_TEST_SUBSETS = ("DIS-TE1", "DIS-TE2", "DIS-TE3", "DIS-TE4")  # DIS-TE is their mean
LOWER_IS_BETTER = {"MAE", "HCE"}

PROTOCOL = (
    "DIS5K protocol. Predictions are 8-bit, at the ground truth's size; ground truth is foreground "
    "above 128. Region metrics as in PySODMetrics 1.6.2: each prediction is min-max normalized, "
    "and the F (β² = 0.3) and E curves are averaged over images before their maximum or mean is "
    "taken. HCE (γ = 5, ε = 2) as in Qin et al. 2022 under OpenCV 4.12: unnormalized, above 128. "
    "IoU and Dice are not part of the protocol: they threshold the unnormalized prediction, and "
    "count pixels over all images."
)

# Averaged over images. IoU, Dice and the curve metrics are derived from sums instead.
_AVERAGED_METRICS = ("wF", "MAE", "S", "HCE", *OPTIONAL_METRICS)


class Overlap(NamedTuple):
    """Pixel counts, or arrays of them. IoU and Dice are 1 if both masks are empty."""

    true_positives: Any
    false_positives: Any
    false_negatives: Any

    def compute_iou(self) -> np.ndarray:
        tp, fp, fn = self
        return _divide_or_one(tp, tp + fp + fn)

    def compute_dice(self) -> np.ndarray:
        tp, fp, fn = self
        return _divide_or_one(2 * tp, 2 * tp + fp + fn)


def compute_overlap(histogram: np.ndarray, threshold: float) -> Overlap:
    """Return the overlap at `threshold`, from the unnormalized `histogram[label, intensity]`."""
    fp, tp = (histogram @ threshold_probability(np.arange(256), threshold)).tolist()
    return Overlap(tp, fp, int(histogram[1].sum()) - tp)


class Curves(NamedTuple):
    """Scores at 256 thresholds. Entry t treats a normalized intensity >= t as foreground."""

    precision: np.ndarray
    recall: np.ndarray
    F: np.ndarray
    E: np.ndarray

    def to_dict(self) -> dict[str, np.ndarray]:
        """Return the curves under their keys in score files."""
        return {"precision": self.precision, "recall": self.recall, "F": self.F, "E": self.E}


@dataclass(frozen=True, eq=False)
class ImageScores:
    """The scores of one binary prediction. Index it by metric name.

    Args:
        values: Every metric in `METRICS` and `EXTRA_METRICS`, and the requested `OPTIONAL_METRICS`.
        hce_parts: The counts of FP points, FP regions, FN points and FN regions.
        curves: Precision, recall, F and E by threshold.
        overlap: The pixel counts for IoU and Dice.
        histogram_counts: 2×256 pixel counts, by target label and unnormalized intensity.
    """

    values: dict[str, float]
    hce_parts: tuple[int, ...]
    curves: Curves
    overlap: Overlap
    histogram_counts: np.ndarray

    def __getitem__(self, name: str) -> float:
        return self.values[name]


def summarize_scores(
    averaged: dict[str, float], curves: Curves, overlap: Overlap
) -> dict[str, float]:
    """Add the scores derived from `curves` and `overlap`, and order them as `ALL_METRICS`."""
    derived = compute_derived_scores(curves.F, curves.E, overlap)
    values = averaged | {name: float(value) for name, value in derived.items()}
    return {name: values[name] for name in ALL_METRICS if name in values}


def compute_derived_scores(
    f_curve: np.ndarray, e_curve: np.ndarray, overlap: Overlap
) -> dict[str, np.ndarray]:
    """Return the metrics that are not means over images. Thresholds are the last axis."""
    return {
        "maxF": f_curve.max(axis=-1),
        "meanF": f_curve.mean(axis=-1),
        "maxE": e_curve.max(axis=-1),
        "meanE": e_curve.mean(axis=-1),
        "IoU": overlap.compute_iou(),
        "Dice": overlap.compute_dice(),
    }


def average_scores[Key](sets: Sequence[Mapping[Key, Any]]) -> dict[Key, Any]:
    """Average the scores of several sets with equal weights, as the papers do for DIS-TE.

    Args:
        sets: Each set's scores, by name.

    Returns:
        The mean of each score that all sets have.
    """
    common_names = [name for name in sets[0] if all(name in scores for scores in sets)]
    return {name: sum(scores[name] for scores in sets) / len(sets) for name in common_names}


class Accumulator:
    """Running sums of `ImageScores`, in constant memory. It can be pickled and merged."""

    def __init__(self) -> None:
        self.count = 0
        self._values = np.zeros(len(_AVERAGED_METRICS))
        self._curves = np.zeros((len(Curves._fields), 256))
        self._overlap = np.zeros(len(Overlap._fields), np.int64)
        self._histogram = np.zeros((2, 256), np.int64)

    def add(self, scores: ImageScores) -> None:
        self.count += 1
        self._values += [scores.values.get(name, np.nan) for name in _AVERAGED_METRICS]
        self._curves += scores.curves
        self._overlap += scores.overlap
        self._histogram += scores.histogram_counts

    def merge(self, other: Accumulator) -> None:
        self.count += other.count
        self._values += other._values
        self._curves += other._curves
        self._overlap += other._overlap
        self._histogram += other._histogram

    def compute_curves(self) -> Curves:
        if not self.count:
            raise ValueError("No image has been added, so there is nothing to average.")
        return Curves(*self._curves / self.count)

    def compute_overlap(self, threshold: float | None = None) -> Overlap:
        """Return the total overlap at `threshold`, by default the one used for scoring."""
        if threshold is None:
            return Overlap(*self._overlap.tolist())
        return compute_overlap(self._histogram, threshold)

    def mean(self) -> dict[str, float]:
        """Return the dataset's score for each metric that all added images have."""
        curves = self.compute_curves()
        means = zip(_AVERAGED_METRICS, (self._values / self.count).tolist(), strict=True)
        averaged = {name: mean for name, mean in means if not np.isnan(mean)}
        return summarize_scores(averaged, curves, self.compute_overlap())


def _divide_or_one(numerator: Any, denominator: Any) -> np.ndarray:
    is_empty = denominator == 0
    return np.divide(numerator + is_empty, denominator + is_empty)
