"""The connected regions of a mask, with their outlines."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class Region:
    """An 8-connected component of one class.

    Coordinates are (x, y), and lie on the pixels' corners: the first pixel spans (0, 0) to (1, 1).
    """

    class_id: int
    name: str
    box: tuple[int, int, int, int]  # left, top, width and height
    area: int  # in pixels, without the holes
    confidence: float | None  # the mean probability of its class, if the model gives one
    pixels: np.ndarray = field(repr=False)  # a boolean mask of the box's height and width

    @property
    def outline(self) -> np.ndarray:
        """The N×2 vertices of the outer polygon."""
        return self._polygons[0]

    @property
    def holes(self) -> list[np.ndarray]:
        return self._polygons[1:]

    @cached_property
    def _polygons(self) -> list[np.ndarray]:
        import cv2

        # OpenCV's contours pass through the centers of the outermost pixels. At twice the size,
        # each of those lies next to one corner of the original pixel.
        upsampled = cv2.resize(
            self.pixels.view(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST
        )
        contours, hierarchy = cv2.findContours(upsampled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
        polygons = []
        for index in hierarchy[0, :, 3].argsort():  # sort by parent: the outer contour has none
            corners = (contours[index][:, 0] + 1) // 2 + self.box[:2]
            polygons.append(corners[(corners != np.roll(corners, 1, axis=0)).any(axis=1)])
        return polygons


def find_regions(
    mask: np.ndarray, class_id: int, name: str, probability: np.ndarray | None
) -> Iterator[Region]:
    """Yield the connected components of the boolean `mask`. `probability` is uint8."""
    import cv2

    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    if not width:
        return
    cropped_mask = mask[top : top + height, left : left + width].view(np.uint8)
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(cropped_mask, connectivity=8)
    for label, (x, y, width, height, area) in enumerate(statistics[1:].tolist(), 1):
        pixels = labels[y : y + height, x : x + width] == label
        x, y, confidence = x + left, y + top, None
        if probability is not None:
            confidence = float(probability[y : y + height, x : x + width][pixels].mean() / 255)
        yield Region(class_id, name, (x, y, width, height), area, confidence, pixels)
