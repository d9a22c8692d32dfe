import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fineseg.errors import UserError
from fineseg.io.decoding import read_header
from fineseg.io.image import (
    estimate_value_range,
    load_image,
    read_image,
    sample_image_values,
    sample_neighbor_pairs,
)

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
RGB[:8, :8], RGB[:8, 8:16] = 0, 255
RGB_16_BIT = 600 + RGB.astype(np.uint16) * 10
VALUE_RANGE = (600, 3150)
OPAQUE = np.full(RGB.shape[:2], 65535, np.uint16)


def make_tiff_writer(values, **options):
    return lambda path: tifffile.imwrite(path, values, **{"photometric": "rgb", **options})


def make_bytes_writer(content):
    return lambda path: path.write_bytes(content)


GRAY_BAND_OPTIONS = {"photometric": "minisblack", "planarconfig": "contig"}
WRITERS = {
    "plain.tif": make_tiff_writer(RGB_16_BIT),
    "lzw.tif": make_tiff_writer(RGB_16_BIT, compression="lzw", predictor=True),
    "tiled-big.tif": make_tiff_writer(RGB_16_BIT, tile=(32, 32), compression="zlib", bigtiff=True),
    "big-endian.tif": make_tiff_writer(RGB_16_BIT, byteorder=">"),
    "planes.tif": make_tiff_writer(np.moveaxis(RGB_16_BIT, -1, 0), planarconfig="separate"),
    "as-gdal-writes.tif": make_tiff_writer(RGB_16_BIT, **GRAY_BAND_OPTIONS),
    "signed.tif": make_tiff_writer(RGB_16_BIT.astype(np.int16)),
    "float.tif": make_tiff_writer(
        RGB_16_BIT.astype(np.float32), compression="zlib", predictor=True
    ),
    "double.tif": make_tiff_writer(RGB_16_BIT.astype(np.float64)),
    "opaque.tif": make_tiff_writer(np.dstack([RGB_16_BIT, OPAQUE])),
    "infrared.tif": make_tiff_writer(
        np.dstack([RGB_16_BIT, OPAQUE // 9]), extrasamples=["unspecified"]
    ),
    "a.png": make_bytes_writer(imagecodecs.png_encode(RGB_16_BIT)),
    "opaque.png": make_bytes_writer(imagecodecs.png_encode(np.dstack([RGB_16_BIT, OPAQUE]))),
    "a.jp2": make_bytes_writer(imagecodecs.jpeg2k_encode(RGB_16_BIT, level=0, bitspersample=12)),
    "a.ppm": make_bytes_writer(b"P6 64 48 65535\n" + RGB_16_BIT.astype(">u2").tobytes()),
}


@pytest.mark.parametrize("name", WRITERS)
def test_high_bit_depth_rgb_is_read_at_full_depth(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    assert read_header(path) == (RGB.shape[:2], 1, True)
    np.testing.assert_array_equal(read_image(path, "BGR", VALUE_RANGE), RGB[..., ::-1])
    np.testing.assert_array_equal(load_image(path.read_bytes(), VALUE_RANGE).rgb, RGB)
    assert estimate_value_range([sample_image_values(path)]) == VALUE_RANGE
    with pytest.raises(UserError, match=f"{name} contains values .* --range 600 3150"):
        read_image(path)
    path.write_bytes(path.read_bytes()[:-150])
    with pytest.raises(UserError, match=f"{name} is truncated"):
        read_image(path, value_range=VALUE_RANGE)


@pytest.mark.parametrize("name", ["lzw.tif", "a.png"])
def test_open_pillow_image_is_read_at_full_depth(tmp_path, name):
    WRITERS[name](tmp_path / name)
    with Image.open(tmp_path / name) as image:
        np.testing.assert_array_equal(load_image(image, VALUE_RANGE).rgb, RGB)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_8_bit_files(tmp_path, orientation):
    tag = {"extratags": [(274, "H", 1, orientation)]}
    make_tiff_writer(RGB, **tag)(tmp_path / "8.tif")
    make_tiff_writer(RGB_16_BIT, **tag)(tmp_path / "16.tif")
    actual = read_image(tmp_path / "16.tif", value_range=VALUE_RANGE)
    np.testing.assert_array_equal(actual, read_image(tmp_path / "8.tif", value_range=VALUE_RANGE))
    assert read_header(tmp_path / "16.tif").size == actual.shape[:2]


def test_hot_pixel_does_not_darken_image():
    values = RGB.astype(np.uint16)
    values[20, 20] = 30000
    np.testing.assert_array_equal(load_image(values).rgb[21:], RGB[21:])


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(5, 23), st.integers(0, 31), st.integers(0, 65535))))
def test_hot_and_dead_pixels_do_not_change_value_range(defects):
    values = RGB_16_BIT.copy()
    for row, column, value in defects:
        values[2 * row, 2 * column] = value
    assert (
        estimate_value_range([sample_neighbor_pairs(values), sample_neighbor_pairs(RGB_16_BIT)])
        == VALUE_RANGE
    )


@pytest.mark.parametrize("white_level", [1, 255, 65535])
def test_standard_value_range_is_kept(white_level):
    assert estimate_value_range([sample_neighbor_pairs((0.1 + RGB / 400) * white_level)]) == (
        0,
        white_level,
    )


@pytest.mark.parametrize(("no_data", "is_tagged"), [(np.nan, False), (-9999, False), (-1, True)])
def test_no_data_is_black_and_excluded_from_value_range(tmp_path, no_data, is_tagged):
    values = RGB_16_BIT.astype(np.float32)
    values[24:] = no_data
    tags = [(42113, "s", 0, str(no_data))] if is_tagged else []
    make_tiff_writer(values, extratags=tags)(tmp_path / "a.tif")
    assert estimate_value_range([sample_image_values(tmp_path / "a.tif")]) == VALUE_RANGE
    actual = read_image(tmp_path / "a.tif", value_range=VALUE_RANGE)
    np.testing.assert_array_equal(actual[:24], RGB[:24])
    assert not actual[24:].any()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_tiff_band_count_and_alpha_are_validated(tmp_path, dtype):
    path, values = tmp_path / "a.tif", RGB.astype(dtype)
    for bands in (2, 4, 6):
        make_tiff_writer(np.dstack([values, values])[..., :bands], **GRAY_BAND_OPTIONS)(path)
        with pytest.raises(UserError, match=rf"a\.tif has {bands} bands.*gdal_translate"):
            read_header(path)
    make_tiff_writer(values, **GRAY_BAND_OPTIONS)(path)
    np.testing.assert_array_equal(read_image(path), RGB)
    for infrared in (values[..., 0] // 4, values[..., 0]):  # the second has saturated pixels
        make_tiff_writer(np.dstack([values, infrared]), extrasamples=["unassalpha"])(path)
        with pytest.raises(UserError, match=r"a\.tif has a band that is tagged as alpha"):
            read_image(path)
    is_opaque = RGB[..., 0] > 99
    make_tiff_writer(
        np.dstack([values, is_opaque * dtype(np.iinfo(dtype).max)]), extrasamples=["unassalpha"]
    )(path)
    np.testing.assert_array_equal(load_image(path).alpha, is_opaque * 255)


def test_overviews_are_not_counted_as_pages(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(RGB_16_BIT)
        file.write(RGB_16_BIT[::2, ::2], subfiletype=1)
    assert read_header(tmp_path / "a.tif").page_count == 1


@pytest.mark.parametrize("value_range", [(5, 5), (9, 1), (0, np.inf), (np.nan, 1), (1,)])
def test_invalid_value_range_is_rejected(value_range):
    with pytest.raises(UserError, match="not two increasing numbers"):
        load_image(RGB_16_BIT, value_range)
