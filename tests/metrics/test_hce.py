import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from skimage.morphology import skeletonize as reference_skeletonize

from fineseg.metrics import Truth, bitmap, find_corrections, score_pair
from fineseg.metrics.hce import find_contours
from metrics.reference_hce import (
    compute_reference_hce,
    find_reference_contours,
    to_reference_format,
)
from metrics.shapes import generate_mask_pairs, generate_masks, unpack_bitmap

TEST_DIRECTORY = Path(__file__).parent
OPENCV_4_12 = TEST_DIRECTORY.parents[1] / ".venv" / "opencv-4.12"


def compute_skeleton(mask):
    return unpack_bitmap(Truth(mask).skeleton, mask.shape[1])


def test_skeleton_matches_scikit_image():
    for mask in generate_masks(0, 500):
        assert np.array_equal(compute_skeleton(mask), reference_skeletonize(mask))


def test_skeleton_of_every_3x3_mask():
    patterns = (np.arange(512)[:, None] >> np.arange(9) & 1).reshape(512, 3, 3)
    mask = np.pad(patterns, ((0, 0), (0, 1), (0, 0))).reshape(-1, 3) > 0
    assert np.array_equal(compute_skeleton(mask), reference_skeletonize(mask))


def test_contours_match_opencv():
    for mask in generate_masks(1, 300):
        packed = bitmap.pack_mask(mask)
        contours = find_contours(packed)
        points = [*map(tuple, bitmap.to_coordinates(contours.positions, packed).tolist())]
        assert [
            points[contours.ends[index - 1] : contours.ends[index]] for index in contours.order
        ] == find_reference_contours(mask)


def compute_cross_product(a, p, b):
    return (p[0] - a[0]) * (b[1] - a[1]) - (p[1] - a[1]) * (b[0] - a[0])


def compute_squared_distance(a, b):
    return (a[0] - b[0]) ** 2 + (a[1] - b[1]) ** 2


def run_douglas_peucker(run):
    a, b = run[0], run[-1]
    farthest = max(range(len(run)), key=lambda i: abs(compute_cross_product(a, run[i], b)))
    if compute_cross_product(a, run[farthest], b) ** 2 <= 4 * compute_squared_distance(a, b):
        return [a, b][: len(run)]
    return run_douglas_peucker(run[: farthest + 1])[:-1] + run_douglas_peucker(run[farthest:])


def simplify_reference(run):
    vertices, i = run_douglas_peucker(run), 1
    while i < len(vertices) - 1:
        a, p, b = vertices[i - 1 : i + 2]
        is_slanted = a[0] != b[0] and a[1] != b[1]
        is_between = np.dot(np.subtract(p, a), np.subtract(b, p)) >= 0
        if (
            is_slanted
            and is_between
            and compute_cross_product(a, p, b) ** 2 <= 2 * compute_squared_distance(a, b)
        ):
            del vertices[i]
        i += 1
    return vertices


def test_clicks_match_reference():
    click_counts = np.zeros(4, int)
    for prediction, target in generate_mask_pairs(2, 200):
        corrections = find_corrections(prediction, target)
        assert to_reference_format(corrections) == compute_reference_hce(
            prediction, target, simplify_reference
        )
        click_counts += [len(points) for points in corrections]
    assert click_counts.min() > 10


def test_click_coordinates():
    target, prediction = np.zeros((2, 200, 300), np.uint8)
    target[100:160, 150:250] = prediction[100:160, 150:200] = 255
    cv2.circle(prediction, (60, 50), 20, 255, -1)
    corrections = find_corrections(prediction, target)
    assert corrections.fp_regions.tolist() == [[60, 30]]
    assert len(corrections.fp_points) == len(corrections.fn_regions) == 0
    # The outline of the missed half. Its outer corners are relaxed by five pixels.
    outline = [(200, 100), (244, 100), (249, 105), (249, 154), (244, 159), (200, 159)]
    assert {*map(tuple, corrections.fn_points.tolist())} == set(outline)
    assert score_pair(prediction, target).hce_parts == (0, 1, 6, 0)


@pytest.mark.skipif(not OPENCV_4_12.is_dir(), reason=f"`make test` installs {OPENCV_4_12}")
def test_with_opencv_4_12():
    tests = [
        TEST_DIRECTORY / "under_opencv_4_12.py",
        TEST_DIRECTORY / "test_reference.py",
        f"{__file__}::test_contours_match_opencv",
    ]
    path = os.pathsep.join([str(OPENCV_4_12), os.environ.get("PYTHONPATH", "")])
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
