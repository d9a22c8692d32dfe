"""Decoding image files: the size limit, EXIF orientation, high bit depths and errors."""

import io
import logging
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL import TiffImagePlugin as Tags

from fineseg.errors import UserError
from fineseg.io.files import StrPath

WHITE_IS_ZERO, BLACK_IS_ZERO, PHOTOMETRIC_RGB = 0, 1, 2  # photometric interpretations
GDAL_NO_DATA = 42113  # tag code
SEPARATE_PLANES = 2
BAND_COUNT_HINT = "Save one band or three, as with `gdal_translate -b 1 -b 2 -b 3 IN.tif OUT.tif`."

MAX_PIXELS = 150_000_000
STRIP_PIXELS = 1 << 16
HIGH_BIT_DEPTH_MODES = ("I;16", "I;16L", "I;16B", "I;16N", "I", "F")

# Without a handler, tifffile prints to stderr what `open_image_file` raises as a UserError.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class HighBitDepthTiff(ImageFile.ImageFile):
    """The header of a TIFF that Pillow cannot decode. Call `read_values`, not `load`."""

    format = "TIFF"

    def __init__(self, file: IO[bytes], page: Any) -> None:
        self.page = page
        super().__init__(file)

    def _open(self) -> None:
        self._size = self.page.imagewidth, self.page.imagelength
        self._mode = "F"
        self.info["icc_profile"] = self.page.iccprofile

    def read_values(self) -> np.ndarray:
        """Return the stored H×W×C values, without bands that are neither color nor alpha."""
        from imagecodecs import tiff_decode

        assert self.fp
        self.fp.seek(0)
        values = tiff_decode(self.fp.read(), index=0)
        if self.page.planarconfig == SEPARATE_PLANES and values.ndim == 3:
            values = np.moveaxis(values, 0, -1)
        values = values.reshape(self.height, self.width, -1)
        return values if _has_alpha(self.page) else values[..., :3]

    @property
    def no_data(self) -> float:
        """GDAL's no-data value, or NaN if the file has none."""
        return float(self.page.tags.valueof(GDAL_NO_DATA, "nan"))


def is_tiff(file: IO[bytes]) -> bool:
    file.seek(0)
    return file.read(4) in Tags.PREFIXES


def open_high_bit_depth_tiff(file: IO[bytes], name: object) -> HighBitDepthTiff | None:
    """Return None if Pillow decodes the TIFF losslessly. Raise for an unsupported band count."""
    page = _read_pages(file).first
    band_count = page.samplesperpixel
    photometric = page.tags.valueof(Tags.PHOTOMETRIC_INTERPRETATION)
    if photometric not in (WHITE_IS_ZERO, BLACK_IS_ZERO, PHOTOMETRIC_RGB):
        return None
    is_four_band_rgb = photometric == PHOTOMETRIC_RGB and band_count == 4
    if band_count - _has_alpha(page) not in (1, 3) and not is_four_band_rgb:
        raise UserError(
            f"{name} has {band_count} bands, but models take grayscale or RGB. {BAND_COUNT_HINT}"
        )
    bits = np.max(page.bitspersample)
    is_multiband_gray = photometric != PHOTOMETRIC_RGB and band_count > 2
    return HighBitDepthTiff(file, page) if bits in (16, 32, 64) or is_multiband_gray else None


def get_photometric_interpretation(image: Image.Image) -> int | None:
    """Return a TIFF's PhotometricInterpretation tag, or None for other formats."""
    if isinstance(image, HighBitDepthTiff):
        return image.page.photometric
    return getattr(image, "tag_v2", {}).get(Tags.PHOTOMETRIC_INTERPRETATION)


def count_tiff_pages(file: IO[bytes]) -> int:
    page_count = 0
    with suppress(ValueError):  # the first page is readable even if a later one is corrupt
        for page in _read_pages(file):
            page_count += not (page.is_reduced or page.is_mask)
    return page_count


def _has_alpha(page: Any) -> bool:
    if page.extrasamples:
        return bool(page.extrasamples[-1])
    return page.samplesperpixel == 4  # OpenCV writes its alpha with no tag


def _read_pages(file: IO[bytes]) -> Any:
    from tifffile import TiffFile

    return TiffFile(file, offset=0).pages


# Pillow's limit is a process-wide setting, and by default warns above 89 megapixels.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", f".* limit of {MAX_PIXELS} ", Image.DecompressionBombWarning)
# These warnings do not name the file, so they are not actionable.
warnings.filterwarnings("ignore", ".*corrupt EXIF|Truncated File", UserWarning, "PIL")

_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_HEIC_BRANDS = {b"ftyp" + brand for brand in b"heic heix heim heis hevc hevx mif1 msf1".split()}
# imagecodecs, tifffile and pi_heif raise RuntimeError, or IndexError for a missing page.
_DECODING_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    struct.error,
    RuntimeError,
    IndexError,
)


class ImageHeader(NamedTuple):
    size: tuple[int, int]  # height and width, after EXIF orientation
    page_count: int  # pages or frames; only the first is read
    may_be_high_bit_depth: bool  # False guarantees at most 8 bits per channel


@contextmanager
def open_image_file(path: StrPath, content: bytes | None = None) -> Iterator[Image.Image]:
    """Yield the image with only its header read. Decoding errors become `UserError`.

    If `content` is given, it is decoded, and `path` is used only in error messages.
    """
    try:
        # Given a path, Pillow would memory-map the file, which corrupts rotated TIFFs.
        with Path(path).open("rb") if content is None else io.BytesIO(content) as file:
            image = _identify_image(file, path)
            check_image_size(image.width, image.height, path)
            yield image
    except Image.DecompressionBombError as error:
        raise _build_oversized_error(path) from error
    except UnidentifiedImageError as error:
        raise UserError(
            f"{path} is not an image that can be decoded. Save it as JPEG, PNG, WebP, TIFF or BMP."
        ) from error
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise UserError(f"{path} cannot be opened: {error.strerror}. Check the path.") from error
    except _DECODING_ERRORS as error:
        raise UserError(f"{path} is truncated or corrupt ({error}). Copy it again.") from error


def _identify_image(file: IO[bytes], name: object) -> Image.Image:
    if is_tiff(file):
        return open_high_bit_depth_tiff(file, name) or Image.open(file)
    file.seek(0)
    if file.read(12)[4:] in _HEIC_BRANDS:
        from pi_heif import register_heif_opener

        register_heif_opener()
    return Image.open(file)


def check_image_size(width: int, height: int, name: object) -> None:
    if width * height > MAX_PIXELS:
        raise _build_oversized_error(name)


def _build_oversized_error(name: object) -> UserError:
    return UserError(f"{name} has over {MAX_PIXELS // 10**6} megapixels. Resize or tile it.")


def read_image_size(path: StrPath) -> tuple[int, int]:
    """Return (height, width) after EXIF orientation, reading only the header."""
    with open_image_file(path) as image:
        return get_oriented_size(image)


def read_header(path: StrPath) -> ImageHeader:
    with open_image_file(path) as image:
        return ImageHeader(
            get_oriented_size(image), count_pages(image), _may_be_high_bit_depth(image)
        )


def get_oriented_size(image: Image.Image) -> tuple[int, int]:
    """Return (height, width) after EXIF orientation. `image` must not be decoded yet."""
    width, height = image.size
    if isinstance(image, Tags.TiffImageFile):  # Pillow has already oriented its `size`
        width, height = image.tag_v2[Tags.IMAGEWIDTH], image.tag_v2[Tags.IMAGELENGTH]
    if _get_exif_orientation(image) in _TRANSPOSED_ORIENTATIONS:
        return width, height
    return height, width


def count_pages(image: Image.Image) -> int:
    """Count the pages of an undecoded `image`, excluding previews and depth maps."""
    if image.format == "TIFF":
        return max(1, count_tiff_pages(image.fp))  # type: ignore[attr-defined]
    return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Decode `image` and apply its EXIF orientation."""
    # Pillow orients a TIFF itself while decoding.
    transpose = (
        None if image.format == "TIFF" else _EXIF_TRANSPOSES.get(_get_exif_orientation(image))
    )
    image.load()
    return image if transpose is None else image.transpose(transpose)


def decode_high_bit_depth(image: Image.Image) -> np.ndarray | None:
    """Return the oriented H×W×C values, or None if the image has at most 8 bits per channel."""
    if not _may_be_high_bit_depth(image):
        return None
    if isinstance(image, HighBitDepthTiff):
        values = image.read_values()
    elif image.format == "JPEG2000" or image.mode not in HIGH_BIT_DEPTH_MODES:
        values = _decode_with_imagecodecs(image)
    else:
        return np.atleast_3d(np.asarray(apply_exif_orientation(image)))
    orientation = _get_exif_orientation(image)
    if orientation in _TRANSPOSED_ORIENTATIONS:
        values = values.swapaxes(0, 1)
    row_step, column_step = (
        -1 if orientation in flips else 1 for flips in ((3, 4, 7, 8), (2, 3, 6, 7))
    )
    return values[::row_step, ::column_step]


def split_alpha(values: np.ndarray) -> list[np.ndarray]:
    """Split H×W×C `values` into the color bands and the alpha band, which may be empty."""
    return np.split(values, [3 if values.shape[2] > 2 else 1], axis=2)


def _may_be_high_bit_depth(image: Image.Image) -> bool:
    if image.mode in HIGH_BIT_DEPTH_MODES:
        return True
    if not (tiles := getattr(image, "tile", None)):  # decoded already
        return False
    decoder, _, _, layout = tiles[0]
    return (
        image.format == "JPEG2000"
        or (image.format == "PNG" and ";16" in layout)
        or (decoder == "ppm" and layout[-1] > 255)
    )


def _decode_with_imagecodecs(image: Any) -> np.ndarray:
    """Decode at full depth. Pillow keeps the high byte of 16-bit RGB, and rescales JPEG 2000."""
    from imagecodecs import jpeg2k_decode, png_decode

    image.fp.seek(0)
    content = image.fp.read()
    if image.format == "PPM":
        values = np.frombuffer(content, ">u2", image.height * image.width * 3, image.tile[0][2])
        values = values * np.float32(65535 / image.tile[0][3][-1])  # same scaling as Pillow's
    else:
        values = png_decode(content) if image.format == "PNG" else jpeg2k_decode(content)
    return values.reshape(image.height, image.width, -1)


def _get_exif_orientation(image: Image.Image) -> int:
    if isinstance(image, HighBitDepthTiff):
        return image.page.tags.valueof(ExifTags.Base.Orientation, 1)
    with suppress(*_DECODING_ERRORS):  # like image viewers, ignore corrupt EXIF data
        # PngImageFile's `getexif` would decode the pixels to find a trailing EXIF chunk.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    return 1


def to_array(image: Image.Image, order: str | None = None) -> np.ndarray:
    """Return a writable array of an 8-bit `image`, with its channels in `order` if given.

    Copying cache-sized strips is faster than `np.array(image)`, which makes three full copies.
    """
    width, height = image.size
    channels = len(image.getbands())
    array = np.empty((height, width, channels) if channels > 1 else (height, width), np.uint8)
    strip_height = max(1, STRIP_PIXELS // width)
    for top in range(0, height, strip_height):
        strip = image.crop((0, top, width, min(top + strip_height, height)))
        packed = np.frombuffer(strip.tobytes("raw", order or image.mode), np.uint8)
        array[top : top + strip_height].reshape(-1)[:] = packed
    return array
