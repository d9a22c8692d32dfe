"""Reader for YOLO segmentation: `data.yaml`, and one text file of polygons per image."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fineseg.data.formats.base import (
    BOX_ONLY_MESSAGE,
    AnnotationError,
    AnnotationSet,
    ClassList,
    ClassName,
    ImageResolver,
    ShapeAnnotation,
    SplitSource,
    collect_entry_errors,
    find_files_by_suffix,
    glob_files,
    normalize_class_name,
    parse_points,
    peek_file,
    read_bytes,
    read_lines,
    split_path,
)
from fineseg.data.pairing import Sample
from fineseg.errors import UserError
from fineseg.io.listing import index_files, list_images

NAME = "YOLO"
SPLIT_KEYS = {"train": "train", "val": "val", "validation": "val", "valid": "val", "test": "test"}
_ROBOFLOW_PATH_PATTERN = re.compile(r"\.\./\w+/images/?")

CLASS_NAMES_FILE = "classes.txt"  # written by Label Studio and labelImg instead of data.yaml
_LABEL_LINE_PATTERN = re.compile(rb"\W*\d[\d.]*([\s,;]+[-+.,\deE]+){4}")


@dataclass(frozen=True, eq=False)
class YOLOAnnotation(ShapeAnnotation):
    """Rasterized as in Ultralytics: with OpenCV, truncated coordinates, and the largest first."""

    shapes: tuple[np.ndarray, ...]  # float32 N × 2 (x, y), normalized by the image size

    def rasterize(self, values: Sequence[int]) -> np.ndarray:
        import cv2

        canvas = np.zeros(self.size, np.uint8)
        scale = np.array(canvas.shape[::-1], np.float32)
        polygons = [(shape * scale).astype(np.int32) for shape in self.shapes]

        def compute_area(polygon: np.ndarray) -> int:
            corner = polygon.min(axis=0).clip(0, scale).astype(np.int32)
            extent = (polygon.max(axis=0) + 1).clip(1, scale).astype(int) - corner
            box = np.zeros(extent[::-1].clip(1), np.uint8)
            return cv2.countNonZero(cv2.fillPoly(box, [polygon - corner], 1))

        shapes = list(zip(polygons, values, strict=True))
        if len(set(values)) > 1:
            shapes.sort(key=lambda shape: -compute_area(shape[0]))
        for polygon, value in shapes:
            cv2.fillPoly(canvas, [polygon], value)
        return canvas


def detect(source: SplitSource) -> bool:
    """In the image directory itself, a text file must also share an image's stem."""
    if source.annotation_path == source.image_dir:
        texts = (path.with_suffix(".txt") for path in list_images(source.image_dir, recursive=True))
        return any(map(Path.is_file, texts)) and has_yolo_files(source.annotation_path)
    return source.annotation_path.is_file() or has_yolo_files(source.annotation_path)


def read(source: SplitSource) -> AnnotationSet:
    """Read the samples of `source`. An image without a label file is all background."""
    if not find_spec("cv2"):
        raise UserError("Reading YOLO polygons requires OpenCV. Run `pip install opencv-python`.")
    has_yaml = source.annotation_path.is_file()
    directory = find_label_directory(source.image_dir) if has_yaml else source.annotation_path
    names = read_class_names(source.annotation_path) if has_yaml else _find_class_names(directory)
    annotations = AnnotationSet()
    resolver = ImageResolver(source.image_dir, "--photos DIR --masks labels/SPLIT")
    groups = {(source.image_dir, directory): resolver.paths}
    if source.split_file:  # its images may be in several directories, each with its own labels
        groups = defaultdict(list)
        for line_number, line in read_lines(source.split_file):
            with collect_entry_errors(
                annotations.problems, source.split_file, f"line {line_number}"
            ):
                image_path = resolver.resolve(line, source.split_file.parent)
                groups[image_path.parent, find_label_directory(image_path.parent)].append(
                    image_path
                )
    for (image_dir, label_dir), image_paths in groups.items():
        files = index_files(_list_label_files(label_dir), label_dir, annotations.problems)
        images_by_name = index_files(image_paths, image_dir, annotations.problems)
        for name, image_path in images_by_name.items():
            mask = YOLOAnnotation(label_dir, image_path, None, (), ())
            if name in files:
                mask = _parse_label_file(files[name], image_path, names, annotations.problems)
            annotations.samples.append(Sample(image_path, mask))
        # An unmatched label file may be misnamed, which would leave its image all background.
        if images_by_name.keys() - files and label_dir != image_dir and not source.split_file:
            annotations.problems += [
                f"{file} has no image. Add one of the same name to {image_dir}, or remove it."
                for name, file in files.items()
                if name not in images_by_name
            ]
    if annotations.samples and not any(
        mask.file.is_file() for mask in annotations.shape_annotations
    ):
        raise UserError(
            f"No image in {source.split_file or source.image_dir} has a matching label file. "
            "Put the label files in a directory named labels, next to images."
        )
    used_names = {name for mask in annotations.shape_annotations for name in mask.names}
    if (
        not used_names
        and annotations.problems
        and all(BOX_ONLY_MESSAGE in problem for problem in annotations.problems)
    ):
        raise UserError(
            f"{directory} has only boxes, no polygons. Export it in a segmentation format."
        )
    annotations.classes = ClassList(
        names or tuple(range(max(map(int, used_names), default=-1) + 1))
    )
    return annotations


def find_yaml_files(directory: Path) -> list[Path]:
    """Return the YAML files in `directory` that look like a data.yaml, under any file name."""
    texts = {path: peek_file(path) for path in glob_files(directory, "*.y*ml")}
    return [
        path
        for path, text in texts.items()
        if path.stem == "data" or (re.search(b"names|nc:", text) and re.search(b"train|val", text))
    ]


def read_class_names(file: Path) -> tuple[str, ...]:
    """Return the `names` of a data.yaml, or () if it has only the class count."""
    names = _read_yaml(file).get("names") or []
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list) or not all(
        isinstance(name, str) and name.strip() for name in names
    ):
        raise UserError(f"{file} must name the classes from index 0, as in names: [cat, dog].")
    return tuple(map(normalize_class_name, names))


def read_split_sources(file: Path) -> dict[str, list[SplitSource]]:
    document, sources = _read_yaml(file), dict[str, list[SplitSource]]()
    if "kpt_shape" in document:
        raise UserError(f"{file} has keypoints, not polygons. Export it in a segmentation format.")
    for key, split in SPLIT_KEYS.items():
        entries = document.get(key) or []
        for raw_path in map(str, entries if isinstance(entries, list) else [entries]):
            if path := _resolve_path(file.parent, str(document.get("path") or ""), raw_path):
                source = _build_source(path, file)
                if source not in sources.get("train", ()):  # `val: images/train` means no val split
                    sources.setdefault(split, []).append(source)
            # Roboflow names all three splits, even where it exports fewer.
            elif not (
                split == "test" or "roboflow" in document or _ROBOFLOW_PATH_PATTERN.match(raw_path)
            ):
                raise UserError(
                    f"{file} has {key}: {raw_path}, which does not exist. Fix the path."
                )
    if not sources:
        raise UserError(f"{file} lists no existing image directory. Add train: images/train.")
    return sources


def find_label_directory(image_dir: Path) -> Path:
    """Replace the last `images` in the path with `labels`. Without one, return `image_dir`."""
    for parent in (image_dir, *image_dir.parents):
        if parent.name.lower() == "images" and (label_dir := parent.with_name("labels")).is_dir():
            return label_dir / image_dir.relative_to(parent)
    return image_dir


def has_yolo_files(directory: Path) -> bool:
    """Return True if a text file starts with a class and coordinates, or if all are blank."""
    texts = _list_label_files(directory)
    non_blank = list(islice(filter(bytes.strip, map(peek_file, texts)), 20))
    return any(map(_LABEL_LINE_PATTERN.match, non_blank)) if non_blank else bool(texts)


def _build_source(path: Path, file: Path) -> SplitSource:
    """`path` is an image list, an image directory, or a directory with `images` and `labels`."""
    if path.is_file():
        return SplitSource(
            file.parent if path.is_relative_to(file.parent) else path.parent, file, path
        )
    has_both = (path / "images").is_dir() and (path / "labels").is_dir()
    return SplitSource(path / "images" if has_both else path, file)


def _resolve_path(directory: Path, base_path: str, raw_path: str) -> Path | None:
    """Resolve a data.yaml path. It is often from another machine, so try `directory` first."""
    parts = split_path(raw_path)
    if raw_path[1:2] != ":" and not raw_path.startswith(("/", "\\")):
        min_parts, parts = len(parts), split_path(base_path) + parts
    else:
        min_parts = 1
    suffix_paths = [directory.joinpath(*parts[start:]) for start in range(max(1, len(parts)))]
    local_paths = suffix_paths[: len(parts) - min_parts + 1]
    literal_path = Path(os.path.normpath(directory / base_path / raw_path.replace("\\", "/")))
    # Leading components may be dropped, but the last one alone could match another split.
    return next(
        (path for path in (*local_paths, literal_path, *suffix_paths[:-1]) if path.exists()), None
    )


def _read_yaml(file: Path) -> dict[str, Any]:
    try:
        # BaseLoader keeps scalars as strings, so class names such as `no` or `01` are preserved.
        document = yaml.load(read_bytes(file), yaml.BaseLoader)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{file} is not valid YAML in UTF-8 ({cause}). Fix it.") from error
    if not isinstance(document, dict):
        raise UserError(f"{file} is not a data.yaml: it needs the keys train, val and names.")
    # CVAT preserves the case of subset names, as in `Validation: Validation.txt`.
    return {key.lower(): value for key, value in document.items() if value not in ("", "null", "~")}


def _list_label_files(directory: Path) -> list[Path]:
    return [
        path for path in find_files_by_suffix(directory, ".txt") if path.name != CLASS_NAMES_FILE
    ]


def _parse_label_file(
    file: Path, image_path: Path, names: tuple[str, ...], problems: list[str]
) -> YOLOAnnotation:
    classes, shapes = list[ClassName](), []
    for line_number, line in read_lines(file):
        with collect_entry_errors(problems, file, f"line {line_number}"):
            index, *coordinates = map(float, line.split())
            if len(coordinates) == 4:
                raise AnnotationError(BOX_ONLY_MESSAGE)
            if max(coordinates) > 2:
                raise AnnotationError("its points are in pixels. Normalize them by the image size")
            points = parse_points(coordinates, (1, 1))
            if len(points) < 3:
                raise AnnotationError("it has fewer than three points. Redraw it")
            if index % 1 or not 0 <= index < (len(names) or 10_000):
                raise AnnotationError(
                    f"there is no class {index:g}. Fix the index or the class list"
                )
            classes.append(names[int(index)] if names else int(index))
            shapes.append(points.astype(np.float32))
    return YOLOAnnotation(file, image_path, None, tuple(classes), tuple(shapes))


def _find_class_names(label_dir: Path) -> tuple[str, ...]:
    for directory in (label_dir, *label_dir.parents[:2]):
        if (directory / CLASS_NAMES_FILE).is_file():
            return tuple(name for _, name in read_lines(directory / CLASS_NAMES_FILE))
        if len(yaml_files := find_yaml_files(directory)) == 1:
            return read_class_names(yaml_files[0])
    return ()
