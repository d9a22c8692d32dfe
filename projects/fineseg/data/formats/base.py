"""The types and text parsing that annotation readers share."""

import json
import os
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, Protocol

import numpy as np

from fineseg.data.pairing import Sample
from fineseg.errors import UserError
from fineseg.io.decoding import read_image_size
from fineseg.io.listing import is_hidden, list_files, list_images
from fineseg.io.mask import Color

ClassName = str | int  # a zero-based index if the annotations have no class names

BACKGROUND_NAMES = ("background", "_background_", "__background__")  # case-insensitive
IGNORE_CLASS_NAME = "__ignore__"
BOX_ONLY_MESSAGE = "it is a box without a polygon. Add one, or export in a segmentation format"

MAX_FILE_BYTES = 10**9  # parsing takes about ten times a file's size in memory
PEEK_BYTES = 1 << 16  # read from each end of a file


class AnnotationError(Exception):
    """An invalid annotation entry. The message states the cause and the fix."""


class SplitSource(NamedTuple):
    """The paths of one split's images and annotations."""

    image_dir: Path
    annotation_path: Path  # a directory, a COCO file or YOLO's data.yaml
    split_file: Path | None = None  # a text file that lists the images to use


class ClassList(NamedTuple):
    """The classes that an annotation tool declares. For mask files, they are in id order."""

    names: tuple[ClassName, ...] = ()
    colors: tuple[Color, ...] = ()  # only for color-coded masks
    file: Path | None = None  # for mask files only, since shapes carry their own names

    @property
    def background(self) -> int:
        """The index of the background class. It may be nonzero, as CVAT can sort by name."""
        return next((index for index, name in enumerate(self.names) if is_background(name)), 0)


@dataclass(frozen=True)
class ShapeAnnotation(ABC):
    """The shapes of one image. It references no other image, so it is cheap to pickle."""

    file: Path  # the annotation file
    image_path: Path
    declared_size: tuple[int, int] | None  # (height, width), if the annotation file declares it
    names: tuple[ClassName, ...] = field(compare=False)  # the class of each shape

    @property
    def size(self) -> tuple[int, int]:
        return self.declared_size or read_image_size(self.image_path)

    @abstractmethod
    def rasterize(self, values: Sequence[int]) -> np.ndarray:
        """Return a uint8 label map with shape `i` filled with `values[i]`, and 0 elsewhere."""

    def __fspath__(self) -> str:
        return str(self.file)

    def __str__(self) -> str:
        return f"{self.file} (for {self.image_path.name})"


@dataclass
class AnnotationSet:
    samples: list[Sample] = field(default_factory=list)
    classes: ClassList = field(default_factory=ClassList)
    problems: list[str] = field(default_factory=list)
    unlabeled_count: int = 0  # images without an annotation

    @property
    def shape_annotations(self) -> list[ShapeAnnotation]:
        return [mask for _, mask in self.samples if isinstance(mask, ShapeAnnotation)]


class AnnotationFormat(Protocol):
    """The interface of a format's module. Summaries show `NAME`, which is empty for mask files."""

    NAME: str

    def detect(self, source: SplitSource) -> bool: ...
    def read(self, source: SplitSource) -> AnnotationSet: ...


class ImageResolver:
    """Maps paths written on another machine to the images in `directory`, each at most once."""

    def __init__(self, directory: Path, options_hint: str = "--photos DIR") -> None:
        """`options_hint` holds the CLI options to suggest when an image is not found."""
        self.directory, self.paths = directory, list_images(directory, recursive=True)
        self._options_hint = options_hint
        self._resolved: set[Path] = set()
        self._by_name = defaultdict(list)
        for path in self.paths:
            self._by_name[_normalize_file_name(path.name)].append(path)

    def resolve(self, raw_path: str, start: Path | None = None) -> Path:
        """Find `raw_path` relative to `start`, or else by its trailing path components."""
        literal = Path(os.path.normpath((start or self.directory) / raw_path.replace("\\", "/")))
        if literal.is_relative_to(self.directory) and literal.is_file():
            image_path: Path | None = literal
        else:
            image_path = self._match_path_suffix(raw_path) or (
                literal if literal.is_file() else None
            )
        if not image_path:
            raise AnnotationError(
                f"its image {raw_path} is not in {self.directory}. Add it, or specify the image "
                f"directory with {self._options_hint}"
            )
        if image_path in self._resolved:
            raise AnnotationError(f"its image {image_path} is labeled twice. Remove one entry")
        self._resolved.add(image_path)
        return image_path

    def get_unresolved(self) -> set[Path]:
        return set(self.paths) - self._resolved

    def _match_path_suffix(self, raw_path: str) -> Path | None:
        """Match only if one path is a suffix of the other, so a/1.jpg never matches b/1.jpg."""
        expected_parts = [_normalize_file_name(part) for part in reversed(split_path(raw_path))]
        by_length = defaultdict(list)
        for path in self._by_name.get(expected_parts[0], ()):
            parts = [
                _normalize_file_name(part)
                for part in reversed(path.parts[len(self.directory.parts) :])
            ]
            if parts[: len(expected_parts)] == expected_parts[: len(parts)]:
                by_length[min(len(parts), len(expected_parts))].append(path)
        matches = by_length[max(by_length, default=0)]
        if matches[1:]:
            raise AnnotationError(
                f"{raw_path} matches {matches[0]} and {matches[1]}. Select one with --photos DIR"
            )
        return matches[0] if matches else None


def normalize_class_name(raw_name: object) -> str:
    """Return `raw_name` stripped and NFC-normalized, so that it is equal on every platform."""
    if raw_name is None or not (name := unicodedata.normalize("NFC", str(raw_name)).strip()):
        raise AnnotationError("it has no class name. Add one")
    return name


def is_background(name: ClassName) -> bool:
    return str(name).lower() in BACKGROUND_NAMES


@contextmanager
def collect_entry_errors(problems: list[str], file: Path, location: str) -> Iterator[None]:
    """Append an exception raised for one entry of `file` to `problems`, and suppress it."""
    try:
        yield
    except KeyError as error:
        problems.append(f"{file}, {location}: it has no {error}. Fix it, or export again.")
    except AnnotationError as error:
        problems.append(f"{file}, {location}: {error}.")
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        problems.append(f"{file}, {location}: it is malformed ({error}). Fix it, or export again.")


def parse_points(coordinates: object, size: Sequence[float]) -> np.ndarray:
    """Return N × 2 (x, y) points, which may lie up to one image `size` outside the image."""
    points = np.array(coordinates, np.float64)
    if points.size % 2:
        raise AnnotationError("it has an odd number of coordinates. Each point needs an x and a y")
    points, extent = points.reshape(-1, 2), np.array(size[::-1])
    if not (abs(points - extent / 2) <= 1.5 * extent).all():
        raise AnnotationError(
            f"it has a point that is not a number, or is far outside {size[1]}×{size[0]}. Fix it"
        )
    return points


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(
            f"{path} is over {MAX_FILE_BYTES // 10**9} GB. Export fewer images at once."
        )
    return path.read_bytes()


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path))
    except UnicodeError as error:
        raise _build_encoding_error(path) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Export it again.") from error


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return (line number, text) for each non-blank line, stripped and NFC-normalized."""
    try:
        lines = unicodedata.normalize("NFC", read_bytes(path).decode("utf-8-sig")).splitlines()
    except UnicodeError as error:
        raise _build_encoding_error(path) from error
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def peek_file(path: Path) -> bytes:
    """Return both ends of a file for format detection, without the NUL bytes of UTF-16."""
    with path.open("rb") as file:
        start = file.read(PEEK_BYTES)
        file.seek(max(PEEK_BYTES, path.stat().st_size - PEEK_BYTES))
        return (start + file.read()).replace(b"\0", b"")


def has_json_key(path: Path, key_pattern: str) -> bool:
    """Return True if a JSON key near either end of the file matches `key_pattern`."""
    return bool(re.search(rf'"({key_pattern})"\s*:'.encode(), peek_file(path)))


def glob_files(directory: Path, pattern: str) -> list[Path]:
    """Return the sorted, non-hidden files in `directory` that match `pattern`."""
    return sorted(
        path for path in directory.glob(pattern) if path.is_file() and not is_hidden(path)
    )


def find_files_by_suffix(directory: Path, suffix: str) -> list[Path]:
    """Search `directory` recursively. Unlike `glob`, this follows directory symlinks."""
    files = list_files(directory) if directory.is_dir() else []
    return [path for path in files if path.suffix.lower() == suffix]


def split_path(raw_path: str) -> tuple[str, ...]:
    """Return the components of a Windows or POSIX path, without its anchor or any `..`."""
    path = PureWindowsPath(raw_path)
    return tuple(part for part in path.parts[bool(path.anchor) :] if part != "..")


def _build_encoding_error(path: Path) -> UserError:
    return UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")


def _normalize_file_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
