import numpy as np
import pytest
from PIL import Image, ImageFilter

from fineseg.errors import UserError
from fineseg.io.binary_mask import read_binary_mask, read_prediction
from fineseg.io.image import write_png
from fineseg.io.mask import read_label_map

Y, X = np.mgrid[:60, :80]
ONES = (np.hypot(Y - 28, X - 37) < 19).astype(np.uint8)
BINARY = ONES * np.uint8(255)
SOFT = np.array(Image.fromarray(BINARY).filter(ImageFilter.GaussianBlur(2)))
BLACK, WHITE = np.zeros_like(BINARY), np.full_like(BINARY, 255)
INDICES = ONES * (1 + (X > 37)).astype(np.uint8)
COLORS = [(0, 0, 0), (128, 0, 0), (0, 128, 0)]


def make_palette_image(indices, colors, transparency=None):
    result = Image.fromarray(indices)
    result.putpalette(np.array(colors, np.uint8).tobytes())
    if transparency is not None:
        result.info["transparency"] = transparency
    return result


def stack_bands(*bands):
    return Image.fromarray(np.dstack(bands))


def make_color_image(indices, colors):
    return Image.fromarray(np.array(colors, np.uint8)[indices])


def save_mask(directory, name, image, **options):
    image.save(directory / name, **options)
    return directory / name


BINARY_MASKS = {
    "gray.png": Image.fromarray(BINARY),
    "gray.tif": Image.fromarray(BINARY),
    "gray.bmp": Image.fromarray(BINARY),
    "gray.gif": Image.fromarray(BINARY),
    "0-1.png": Image.fromarray(ONES),
    "0-38.png": Image.fromarray(ONES * 38),
    "1-bit.png": Image.fromarray(ONES > 0),
    "1-bit.tif": Image.fromarray(ONES > 0),
    "1-bit.bmp": Image.fromarray(ONES > 0),
    "16-bit.png": Image.fromarray(ONES.astype(np.uint16) * 65535),
    "16-bit.tif": Image.fromarray(ONES.astype(np.uint16) * 65535),
    "255-in-16-bit.png": Image.fromarray(BINARY.astype(np.uint16)),
    "1-in-16-bit.png": Image.fromarray(ONES.astype(np.uint16)),
    "32-bit.tif": Image.fromarray(BINARY.astype(np.int32)),
    "float.tif": Image.fromarray(ONES.astype(np.float32)),
    "rgb.png": stack_bands(BINARY, BINARY, BINARY),
    "0-1-rgb.png": stack_bands(ONES, ONES, ONES),
    "0-1-in-red.png": stack_bands(ONES, BLACK, BLACK),
    "red-on-black.png": stack_bands(BINARY, BLACK, BLACK),
    "objects-on-black.png": make_color_image(INDICES, COLORS),
    "opaque.png": stack_bands(BINARY, BINARY, BINARY, WHITE),
    "opaque-gray.png": stack_bands(BINARY, WHITE),
    "white-on-transparent.png": stack_bands(WHITE, WHITE, WHITE, BINARY),
    "black-on-transparent.png": stack_bands(BLACK, BLACK, BLACK, BINARY),
    "black-with-one-white-pixel.png": stack_bands(WHITE * ((Y == 28) & (X == 37)), BINARY),
    "semi-transparent.png": stack_bands(WHITE, BLACK, BLACK, ONES * 128),
    "cut-out.png": stack_bands(X.astype(np.uint8), Y.astype(np.uint8), WHITE, BINARY),
    "transparent-margin.png": stack_bands(BINARY, BINARY, BINARY, WHITE * (X > 4)),
    "palette.png": make_palette_image(ONES, [(0, 0, 0), (255, 255, 255)]),
    "white-is-index-0.png": make_palette_image(1 - ONES, [(255, 255, 255), (0, 0, 0)]),
    "web-palette.png": stack_bands(BINARY, BINARY, BINARY).convert("P"),
    "red-on-white-palette.png": make_palette_image(ONES, [(255, 255, 255), (200, 0, 0)]),
    "blank-palette.png": make_palette_image(ONES, [(0, 0, 0)] * 2),
    "several-objects.png": make_palette_image(INDICES, COLORS),
    "objects-and-ignore-index.png": make_palette_image(
        INDICES + WHITE * (X < 3), COLORS + [(224, 224, 192)] * 253
    ),
    "transparent-palette.png": make_palette_image(1 - ONES, [(0, 0, 0), (9, 9, 9)], transparency=1),
}
SOFT_MASKS = {
    "gray.png": Image.fromarray(SOFT),
    "16-bit.png": Image.fromarray(SOFT.astype(np.uint16) * 257),
    "8-in-16-bit.png": Image.fromarray(SOFT.astype(np.uint16)),
    "float.tif": Image.fromarray(SOFT / np.float32(255)),
    "rgb.bmp": stack_bands(SOFT, SOFT, SOFT),
    "alpha.png": stack_bands(BLACK, SOFT),
    "premultiplied.png": stack_bands(SOFT, SOFT, SOFT, SOFT),
    "reversed-palette.png": make_palette_image(255 - SOFT, [(255 - i,) * 3 for i in range(256)]),
}


@pytest.mark.parametrize("name", BINARY_MASKS)
def test_binary_mask_encodings_decode_identically(tmp_path, name):
    actual = read_binary_mask(save_mask(tmp_path, name, BINARY_MASKS[name]))
    np.testing.assert_array_equal(actual, BINARY)
    assert actual.dtype == np.uint8 and actual.flags.writeable


@pytest.mark.parametrize("read", [read_binary_mask, read_prediction])
@pytest.mark.parametrize("name", SOFT_MASKS)
def test_soft_edges_are_kept(tmp_path, name, read):
    np.testing.assert_array_equal(read(save_mask(tmp_path, name, SOFT_MASKS[name])), SOFT)


def test_soft_red_on_black(tmp_path):
    actual = read_binary_mask(save_mask(tmp_path, "a.png", stack_bands(SOFT, BLACK, BLACK)))
    np.testing.assert_allclose(actual.astype(int), SOFT, atol=3)


@pytest.mark.parametrize("name", ["gray.png", "rgb.png", "red-on-black.png"])
def test_jpeg_ringing_is_removed(tmp_path, name):
    actual = read_binary_mask(save_mask(tmp_path, "a.jpg", BINARY_MASKS[name], quality=90))
    np.testing.assert_array_equal(actual > 128, ONES)
    assert np.mean(actual != BINARY) < 0.005


@pytest.mark.parametrize("quality", [60, 95])
def test_jpeg_flat_gray_is_rejected_and_soft_edges_are_kept(tmp_path, quality):
    large = INDICES.repeat(3, axis=0).repeat(3, axis=1)
    for intensities in ([0, 128, 255], [0, 128, 128], [0, 85, 170]):
        with pytest.raises(UserError, match=r"a\.jpg has flat regions of intensity"):
            read_binary_mask(
                save_mask(
                    tmp_path,
                    "a.jpg",
                    Image.fromarray(np.uint8(intensities)[large]),
                    quality=quality,
                )
            )
    soft = Image.fromarray(SOFT).resize((640, 480), Image.Resampling.BICUBIC)
    actual = read_binary_mask(save_mask(tmp_path, "a.jpg", soft, quality=quality))
    assert np.mean((actual > 128) != (np.array(soft) > 128)) < 0.002 and (actual == 100).any()


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (Image.fromarray(BLACK), 0),
        (Image.fromarray(WHITE), 255),
        (Image.fromarray(BLACK + 1), 255),
        (stack_bands(WHITE, WHITE, WHITE, BLACK), 0),
        (make_palette_image(BLACK, [(255, 255, 255), (200, 0, 0)]), 0),
        (make_palette_image(BLACK, [(255, 255, 255), (0, 0, 0)]), 255),
        (make_palette_image(BLACK, [(255, 255, 255)]), 255),
        (make_palette_image(BLACK, [(0, 0, 0)]), 0),
    ],
)
def test_empty_and_full_masks(tmp_path, image, expected):
    assert (read_binary_mask(save_mask(tmp_path, "a.png", image)) == expected).all()


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (Image.fromarray(ONES), ONES),
        (Image.fromarray(SOFT // 4), SOFT // 4),
        (Image.fromarray(ONES.astype(np.uint16) * 200), ONES),
        (stack_bands(WHITE, ONES * 40), ONES * 40),
    ],
)
def test_prediction_contrast_is_not_normalized(tmp_path, image, expected):
    np.testing.assert_array_equal(read_prediction(save_mask(tmp_path, "a.png", image)), expected)


@pytest.mark.parametrize(
    ("name", "image", "message"),
    [
        ("a.png", Image.fromarray(INDICES), "values 0, 1, 2, which look like class indices"),
        (
            "a.png",
            Image.fromarray(ONES + WHITE * (X < 3)),
            "values 0, 1, 255, which look like class indices",
        ),
        ("a.png", Image.fromarray(INDICES.astype(np.uint16) * 300), "look like class indices"),
        ("a.png", make_color_image(ONES, [(68, 1, 84), (253, 231, 36)]), "not one color on black"),
        ("a.jpg", make_color_image(INDICES, COLORS), "not one color on black"),
        (
            "a.png",
            make_palette_image(1 - ONES, [(255, 0, 0), (0, 0, 0)]),
            "background is ambiguous",
        ),
        ("a.png", stack_bands(WHITE * (X > 37), BINARY), "black, white and transparent pixels"),
        ("a.tif", Image.fromarray(ONES - np.float32(0.5)), "values from -0.5 to 0.5"),
        ("a.tif", Image.fromarray(ONES * np.float32("nan")), "values from nan"),
    ],
)
def test_ambiguous_foreground_is_rejected(tmp_path, name, image, message):
    with pytest.raises(UserError, match=f"{name} .*{message}.*Save it"):
        read_binary_mask(save_mask(tmp_path, name, image))


def test_16_bit_rgb_masks(tmp_path):
    cv2 = pytest.importorskip("cv2")
    rgb_16_bit = np.dstack([BINARY] * 3).astype(np.uint16)
    cv2.imwrite(str(tmp_path / "full.png"), rgb_16_bit * 257)
    np.testing.assert_array_equal(read_binary_mask(tmp_path / "full.png"), BINARY)
    for name in ("low.png", "low.tif"):
        cv2.imwrite(str(tmp_path / name), rgb_16_bit)
        np.testing.assert_array_equal(read_binary_mask(tmp_path / name), BINARY)
        cv2.imwrite(str(tmp_path / name), np.array(COLORS, np.uint16)[INDICES][..., ::-1])
        np.testing.assert_array_equal(read_label_map(tmp_path / name, COLORS), INDICES)


INDICES_WITH_IGNORE = INDICES + WHITE * (X < 3)
LABEL_MAPS = {
    "gray.png": (Image.fromarray(INDICES_WITH_IGNORE), INDICES_WITH_IGNORE),
    "1-bit.png": (Image.fromarray(ONES > 0), ONES),
    "16-bit.png": (
        Image.fromarray(INDICES + (X < 3).astype(np.uint16) * 65535),
        INDICES_WITH_IGNORE,
    ),
    "signed.tif": (Image.fromarray(INDICES - (X < 3).astype(np.int32)), INDICES_WITH_IGNORE),
    "float.tif": (Image.fromarray(INDICES.astype(np.float32)), INDICES),
    "rgb.png": (stack_bands(INDICES, INDICES, INDICES), INDICES),
    "rgba.png": (stack_bands(INDICES, INDICES, INDICES, WHITE), INDICES),
    "colors.png": (make_color_image(INDICES, COLORS), INDICES),
    "palette.png": (make_palette_image(INDICES, COLORS[::-1], transparency=0), INDICES),
    "gray-palette.png": (make_palette_image(INDICES, [(0,) * 3, (120,) * 3, (240,) * 3]), INDICES),
    "optimized.png": (make_palette_image(INDICES, [(0,) * 3, (3,) * 3, (6,) * 3]), INDICES * 3),
}


@pytest.mark.parametrize("name", LABEL_MAPS)
def test_label_map_encodings_decode_to_class_indices(tmp_path, name):
    image, expected = LABEL_MAPS[name]
    actual = read_label_map(save_mask(tmp_path, name, image), COLORS)
    np.testing.assert_array_equal(actual, expected)
    assert actual.dtype == np.uint8 and actual.flags.writeable


@pytest.mark.parametrize(
    ("name", "image", "palette", "message"),
    [
        ("a.jpg", Image.fromarray(INDICES), None, "is a JPEG"),
        ("a.png", make_color_image(INDICES, COLORS), None, "there is no palette"),
        (
            "a.png",
            make_color_image(INDICES, COLORS),
            COLORS[:2],
            r"not in the palette, such as \(0, 128, 0\)",
        ),
        (
            "a.png",
            stack_bands(X.astype(np.uint8), Y.astype(np.uint8), INDICES),
            None,
            "over 256 colors",
        ),
        ("a.png", stack_bands(INDICES, BINARY), None, "transparent pixels"),
        ("a.png", Image.fromarray(INDICES.astype(np.uint16) * 300), None, "from 0 to 600"),
        ("a.tif", Image.fromarray(INDICES / np.float32(2)), None, "integers"),
    ],
)
def test_ambiguous_label_map_is_rejected(tmp_path, name, image, palette, message):
    with pytest.raises(UserError, match=f"{name} .*{message}.*Save it"):
        read_label_map(save_mask(tmp_path, name, image), palette)


def test_indices_beyond_palette_round_trip(tmp_path):
    write_png(tmp_path / "new" / "a.png", INDICES_WITH_IGNORE, COLORS)
    np.testing.assert_array_equal(read_label_map(tmp_path / "new" / "a.png"), INDICES_WITH_IGNORE)
    with Image.open(tmp_path / "new" / "a.png") as written:
        assert written.convert("RGB").getpixel((45, 28)) == COLORS[2]
