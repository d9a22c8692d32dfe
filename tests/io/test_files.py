import errno
import os
import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image

from fineseg.errors import UserError
from fineseg.io.binary_mask import read_binary_mask, read_prediction
from fineseg.io.decoding import read_image_size
from fineseg.io.image import load_image, read_image, write_png
from fineseg.io.listing import index_images, index_images_by_stem, list_images
from fineseg.io.mask import read_label_map

UPRIGHT = (np.arange(6, dtype=np.uint8).reshape(2, 3) * 51).repeat(16, 0).repeat(16, 1)
# The stored pixels that display as UPRIGHT under each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.T,
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].T,
    8: np.rot90(UPRIGHT, -1),
}
READERS = [read_image, load_image, read_binary_mask, read_prediction, read_label_map]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", STORED)
def test_all_readers_apply_exif_orientation(tmp_path, orientation, suffix):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[0x112] = orientation
    Image.fromarray(STORED[orientation]).save(path, exif=exif, quality=100, lossless=True)
    assert read_image_size(path) == UPRIGHT.shape
    with path.open("rb") as file:
        from_pillow = load_image(Image.open(file)).rgb[..., 0]
    results = [read_image(path)[..., 0], from_pillow, read_prediction(path)]
    if suffix != "jpg":
        results += [read_binary_mask(path), read_label_map(path)]
    for values in results:
        np.testing.assert_array_equal(values, UPRIGHT)
    # A JPEG mask must be black and white. This shape also differs in every orientation.
    binary_mask = (STORED[orientation] > 100) * np.uint8(255)
    Image.fromarray(binary_mask).save(path, exif=exif, quality=100, lossless=True)
    np.testing.assert_array_equal(read_binary_mask(path), (UPRIGHT > 100) * 255)


def test_corrupt_exif_is_ignored(tmp_path):
    Image.fromarray(UPRIGHT).save(tmp_path / "a.png", exif=b"Exif\0\0nonsense")
    np.testing.assert_array_equal(read_binary_mask(tmp_path / "a.png"), UPRIGHT)


@pytest.mark.parametrize("read", READERS)
def test_read_errors_name_the_file(tmp_path, read):
    noise = np.random.default_rng(0).integers(0, 256, (99, 99), np.uint8)
    for name in ("truncated.jpg", "truncated.png", "truncated.bmp", "truncated.tif"):
        Image.fromarray(noise).save(tmp_path / name)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:2000])
        with pytest.raises(UserError, match=f"{name} is truncated or corrupt.*Copy it again"):
            read(tmp_path / name)
    for content in (b"", b"<html>Not found</html>"):
        (tmp_path / "text.jpg").write_bytes(content)
        with pytest.raises(UserError, match=r"text\.jpg is not an image.*Save it as"):
            read(tmp_path / "text.jpg")
    with pytest.raises(UserError, match=r"absent\.png cannot be opened: No such file"):
        read(tmp_path / "absent.png")


def write_png_with_fake_size(path, width, height):
    """Write a PNG whose header has `width` and `height`, with the data of one pixel."""
    Image.new("L", (1, 1)).save(path)
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    return path


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("read", [read_image_size, *READERS])
@pytest.mark.parametrize("height", [10_001, 100_000])
def test_oversized_images_are_rejected_before_decoding(tmp_path, read, height):
    with pytest.raises(UserError, match=r"a\.png has over 150 megapixels\. Resize"):
        read(write_png_with_fake_size(tmp_path / "a.png", 15_000, height))


def test_max_pixels_is_accepted_without_warning(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert read_image_size(write_png_with_fake_size(tmp_path / "a.png", 15_000, 10_000)) == (
            10_000,
            15_000,
        )


def test_listing_skips_hidden_files_and_symlink_cycles(tmp_path):
    images = ["a b#1.v2.JPG", "b.png", "phone.HEIC", "sub/b.TiFF", "写真.webp"]
    non_images = [".DS_Store", "._b.png", "Thumbs.db", "b.txt", ".cache/c.png", "__MACOSX/d.png"]
    for name in images + non_images:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "directory.png").mkdir()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert list_images(tmp_path, recursive=True) == [tmp_path / name for name in images]
    assert list(index_images_by_stem(tmp_path)) == ["a b#1.v2", "b", "phone", "写真"]
    assert index_images(tmp_path, [], recursive=True)["sub/b"] == tmp_path / "sub/b.TiFF"


def test_listing_errors(tmp_path):
    (tmp_path / "a.jpg").touch()
    (tmp_path / "a.png").touch()
    with pytest.raises(UserError, match=r"a\.png has the same stem as a\.jpg\. Remove"):
        index_images_by_stem(tmp_path)
    with pytest.raises(UserError, match="absent does not exist"):
        list_images(tmp_path / "absent")
    with pytest.raises(UserError, match=r"a\.jpg is a file"):
        list_images(tmp_path / "a.jpg")


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 3), (5, 7, 4)])
def test_png_round_trips_values_and_icc_profile(tmp_path, shape):
    values = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    write_png(tmp_path / "a.png", values, icc_profile=b"profile")
    with Image.open(tmp_path / "a.png") as written:
        np.testing.assert_array_equal(written, values)
        assert written.info["icc_profile"] == b"profile"


def test_failed_write_keeps_existing_file(tmp_path):
    write_png(tmp_path / "a.png", UPRIGHT)
    with pytest.raises(ValueError, match="Cannot encode float32"):
        write_png(tmp_path / "a.png", UPRIGHT.astype(np.float32))
    np.testing.assert_array_equal(read_binary_mask(tmp_path / "a.png"), UPRIGHT)
    assert [path.name for path in tmp_path.iterdir()] == ["a.png"]


@pytest.mark.parametrize(("code", "has_filename"), [(errno.ENOSPC, False), (errno.EACCES, True)])
def test_write_error_names_output_path(tmp_path, monkeypatch, code, has_filename):
    def raise_error(path, _):
        raise OSError(code, os.strerror(code), str(path) if has_filename else None)

    monkeypatch.setattr("pathlib.Path.write_bytes", raise_error)
    with pytest.raises(OSError) as exception_info:
        write_png(tmp_path / "a.png", UPRIGHT)
    assert (
        str(exception_info.value) == f"[Errno {code}] {os.strerror(code)}: '{tmp_path / 'a.png'}'"
    )
