"""The results of scoring, and their JSON format. A release may add keys, and removes none."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import fineseg
from fineseg.errors import UserError, format_bullets, format_count
from fineseg.metrics import Accumulator, Confusion, Curves, ImageScores, Overlap, average_scores
from fineseg.metrics.classes import compute_class_means
from fineseg.metrics.scores import compute_derived_scores
from fineseg.ops.masks import DEFAULT_THRESHOLD
from fineseg.utils.serialization import stored_field, to_stored

if TYPE_CHECKING:
    from fineseg.scoring.evaluator import Evaluator

MAX_LISTED_NAMES = 30
THRESHOLDS = [percent / 100 for percent in range(1, 100)]

FORMAT_VERSION = 1


def select_names(kind: str, requested: Sequence[str], available: Collection[str]) -> list[str]:
    """Validate and deduplicate `requested`. Return all of `available` if it is empty."""
    for name in requested:
        if name not in available:
            shown = list(available)[:MAX_LISTED_NAMES]
            if len(available) > MAX_LISTED_NAMES:
                shown.append("…")
            raise UserError(f"There is no {kind} named {name}. Choose from:{format_bullets(shown)}")
    return list(dict.fromkeys(requested or available))


def select_metrics(requested: Sequence[str], available: Collection[str]) -> tuple[str, ...]:
    """Parse case-insensitive, optionally comma-separated metric names, if there are any."""
    canonical = {name.lower(): name for name in available}
    names = [canonical.get(name.lower(), name) for name in ",".join(requested).split(",") if name]
    return tuple(select_names("metric", names, available)) if names else ()


@dataclass
class Pairing:
    """One method's files for one set. Dicts are keyed by file stem, and lists contain stems."""

    method: str
    set: str
    # The prediction's path, and the ground truth: a path or an annotation.
    files: dict[str, tuple[Path, Any]] = field(default_factory=dict)
    image_paths: dict[str, Path] = field(default_factory=dict)  # an image may be absent
    missing: list[str] = field(default_factory=list)
    resized: list[str] = field(default_factory=list)
    without_ground_truth: list[str] = field(default_factory=list)


@dataclass
class Result(Pairing, ABC):
    """The scores of one method on one set. `mean` holds the set's scores, by metric.

    Args:
        images: The scores by file stem, then metric.
        subsets: The results that a pooled result averages. Otherwise empty.
        bootstrap_terms: Each image's contribution to the set's sums. Kept only for comparisons.
    """

    images: dict[str, dict[str, float]] = field(default_factory=dict)
    subsets: Sequence[Result] = ()
    bootstrap_terms: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def mean(self) -> dict[str, float]:
        if self.subsets:
            return average_scores([subset.mean for subset in self.subsets])
        return self._compute_mean()

    def merge_subset(self, subset: Any) -> None:
        """Merge the same method's result on another set, with its stems prefixed as `set/stem`."""
        if subset.images:
            self.subsets = [*self.subsets, subset]
        for name, by_stem in vars(subset).items():
            if isinstance(by_stem, dict) and by_stem is not subset.bootstrap_terms:
                getattr(self, name).update(
                    {f"{subset.set}/{stem}": by_stem[stem] for stem in by_stem}
                )
        self.missing += [f"{subset.set}/{stem}" for stem in subset.missing]
        self.resized += [f"{subset.set}/{stem}" for stem in subset.resized]

    @abstractmethod
    def add(self, stem: str, scores: Any, keep_bootstrap_terms: bool) -> None: ...

    @abstractmethod
    def _compute_mean(self) -> dict[str, float]: ...

    @abstractmethod
    def compute_scores_from_terms(self, means: np.ndarray) -> dict[str, np.ndarray]:
        """Return the set's scores for each row of `means`, a weighted mean of `bootstrap_terms`."""

    @abstractmethod
    def serialize_details(self) -> dict[str, Any]:
        """Return `images` and the JSON entries specific to this result type."""

    @abstractmethod
    def rank_worst_images(self) -> list[str]:
        """Return the stems of the images with errors, worst first."""

    def get_set_notes(self) -> Iterator[str]:
        """Yield the notes that apply to every method on this set."""
        return iter(())

    def get_notes(self) -> Iterator[str]:
        counts = {
            "missing and skipped": len(self.missing),
            "resized": len(self.resized),
            "without ground truth and not scored": len(self.without_ground_truth),
        }
        for status, count in counts.items():
            if count:
                yield f"{format_count(count, 'prediction')} {status}."


@dataclass
class BinaryResult(Result):
    threshold: float = DEFAULT_THRESHOLD
    accumulator: Accumulator = field(default_factory=Accumulator)
    hce_parts: dict[str, tuple[int, ...]] = field(default_factory=dict)
    overlaps: dict[str, Overlap] = field(default_factory=dict)

    @property
    def curves(self) -> Curves:
        if self.subsets:
            return Curves(
                **average_scores([subset.curves._asdict() for subset in self._get_subsets()])
            )
        return self.accumulator.compute_curves()

    def compute_iou_curve(self) -> dict[float, float]:
        if self.subsets:
            return average_scores([subset.compute_iou_curve() for subset in self._get_subsets()])
        thresholds = sorted({*THRESHOLDS, self.threshold})
        return {
            threshold: float(self.accumulator.compute_overlap(threshold).compute_iou())
            for threshold in thresholds
        }

    def find_empty_targets(self) -> list[str]:
        """Return the stems whose ground truth has no foreground."""
        return [
            stem
            for stem, overlap in self.overlaps.items()
            if overlap.true_positives + overlap.false_negatives == 0
        ]

    def find_false_positive_images(self) -> list[str]:
        """Return the stems with an empty target but predicted foreground, largest area first."""
        stems = [stem for stem in self.find_empty_targets() if self.overlaps[stem].false_positives]
        return sorted(stems, key=lambda stem: -self.overlaps[stem].false_positives)

    def find_missed_images(self) -> list[str]:
        """Return the stems with foreground but no true positive, largest area first."""
        stems = [
            stem
            for stem, overlap in self.overlaps.items()
            if overlap.false_negatives > 0 == overlap.true_positives
        ]
        return sorted(stems, key=lambda stem: -self.overlaps[stem].false_negatives)

    def rank_worst_images(self) -> list[str]:
        """Interleave the rankings by lowest S-measure (coarse errors) and highest HCE (fine)."""
        scores, empty = self.images, set(self.find_empty_targets())
        imperfect = [s for s in scores if s not in empty and (scores[s]["MAE"] or scores[s]["HCE"])]
        by_s = sorted(imperfect, key=lambda stem: scores[stem]["S"])
        by_hce = sorted(imperfect, key=lambda stem: -scores[stem]["HCE"])
        interleaved = (stem for pair in zip(by_s, by_hce, strict=True) for stem in pair)
        return list(dict.fromkeys([*interleaved, *self.find_false_positive_images()]))

    def add(self, stem: str, scores: ImageScores, keep_bootstrap_terms: bool) -> None:
        self.images[stem], self.hce_parts[stem] = scores.values, scores.hce_parts
        self.overlaps[stem] = scores.overlap
        self.accumulator.add(scores)
        if keep_bootstrap_terms:
            terms = scores.curves.F, scores.curves.E, scores.overlap, list(scores.values.values())
            self.bootstrap_terms[stem] = np.concatenate(terms, dtype=np.float32)

    def compute_scores_from_terms(self, means: np.ndarray) -> dict[str, np.ndarray]:
        f_curve, e_curve, overlap, values = np.split(means, np.cumsum([256, 256, 3]), axis=1)
        averaged = dict(zip(next(iter(self.images.values())), values.T, strict=True))
        return averaged | compute_derived_scores(f_curve, e_curve, Overlap(*overlap.T))

    def merge_subset(self, subset: BinaryResult) -> None:
        super().merge_subset(subset)
        self.accumulator.merge(subset.accumulator)

    def serialize_details(self) -> dict[str, Any]:
        return {
            "images": {
                stem: {**self.images[stem], "HCE_parts": self.hce_parts[stem]}
                for stem in self.images
            },
            "curves": {name: curve.tolist() for name, curve in self.curves.to_dict().items()},
            "threshold": self.threshold,
            "IoU_by_threshold": self.compute_iou_curve(),
            "empty": self.find_empty_targets(),
            "false_alarms": self.find_false_positive_images(),
            "misses": self.find_missed_images(),
        }

    def get_notes(self) -> Iterator[str]:
        yield from super().get_notes()
        if empty_count := len(self.find_empty_targets()):
            yield (
                f"false positives in {len(self.find_false_positive_images()):,} of "
                f"{format_count(empty_count, 'empty image')}, and misses in "
                f"{len(self.find_missed_images()):,} of the other "
                f"{len(self.images) - empty_count:,}."
            )

    def get_set_notes(self) -> Iterator[str]:
        if empty_count := len(self.find_empty_targets()):
            count = len(self.images)
            yield (
                f"{empty_count:,} of {format_count(count, 'mask')} "
                f"{'is' if empty_count == 1 else 'are'} empty. The protocol gives those an F and a "
                f"wF of 0, so even perfect predictions score {1 - empty_count / count:.3f} in maxF "
                "and wF. Use IoU and Dice for this set."
            )

    def _compute_mean(self) -> dict[str, float]:
        return self.accumulator.mean()

    def _get_subsets(self) -> list[BinaryResult]:
        return [subset for subset in self.subsets if isinstance(subset, BinaryResult)]


@dataclass
class MulticlassResult(Result):
    classes: Sequence[str] = ()
    confusion: Confusion = field(init=False)

    def __post_init__(self) -> None:
        self.confusion = Confusion(np.zeros((len(self.classes), len(self.classes) + 1), np.int64))

    def compute_class_scores(self) -> dict[str, dict[str, float]]:
        """Return each class's IoU, precision, recall and ground truth pixel count."""
        columns = self.confusion.compute_class_scores() | {
            "pixels": self.confusion.compute_areas()[1]
        }
        return {
            name: {metric: column[index].item() for metric, column in columns.items()}
            for index, name in enumerate(self.classes)
        }

    def rank_worst_images(self) -> list[str]:
        imperfect = [stem for stem, scores in self.images.items() if scores["aAcc"] < 100]
        return sorted(imperfect, key=lambda stem: self.images[stem]["mIoU"])

    def add(self, stem: str, scores: Confusion, keep_bootstrap_terms: bool) -> None:
        self.images[stem] = scores.mean()
        self.confusion.matrix[:] += scores.matrix
        if keep_bootstrap_terms:
            self.bootstrap_terms[stem] = scores.compute_areas().astype(np.int32).ravel()

    def compute_scores_from_terms(self, means: np.ndarray) -> dict[str, np.ndarray]:
        return compute_class_means(means.reshape(len(means), 3, -1).swapaxes(0, 1))

    def merge_subset(self, subset: MulticlassResult) -> None:
        super().merge_subset(subset)
        self.confusion.matrix[:] += subset.confusion.matrix

    def serialize_details(self) -> dict[str, Any]:
        return {
            "images": self.images,
            "classes": self.compute_class_scores(),
            "confusion": self.confusion.matrix[:, :-1].tolist(),
        }

    def get_notes(self) -> Iterator[str]:
        yield from super().get_notes()
        if count := self.confusion.matrix[:, -1].sum():
            yield f"{count:,} labeled pixels were predicted as unlabeled, and count as errors."

    def _compute_mean(self) -> dict[str, float]:
        return self.confusion.mean()


@dataclass(frozen=True)
class Difference:
    """`method` minus `baseline` in `metric`, on the `count` images of `set` that both have.

    `low` and `high` bound the 95% paired bootstrap confidence interval.
    """

    set: str = stored_field("set")
    method: str = stored_field("method")
    baseline: str = stored_field("baseline")
    count: int = stored_field("count")
    metric: str = stored_field("metric")
    difference: float = stored_field("difference")
    low: float = stored_field("low")
    high: float = stored_field("high")


@dataclass(frozen=True)
class PublishedResult:
    """Scores copied from a paper, not measured here."""

    method: str = stored_field("method")
    set: str = stored_field("set")
    mean: dict[str, float] = stored_field("mean")


@dataclass(frozen=True)
class Results:
    """The output of `score_methods`, and the input of the table and figure functions.

    Args:
        results: One result per method and set, grouped by set.
        differences: Each method's differences from the baseline.
        notes: Messages about skipped, resized or excluded files.
        evaluator: The evaluator that computed the scores.
        published: The published scores to show alongside.
        value_range: The intensity range for reading high-bit-depth images.
    """

    results: list[Result]
    differences: list[Difference]
    notes: list[str]
    evaluator: Evaluator
    published: Sequence[PublishedResult] = ()
    value_range: Sequence[float] | None = None

    def group_by_set(self) -> dict[str, list[Result]]:
        sets: dict[str, list[Result]] = {}
        for result in self.results:
            sets.setdefault(result.set, []).append(result)
        return sets

    def get_input_paths(self) -> Iterator[Path]:
        """Yield the predictions, targets and images, which no output may replace."""
        for result in self.results:
            yield from result.image_paths.values()
            for pair in result.files.values():
                yield from map(Path, pair)


def as_json(results: Results) -> str:
    """Return `results` as a JSON document, with the per-image scores and curves."""
    entries = [_serialize_result(result) for result in results.results]
    document: dict[str, object] = {
        "format_version": FORMAT_VERSION,
        "fineseg": fineseg.__version__,
        "protocol": results.evaluator.protocol,
    }
    if len(entries) == 1:
        top_level_keys = ("mean", "images", "classes", "confusion")
        document |= {key: entries[0][key] for key in top_level_keys if key in entries[0]}
    document |= {
        "results": entries,
        "differences": [to_stored(difference) for difference in results.differences],
        "published": [to_stored(row) for row in results.published],
        "notes": results.notes,
    }
    return json.dumps(replace_nan_with_none(document), allow_nan=False) + "\n"


def replace_nan_with_none(value: Any) -> Any:
    """Replace NaN recursively, since JSON represents an undefined score as null."""
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, dict):
        return {key: replace_nan_with_none(item) for key, item in value.items()}
    return [replace_nan_with_none(item) for item in value] if isinstance(value, list) else value


def _serialize_result(result: Result) -> dict[str, object]:
    return {
        "method": result.method,
        "set": result.set,
        "mean": result.mean,
        "missing": result.missing,
        "resized": result.resized,
        "without_truth": result.without_ground_truth,
        **result.serialize_details(),
    }
