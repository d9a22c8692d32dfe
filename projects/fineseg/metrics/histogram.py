"""F, E, MAE and S, computed from a joint histogram of (quadrant, target, intensity).

F is Achanta et al. 2009, S is Fan et al. 2017 and E is Fan et al. 2018.
"""

import numpy as np

from fineseg.metrics.ground_truth import Truth
from fineseg.metrics.scores import Curves
from fineseg.utils.jit import kernel

EPS = float(np.finfo(np.float64).eps)
BETA_SQUARED = 0.3
BLOCK_SIZE = 64


class Histogram:
    """The joint histogram of a prediction and its ground truth.

    `counts[label, intensity]` counts pixels. `normalized[intensity]` is the intensity after
    min-max normalization from [`low`, `high`] to [0, 1].
    """

    def __init__(self, prediction: np.ndarray, target: Truth) -> None:
        self.shape = prediction.shape
        y, x = target.compute_centroid()
        self.split = y + 1, x + 1
        self.quadrants = np.zeros((2, 2, 2, 256), np.int64)
        _count_quadrants(prediction, target.mask.view(np.uint8), *self.split, self.quadrants)
        self.counts = self.quadrants.sum(axis=(0, 1))
        self.size, self.area = prediction.size, target.area

        present = np.flatnonzero(self.counts.sum(axis=0))
        self.low, self.high = (int(present[0]), int(present[-1])) if len(present) > 1 else (0, 255)
        # Do not cancel the 255: its rounding determines where `compute_curves` truncates.
        intensities = np.arange(256) / 255
        low, high = intensities[self.low], intensities[self.high]
        self.normalized = np.clip((intensities - low) / (high - low), 0, 1)

    def compute_mae(self) -> float:
        return (
            float(self.counts[0] @ self.normalized + self.counts[1] @ (1 - self.normalized))
            / self.size
        )

    def compute_curves(self) -> Curves:
        truncated = (self.normalized * 255).astype(np.uint8)
        fp, tp = (np.bincount(truncated, row, 256)[::-1].cumsum()[::-1] for row in self.counts)
        precision = tp / np.maximum(tp + fp, 1)
        recall = tp / max(self.area, 1)
        denominator = np.where(tp > 0, BETA_SQUARED * precision + recall, 1)
        f_measure = (1 + BETA_SQUARED) * precision * recall / denominator
        return Curves(precision, recall, f_measure, self._compute_e_measure(tp, fp))

    def _compute_e_measure(self, tp: np.ndarray, fp: np.ndarray) -> np.ndarray:
        size, area, predicted_area = self.size, self.area, tp + fp
        if area in (0, size):
            total = predicted_area if area else size - predicted_area
        else:
            # A pixel's alignment depends only on its predicted and target labels.
            confusion = np.array([[size - area - fp, area - tp], [fp, tp]])
            labels = np.arange(2)
            predicted = labels[:, None, None] - predicted_area / size
            target = labels[None, :, None] - area / size
            alignment = 2 * predicted * target / (predicted**2 + target**2 + EPS)
            total = (confusion * (alignment + 1) ** 2 / 4).sum(axis=(0, 1))
        return total / (size - 1 + EPS)

    def compute_s_measure(self) -> float:
        if self.area in (0, self.size):
            return 1 - self.compute_mae()
        object_score = _compute_object_similarity(self.counts[1], self.normalized)
        object_score += _compute_object_similarity(self.counts[0], 1 - self.normalized)
        region_score = sum(
            self._compute_region_similarity(row, column) for row in (0, 1) for column in (0, 1)
        )
        return max(0.0, float(object_score + region_score) / (2 * self.size))

    def _compute_region_similarity(self, row: int, column: int) -> float:
        """Return a quadrant's structural similarity, multiplied by its pixel count."""
        counts = self.quadrants[row, column]
        histogram, size, area = counts.sum(axis=0), int(counts.sum()), int(counts[1].sum())
        if area in (0, size):
            values = self.normalized[histogram > 0]
            width = self.shape[1] - self.split[1] if column else self.split[1]
            is_constant = len(values) == 1 and _is_mean_exact(values[0], size, width, self.shape[1])
            return size if is_constant else 0

        x, y = histogram @ self.normalized / size, area / size
        deviation = self.normalized - x
        variances = (histogram @ deviation**2 + area * (1 - y)) / (size - 1)
        covariance = counts[1] @ deviation / (size - 1)
        return size * 4 * x * y * covariance / ((x**2 + y**2) * variances + EPS)


def as_read_only(array: np.ndarray) -> np.ndarray:
    """Return a contiguous read-only view, so that Numba compiles only one signature."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


@kernel
def accumulate_joint_histogram(values: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> None:
    """Add to `counts[label, value]`. Constant blocks, the common case, take a vectorized path."""
    blocks_end = len(values) // BLOCK_SIZE * BLOCK_SIZE
    for start in range(0, blocks_end, BLOCK_SIZE):
        value, label = values[start], labels[start]
        differs = np.uint8(0)
        for i in range(BLOCK_SIZE):
            x = np.uint64(start + i)
            differs = np.uint8(differs | (values[x] ^ value) | (labels[x] ^ label))
        if differs:
            for i in range(BLOCK_SIZE):
                x = np.uint64(start + i)
                counts[labels[x], values[x]] += 1
        else:
            counts[label, value] += BLOCK_SIZE
    for i in range(blocks_end, len(values)):
        counts[labels[np.uint64(i)], values[np.uint64(i)]] += 1


def _compute_object_similarity(counts: np.ndarray, values: np.ndarray) -> float:
    """Return the object score of the foreground or background, multiplied by its pixel count."""
    size = counts.sum()
    mean = counts @ values / size
    deviation = np.sqrt(counts @ (values - mean) ** 2 / max(size - 1, 1))
    return size * 2 * mean / (mean**2 + 1 + deviation + EPS)


def _is_mean_exact(value: float, size: int, width: int, image_width: int) -> bool:
    """Return True if NumPy computes zero variance for a quadrant filled with `value`.

    For a constant target, the protocol scores 1 if the variance is exactly 0, and otherwise 0. The
    mean of a constant is often off by one ULP, so published scores depend on NumPy's summation
    order, which differs between full rows (contiguous) and partial rows.
    """
    if value in (0, 1):
        return True
    pattern = np.float64(value) if width == image_width else np.full(width, value)
    return bool(np.broadcast_to(pattern, (size // width, width)).mean() == value)


@kernel
def _count_quadrants(
    prediction: np.ndarray, target: np.ndarray, split_y: int, split_x: int, counts: np.ndarray
) -> None:
    for y in range(len(target)):
        half_counts = counts[int(y >= split_y)]
        accumulate_joint_histogram(prediction[y, :split_x], target[y, :split_x], half_counts[0])
        accumulate_joint_histogram(prediction[y, split_x:], target[y, split_x:], half_counts[1])
