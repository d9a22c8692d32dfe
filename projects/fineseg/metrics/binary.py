"""Scoring one binary prediction against its ground truth, with the optional detail metrics.

BIoU is Cheng et al. 2021, mBA is Cheng et al. 2020 (CascadePSP) and clDice is Shit et al. 2021.
"""

import math
from collections.abc import Collection

import numpy as np

from fineseg.metrics import bitmap
from fineseg.metrics.ground_truth import BinaryMask, Truth
from fineseg.metrics.hce import Corrections, compute_corrections
from fineseg.metrics.histogram import Histogram, as_read_only
from fineseg.metrics.scores import ImageScores, Overlap, compute_overlap, summarize_scores
from fineseg.metrics.weighted_f import compute_weighted_f
from fineseg.ops.masks import DEFAULT_THRESHOLD, FOREGROUND_THRESHOLD_UINT8

BOUNDARY_IOU_DILATION_RATIO = 0.02  # relative to the image diagonal
BOUNDARY_ACCURACY_BAND_COUNT = 5


def compute_boundary_iou(prediction: BinaryMask, target: BinaryMask) -> float:
    """Return the IoU of the masks' boundary bands. The image border counts as a boundary."""
    band_width = max(round(BOUNDARY_IOU_DILATION_RATIO * math.hypot(*target.shape)), 1)
    predicted_band, target_band = (
        mask.bitmap ^ bitmap.erode_square(mask.bitmap, band_width) for mask in (prediction, target)
    )
    intersection = bitmap.count_bits(predicted_band & target_band)
    fp, fn = (bitmap.count_bits(band) - intersection for band in (predicted_band, target_band))
    return float(Overlap(intersection, fp, fn).compute_iou())


def compute_boundary_accuracy(prediction: BinaryMask, target: BinaryMask) -> float:
    """Return the pixel accuracy near the boundary of `target`, averaged over five band widths."""
    foreground, errors = target.bitmap, prediction.bitmap ^ target.bitmap
    if target.area in (0, target.mask.size):  # no boundary: use all pixels
        return 1 - bitmap.count_bits(errors) / target.mask.size
    full = bitmap.create_full(*target.shape)
    max_radius = sum(target.shape) / 300
    error_rates = []
    for step in range(BOUNDARY_ACCURACY_BAND_COUNT):
        radius = 1 + int((max_radius - 1) / BOUNDARY_ACCURACY_BAND_COUNT * step)
        band = (
            full
            & bitmap.dilate_disk(foreground, radius)
            & bitmap.dilate_disk(full ^ foreground, radius)
        )
        error_rates.append(bitmap.count_bits(band & errors) / bitmap.count_bits(band))
    return 1 - sum(error_rates) / BOUNDARY_ACCURACY_BAND_COUNT


def compute_centerline_dice(prediction: BinaryMask, target: BinaryMask) -> float:
    """Return the harmonic mean of the fraction of each mask's skeleton inside the other mask."""
    if not (prediction.area and target.area):
        return float(prediction.area == target.area)
    precision, recall = (
        bitmap.count_bits(mask.skeleton & other.bitmap) / max(bitmap.count_bits(mask.skeleton), 1)
        for mask, other in ((prediction, target), (target, prediction))
    )
    return 2 * precision * recall / (precision + recall or 1)


OPTIONAL_METRIC_FUNCTIONS = {
    "BIoU": compute_boundary_iou,
    "mBA": compute_boundary_accuracy,
    "clDice": compute_centerline_dice,
}


def score_pair(
    prediction: np.ndarray,
    truth: np.ndarray | Truth,
    threshold: float = DEFAULT_THRESHOLD,
    extra: Collection[str] = (),
) -> ImageScores:
    """Score one binary prediction. It releases the GIL, so threads can call it in parallel.

    Args:
        prediction: H×W uint8 foreground probabilities, from 0 to 255.
        truth: The H×W ground truth, or a `Truth`. Foreground is above 128, or non-zero if the
            array is bool or contains only 0 and 1.
        threshold: The probability threshold for IoU and Dice.
        extra: Which of "BIoU", "mBA" and "clDice" to compute as well.

    Returns:
        The scores, indexed by metric name.
    """
    prediction, truth = _validate_inputs(prediction, truth)
    histogram = Histogram(prediction, truth)
    values = {
        "wF": compute_weighted_f(prediction, truth, histogram),
        "MAE": histogram.compute_mae(),
        "S": histogram.compute_s_measure(),
    }
    predicted = BinaryMask(prediction > FOREGROUND_THRESHOLD_UINT8)
    hce_parts = tuple(map(len, compute_corrections(predicted, truth)))
    values["HCE"] = sum(hce_parts)
    values |= {
        name: compute_metric(predicted, truth)
        for name, compute_metric in OPTIONAL_METRIC_FUNCTIONS.items()
        if name in extra
    }
    curves, overlap = histogram.compute_curves(), compute_overlap(histogram.counts, threshold)
    values = summarize_scores(values, curves, overlap)
    return ImageScores(values, hce_parts, curves, overlap, histogram.counts)


def find_corrections(prediction: np.ndarray, truth: np.ndarray | Truth) -> Corrections:
    """Locate the clicks that HCE counts.

    Args:
        prediction: As for `score_pair`.
        truth: As for `score_pair`.

    Returns:
        The (x, y) coordinates of the clicks, by error type.
    """
    prediction, truth = _validate_inputs(prediction, truth)
    return compute_corrections(BinaryMask(prediction > FOREGROUND_THRESHOLD_UINT8), truth)


def _validate_inputs(prediction: np.ndarray, truth: np.ndarray | Truth) -> tuple[np.ndarray, Truth]:
    if not isinstance(truth, Truth):
        truth = Truth(truth)
    if prediction.dtype != np.uint8:
        raise ValueError(
            f"The prediction must be uint8, not {prediction.dtype}. "
            "For probabilities, pass (p * 255).round().astype('uint8')."
        )
    if prediction.shape != truth.shape:
        raise ValueError(
            f"The prediction has shape {prediction.shape}, but the ground truth has {truth.shape}. "
            "Resize the prediction to match."
        )
    return as_read_only(prediction), truth
