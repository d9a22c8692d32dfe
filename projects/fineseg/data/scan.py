"""A single pass over a dataset that infers its label schema and collects statistics and errors."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fineseg.data.formats.base import ShapeAnnotation
from fineseg.data.label_inference import (
    MaskStats,
    collect_mask_stats,
    compute_mask_stats,
    get_inverted_mask_warnings,
    infer_label_schema,
)
from fineseg.data.label_schema import LabelSchema, align_label_schema, format_out_of_range_error
from fineseg.data.layout import DatasetSplits, find_splits, sample_evenly
from fineseg.data.pairing import DataOptions, Sample
from fineseg.data.splits import (
    ImageFingerprint,
    SplitManifest,
    compute_fingerprint,
    compute_image_digest,
    pack_digests,
)
from fineseg.errors import UserError, format_bullets
from fineseg.io.decoding import ImageHeader, read_header
from fineseg.io.files import StrPath
from fineseg.io.image import (
    ValueRange,
    estimate_value_range,
    read_image,
    sample_image_values,
    validate_value_range,
)
from fineseg.io.mask import IGNORE_INDEX, MaskSource, load_mask
from fineseg.utils.concurrency import get_cpu_count, map_in_threads
from fineseg.utils.progress import track_progress

RANGE_SAMPLE_COUNT = 100  # images from which the value range is estimated
PROBE_MASK_COUNT = 16  # masks from which a provisional label schema is inferred

ImageHeaders = Mapping[Sample, ImageHeader | str]  # a str is the error message


@dataclass(frozen=True, eq=False)
class SampleInfo:
    problems: list[str]  # if non-empty, the other fields are unset
    digest: str = ""  # of the image file
    labels_checksum: int = 0
    size: tuple[int, ...] = ()
    # One count per class, followed by the count of ignored pixels.
    class_pixel_counts: np.ndarray = field(default_factory=lambda: np.zeros(0))
    border_foreground_fraction: float = 0  # of the outermost pixels
    fingerprint: ImageFingerprint | None = None  # only if the image was decoded


@dataclass(frozen=True, eq=False)
class DatasetScan:
    """The result of `scan_dataset`. `sample_infos` holds the scanned samples that are readable."""

    options: DataOptions
    splits: DatasetSplits  # as on disk
    label_schema: LabelSchema
    sample_infos: dict[Sample, SampleInfo]
    problems: list[str]
    value_range: Sequence[float] | None = None  # (black, white) of high-bit-depth images
    notes: Sequence[str] = ()  # messages about the images
    # Set by `assign_splits`.
    manifest: SplitManifest = field(default_factory=SplitManifest)
    train: Sequence[Sample] = ()
    val: Sequence[Sample] = ()

    def require_valid(self) -> DatasetScan:
        if self.problems:
            raise UserError(
                f"{self.splits.root} is not a valid dataset:{format_bullets(self.problems)}"
            )
        return self

    def assign_splits(self, previous: SplitManifest = SplitManifest()) -> DatasetScan:  # noqa: B008 (frozen)
        """Return a copy with a `manifest`, in which the images of `previous` keep their split."""
        class_ids = {
            sample: set(np.flatnonzero(info.class_pixel_counts[:-1]).tolist())
            for sample, info in self.sample_infos.items()
        }
        manifest = previous.assign_samples(self.splits, class_ids)
        train, val = (
            manifest.get_samples(self.splits, split, self.sample_infos)
            for split in ("train", "val")
        )
        return replace(self, manifest=manifest, train=train, val=val)

    @property
    def val_checksum(self) -> int:
        """A CRC of the val images and labels. Checkpoints store it with their best score."""
        infos = (self.sample_infos[sample] for sample in self.val)
        checksums = sorted((info.digest, info.labels_checksum) for info in infos)
        return zlib.crc32(repr(checksums).encode())

    def get_split_arguments(self, split: str) -> dict[str, Any]:
        """Return the `FolderDataset` arguments that select `split`. "test" means every sample."""
        if split == "test":
            scanned = self.sample_infos.keys()
            names = [
                name for name in ("train", "val", "test") if scanned & self.splits.get_samples(name)
            ]
            digests = pack_digests(info.digest for info in self.sample_infos.values())
            return {"split": names, "only": digests}
        if split == "val" and self.val == self.splits.val:  # so that testing hashes no image
            return {"split": [split]}
        return {"split": [split], "manifest": self.manifest.to_json()}

    def find_split_problems(self) -> list[str]:
        root = self.splits.root
        if not self.splits.train:
            return [f"{root} has no train split. Put the training data in a directory named train."]
        if not self.problems and not (self.train and self.val):
            return [f"{root} has too few images for a train and a val split. Add more."]
        return []

    @property
    def median_size(self) -> tuple[int, int]:
        """The median long side and the median short side, in pixels."""
        sizes = [sorted(info.size, reverse=True) for info in self.sample_infos.values()]
        long, short = np.median(sizes, 0).astype(int).tolist()
        return long, short

    def count_class_pixels(self, samples: Sequence[Sample]) -> np.ndarray:
        """Return the pixel count of each class in `samples`, followed by the ignored count."""
        counts = [self.sample_infos[sample].class_pixel_counts for sample in samples]
        return np.sum(counts or [np.zeros(self.label_schema.num_classes + 1, int)], axis=0)

    @property
    def summary(self) -> str:
        lines = [self.splits.summary, self.label_schema.summary]
        if not self.splits.val:
            lines[0] += f" {len(self.val)} are held out for validation."
        elif moved_count := len(({*self.val} ^ {*self.splits.val}) & self.sample_infos.keys()):
            lines[0] += f" {moved_count} that changed directories keep their previous split."
        return "\n".join(filter(None, [*lines, *self.notes, *self._get_warnings()]))

    def _get_warnings(self) -> list[str]:
        train, val = self.count_class_pixels(self.train), self.count_class_pixels(self.val)
        missing_classes = [
            name
            for index, name in enumerate(self.label_schema.classes)
            if train[index] and not val[index]
        ]
        warnings = []
        if missing_classes:
            warnings.append(
                f"Warning: no validation image contains {', '.join(missing_classes)}, so "
                "validation cannot score that. Add images that do."
            )
        infos = [
            info for sample, info in self.sample_infos.items() if isinstance(sample.mask, Path)
        ]
        if infos and self.label_schema.is_binary and not self.label_schema.is_color_coded:
            fractions = [
                (
                    info.class_pixel_counts[1] / info.class_pixel_counts.sum(),
                    info.border_foreground_fraction,
                )
                for info in infos
            ]
            area, border = np.mean(fractions, axis=0)
            warnings += get_inverted_mask_warnings(area, border, self.label_schema.classes)
        current = SplitManifest.from_samples(self.train, self.val)
        if leaked_count := len(current.train & current.val):
            warnings.append(
                f"Warning: data leakage: {leaked_count} images are in both the train and val "
                "splits. `fineseg check` lists them."
            )
        return warnings


def scan_dataset(
    root: StrPath,
    options: DataOptions = DataOptions(),  # noqa: B008 (frozen)
    schema: LabelSchema | None = None,
    decode_images: bool = False,
) -> DatasetScan:
    """Scan the train and val splits. Every mask is decoded, but images only if `decode_images`.

    If `schema` is given, the masks are validated against it instead of inferring a new one.
    """
    splits = find_splits(root, options)
    return scan_samples(splits, splits.train + splits.val, options, schema, decode_images)


def scan_samples(
    splits: DatasetSplits,
    samples: list[Sample],
    options: DataOptions,
    schema: LabelSchema | None = None,
    decode_images: bool = False,
) -> DatasetScan:
    headers, notes = read_headers(samples)
    value_range = validate_value_range(options.value_range) if options.value_range else None
    if schema is not None:
        schema = align_label_schema(schema.apply_options(options), splits.classes, samples)
    elif value_range is None:
        value_range = estimate_dataset_value_range(splits.train or samples, headers)
    if value_range and not options.value_range:
        low, high = value_range
        notes.append(
            f"High-bit-depth images are scaled from black at {low:g} to white at {high:g}."
        )
    schema, infos, label_problems = inspect_samples(
        headers, splits, options, schema, value_range, decode_images
    )
    problems = [
        *splits.problems,
        *(problem for info in infos.values() for problem in info.problems),
        *label_problems,
    ]
    readable = {sample: info for sample, info in infos.items() if not info.problems}
    return DatasetScan(
        options, splits, schema, readable, list(dict.fromkeys(problems)), value_range, notes
    )


def read_headers(samples: Sequence[Sample]) -> tuple[ImageHeaders, list[str]]:
    """Return the image headers, and a warning if any image has several pages or frames."""
    headers = {
        sample: _try_read_header(sample)
        for sample in track_progress(samples, "Opening", len(samples), "image")
    }
    multi_page_paths = [
        sample.image_path
        for sample, header in headers.items()
        if isinstance(header, ImageHeader) and header.page_count > 1
    ]
    if not multi_page_paths:
        return headers, []
    return headers, [
        f"Warning: only the first page or frame is read of {len(multi_page_paths)} files, "
        f"such as {multi_page_paths[0]}."
    ]


def estimate_dataset_value_range(
    samples: Sequence[Sample], headers: ImageHeaders
) -> tuple[float, float] | None:
    """Estimate the value range from the high-bit-depth images in `samples`, or else in `headers`.

    Return None if there are no such images.
    """
    high_bit_depth = [
        sample
        for sample, header in headers.items()
        if isinstance(header, ImageHeader) and header.may_be_high_bit_depth
    ]
    selected = sample_evenly(
        sorted(set(high_bit_depth) & set(samples)) or high_bit_depth, RANGE_SAMPLE_COUNT
    )
    results = map_in_threads(_try_sample_values, selected, get_cpu_count())
    pixel_values = [values for values in results if values is not None]
    return estimate_value_range(pixel_values) if pixel_values else None


def inspect_samples(
    headers: ImageHeaders,
    splits: DatasetSplits,
    options: DataOptions,
    schema: LabelSchema | None,
    value_range: ValueRange | None,
    decode_images: bool,
) -> tuple[LabelSchema, dict[Sample, SampleInfo], list[str]]:
    """Return the schema, each sample's info, and the problems found while inferring the schema.

    If `schema` is None, it is inferred from all the masks.
    """
    samples, problems = list(headers), list[str]()

    def map_samples[Result](function: Callable[[Sample], Result]) -> dict[Sample, Result]:
        results = map_in_threads(function, samples, get_cpu_count())
        return dict(
            zip(samples, track_progress(results, "Checking", len(samples), "pair"), strict=True)
        )

    def inspect(
        sample: Sample, mask: MaskSource | ShapeAnnotation, schema: LabelSchema
    ) -> SampleInfo:
        return inspect_sample(sample, mask, headers[sample], schema, value_range, decode_images)

    shapes = [sample.mask for sample in samples if isinstance(sample.mask, ShapeAnnotation)]
    if schema is None and len(shapes) == len(samples):
        schema, problems = infer_label_schema(shapes, splits.root, options, splits.classes)
        if splits.problems:  # unparsable annotations explain why no shape was found
            problems = []
    if schema is None:
        # A few masks almost always give the final schema, so each mask is decoded only once.
        probe_schema = None
        with suppress(UserError):
            probe_stats = collect_mask_stats(
                [Path(sample.mask) for sample in sample_evenly(samples, PROBE_MASK_COUNT)]
            )
            probe_schema, _ = infer_label_schema(probe_stats, splits.root, options, splits.classes)

        def collect_stats_and_inspect(sample: Sample) -> tuple[MaskStats, SampleInfo | None]:
            mask: MaskSource | ShapeAnnotation = sample.mask
            with suppress(UserError):
                mask = load_mask(mask)
            stats = compute_mask_stats(mask, Path(sample.mask))
            return stats, inspect(sample, mask, probe_schema) if probe_schema else None

        results = map_samples(collect_stats_and_inspect)
        mask_stats = [stats for stats, _ in results.values()]
        schema, problems = infer_label_schema(mask_stats, splits.root, options, splits.classes)
        if schema == probe_schema:
            return schema, {sample: info for sample, (_, info) in results.items() if info}, problems
    return schema, map_samples(lambda sample: inspect(sample, sample.mask, schema)), problems


def inspect_sample(
    sample: Sample,
    mask: MaskSource | ShapeAnnotation,
    header: ImageHeader | str,
    schema: LabelSchema,
    value_range: ValueRange | None,
    decode_images: bool,
) -> SampleInfo:
    problems, labels, rgb = [header] if isinstance(header, str) else [], None, None
    try:
        labels = schema.read(mask)
    except UserError as error:
        problems.append(str(error))
    try:
        rgb = read_image(sample.image_path, value_range=value_range) if decode_images else None
    except UserError as error:
        problems.append(str(error))
    if labels is not None and isinstance(header, ImageHeader) and labels.shape != header.size:
        problems.append(_format_size_mismatch(sample, labels.shape, header.size))
    if problems or labels is None:
        return SampleInfo(problems)
    counts, num_classes = _compute_histogram(labels), schema.num_classes
    if out_of_range := (num_classes + np.flatnonzero(counts[num_classes:IGNORE_INDEX])).tolist():
        return SampleInfo([format_out_of_range_error(sample.mask, out_of_range, num_classes)])
    checksum = zlib.crc32(labels.data)
    border = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
    return SampleInfo(
        [],
        compute_image_digest(sample.image_path),
        checksum,
        labels.shape,
        np.append(counts[:num_classes], counts[IGNORE_INDEX]),
        np.count_nonzero(border) / len(border),
        None if rgb is None else compute_fingerprint(sample, rgb, checksum),
    )


def _try_read_header(sample: Sample) -> ImageHeader | str:
    try:
        return read_header(sample.image_path)
    except UserError as error:
        return str(error)


def _try_sample_values(sample: Sample) -> np.ndarray | None:
    with suppress(UserError):  # `check` reports corrupt images
        return sample_image_values(sample.image_path)
    return None


def _compute_histogram(labels: np.ndarray) -> np.ndarray:
    """Count pixels per value by runs, because `np.bincount` is slow on repeated values."""
    flat = labels.reshape(-1)
    ends = np.append(np.flatnonzero(flat[1:] != flat[:-1]), len(flat) - 1)
    return np.bincount(flat[ends], np.diff(ends, prepend=-1), 256).astype(np.int64)


def _format_size_mismatch(
    sample: Sample, mask_size: tuple[int, ...], image_size: tuple[int, int]
) -> str:
    is_shape = isinstance(sample.mask, ShapeAnnotation)
    if image_size == mask_size[::-1]:
        hint = "Width and height are swapped: " + (
            "the annotation tool may have ignored the image's EXIF orientation. Remove that tag."
            if is_shape
            else "rotate one, or give both the same EXIF orientation."
        )
    else:
        hint = (
            "Use the image that was labeled." if is_shape else "Save the mask at the image's size."
        )
    return (
        f"{sample.mask} is {mask_size[1]}×{mask_size[0]}, "
        f"but {sample.image_path} is {image_size[1]}×{image_size[0]}. {hint}"
    )
