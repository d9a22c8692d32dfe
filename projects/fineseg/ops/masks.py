"""Operations on NumPy masks: index dtypes, thresholds, size limits and tiled prediction."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fineseg.errors import UserError

FOREGROUND_THRESHOLD_UINT8 = 128  # for the ground truth, and for HCE also the prediction
DEFAULT_THRESHOLD = 0.5  # for the masks that `predict` saves, and for IoU and Dice
MAX_LOGIT_ELEMENTS = 2**26  # 256 MB in fp32

Window = tuple[slice, slice]

TILE_ALIGNMENT = 128  # UDUN's default maximum stride, so tiles share the image's feature grid
TILE_SIZE = 2048
TILE_OVERLAP = 384
BLEND_WIDTH = 128  # the center of the overlap; the rest is only context


def get_index_dtype(class_count: int) -> str:
    """Return the name, valid in NumPy and torch, of the dtype for class indices."""
    return "uint8" if class_count <= 256 else "int32"


def threshold_probability(probability_map: np.ndarray, threshold: float) -> np.ndarray:
    """Return where a uint8 map exceeds the probability `threshold`. 0.5 means 128 and above."""
    return probability_map > int(255 * threshold)


def check_threshold(threshold: float) -> None:
    if not 0 <= threshold <= 1:
        raise UserError(f"The threshold {threshold:g} is out of range. Pass a value from 0 to 1.")


def limit_logits_size(size: Sequence[int], class_count: int) -> tuple[int, int]:
    """Return `size`, scaled down if its logits would exceed `MAX_LOGIT_ELEMENTS`."""
    scale = min(1.0, (MAX_LOGIT_ELEMENTS / (class_count * size[0] * size[1])) ** 0.5)
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))


def predict_tiled(
    predict: Callable[[Window], np.ndarray],
    size: Sequence[int],
    blend: bool,
    tile_size: int = TILE_SIZE,
) -> np.ndarray:
    """Call `predict` on tiles covering `size` and stitch them. Do not `blend` class indices."""
    if size[0] * size[1] <= tile_size * tile_size:
        return predict((slice(0, size[0]), slice(0, size[1])))

    def predict_strip(rows: slice) -> np.ndarray:
        return _stitch_axis(lambda columns: predict((rows, columns)), size[1], -1, blend, tile_size)

    return _stitch_axis(predict_strip, size[0], -2, blend, tile_size)


def _stitch_axis(
    predict: Callable[[slice], np.ndarray], length: int, axis: int, blend: bool, tile_size: int
) -> np.ndarray:
    """Stitch tiles along `axis`, cross-fading each overlap if `blend` is set."""
    blend_weights = (
        (np.arange(TILE_OVERLAP, dtype=np.float32) + 0.5 - (TILE_OVERLAP - BLEND_WIDTH) / 2)
        / BLEND_WIDTH
    ).clip(0, 1)
    blend_weights = blend_weights if blend else blend_weights.round()
    for span in _compute_tile_spans(length, tile_size):
        tile = predict(span).swapaxes(axis, -1)
        if span.start == 0:
            output = np.empty_like(tile, shape=(*tile.shape[:-1], length))
            output[..., span] = tile
            continue
        overlap = output[..., span.start : span.start + TILE_OVERLAP]
        blended = overlap * (1 - blend_weights) + tile[..., :TILE_OVERLAP] * blend_weights
        overlap[:] = blended.round() if tile.dtype.kind in "iu" else blended
        output[..., span.start + TILE_OVERLAP : span.stop] = tile[..., TILE_OVERLAP:]
    return np.ascontiguousarray(output.swapaxes(axis, -1))


def _compute_tile_spans(length: int, tile_size: int) -> list[slice]:
    """Return the fewest overlapping spans of about equal size that cover `length`."""
    count = max(1, math.ceil((length - TILE_OVERLAP) / (tile_size - TILE_OVERLAP)))
    step = max(1, math.ceil((length - TILE_OVERLAP) / count / TILE_ALIGNMENT)) * TILE_ALIGNMENT
    starts = range(0, max(1, length - TILE_OVERLAP), step)
    return [slice(start, min(start + step + TILE_OVERLAP, length)) for start in starts]
