"""Reading images of any mode and bit depth as 8-bit RGB, and encoding them."""

import io
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Literal

import numpy as np
from isal import isal_zlib
from PIL import Image
from PIL.TiffImagePlugin import TiffImageFile

from fineseg.errors import UserError
from fineseg.io.decoding import (
    BAND_COUNT_HINT,
    WHITE_IS_ZERO,
    HighBitDepthTiff,
    apply_exif_orientation,
    check_image_size,
    count_pages,
    decode_high_bit_depth,
    get_photometric_interpretation,
    open_image_file,
    split_alpha,
    to_array,
)
from fineseg.io.files import StrPath, write_bytes
from fineseg.io.mask import Palette

ValueRange = Sequence[float]  # the values that map to black and white

STANDARD_WHITE_LEVELS = (1, 255, 65535)
OUTLIER_FRACTION = 0.001  # of the values, at each end, that may fall outside the range
NEAR_BLACK_FRACTION = 1 / 8  # of the white level
SAMPLE_PIXELS = 1 << 15
# Rasters mark no-data with -9999 or less. 65535 is no-data too, or a saturated sensor.
NO_DATA_LOW, NO_DATA_HIGH = -9999, 65535

ImageSource = StrPath | bytes | IO[bytes] | Image.Image | np.ndarray

MIN_OPAQUE_FRACTION = 1 / 4  # of the nonzero pixels of a real alpha band

STRIP_BYTES = 1 << 19  # so that filtered rows are compressed while they are in the cache
LOSSY_QUALITY = 92
_PNG_COLOR_TYPES = {(): 0, (3,): 2, (4,): 6}  # by the array's shape after height and width
_PNG_PALETTE, _PNG_UP_FILTER = 3, 2
_MAX_SIDE_LENGTHS = {"jpeg": 65500, "webp": 16383}


def sample_neighbor_pairs(values: np.ndarray) -> np.ndarray:
    """Return 2×N values: a grid of samples, and their diagonal neighbors to reject hot pixels."""
    step = max(1, round((values.shape[0] * values.shape[1] / SAMPLE_PIXELS) ** 0.5))
    row_offset, column_offset = (int(length > 1) for length in values.shape[:2])
    samples = values[: -row_offset or None : step, : -column_offset or None : step]
    neighbors = values[row_offset::step, column_offset::step]
    pairs = np.stack([samples, neighbors]).reshape(2, -1).astype(np.float64)
    pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
    valid_pairs = pairs[:, ((pairs > NO_DATA_LOW) & (pairs != NO_DATA_HIGH)).all(axis=0)]
    return valid_pairs if valid_pairs.size and np.ptp(valid_pairs) else pairs


def estimate_value_range(samples: Iterable[np.ndarray]) -> tuple[float, float]:
    """Return one range for all `samples`: a standard one if they span half of it, else theirs."""
    low, high = _compute_robust_range(np.concatenate(list(samples), axis=1))
    white_level = _infer_white_level(high)
    if low == high or (low >= 0 and high <= white_level and high - low >= white_level / 2):
        return min(low, 0), max(high, white_level)
    return float(f"{low:.7g}"), float(f"{high:.7g}")


def rescale_to_uint8(
    values: np.ndarray, name: object, value_range: ValueRange | None
) -> np.ndarray:
    """Map `value_range` to 0..255. Values outside it are clipped, and NaN becomes 0."""
    if value_range is None:
        value_range = _infer_standard_range(values, name)
    low, high = validate_value_range(value_range)
    with np.errstate(over="ignore"):
        scaled = np.subtract(values, low, dtype=np.float32)
        scaled *= 255 / (high - low)
    np.fmin(np.fmax(scaled, 0, out=scaled), 255, out=scaled)
    return np.rint(scaled, out=scaled).astype(np.uint8)


def validate_value_range(value_range: ValueRange) -> tuple[float, float]:
    if len(value_range) != 2 or not -np.inf < value_range[0] < value_range[1] < np.inf:
        raise UserError(
            f"The range {' '.join(map(str, value_range))} is not two increasing numbers. "
            "Pass the black and white levels, as in --range 0 4095."
        )
    return float(value_range[0]), float(value_range[1])


def _infer_standard_range(values: np.ndarray, name: object) -> tuple[float, float]:
    low, high = _compute_robust_range(sample_neighbor_pairs(values))
    white_level = _infer_white_level(high)
    overshoot = white_level * NEAR_BLACK_FRACTION  # resampling leaves some values a little outside
    if (
        low < -overshoot
        or high > white_level + overshoot
        or 0 < high < white_level * NEAR_BLACK_FRACTION
    ):
        raise UserError(
            f"{name} contains values from {low:g} to {high:g}, so its value range is ambiguous. "
            "Pass the black and white levels of all images, as in "
            f"--range {low:g} {max(high, low + 1):g} (value_range in Python)."
        )
    return 0, white_level


def _infer_white_level(high: float) -> int:
    candidates = (
        level for level in STANDARD_WHITE_LEVELS if high <= level * (1 + NEAR_BLACK_FRACTION)
    )
    return next(candidates, STANDARD_WHITE_LEVELS[-1])


def _compute_robust_range(neighbor_pairs: np.ndarray) -> tuple[float, float]:
    if not neighbor_pairs.size:
        return 0, 0
    low = np.quantile(neighbor_pairs.max(axis=0), OUTLIER_FRACTION, method="lower")
    high = np.quantile(neighbor_pairs.min(axis=0), 1 - OUTLIER_FRACTION, method="higher")
    if low >= high:  # the image is almost constant, so the outliers are its content
        low, high = neighbor_pairs.min(), neighbor_pairs.max()
    return float(low), float(high)


@dataclass(frozen=True, eq=False)
class DecodedImage:
    rgb: np.ndarray  # uint8 H×W×3, white where alpha is 0
    alpha: np.ndarray | None = None  # uint8 H×W, or None if the image is opaque
    icc_profile: bytes | None = None  # the color space of `rgb`
    page_count: int = 1  # in the source file; only the first is decoded
    path: Path | None = None  # the resolved path of the source file, if it is known


def read_image(
    path: StrPath, order: Literal["RGB", "BGR"] = "RGB", value_range: ValueRange | None = None
) -> np.ndarray:
    """Return a uint8 H×W×3 array. `value_range` applies only to high-bit-depth images."""
    with open_image_file(path) as image:
        return _decode_color_and_alpha(image, path, order, value_range)[0]


def load_image(source: ImageSource, value_range: ValueRange | None = None) -> DecodedImage:
    """Decode `source`. An array is H×W, or H×W×C in RGB(A) order; it is shared, not modified."""
    if isinstance(source, np.ndarray):
        return _convert_array(source, value_range)
    path = _get_source_path(source)  # before decoding, which releases a Pillow image's file
    return replace(_decode_source(source, value_range), path=path)


def _get_source_path(source: object) -> Path | None:
    """Return the path of a path, an open file, or a Pillow image that was opened from either."""
    file = getattr(source, "fp", source)
    for name in (source, getattr(source, "filename", None), getattr(file, "name", None)):
        if name and isinstance(name, str | os.PathLike) and Path(name).is_file():
            return Path(name).resolve()
    return None


def _decode_source(source: ImageSource, value_range: ValueRange | None) -> DecodedImage:
    if isinstance(source, TiffImageFile) and source.tile and source.fp and not source.tell():
        source = source.fp  # not decoded yet; Pillow would drop the low byte of 16-bit RGB
    if isinstance(source, Image.Image):
        check_image_size(source.width, source.height, "The image")
        return _convert_pil_image(source, "The image", value_range)
    name, content = (
        (source, None) if isinstance(source, str | os.PathLike) else _read_source_bytes(source)
    )
    with open_image_file(name, content) as image:
        return _convert_pil_image(image, name, value_range, count_pages(image))


def sample_image_values(path: StrPath) -> np.ndarray | None:
    """Return the samples for `estimate_value_range`, or None for an 8-bit image."""
    with open_image_file(path) as image:
        values = decode_high_bit_depth(image)
        if values is None or values.dtype == np.uint8:
            return None
        return sample_neighbor_pairs(split_alpha(_mask_no_data(values, image))[0])


def _read_source_bytes(source: object) -> tuple[str, bytes]:
    if isinstance(source, bytes | bytearray | memoryview):
        return "The data", bytes(source)
    if hasattr(source, "read") and not isinstance(source, io.TextIOBase):
        with suppress(AttributeError, OSError, ValueError):  # the stream may not be seekable
            source.seek(0)  # type: ignore[attr-defined]
        with suppress(ValueError):  # the file may be closed
            if isinstance(content := source.read(), bytes):
                return str(getattr(source, "name", "The file")), content
    raise UserError(
        f"This {type(source).__name__} is not an image. Pass one path, encoded bytes, a file "
        'opened in "rb" mode, a Pillow image, or an H×W×3 NumPy array in RGB order.'
    )


def _convert_pil_image(
    image: Image.Image, name: object, value_range: ValueRange | None, page_count: int = 1
) -> DecodedImage:
    rgb, alpha = _decode_color_and_alpha(image, name, "RGB", value_range)
    profile = image.info.get("icc_profile") or b""
    return DecodedImage(rgb, alpha, profile if profile[16:20] == b"RGB " else None, page_count)


def _convert_array(array: np.ndarray, value_range: ValueRange | None) -> DecodedImage:
    has_valid_shape = array.shape[2:] in ((), (1,), (3,), (4,)) and array.ndim >= 2 and array.size
    if not has_valid_shape or array.dtype.kind not in "buif":
        raise UserError(
            f"An array of {array.dtype} and shape {array.shape} is not an image. "
            "Pass a numeric H×W×3 array in RGB order, H×W×4 for RGBA, or H×W for grayscale."
        )
    check_image_size(array.shape[1], array.shape[0], "The array")
    if array.dtype == np.uint8 and array.shape[2:] == (3,):
        return DecodedImage(np.ascontiguousarray(array))
    image = _to_8_bit_image(np.atleast_3d(array), "The array", value_range)
    return _convert_pil_image(image, "The array", None)


def _decode_color_and_alpha(
    source: Image.Image, name: object, order: str, value_range: ValueRange | None
) -> tuple[np.ndarray, np.ndarray | None]:
    if (values := decode_high_bit_depth(source)) is None:
        image = apply_exif_orientation(source)
    else:
        image = _to_8_bit_image(_mask_no_data(values, source), name, value_range)
        if (
            isinstance(source, HighBitDepthTiff)
            and get_photometric_interpretation(source) == WHITE_IS_ZERO
        ):
            image = image.point(lambda intensity: 255 - intensity)
    alpha = None
    if image.mode == "CMYK":
        image = _convert_cmyk_to_rgb(image)
    elif image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = to_array(image.getchannel("A"))
    colors = to_array(image if image.mode == "RGB" else image.convert("RGB"), order)
    if alpha is None or alpha.min() == 255:
        return colors, None
    if source.format == "TIFF" and (alpha == 255).sum() <= MIN_OPAQUE_FRACTION * (alpha > 0).sum():
        raise UserError(
            f"{name} has a band that is tagged as alpha but has few opaque pixels, so it may "
            f"be a data band, such as infrared. {BAND_COUNT_HINT}"
        )
    # Editors leave arbitrary colors under transparent pixels. Keep them from the model.
    np.copyto(colors, 255, where=(alpha == 0)[..., None])
    return colors, alpha


def _mask_no_data(values: np.ndarray, image: Image.Image) -> np.ndarray:
    if (
        not isinstance(image, HighBitDepthTiff)
        or values.dtype == np.uint8
        or np.isnan(image.no_data)
    ):
        return values
    return np.where(values == image.no_data, np.float32("nan"), values)


def _to_8_bit_image(
    values: np.ndarray, name: object, value_range: ValueRange | None
) -> Image.Image:
    if values.shape[2] > 4:
        raise UserError(f"{name} has {values.shape[2]} bands. {BAND_COUNT_HINT}")
    if values.dtype != np.uint8:
        colors, alpha = split_alpha(values)
        values = rescale_to_uint8(colors, name, value_range)
        if alpha.size:
            peak = np.nan_to_num(alpha).max()
            opaque_level = next((level for level in STANDARD_WHITE_LEVELS if peak <= level), peak)
            values = np.dstack([values, rescale_to_uint8(alpha, name, (0, opaque_level))])
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)


def _convert_cmyk_to_rgb(image: Image.Image) -> Image.Image:
    """Convert to sRGB with the embedded ICC profile. Without a valid one, return `image`."""
    from PIL import ImageCms

    with suppress(ImageCms.PyCMSError, KeyError):
        cmyk_profile = io.BytesIO(image.info["icc_profile"])
        srgb_profile = ImageCms.createProfile("sRGB")
        return (
            ImageCms.profileToProfile(image, cmyk_profile, srgb_profile, outputMode="RGB") or image
        )
    return image


def write_png(
    path: StrPath,
    array: np.ndarray,
    palette: Palette | None = None,
    icc_profile: bytes | None = None,
) -> None:
    write_bytes(path, encode_png(array, palette, icc_profile))


def encode_png(
    array: np.ndarray, palette: Palette | None = None, icc_profile: bytes | None = None
) -> bytes:
    """Encode a uint8 grayscale, RGB or RGBA `array`, or class indices with a `palette`.

    One fixed filter and ISA-L's deflate are 8× as fast as Pillow, which tries four filters per row.
    """
    if array.dtype != np.uint8 or array.shape[2:] not in _PNG_COLOR_TYPES:
        raise ValueError(f"Cannot encode {array.dtype} of shape {array.shape} as PNG.")
    color_type = _PNG_COLOR_TYPES[array.shape[2:]] if palette is None else _PNG_PALETTE
    chunks = [(b"IHDR", struct.pack(">IIBBxxx", array.shape[1], len(array), 8, color_type))]
    if icc_profile:
        chunks.append((b"iCCP", b"ICC Profile\0\0" + isal_zlib.compress(icc_profile)))
    if palette is not None:  # padded to 256 colors, so that index 255 is valid
        chunks.append((b"PLTE", np.asarray(palette, np.uint8).tobytes().ljust(768, b"\0")))
    chunks += [(b"IDAT", data) for data in _deflate_rows(array) if data]
    parts = [b"\x89PNG\r\n\x1a\n"]
    for name, data in [*chunks, (b"IEND", b"")]:
        checksum = isal_zlib.crc32(data, isal_zlib.crc32(name))
        parts += [struct.pack(">I", len(data)), name, data, struct.pack(">I", checksum)]
    return b"".join(parts)


def _deflate_rows(array: np.ndarray) -> Iterator[bytes]:
    """Yield the compressed rows, each filtered as its difference from the previous row."""
    rows = array.reshape(len(array), -1)
    step, previous_row = max(1, STRIP_BYTES // rows.shape[1]), np.zeros_like(rows[0])
    compressor = isal_zlib.compressobj()
    for top in range(0, len(rows), step):
        strip = rows[top : top + step]
        filtered = np.empty((len(strip), 1 + rows.shape[1]), np.uint8)
        filtered[:, 0] = _PNG_UP_FILTER
        np.subtract(strip[0], previous_row, out=filtered[0, 1:])
        np.subtract(strip[1:], strip[:-1], out=filtered[1:, 1:])
        previous_row = strip[-1]
        yield compressor.compress(filtered.data)
    yield compressor.flush()


def encode_image(image: np.ndarray, format: str, icc_profile: bytes | None = None) -> bytes:
    """Encode RGB as "png", "jpeg" or "webp", or RGBA as "png" or "webp". Alpha is lossless."""
    if format == "png":
        return encode_png(image, icc_profile=icc_profile)
    if max(image.shape) > (max_length := _MAX_SIDE_LENGTHS[format]):
        raise UserError(f"{format} supports at most {max_length} pixels per side. Save it as png.")
    file = io.BytesIO()
    # Disable chroma subsampling to keep JPEG edges sharp. WebP's other methods are too slow.
    options = {"subsampling": "4:4:4"} if format == "jpeg" else {"method": 0}
    Image.fromarray(image).save(
        file, format, quality=LOSSY_QUALITY, icc_profile=icc_profile, **options
    )
    return file.getvalue()
