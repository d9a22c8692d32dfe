"""Human correction effort (Qin et al. 2022), and the contour tracing that it needs.

The usual algorithm marks visited borders in a label image. This one marks cracks: the transitions
between background and foreground within a row. They are sparse, and each is on exactly one contour.
In raster order, even cracks start a foreground run and odd cracks end it.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from fineseg.metrics import bitmap
from fineseg.metrics.ground_truth import BinaryMask, find_nonzero_span
from fineseg.utils.jit import kernel

EAST, WEST = 0, 4  # of eight directions, counterclockwise
ROOT_CONTOUR = 0  # the hole that encloses the image; real contours start at 1

POLYGON_EPSILON = 2  # ε, in pixels

RELAXATION_RADIUS = 5  # γ, in pixels: errors this close to the boundary are tolerated


class Contours(NamedTuple):
    """The contours of a bitmap. Contour c is `positions[ends[c - 1]:ends[c]]`.

    `outer[c]` is the outer contour of its connected component. `order` is the order of `RETR_TREE`.
    """

    positions: np.ndarray
    ends: np.ndarray
    outer: np.ndarray
    order: np.ndarray


class Corrections(NamedTuple):
    """The clicks that correct a prediction, as N×2 arrays of (x, y). HCE is their total count.

    Points are the polygon vertices of errors adjacent to correct pixels. Each region is an isolated
    error, which takes one click.
    """

    fp_points: np.ndarray
    fp_regions: np.ndarray
    fn_points: np.ndarray
    fn_regions: np.ndarray


def compute_corrections(prediction: BinaryMask, target: BinaryMask) -> Corrections:
    # Cropping to the foreground plus one background row on each side gives the same result.
    rows = find_nonzero_span(prediction.projections[0] + target.projections[0], margin=1)
    predicted = bitmap.crop_rows(prediction.bitmap, rows)
    actual = bitmap.crop_rows(target.bitmap, rows)
    full = bitmap.create_full(*prediction.mask[rows].shape)

    tp, fp, fn = predicted & actual, predicted & ~actual, actual & ~predicted
    core = full ^ bitmap.dilate_cross(full ^ (predicted | actual), full, RELAXATION_RADIUS)
    relaxed_fp = fp & bitmap.dilate_cross(fp & core, full ^ actual, RELAXATION_RADIUS)
    relaxed_fn = fn & bitmap.dilate_cross(fn & core, full ^ predicted, RELAXATION_RADIUS)
    if fn.any():
        relaxed_fn |= fn & bitmap.crop_rows(target.skeleton, rows)

    clicks = (
        *_find_error_clicks(relaxed_fp, adjacent_to=tp | relaxed_fn),
        *_find_error_clicks(relaxed_fn, adjacent_to=full ^ (tp | relaxed_fp | relaxed_fn)),
    )
    origin = (0, rows.start)
    return Corrections(*(bitmap.to_coordinates(positions, full) + origin for positions in clicks))


def find_contours(bitmap: np.ndarray) -> Contours:
    words = bitmap.ravel()
    cracks, first_crack = _find_cracks(words)
    # A pixel is visited at most four times. Unwritten pages use no physical memory.
    positions = np.empty(4 * int((cracks[1::2] - cracks[::2]).sum()), np.uint32)
    ends, outer, parents = _trace_contours(
        words, 64 * bitmap.shape[1], cracks, first_crack, positions
    )
    return Contours(positions[: ends[-1]], ends, outer, _compute_tree_order(parents))


@kernel
def find_clicks(
    positions: np.ndarray,
    ends: np.ndarray,
    outer: np.ndarray,
    order: np.ndarray,
    candidates: np.ndarray,
    stride: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Trace the fields of `Contours`, consuming each pixel of the flat bitmap `candidates` once.

    Returns:
        The positions of the polyline vertices, and one position per component without vertices.
    """
    max_length = 0
    for contour in order:
        max_length = max(max_length, int(np.int64(ends[contour] - ends[contour - 1])))
    # One contour's candidate pixels, with capacity to append its first run after its last.
    xs, ys = np.empty(2 * max_length, np.int64), np.empty(2 * max_length, np.int64)
    run_starts, stack = np.empty(max_length + 1, np.int64), np.empty(2 * max_length, np.int64)
    points, point_count = np.empty(len(positions), np.uint32), 0
    has_vertices = np.zeros(len(ends), np.bool_)

    for contour in order:
        length = run_count = 0
        in_run = False
        for i in range(ends[contour - 1], ends[contour]):
            position = positions[i]
            bit = np.uint64(1) << np.uint64(position & 63)
            is_candidate = candidates[position >> 6] & bit != 0
            if is_candidate:
                candidates[position >> 6] ^= bit
                if not in_run:
                    run_starts[run_count] = length
                    run_count += 1
                ys[length], xs[length] = divmod(position, np.uint32(stride))
                length += 1
            in_run = is_candidate
        has_vertices[outer[contour]] |= run_count > 0

        wraps_around = (
            run_count > 1 and max(abs(xs[0] - xs[length - 1]), abs(ys[0] - ys[length - 1])) == 1
        )
        if wraps_around:
            for i in range(run_starts[1] - 1, -1, -1):
                xs[length], ys[length] = xs[i], ys[i]
                length += 1
        run_starts[run_count] = length

        for run in range(int(wraps_around), run_count):
            start, end = run_starts[run], run_starts[run + 1]
            for i in range(start, start + simplify_polyline(xs[start:end], ys[start:end], stack)):
                points[point_count] = ys[i] * stride + xs[i]
                point_count += 1

    regions, region_count = np.empty(len(order), np.uint32), 0
    for contour in order:
        if outer[contour] == contour and not has_vertices[contour]:
            regions[region_count] = positions[ends[contour - 1]]
            region_count += 1
    return points[:point_count], regions[:region_count]


@kernel
def simplify_polyline(xs: np.ndarray, ys: np.ndarray, stack: np.ndarray) -> int:
    """Simplify an open polyline in place, and return the number of leading vertices to keep.

    This is `approxPolyDP` up to OpenCV 4.12, which produced the published scores: Douglas-Peucker
    by distance to the infinite line, then one pass that removes nearly collinear vertices.
    """
    vertex_count, start = 1, 0
    stack[0] = len(xs) - 1
    depth = int(len(xs) > 1)
    while depth:
        end = stack[depth - 1]
        dx, dy = xs[end] - xs[start], ys[end] - ys[start]
        farthest = max_cross = 0
        for i in range(start + 1, end):
            cross = abs((ys[i] - ys[start]) * dx - (xs[i] - xs[start]) * dy)
            if cross > max_cross:
                farthest, max_cross = i, cross
        if max_cross**2 > POLYGON_EPSILON**2 * (dx**2 + dy**2):
            stack[depth] = farthest
            depth += 1
        else:
            xs[vertex_count], ys[vertex_count] = xs[end], ys[end]
            vertex_count, start, depth = vertex_count + 1, end, depth - 1

    count = i = 1
    while i < vertex_count:
        if i + 1 < vertex_count:
            dx, dy = xs[i + 1] - xs[count - 1], ys[i + 1] - ys[count - 1]
            px, py = xs[i] - xs[count - 1], ys[i] - ys[count - 1]
            is_near = 2 * (px * dy - py * dx) ** 2 <= POLYGON_EPSILON**2 * (dx**2 + dy**2)
            is_between = px * (dx - px) + py * (dy - py) >= 0
            if dx and dy and is_near and is_between:
                i += 1  # drop this vertex, and keep the next untested
        xs[count], ys[count] = xs[i], ys[i]
        count, i = count + 1, i + 1
    return count


@kernel
def _find_cracks(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the position just after each crack, and the index of each word's first crack."""
    one = np.uint64(1)
    changes, first_crack = np.zeros(len(words), np.uint64), np.zeros(len(words), np.uint32)
    count = 0
    for i in range(1, len(words)):
        changes[i] = remaining = words[i] ^ (words[i] << one | words[i - 1] >> np.uint64(63))
        first_crack[i] = count
        while remaining:
            remaining &= remaining - one
            count += 1

    cracks = np.empty(count, np.uint32)
    for i in range(len(words)):
        remaining, crack = changes[i], np.int64(first_crack[i])
        while remaining:
            cracks[crack] = 64 * i + np.int64(trailing_zeros(remaining))
            remaining &= remaining - one
            crack += 1
    return cracks, first_crack


@kernel
def _trace_contours(
    words: np.ndarray,
    stride: int,
    cracks: np.ndarray,
    first_crack: np.ndarray,
    positions: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    offsets = np.array([1, 1 - stride, -stride, -1 - stride, -1, stride - 1, stride, stride + 1])
    owners = np.zeros(len(cracks), np.uint32)
    ends = np.empty(len(cracks) + 1, np.uint32)
    outer, parents = np.empty_like(ends), np.empty_like(ends)
    ends[ROOT_CONTOUR] = outer[ROOT_CONTOUR] = parents[ROOT_CONTOUR] = 0
    contour = length = 0

    def is_set(position: np.int64) -> bool:
        return (words[np.uint64(position >> 6)] >> np.uint64(position & 63)) & np.uint64(1) != 0

    def assign_crack(position: np.int64, contour: int) -> None:
        crack = np.int64(first_crack[position >> 6])
        while cracks[crack] != position:
            crack += 1
        owners[crack] = contour

    for crack in range(len(cracks)):
        if owners[crack]:
            continue
        contour += 1
        is_hole = crack % 2
        # The previous crack's contour is a sibling if both are holes or both outer, else the
        # parent.
        previous = owners[crack - 1] if crack else ROOT_CONTOUR
        previous_is_hole = previous == ROOT_CONTOUR or outer[previous] != previous
        parents[contour] = parents[previous] if previous_is_hole == is_hole else previous
        outer[contour] = parents[contour] if is_hole else contour

        # Search clockwise from the crack for the contour's final pixel.
        start = pixel = np.int64(cracks[crack]) - is_hole
        direction = EAST if is_hole else WEST
        for _ in range(8):
            direction = (direction - 1) & 7
            if is_set(start + offsets[direction]):
                break
        final = start + offsets[direction]

        if not is_set(final):  # an isolated pixel
            owners[crack] = owners[crack + 1] = contour
            positions[length] = start
            length += 1
        else:
            while True:
                positions[length] = pixel
                length += 1
                direction = (direction + 1) & 7
                while not is_set(pixel + offsets[direction]):
                    if direction in (EAST, WEST):
                        assign_crack(pixel + (direction == EAST), contour)
                    direction = (direction + 1) & 7
                if pixel == final and pixel + offsets[direction] == start:
                    break
                pixel += offsets[direction]
                direction = (direction + 4) & 7
        ends[contour] = length
    return ends[: contour + 1], outer[: contour + 1], parents[: contour + 1]


@kernel
def _compute_tree_order(parents: np.ndarray) -> np.ndarray:
    """Return the contours in depth-first order, with siblings in reverse discovery order."""
    # Parents precede their children, so insert each contour directly after its parent.
    successors = np.zeros(len(parents), np.uint32)
    for contour in range(1, len(parents)):
        successors[contour] = successors[parents[contour]]
        successors[parents[contour]] = contour
    order = np.empty(len(parents) - 1, np.uint32)
    contour = ROOT_CONTOUR
    for i in range(len(order)):
        order[i] = contour = successors[contour]
    return order


def _find_error_clicks(
    errors: np.ndarray, adjacent_to: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    candidates = bitmap.dilate_cross(adjacent_to, errors, 1)
    points, regions = find_clicks(
        *find_contours(errors), candidates.ravel(), bitmap.get_row_stride(errors)
    )
    return points.astype(np.int64), regions.astype(np.int64)
