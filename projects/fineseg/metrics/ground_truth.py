"""Binary masks that cache the intermediate results which metrics share."""

from functools import cached_property

import numpy as np

from fineseg.metrics import bitmap
from fineseg.metrics.bitmap import skeletonize
from fineseg.ops.masks import FOREGROUND_THRESHOLD_UINT8
from fineseg.utils.jit import kernel

MAX_PIXELS = 500_000_000  # positions and their products must fit in 32 and 64 bits

Box = tuple[slice, slice]


class BinaryMask:
    """An H×W bool array, with its projections, bitmap and skeleton computed on demand."""

    def __init__(self, mask: np.ndarray) -> None:
        self.mask, self.shape = mask, mask.shape

    @property
    def area(self) -> int:
        return int(self.projections[0].sum())

    @cached_property
    def projections(self) -> tuple[np.ndarray, np.ndarray]:
        """The foreground pixel count of each row and of each column."""
        return compute_projections(self.mask)

    def compute_box(self, margin: int = 0) -> Box:
        rows, columns = self.projections
        return find_nonzero_span(rows, margin), find_nonzero_span(columns, margin)

    def compute_centroid(self) -> tuple[int, int]:
        """Return (row, column), rounded half to even, or (0, 0) for an empty mask."""
        y, x = (int(counts @ np.arange(len(counts))) for counts in self.projections)
        return round(y / max(self.area, 1)), round(x / max(self.area, 1))

    @cached_property
    def bitmap(self) -> np.ndarray:
        return bitmap.pack_mask(self.mask)

    @cached_property
    def skeleton(self) -> np.ndarray:
        """The skeleton, as a bitmap."""
        return skeletonize(self.bitmap)


class Truth(BinaryMask):
    """A ground truth that caches its skeleton across calls of `score_pair`.

    Args:
        mask: H×W uint8 or bool. Foreground is above 128, or non-zero if the maximum is 1.
    """

    def __init__(self, mask: np.ndarray) -> None:
        if mask.ndim != 2 or mask.dtype not in (np.uint8, np.bool_):
            raise ValueError(
                f"The ground truth must be an H×W array of uint8 or bool, "
                f"not {mask.dtype} {mask.shape}."
            )
        if not 0 < mask.size <= MAX_PIXELS:
            raise ValueError(
                f"The ground truth has {mask.size:,} pixels, but must have 1 to {MAX_PIXELS:,}."
            )
        values = mask.view(np.uint8)
        is_binary = mask.dtype == np.bool_ or values.max() <= 1
        super().__init__(
            np.greater(values, 0 if is_binary else FOREGROUND_THRESHOLD_UINT8, order="C")
        )


def find_nonzero_span(counts: np.ndarray, margin: int) -> slice:
    """Return the range of non-zero `counts`, extended by `margin` within the array bounds."""
    indices = np.flatnonzero(counts)
    if not len(indices):
        return slice(0, 0)
    return slice(max(indices[0] - margin, 0), min(indices[-1] + 1 + margin, len(counts)))


@kernel
def compute_projections(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count the foreground pixels of each row and of each column."""
    height, width = mask.shape
    rows, columns = np.zeros(height, np.int32), np.zeros(width, np.int32)
    for y in range(height):
        row = mask[y].view(np.uint8)
        has_foreground = np.uint8(0)
        for x in range(width):
            has_foreground = np.uint8(has_foreground | row[x])
        if has_foreground:
            count = np.int32(0)
            for x in range(width):
                count = np.int32(count + row[x])
                columns[x] += row[x]
            rows[y] = count
    return rows, columns
