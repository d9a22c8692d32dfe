"""Drawing predictions over images, and arranging images in a grid."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fineseg.io.image import DecodedImage
from fineseg.io.mask import Color, Palette
from fineseg.visualization.palette import get_default_palette

if TYPE_CHECKING:
    from fineseg.checkpoint.metadata import ModelMetadata


STRIP_PIXELS = 1 << 17

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

FOREGROUND_COLOR = (0, 220, 255)
OPACITY = 0.6
MIN_FONT_SIZE = 10  # pixels
MAX_LEGEND_WIDTH_FRACTION = 0.4  # of the image width
MAX_LABEL_WIDTH_EM = 12  # in multiples of the font size

SHEET_BACKGROUND_COLOR, TEXT_COLOR = (245, 245, 245), (30, 30, 30)
CELL_GAP, FONT_SIZE, LINE_HEIGHT = 8, 15, 24


def require_same_size(image: DecodedImage, values: np.ndarray) -> None:
    if values.shape != image.rgb.shape[:2] or values.dtype != np.uint8:
        raise ValueError(
            f"The prediction must be uint8 of shape {image.rgb.shape[:2]}, like the image, "
            f"not {values.dtype} of shape {values.shape}."
        )


def composite_layer(rgb: np.ndarray, get_layer: Callable[[slice], Image.Image]) -> np.ndarray:
    """Composite an RGBA layer over `rgb`. `get_layer` returns it in strips, to limit memory."""
    result = np.array(rgb, order="C")
    strip_height = max(1, STRIP_PIXELS // rgb.shape[1])
    for top in range(0, len(rgb), strip_height):
        rows = slice(top, top + strip_height)
        layer = get_layer(rows)
        if box := layer.getbbox():  # the box of the pixels with nonzero alpha
            region = result[rows][box[1] : box[3], box[0] : box[2]]
            strip = Image.fromarray(np.ascontiguousarray(region))
            strip.paste(layer, (-box[0], -box[1]), layer)
            region[:] = np.asarray(strip)
    return result


@cache
def load_font(size: int) -> Font:
    with suppress(OSError):  # Pillow's own font has only Latin letters
        return ImageFont.truetype("DejaVuSans.ttf", size)
    return ImageFont.load_default(size)


def to_single_line(text: str) -> str:
    """Remove line breaks and invalid Unicode, which Pillow cannot measure or draw."""
    return " ".join(text.encode(errors="replace").decode().split())[:300]


def truncate_text(text: str, font: Font, width: float) -> str:
    """Return `text` as one line, shortened with an ellipsis to fit `width` pixels."""
    text = to_single_line(text)
    if font.getlength(text) <= width:
        return text
    while text and font.getlength(text + "...") > width:
        text = text[:-1]
    return text + "..."


def render_overlay(
    image: DecodedImage, prediction: np.ndarray, metadata: ModelMetadata
) -> np.ndarray:
    """Return the RGB image of `predict --save overlay`, for a binary or multi-class model."""
    if metadata.is_binary:
        return render_binary_overlay(image, prediction)
    return render_multiclass_overlay(
        image, prediction, metadata.classes, get_class_colors(metadata)
    )


def get_class_colors(metadata: ModelMetadata) -> list[Color]:
    palette, class_count = metadata.palette, len(metadata.classes)
    if len(palette) == class_count:
        return [(r, g, b) for r, g, b in palette]
    return get_default_palette(class_count)


def render_binary_overlay(image: DecodedImage, probability_map: np.ndarray) -> np.ndarray:
    table = np.empty((256, 4), np.uint8)
    table[:, :3] = FOREGROUND_COLOR
    table[:, 3] = np.rint(np.arange(256) * OPACITY)
    return _blend_color_table(image, probability_map, table)


def render_multiclass_overlay(
    image: DecodedImage, label_map: np.ndarray, classes: Sequence[str], palette: Palette
) -> np.ndarray:
    """Tint each class, and list the classes present by area. Other indices are not tinted."""
    table = np.zeros((256, 4), np.uint8)
    table[: len(classes), :3] = np.asarray(palette)[: len(classes)]
    table[: len(classes), 3] = round(255 * OPACITY)
    overlay = _blend_color_table(image, label_map, table)
    areas = Image.fromarray(label_map).histogram()
    present_classes = sorted((i for i in range(len(classes)) if areas[i]), key=lambda i: -areas[i])
    _draw_legend(
        overlay,
        [(to_single_line(classes[i]), tuple(table[i, :3].tolist())) for i in present_classes],
    )
    return overlay


def _blend_color_table(image: DecodedImage, values: np.ndarray, table: np.ndarray) -> np.ndarray:
    require_same_size(image, values)

    def get_layer(rows: slice) -> Image.Image:
        strip = Image.fromarray(values[rows])
        strip.putpalette(table.tobytes(), "RGBA")
        return strip.convert("RGBA")

    return composite_layer(image.rgb, get_layer)


def _draw_legend(image: np.ndarray, entries: list[tuple[str, tuple | None]]) -> None:
    """Draw at the top left. Shrink the font to fit, then replace the last entries by a count."""
    height, width = image.shape[:2]
    if not entries:
        return
    font_size = max(MIN_FONT_SIZE, round(math.sqrt(height * width) / 45))
    # A large image is viewed downscaled, so its minimum legible font size is larger.
    min_font_size = max(MIN_FONT_SIZE, font_size // 3)
    while True:
        font, line_height = load_font(font_size), round(1.35 * font_size)
        text_width = min(
            max(font.getlength(name) for name, _ in entries), MAX_LABEL_WIDTH_EM * font_size
        )
        column_width = math.ceil(text_width) + 2 * line_height
        row_count = min(len(entries), (height - font_size // 2) // line_height)
        capacity = row_count * max(1, int(MAX_LEGEND_WIDTH_FRACTION * width / column_width))
        if capacity >= len(entries) or font_size == min_font_size:
            break
        font_size = max(min_font_size, int(0.9 * font_size))
    if row_count < 1 or column_width > width:
        return
    if capacity < len(entries):
        entries = [*entries[: capacity - 1], (f"+{len(entries) - capacity + 1} more", None)]

    corner = image[
        : row_count * line_height + font_size // 2,
        : math.ceil(len(entries) / row_count) * column_width,
    ]
    panel = Image.fromarray(corner // 5)
    draw = ImageDraw.Draw(panel)
    for index, (name, color) in enumerate(entries):
        left = index // row_count * column_width + font_size // 3
        top = index % row_count * line_height + font_size // 3
        if color:
            draw.rectangle((left, top, left + font_size, top + font_size), fill=color)
            name, left = truncate_text(name, font, text_width), left + line_height
        draw.text((left, top + font_size / 2), name, fill="white", font=font, anchor="lm")
    corner[:] = np.asarray(panel)


def render_contact_sheet(
    rows: Sequence[Sequence[np.ndarray]],
    titles: Sequence[str] = (),
    captions: Sequence[str] = (),
    cell_size: int = 480,
) -> np.ndarray:
    """Return a grid of uint8 RGB or grayscale images, each downscaled to fit `cell_size`.

    `titles` are drawn above the columns, and `captions` below the rows.
    """
    grid = [[_create_thumbnail(image, cell_size) for image in row] for row in rows]
    font = load_font(FONT_SIZE)
    widths = [image.width for row in grid for image in row]
    column_width = CELL_GAP + max(
        widths + [min(cell_size, int(font.getlength(title)) + 1) for title in titles]
    )
    heights = [max(image.height for image in row) for row in grid]
    top = CELL_GAP + (LINE_HEIGHT if titles else 0)
    row_spacing = CELL_GAP + (LINE_HEIGHT if captions else 0)
    size = (
        CELL_GAP + column_width * max(map(len, grid)),
        top + sum(heights) + row_spacing * len(grid),
    )
    sheet = Image.new("RGB", size, SHEET_BACKGROUND_COLOR)
    draw = ImageDraw.Draw(sheet)

    for index, title in enumerate(titles):
        draw.text(
            (CELL_GAP + index * column_width, CELL_GAP),
            truncate_text(title, font, column_width - CELL_GAP),
            TEXT_COLOR,
            font,
        )
    for row_index, (row, height) in enumerate(zip(grid, heights, strict=True)):
        for index, image in enumerate(row):
            sheet.paste(image, (CELL_GAP + index * column_width, top))
        if captions:
            caption = truncate_text(captions[row_index], font, sheet.width - 2 * CELL_GAP)
            draw.text((CELL_GAP, top + height + CELL_GAP // 2), caption, TEXT_COLOR, font)
        top += height + row_spacing
    return np.array(sheet)


def _create_thumbnail(image: np.ndarray, cell_size: int) -> Image.Image:
    thumbnail = Image.fromarray(image)
    thumbnail.thumbnail((cell_size, cell_size))
    return thumbnail
