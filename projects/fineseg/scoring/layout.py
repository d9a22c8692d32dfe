"""Discovery, pairing and validation of the prediction, ground truth and image files to score."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from fineseg.data.pairing import (
    IMAGE_DIRECTORY_PATTERN,
    MASK_DIRECTORY_PATTERN,
    find_subdirectories,
    match_names,
)
from fineseg.errors import UserError, format_bullets
from fineseg.io.decoding import get_oriented_size, open_image_file
from fineseg.io.files import StrPath
from fineseg.io.listing import has_images, index_images, is_image, list_directories, list_images
from fineseg.scoring.results import Pairing, select_names


@dataclass(frozen=True)
class ScoringLayout:
    ground_truth_dirs: dict[str, Path]  # by set
    image_dirs: dict[str, Path]  # by set; a set may have none
    predictions: dict[str, dict[str, Path]]  # by method, then set; a method may lack a set
    unscored_sets: list[str]  # sets without predictions, such as a training set

    def get_input_paths(self) -> list[Path]:
        prediction_dirs = [
            directory for sets in self.predictions.values() for directory in sets.values()
        ]
        return [*self.ground_truth_dirs.values(), *self.image_dirs.values(), *prediction_dirs]


def find_layout(
    prediction_root: Path,
    ground_truth_root: Path,
    methods: Sequence[str] = (),
    sets: Sequence[str] = (),
    image_root: StrPath | None = None,
) -> ScoringLayout:
    """Find the directories to score. Non-empty `methods` and `sets` filter and order them."""
    all_sets = _find_sets(ground_truth_root)
    selected_sets = {name: all_sets[name] for name in select_names("set", sets, all_sets)}
    method_dirs = _find_methods(prediction_root, selected_sets)
    method_dirs = {name: method_dirs[name] for name in select_names("method", methods, method_dirs)}
    predicted_sets = {name for set_dirs in method_dirs.values() for name in set_dirs}
    unscored = [] if sets else [name for name in selected_sets if name not in predicted_sets]
    ground_truth_dirs = {
        name: directory for name, directory in selected_sets.items() if name not in unscored
    }
    image_dirs = (
        _resolve_image_directories(Path(image_root), ground_truth_dirs)
        if image_root
        else _find_sibling_image_directories(ground_truth_dirs)
    )
    return ScoringLayout(ground_truth_dirs, image_dirs, method_dirs, unscored)


def is_nested(mask_directory: Path) -> bool:
    """Return True if all masks are in subdirectories, such as one per video."""
    return not _has_top_level_images(mask_directory)


def find_pairings(layout: ScoringLayout, resize: bool, skip_missing: bool) -> list[Pairing]:
    """Pair predictions with masks. Raise one `UserError` that lists every invalid file."""
    errors: list[str] = []
    pairings = [
        pairing
        for name in layout.ground_truth_dirs
        for pairing in _pair_set_files(layout, name, errors)
    ]
    missing = [
        line
        for pairing in pairings
        for line in _describe_missing(pairing, layout.predictions[pairing.method].get(pairing.set))
    ]
    if not any(pairing.files for pairing in pairings):
        raise UserError(
            "No prediction matches a mask's name. Name each prediction after its mask; the "
            f"extension may differ. These are missing:{format_bullets(missing)}"
        )

    paths = dict.fromkeys(
        path for pairing in pairings for pair in pairing.files.values() for path in pair
    )
    sizes = {path: _read_verified_size(path, errors) for path in paths}
    size_mismatches = []
    for pairing in pairings:
        for stem, (prediction, target) in pairing.files.items():
            actual, expected = sizes[prediction], sizes[target]
            if actual and expected and actual != expected:
                pairing.resized.append(stem)
                size_mismatches.append(
                    f"{prediction} is {actual[1]}×{actual[0]}, not {expected[1]}×{expected[0]}"
                )
    raise_file_errors(
        errors,
        missing=() if skip_missing else missing,
        size_mismatches=() if resize else size_mismatches,
    )
    return pairings


def raise_file_errors(
    errors: Iterable[str], missing: Iterable[str] = (), size_mismatches: Iterable[str] = ()
) -> None:
    sections = {
        "These files cannot be scored:": errors,
        "These predictions are missing. Add them, or pass --skip-missing:": missing,
        "These predictions differ in size from their ground truth. "
        "Save them at its size, or pass --resize:": size_mismatches,
    }
    if problems := [title + format_bullets(items) for title, items in sections.items() if items]:
        raise UserError("\n".join(problems))


def resize_to_shape(
    array: np.ndarray, shape: tuple[int, ...] | None, resampling: Image.Resampling
) -> np.ndarray:
    if shape is None or array.shape[:2] == shape:
        return array
    height, width = shape
    return np.asarray(Image.fromarray(array).resize((width, height), resampling))


def _has_top_level_images(directory: Path) -> bool:
    if not directory.is_dir():
        list_images(directory)  # raises a descriptive error
    return any(is_image(path) and not path.is_dir() for path in directory.iterdir())


def _find_image_subdirectory(directory: Path, pattern: str) -> Path | None:
    matches = list(filter(has_images, find_subdirectories(directory, pattern)))
    return matches[0] if len(matches) == 1 else None


def _find_sets(root: Path) -> dict[str, Path]:
    if directory := _find_ground_truth_directory(root):
        resolved = directory.resolve()
        is_subdirectory = directory != root or resolved.name.lower() == "gt"
        return {resolved.parent.name if is_subdirectory else resolved.name: directory}
    sets = {
        path.name: mask_directory
        for path in list_directories(root)
        if (mask_directory := _find_ground_truth_directory(path))
    }
    if not sets:
        raise UserError(
            f"{root} contains no ground truth. Pass a directory of masks, a set directory that "
            "contains gt/, or a directory of such sets."
        )
    return sets


def _find_ground_truth_directory(directory: Path) -> Path | None:
    is_mask_directory = _has_top_level_images(directory)
    subdirectory = _find_image_subdirectory(directory, "gt") or (
        _find_image_subdirectory(directory, IMAGE_DIRECTORY_PATTERN)
        and _find_image_subdirectory(directory, MASK_DIRECTORY_PATTERN)
    )
    return subdirectory or (directory if is_mask_directory else None)


def _find_sibling_image_directories(ground_truth_dirs: Mapping[str, Path]) -> dict[str, Path]:
    image_dirs = {
        name: _find_image_subdirectory(directory.absolute().parent, IMAGE_DIRECTORY_PATTERN)
        for name, directory in ground_truth_dirs.items()
        if re.fullmatch(MASK_DIRECTORY_PATTERN, directory.name.lower())
    }
    return {name: directory for name, directory in image_dirs.items() if directory}


def _resolve_image_directories(
    root: Path, ground_truth_dirs: Mapping[str, Path]
) -> dict[str, Path]:
    """Return each set's image directory: `root` or `root/SET`, or `im/` inside either."""
    _has_top_level_images(root)  # raises unless `root` is a directory
    set_dirs = {name: root / name if (root / name).is_dir() else root for name in ground_truth_dirs}
    return {
        name: _find_image_subdirectory(directory, IMAGE_DIRECTORY_PATTERN) or directory
        for name, directory in set_dirs.items()
    }


def _find_methods(root: Path, sets: Mapping[str, Path]) -> dict[str, dict[str, Path]]:
    if set_dirs := _find_method_directories(root, sets):
        return {root.resolve().name: set_dirs}
    methods = {
        path.name: set_dirs
        for path in list_directories(root)
        if (set_dirs := _find_method_directories(path, sets))
    }
    if not methods and _has_top_level_images(root):
        raise UserError(
            f"{root} contains one set's predictions, but the ground truth has several sets. Pass "
            f"that set's mask directory, or choose one with --sets:{format_bullets(sets)}"
        )
    if not methods:
        patterns = "*.png or METHOD/*.png" if len(sets) == 1 else "SET/*.png or METHOD/SET/*.png"
        raise UserError(
            f"{root} contains no predictions. Arrange them as {patterns}, for these ground "
            f"truth sets:{format_bullets(sets)}"
        )
    return methods


def _find_method_directories(directory: Path, sets: Mapping[str, Path]) -> dict[str, Path]:
    has_predictions, (mask_directory, *other_sets) = _has_top_level_images(directory), sets.values()
    if is_nested(mask_directory):
        has_predictions = any(
            (directory / subdirectory.name).is_dir()
            for subdirectory in list_directories(mask_directory)
        )
    if has_predictions and not other_sets:
        return dict.fromkeys(sets, directory)
    return {name: directory / name for name in sets if (directory / name).is_dir()}


def _pair_set_files(layout: ScoringLayout, name: str, errors: list[str]) -> Iterator[Pairing]:
    nested = is_nested(layout.ground_truth_dirs[name])
    masks = index_images(layout.ground_truth_dirs[name], errors, nested)
    # Images are only displayed, so their errors are discarded.
    images = index_images(layout.image_dirs[name], [], nested) if name in layout.image_dirs else {}
    image_by_mask = {mask: image for image, mask in match_names(images, masks).samples.values()}
    stems: dict[Path, str] = {}  # every method uses the first method's stem for a mask
    for method, set_dirs in layout.predictions.items():
        predictions = index_images(set_dirs[name], errors, nested) if name in set_dirs else {}
        pairs, unmatched, missing = match_names(predictions, masks)
        paths = ((stem, path, Path(mask)) for stem, (path, mask) in pairs.items())
        files = {stems.setdefault(mask, stem): (path, mask) for stem, path, mask in paths}
        yield Pairing(
            method,
            name,
            files,
            image_paths={
                stem: image_by_mask[mask]
                for stem, (_, mask) in files.items()
                if mask in image_by_mask
            },
            missing=list(missing),
            without_ground_truth=list(unmatched),
        )


def _read_verified_size(path: Path, errors: list[str]) -> tuple[int, int] | None:
    try:
        with open_image_file(path) as image:
            size = get_oriented_size(image)
            image.verify()  # PNG checksums detect truncation without decoding
        return size
    except UserError as error:
        errors.append(str(error))
        return None


def _describe_missing(pairing: Pairing, directory: Path | None) -> list[str]:
    if directory is None:
        return [f"all of {pairing.set}, for which {pairing.method} has no directory"]
    lines = [f"{directory / stem}.png" for stem in pairing.missing]
    if lines and pairing.without_ground_truth:
        lines[-1] += f" (some predictions match no mask, such as {pairing.without_ground_truth[0]})"
    return lines
