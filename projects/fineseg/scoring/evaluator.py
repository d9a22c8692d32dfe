"""`Evaluator`, which scores binary and multi-class predictions, and its loop over files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from fineseg import metrics
from fineseg.errors import UserError
from fineseg.io.binary_mask import read_binary_mask, read_prediction
from fineseg.io.files import StrPath
from fineseg.io.mask import IGNORE_INDEX, read_label_map
from fineseg.metrics import (
    CLASS_METRICS,
    CLASS_PROTOCOL,
    Confusion,
    ImageScores,
    Truth,
    count_confusion,
    score_pair,
)
from fineseg.ops.masks import DEFAULT_THRESHOLD, check_threshold
from fineseg.scoring.layout import raise_file_errors, resize_to_shape
from fineseg.scoring.results import BinaryResult, MulticlassResult, Pairing, Result, select_metrics
from fineseg.utils.concurrency import get_cpu_count, map_in_threads
from fineseg.utils.progress import track_progress

if TYPE_CHECKING:
    from fineseg.data.label_schema import LabelSchema


class Evaluator(ABC):
    """Scores one type of prediction. It is stateless, so threads may share it.

    The runner's metrics, a predictor and saved files all feed `process`, and a `Result` accumulates
    its return values. `columns` are the metrics that tables show.
    """

    protocol: str
    columns: tuple[str, ...]
    main_columns: tuple[str, ...]  # for the narrower LaTeX and difference tables
    overlap_metric: str  # IoU or mIoU

    @abstractmethod
    def read_target(self, mask: Path) -> np.ndarray: ...

    @abstractmethod
    def read_prediction(self, path: Path, shape: tuple[int, ...] | None) -> np.ndarray:
        """Read `path`, and resize it to `shape` unless that is None."""

    @abstractmethod
    def process(
        self, prediction: np.ndarray, target: Any, valid_mask: np.ndarray | None = None
    ) -> ImageScores | Confusion:
        """Score one image, and return what `Result.add` takes.

        Args:
            prediction: H×W uint8: foreground probabilities from 0 to 255, or class indices.
            target: The H×W ground truth, or the result of `prepare_target` for it.
            valid_mask: H×W bool. Pixels where it is False are ignored.
        """

    def prepare_target(self, target: np.ndarray) -> Any:
        """Return `target` in a form that shares work between several calls of `process`."""
        return target

    @abstractmethod
    def create_result(self, pairing: Pairing) -> Result:
        """Return an empty result for `pairing`."""

    def pool_results(self, name: str, method: str, subsets: Sequence[Result]) -> Result:
        """Merge one method's results on `subsets` into a result for the set `name`."""
        pooled = self.create_result(Pairing(method, name))
        for subset in subsets:
            pooled.merge_subset(subset)
        return pooled


class BinaryEvaluator(Evaluator):
    protocol, overlap_metric = metrics.PROTOCOL, "IoU"

    def __init__(
        self,
        threshold: float = DEFAULT_THRESHOLD,
        columns: Sequence[str] = (),
        read_soft_mask: Callable[[Any], np.ndarray] = read_binary_mask,
    ) -> None:
        check_threshold(threshold)
        selected = select_metrics(columns, metrics.ALL_METRICS)
        self.columns = selected or metrics.METRICS + metrics.EXTRA_METRICS
        self.main_columns = selected or metrics.METRICS
        self.threshold, self.read_soft_mask = threshold, read_soft_mask

    def read_target(self, mask: Path) -> np.ndarray:
        return self.read_soft_mask(mask)

    def read_prediction(self, path: Path, shape: tuple[int, ...] | None) -> np.ndarray:
        return resize_to_shape(read_prediction(path), shape, Image.Resampling.BILINEAR)

    def prepare_target(self, target: np.ndarray | Truth) -> Truth:
        return target if isinstance(target, Truth) else Truth(target)

    def process(
        self,
        prediction: np.ndarray,
        target: np.ndarray | Truth,
        valid_mask: np.ndarray | None = None,
    ) -> ImageScores:
        if valid_mask is not None:
            # As background in both, an ignored pixel is no false positive or false negative.
            prediction = prediction * valid_mask
            target = self.prepare_target(target).mask & valid_mask
        return score_pair(prediction, target, self.threshold, self.columns)

    def create_result(self, pairing: Pairing) -> BinaryResult:
        return BinaryResult(**vars(pairing), threshold=self.threshold)


class MulticlassEvaluator(Evaluator):
    protocol, overlap_metric = CLASS_PROTOCOL, "mIoU"

    def __init__(
        self, label_schema: LabelSchema, columns: Sequence[str] = (), is_color_coded: bool = False
    ) -> None:
        """With `is_color_coded`, predictions are decoded by color instead of by index."""
        self.label_schema, self.is_color_coded = label_schema, is_color_coded
        self.columns = self.main_columns = select_metrics(columns, CLASS_METRICS) or CLASS_METRICS

    def read_target(self, mask: Path) -> np.ndarray:
        return self.check_indices(self.label_schema.read(mask), mask)

    def read_prediction(self, path: Path, shape: tuple[int, ...] | None) -> np.ndarray:
        indices = self.check_indices(
            read_label_map(path, self.label_schema.palette, self.is_color_coded), path
        )
        return resize_to_shape(indices, shape, Image.Resampling.NEAREST)

    def process(
        self, prediction: np.ndarray, target: np.ndarray, valid_mask: np.ndarray | None = None
    ) -> Confusion:
        if valid_mask is not None:
            target = np.where(valid_mask, target, np.uint8(IGNORE_INDEX))
        return count_confusion(prediction, target, self.label_schema.num_classes)

    def create_result(self, pairing: Pairing) -> MulticlassResult:
        return MulticlassResult(**vars(pairing), classes=self.label_schema.classes)

    def get_color_table(self) -> np.ndarray:
        """Return 256×3 colors. Ignored indices get black, white or gray: the first unused one."""
        palette = self.label_schema.palette
        unused_grays = (gray for gray in (0, 255, *range(128, 255)) if (gray,) * 3 not in palette)
        colors = np.full((256, 3), next(unused_grays, 0), np.uint8)
        colors[: len(palette)] = palette
        return colors

    def check_indices(self, indices: np.ndarray, path: StrPath) -> np.ndarray:
        """Return `indices`. Raise `UserError` if one is neither a class index nor ignored."""
        num_classes = self.label_schema.num_classes
        # Adding 1 wraps `IGNORE_INDEX` (255) to 0.
        if indices.max() >= num_classes and (indices + np.uint8(1)).max() > num_classes:
            invalid = np.setdiff1d(
                indices[indices >= num_classes], [*self.label_schema.ignored_ids, IGNORE_INDEX]
            )
            if invalid.size:
                raise UserError(
                    f"{path} contains the index {invalid[0]}, but the classes are 0 to "
                    f"{num_classes - 1}. List every class in --classes, or pass the index "
                    "to --ignore."
                )
        return indices


def evaluate_pairings(
    evaluator: Evaluator,
    pairings: Sequence[Pairing],
    workers: int | None,
    predictions: Iterable[np.ndarray] | None = None,
) -> list[Result]:
    """Score the files of `pairings` on threads, and return a result for each pairing.

    Args:
        predictions: A stream of arrays to score instead of the prediction files of a single
            pairing, in the order of its `files`.
    """
    if workers is not None and workers < 1:
        raise UserError(f"--workers must be 1 or more, not {workers}.")
    results = [evaluator.create_result(pairing) for pairing in pairings]
    jobs = _build_jobs(results)
    # Some errors appear only on decoding. After one, files are only read, to report them all.
    errors: set[str] = set()

    def score_job(job: _ScoringJob, prediction: np.ndarray | None) -> list[Any]:
        arrays = _read_job_arrays(evaluator, job, prediction, errors)
        if errors:
            return []
        target = evaluator.prepare_target(arrays[0])
        return [evaluator.process(array, target) for array in arrays[1:]]

    # Freeing a large block raises glibc's mmap threshold, so that memory is reused between images.
    # Otherwise every array is unmapped, and the threads contend on page faults.
    np.empty(31 << 20, np.uint8)
    has_several_methods = len({result.method for result in results}) > 1
    inputs = zip(jobs, [None] * len(jobs) if predictions is None else predictions, strict=True)
    outputs = map_in_threads(lambda item: score_job(*item), inputs, workers or get_cpu_count())
    for job_scores, job in zip(track_progress(outputs, "Scoring", len(jobs)), jobs, strict=True):
        for scores, (result, *_) in zip(job_scores, job.predictions, strict=False):
            result.add(job.stem, scores, keep_bootstrap_terms=has_several_methods)
    raise_file_errors(sorted(errors))
    return results


@dataclass
class _ScoringJob:
    """One target with every method's prediction, so that it is decoded and skeletonized once."""

    stem: str
    target: Path
    predictions: list[tuple[Result, Path, bool]] = field(default_factory=list)  # bool: resize it


def _build_jobs(results: list[Result]) -> list[_ScoringJob]:
    jobs: dict[tuple[str, str], _ScoringJob] = {}
    for result in results:
        resized = set(result.resized)
        for stem, (prediction, target) in result.files.items():
            job = jobs.setdefault((result.set, stem), _ScoringJob(stem, target))
            job.predictions.append((result, prediction, stem in resized))
    return list(jobs.values())


def _read_job_arrays(
    evaluator: Evaluator, job: _ScoringJob, prediction: np.ndarray | None, errors: set[str]
) -> list[np.ndarray]:
    """Return the target followed by the predictions. Add failures to `errors`."""
    arrays, shape = [], None
    try:
        arrays.append(evaluator.read_target(job.target))
        shape = arrays[0].shape
    except UserError as error:
        errors.add(str(error))
    for _, path, resize in job.predictions:
        try:
            arrays.append(
                evaluator.read_prediction(path, shape if resize else None)
                if prediction is None
                else prediction
            )
        except UserError as error:
            errors.add(str(error))
            continue
        if shape and (actual := arrays[-1].shape) != shape:
            errors.add(
                f"{job.target} is {shape[1]}×{shape[0]}, but its image and prediction are "
                f"{actual[1]}×{actual[0]}. Save the mask at the image's size."
            )
    return arrays
