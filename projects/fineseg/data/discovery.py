"""Detection of the directories and annotation files that hold a dataset's images and labels."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, permutations
from pathlib import Path

import numpy as np

from fineseg.data.formats import coco, labelme, mask_files, yolo
from fineseg.data.formats.base import AnnotationFormat, SplitSource
from fineseg.data.pairing import (
    IMAGE_DIRECTORY_PATTERN,
    MASK_DIRECTORY_PATTERN,
    SPLIT_PATTERNS,
    DataOptions,
    build_ambiguity_error,
    find_subdirectories,
    format_cli_options,
    format_relative_path,
    infer_split_from_name,
    match_names,
)
from fineseg.errors import UserError
from fineseg.io.listing import has_images, index_images, list_directories, list_images
from fineseg.io.mask import load_mask
from fineseg.io.output_writer import OutputWriter
from fineseg.utils.serialization import to_stored

FORMATS: tuple[AnnotationFormat, ...] = (coco, mask_files, labelme, yolo)  # in detection order

_SPLIT_DIRECTORY_PATTERN = "|".join(SPLIT_PATTERNS.values())

DatasetLayout = dict[str, list[SplitSource]]  # by split

MAX_SEARCH_DIRECTORIES = 60
MAX_SEARCH_DEPTH = 3
MIN_MASK_FLATNESS = 0.6  # minimum fraction of a mask's pixels that equal their left neighbor
_NON_LABEL_PATTERN = re.compile("pred|out|result|vis|overlay|edge|skeleton", re.IGNORECASE)

ANNOTATION_FILE_SUFFIXES = (".json", ".yaml", ".yml")


def detect_layout(root: Path, options: DataOptions) -> DatasetLayout:
    _check_paths(root, options)
    if options.annotation_path and (root / options.annotation_path).is_file():
        layout = read_file_layout(root / options.annotation_path, root, options.image_dir)
    elif detected := _find_unique_layout(root, options):
        layout = detected
    else:
        raise _build_no_dataset_error(root)
    if options.val_annotation_path or options.val_image_dir:
        layout["val"] = [_resolve_val_source(root, options, layout)]
    return layout


def detect_format(source: SplitSource) -> AnnotationFormat:
    return next((reader for reader in FORMATS if reader.detect(source)), mask_files)


def has_labels(directory: Path) -> bool:
    """Return True if `directory` holds per-image label files in any format."""
    return any(reader.detect(SplitSource(directory.parent, directory)) for reader in FORMATS)


def has_sidecar_labels(image_dir: Path) -> bool:
    """Return True if the label files are stored in `image_dir`, next to the images."""
    return any(
        reader.detect(SplitSource(image_dir, image_dir)) for reader in FORMATS if reader is not yolo
    )


def find_yolo_layouts(root: Path) -> dict[str, DatasetLayout]:
    """Return the layout of each YOLO data.yaml in `root`, keyed by the options that select it."""
    layouts = {}
    for file in yolo.find_yaml_files(root):
        options = format_cli_options({"masks": format_relative_path(file, root)})
        layouts[options] = yolo.read_split_sources(file)
    return {
        options: layout
        for options, layout in layouts.items()
        if any(
            yolo.has_yolo_files(yolo.find_label_directory(sources[0].image_dir))
            for sources in layout.values()
        )
    }


def find_coco_layouts(root: Path, options: DataOptions) -> dict[str, DatasetLayout]:
    parents = [root, *find_subdirectories(root, _SPLIT_DIRECTORY_PATTERN)]
    directories = [
        directory
        for parent in parents
        for directory in (
            parent,
            *find_subdirectories(parent, f"{MASK_DIRECTORY_PATTERN}|{IMAGE_DIRECTORY_PATTERN}"),
        )
    ]
    by_split: dict[str | None, list[SplitSource]] = {}
    for directory in [root / options.annotation_path] if options.annotation_path else directories:
        for file in coco.find_coco_files(directory):
            by_split.setdefault(_infer_file_split(file, root), []).append(
                build_coco_source(file, root, options.image_dir)
            )
    train, val, test, unsplit = (by_split.get(key, []) for key in (*SPLIT_PATTERNS, None))
    if options.val_annotation_path:
        unsplit = [
            source
            for source in unsplit
            if source.annotation_path != root / options.val_annotation_path
        ]
        val = []
    candidates = [([train_source], [val_source]) for train_source in train for val_source in val]
    candidates += [([source], []) for source in (unsplit if val else unsplit + train)]
    if not train and (val or test):
        candidates = [(sources, val) for sources, _ in candidates] or [([], val)]

    def format_annotation_path(sources: list[SplitSource]) -> str | None:
        return format_relative_path(sources[0].annotation_path, root) if sources else None

    return {
        format_cli_options(
            {"masks": format_annotation_path(train), "val_masks": format_annotation_path(val)}
        ): {"train": train, "val": val, "test": test}
        for train, val in candidates
    }


def read_file_layout(file: Path, root: Path, image_dir: str | None) -> DatasetLayout:
    """Return the layout of a COCO file or data.yaml that the user passed as --masks."""
    if file.suffix.lower() == ".json":
        return {"train": [build_coco_source(file, root, image_dir)]}
    if image_dir:
        raise UserError(f"{file} already specifies the image directories. Omit --photos.")
    return yolo.read_split_sources(file)


def build_coco_source(file: Path, root: Path, image_dir: str | None) -> SplitSource:
    """Pair a COCO `file` with the nearest directory named after its split, or like `images`."""
    split, subset_name = _infer_file_split(file, root), file.stem.lower().removeprefix("instances_")

    def find_split_image_dirs(directory: Path) -> list[Path]:
        matches = [path for path in list_directories(directory) if path.name.lower() == subset_name]
        if not matches and split:
            matches = find_subdirectories(directory, SPLIT_PATTERNS[split])
        return list(filter(has_images, matches))

    if image_dir:
        return SplitSource([*find_split_image_dirs(root / image_dir), root / image_dir][0], file)
    for directory in (*(path for path in file.parents if path.is_relative_to(root)), root):
        if directory != root and re.fullmatch(MASK_DIRECTORY_PATTERN, directory.name.lower()):
            continue
        conventional = find_subdirectories(directory, IMAGE_DIRECTORY_PATTERN)
        nested = [
            path for parent in (*conventional, directory) for path in find_split_image_dirs(parent)
        ]
        if candidates := [*nested, *conventional]:
            return SplitSource(candidates[0], file)
        if list_images(directory):
            return SplitSource(directory, file)
    return SplitSource(root, file)


def find_directory_layout(root: Path, options: DataOptions) -> DatasetLayout:
    """Return the layout of a dataset with one label file per image, or {} if there is none."""
    finder = _SourceFinder(root, options)
    split_dirs = {split: finder.find_split_directories(root, split) for split in SPLIT_PATTERNS}
    root_source = (
        finder.resolve_options()
        if finder.has_explicit_paths
        else finder.find_source(root, any(split_dirs.values()))
    )
    if root_source and finder.has_explicit_paths:
        split_dirs["train"] = []
    if root_source and (
        split_files := mask_files.find_voc_split_files(root_source.annotation_path)
    ):
        return {
            split: [root_source._replace(split_file=path) for path in paths]
            for split, paths in split_files.items()
        }
    if options.val_annotation_path:
        split_dirs["val"] = []

    layout: DatasetLayout = {}
    for split, directories in split_dirs.items():
        for directory in directories:
            if source := finder.find_source(directory, strict=split != "test"):
                layout.setdefault(split, []).append(source)
    if root_source and (nested := finder.find_nested_splits(root_source)):
        return {**nested, "test": nested.get("test", []) + layout.get("test", [])}
    if root_source and "train" in layout:
        candidates = (root_source, *layout["train"])
        raise build_ambiguity_error(
            f"{root} has two candidates for the train split.",
            {
                format_source_options(source, root): format_relative_path(source.image_dir, root)
                for source in candidates
            },
        )
    if root_source:
        layout["train"] = [root_source]
    if layout and not finder.has_explicit_paths:
        for split, prefix in (("train", "--"), ("val", "--val-")):
            if split_dirs[split] and split not in layout:
                raise UserError(
                    f"{split_dirs[split][0]} has no image and mask directories. "
                    f"Specify them with {prefix}photos and {prefix}masks."
                )
    return {
        split: [source for source in sources if source != root_source or split == "train"]
        for split, sources in layout.items()
    }


def format_source_options(source: SplitSource, root: Path, prefix: str = "") -> str:
    paths = {f"{prefix}photos": source.image_dir, f"{prefix}masks": source.annotation_path}
    return format_cli_options(
        {option: format_relative_path(path, root) for option, path in paths.items()}
    )


def find_alternative_mask_directories(image_dir: Path, mask_dir: Path) -> list[Path]:
    """Return other mask directories next to `mask` or `masks`, which often holds FOV masks."""
    if mask_dir.name.lower() not in ("mask", "masks"):
        return []
    return [
        directory
        for directory in list_directories(mask_dir.parent)
        if directory not in (image_dir, mask_dir)
        and not (_NON_LABEL_PATTERN.search(directory.name) or is_fineseg_output(directory))
        and _are_masks_for(index_images(directory, [], True), index_images(image_dir, [], True))
    ]


def find_candidate_sources(root: Path) -> list[SplitSource]:
    directories = islice(_walk_directories(root), MAX_SEARCH_DIRECTORIES)
    images = {directory: index_images(directory, [], recursive=True) for directory in directories}
    mask_dirs = {directory for directory, paths in images.items() if _looks_like_masks(paths)}
    splits = {path: infer_split_from_name(format_relative_path(path, root)) for path in images}
    sources = [
        SplitSource(image_dir, mask_dir)
        for image_dir, mask_dir in permutations(images, 2)
        if mask_dir in mask_dirs
        and image_dir not in mask_dirs
        and len({splits[image_dir], splits[mask_dir]} - {None}) < 2
        and _has_matching_names(images[image_dir], images[mask_dir])
    ]
    if not sources:
        sidecar_sources = (SplitSource(directory, directory) for directory in (*images, root))
        sources = [
            source
            for source in sidecar_sources
            if mask_files.match_source_files(source, []).samples or yolo.detect(source)
        ]
    path_pairs = {source[:2] for source in sources}
    return [
        source
        for source in sources
        if (source.image_dir.parent, source.annotation_path.parent) not in path_pairs
    ]


def is_fineseg_output(path: Path) -> bool:
    """Return True if `path` (for a directory, its first image) is unmodified fineseg output."""
    files = list_images(path, recursive=True) if path.is_dir() else [path]
    return any(map(OutputWriter().get_cache_keys, files[:1]))


def build_layout_suggestion_error(root: Path, message: str) -> UserError | None:
    """Return an error that suggests likely image and mask directories, or None without any."""
    by_split: dict[str | None, list[SplitSource]] = {}
    for source in find_candidate_sources(root):
        by_split.setdefault(_infer_file_split(source.image_dir, root), []).append(source)
    val = by_split.get("val", [])
    candidates = by_split.get("train", []) + by_split.get(None, [])
    val_options = (
        f" {format_source_options(val[0], root, 'val_')}" if candidates and len(val) == 1 else ""
    )
    suggestions = {
        format_source_options(source, root)
        + val_options: f"if {format_relative_path(source.annotation_path, root)} holds the masks"
        for source in (candidates or val or by_split.get("test", []))[:8]
    }
    return build_ambiguity_error(message, suggestions) if suggestions else None


def _infer_file_split(file: Path, root: Path) -> str | None:
    name = format_relative_path(file, root) if file.is_relative_to(root) else file.name
    return infer_split_from_name(name)


class _SourceFinder:
    """Resolves --photos and --masks: a path relative to `root`, or a name inside each split."""

    def __init__(self, root: Path, options: DataOptions) -> None:
        self.root = root
        self.image_dir = options.image_dir
        self.annotation_path = options.annotation_path
        specified = [path for path in (self.image_dir, self.annotation_path) if path]
        self.has_explicit_paths = bool(specified) and all(
            (root / path).is_dir() for path in specified
        )

    def resolve_options(self) -> SplitSource | None:
        image_dir, annotation_path = (
            self.root / path if path else None for path in (self.image_dir, self.annotation_path)
        )
        if annotation_path and not image_dir:
            candidates = (
                self._find_conventional_directory(directory, IMAGE_DIRECTORY_PATTERN)
                for directory in (annotation_path.parent, self.root)
            )
            image_dir = next(
                (path for path in candidates if path and path != annotation_path), None
            )
            if not image_dir and has_sidecar_labels(annotation_path):
                image_dir = annotation_path
        if image_dir and not annotation_path:
            candidates = (
                self._find_conventional_directory(directory, MASK_DIRECTORY_PATTERN)
                for directory in (image_dir.parent, self.root)
            )
            annotation_path = (
                image_dir if has_sidecar_labels(image_dir) else next(filter(None, candidates), None)
            )
            if not annotation_path and has_sidecar_labels(self.root):
                annotation_path = self.root
        return SplitSource(image_dir, annotation_path) if image_dir and annotation_path else None

    def find_source(
        self, directory: Path, has_splits: bool = False, strict: bool = True
    ) -> SplitSource | None:
        try:
            image_dir = self._resolve_directory(directory, self.image_dir, IMAGE_DIRECTORY_PATTERN)
            annotation_path = (
                self._resolve_directory(directory, self.annotation_path, MASK_DIRECTORY_PATTERN)
                if image_dir or self.annotation_path
                else None
            )
            if image_dir and annotation_path:
                if not self.annotation_path and (
                    alternatives := find_alternative_mask_directories(image_dir, annotation_path)
                ):
                    raise self._build_directory_ambiguity_error(
                        [annotation_path, *alternatives], "masks"
                    )
                return SplitSource(image_dir, annotation_path)
        except UserError:
            if strict:
                raise
            return None
        if self.annotation_path:
            return None
        candidates = (path for path in (image_dir, None if has_splits else directory) if path)
        return next(
            (SplitSource(path, path) for path in candidates if has_sidecar_labels(path)), None
        )

    def find_split_directories(self, directory: Path, split: str) -> list[Path]:
        matches = find_subdirectories(directory, SPLIT_PATTERNS[split])
        if matches[1:] and split != "test" and not self.has_explicit_paths:
            raise UserError(
                f"{matches[0]} and {matches[1]} both match the {split} split. Rename the unused "
                "one, or pass --photos and --masks."
            )
        return matches

    def find_nested_splits(self, source: SplitSource) -> DatasetLayout:
        """Return the splits nested inside `source`, as in images/train and masks/train."""
        if source.image_dir == self.root and source.annotation_path != self.root:
            return {}
        layout: DatasetLayout = {}
        for split in SPLIT_PATTERNS:
            image_dirs, mask_dirs = (
                self.find_split_directories(directory, split) for directory in source[:2]
            )
            if split == "test":
                layout[split] = [
                    SplitSource(path, source.annotation_path / path.name) for path in image_dirs
                ]
            elif image_dirs and mask_dirs:
                layout[split] = [SplitSource(image_dirs[0], mask_dirs[0])]
            elif image_dirs or mask_dirs:
                raise UserError(
                    f"{(image_dirs or mask_dirs)[0]} has no counterpart in "
                    f"{source.annotation_path if image_dirs else source.image_dir}. "
                    "Use the same split directories for images and masks."
                )
        return layout if any(layout.values()) else {}

    def _resolve_directory(
        self, directory: Path, option_value: str | None, pattern: str
    ) -> Path | None:
        if not option_value:
            return self._find_conventional_directory(directory, pattern)
        path = directory / (Path(option_value).name if self.has_explicit_paths else option_value)
        return path if path.is_dir() and path != directory else None

    def _find_conventional_directory(self, directory: Path, pattern: str) -> Path | None:
        matches = find_subdirectories(directory, pattern)
        if pattern == MASK_DIRECTORY_PATTERN:  # `annotations` may hold boxes or a COCO file
            matches = [child for child in matches if has_labels(child)]
        if matches[1:]:
            raise self._build_directory_ambiguity_error(
                matches, "masks" if pattern == MASK_DIRECTORY_PATTERN else "photos"
            )
        return matches[0] if matches else None

    def _build_directory_ambiguity_error(self, directories: list[Path], option: str) -> UserError:
        is_inside_split = directories[0].parent.parent == self.root and not self.has_explicit_paths
        names = [
            path.name if is_inside_split else format_relative_path(path, self.root)
            for path in directories
        ]
        content = "images" if option == "photos" else option
        return build_ambiguity_error(
            f"In {directories[0].parent}, more than one directory could hold the {content}.",
            {format_cli_options({option: name}): f"for {name}" for name in names},
        )


def _walk_directories(root: Path) -> Iterator[Path]:
    directories = [root]
    for _ in range(MAX_SEARCH_DEPTH):
        directories = [child for directory in directories for child in list_directories(directory)]
        yield from directories


def _are_masks_for(masks: dict[str, Path], images: dict[str, Path]) -> bool:
    return _has_matching_names(images, masks) and _looks_like_masks(masks)


def _has_matching_names(images: dict[str, Path], masks: dict[str, Path]) -> bool:
    return len(match_names(images, masks).samples) > min(len(images), len(masks)) / 2


def _looks_like_masks(images: dict[str, Path]) -> bool:
    with suppress(UserError, StopIteration):
        image = load_mask(next(iter(images.values())))
        values = np.asarray(image if image.mode[0] in "IF" else image.convert("L"))
        return bool(np.mean(values[:, 1:] == values[:, :-1]) > MIN_MASK_FLATNESS)
    return False


def _check_paths(root: Path, options: DataOptions) -> None:
    for name in ("photos", "masks", "val_photos", "val_masks"):
        if value := to_stored(options)[name]:
            parents = [root] if name.startswith("val") else [root, *list_directories(root)]
            paths = [parent / value for parent in parents]
            is_annotation_file = (
                name.endswith("masks") and paths[0].suffix.lower() in ANNOTATION_FILE_SUFFIXES
            )
            if not (
                any(path.is_dir() for path in paths) or (is_annotation_file and paths[0].is_file())
            ):
                cwd_path = Path(value).resolve()
                hint = (
                    f", as in {format_cli_options({name: cwd_path})}" if cwd_path.is_dir() else ""
                )
                raise UserError(
                    f"{format_cli_options({name: value})} is not a directory in {root}. "
                    f"Pass a path relative to it, or an absolute path{hint}."
                )


def _find_unique_layout(root: Path, options: DataOptions) -> DatasetLayout | None:
    layouts = find_coco_layouts(root, options)
    errors: list[UserError] = []  # raised only if no layout is found
    try:
        layouts |= {} if options.annotation_path or options.image_dir else find_yolo_layouts(root)
    except UserError as error:
        errors.append(error)
    try:
        directory_layout = find_directory_layout(root, options)
    except UserError as error:
        directory_layout, errors = {}, [*errors, error]
    if any(directory_layout.values()):
        first = _get_first_source(directory_layout)
        if options.annotation_path:
            path = first.annotation_path
            if (path != first.image_dir and has_labels(path)) or not layouts:
                return directory_layout
            return _require_single_layout(layouts, root)
        # Prefer a data.yaml: it describes the same label files, and adds splits and class names.
        if _get_format_name(directory_layout) != "YOLO" or not (
            errors or "YOLO" in map(_get_format_name, layouts.values())
        ):
            layouts[_format_layout_options(directory_layout, root)] = directory_layout
    if layouts:
        return _require_single_layout(layouts, root)
    if errors:
        raise errors[0]
    return None


def _build_no_dataset_error(root: Path) -> UserError:
    directories = list_directories(root)[:10]
    contents = ", ".join(directory.name for directory in directories) or "no directories"
    message = f"{root} has no image and mask directories (it contains {contents})."
    if suggestion_error := build_layout_suggestion_error(root, message):
        return suggestion_error
    for directory in directories:
        with suppress(UserError):
            if _find_unique_layout(directory, DataOptions()):
                return UserError(f"{message} Pass the dataset root, such as {directory}")
    for directory in find_subdirectories(root, MASK_DIRECTORY_PATTERN):
        if not has_labels(directory):
            return UserError(f"{directory} contains no readable masks. Save them as PNG files.")
    return UserError(
        f"{message} Specify them with --photos DIR and --masks DIR. "
        "COCO, YOLO, LabelMe and VOC exports are read without conversion."
    )


def _require_single_layout(layouts: dict[str, DatasetLayout], root: Path) -> DatasetLayout:
    user_layouts = {
        options: layout for options, layout in layouts.items() if _has_user_masks(layout)
    }
    if len(layouts := user_layouts or layouts) > 1:
        raise build_ambiguity_error(
            f"{root} contains more than one set of annotations.",
            {
                options: _get_format_name(layout) or "mask files"
                for options, layout in layouts.items()
            },
        )
    return next(iter(layouts.values()))


def _has_user_masks(layout: DatasetLayout) -> bool:
    """Return False for box-only COCO files and `predict` output, which have lower priority."""
    path = _get_first_source(layout).annotation_path
    return not is_fineseg_output(path) and (
        _get_format_name(layout) != "COCO" or coco.has_segmentations(path)
    )


def _get_first_source(layout: DatasetLayout) -> SplitSource:
    return next(source for sources in layout.values() for source in sources)


def _get_format_name(layout: DatasetLayout) -> str:
    return detect_format(_get_first_source(layout)).NAME


def _format_layout_options(layout: DatasetLayout, root: Path) -> str:
    train, val = (layout.get(split) or [] for split in ("train", "val"))
    options = [
        format_source_options(sources[0], root, prefix)
        for sources, prefix in ((train, ""), (val, "val_"))
        if sources
    ]
    return options[0] if train and train[0].split_file else " ".join(options)


def _resolve_val_source(root: Path, options: DataOptions, layout: DatasetLayout) -> SplitSource:
    image_dir, annotation_path = options.val_image_dir, options.val_annotation_path
    if annotation_path and (root / annotation_path).is_file():
        return build_coco_source(root / annotation_path, root, image_dir or options.image_dir)
    if (
        annotation_path
        and _get_format_name(layout) == "COCO"
        and len(files := coco.find_coco_files(root / annotation_path)) == 1
    ):
        return build_coco_source(files[0], root, image_dir)
    if not annotation_path and (val_sources := layout.get("val")):
        return val_sources[0]._replace(image_dir=root / str(image_dir))
    val_options = DataOptions(image_dir=image_dir, annotation_path=annotation_path)
    source = _SourceFinder(root, val_options).resolve_options()
    train_paths = {path for train_source in layout.get("train", []) for path in train_source}
    if not source or (
        not (image_dir and annotation_path)
        and train_paths & {source.image_dir, source.annotation_path}
    ):
        raise UserError("Cannot locate the val split. Pass both --val-photos and --val-masks.")
    return source
