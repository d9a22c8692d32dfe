"""Reading multi-class masks as class indices, and the decoding that all masks share."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from fineseg.errors import UserError
from fineseg.io.decoding import (
    HIGH_BIT_DEPTH_MODES,
    WHITE_IS_ZERO,
    apply_exif_orientation,
    decode_high_bit_depth,
    get_photometric_interpretation,
    open_image_file,
    split_alpha,
    to_array,
)
from fineseg.io.files import StrPath
from fineseg.ops.masks import FOREGROUND_THRESHOLD_UINT8

MaskSource = StrPath | Image.Image  # a path, or a result of `load_mask`

MIN_VISIBLE_INTENSITY = 64  # if a mask's maximum is lower, its values are indices
CLASS_INDEX_INTENSITY_LIMIT = 32  # lower intensities are treated as class indices
MAX_MASK_COLORS = 32  # more colors indicate a heat map or a natural image, not a mask

Color = tuple[int, int, int]
Palette = Sequence[Sequence[int]]

JPEG_NOISE_MARGIN = 48  # the maximum deviation of JPEG noise from a flat color

IGNORE_INDEX = 255
FORMAT_HINT = "Save it as a grayscale or palette PNG whose values are class indices."


def load_mask(mask: MaskSource) -> Image.Image:
    """Return the decoded, oriented mask with its file `format`, for reuse by several readers."""
    if isinstance(mask, Image.Image):
        return mask
    with open_image_file(mask) as source:
        values = decode_high_bit_depth(source)
        image = (
            apply_exif_orientation(source)
            if values is None
            else _convert_high_bit_depth_mask(values, mask)
        )
        image.format, image.info["name"] = source.format, mask
        image.info["white_is_zero"] = get_photometric_interpretation(source) == WHITE_IS_ZERO
        return image


def get_image_name(image: Image.Image) -> object:
    return image.info["name"]


def is_inverted(image: Image.Image) -> bool:
    """Return True for a mask with few values and ImageJ's inverting LUT, where 0 is white."""
    if image.mode == "P":
        has_inverted_lut = (get_palette_colors(image) == np.arange(255, -1, -1)[:, None]).all()
    else:
        has_inverted_lut = image.mode == "L" and image.info["white_is_zero"]
    return bool(has_inverted_lut and image.getcolors(MAX_MASK_COLORS))


def check_not_inverted(image: Image.Image) -> None:
    if is_inverted(image):
        raise UserError(
            f"{get_image_name(image)} displays 0 as white, so its background is ambiguous. Save "
            "it without the inverting lookup table, or list its displayed colors in --classes."
        )


def is_transparent(image: Image.Image) -> bool:
    return "A" in image.getbands() and to_array(image.getchannel("A")).min() < 255


def find_unique_values(values: np.ndarray) -> list[int]:
    """Return the sorted unique uint8 `values`. For speed, count only each run's first pixel."""
    flat = values.reshape(-1)
    low, high = int(flat.view(np.int8).min()), int(flat.view(np.int8).max())
    if high - low < 2:  # at most two values, such as 0/1 or 0/255 (-1 as int8)
        return sorted({low % 256, high % 256})
    counts = np.bincount(flat[1:][flat[1:] != flat[:-1]], minlength=256)
    counts[flat[0]] += 1
    return np.flatnonzero(counts).tolist()


def is_black_and_white(values: np.ndarray) -> bool:
    """Return True if `values` is uint8 and contains only 0 and 255. Makes no copy."""
    return bool(
        values.dtype == np.uint8
        and -1 <= values.view(np.int8).min() <= values.view(np.int8).max() <= 0
    )


def has_soft_edges(values: np.ndarray, allow_any_peak: bool = False) -> bool:
    """Return True if the values between 0 and the maximum form gradients, not flat regions.

    A class index, even in a thin line, mostly borders itself or 0. Unless `allow_any_peak` is set,
    the maximum must be near white, which rules out masks with a few instance ids.
    """
    flat, peak, width = values.reshape(-1), values.max(), values.shape[1]
    if not (
        allow_any_peak
        or FOREGROUND_THRESHOLD_UINT8 < peak <= 255
        or 256 * FOREGROUND_THRESHOLD_UINT8 < peak <= 65535
    ):
        return False
    midtone_indices = np.flatnonzero((flat > 0) & (flat < peak))
    midtone_indices = midtone_indices[:: 1 + len(midtone_indices) // 10_000]
    if not midtone_indices.size or flat[midtone_indices].max() < min(
        CLASS_INDEX_INTENSITY_LIMIT, peak / 4
    ):
        return False
    neighbors = flat.take(midtone_indices + np.array([[-1], [1], [-width], [width]]), mode="clip")
    return bool(((neighbors != flat[midtone_indices]) & (neighbors > 0)).any(axis=0).mean() > 0.5)


def _convert_high_bit_depth_mask(values: np.ndarray, path: StrPath) -> Image.Image:
    """Convert color to 8 bits. Grayscale keeps its bit depth, since it may contain indices."""
    if values.shape[2] == 1 or (values.shape[2] == 3 and is_grayscale(values)):
        keep_dtype = values.dtype.kind == "u" and values.itemsize <= 2
        wide_dtype = np.float32 if values.dtype.kind == "f" else np.int32
        return Image.fromarray(
            values[..., 0].astype(f"u{values.itemsize}" if keep_dtype else wide_dtype)
        )
    parts = [rescale_mask_to_uint8(part, path) for part in split_alpha(values) if part.size]
    return Image.fromarray(np.dstack(parts))


def rescale_mask_to_uint8(
    values: np.ndarray, name: object, white_level: float | None = None
) -> np.ndarray:
    """Map 0..`white_level` to 0..255. By default, use the first of 1, 255 and 65535 that fits."""
    low, peak = values.min(), values.max()
    if not (low >= 0 and peak <= 65535):  # also true of NaN
        raise UserError(
            f"{name} contains values from {low:g} to {peak:g}, which are not valid intensities. "
            "Save it with values from 0 to 255."
        )
    if values.dtype.kind in "fb" and peak < 2:  # resampling may overshoot 1 a little
        white_level = 1
    white_level = white_level or (255 if peak < 256 else 65535)
    scaled = np.multiply(values, 255 / white_level, dtype=np.float32)
    return np.rint(scaled, out=scaled).clip(max=255, out=scaled).astype(np.uint8)


def get_palette_colors(image: Image.Image) -> np.ndarray:
    """Return the palette as a 256×3 array, padded with black."""
    colors = np.zeros((256, 3), np.uint8)
    file_colors = np.array(image.getpalette() or [], np.uint8).reshape(-1, 3)
    colors[: len(file_colors)] = file_colors
    return colors


def is_grayscale(colors: np.ndarray) -> bool:
    red, green, blue = np.moveaxis(colors, -1, 0)[:3]
    return np.array_equal(red, green) and np.array_equal(green, blue)


def apply_lookup_table(image: Image.Image, table: np.ndarray) -> np.ndarray:
    """Return `table[image]` for an L or P image, without NumPy's int64 copy of the indices."""
    return to_array(image.point(table.tolist()))


def to_display_image(image: Image.Image) -> Image.Image:
    """Convert `image` to mode L, P or RGB. Transparent pixels become black."""
    if image.mode in HIGH_BIT_DEPTH_MODES:
        return Image.fromarray(rescale_mask_to_uint8(np.asarray(image), get_image_name(image)))
    if image.mode in ("1", "L"):
        return image if image.mode == "L" else image.convert("L")
    if "A" in image.getbands():
        black = Image.new("RGBA", image.size, "black")
        image = Image.alpha_composite(black, image.convert("RGBA"))
    return image if image.mode in ("P", "RGB") else image.convert("RGB")


def index_colors(image: Image.Image) -> tuple[np.ndarray, dict[int, Color]] | None:
    """Return a color index per pixel and the color of each index, or None above 256 colors."""
    image = to_display_image(image)
    if image.mode != "RGB":
        indices = to_array(image)
        table = get_palette_colors(image) if image.mode == "P" else np.arange(256).repeat(3)
        rows: list = table.reshape(256, 3).tolist()
        return indices, {index: tuple(rows[index]) for index in find_unique_values(indices)}
    if not image.getcolors(256):
        return None
    color_codes = to_array(image.convert("RGBA")).view("<u4").reshape(-1)
    run_starts = np.flatnonzero(np.concatenate([[True], color_codes[1:] != color_codes[:-1]]))
    unique_codes, run_indices = np.unique(color_codes[run_starts], return_inverse=True)
    indices = np.repeat(run_indices.astype(np.uint8), np.diff(run_starts, append=len(color_codes)))
    colors = unique_codes.view(np.uint8).reshape(-1, 4)[:, :3].tolist()
    return indices.reshape(image.size[::-1]), dict(enumerate(map(tuple, colors)))


def map_colors_to_indices(image: Image.Image, palette: Palette | None) -> np.ndarray:
    """Return each pixel's index in `palette`. The caller adds the path and fix to an error."""
    if (indexed := index_colors(image)) is None:
        raise UserError("has over 256 colors, like a natural image or an anti-aliased mask")
    if palette is None:
        raise UserError("is in color, but there is no palette to map colors to classes")
    indices, colors = indexed
    class_indices = {tuple(color): index for index, color in reversed([*enumerate(palette)])}
    if unknown_colors := [color for color in colors.values() if color not in class_indices]:
        examples = ", ".join(map(str, unknown_colors[:3]))
        raise UserError(f"has colors that are not in the palette, such as {examples}")
    table = [class_indices[colors[index]] if index in colors else 0 for index in range(256)]
    return to_array(Image.fromarray(indices).point(table))


def compute_two_color_coverage(image: Image.Image, palette: Palette) -> np.ndarray | None:
    """Return coverage from 0 at `palette[0]` to 255 at `palette[1]`, or None for other colors."""
    with suppress(UserError):
        return map_colors_to_indices(image, palette) * np.uint8(255)
    background, foreground = np.array(palette, np.float32)
    offsets = to_array(to_display_image(image).convert("RGB")) - background
    axis = foreground - background
    projection = (offsets @ axis / (axis**2).sum()).clip(0, 1)
    outliers = abs(offsets - projection[..., None] * axis).max(axis=2) > JPEG_NOISE_MARGIN
    coverage = np.rint(255 * projection).astype(np.uint8)
    if outliers.mean() > 0.01 or not (image.format == "JPEG" or has_soft_edges(coverage)):
        return None
    return remove_jpeg_noise(coverage) if image.format == "JPEG" else coverage


def remove_jpeg_noise(intensities: np.ndarray) -> np.ndarray:
    margin = JPEG_NOISE_MARGIN
    table = [0] * margin + [*range(margin, 256 - margin)] + [255] * margin
    return to_array(Image.fromarray(intensities).point(table))


def read_label_map(
    mask: MaskSource, palette: Palette | None = None, by_color: bool = False
) -> np.ndarray:
    """Return uint8 class indices. `palette` applies to RGB masks, or with `by_color` to all."""
    image = load_mask(mask)
    path = get_image_name(image)
    if image.format == "JPEG":
        raise UserError(
            f"{path} is a JPEG, whose compression corrupts class indices. {FORMAT_HINT}"
        )
    if by_color:
        with suppress(UserError):
            return map_colors_to_indices(image, palette)
    check_not_inverted(image)
    if image.mode == "L":
        return to_array(image)
    if image.mode == "1":
        return to_array(image.convert("L")) & 1
    if image.mode == "P":
        return _read_palette_indices(image)
    if image.mode in HIGH_BIT_DEPTH_MODES:
        return _to_class_indices(np.asarray(image), path)
    if not by_color and is_transparent(image):
        raise UserError(f"{path} has transparent pixels, whose class is ambiguous. {FORMAT_HINT}")
    try:
        return map_colors_to_indices(image, palette)
    except UserError as error:
        if is_grayscale(colors := to_array(image.convert("RGB"))):
            return colors[..., 0].copy()
        raise UserError(f"{path} {error}. {FORMAT_HINT}") from None


def _read_palette_indices(image: Image.Image) -> np.ndarray:
    # PNG optimizers move grayscale values into a palette. A palette this dark is not for display,
    # so its intensities are the class indices.
    colors = get_palette_colors(image)
    intensities = colors[:, 0]
    if (
        is_grayscale(colors)
        and ((intensities < MIN_VISIBLE_INTENSITY) | (intensities == IGNORE_INDEX)).all()
    ):
        used_intensities = intensities[np.flatnonzero(image.histogram())]
        if intensities.any() and len(set(used_intensities)) == len(used_intensities):
            return apply_lookup_table(image, intensities)
    return to_array(image)


def _to_class_indices(values: np.ndarray, path: object) -> np.ndarray:
    values = np.where((values == -1) | (values == 65535), IGNORE_INDEX, values)
    if not (values.min() >= 0 and values.max() <= IGNORE_INDEX and (values % 1 == 0).all()):
        raise UserError(
            f"{path} contains values from {values.min():g} to {values.max():g}, but class indices "
            f"are integers from 0 to 254, or 255 for unlabeled pixels. {FORMAT_HINT}"
        )
    return values.astype(np.uint8)
