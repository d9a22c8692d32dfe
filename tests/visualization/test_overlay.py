import numpy as np
import pytest

from fineseg.io.image import DecodedImage
from fineseg.visualization.overlay import (
    render_binary_overlay,
    render_contact_sheet,
    render_multiclass_overlay,
)
from fineseg.visualization.palette import get_default_palette


def make_gray_image(height, width):
    return DecodedImage(np.full((height, width, 3), 100, np.uint8))


def contains_color(image, color):
    return (image == color).all(axis=-1).any()


def find_legend_classes(image, palette):
    """Return the classes whose exact color is in `image`. Only the legend has exact colors."""
    codes = set(np.unique(image.astype(np.int32) @ (1 << 16, 1 << 8, 1)).tolist())
    return [i for i, (r, g, b) in enumerate(palette) if (r << 16 | g << 8 | b) in codes]


def test_default_palette_is_distinct_and_prefix_stable():
    palette = np.array(get_default_palette(255))
    distances = np.linalg.norm(palette[:, None] - palette, axis=-1) + 999 * np.eye(255)
    assert distances.min() > 20 and distances[:19, :19].min() > 55
    assert get_default_palette(11) == get_default_palette(150)[:11]


def test_binary_overlay_opacity_follows_probability():
    overlay = render_binary_overlay(make_gray_image(1, 3), np.array([[0, 128, 255]], np.uint8))
    assert overlay.tolist() == [[[100, 100, 100], [70, 136, 147], [40, 172, 193]]]


def test_legend_lists_only_present_classes():
    palette, label_map = get_default_palette(4), np.full((200, 300), 3, np.uint8)
    label_map[100:], label_map[190:] = 1, 255
    overlay = render_multiclass_overlay(make_gray_image(200, 300), label_map, list("abcd"), palette)
    assert find_legend_classes(overlay, palette) == [1, 3]
    np.testing.assert_allclose(overlay[150, 200], 40 + 0.6 * np.array(palette[1]), atol=1)
    assert overlay[195, 200].tolist() == [100, 100, 100]
    assert overlay[:40, :40].min(axis=-1).max() > 150  # the legend's text


@pytest.mark.parametrize(
    ("height", "min_count", "max_count"), [(10, 0, 0), (120, 5, 10), (1200, 150, 150)]
)
def test_legend_of_150_classes_fits(height, min_count, max_count):
    width = height * 3 // 2
    label_map = np.tile((np.arange(width) * 150 // width).astype(np.uint8), (height, 1))
    names, palette = [f"класс {i}" for i in range(150)], get_default_palette(150)
    overlay = render_multiclass_overlay(make_gray_image(height, width), label_map, names, palette)
    assert overlay.shape == (height, width, 3)
    assert min_count <= len(find_legend_classes(overlay[:, : width // 2], palette)) <= max_count
    np.testing.assert_allclose(
        overlay[0, -1], 40 + 0.6 * np.array(palette[label_map[0, -1]]), atol=1
    )


def test_contact_sheet_positions_and_downscales_images():
    red, gray = np.full((200, 400, 3), (200, 0, 0), np.uint8), np.full((30, 20), 77, np.uint8)
    sheet = render_contact_sheet([[red, gray], [gray]], cell_size=100)
    assert sheet.shape == (8 + 50 + 8 + 30 + 8, 8 + 2 * 108, 3)
    assert (sheet[8:58, 8:108] == (200, 0, 0)).all()
    assert (sheet[8:38, 116:136] == 77).all() and (sheet[66:96, 8:28] == 77).all()


def test_contact_sheet_draws_titles_and_captions():
    white = np.full((50, 100), 255, np.uint8)
    sheet = render_contact_sheet([[white]], ["image"], ["bad \udcff name\n" * 50])
    assert contains_color(sheet[:32], (30, 30, 30)) and contains_color(sheet[82:], (30, 30, 30))
    assert (sheet[32:82, 8:108] == 255).all() and (sheet[:, -6:] == 245).all()


@pytest.mark.parametrize("name", ["two\nlines", "two\r\n\tlines", "two\u2028lines"])
def test_line_break_in_class_name_is_drawn_as_space(name):
    def render_with_name(text):
        label_map = np.zeros((200, 300), np.uint8)
        return render_multiclass_overlay(
            make_gray_image(200, 300), label_map, [text], get_default_palette(1)
        )

    np.testing.assert_array_equal(render_with_name(name), render_with_name("two lines"))
    assert (render_with_name(name) != render_with_name("bad \udcff\0 name")).any()
