"""A reference implementation of HCE with OpenCV and scikit-image, following docs/metrics.md."""

import cv2
import numpy as np
from skimage.morphology import skeletonize

CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


def dilate_cross(mask):
    return cv2.dilate(mask.astype(np.uint8), CROSS) > 0


def find_reference_contours(mask):
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_TREE, cv2.CHAIN_APPROX_NONE)
    return [[tuple(point) for point in contour[:, 0].tolist()] for contour in contours]


def compute_reference_hce(prediction, mask, simplify):
    """Return the FP points, FP region count, FN points and FN region count."""
    predicted, target = prediction > 128, mask > 128
    tp, fp, fn = predicted & target, predicted & ~target, target & ~predicted
    core = cv2.erode((predicted | target).astype(np.uint8), CROSS, iterations=5) > 0
    relaxed_fp, relaxed_fn = fp & core, fn & core
    for _ in range(5):
        relaxed_fp, relaxed_fn = (
            dilate_cross(relaxed_fp) & ~target,
            dilate_cross(relaxed_fn) & ~predicted,
        )
    relaxed_fp &= fp
    relaxed_fn = relaxed_fn & fn | skeletonize(target) & ~tp
    return (
        *count_corrections(relaxed_fp, dilate_cross(tp | relaxed_fn), simplify),
        *count_corrections(relaxed_fn, dilate_cross(~(tp | relaxed_fp | relaxed_fn)), simplify),
    )


def count_corrections(errors, neighbors, simplify):
    visited, points = set(), []
    for contour in find_reference_contours(errors):
        runs = [[]]
        for x, y in contour:
            if neighbors[y, x] and (x, y) not in visited:
                visited.add((x, y))
                runs[-1].append((x, y))
            else:
                runs.append([])
        runs = [run for run in runs if run]
        if len(runs) > 1 and np.abs(np.subtract(runs[0][0], runs[-1][-1])).max() == 1:
            runs = [*runs[1:-1], runs[-1] + runs[0][::-1]]
        points += [point for run in runs for point in simplify(run)]
    count, labels = cv2.connectedComponents(errors.astype(np.uint8), connectivity=8)
    return points, count - 1 - len({labels[y, x] for x, y in visited})


def to_reference_format(corrections):
    fp_points, fp_regions, fn_points, fn_regions = (
        [*map(tuple, points.tolist())] for points in corrections
    )
    return fp_points, len(fp_regions), fn_points, len(fn_regions)
