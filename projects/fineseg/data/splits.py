"""Assignment of images to the train and val splits, and detection of leakage between them."""

import hashlib
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from fineseg.data.layout import DatasetSplits
from fineseg.data.pairing import Sample
from fineseg.errors import UserError
from fineseg.io.files import compute_file_digest
from fineseg.utils.concurrency import get_cpu_count, map_in_threads
from fineseg.utils.progress import track_progress
from fineseg.utils.serialization import from_stored, stored_field, to_stored

DIGEST_LENGTH = 16  # hexadecimal digits
_SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}

VAL_FRACTION = 0.1
MAX_VAL_FRACTION = 0.2  # upper bound, including the images selected for rare classes
MIN_IMAGES_PER_CLASS = 3  # a class in fewer images has all of them in the train split

THUMBNAIL_SIZE = 32
INTENSITY_TOLERANCE = 2  # per thumbnail cell: above compression noise, but below motion
MIN_CONTRAST = 8  # thumbnails with a lower standard deviation match by chance
DISCRIMINATIVE_CELL_COUNT = 6
MAX_CANDIDATES = 64  # full thumbnail comparisons per val image


@dataclass(frozen=True)
class SplitManifest:
    """The digests of the images that a model was trained on, and of those it was validated on.

    A digest is in both sets if the dataset has a copy of the image in each split, or if a run
    validates on images that its initial weights were trained on.
    """

    train: frozenset[str] = stored_field("train", default=frozenset())
    val: frozenset[str] = stored_field("val", default=frozenset())

    def __or__(self, other: SplitManifest) -> SplitManifest:
        return SplitManifest(self.train | other.train, self.val | other.val)

    def __contains__(self, digest: str) -> bool:
        return digest in self.train or digest in self.val

    def to_json(self) -> dict[str, str]:
        return {key: pack_digests(digests) for key, digests in to_stored(self).items()}

    @classmethod
    def from_json(cls, document: Mapping[str, str] | None) -> SplitManifest:
        digests = {key: frozenset(unpack_digests(text)) for key, text in (document or {}).items()}
        return from_stored(cls, digests)

    @classmethod
    def from_samples(cls, train: Iterable[Sample], val: Iterable[Sample]) -> SplitManifest:
        train_digests = frozenset(compute_image_digest(sample.image_path) for sample in train)
        val_digests = frozenset(compute_image_digest(sample.image_path) for sample in val)
        return cls(train_digests, val_digests)

    @classmethod
    def from_format_1(cls, layout: DatasetSplits) -> SplitManifest:
        """Recompute the manifest of a format 1 run on `layout`, which stored none."""
        train, val = (cls().get_samples(layout, split) for split in ("train", "val"))
        return cls.from_samples({*train} - {*val}, val)

    def get_samples(
        self, layout: DatasetSplits, split: str, samples: Iterable[Sample] | None = None
    ) -> list[Sample]:
        """Return those of `samples` (default: all in `layout`) that are in `split`.

        An image that is in exactly one of the manifest's sets is in that split. Any other is in
        the split of its directory. Without a val directory, the val split is the `val` set, and
        an empty manifest selects it by file name, as format 1 did.
        """
        if split == "test":
            return layout.test
        candidates = dict.fromkeys(layout.train + layout.val if samples is None else samples)
        if not (self.train or self.val):
            val = set(layout.val) or _select_val_by_name(layout)
            train = set(layout.train) if layout.val else set(layout.train) - val
        else:
            digests = {sample: compute_image_digest(sample.image_path) for sample in candidates}
            train_only = self.train - self.val
            val_only = self.val - self.train if layout.val else self.val
            val = {sample for sample in candidates if digests[sample] in val_only}
            val |= {
                sample
                for sample in candidates.keys() & layout.val
                if digests[sample] not in train_only
            }
            train = candidates.keys() - val
        return [sample for sample in candidates if sample in (val if split == "val" else train)]

    def assign_samples(
        self, layout: DatasetSplits, class_ids: Mapping[Sample, Set[int]]
    ) -> SplitManifest:
        """Return the manifest of a run on the keys of `class_ids`. Known images keep their split.

        `class_ids` holds the classes in each sample's mask. The result's `train` includes this
        manifest's, because the model has been trained on those images too.
        """
        digests = {sample: compute_image_digest(sample.image_path) for sample in class_ids}
        if layout.val:
            val = set(self.get_samples(layout, "val", digests))
        else:
            class_ids_by_digest = defaultdict[str, set[int]](set)
            for sample, digest in digests.items():
                class_ids_by_digest[digest].update(class_ids[sample])
            val_digests = select_val_digests(class_ids_by_digest, self)
            val = {sample for sample, digest in digests.items() if digest in val_digests}
        return SplitManifest(self.train) | SplitManifest.from_samples(digests.keys() - val, val)

    def add_resaved_images(self, previous_digests: Mapping[Sample, str]) -> SplitManifest:
        """Return a copy in which each unknown image has the split of its path's previous digest."""
        resaved = {
            sample
            for sample in previous_digests
            if compute_image_digest(sample.image_path) not in self
        }
        train = {sample for sample in resaved if previous_digests[sample] in self.train}
        added = SplitManifest.from_samples(train, resaved - train)
        return self | SplitManifest(added.train, added.val - added.train)

    def select_test_samples(
        self, layout: DatasetSplits, split: str | None, previous_digests: Mapping[Sample, str]
    ) -> tuple[str, list[Sample], str]:
        """Choose the samples of `layout` on which to evaluate this manifest's model.

        Args:
            split: "train", "val", "test" or "all". By default, the model's own val split if at
                least half of it is present, or else the first non-empty one of val, test and all.
                Training images are excluded unless it is "train" or "all".
            previous_digests: The recorded digest of each path, which identifies a resaved image.

        Returns:
            The split, its samples, and a summary for the log.
        """
        all_samples = [*layout.train, *layout.val, *layout.test]
        digests = {
            sample: digest if digest in self else previous_digests.get(sample, digest)
            for sample, digest in _compute_digests(all_samples if self.train else []).items()
        }
        trained_samples = {sample for sample, digest in digests.items() if digest in self.train}
        present_val_digests = self.val & {*digests.values()}

        if (
            trained_samples
            and 2 * len(present_val_digests) >= len(self.val)
            and split in (None, "val")
        ):
            excluded = trained_samples - set(layout.val)
            candidates = [*layout.val, *layout.train] if layout.train else all_samples
            samples = [
                sample
                for sample in candidates
                if digests[sample] in present_val_digests and sample not in excluded
            ]
            missing_count = len(self.val - present_val_digests)
            note = f" {missing_count} more are missing." if missing_count else ""
            if samples:
                return "val", samples, f"Scoring the run's {len(samples)} validation images.{note}"

        includes_trained = split in ("train", "all")
        split = split or ("val" if layout.val else "test" if layout.test else "all")
        samples = all_samples if split == "all" else layout.get_samples(split)
        if split == "val" and not samples and not self.train:
            samples = sorted(_select_val_by_name(layout))
        if split == "train" and not layout.val and present_val_digests:
            val_digests = self.val - self.train
            samples = [sample for sample in samples if digests[sample] not in val_digests]
        if not samples:
            name = _SPLIT_NAMES.get(split, "")
            raise UserError(f"{layout.root} has no {name} pairs. Omit --split.")

        note, trained_count = "", len(trained_samples.intersection(samples))
        if not self.train:
            note = " The weights do not record which images they were trained on."
            if split == "all":
                note += " If they were trained on these, --split val scores the held-out 10%."
        elif trained_count and includes_trained:
            note = f" The weights were trained on {trained_count} of them."
        elif trained_count:
            samples = [sample for sample in samples if sample not in trained_samples]
            note = f" {trained_count} that the weights were trained on are excluded."
        if not samples:
            raise UserError(
                f"The weights were trained on all these images of {layout.root}. Pass other "
                "images, or score them anyway with --split all."
            )
        description = (
            f"all {len(samples)}" if split == "all" else f"the {len(samples)} {_SPLIT_NAMES[split]}"
        )
        return split, samples, f"Scoring {description} pairs of {layout.root.name}.{note}"


@dataclass(frozen=True, eq=False)
class ImageFingerprint:
    sample: Sample
    size: tuple[int, ...]
    image_checksum: int
    mask_checksum: int
    thumbnail: np.ndarray


def compute_image_digest(image_path: Path) -> str:
    stat = image_path.stat()
    return _compute_cached_digest(image_path, stat.st_ino, stat.st_size, stat.st_ctime_ns)


def pack_digests(digests: Iterable[str]) -> str:
    return "".join(sorted(set(digests)))


def unpack_digests(text: str) -> set[str]:
    return {text[start : start + DIGEST_LENGTH] for start in range(0, len(text), DIGEST_LENGTH)}


def select_val_digests(
    class_ids_by_digest: Mapping[str, Set[int]], previous: SplitManifest
) -> set[str]:
    """Select about `VAL_FRACTION` of the digests for validation, rarest classes first."""
    counts = Counter(
        class_id for class_ids in class_ids_by_digest.values() for class_id in class_ids
    )
    selected = class_ids_by_digest.keys() & (previous.val - previous.train)
    val_counts = Counter(
        class_id for digest in selected for class_id in class_ids_by_digest[digest]
    )
    # Sorting by digest gives a deterministic pseudorandom order.
    unassigned = sorted(class_ids_by_digest.keys() - previous.train - selected)
    digests_by_class = defaultdict(list)
    for digest in unassigned:
        for class_id in class_ids_by_digest[digest]:
            digests_by_class[class_id].append(digest)

    def can_move_to_val(digest: str) -> bool:
        return digest not in selected and all(
            counts[class_id] >= MIN_IMAGES_PER_CLASS
            and val_counts[class_id] < counts[class_id] // 2
            for class_id in class_ids_by_digest[digest]
        )

    def select(digest: str) -> None:
        selected.add(digest)
        val_counts.update(class_ids_by_digest[digest])

    image_count = len(class_ids_by_digest)
    target_count = max(1, round(VAL_FRACTION * image_count))
    max_count = max(target_count, MAX_VAL_FRACTION * image_count)
    for class_id, count in sorted(counts.items(), key=lambda item: item[::-1]):
        # With a single val image of a rare class, selecting the best checkpoint is nearly random.
        quota = max(round(VAL_FRACTION * count), 1 + (count >= 8)) if count < image_count else 0
        for digest in filter(can_move_to_val, digests_by_class[class_id]):
            if val_counts[class_id] >= quota or len(selected) >= max_count:
                break
            select(digest)
    for digest in filter(can_move_to_val, unassigned):
        if len(selected) >= target_count:
            break
        select(digest)
    # If the initial weights were trained on every image, reuse the previous val images.
    return selected or set(unassigned[:1]) or class_ids_by_digest.keys() & previous.val


def compute_fingerprint(sample: Sample, rgb: np.ndarray, mask_checksum: int) -> ImageFingerprint:
    gray_image = Image.fromarray(rgb).convert("L")
    resized = gray_image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR)
    thumbnail = np.asarray(resized, np.int16).reshape(-1)
    return ImageFingerprint(sample, rgb.shape, zlib.crc32(rgb.data), mask_checksum, thumbnail)


def find_duplicates(train: list[ImageFingerprint], val: list[ImageFingerprint]) -> Iterator[str]:
    if not train:
        return
    by_checksum = {(item.size, item.image_checksum): item for item in train}
    index = _NearDuplicateIndex(train)
    for query in val:
        duplicate = by_checksum.get((query.size, query.image_checksum)) or index.find_match(query)
        if duplicate:
            yield (
                f"{query.sample.image_path} is in the val split, and duplicates "
                f"{duplicate.sample.image_path} in the train split (data leakage). Remove one."
            )


@cache
def _compute_cached_digest(image_path: Path, *version: int) -> str:
    """Cached by file `version`, because the scan and each dataset hash the same images."""
    return compute_file_digest(image_path)[:DIGEST_LENGTH]


def _compute_digests(samples: Collection[Sample]) -> dict[Sample, str]:
    digests = map_in_threads(
        lambda sample: compute_image_digest(sample.image_path), samples, get_cpu_count()
    )
    return dict(zip(samples, track_progress(digests, "Reading", len(samples)), strict=True))


def _select_val_by_name(layout: DatasetSplits) -> set[Sample]:
    """Return the val split of format 1, which stored no manifest and hashed the file paths."""
    samples, root = layout.train, layout.root

    def hash_path(sample: Sample) -> bytes:
        return hashlib.sha256(os.fsencode(f"0/{os.path.relpath(sample.image_path, root)}")).digest()

    return set(sorted(samples, key=hash_path)[: max(1, round(VAL_FRACTION * len(samples)))])


class _NearDuplicateIndex:
    """Finds near-duplicate thumbnails, filtering candidates by the cells with the rarest values.

    Frames from a fixed camera are equal almost everywhere, so a global hash cannot separate them.
    """

    def __init__(self, fingerprints: list[ImageFingerprint]) -> None:
        self.fingerprints = fingerprints
        self.cells = np.stack([fingerprint.thumbnail for fingerprint in fingerprints], axis=1)
        kernel = np.ones(2 * INTENSITY_TOLERANCE + 1, np.int32)
        # For each cell and intensity, the number of images within `INTENSITY_TOLERANCE` of it.
        self.intensity_counts = np.stack(
            [np.convolve(np.bincount(cell, minlength=256), kernel, "same") for cell in self.cells]
        )
        self.rarest_cells = np.array(
            [self._get_match_counts(fingerprint).argmin() for fingerprint in fingerprints]
        )
        self.sizes = np.array([hash(fingerprint.size) for fingerprint in fingerprints])
        self.mask_checksums = np.array([fingerprint.mask_checksum for fingerprint in fingerprints])

    def _get_match_counts(self, fingerprint: ImageFingerprint) -> np.ndarray:
        return self.intensity_counts[np.arange(THUMBNAIL_SIZE**2), fingerprint.thumbnail]

    def find_match(self, query: ImageFingerprint) -> ImageFingerprint | None:
        if query.thumbnail.std() < MIN_CONTRAST:
            return None
        first, *others = self._get_match_counts(query).argsort()[:DISCRIMINATIVE_CELL_COUNT]
        indices = np.flatnonzero(
            abs(self.cells[first] - query.thumbnail[first]) <= INTENSITY_TOLERANCE
        )
        # Frames may differ only in a small object, so images of equal size need equal masks too.
        indices = indices[
            (self.sizes[indices] != hash(query.size))
            | (self.mask_checksums[indices] == query.mask_checksum)
        ]
        for cell in (*others, None):
            cells = self.rarest_cells[indices] if cell is None else cell
            indices = indices[
                abs(self.cells[cells, indices] - query.thumbnail[cells]) <= INTENSITY_TOLERANCE
            ]
        for index in indices[:MAX_CANDIDATES]:
            candidate = self.fingerprints[index]
            if abs(candidate.thumbnail - query.thumbnail).max() <= INTENSITY_TOLERANCE:
                return candidate
        return None
