import numpy as np
import pytest

from fineseg.errors import UserError
from fineseg.io.image import DecodedImage, write_png
from fineseg.visualization.matting import (
    Background,
    composite_on_background,
    parse_background,
    render_cutout,
)

RED, GREEN, WHITE = np.array([220, 20, 20]), np.array([20, 200, 30]), np.array([255, 255, 255])


def make_disc_matte(edge, shape=(240, 330)):
    y, x = np.indices(shape)
    inside = min(shape) / 3 - np.hypot(y - shape[0] / 2, x - shape[1] / 2)
    return np.rint(255 * np.clip(inside / edge + 0.5, 0, 1)).astype(np.uint8)


def blend_colors(matte, foreground, background):
    alpha = matte[..., None] / 255
    return np.rint(alpha * foreground + (1 - alpha) * background).astype(np.uint8)


def assert_close(actual, expected, tolerance):
    assert np.abs(actual.astype(int) - expected).max() <= tolerance


@pytest.mark.parametrize(("edge", "shape"), [(3, (240, 330)), (30, (240, 330)), (40, (1001, 1703))])
def test_cutout_has_no_background_fringe(edge, shape):
    matte = make_disc_matte(edge, shape)
    image = DecodedImage(blend_colors(matte, RED, GREEN))
    expected = blend_colors(matte, RED, WHITE)
    assert np.abs(blend_colors(matte, image.rgb, WHITE).astype(int) - expected).max() > 40
    assert_close(composite_on_background(image, matte, parse_background("white")), expected, 3)


def test_overly_soft_matte_leaves_no_fringe():
    image, matte = DecodedImage(blend_colors(make_disc_matte(1), RED, GREEN)), make_disc_matte(16)
    assert_close(
        composite_on_background(image, matte, parse_background("white")),
        blend_colors(matte, RED, WHITE),
        6,
    )


def test_semi_transparent_lines_keep_foreground_color():
    matte, blue = np.zeros((200, 400), np.uint8), np.array([30, 40, 230])
    matte[50:150, 300:380:9] = 128
    matte[:, :60] = 255
    foreground = np.where(np.arange(400)[:, None] < 200, blue, RED)
    actual = render_cutout(DecodedImage(blend_colors(matte, foreground, GREEN)), matte)
    red, green, _ = actual[matte == 128][:, :3].mean(axis=0)
    assert red > 150 and green < 50


@pytest.mark.parametrize("seed", range(12))
def test_opaque_pixels_and_matte_are_unchanged(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([1, 2, 7, 161, 330], 2))
    rgb = rng.integers(0, 256, (*shape, 3), np.uint8)
    matte = rng.integers(-200, 450, shape).clip(0, 255).astype(np.uint8)
    original = rgb.copy()
    actual = render_cutout(DecodedImage(rgb), matte)
    np.testing.assert_array_equal(actual[..., 3], matte)
    np.testing.assert_array_equal(actual[matte == 255][:, :3], rgb[matte == 255])
    assert not actual[matte == 0].any()
    blurred = composite_on_background(DecodedImage(rgb), matte, Background())
    np.testing.assert_array_equal(blurred[matte == 255], rgb[matte == 255])
    np.testing.assert_array_equal(rgb, original)


@pytest.mark.parametrize("matte_value", [1, 128, 254])
def test_uniform_matte_keeps_uniform_color(matte_value):
    rgb = np.full((50, 60, 3), RED, np.uint8)
    assert_close(
        render_cutout(DecodedImage(rgb), np.full((50, 60), matte_value, np.uint8))[..., :3], RED, 1
    )


def test_existing_transparency_is_kept():
    matte, alpha = make_disc_matte(10), np.full((240, 330), 255, np.uint8)
    alpha[:100], alpha[100:120] = 0, 102
    rgb = blend_colors(matte, RED, GREEN)
    rgb[:100] = 255
    actual = render_cutout(DecodedImage(rgb, alpha), matte)
    np.testing.assert_array_equal(actual[..., 3], np.rint(matte * (alpha / 255)))
    assert_close(actual[actual[..., 3] > 30][:, :3], RED, 6)


def test_matte_size_mismatch_is_rejected():
    with pytest.raises(ValueError, match=r"uint8 of shape \(4, 5\)"):
        render_cutout(DecodedImage(np.zeros((4, 5, 3), np.uint8)), np.zeros((5, 4), np.uint8))


def test_blurred_background_is_smooth_without_halo():
    matte = make_disc_matte(4)
    checkerboard = np.where(np.indices(matte.shape).sum(axis=0)[..., None] % 2, 20, -20)
    actual = composite_on_background(
        DecodedImage(blend_colors(matte, RED, GREEN + checkerboard)),
        matte,
        parse_background("blur"),
    )
    assert_close(actual, blend_colors(matte, RED, GREEN), 12)
    assert_close(actual[matte == 0], GREEN, 3)


def test_background_image_keeps_aspect_ratio(tmp_path):
    wide = np.zeros((20, 100, 3), np.uint8)
    wide[:, 40:50], wide[:, 50:60] = RED, GREEN
    write_png(tmp_path / "wide.png", wide)
    background = parse_background(str(tmp_path / "wide.png"))
    for side in (10, 80):
        empty = np.zeros((side, side), np.uint8)
        actual = composite_on_background(DecodedImage(np.dstack([empty] * 3)), empty, background)
        assert_close(actual[:, : side // 3], RED, 1)
        assert_close(actual[:, -side // 3 :], GREEN, 1)


@pytest.mark.parametrize("text", ["orange", "Orange", "#ffa500", "255,165,0", " 255, 165, 0"])
def test_background_color_formats_are_parsed(text):
    assert parse_background(text).color == (255, 165, 0)


@pytest.mark.parametrize("text", ["", "whtie", "300,0,0", "1,2", "#ff000080", "absent.jpg"])
def test_invalid_background_is_rejected(text):
    with pytest.raises(UserError, match=f"'{text}' is neither a color nor an existing file"):
        parse_background(text)
