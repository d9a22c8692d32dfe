"""Reader for LabelMe: one JSON file per image."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from fineseg.data.formats.base import (
    AnnotationError,
    AnnotationSet,
    ClassList,
    ImageResolver,
    ShapeAnnotation,
    SplitSource,
    collect_entry_errors,
    find_files_by_suffix,
    has_json_key,
    normalize_class_name,
    parse_points,
    read_json,
)
from fineseg.data.pairing import Sample
from fineseg.errors import UserError
from fineseg.io.decoding import open_image_file, read_image_size, to_array

NAME = "LabelMe"
LINE_WIDTH, POINT_RADIUS = 10, 5  # in pixels, as LabelMe's own export draws them
POINT_COUNT_RANGES = {
    "polygon": (3, math.inf),
    "oriented_rectangle": (4, 4),
    "rotation": (4, 4),  # X-AnyLabeling's name for it
    "rectangle": (2, 2),
    "circle": (2, 2),
    "line": (2, 2),
    "linestrip": (2, math.inf),
    "point": (1, 1),
    "mask": (2, 2),
}
KEY_PATTERN = "shapes|imagePath"


class _Shape(NamedTuple):
    kind: str
    points: np.ndarray
    mask: bytes  # for kind "mask": a PNG that covers the box between the two points


@dataclass(frozen=True, eq=False)
class LabelMeAnnotation(ShapeAnnotation):
    """Rasterized as in LabelMe: with Pillow, in file order, so later shapes cover earlier ones."""

    shapes: tuple[_Shape, ...]

    def rasterize(self, values: Sequence[int]) -> np.ndarray:
        canvas = Image.new("L", self.size[::-1])
        draw = ImageDraw.Draw(canvas)
        for (kind, points, mask), value in zip(self.shapes, values, strict=True):
            if kind == "mask":
                canvas.paste(value, tuple(points[0].astype(int).tolist()), _decode_mask(mask, self))
            elif kind == "rectangle":
                draw.rectangle(np.sort(points, axis=0).ravel().tolist(), value)
            elif kind in ("circle", "point"):
                radius = math.dist(*points) if kind == "circle" else POINT_RADIUS
                draw.ellipse([*points[0] - radius, *points[0] + radius], value)
            elif kind in ("line", "linestrip"):
                draw.line(points.ravel().tolist(), value, LINE_WIDTH)
            else:
                draw.polygon(points.ravel().tolist(), value)
        return to_array(canvas)


def detect(source: SplitSource) -> bool:
    json_files = islice(source.annotation_path.rglob("[!.]*.json"), 20)
    return any(path.is_file() and has_json_key(path, KEY_PATTERN) for path in json_files)


def read(source: SplitSource) -> AnnotationSet:
    """Skip images without a JSON file as unlabeled. A file without shapes is all background."""
    annotations, resolver = AnnotationSet(), ImageResolver(source.image_dir)
    images_by_stem = {path.with_suffix(""): path for path in resolver.paths}
    for file in find_files_by_suffix(source.annotation_path, ".json"):
        same_stem_image = images_by_stem.get(
            source.image_dir / file.relative_to(source.annotation_path).with_suffix("")
        )
        if not same_stem_image and not has_json_key(file, KEY_PATTERN):
            continue
        try:
            with collect_entry_errors(annotations.problems, file, "top level"):
                document = read_json(file)
                image_path = _resolve_image_path(
                    file, document["imagePath"] or "", resolver, same_stem_image
                )
                mask = _parse_annotation(file, image_path, document, annotations.problems)
                annotations.samples.append(Sample(image_path, mask))
        except UserError as error:
            annotations.problems.append(str(error))
    annotations.classes = ClassList(
        tuple(sorted({name for mask in annotations.shape_annotations for name in mask.names}))
    )
    annotations.unlabeled_count = len(resolver.get_unresolved())
    return annotations


def _resolve_image_path(
    file: Path, raw_path: str, resolver: ImageResolver, same_stem_image: Path | None
) -> Path:
    """Tolerate a stale `imagePath`: LabelMe pairs an image with the JSON file of the same stem."""
    if not same_stem_image:
        return resolver.resolve(raw_path, file.parent)
    path = PureWindowsPath(raw_path)
    candidates = file.parent / path.as_posix(), same_stem_image.parent / path.name
    image_path = next(filter(Path.is_file, candidates), same_stem_image)
    if image_path.stem != same_stem_image.stem:
        raise AnnotationError(
            f"it is named after {same_stem_image.name}, but its imagePath is {raw_path}. Fix one"
        )
    return resolver.resolve(str(image_path))


def _parse_annotation(
    file: Path, image_path: Path, document: dict, problems: list[str]
) -> LabelMeAnnotation:
    height, width = document.get("imageHeight"), document.get("imageWidth")  # old files lack them
    size = (int(height), int(width)) if height and width else read_image_size(image_path)
    names, shapes = [], []
    for number, shape in enumerate(document["shapes"], 1):
        with collect_entry_errors(problems, file, f"shape {number}"):
            name, parsed = normalize_class_name(shape["label"]), _parse_shape(shape, size)
            names.append(name)
            shapes.append(parsed)
    return LabelMeAnnotation(file, image_path, size, tuple(names), tuple(shapes))


def _parse_shape(shape: dict, size: tuple[int, int]) -> _Shape:
    kind, points = shape.get("shape_type") or "polygon", parse_points(shape["points"], size)
    if kind not in POINT_COUNT_RANGES:
        raise AnnotationError(
            f"its type {kind} is not one of {', '.join(POINT_COUNT_RANGES)}. Redraw it"
        )
    if kind == "rectangle" and len(points) == 4:  # X-AnyLabeling stores all four corners
        points = np.stack([points.min(axis=0), points.max(axis=0)])
    min_points, max_points = POINT_COUNT_RANGES[kind]
    if not min_points <= len(points) <= max_points:
        raise AnnotationError(f"a {kind} cannot have {len(points)} points. Redraw it")
    return _Shape(kind, points, base64.b64decode(shape["mask"]) if kind == "mask" else b"")


def _decode_mask(mask: bytes, annotation: ShapeAnnotation) -> Image.Image:
    with open_image_file(f"A mask in {annotation.file}", mask) as image:
        return Image.fromarray(np.atleast_3d(np.asarray(image))[..., 0] > 0)
