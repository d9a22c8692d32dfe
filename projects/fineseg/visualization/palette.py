"""Default class colors, and parsing color strings."""

from functools import cache

import numpy as np
from PIL import ImageColor

from fineseg.io.mask import Color

_BASE_COLORS = [
    (50, 90, 200),
    (240, 60, 50),
    (255, 215, 40),
    (130, 60, 160),
    (250, 130, 220),
    (50, 170, 70),
    (255, 145, 30),
    (150, 100, 50),
    (40, 220, 235),
    (190, 250, 110),
]


def get_default_palette(count: int) -> list[Color]:
    """Return `count` colors, each far from the previous ones. A larger `count` only appends."""
    return list(_generate_distinct_colors(count))


@cache
def _generate_distinct_colors(count: int) -> tuple[Color, ...]:
    channel_values = np.linspace(15, 255, 13).astype(int)
    candidates = np.stack(
        np.meshgrid(channel_values, channel_values, channel_values), axis=-1
    ).reshape(-1, 3)
    # Grays and dark colors are hard to see in an overlay, and gray RGB masks are read as indices.
    candidates = candidates[(np.ptp(candidates, axis=1) >= 60) & (candidates.max(axis=1) > 110)]
    min_distances = np.full(len(candidates), np.inf)
    palette: list[Color] = []
    for index in range(count):
        color = (
            _BASE_COLORS[index]
            if index < len(_BASE_COLORS)
            else candidates[min_distances.argmax()].tolist()
        )
        palette.append((color[0], color[1], color[2]))
        min_distances = np.minimum(min_distances, (candidates - color) ** 2 @ (3, 4, 2))
    return tuple(palette)


def parse_color(text: str) -> Color | None:
    """Parse a CSS name, `#rgb`, `#rrggbb` or `r,g,b`. Return None for any other `text`."""
    text = text.replace(" ", "")
    try:
        color = ImageColor.getrgb(f"rgb({text})" if text[:1].isdigit() else text)
    except ValueError:
        return None
    return color if len(color) == 3 and max(color) <= 255 else None
