"""Reader for COCO JSON, as written by COCO, CVAT, Roboflow and `fineseg predict`."""

import re
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from fineseg.data.formats.base import (
    BOX_ONLY_MESSAGE,
    AnnotationError,
    AnnotationSet,
    ClassList,
    ImageResolver,
    SplitSource,
    collect_entry_errors,
    glob_files,
    has_json_key,
    normalize_class_name,
    peek_file,
    read_json,
)
from fineseg.data.formats.rle import RLEAnnotation, encode_rle
from fineseg.data.pairing import Sample
from fineseg.errors import UserError
from fineseg.io.decoding import check_image_size

NAME = "COCO"
REQUIRED_KEY_PATTERNS = ("images|annotations", "categories|category_id")
_SEGMENTATION_PATTERN = re.compile(rb'"segmentation"\s*:\s*(\{|\[\s*[^]\s])')
OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "image_info_", "panoptic_")
TAG_FILE_PREFIX = "labels_"  # used by CVAT for image tags, but by makesense.ai for polygons
# Files with these names are always parsed, so that a corrupt one is reported and not skipped.
_STANDARD_NAME_PATTERN = re.compile(r"^instances_|\.coco\.json$")
MAX_JSON_FILES = 50  # more than this implies one file per image, as in LabelMe


def detect(source: SplitSource) -> bool:
    return source.annotation_path.suffix.lower() == ".json" and source.annotation_path.is_file()


def read(source: SplitSource) -> AnnotationSet:
    file, stat = source.annotation_path, source.annotation_path.stat()
    images, names, problems = _parse_file(file, stat.st_size, stat.st_ctime_ns)
    annotations = AnnotationSet([], ClassList(names), list(problems))
    resolver = ImageResolver(source.image_dir)
    for image_id, image in images.items():
        with collect_entry_errors(annotations.problems, file, f"image {image_id}"):
            image_path = resolver.resolve(image.file_name)
            mask = RLEAnnotation(
                file, image_path, image.size, tuple(image.names), tuple(image.shapes)
            )
            annotations.samples.append(Sample(image_path, mask))
    return annotations


def find_coco_files(directory: Path) -> list[Path]:
    return [
        path
        for path in glob_files(directory, "*.[jJ][sS][oO][nN]")[:MAX_JSON_FILES]
        if not path.name.startswith(OTHER_TASK_PREFIXES)
        and (not path.name.startswith(TAG_FILE_PREFIX) or has_segmentations(path))
        and (
            _STANDARD_NAME_PATTERN.search(path.name)
            or all(has_json_key(path, keys) for keys in REQUIRED_KEY_PATTERNS)
        )
    ]


def has_segmentations(file: Path) -> bool:
    """Return True if a non-empty "segmentation" value occurs near either end of `file`."""
    return bool(_SEGMENTATION_PATTERN.search(peek_file(file)))


class _ImageRecord(NamedTuple):
    file_name: str
    size: tuple[int, int]
    names: list[str]
    shapes: list[bytes]


@lru_cache(maxsize=3)  # a run reads each split's file for the scan, and again for each dataset
def _parse_file(
    file: Path, *version: int
) -> tuple[dict[str, _ImageRecord], tuple[str, ...], list[str]]:
    document, problems = read_json(file), list[str]()
    sections = document if isinstance(document, dict) else {}
    image_entries, categories, annotations = (
        sections.get(key) or [] for key in ("images", "categories", "annotations")
    )
    if not image_entries or not all(
        isinstance(part, list) for part in (image_entries, categories, annotations)
    ):
        raise UserError(
            f"{file} is not a COCO file, which lists images, categories and annotations. "
            "Export the dataset as COCO, or pass a directory to --masks."
        )
    names, supercategory_ids = _parse_categories(categories, file, problems)
    images = _parse_images(image_entries, file, problems)
    if problems:
        return {}, (), problems
    for index, annotation in enumerate(annotations):
        with collect_entry_errors(
            problems, file, _format_location("annotation", annotation, index)
        ):
            image = _lookup_by_id(images, "image", annotation)
            name = _lookup_by_id(names, "category", annotation)
            image.shapes.append(encode_rle(annotation.get("segmentation"), image.size))
            image.names.append(name)
    if problems and sum(BOX_ONLY_MESSAGE in problem for problem in problems) == len(annotations):
        raise UserError(f"{file} has only boxes, no polygons. Export it in a segmentation format.")
    # Roboflow adds the project as a supercategory, often with the name of a real category.
    used_names = {name for image in images.values() for name in image.names}
    classes = [
        name for key, name in names.items() if key not in supercategory_ids or name in used_names
    ]
    return images, tuple(dict.fromkeys(classes)), problems


def _parse_categories(categories: list, file: Path, problems: list[str]) -> tuple[dict, set]:
    """Return the class names sorted by id, and the ids that are only supercategories."""
    names: dict[str, str] = {}
    children = defaultdict(set)
    for index, category in enumerate(categories):
        with collect_entry_errors(problems, file, _format_location("category", category, index)):
            key, name = _normalize_id(category["id"]), normalize_class_name(category["name"])
            if names.setdefault(key, name) != name:
                raise AnnotationError("it has a duplicate category id. Make the ids unique")
            children[category.get("supercategory")].add(key)
    supercategory_ids = {
        key for key, name in names.items() if key == "0" and children[name] - {key}
    }
    order = sorted(names, key=lambda key: (key in supercategory_ids, len(key), key))
    return {key: names[key] for key in order}, supercategory_ids


def _parse_images(image_entries: list, file: Path, problems: list[str]) -> dict[str, _ImageRecord]:
    images: dict[str, _ImageRecord] = {}
    for index, image in enumerate(image_entries):
        with collect_entry_errors(problems, file, _format_location("image", image, index)):
            height, width = int(image["height"] or 0), int(image["width"] or 0)
            check_image_size(width, height, f"{image['file_name']}, according to {file},")
            if min(height, width) < 1:
                raise AnnotationError("it has no size. Add its width and height, or remove it")
            if _normalize_id(image["id"]) in images:
                raise AnnotationError("it has a duplicate image id. Make the ids unique")
            images[_normalize_id(image["id"])] = _ImageRecord(
                image["file_name"], (height, width), [], []
            )
    return images


def _lookup_by_id(entries: dict[str, Any], kind: str, annotation: dict) -> Any:
    if (key := _normalize_id(annotation[f"{kind}_id"])) not in entries:
        raise AnnotationError(
            f"the file lists no {kind} with the id {key}. Add it, or export again"
        )
    return entries[key]


def _normalize_id(value: object) -> str:
    """Map the equivalent ids 7, 7.0 and "7" to one string."""
    return str(value).removesuffix(".0")


def _format_location(kind: str, item: object, index: int) -> str:
    has_id = isinstance(item, dict) and "id" in item
    return f"{kind} {item['id']}" if has_id else f"{kind} number {index + 1}"  # type: ignore[index]
