"""Listing the images in a directory, and indexing them by stem."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from operator import attrgetter
from pathlib import Path

from fineseg.errors import UserError, format_bullets
from fineseg.io.files import StrPath

IMAGE_SUFFIXES = frozenset(
    (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".j2k", ".jpf", ".jpx"),
        *(".png", ".apng", ".webp", ".avif", ".heic", ".heif", ".hif", ".tif", ".tiff"),
        *(".bmp", ".dib", ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".tga", ".pcx", ".qoi"),
    )
)


def is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name == "__MACOSX"


def is_image(path: Path) -> bool:
    """Return True if the file name is an image's. The content is not read."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not is_hidden(path)


def list_images(directory: StrPath, recursive: bool = False) -> list[Path]:
    return list(filter(is_image, list_files(directory, recursive)))


def list_files(directory: StrPath, recursive: bool = True) -> list[Path]:
    """Return the sorted files in `directory`, skipping hidden files and directories."""
    directory = Path(directory)
    if not directory.is_dir():
        cause = "is a file, not a directory" if directory.exists() else "does not exist"
        raise UserError(f"{directory} {cause}. Pass a directory of images.")
    return sort_paths(_walk_files(directory, recursive, ancestors=()))


def sort_paths(paths: Iterable[Path]) -> list[Path]:
    """Return `sorted(paths)`, but avoid the slow `Path.__lt__`."""
    return sorted(paths, key=attrgetter("parts"))


def has_images(directory: Path) -> bool:
    return any(map(is_image, _walk_files(directory, recursive=True, ancestors=())))


def list_directories(directory: Path) -> list[Path]:
    with os.scandir(directory) as entries:  # avoids one `stat` call per entry
        children = [Path(entry) for entry in entries if entry.is_dir()]
    return sorted(child for child in children if not is_hidden(child))


def index_images_by_stem(directory: StrPath) -> dict[str, Path]:
    duplicate_errors: list[str] = []
    images = index_images(directory, duplicate_errors)
    if duplicate_errors:
        raise UserError(
            f"The files in {directory} cannot be paired:{format_bullets(duplicate_errors)}"
        )
    return images


def index_images(
    directory: StrPath, problems: list[str], recursive: bool = False
) -> dict[str, Path]:
    return index_files(list_images(directory, recursive), Path(directory), problems)


def index_files(paths: Iterable[Path], directory: Path, problems: list[str]) -> dict[str, Path]:
    """Map each path's suffix-less POSIX form, relative to `directory`, to the path.

    A message is appended to `problems` for each duplicate stem.
    """
    images: dict[str, Path] = {}
    for path in paths:
        # macOS may store a name in NFD, while the matching file's name is in NFC.
        stem = unicodedata.normalize(
            "NFC", "/".join((*path.parts[len(directory.parts) : -1], path.stem))
        )
        if (first := images.setdefault(stem, path)) != path:
            problems.append(f"{path} has the same stem as {first.name}. Remove or rename one.")
    return images


def _walk_files(directory: Path, recursive: bool, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    if directory.resolve() in ancestors:  # a symlink cycle
        return
    with os.scandir(directory) as entries:
        children = [(entry.name, entry.is_dir()) for entry in entries]
    for name, is_directory in children:
        if is_hidden(path := directory / name):
            continue
        if not is_directory:
            yield path
        elif recursive:
            yield from _walk_files(path, recursive, (*ancestors, directory.resolve()))
