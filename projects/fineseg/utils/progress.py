"""Progress bars, which are disabled unless stderr is a terminal."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def track_progress(
    items: Iterable[Any] | None,
    description: str,
    total: int | None = None,
    unit: str = "image",
    initial: int = 0,
) -> tqdm:
    return tqdm(
        items, desc=description, total=total, unit=unit, initial=initial, disable=None, leave=False
    )
