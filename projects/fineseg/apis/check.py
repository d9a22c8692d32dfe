"""`check_dataset`: dataset validation and statistics, for `fineseg check`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from fineseg.data.layout import sample_evenly
from fineseg.data.pairing import DataOptions, Sample, format_relative_path
from fineseg.data.scan import DatasetScan, scan_dataset
from fineseg.data.splits import find_duplicates
from fineseg.errors import UserError
from fineseg.io.files import StrPath, get_cache_dir
from fineseg.io.image import DecodedImage, read_image
from fineseg.io.output_writer import OutputWriter
from fineseg.utils.concurrency import get_cpu_count, map_in_threads
from fineseg.visualization.overlay import (
    render_binary_overlay,
    render_contact_sheet,
    render_multiclass_overlay,
)

DEFAULT_SHEET = "fineseg-check.png"
FORMAT_VERSION = 1
PREVIEW_SAMPLE_COUNT, PREVIEW_CELL_SIZE = 8, 480


@dataclass(frozen=True)
class SplitStats:
    """The readable images of one split, and the pixel counts of their masks."""

    images: list[Path] = field(repr=False)
    pixel_counts: list[int]  # by class index
    ignored_pixel_count: int


@dataclass(frozen=True, repr=False)
class CheckResult:
    """The result of `check_dataset`. The dataset is valid for training if `problems` is empty."""

    problems: list[str]
    summary: str  # the layout, the label schema and any warnings
    classes: list[str]
    is_binary: bool
    value_range: Sequence[float] | None  # of high-bit-depth images
    splits: dict[str, SplitStats]  # "train" and "val"
    sheet: Path | None  # None if no sample is readable

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={len(split.images)}" for name, split in self.splits.items())
        return f"CheckResult({sizes}, classes={len(self.classes)}, problems={len(self.problems)})"

    def to_json(self) -> str:
        splits = {
            name: {
                "pairs": len(split.images),
                "pixels": split.pixel_counts,
                "ignored_pixels": split.ignored_pixel_count,
            }
            for name, split in self.splits.items()
        }
        document = {
            "format_version": FORMAT_VERSION,
            "foreground": self.is_binary,
            "classes": self.classes,
            "value_range": self.value_range,
            "splits": splits,
            "problems": self.problems,
        }
        return json.dumps(document, indent=2) + "\n"


def check_dataset(
    data: StrPath,
    *,
    classes: Sequence[str] | str = (),
    ignore: Sequence[int] = (),
    photos: StrPath | None = None,
    masks: StrPath | None = None,
    val_photos: StrPath | None = None,
    val_masks: StrPath | None = None,
    value_range: Sequence[float] | None = None,
    sheet: StrPath | None = None,
    json: StrPath | None = None,
    overwrite: bool = False,
) -> CheckResult:
    """Decode every image and mask of a dataset, split it as training would, and preview it.

    Args:
        data: The dataset's root directory. Nothing is written into it.
        classes: Class names by index, each as `name` or `name=#rrggbb`. A single name selects
            binary segmentation. By default, they are inferred from the masks.
        ignore: Class indices to treat as unlabeled, like 255.
        photos: The image directory, relative to `data` or absolute. By default, it is detected.
        masks: The mask directory, COCO file or YOLO `data.yaml`, likewise.
        val_photos: Like `photos`, for the val split.
        val_masks: Like `masks`, for the val split.
        value_range: The intensities of black and white in high-bit-depth images.
        sheet: The contact sheet's PNG path, outside `data`. By default, `fineseg-check.png` in the
            working directory, or in the cache directory if that would be inside `data`.
        json: A path at which to write the classes, pixel counts and problems.
        overwrite: Whether to replace output files that fineseg did not write.

    Returns:
        The statistics. An invalid sample is listed in `problems`, and raises no error.

    Raises:
        UserError: If the layout or the label schema is ambiguous, or an output path is not allowed.
    """
    writer, sheet_path = OutputWriter(overwrite), _resolve_sheet_path(sheet, Path(data))
    writer.check([sheet_path, json])
    options = DataOptions.from_arguments(
        classes, ignore, photos, masks, val_photos, val_masks, value_range
    )
    scan = scan_dataset(data, options, decode_images=True).assign_splits()
    if json:
        writer.check_replaceable(
            [json], inputs=(path for sample in scan.sample_infos for path in sample)
        )
    infos = scan.sample_infos
    train_fingerprints, val_fingerprints = (
        [fingerprint for sample in samples if (fingerprint := infos[sample].fingerprint)]
        for samples in (scan.train, scan.val)
    )
    result = CheckResult(
        problems=[
            *scan.problems,
            *scan.find_split_problems(),
            *find_duplicates(train_fingerprints, val_fingerprints),
        ],
        summary=scan.summary,
        classes=list(scan.label_schema.classes),
        is_binary=scan.label_schema.is_binary,
        value_range=scan.value_range,
        splits={"train": _compute_stats(scan, scan.train), "val": _compute_stats(scan, scan.val)},
        sheet=sheet_path if scan.sample_infos else None,
    )
    if result.sheet:
        writer.write_png(result.sheet, _render_preview(scan))
    if json:
        writer.write_text(json, result.to_json())
    return result


def _compute_stats(scan: DatasetScan, samples: Sequence[Sample]) -> SplitStats:
    *pixel_counts, ignored_pixel_count = scan.count_class_pixels(samples).tolist()
    return SplitStats([sample.image_path for sample in samples], pixel_counts, ignored_pixel_count)


def _resolve_sheet_path(requested: StrPath | None, data_root: Path) -> Path:
    sheet = Path(requested or DEFAULT_SHEET)
    if sheet.suffix.lower() != ".png":
        raise UserError(f"The contact sheet {sheet} is a PNG file. End its name with .png.")
    if not sheet.resolve().is_relative_to(data_root.resolve()):
        return sheet
    if requested:
        raise UserError(
            f"{sheet} is inside {data_root}, which fineseg never writes to. Choose another --sheet."
        )
    return get_cache_dir() / DEFAULT_SHEET


def _render_preview(scan: DatasetScan) -> np.ndarray:
    samples = sample_evenly(list(scan.sample_infos), PREVIEW_SAMPLE_COUNT)
    rows = list(map_in_threads(partial(_render_preview_row, scan), samples, get_cpu_count()))
    captions = [format_relative_path(sample.image_path, scan.splits.root) for sample in samples]
    return render_contact_sheet(rows, ("image", "mask", "overlay"), captions, PREVIEW_CELL_SIZE)


def _render_preview_row(scan: DatasetScan, sample: Sample) -> list[np.ndarray]:
    label_schema = scan.label_schema
    original = Image.fromarray(read_image(sample.image_path, value_range=scan.value_range))
    scale = PREVIEW_CELL_SIZE / max(original.size)
    size = max(1, round(original.width * scale)), max(1, round(original.height * scale))
    image = DecodedImage(np.array(original.resize(size, reducing_gap=2)))
    label_map = label_schema.read(sample.mask)
    if label_schema.is_binary:  # averaged, so that thin lines stay visible
        soft_mask = np.array(
            Image.fromarray(label_map * np.uint8(255)).resize(size, Image.Resampling.BOX)
        )
        return [image.rgb, soft_mask, render_binary_overlay(image, soft_mask)]
    class_indices = np.array(Image.fromarray(label_map).resize(size, Image.Resampling.NEAREST))
    colors = np.zeros((256, 3), np.uint8)
    colors[: label_schema.num_classes] = label_schema.palette
    overlay = render_multiclass_overlay(
        image, class_indices, label_schema.classes, label_schema.palette
    )
    return [image.rgb, colors[class_indices], overlay]
