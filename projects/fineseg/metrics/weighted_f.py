"""The weighted F-measure (Margolin et al. 2014), without a full distance transform.

Errors stay in 8-bit intensity units until the final division. The inner loops are branchless and
use narrow types, so that they vectorize.
"""

import numpy as np

from fineseg.metrics.ground_truth import Truth
from fineseg.metrics.histogram import EPS, Histogram
from fineseg.utils.jit import kernel

BLUR_RADIUS = 3  # of the 7×7 Gaussian
GAUSSIAN_KERNEL = np.exp(-(np.arange(-BLUR_RADIUS, BLUR_RADIUS + 1) ** 2) / (2 * 5**2))
GAUSSIAN_KERNEL /= GAUSSIAN_KERNEL.sum()

# The blur reads pixels up to √18 from the foreground, so their nearest foreground pixel is within 4
# on each axis. A candidate is packed into a key: squared distance, column, row and error, from the
# highest bits down. The minimum key is the nearest pixel, with ties broken as in SciPy.
SEARCH_RADIUS = 4
_OFFSETS = np.arange(-SEARCH_RADIUS, SEARCH_RADIUS + 1)
COLUMN_KEYS = (_OFFSETS**2 << 16 | (_OFFSETS + SEARCH_RADIUS) << 12).astype(np.int32)
ROW_KEYS = (_OFFSETS**2 << 16 | (_OFFSETS + SEARCH_RADIUS) << 8).astype(np.int32)
NO_KEY = 1 << 24

# A false positive at distance d has weight 2 - 2^(-d/5), within 1e-6 of 2 from MAX_DISTANCE on.
MAX_DISTANCE = 100
DISTANCE_DISCOUNT = 0.5 ** (np.sqrt(np.arange(MAX_DISTANCE**2 + 1)) / 5)  # by squared distance
DISTANCE_DISCOUNT[-1] = 0
BLOCK_SIZE = 64


def compute_weighted_f(prediction: np.ndarray, target: Truth, histogram: Histogram) -> float:
    if not target.area:
        return 0.0
    low, high = histogram.low, histogram.high
    blur_box, distance_box = target.compute_box(BLUR_RADIUS), target.compute_box(MAX_DISTANCE)
    fn = _sum_smoothed_false_negatives(
        prediction[blur_box].copy(), target.mask[blur_box].copy(), high
    )
    discount = _sum_false_positive_discounts(
        prediction[distance_box].copy(),
        _compute_column_distances(target.mask[distance_box].copy()),
        low,
    )

    tp = max(target.area - fn / (high - low), 0)
    fp = 2 * float(histogram.counts[0] @ histogram.normalized) - discount / (high - low)
    recall, precision = tp / target.area, tp / (tp + fp + EPS)
    return 2 * recall * precision / (recall + precision + EPS)


@kernel
def _sum_smoothed_false_negatives(prediction: np.ndarray, target: np.ndarray, high: int) -> float:
    """Sum min(error, blurred error) over the foreground.

    Before the blur, a background pixel takes the error of the nearest foreground pixel. The search
    and the blur are separable, so rows stream through two ring buffers that fit in the CPU cache.
    """
    height, width = target.shape
    keys = np.full((2 * SEARCH_RADIUS + 1, width), NO_KEY, np.int32)
    blurred = np.zeros((2 * BLUR_RADIUS + 1, width))
    column_minima = np.full(width + 2 * SEARCH_RADIUS, NO_KEY, np.int32)
    errors = np.zeros(width + 2 * BLUR_RADIUS)
    row_keys, weights, totals = ROW_KEYS.copy(), GAUSSIAN_KERNEL.copy(), np.zeros(width)

    for y in range(height + SEARCH_RADIUS + BLUR_RADIUS):
        new_keys = keys[y % len(keys)]
        if y < height:
            for x in range(width):
                new_keys[x] = NO_KEY * (1 - target[y, x]) + high - prediction[y, x]
        else:
            new_keys[:] = NO_KEY

        y_filled = y - SEARCH_RADIUS
        if y_filled < 0:
            continue
        if y_filled < height:
            for k in range(len(keys)):
                row_keys[(y_filled - SEARCH_RADIUS + k) % len(keys)] = ROW_KEYS[k]
            _propagate_nearest_errors(keys, row_keys, column_minima, errors[BLUR_RADIUS:])
            _blur_row(errors, blurred[y_filled % len(blurred)])
        else:
            blurred[y_filled % len(blurred)] = 0

        y_done = y_filled - BLUR_RADIUS
        if y_done < 0:
            continue
        for k in range(len(blurred)):
            weights[(y_done - BLUR_RADIUS + k) % len(blurred)] = GAUSSIAN_KERNEL[k]
        _accumulate_false_negatives(
            blurred, weights, prediction[y_done], target[y_done], high, totals
        )

    total = 0.0
    for x in range(width):
        total += totals[x]
    return total


@kernel
def _propagate_nearest_errors(
    keys: np.ndarray, row_keys: np.ndarray, column_minima: np.ndarray, errors: np.ndarray
) -> None:
    for x in range(keys.shape[1]):
        min_key = np.int32(NO_KEY)
        for k in range(2 * SEARCH_RADIUS + 1):
            min_key = min(min_key, np.int32(keys[k, x] + row_keys[k]))
        column_minima[x + SEARCH_RADIUS] = min_key
    for x in range(keys.shape[1]):
        min_key = np.int32(NO_KEY)
        for k in range(2 * SEARCH_RADIUS + 1):
            min_key = min(min_key, np.int32(column_minima[x + k] + COLUMN_KEYS[k]))
        errors[x] = np.int32(min_key & 255)


@kernel
def _blur_row(padded: np.ndarray, blurred: np.ndarray) -> None:
    for x in range(len(blurred)):
        total = GAUSSIAN_KERNEL[BLUR_RADIUS] * padded[x + BLUR_RADIUS]
        for k in range(BLUR_RADIUS):
            total += GAUSSIAN_KERNEL[k] * (padded[x + k] + padded[x + 2 * BLUR_RADIUS - k])
        blurred[x] = total


@kernel
def _accumulate_false_negatives(
    blurred: np.ndarray,
    weights: np.ndarray,
    intensities: np.ndarray,
    labels: np.ndarray,
    high: int,
    totals: np.ndarray,
) -> None:
    for x in range(len(totals)):
        blurred_error = 0.0
        for k in range(2 * BLUR_RADIUS + 1):
            blurred_error += weights[k] * blurred[k, x]
        totals[x] += min(blurred_error, float(np.int32((high - intensities[x]) * labels[x])))


@kernel
def _compute_column_distances(target: np.ndarray) -> np.ndarray:
    """Return each pixel's vertical distance to the foreground, clipped to `MAX_DISTANCE`."""
    height, width = target.shape
    distances = np.empty((height, width), np.uint8)
    running = np.full(width, MAX_DISTANCE, np.uint8)
    for y in range(height):
        for x in range(width):
            incremented = min(np.uint8(running[x] + 1), np.uint8(MAX_DISTANCE))
            distances[y, x] = running[x] = np.uint8(0) if target[y, x] else incremented
    for y in range(height - 2, -1, -1):
        row, below = distances[y], distances[y + 1]
        for x in range(width):
            row[x] = min(row[x], np.uint8(below[x] + 1))
    return distances


@kernel
def _sum_false_positive_discounts(
    prediction: np.ndarray, column_distances: np.ndarray, low: int
) -> float:
    """Sum each false positive's intensity, multiplied by its `DISTANCE_DISCOUNT`.

    The horizontal search of a block stops when no further column can be nearer to any of its false
    positives. Most blocks have none, and most false positives are close to the foreground.
    """
    height, width = prediction.shape
    squared_distances = np.full(width + BLOCK_SIZE + 2 * MAX_DISTANCE, MAX_DISTANCE**2, np.uint16)
    errors = np.zeros(width + BLOCK_SIZE, np.uint8)
    nearest = np.empty(BLOCK_SIZE, np.uint16)
    sums = np.zeros(BLOCK_SIZE)
    for y in range(height):
        for x in range(width):
            distance, intensity = column_distances[y, x], np.uint8(prediction[y, x] - low)
            squared_distances[x + MAX_DISTANCE] = distance * distance
            errors[x] = intensity if distance else np.uint8(0)

        for start in range(0, width, BLOCK_SIZE):
            farthest = np.uint16(0)
            for i in range(BLOCK_SIZE):
                squared_distance = squared_distances[np.uint64(start + MAX_DISTANCE + i)]
                nearest[i] = squared_distance if errors[np.uint64(start + i)] else np.uint16(0)
                farthest = max(farthest, nearest[i])
            if not farthest:
                continue

            step = 1
            while step * step < farthest:
                farthest = np.uint16(0)
                for i in range(BLOCK_SIZE):
                    left = squared_distances[np.uint64(start + MAX_DISTANCE - step + i)]
                    right = squared_distances[np.uint64(start + MAX_DISTANCE + step + i)]
                    nearest[i] = min(nearest[i], np.uint16(min(left, right) + step * step))
                    farthest = max(farthest, nearest[i])
                step += 1
            for i in range(BLOCK_SIZE):
                sums[i] += errors[np.uint64(start + i)] * DISTANCE_DISCOUNT[nearest[i]]

    total = 0.0
    for i in range(BLOCK_SIZE):
        total += sums[i]
    return total
