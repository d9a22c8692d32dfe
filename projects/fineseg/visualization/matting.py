"""Cutouts: estimating foreground colors, and compositing them over a background.

An edge pixel is I = (1 − s) F + s B, where s is the background fraction. Given smooth estimates of
F and B, adding s (F − B) removes the background and keeps the pixel's detail. The predicted matte
is usually softer than the real edge, so it is only a prior and an upper bound for s, which is
estimated from the position of I between F and B.
"""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from fineseg.errors import UserError
from fineseg.io.image import DecodedImage, read_image
from fineseg.io.mask import Color
from fineseg.ops.masks import Window
from fineseg.visualization.overlay import composite_layer, require_same_size
from fineseg.visualization.palette import parse_color

MAX_SAMPLES = 400_000  # the maximum number of pixels that color estimation uses
_COVERAGE = np.linspace(0, 1, 256)
# Unmixed pixels weigh far less than opaque ones, since they overshoot where the matte is too soft.
_FOREGROUND_WEIGHTS = (0.01 * _COVERAGE**4 + _COVERAGE**32).round(12).astype(np.float32)
_BACKGROUND_WEIGHTS = ((1 - _COVERAGE) ** 16).round(12).astype(np.float32)
_INVERSE_ALPHA = (255 / np.maximum(np.arange(256), 1)).astype(np.float32)
_MIN_WEIGHT = 1e-9  # avoids division by zero if the matte has no confident pixel

TILE_SIZE = 160  # small enough that a tile's float planes stay in the CPU cache
PRIOR_CONTRAST = 20.0  # at this distance of F and B, the matte and the image weigh equally
MAX_BACKGROUND_RATIO = 3  # the estimate of s is at most this multiple of the matte's
MIXED_ALPHA_RANGE = (3, 254)  # only tiles with a matte value in this range need unmixing
BACKGROUND_MARGIN_SAMPLES = 16  # around the foreground, for estimating the background color
MIN_FOREGROUND_ALPHA = 16  # lower matte values count as background
SOFT_EDGE_MARGIN = 0.05  # maximum soft edge width, as a fraction of the mask's longer side
FULL_WINDOW: Window = (slice(None), slice(None))

BLUR_RESOLUTION = 320  # the blur runs on an image resized to the area of this square
BLUR_SIGMA = 5.0  # in pixels of the resized image


def get_sampling_stride(matte: np.ndarray) -> int:
    min_stride = 1 if matte.size <= MAX_SAMPLES / 4 else 2
    return max(min_stride, math.ceil(math.sqrt(matte.size / MAX_SAMPLES)))


def subsample(values: np.ndarray, stride: int) -> np.ndarray:
    """Return the center pixel of each block. Averaging would mix thin lines with background."""
    rows, columns = (
        np.minimum(np.arange(0, length, stride) + stride // 2, length - 1)
        for length in values.shape[:2]
    )
    return values[rows].take(columns, axis=1)


def to_float_chw(rgb: np.ndarray) -> np.ndarray:
    """Return 3×H×W floats. Planar arithmetic is several times as fast as interleaved."""
    return np.moveaxis(rgb, -1, 0).astype(np.float32, order="C")


def estimate_colors(
    image: DecodedImage, matte: np.ndarray, stride: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the foreground and background colors as 3×h×w floats, subsampled by `stride`."""
    import cv2

    colors, coverage = to_float_chw(subsample(image.rgb, stride)), subsample(matte, stride)
    weight_maps = [cv2.LUT(coverage, table) for table in (_BACKGROUND_WEIGHTS, _FOREGROUND_WEIGHTS)]
    if image.alpha is not None:
        weight_maps = [
            weights * (subsample(image.alpha, stride) / np.float32(255)) for weights in weight_maps
        ]
    background = propagate_colors(colors, weight_maps[0])
    # Unmix first, so that structures with no opaque pixel, such as hair, keep their color.
    colors -= background
    colors *= cv2.LUT(coverage, _INVERSE_ALPHA)
    colors += background
    foreground = propagate_colors(colors, weight_maps[1])
    return np.clip(foreground, 0, 255, out=foreground), background


def propagate_colors(colors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return weighted local means of `colors`, over larger areas where `weights` is low."""
    import cv2

    def build_pyramid(plane: np.ndarray) -> list[np.ndarray]:
        """Return a pyramid of local sums, coarsest level first."""
        levels = [plane]
        while levels[-1].size > 1:
            levels.append(4 * cv2.pyrDown(levels[-1]))
        return levels[::-1]

    weights = weights + np.float32(_MIN_WEIGHT)
    total_weight, *weight_sums = build_pyramid(weights)
    # The coarser mean counts as one sample.
    normalizers = [1 / (level + 1) for level in weight_sums]
    result = np.empty_like(colors)
    for channel, plane in enumerate(colors):
        total_sum, *levels = build_pyramid(plane * weights)
        means = total_sum / total_weight
        for sums, normalizer in zip(levels, normalizers, strict=True):
            sums += cv2.pyrUp(means, dstsize=sums.shape[::-1])
            means = np.multiply(sums, normalizer, out=sums)
        result[channel] = means
    return result


def find_foreground_window(matte: np.ndarray, mask: np.ndarray) -> Window:
    """Return the bounding box of `mask` and its soft edge, or the full image if it is empty.

    Low `matte` values far from `mask` are excluded.
    """
    if not mask.any():
        return FULL_WINDOW
    search_window = _find_bounding_box(mask, SOFT_EDGE_MARGIN)
    foreground = np.zeros_like(mask)
    foreground[search_window] = mask[search_window] | (matte[search_window] >= MIN_FOREGROUND_ALPHA)
    return _find_bounding_box(foreground)


def _find_bounding_box(values: np.ndarray, margin: float = 0, min_margin: int = 0) -> Window:
    """Return the box of nonzero `values`, padded by the fraction `margin` of its longer side."""
    import cv2

    left, top, width, height = cv2.boundingRect(values.view(np.uint8))
    padding = max(min_margin, math.ceil(margin * max(width, height)))
    return (
        slice(max(0, top - padding), top + height + padding),
        slice(max(0, left - padding), left + width + padding),
    )


def render_cutout(image: DecodedImage, matte: np.ndarray) -> np.ndarray:
    """Return straight-alpha RGBA. Transparent pixels are black, to leak no image content."""
    import cv2

    require_same_size(image, matte)
    cutout, stride = np.zeros((*matte.shape, 4), np.uint8), get_sampling_stride(matte)
    window = _find_bounding_box(matte, min_margin=BACKGROUND_MARGIN_SAMPLES * stride)
    image = DecodedImage(image.rgb[window], None if image.alpha is None else image.alpha[window])
    rgba, matte = cutout[window], matte[window]
    cv2.cvtColor(image.rgb, cv2.COLOR_RGB2RGBA, dst=rgba)
    _remove_background(rgba, image, matte, stride)
    for top in range(0, len(matte), TILE_SIZE):
        rows = slice(top, top + TILE_SIZE)
        alpha = matte[rows]
        if image.alpha is not None:
            alpha = cv2.multiply(alpha, image.alpha[rows], scale=1 / 255)
        rgba[rows, :, 3] = alpha
        rgba[rows].view(np.uint32)[..., 0] *= alpha > 0
    return cutout


def _remove_background(
    rgba: np.ndarray, image: DecodedImage, matte: np.ndarray, stride: int
) -> None:
    import cv2

    block_count = max(1, TILE_SIZE // stride)
    tile_size = block_count * stride
    tiles = [
        np.s_[top : top + tile_size, left : left + tile_size]
        for top in range(0, matte.shape[0], tile_size)
        for left in range(0, matte.shape[1], tile_size)
    ]
    tiles = [tile for tile in tiles if cv2.inRange(matte[tile], *MIXED_ALPHA_RANGE).any()]
    if not tiles:
        return
    foreground, background = estimate_colors(image, matte, stride)
    # A margin of one block lets adjacent tiles interpolate without a seam.
    coarse = [
        cv2.copyMakeBorder(plane, 1, 1, 1, 1, cv2.BORDER_REPLICATE)
        for plane in (*foreground, *(foreground - background))
    ]
    for tile in tiles:
        height, width = matte[tile].shape
        top, left = tile[0].start // stride, tile[1].start // stride
        patches = [
            plane[top : top + block_count + 2, left : left + block_count + 2] for plane in coarse
        ]
        upsampled = np.empty((6, *(stride * length for length in patches[0].shape)), np.float32)
        for patch, plane in zip(patches, upsampled, strict=True):
            cv2.resize(patch, plane.shape[::-1], dst=plane)
        upsampled = upsampled[:, stride : stride + height, stride : stride + width]
        unmixed = _unmix_colors(
            to_float_chw(image.rgb[tile]), matte[tile], upsampled[:3], upsampled[3:]
        )
        for channel in range(3):
            rgba[tile][..., channel] = unmixed[channel]


def _unmix_colors(
    colors: np.ndarray, matte: np.ndarray, foreground: np.ndarray, contrast: np.ndarray
) -> np.ndarray:
    """Remove the background from 3×H×W `colors`, in place. `contrast` is F − B."""
    prior = (255 - matte) * np.float32(1 / 255)
    fraction = _dot(foreground - colors, contrast) + PRIOR_CONTRAST**2 * prior
    fraction /= _dot(contrast, contrast) + PRIOR_CONTRAST**2
    fraction = np.minimum(fraction.clip(0, 1), MAX_BACKGROUND_RATIO * prior)
    colors += fraction * contrast
    return np.rint(colors.clip(0, 255, out=colors), out=colors).astype(np.uint8)


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("chw,chw->hw", first, second)


@dataclass(frozen=True, eq=False)
class Background:
    """A color or an RGB image. If both are None, the input's own background is blurred."""

    color: Color | None = None
    image: np.ndarray | None = None

    @cached_property
    def cache_key(self) -> str:
        """A key that is equal for backgrounds with the same content."""
        if self.image is None:
            return str(self.color or "blur")
        return f"{self.image.shape} {hashlib.sha256(self.image.tobytes()).hexdigest()}"


def parse_background(text: str) -> Background:
    if text.lower() == "blur":
        return Background()
    if color := parse_color(text):
        return Background(color=color)
    if Path(text).is_file():
        return Background(image=read_image(text))
    raise UserError(
        f"The background {text!r} is neither a color nor an existing file. Pass a name (white), "
        "'#rrggbb', r,g,b from 0 to 255, an image's path, or blur."
    )


def composite_on_background(
    image: DecodedImage, matte: np.ndarray, background: Background, window: Window = FULL_WINDOW
) -> np.ndarray:
    cutout = render_cutout(image, matte)[window]
    height, width = cutout.shape[:2]
    if background.color is not None:
        row = np.full((width, 3), background.color, np.uint8)
        background_rgb = np.broadcast_to(row, (height, width, 3))
    elif background.image is not None:
        background_rgb = _resize_to_cover(background.image, height, width)
    else:
        background_rgb = _blur_background(image, matte)[window]
    return composite_layer(background_rgb, lambda rows: Image.fromarray(cutout[rows]))


def _resize_to_cover(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize `image` to cover `height` × `width`, keeping its aspect ratio, and center-crop it."""
    import cv2

    scale = max(height / image.shape[0], width / image.shape[1])
    rows, columns = max(1, round(height / scale)), max(1, round(width / scale))
    top, left = (image.shape[0] - rows) // 2, (image.shape[1] - columns) // 2
    center_crop = image[top : top + rows, left : left + columns]
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    return cv2.resize(center_crop, (width, height), interpolation=interpolation)


def _blur_background(image: DecodedImage, matte: np.ndarray) -> np.ndarray:
    """Inpaint the foreground before blurring, so that its colors do not spread as a halo."""
    import cv2

    height, width = matte.shape
    scale = BLUR_RESOLUTION / math.sqrt(matte.size)
    size = math.ceil(width * scale), math.ceil(height * scale)
    colors = to_float_chw(cv2.resize(image.rgb, size, interpolation=cv2.INTER_AREA))
    dilated_matte = cv2.dilate(
        cv2.resize(matte, size, interpolation=cv2.INTER_AREA), np.ones((5, 5))
    )
    # A weight far above 1 leaves a pixel unchanged.
    inpainted = cv2.merge(
        list(propagate_colors(colors, np.float32(100) * (dilated_matte < MIN_FOREGROUND_ALPHA)))
    )
    blurred = cv2.convertScaleAbs(cv2.GaussianBlur(inpainted, (0, 0), BLUR_SIGMA))
    return cv2.resize(blurred, (width, height))
