"""The argmax of bilinearly resized logits on the CPU, without materializing the resized logits.

The output is divided into cells whose pixels interpolate the same source pixels. If one class is
the argmax at every source of a cell, it fills the cell. Only boundary cells are interpolated, and
only for their candidate classes.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fineseg.ops.masks import get_index_dtype
from fineseg.utils.jit import kernel

Size = Sequence[int]
Taps = tuple[np.ndarray, np.ndarray]  # per output pixel of an axis: source indices and weights


class AxisInterpolation(NamedTuple):
    cells: np.ndarray  # one row per cell: output start, output stop, source start, source stop
    weights: np.ndarray  # per output pixel, the weights of its cell's sources


def resize_and_argmax(
    logits: np.ndarray,
    size: Size,
    align_corners: bool = False,
    resize_sizes: Sequence[Size] = (),
    crop: Size | None = None,
) -> np.ndarray:
    """Return the argmax of C×h×w `logits` after `resize_sizes`, `crop` and a resize to `size`."""

    def build_axis(index: int) -> AxisInterpolation:
        lengths = logits.shape[1 + index], *(step[index] for step in resize_sizes)
        return _build_axis_interpolation(
            lengths, None if crop is None else crop[index], size[index], align_corners
        )

    hwc_logits = np.ascontiguousarray(logits.transpose(1, 2, 0), dtype=np.float32)
    label_map = np.empty(tuple(size), get_index_dtype(len(logits)))
    _fill_label_map(hwc_logits, *build_axis(0), *build_axis(1), label_map)
    return label_map


@lru_cache(16)
def _build_axis_interpolation(
    lengths: tuple[int, ...], crop: int | None, target_length: int, align_corners: bool
) -> AxisInterpolation:
    taps = np.arange(lengths[0])[:, None], np.ones((lengths[0], 1))
    for length in lengths[1:]:
        taps = _resize_taps(taps, length, align_corners)
    sources, tap_weights = _resize_taps(
        (taps[0][:crop], taps[1][:crop]), target_length, align_corners
    )
    first, stop = sources.min(1), sources.max(1) + 1
    weights = np.zeros((target_length, (stop - first).max()))
    np.add.at(weights, (np.arange(target_length)[:, None], sources - first[:, None]), tap_weights)
    starts = np.flatnonzero(np.diff(first, prepend=-1))
    ends = np.append(starts[1:], target_length)
    cells = np.stack([starts, ends, first[starts], stop[ends - 1]], 1)
    return AxisInterpolation(cells.astype(np.uint32), weights.astype(np.float32))


def _resize_taps(taps: Taps, target_length: int, align_corners: bool) -> Taps:
    sources, weights = taps
    length = len(sources)
    if length == target_length:
        return taps
    if align_corners:
        position = np.linspace(0, length - 1, target_length)
    else:
        position = ((np.arange(target_length) + 0.5) * length / target_length - 0.5).clip(
            0, length - 1
        )
    lower = position.astype(np.int64)
    upper, fraction = np.minimum(lower + 1, length - 1), (position - lower)[:, None]
    blended = np.hstack([weights[lower] * (1 - fraction), weights[upper] * fraction])
    return np.hstack([sources[lower], sources[upper]]), blended


@kernel
def _fill_label_map(
    logits: np.ndarray,
    rows: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_weights: np.ndarray,
    label_map: np.ndarray,
) -> None:
    """Fill `label_map` from h×w×C `logits`. Unsigned indices skip Numba's wraparound check."""
    class_count, source_labels = logits.shape[2], _compute_source_argmax(logits)
    bounds, candidates = np.empty((2, class_count), np.float32), np.empty(class_count, np.uint32)
    row_logits = np.empty((class_count, column_weights.shape[1]), np.float32)
    boundary_cells = np.empty_like(columns)
    for top, bottom, y0, y1 in rows:
        boundary_count = _fill_row(source_labels[y0:y1], columns, label_map[top], boundary_cells)
        for row in range(top, bottom):
            for column in range(label_map.shape[1]):
                label_map[row, column] = label_map[top, column]
        for left, right, x0, x1 in boundary_cells[:boundary_count]:
            sources = logits[y0:y1, x0:x1]
            candidate_count = _find_candidate_classes(sources, bounds, candidates)
            for row in range(top, bottom):
                for candidate in range(candidate_count):
                    for x in range(sources.shape[1]):
                        value = np.float32(0)
                        for y in range(sources.shape[0]):
                            value += row_weights[row, y] * sources[y, x, candidates[candidate]]
                        row_logits[candidate, x] = value
                for column in range(left, right):
                    best, best_index = np.float32(-np.inf), 0
                    for candidate in range(candidate_count):
                        value = np.float32(0)
                        for x in range(sources.shape[1]):
                            value += column_weights[column, x] * row_logits[candidate, x]
                        best_index = candidate if value > best else best_index
                        best = max(best, value)
                    label_map[row, column] = candidates[best_index]


@kernel
def _fill_row(
    source_labels: np.ndarray, cells: np.ndarray, label_map: np.ndarray, boundary_cells: np.ndarray
) -> int:
    """Fill each cell with its first source label. Store and count the `boundary_cells`."""
    count = 0
    for left, right, x0, x1 in cells:
        label, is_boundary = source_labels[0, x0], False
        for y in range(len(source_labels)):
            for x in range(x0, x1):
                is_boundary |= source_labels[y, x] != label
        for x in range(left, right):
            label_map[x] = label
        if is_boundary:
            boundary_cells[count] = left, right, x0, x1
            count += 1
    return count


@kernel
def _find_candidate_classes(sources: np.ndarray, bounds: np.ndarray, candidates: np.ndarray) -> int:
    """Store and count the `candidates`: classes whose maximum reaches every class's minimum."""
    height, width, class_count = sources.shape
    lower_bound, count = np.float32(-np.inf), 0
    for c in range(class_count):
        bounds[0, c] = bounds[1, c] = sources[0, 0, c]
    for y in range(height):
        for x in range(width):
            for c in range(class_count):
                bounds[0, c] = min(bounds[0, c], sources[y, x, c])
                bounds[1, c] = max(bounds[1, c], sources[y, x, c])
    for c in range(class_count):
        lower_bound = max(lower_bound, bounds[0, c])
    for c in range(class_count):
        candidates[count] = c
        count += bounds[1, c] >= lower_bound
    return count


@kernel
def _compute_source_argmax(logits: np.ndarray) -> np.ndarray:
    source_labels = np.empty(logits.shape[:2], np.int32)
    for y in range(logits.shape[0]):
        for x in range(logits.shape[1]):
            best, best_index = logits[y, x, 0], 0
            for c in range(1, logits.shape[2]):
                best_index = c if logits[y, x, c] > best else best_index
                best = max(best, logits[y, x, c])
            source_labels[y, x] = best_index
    return source_labels
