"""The output kinds of `predict`, and how a prediction is encoded as each.

For COCO output, each image's regions are first written to a hidden fragment file, so that an
interrupted run can resume. The fragments are then merged as a stream.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fineseg.checkpoint.metadata import ModelMetadata
from fineseg.errors import UserError
from fineseg.inference import FORMAT_SUFFIXES, OUTPUT_KINDS
from fineseg.inference.predictor import Prediction, require_binary_model
from fineseg.io.image import encode_image, encode_png
from fineseg.io.output_writer import OutputWriter
from fineseg.ops.masks import check_threshold
from fineseg.visualization.matting import Background, parse_background
from fineseg.visualization.overlay import get_class_colors
from fineseg.visualization.regions import Region

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv"),
    *(".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".ogv", ".mxf", ".dv", ".y4m"),
    *(".h264", ".h265", ".hevc", ".mjpeg", ".mjpg"),
}

COCO_FILE = "annotations.json"
COCO_FRAGMENT_DIRECTORY = ".fineseg-regions"

FRAME_DIRECTORY_SUFFIX = ".frames"


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def list_target_files(target: Path) -> list[Path]:
    """Return the files that writing `target` replaces: itself, or the numbered frames in it."""
    if target.suffix != FRAME_DIRECTORY_SUFFIX:
        return [target]
    return sorted(
        path for path in target.glob("*") if re.fullmatch(r"\d{6,}\.(png|webp)", path.name)
    )


def get_coco_fragment_path(directory: Path, name: Path) -> Path:
    return directory / COCO_FRAGMENT_DIRECTORY / f"{name}.jsonl"


def encode_coco_fragment(regions: Iterable[Region], size: Sequence[int]) -> bytes:
    """Encode JSON lines: one for the image size, and then one per region."""
    lines = [
        {"height": size[0], "width": size[1]},
        *(_build_coco_annotation(region, size) for region in regions),
    ]
    return "\n".join(map(_dump_compact_json, lines)).encode()


def merge_coco_fragments(
    fragments: Mapping[Path, Path], classes: Mapping[int, str]
) -> Iterator[str]:
    """Yield the COCO file's text in chunks. `fragments` maps image names to fragment paths."""
    id_offset = int(0 in classes)  # CVAT treats category 0 as "no label"
    categories = [
        {"id": class_id + id_offset, "name": name, "supercategory": ""}
        for class_id, name in classes.items()
    ]
    header = {"info": {"description": "Predicted by fineseg"}, "licenses": []}
    yield _dump_compact_json({**header, "categories": categories})[:-1] + ',\n"annotations":['
    images, count = [], 0
    for image_id, (name, fragment_path) in enumerate(fragments.items(), 1):
        size, *annotations = map(json.loads, fragment_path.read_bytes().splitlines())
        images.append({"id": image_id, "file_name": name.as_posix(), **size})
        for annotation in annotations:
            count += 1
            annotation["category_id"] += id_offset
            yield ",\n" if count > 1 else "\n"
            yield _dump_compact_json({"id": count, "image_id": image_id, **annotation})
    yield f'],\n"images":{_dump_compact_json(images)}}}\n'


@dataclass(frozen=True)
class OutputSpec:
    """An output kind, and the options that apply to it."""

    kind: str
    directory: Path
    format: str = "png"
    background: Background | None = None
    crop: bool = False
    threshold: float | None = None

    @property
    def suffix(self) -> str:
        return FORMAT_SUFFIXES[self.format]

    @property
    def is_opaque_image(self) -> bool:
        """True if the output can be a video. Other outputs need a lossless file per frame."""
        return self.kind == "overlay" or self.background is not None

    @property
    def cache_key_fields(self) -> tuple[object, ...]:
        """The values that the output depends on, other than the model and the input."""
        background = self.background and self.background.cache_key
        return self.kind, self.format, background, self.crop, self.threshold

    def get_output_path(self, name: Path) -> Path:
        if self.kind == "coco":
            return get_coco_fragment_path(self.directory, name)
        if is_video(name):
            return self.directory / name.with_suffix(
                ".mp4" if self.is_opaque_image else FRAME_DIRECTORY_SUFFIX
            )
        return self.directory / name.with_suffix(self.suffix)

    def get_unsupported_reason(self, source: Path) -> str | None:
        """Return an error message if this output cannot be produced from `source`."""
        if is_video(source) and self.kind == "coco":
            return f"{source} is a video, but --save coco requires images. Extract its frames."
        if is_video(source) and self.crop and self.is_opaque_image:
            return f"{source} is saved as a video, which has a fixed frame size. Omit --crop."
        return None

    def check_model(self, metadata: ModelMetadata) -> None:
        if self.kind in ("soft", "cutout"):
            hint = "Use --save mask or --save overlay, or --save coco for its regions."
            require_binary_model(metadata, f"--save {self.kind}", hint)
        if self.threshold is not None:
            require_binary_model(metadata, "--threshold", "Omit it.")
        if len(metadata.classes) > 256 and self.kind != "coco":
            raise UserError(f"--save {self.kind} supports at most 256 classes. Use --save coco.")

    def render_image(self, prediction: Prediction) -> np.ndarray:
        if self.kind == "overlay":
            return prediction.overlay()
        return prediction.cutout(self.background, self.crop, self.threshold)

    def encode(self, prediction: Prediction) -> bytes:
        metadata = prediction.description
        if self.kind == "coco":
            return encode_coco_fragment(prediction.regions(self.threshold), prediction.map.shape)
        if self.kind == "soft":
            return encode_png(prediction.map)
        if self.kind == "mask":
            palette = None if metadata.is_binary else get_class_colors(metadata)
            return encode_png(prediction.mask(self.threshold), palette)
        return encode_image(
            self.render_image(prediction), self.format, prediction.image.icc_profile
        )


def build_output_specs(
    kinds: Iterable[str],
    output_dir: Path,
    format: str = "png",
    background: str | None = None,
    crop: bool = False,
    threshold: float | None = None,
) -> list[OutputSpec]:
    """Build one spec per kind. Raises `UserError` for an option that applies to none of them."""
    kinds = list(dict.fromkeys(kinds))
    for value, choices in [(format, FORMAT_SUFFIXES), *((kind, OUTPUT_KINDS) for kind in kinds)]:
        if value not in choices:
            raise UserError(f"Cannot save as {value!r}. Choose from: {', '.join(choices)}.")
    if threshold is not None:
        check_threshold(threshold)
    image_kinds = ["cutout", "overlay"]
    threshold_kinds = ["mask", "coco", "cutout"] if crop else ["mask", "coco"]
    for option, is_given, applicable_kinds in (
        ("--background", bool(background), ["cutout"]),
        ("--crop", crop, ["cutout"]),
        ("--format", format != "png", image_kinds),
        ("--threshold", threshold is not None, threshold_kinds),
    ):
        if is_given and not set(applicable_kinds) & set(kinds):
            raise UserError(
                f"{option} has no effect on --save {', '.join(kinds)}. Omit it, or add "
                f"{' or '.join(f'--save {kind}' for kind in applicable_kinds)}."
            )
    if format == "jpeg":  # JPEG has no alpha channel
        background = background or "white"
    return [
        OutputSpec(
            kind,
            output_dir / kind if len(kinds) > 1 and kind != "coco" else output_dir,
            format if kind in image_kinds else "png",
            parse_background(background) if background and kind == "cutout" else None,
            crop and kind == "cutout",
            threshold if kind in threshold_kinds else None,
        )
        for kind in kinds
    ]


@dataclass(frozen=True)
class OutputTarget:
    output: OutputSpec
    path: Path
    cache_key: str  # a hash of the model, the options and the input's content
    writer: OutputWriter

    def is_up_to_date(self) -> bool:
        return self.writer.is_up_to_date(self.path, self.cache_key)

    def open_output(self) -> AbstractContextManager[Path]:
        return self.writer.open_output(self.path, self.cache_key)

    def save(self, prediction: Prediction) -> None:
        self.writer.write_bytes(self.path, self.output.encode(prediction), self.cache_key)

    def get_frame_target(self, index: int) -> OutputTarget:
        """Return the target of frame `index` in this frame directory."""
        return replace(self, path=self.path / f"{index:06}{self.output.suffix}")


def build_file_spec(
    path: Path,
    metadata: ModelMetadata,
    kind: str | None,
    background: str | None,
    crop: bool,
    threshold: float | None,
) -> OutputSpec:
    """Build the spec for the arguments of `Prediction.save`. The suffix selects the format."""
    formats = {suffix: name for name, suffix in FORMAT_SUFFIXES.items()} | {".jpeg": "jpeg"}
    if not (format := formats.get(path.suffix.lower())):
        raise UserError(f"Cannot save {path}: its suffix must be one of {', '.join(formats)}.")
    if kind == "coco":
        raise UserError('kind="coco" describes a set of images. Use predict_files(save="coco").')
    if kind is None:
        kind = "cutout" if metadata.is_binary or background or crop else "overlay"
    (output,) = build_output_specs([kind], path.parent, format, background, crop, threshold)
    output.check_model(metadata)
    return output


@dataclass
class PredictFilesResult:
    """The result of `predict_files`.

    Attributes:
        written: The output files, and directories of frames, that this call wrote.
        skipped: The outputs that an earlier call finished with the same model, options and input.
        notes: Messages about skipped files and pages, which are not errors.
        problems: A message for each input that failed.
    """

    written: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(items)} {name}" for name, items in vars(self).items())
        return f"<PredictFilesResult: {counts}>"


def _build_coco_annotation(region: Region, size: Sequence[int]) -> dict[str, Any]:
    segmentation: Any = [region.outline.ravel().tolist()]
    if region.holes:  # COCO polygons cannot have holes
        segmentation = {"size": list(size), "counts": _encode_run_lengths(region, size)}
    return {
        "category_id": region.class_id,
        "segmentation": segmentation,
        "area": region.area,
        "bbox": region.box,
        "iscrowd": 0,
        **({} if region.confidence is None else {"score": round(region.confidence, 4)}),
    }


def _encode_run_lengths(region: Region, size: Sequence[int]) -> list[int]:
    """Return column-major run lengths, background first. Only the bounding box is scanned."""
    columns, rows = np.nonzero(np.diff(region.pixels.T, prepend=False, append=False))
    left, top = region.box[:2]
    transitions, counts = np.unique((columns + left) * size[0] + rows + top, return_counts=True)
    # Duplicate positions are a run that continues from one column into the next.
    runs = np.diff(transitions[counts == 1], prepend=0, append=size[0] * size[1]).tolist()
    return runs if runs[-1] else runs[:-1]


def _dump_compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
