"""Dataset options, conventional directory names, and the pairing of images with masks."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fineseg.errors import UserError, format_bullets
from fineseg.io.files import StrPath
from fineseg.io.listing import list_directories
from fineseg.utils.serialization import from_stored, stored_field, to_stored

if TYPE_CHECKING:
    from fineseg.data.formats.base import ShapeAnnotation

IMAGE_DIRECTORY_PATTERN = "im|imgs?|images?|img_dir|photos|jpegimages"
MASK_DIRECTORY_PATTERN = "gt|masks?|ann_dir|annotations?|labels?|segmentationclass(png)?"
SPLIT_PATTERNS = {
    "train": r"train(ing)?\d*|dis-tr",
    "val": r"val(id|idation)?\d*|dis-vd",
    "test": r"test(ing)?\d*|dis-te\d",
}
_SPLIT_WORDS = {
    "train": "train|training|tr",
    "val": "val|valid|validation|vd",
    "test": "test|testing|te",
}

MASK_SUFFIX_PATTERN = re.compile(r"[-_.](masks?|gt|labels?|seg|segmentation)$", re.IGNORECASE)
_TRAILING_WORD_PATTERN = re.compile(r"[-_. ][^\W\d_][^/]*$|[-_. ]\d+[^\W\d_][^/]*$")
_LEADING_WORDS_PATTERN = re.compile(r"[^\W\d_]+([-_. ][^\W\d_]+)*[-_. ]?")


@dataclass(frozen=True)
class DataOptions:
    """The dataset options, which the run manifest stores as JSON. An empty value means unset.

    Args:
        classes: The class names in id order, each as `name` or, for color-coded masks,
            `name=#rrggbb`. A single name merges all non-background pixels into one foreground.
        ignore: Ids that mean unlabeled.
        image_dir, annotation_path: Paths relative to the dataset root, or absolute.
            `annotation_path` is a directory, a COCO file or YOLO's data.yaml.
        val_image_dir, val_annotation_path: The same, for the val split.
        value_range: The values that map to black and white in high-bit-depth images.
    """

    classes: Sequence[str] = stored_field("classes", default=())
    ignore: Sequence[int] = stored_field("ignore", default=())
    image_dir: str | None = stored_field("photos", default=None)
    annotation_path: str | None = stored_field("masks", default=None)
    val_image_dir: str | None = stored_field("val_photos", default=None)
    val_annotation_path: str | None = stored_field("val_masks", default=None)
    value_range: Sequence[float] | None = stored_field("value_range", default=None)

    @classmethod
    def from_arguments(
        cls,
        classes: Sequence[str],
        ignore: Sequence[int],
        image_dir: StrPath | None = None,
        annotation_path: StrPath | None = None,
        val_image_dir: StrPath | None = None,
        val_annotation_path: StrPath | None = None,
        value_range: Sequence[float] | None = None,
    ) -> DataOptions:
        """Convert a public function's arguments. `classes` may be a comma-separated string."""
        names = classes.split(",") if isinstance(classes, str) else list(classes)
        paths = [
            str(path) if path else None
            for path in (image_dir, annotation_path, val_image_dir, val_annotation_path)
        ]
        return cls(names, list(ignore), paths[0], paths[1], paths[2], paths[3], value_range)

    def get_specified(self) -> dict[str, Any]:
        return {key: value for key, value in to_stored(self).items() if value}

    def merge_over(self, base: DataOptions) -> DataOptions:
        return from_stored(DataOptions, to_stored(base) | self.get_specified())


class Sample(NamedTuple):
    image_path: Path
    mask: Path | ShapeAnnotation  # read it through a `LabelSchema`


class MatchResult(NamedTuple):
    samples: dict[str, Sample]  # by image name
    unmatched_images: dict[str, Path]
    unmatched_masks: dict[str, Path]


def find_subdirectories(directory: Path, pattern: str) -> list[Path]:
    return [
        child for child in list_directories(directory) if re.fullmatch(pattern, child.name.lower())
    ]


def infer_split_from_name(name: str) -> str | None:
    """Return the split named by a word in `name`, as in instances_val2017 or DUTS-TR-Image."""
    words = re.findall("[a-z]+", name.lower().replace("annot", " "))  # as in SegNet's valannot
    splits = [
        split for split, pattern in _SPLIT_WORDS.items() if set(pattern.split("|")) & set(words)
    ]
    return splits[0] if len(splits) == 1 else None


def format_relative_path(path: Path, root: Path) -> str:
    """Format `path` as a value for --photos or --masks: relative to `root` if it is inside."""
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def format_cli_options(options: Mapping[str, object]) -> str:
    """Format `options` as shell-quoted command-line arguments, omitting empty values."""
    return " ".join(
        f"--{name.replace('_', '-')}{'=' if str(value)[0] == '-' else ' '}{shlex.quote(str(value))}"
        for name, value in options.items()
        if value
    )


def build_ambiguity_error(message: str, suggestions: Mapping[str, str]) -> UserError:
    """Return an error that lists `suggestions`, which maps CLI options to their effect."""
    lines = (f"{description}: {options}" for options, description in suggestions.items())
    hint = "Add one of these" if len(suggestions) > 1 else "Add this"
    return UserError(f"{message} {hint}:{format_bullets(lines)}")


def match_names(images: Mapping[str, Path], masks: Mapping[str, Path]) -> MatchResult:
    """Pair `images` with `masks` by name. Both are keyed as `index_images` returns them.

    A mask has its image's name, optionally with a suffix such as `_mask`. If no name matches, the
    words common to all names in each mapping are removed first: `21_training` and `21_manual1`.
    `images` may also be predictions.
    """
    mask_names = {name: name for name in masks if name in images}  # by image name
    for name in masks:
        if name not in images and (base_name := MASK_SUFFIX_PATTERN.sub("", name)) in images:
            mask_names.setdefault(base_name, name)
    splits = {infer_split_from_name(next(iter(names), "")) for names in (images, masks)} - {None}
    if not mask_names and len(splits) < 2:
        images_by_key, masks_by_key = _index_by_unique_part(images), _index_by_unique_part(masks)
        mask_names = {
            name: masks_by_key[key] for key, name in images_by_key.items() if key in masks_by_key
        }
    matched_masks = set(mask_names.values())
    return MatchResult(
        {
            name: Sample(images[name], masks[mask_names[name]])
            for name in images
            if name in mask_names
        },
        {name: path for name, path in images.items() if name not in mask_names},
        {name: path for name, path in masks.items() if name not in matched_masks},
    )


def _index_by_unique_part(names: Collection[str]) -> dict[str, str]:
    """Key `names` without common prefix and suffix words. Numbers stay: `a_1` is not `a_2`."""
    partitions = [name.rpartition("/") for name in names]
    stems = [stem for _, _, stem in partitions]
    suffix = _TRAILING_WORD_PATTERN.search(
        _find_common_prefix([stem[::-1] for stem in stems])[::-1]
    )
    stems = [stem.removesuffix(suffix[0]) for stem in stems] if suffix else stems
    prefix = _LEADING_WORDS_PATTERN.match(_find_common_prefix(stems))
    stems = [stem.removeprefix(prefix[0]) for stem in stems] if prefix else stems
    entries = zip(partitions, stems, names, strict=True)
    return {f"{directory}/{stem}": name for (directory, _, _), stem, name in entries if stem}


def _find_common_prefix(texts: list[str]) -> str:
    char_pairs = zip(min(texts, default=""), max(texts, default=""), strict=False)
    return "".join(char for char, _ in takewhile(lambda pair: pair[0] == pair[1], char_pairs))
