"""COCO shapes as column-major run-length encodings (RLE), rasterized as in pycocotools."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask as coco_masks

from fineseg.data.formats.base import (
    BOX_ONLY_MESSAGE,
    AnnotationError,
    ShapeAnnotation,
    parse_points,
)

TRANSPOSE_BLOCK_COLUMNS = 32  # columns transposed at once, so that they fit in the CPU cache


@dataclass(frozen=True, eq=False)
class RLEAnnotation(ShapeAnnotation):
    """Shapes are rasterized in order of decreasing area, so that nested shapes stay visible."""

    shapes: tuple[bytes, ...]  # as compressed RLE

    def rasterize(self, values: Sequence[int]) -> np.ndarray:
        # pycocotools' `decode` would allocate a full-size mask for every shape.
        height, width = self.size
        if not self.shapes:
            return np.zeros(self.size, np.uint8)
        run_ends = [
            lengths.cumsum()[: len(lengths) // 2 * 2] for lengths in decode_run_lengths(self.shapes)
        ]
        runs = np.concatenate(run_ends).reshape(-1, 2)  # (start, stop) of each foreground run
        shape_indices = np.repeat(np.arange(len(run_ends)), [len(ends) // 2 for ends in run_ends])
        areas = np.bincount(shape_indices, runs[:, 1] - runs[:, 0])
        order = np.argsort(-areas[shape_indices], kind="stable")
        columns = _rasterize_runs(
            runs[order], np.array(values, np.uint8)[shape_indices[order]], height * width
        )
        labels, transposed = np.empty(self.size, np.uint8), columns.reshape(width, height)
        for left in range(0, width, TRANSPOSE_BLOCK_COLUMNS):
            block = slice(left, left + TRANSPOSE_BLOCK_COLUMNS)
            labels[:, block] = transposed[block].T
        return labels


def encode_rle(segmentation: Any, size: tuple[int, int]) -> bytes:
    """Convert a COCO `segmentation` (polygons, RLE or compressed RLE) to compressed RLE."""
    if not segmentation:
        raise AnnotationError(BOX_ONLY_MESSAGE)
    if not isinstance(segmentation, dict):
        return _encode_polygons(segmentation, size)
    if tuple(segmentation["size"]) != size:
        raise AnnotationError(
            f"its RLE has the size {segmentation['size']}, not {list(size)}. Export again"
        )
    counts = segmentation["counts"]
    is_compressed = isinstance(counts, str)
    lengths = (
        decode_run_lengths([counts.encode("ascii")])[0]
        if is_compressed
        else np.array(counts, np.int64)
    )
    # pycocotools accepts such runs silently, and leaves the rest of the mask uninitialized.
    if lengths.sum() != size[0] * size[1] or lengths.min() < 0:
        raise AnnotationError("its RLE does not sum to the image's pixel count. Export again")
    return (
        counts.encode() if is_compressed else coco_masks.frPyObjects(segmentation, *size)["counts"]
    )


def decode_run_lengths(shapes: Sequence[bytes]) -> list[np.ndarray]:
    """Return the run lengths of each compressed RLE, alternating background and foreground.

    Each character holds five bits of a signed number, least significant first, and a continuation
    bit. From the fourth run on, the number is the difference from the run two positions earlier.
    """
    chars = np.frombuffer(b"".join(shapes), np.int8) - np.int8(ord("0"))
    last = np.flatnonzero(chars & 32 == 0)
    first = np.concatenate([[0], last[:-1] + 1])
    numbers = (chars[last] << 3 >> 3).astype(np.int64)  # sign-extend the fifth bit
    pending, offset = np.flatnonzero(last > first), 1
    while len(pending):
        numbers[pending] = numbers[pending] << 5 | chars[last[pending] - offset] & 31
        pending, offset = pending[last[pending] - offset > first[pending]], offset + 1
    run_lengths = np.split(
        numbers, np.searchsorted(first, np.cumsum([*map(len, shapes[:-1])], dtype=int))
    )
    for lengths in run_lengths:
        lengths[1::2], lengths[2::2] = lengths[1::2].cumsum(), lengths[2::2].cumsum()
    return run_lengths


def _rasterize_runs(runs: np.ndarray, values: np.ndarray, length: int) -> np.ndarray:
    """Fill the segments between run boundaries, not pixels. Later runs overwrite earlier ones."""
    boundaries = np.append(runs, [0, length])
    order, ranks = boundaries.argsort(kind="stable"), np.empty_like(boundaries)
    ranks[order] = np.arange(len(boundaries))
    starts, stops = ranks[:-2].reshape(-1, 2).T
    counts, segments = stops - starts, np.zeros(len(boundaries) - 1, np.uint8)
    covered = np.arange(counts.sum()) + np.repeat(stops - counts.cumsum(), counts)
    segments[covered] = np.repeat(values, counts)
    return np.repeat(segments, np.diff(boundaries[order]))


def _encode_polygons(polygons: list, size: tuple[int, int]) -> bytes:
    nested = polygons if isinstance(polygons[0], list) else [polygons]
    parts = [points.ravel() for part in nested if len(points := parse_points(part, size)) > 2]
    if not parts:
        raise AnnotationError(
            "it has fewer than three points. Redraw it" if any(nested) else BOX_ONLY_MESSAGE
        )
    if all(part.max() <= 1 for part in parts) and (parts[0] % 1).any():
        raise AnnotationError("its points are normalized to [0, 1]. Convert them to pixels")
    rles = coco_masks.frPyObjects(parts, *size)
    return (coco_masks.merge(rles) if rles[1:] else rles[0])["counts"]
