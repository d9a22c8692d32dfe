"""Run by test_hce.py in a subprocess with OpenCV 4.12, whose `approxPolyDP` defines HCE."""

import cv2
import numpy as np

from fineseg.metrics import find_corrections
from fineseg.metrics.hce import simplify_polyline
from metrics.reference_hce import (
    compute_reference_hce,
    find_reference_contours,
    to_reference_format,
)
from metrics.shapes import generate_mask_pairs, generate_masks


def approximate_polyline(run):
    vertices = cv2.approxPolyDP(np.array(run, np.int32)[:, None], 2.0, closed=False)
    return [tuple(point) for point in vertices[:, 0].tolist()]


def test_opencv_version():
    assert cv2.__version__.startswith("4.12.")


def test_simplify_matches_approx_poly():
    contours = [
        contour for mask in generate_masks(5, 150) for contour in find_reference_contours(mask)[:40]
    ]
    assert sum(len(contour) > 50 for contour in contours) > 100
    for contour in contours:
        run = list(dict.fromkeys(contour))
        xs, ys = np.array(run).T.copy()
        count = simplify_polyline(xs, ys, np.empty(len(run), np.int64))
        assert list(zip(xs[:count], ys[:count], strict=True)) == approximate_polyline(run)


def test_hce_matches_opencv_reference():
    for prediction, target in generate_mask_pairs(6, 200):
        expected = compute_reference_hce(prediction, target, approximate_polyline)
        assert to_reference_format(find_corrections(prediction, target)) == expected
