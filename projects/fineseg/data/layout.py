"""Listing of a dataset's samples, grouped by the splits that its directories define."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fineseg.data.discovery import build_layout_suggestion_error, detect_format, detect_layout
from fineseg.data.formats.base import AnnotationSet, ClassList, SplitSource
from fineseg.data.formats.mask_files import NoMatchingMasksError
from fineseg.data.formats.yolo import find_label_directory
from fineseg.data.pairing import DataOptions, Sample, format_relative_path
from fineseg.errors import UserError
from fineseg.io.files import StrPath
from fineseg.io.listing import is_image, list_directories, sort_paths

MAX_REPORTED_PROBLEMS = 20  # per annotation source


@dataclass(frozen=True)
class DatasetSplits:
    """The samples of each split on disk. A dataset without splits has all samples in `train`."""

    root: Path
    train: list[Sample]
    val: list[Sample]
    test: list[Sample]  # read only by `fineseg test`
    summary: str  # the paths that are used and unused
    problems: list[str]  # unmatched files and invalid annotations
    test_problems: list[str]
    classes: ClassList = field(default_factory=ClassList)  # if the annotations declare them

    def get_samples(self, split: str) -> list[Sample]:
        """Return the samples of `split`, which is "train", "val" or "test"."""
        return {"train": self.train, "val": self.val, "test": self.test}[split]

    @staticmethod
    def index_by_name(samples: Sequence[Sample]) -> dict[str, Sample]:
        """Key `samples` by image path relative to their common directory, without the suffix."""
        common_dir = os.path.commonpath({sample.image_path.parent for sample in samples})
        by_name: dict[str, Sample] = {}
        for sample in samples:
            relative_path = sample.image_path.relative_to(common_dir)
            name = relative_path.with_suffix("").as_posix()
            # COCO allows a.jpg beside a.png.
            by_name[relative_path.as_posix() if name in by_name else name] = sample
        return by_name


def find_splits(root: StrPath, options: DataOptions = DataOptions()) -> DatasetSplits:  # noqa: B008
    root = Path(os.path.abspath(root))  # noqa: PTH100 (symlinks must not be resolved)
    if not root.is_dir():
        raise UserError(f"{root} is not a directory. Pass the dataset root, with images and masks.")
    layout = detect_layout(root, options)
    try:
        train, val = (_read_sources(layout.get(split, [])) for split in ("train", "val"))
    except NoMatchingMasksError as error:
        raise build_layout_suggestion_error(root, error.reason) or error from None
    try:
        test = _read_sources(layout.get("test", []))
    except UserError as error:  # test images often come without their masks
        test = AnnotationSet(problems=[str(error)])
    # Split files may overlap, as VOC's trainval.txt and val.txt do.
    if any(source.split_file for source in layout.get("train", [])):
        train.samples = sorted(set(train.samples) - set(val.samples))
    combined = _merge_annotation_sets(
        [train, val] if train.samples or val.samples else [train, val, test]
    )

    descriptions = [
        f"{len(annotations.samples)} {prefix}pairs in {_format_source_paths(layout[split], root)}"
        for annotations, split, prefix in (
            (train, "train", "training " if val.samples else ""),
            (val, "val", "validation "),
        )
        if layout.get(split)
    ]
    summary = f"Found {', and '.join(descriptions) or 'only test pairs'}."
    if unused := _find_unused_paths(root, layout.get("train", []) + layout.get("val", [])):
        summary += f" Not used: {', '.join(unused[:6])}{', …' if unused[6:] else '.'}"
    for image_path, mask in combined.samples[:1]:
        if isinstance(mask, Path) and not mask.stem.startswith(image_path.stem):
            summary += f" Files are paired like {image_path.name} and {mask.name}."
    if combined.unlabeled_count:
        summary += f" {combined.unlabeled_count} images have no label file, and are skipped."
    return DatasetSplits(
        root,
        train.samples,
        val.samples,
        test.samples,
        summary,
        combined.problems,
        test.problems,
        combined.classes,
    )


def sample_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _read_sources(sources: list[SplitSource]) -> AnnotationSet:
    annotation_sets = []
    for source in sources:
        annotation_format = detect_format(source)
        annotations = annotation_format.read(source)
        if (
            annotation_format.NAME
            and (excess_count := len(annotations.problems) - MAX_REPORTED_PROBLEMS) > 0
        ):
            annotations.problems[MAX_REPORTED_PROBLEMS:] = [
                f"{source.annotation_path} has {excess_count} more problems."
            ]
        if not (annotations.samples or annotations.problems):
            annotations.problems.append(
                f"{source.split_file or source.annotation_path} lists no images. Add at least one."
            )
        annotation_sets.append(annotations)
    return _merge_annotation_sets(annotation_sets)


def _merge_annotation_sets(annotation_sets: list[AnnotationSet]) -> AnnotationSet:
    class_lists = [
        annotations.classes for annotations in annotation_sets if annotations.classes.names
    ]
    problems = [problem for annotations in annotation_sets for problem in annotations.problems]
    if class_lists and class_lists[0].file:
        classes = class_lists[0]
        problems += [
            f"{other.file} and {classes.file} list different classes. Export them together."
            for other in class_lists
            if other[:2] != classes[:2]
        ]
    else:
        classes = ClassList(
            tuple(dict.fromkeys(name for class_list in class_lists for name in class_list.names))
        )
    samples = {
        sample.image_path: sample
        for annotations in annotation_sets
        for sample in annotations.samples
    }
    unlabeled_count = sum(annotations.unlabeled_count for annotations in annotation_sets)
    return AnnotationSet(
        [samples[image_path] for image_path in sort_paths(samples)],
        classes,
        problems,
        unlabeled_count,
    )


def _format_source_paths(sources: list[SplitSource], root: Path) -> str:
    format_name = detect_format(first := sources[0]).NAME
    if first.split_file or format_name == "COCO":
        paths = [source.split_file or source.annotation_path for source in sources]
    else:
        paths = [path for source in sources for path in source[:2] if path.is_dir()]
    names = dict.fromkeys(
        root.name if path == root else format_relative_path(path, root) for path in paths
    )
    return " and ".join(names) + (f" ({format_name})" if format_name else "")


def _find_unused_paths(root: Path, sources: list[SplitSource]) -> list[str]:
    """Return the unused siblings of the `sources` paths, and images outside split directories."""
    used = {path for source in sources for path in source if path and path.is_relative_to(root)}
    used |= {
        find_label_directory(source.image_dir)
        for source in sources
        if source.annotation_path.is_file()
    }
    used = {path for path in used if path.is_relative_to(root)}
    ancestors = {root / parent for path in used for parent in path.relative_to(root).parents}
    unused = []
    for directory in sorted(ancestors - used):
        unused += [child for child in list_directories(directory) if child not in ancestors | used]
        if directory != root and any(map(is_image, directory.iterdir())):
            unused.append(directory / "*.*")
    return [format_relative_path(path, root) for path in unused]
