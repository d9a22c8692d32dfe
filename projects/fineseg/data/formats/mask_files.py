"""Reader for mask files and the class lists that annotation tools write next to them."""

import csv
from collections.abc import Callable
from pathlib import Path

from fineseg.data.formats.base import (
    IGNORE_CLASS_NAME,
    AnnotationSet,
    ClassList,
    SplitSource,
    glob_files,
    is_background,
    read_lines,
)
from fineseg.data.pairing import (
    MASK_SUFFIX_PATTERN,
    MatchResult,
    infer_split_from_name,
    match_names,
)
from fineseg.errors import UserError, format_bullets
from fineseg.io.listing import has_images, index_files, is_image, list_images
from fineseg.io.mask import IGNORE_INDEX
from fineseg.visualization.palette import parse_color

NAME = ""
ROBOFLOW_CLASSES_FILE = "_classes.csv"
JPEG_SUFFIXES = (".jpg", ".jpeg")


class NoMatchingMasksError(UserError):
    """No image name matches a mask name. Callers catch it to suggest other directories."""

    def __init__(self, source: SplitSource, matches: MatchResult) -> None:
        self.reason = (
            f"No image in {source.image_dir} has a matching mask in {source.annotation_path}."
        )
        super().__init__(
            f"{self.reason} Use matching names, such as a.jpg and a.png or a_mask.png. "
            "The first image and mask:"
            + format_bullets(
                next(iter(unmatched.values()), "no image") for unmatched in matches[1:]
            )
        )


def detect(source: SplitSource) -> bool:
    mask_dir = source.annotation_path
    is_separate_directory = mask_dir != source.image_dir and mask_dir.is_dir()
    return (mask_dir / ROBOFLOW_CLASSES_FILE).is_file() or (
        is_separate_directory and has_images(mask_dir)
    )


def read(source: SplitSource) -> AnnotationSet:
    annotations = AnnotationSet(classes=read_class_list(source.annotation_path))
    samples, unmatched_images, unmatched_masks = matches = match_source_files(
        source, annotations.problems
    )
    if not samples:
        raise NoMatchingMasksError(source, matches)
    if not source.split_file:
        annotations.samples = list(samples.values())
        annotations.problems += [
            f"{path} has no {missing_kind}. Add one of the same name to {directory}, or remove it."
            for unmatched, missing_kind, directory in (
                (unmatched_masks, "image", source.image_dir),
                (unmatched_images, "mask", source.annotation_path),
            )
            for path in unmatched.values()
        ]
        return annotations
    for line_number, line in read_lines(source.split_file):
        name = line.replace("\\", "/")
        if name not in samples and is_image(Path(name)):
            name = name.rpartition(".")[0]
        if name in samples:
            annotations.samples.append(samples[name])
        else:
            annotations.problems.append(
                f"{source.split_file}, line {line_number}: {line} has no "
                f"{'mask' if name in unmatched_images else 'image'}. Add it, or remove the line."
            )
    return annotations


def read_class_list(mask_dir: Path) -> ClassList:
    """Read the class list in `mask_dir` or its parent. It is empty if there is no such file."""
    for directory in (mask_dir, mask_dir.parent):
        for name, read_classes in _CLASS_LIST_READERS.items():
            if (file := directory / name).is_file():
                class_list = read_classes(file)
                if (
                    len(set(class_list.names)) < max(2, len(class_list.names))
                    or "" in class_list.names
                ):
                    raise UserError(
                        f"{file} has an empty or repeated name, or fewer than two names. List the "
                        "background and each class with a unique name."
                    )
                return class_list._replace(file=file)
    return ClassList()


def find_voc_split_files(mask_dir: Path) -> dict[str, list[Path]]:
    """Return VOC's image lists by split. Others (a CVAT task, trainval) are the default train."""
    split_files: dict[str, list[Path]] = {}
    for path in glob_files(mask_dir.parent, "ImageSets/Segmentation/*.txt"):
        split_files.setdefault(infer_split_from_name(path.stem) or "", []).append(path)
    unassigned = split_files.pop("", [])
    return {"train": unassigned, **split_files} if unassigned else split_files


def match_source_files(source: SplitSource, problems: list[str]) -> MatchResult:
    images, masks = (list_images(directory, recursive=True) for directory in source[:2])
    if source.image_dir == source.annotation_path:
        jpeg_mask_paths = {
            path.with_suffix(".png") for path in images if path.suffix.lower() in JPEG_SUFFIXES
        }
        suffixed = [path for path in masks if MASK_SUFFIX_PATTERN.search(path.stem)]
        masks = suffixed or [path for path in masks if path in jpeg_mask_paths]
    # If the directories are equal or nested, a file must not be both an image and a mask.
    if source.annotation_path.is_relative_to(source.image_dir):
        images = sorted(set(images) - set(masks))
    else:
        masks = sorted(set(masks) - set(images))
    return match_names(
        index_files(images, source.image_dir, problems),
        index_files(masks, source.annotation_path, problems),
    )


def _read_roboflow_classes(file: Path) -> ClassList:
    """Parse rows such as `1, cat` under the header `Pixel Value, Class`."""
    lines, names = read_lines(file), dict[int, str]()
    delimiter = next((character for character in ";\t" if lines and character in lines[0][1]), ",")
    columns = None
    for line_number, line in lines:
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        cells = [cell.strip() for cell in row]
        if {"pixel value", "class"} <= set(lowercase_cells := [cell.lower() for cell in cells]):
            columns = lowercase_cells
        elif any(cells):
            keys = columns or ["pixel value", "class"]
            if keys[-1] == "class":  # Roboflow does not quote a name with a comma
                cells[len(keys) - 1 :] = [", ".join(filter(None, cells[len(keys) - 1 :]))]
            fields = dict(zip(keys, cells, strict=False))
            value = fields.get("pixel value", "").removesuffix(".0")
            if not value.isdecimal() or int(value) > IGNORE_INDEX or int(value) in names:
                raise _build_line_error(
                    file, line_number, "a unique pixel value and a name, as in `1, cat`"
                )
            names[int(value)] = fields.get("class", "")
    names.setdefault(0, "background")
    values = sorted(names)
    if values[-1] == len(values) - 1:
        return ClassList(tuple(map(names.__getitem__, values)))
    # Non-consecutive values are grayscale intensities, not class indices.
    return ClassList(tuple(map(names.__getitem__, values)), tuple((v, v, v) for v in values))


def _read_cvat_classes(file: Path) -> ClassList:
    """Parse lines of the form `name:r,g,b:parts:actions`."""
    rows = []
    for line_number, line in read_lines(file):
        if not line.startswith("#"):
            name, color, *_ = *line.rsplit(":", 3), ""
            rows.append((name.strip(), parse_color(color)))
            is_new = rows[-1][1] not in (None, *(other for _, other in rows[:-1]))
            if ":" not in line or (color.strip() and not is_new):
                raise _build_line_error(
                    file, line_number, "a name and a unique color, as in `cat:128,0,0::`"
                )
    if len(rows) == 2:  # binary: the background must come first
        rows.sort(key=lambda row: not is_background(row[0]))
    colors = tuple(color for _, color in rows if color)
    return ClassList(tuple(name for name, _ in rows), colors if len(colors) == len(rows) else ())


def _read_labelme_classes(file: Path) -> ClassList:
    """Parse one class name per line, starting at id 0."""
    return ClassList(tuple(name for _, name in read_lines(file) if name != IGNORE_CLASS_NAME))


def _build_line_error(file: Path, line_number: int, expected: str) -> UserError:
    return UserError(f"{file}, line {line_number}, cannot be parsed. Expected {expected}.")


_CLASS_LIST_READERS: dict[str, Callable[[Path], ClassList]] = {
    ROBOFLOW_CLASSES_FILE: _read_roboflow_classes,
    "labelmap.txt": _read_cvat_classes,
    "class_names.txt": _read_labelme_classes,
}
