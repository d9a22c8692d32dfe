"""Reading binary masks and predictions as foreground coverage from 0 to 255."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from fineseg.errors import UserError
from fineseg.io.decoding import HIGH_BIT_DEPTH_MODES, to_array
from fineseg.io.mask import (
    CLASS_INDEX_INTENSITY_LIMIT,
    IGNORE_INDEX,
    JPEG_NOISE_MARGIN,
    MAX_MASK_COLORS,
    MIN_VISIBLE_INTENSITY,
    MaskSource,
    Palette,
    apply_lookup_table,
    check_not_inverted,
    compute_two_color_coverage,
    find_unique_values,
    get_image_name,
    get_palette_colors,
    has_soft_edges,
    is_black_and_white,
    is_grayscale,
    is_transparent,
    load_mask,
    remove_jpeg_noise,
    rescale_mask_to_uint8,
    to_display_image,
)
from fineseg.ops.masks import FOREGROUND_THRESHOLD_UINT8

FORMAT_HINT = "Save it as a grayscale PNG, with the foreground white (255) on black (0)."


def read_prediction(mask: MaskSource) -> np.ndarray:
    """Return a saved probability map as uint8, without normalizing its contrast."""
    image = load_mask(mask)
    if image.mode.startswith("I;16"):
        values = np.asarray(image)
        # 8-bit data in a 16-bit file peaks at one of these. Other maxima are 16-bit values.
        return rescale_mask_to_uint8(
            values, get_image_name(image), 255 if values.max() in (1, 254, 255) else 65535
        )
    return _to_intensities(image, get_image_name(image))


def read_binary_mask(mask: MaskSource) -> np.ndarray:
    """Return a mask as uint8 coverage, keeping soft edges. A 0/N mask, such as 0/1, is 0/255."""
    image = load_mask(mask)
    check_not_inverted(image)
    intensities = _to_intensities(image, get_image_name(image))
    if is_black_and_white(intensities):
        return intensities
    gray_image = Image.fromarray(intensities)
    histogram = np.array(gray_image.histogram())
    # Use the original depth: rescaling to 8 bits could merge hundreds of instance ids.
    unique_values = (
        np.unique(np.asarray(image))
        if image.mode in HIGH_BIT_DEPTH_MODES
        else np.flatnonzero(histogram)
    )
    if np.count_nonzero(unique_values) == 1:
        return apply_lookup_table(gray_image, np.where(np.arange(256), 255, 0))
    if _are_class_indices(histogram):
        value_list = ", ".join(f"{value:g}" for value in unique_values[:8]) + (
            ", …" if len(unique_values) > 8 else ""
        )
        raise UserError(
            f"{get_image_name(image)} contains the values {value_list}, which look like class "
            f"indices, so its foreground is ambiguous. {FORMAT_HINT}"
        )
    if image.format != "JPEG":
        return intensities
    if intensity := _find_flat_intensity(intensities, histogram):
        raise UserError(
            f"{get_image_name(image)} has flat regions of intensity {intensity}, which may be a "
            "separate class that JPEG noise corrupts. Save it as a PNG with one value per class."
        )
    return remove_jpeg_noise(intensities)


def _find_flat_intensity(intensities: np.ndarray, histogram: np.ndarray) -> int | None:
    """Return a midtone that fills whole regions, if any. Soft edges span many intensities."""
    midtone_counts = histogram[JPEG_NOISE_MARGIN:-JPEG_NOISE_MARGIN]
    intensity = JPEG_NOISE_MARGIN + int(midtone_counts.argmax())
    if histogram[intensity] < histogram[JPEG_NOISE_MARGIN:].sum() / 100:
        return None
    # An 8 × 8 JPEG block is constant only if it was constant before compression.
    height, width = (side // 8 for side in intensities.shape)
    blocks = intensities[: 8 * height, : 8 * width].reshape(height, 8, width, 8)
    flat_pixel_count = 64 * (blocks == intensity).all(axis=(1, 3)).sum()
    return intensity if flat_pixel_count > midtone_counts.sum() / 8 else None


def _are_class_indices(histogram: np.ndarray) -> bool:
    """Return True if no value passes the threshold, or only 255 does, next to small indices."""
    if not histogram[FOREGROUND_THRESHOLD_UINT8 + 1 :].any():
        return True
    return (
        not histogram[CLASS_INDEX_INTENSITY_LIMIT:255].any()
        and histogram[1:CLASS_INDEX_INTENSITY_LIMIT].sum() > histogram[255] / 100
    )


def _to_intensities(image: Image.Image, path: object) -> np.ndarray:
    if image.mode in HIGH_BIT_DEPTH_MODES:
        return rescale_mask_to_uint8(np.asarray(image), path)
    # Ignore a grayscale file's transparency key, which affects only its display.
    if image.mode in ("L", "1"):
        return to_array(image if image.mode == "L" else image.convert("L"))
    if image.has_transparency_data:
        coverage = _extract_alpha_coverage(image.convert("RGBA"), path)
        if coverage is not None:
            return coverage
    if image.mode == "P":
        return _extract_palette_coverage(image, path)
    return _extract_color_coverage(image.convert("RGB"), path, is_lossy=image.format == "JPEG")


def _extract_alpha_coverage(image: Image.Image, path: object) -> np.ndarray | None:
    """Return the coverage of an RGBA mask, or None if its alpha is constant and nonzero."""
    alpha = to_array(image.getchannel("A"))
    if alpha.min() == alpha.max() > 0:
        return None
    gray_image, opaque = image.convert("L"), alpha == 255
    histogram = gray_image.histogram(Image.fromarray(opaque))
    black, white, area = histogram[0], histogram[255], sum(histogram)
    if black and white and black + white > 0.9 * area:
        # An opaque black and white rectangle is a complete mask with transparent padding.
        if area == opaque.any(0).sum() * opaque.any(1).sum():
            return np.minimum(to_array(gray_image), alpha)
        if min(black, white) > area / 100:
            raise UserError(
                f"{path} has black, white and transparent pixels, so its foreground is "
                f"ambiguous. {FORMAT_HINT}"
            )
    return alpha


def _extract_palette_coverage(image: Image.Image, path: object) -> np.ndarray:
    colors = get_palette_colors(image)
    used_indices = np.flatnonzero(image.histogram())
    # With one index in use, check the whole palette: white may be the background of red on white.
    reference_colors = colors[used_indices] if len(used_indices) > 1 else colors
    if is_grayscale(reference_colors) and np.ptp(reference_colors) > 0:
        return apply_lookup_table(image, colors[:, 0])
    if used_indices[0] == 0 and colors[0].any() and not colors[used_indices].any(axis=1).all():
        raise UserError(
            f"{path} has a color at palette index 0 and black at another, so its background "
            f"is ambiguous. {FORMAT_HINT}"
        )
    table = np.where(np.arange(256), 255, 0)
    if np.count_nonzero(used_indices) > 1:
        table[255] = 0  # next to instance ids, as in DAVIS and VOC, 255 is ignore_index
    return apply_lookup_table(image, table)


def _extract_color_coverage(image: Image.Image, path: object, is_lossy: bool) -> np.ndarray:
    """Return the coverage of an RGB mask that is grayscale, or color on black."""
    red, green, blue = (to_array(band) for band in image.split())
    if np.array_equal(red, green) and np.array_equal(green, blue):
        return red
    channel_max = np.maximum(np.maximum(red, green), blue)
    if channel_max.max() < MIN_VISIBLE_INTENSITY:  # values in one channel, such as 0/1 in red
        return channel_max
    color_counts = image.getcolors(MAX_MASK_COLORS)
    if (
        channel_max.min() == 0
        and color_counts
        and channel_max[channel_max > 0].min() >= MIN_VISIBLE_INTENSITY
    ):
        return np.where(channel_max, np.uint8(255), np.uint8(0))

    # One color with soft or noisy edges. JPEG subsamples chroma, so use the luma as coverage.
    luma = image.convert("L")
    is_bright = channel_max > channel_max.max() // 2
    colors = np.stack([band[is_bright] for band in (red, green, blue)], axis=1)
    colors = colors[:: 1 + len(colors) // 100_000].astype(np.float32)
    hues = colors / colors.max(axis=1, keepdims=True)
    hue = np.median(hues, axis=0)
    if (
        channel_max.min() > JPEG_NOISE_MARGIN // 4
        or np.quantile(abs(hues - hue).max(axis=1), 0.9) > 0.3
    ):
        raise UserError(
            f"{path} is in color, but not one color on black, so its foreground is "
            f"ambiguous. {FORMAT_HINT}"
        )
    if hue.min() > 0.9:  # grayscale, tinted by lossy compression
        return to_array(luma)
    coverage = np.minimum(np.arange(256) / max(np.median(to_array(luma)[is_bright]), 1), 1)
    if is_lossy:  # chroma subsampling also causes false soft edges in the luma
        coverage = coverage.round()
    return apply_lookup_table(luma, np.rint(255 * coverage).astype(int))


def read_merged_mask(
    mask: MaskSource, background: Sequence[int] = (0, 0, 0), has_ignore_index: bool = False
) -> np.ndarray:
    """Return a binary mask with all classes except `background` as 255, keeping soft edges.

    With `has_ignore_index`, pixels with the value 255 become 0.
    """
    image = load_mask(mask)
    check_not_inverted(image)
    if image.format == "JPEG" or image.mode == "1" or is_transparent(image):
        return read_binary_mask(image)
    if image.mode == "P" and not any(background):
        indices = to_array(image)
        if not is_grayscale(get_palette_colors(image)[find_unique_values(indices)]):
            coverage = read_binary_mask(image)
            return coverage * (indices != IGNORE_INDEX) if has_ignore_index else coverage
    values = np.asarray(image) if image.mode in HIGH_BIT_DEPTH_MODES else _to_gray_or_rgb(image)
    if values.ndim == 3:
        if has_soft_edges(values.max(axis=2), allow_any_peak=True):
            return read_binary_mask(image)
        return (values != np.array(background, np.uint8)).any(axis=2) * np.uint8(255)
    if not (has_ignore_index or any(background)) and is_black_and_white(values):
        return values
    if has_soft_edges(values, allow_any_peak=values.dtype.kind == "f" and bool((values % 1).any())):
        return read_binary_mask(image)
    foreground = (values != background[0]) & (values >= 0)
    if has_ignore_index:
        foreground &= (values != IGNORE_INDEX) & (values != 65535)
    return foreground * np.uint8(255)


def read_two_color_mask(mask: MaskSource, palette: Palette) -> np.ndarray:
    """Return coverage, given `palette` = (background, foreground). Also accepts 0/1 and 0/255."""
    image = load_mask(mask)
    if (coverage := compute_two_color_coverage(image, palette)) is not None:
        return coverage
    values = _to_gray_or_rgb(image)
    if values.ndim == 2 and set(find_unique_values(values)) in ({0}, {0, 1}, {0, 255}):
        return read_binary_mask(image)
    raise UserError(
        f"{get_image_name(image)} has colors other than {tuple(palette[0])} and "
        f"{tuple(palette[1])}. Fix the mask, or list every color in --classes."
    )


def _to_gray_or_rgb(image: Image.Image) -> np.ndarray:
    image = to_display_image(image)
    values = to_array(image.convert("RGB") if image.mode == "P" else image)
    return values[..., 0].copy() if values.ndim == 3 and is_grayscale(values) else values
