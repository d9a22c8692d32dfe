import io
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

from fineseg.errors import UserError
from fineseg.io.image import load_image, read_image
from fineseg.io.listing import list_images

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8).repeat(16, 0).repeat(16, 1)
GRAY = RGB[..., 0].copy()
GRAY_AS_RGB = np.dstack([GRAY] * 3)
OPAQUE = np.full(GRAY.shape, 255, np.uint8)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def to_palette_image(rgb):
    """Convert losslessly, unlike `quantize`, which may merge similar colors."""
    colors, indices = np.unique(rgb.reshape(-1, 3), axis=0, return_inverse=True)
    indexed = Image.fromarray(indices.reshape(rgb.shape[:2]).astype(np.uint8))
    indexed.putpalette(colors.tobytes())
    return indexed


ENCODINGS = {
    "rgb.png": (Image.fromarray(RGB), RGB),
    "rgb.webp": (Image.fromarray(RGB), RGB),
    "rgb.tif": (Image.fromarray(RGB), RGB),
    "rgb.ppm": (Image.fromarray(RGB), RGB),
    "rgb.jp2": (Image.fromarray(RGB), RGB),
    "rgb.tga": (Image.fromarray(RGB), RGB),
    "gray.pgm": (Image.fromarray(GRAY), GRAY_AS_RGB),
    "rgb.bmp": (Image.fromarray(RGB), RGB),
    "palette.png": (to_palette_image(RGB), RGB),
    "palette.gif": (to_palette_image(RGB), RGB),
    "cmyk.tif": (Image.fromarray(RGB).convert("CMYK"), RGB),
    "opaque.png": (Image.fromarray(np.dstack([RGB, OPAQUE])), RGB),
    "gray.png": (Image.fromarray(GRAY), GRAY_AS_RGB),
    "gray-alpha.png": (Image.fromarray(np.dstack([GRAY, OPAQUE])), GRAY_AS_RGB),
    "16-bit.png": (Image.fromarray(GRAY.astype(np.uint16) * 257), GRAY_AS_RGB),
    "16-bit-big-endian.tif": (
        Image.fromarray((GRAY.astype(np.uint16) * 257).astype(">u2")),
        GRAY_AS_RGB,
    ),
    "8-in-16-bit.tif": (Image.fromarray(GRAY.astype(np.uint16)), GRAY_AS_RGB),
    "float.tif": (Image.fromarray(GRAY / np.float32(255)), GRAY_AS_RGB),
    "1-bit.png": (Image.fromarray(GRAY > 128), (GRAY_AS_RGB > 128) * 255),
    "1#Bag#v1.2 фото 写真.PNG": (Image.fromarray(RGB), RGB),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_image_encodings_decode_identically(tmp_path, name):
    image, expected = ENCODINGS[name]
    image.save(tmp_path / name, lossless=True)
    for order, step in (("RGB", 1), ("BGR", -1)):
        actual = read_image(tmp_path / name, order)
        np.testing.assert_array_equal(actual, expected[..., ::step])
        assert actual.dtype == np.uint8 and actual.flags.writeable and actual.flags.c_contiguous
    decoded = load_image(tmp_path / name)
    np.testing.assert_array_equal(decoded.rgb, expected)
    assert decoded.alpha is None and decoded.page_count == 1
    assert list_images(tmp_path) == [tmp_path / name]


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpeg(tmp_path, mode):
    Image.fromarray(RGB).convert(mode).save(tmp_path / "a.jpg", quality=98, subsampling=0)
    np.testing.assert_allclose(read_image(tmp_path / "a.jpg").astype(int), RGB, atol=3)


def test_cmyk_is_converted_with_icc_profile(tmp_path):
    # An ICC profile that maps cyan to black, and the other inks to white.
    lab = bytes([255, 128, 128] * 8 + [0, 128, 128] * 8)
    curve, identity = bytes(range(256)), struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat)
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + curve * 4 + lab + curve * 3
    header = struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab " + SRGB[24:128]
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    cmyk = Image.frombytes("CMYK", (2, 1), bytes([255, 0, 0, 0, 0, 255, 0, 0]))
    cmyk.save(tmp_path / "a.tif", icc_profile=profile)
    np.testing.assert_allclose(read_image(tmp_path / "a.tif")[0], [[0] * 3, [255] * 3], atol=2)


def test_16_bit_rgb(tmp_path):
    cv2 = pytest.importorskip("cv2")
    cv2.imwrite(str(tmp_path / "a.png"), RGB[..., ::-1].astype(np.uint16) * 257)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), RGB)


@pytest.mark.parametrize("shape", [(1, 1), (3, 70_000), (700, 301)])
def test_strip_copy_covers_whole_image(tmp_path, shape):
    noise = np.random.default_rng(1).integers(0, 256, (*shape, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "a.bmp")
    np.testing.assert_array_equal(read_image(tmp_path / "a.bmp"), noise)


def test_alpha_is_kept_and_transparent_pixels_are_white(tmp_path):
    alpha = OPAQUE.copy()
    alpha[:10], alpha[10:20] = 0, 100
    Image.fromarray(np.dstack([RGB, alpha])).save(tmp_path / "a.png")
    decoded = load_image(tmp_path / "a.png")
    np.testing.assert_array_equal(decoded.alpha, alpha)
    np.testing.assert_array_equal(decoded.rgb[10:], RGB[10:])
    assert (decoded.rgb[:10] == 255).all()
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), decoded.rgb)


def test_only_rgb_icc_profiles_are_kept(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "rgb.jpg", icc_profile=SRGB)
    assert load_image(tmp_path / "rgb.jpg").icc_profile == SRGB
    for mode, space in (("L", b"GRAY"), ("CMYK", b"CMYK")):
        profile = SRGB[:16] + space + SRGB[20:]
        Image.fromarray(RGB).convert(mode).save(tmp_path / "other.jpg", icc_profile=profile)
        assert load_image(tmp_path / "other.jpg").icc_profile is None


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (RGB, RGB),
        (RGB[::-1, ::2], RGB[::-1, ::2]),
        (RGB / 255, RGB),
        (RGB.astype(np.int64), RGB),
        (np.dstack([RGB, OPAQUE]), RGB),
        (GRAY, GRAY_AS_RGB),
        (GRAY[..., None], GRAY_AS_RGB),
        (Image.fromarray(RGB), RGB),
        (Image.fromarray(GRAY), GRAY_AS_RGB),
    ],
)
def test_sources_in_memory(source, expected):
    np.testing.assert_array_equal(load_image(source).rgb, expected)


def test_invalid_arrays_are_rejected():
    with pytest.raises(UserError, match=r"shape \(3, 96, 128\) is not an image.*RGB order"):
        load_image(RGB.transpose(2, 0, 1))
    with pytest.raises(UserError, match=r"values from -1 to.*value_range"):
        load_image(RGB / 127.5 - 1)


def test_bytes_and_file_objects(tmp_path):
    buffer = io.BytesIO()
    Image.fromarray(RGB).save(buffer, "PNG")
    content = buffer.getvalue()
    (tmp_path / "a.png").write_bytes(content)
    with (tmp_path / "a.png").open("rb") as file:
        for source in (content, bytearray(content), buffer, file):
            np.testing.assert_array_equal(load_image(source).rgb, RGB)
        assert not file.closed
    with (tmp_path / "a.png").open() as text:
        for source in (None, 3, [tmp_path / "a.png"], text, file):
            with pytest.raises(UserError, match=r"is not an image\. Pass one path"):
                load_image(source)
    with pytest.raises(UserError, match="The data is not an image"):
        load_image(b"<html>")


def test_heic_orientation_is_applied():
    """The file is 96 × 64, red on the left and blue on the right, with a 90° rotation tag."""
    actual = load_image(Path(__file__).with_name("sideways.heic")).rgb
    assert actual.shape == (96, 64, 3)
    np.testing.assert_allclose(actual[[10, 85], 30].astype(int), [[200, 0, 0], [0, 0, 200]], atol=6)


@pytest.mark.parametrize(
    ("name", "page_count"), [("a.tif", 3), ("a.gif", 3), ("a.png", 3), ("a.mpo", 1)]
)
def test_pages_are_counted_and_first_page_is_read(tmp_path, name, page_count):
    first, *others = (Image.new("RGB", (8, 8), (intensity,) * 3) for intensity in (10, 100, 200))
    first.save(tmp_path / name, save_all=True, append_images=others)
    decoded = load_image(tmp_path / name)
    assert decoded.page_count == page_count and (decoded.rgb == 10).all()
