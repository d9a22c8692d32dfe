"""Multi-class metrics, in percent, as mmseg's `IoUMetric` defines them."""

from dataclasses import dataclass

import numpy as np

from fineseg.metrics.histogram import accumulate_joint_histogram, as_read_only

CLASS_METRICS = ("mIoU", "mAcc", "aAcc")
CLASS_PROTOCOL = (
    "As mmseg's IoUMetric, in percent. Pixels are counted over all images, and ignored pixels are "
    "excluded. mIoU averages over the classes in the ground truth or the predictions, and mAcc "
    "over those in the ground truth."
)


@dataclass(frozen=True, eq=False)
class Confusion:
    """A confusion matrix of C classes.

    Args:
        matrix: C×(C+1) pixel counts, indexed by `[target, prediction]`. The last column counts
            predictions that are not a class index.
    """

    matrix: np.ndarray

    def compute_areas(self) -> np.ndarray:
        """Return a 3×C array: each class's intersection, target area and predicted area."""
        matrix = self.matrix
        return np.stack([matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)[:-1]])

    def compute_class_scores(self) -> dict[str, np.ndarray]:
        """Return per-class IoU, precision and recall, with NaN where the denominator is 0."""
        return _compute_per_class_scores(self.compute_areas())

    def mean(self) -> dict[str, float]:
        """Return mIoU, mAcc and aAcc."""
        return {
            name: float(value) for name, value in compute_class_means(self.compute_areas()).items()
        }


def count_confusion(prediction: np.ndarray, truth: np.ndarray, classes: int) -> Confusion:
    """Compute the confusion matrix of one multi-class prediction.

    Args:
        prediction: H×W uint8 class indices. A value of `classes` or more counts as an error.
        truth: H×W uint8 ground truth. A value of `classes` or more is ignored.
        classes: The number of classes.

    Returns:
        The confusion matrix. Its `mean()` gives the scores.
    """
    if {prediction.dtype, truth.dtype} != {np.dtype(np.uint8)} or prediction.shape != truth.shape:
        raise ValueError(
            f"The prediction is {prediction.dtype} {prediction.shape} and the ground truth is "
            f"{truth.dtype} {truth.shape}. Pass two uint8 arrays of the same shape."
        )
    counts = np.zeros((256, 256), np.int64)
    accumulate_joint_histogram(
        as_read_only(prediction).ravel(), as_read_only(truth).ravel(), counts
    )
    counts[:classes, classes] = counts[:classes, classes:].sum(axis=1)
    return Confusion(counts[:classes, : classes + 1].copy())


def compute_class_means(areas: np.ndarray) -> dict[str, np.ndarray]:
    """Return mIoU, mAcc and aAcc from 3×…×C `areas`, as in `Confusion.compute_areas`."""
    scores = _compute_per_class_scores(areas)
    return {
        "mIoU": _compute_nanmean(scores["IoU"]),
        "mAcc": _compute_nanmean(scores["recall"]),
        "aAcc": 100 * _divide_or_nan(areas[0].sum(axis=-1), areas[1].sum(axis=-1)),
    }


def _compute_per_class_scores(areas: np.ndarray) -> dict[str, np.ndarray]:
    intersection, target, predicted = areas
    denominators = {
        "IoU": target + predicted - intersection,
        "precision": predicted,
        "recall": target,
    }
    return {
        name: 100 * _divide_or_nan(intersection, denominator)
        for name, denominator in denominators.items()
    }


def _compute_nanmean(values: np.ndarray) -> np.ndarray:
    return _divide_or_nan(np.nansum(values, axis=-1), np.isfinite(values).sum(axis=-1))


def _divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return numerator / denominator
