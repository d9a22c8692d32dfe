"""The runner's adapters of `scoring.Evaluator`, and its metrics that only save predictions.

Each metric appends one result per image, as distributed evaluation requires.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from mmengine.dist import get_world_size
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.runner import Runner
from mmseg.registry import METRICS

from fineseg import metrics
from fineseg.checkpoint.metadata import ModelMetadata
from fineseg.data.label_schema import LabelSchema
from fineseg.data.pairing import Sample
from fineseg.engine.hooks.logging import log_to_console
from fineseg.errors import UserError
from fineseg.io.image import write_png
from fineseg.io.mask import IGNORE_INDEX
from fineseg.io.output_writer import OutputWriter
from fineseg.models.postprocess import (
    compute_foreground_probability,
    probability_to_uint8,
    require_finite,
)
from fineseg.ops.masks import DEFAULT_THRESHOLD
from fineseg.scoring.api import build_evaluator, summarize_results
from fineseg.scoring.evaluator import BinaryEvaluator, Evaluator, MulticlassEvaluator
from fineseg.scoring.results import Pairing, Result, Results
from fineseg.utils.concurrency import get_cpu_count

SampleDict = dict[str, Any]
SampleScores = tuple[str, str, Any, bool]  # subset, name, scores, and whether pixels were ignored


class EvaluatorMetric(BaseMetric):
    """Scores the runner's samples with `evaluator` on threads, concurrently with inference.

    It reports no score to the runner. After `evaluate`, rank 0 has the scores in `subset_results`.
    """

    default_prefix = ""

    def __init__(
        self,
        evaluator: Evaluator,
        output_dir: str | None = None,
        overwrite: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.evaluator, self.output_dir = evaluator, output_dir
        self.writer = OutputWriter(overwrite)
        self.workers = max(1, min(8, get_cpu_count() // get_world_size()))
        self.pool = ThreadPoolExecutor(self.workers)
        self.pending: deque[Future[SampleScores]] = deque()
        self.subset_results: dict[str, Result] = {}

    def process(self, data_batch: Any, data_samples: Sequence[SampleDict]) -> None:
        binary = isinstance(self.evaluator, BinaryEvaluator)
        for sample in data_samples:
            labels = _get_target(sample)
            output = sample["seg_logits" if binary else "pred_sem_seg"]["data"]
            if len(output) > 2 or output.shape[1:] != labels.shape:
                raise UserError(
                    f"{sample['img_path']}: {type(self).__name__} needs one or two channels at the "
                    f"mask's size {list(labels.shape)}, not {list(output.shape)}. Load the mask "
                    "after resizing."
                )
            # Drop the tensors, so that a pending sample holds no device memory.
            paths = {key: sample.get(key) for key in ("name", "img_path", "seg_map_path")}
            prediction = _get_prediction(sample, binary)
            self.pending.append(self.pool.submit(self._score_sample, paths, prediction, labels))
        self._collect_results(max_pending=2 * self.workers)

    def _score_sample(
        self, sample: SampleDict, prediction: np.ndarray, labels: np.ndarray
    ) -> SampleScores:
        subset = _get_subset(sample, self.dataset_meta)
        if self.output_dir:
            _save_prediction(self.writer, Path(self.output_dir, subset), sample, prediction)
        if isinstance(self.evaluator, MulticlassEvaluator):
            source = sample["seg_map_path"] or sample["img_path"]
            target, valid_mask = self.evaluator.check_indices(labels, source), None
        else:
            target, valid_mask = _split_binary_target(labels)
        scores = self.evaluator.process(prediction, target, valid_mask)
        return subset, _get_name(sample), scores, valid_mask is not None

    def _collect_results(self, max_pending: int) -> None:
        while len(self.pending) > max_pending:
            self.results.append(self.pending.popleft().result())

    def evaluate(self, size: int) -> dict[str, float]:
        self._collect_results(max_pending=0)
        return super().evaluate(size)

    def compute_metrics(self, results: list[SampleScores]) -> dict[str, float]:
        has_ignored = any(has_ignored for *_, has_ignored in results)
        if has_ignored and not any(scores.histogram_counts[1].any() for _, _, scores, _ in results):
            raise UserError(
                f"The masks contain only 0 and {IGNORE_INDEX}, and {IGNORE_INDEX} is the ignore "
                "index. Load them with LoadMask, which returns 0 and 1."
            )
        subsets = dict.fromkeys(subset for subset, *_ in results)
        self.subset_results = {
            name: self.evaluator.create_result(Pairing("", name)) for name in subsets
        }
        for subset, name, scores, _ in results:
            self.subset_results[subset].add(name, scores, keep_bootstrap_terms=False)
        return {}


@METRICS.register_module()
class DISMetric(EvaluatorMetric):
    """Reports maxF, wF, MAE, S, meanE and HCE, for one-channel and two-class heads.

    A dataset with several subsets is reported per subset.

    Args:
        output_dir: Save the probability maps here, with a subdirectory per subset.
        keep_results: Unused. mmseg's `test.py --out` passes it.
        extra: Additional metrics, such as IoU and Dice. `fineseg score --help` lists them.
        threshold: The probability threshold for IoU and Dice.
        overwrite: Also replace files that fineseg did not write, or that were edited.
    """

    def __init__(
        self,
        output_dir: str | None = None,
        keep_results: bool = False,
        extra: Sequence[str] = (),
        threshold: float = DEFAULT_THRESHOLD,
        overwrite: bool = False,
        **kwargs: Any,
    ) -> None:
        if unknown := set(extra) - set(metrics.ALL_METRICS):
            raise UserError(
                f"DISMetric has no metric {unknown.pop()}. "
                f"Choose from {', '.join(metrics.ALL_METRICS)}."
            )
        self.metric_names, self.threshold = (*metrics.METRICS, *extra), threshold
        super().__init__(
            BinaryEvaluator(threshold, self.metric_names), output_dir, overwrite, **kwargs
        )

    def compute_metrics(self, results: list[SampleScores]) -> dict[str, float]:
        super().compute_metrics(results)
        summary = summarize_results(self.evaluator, list(self.subset_results.values()))
        means = {result.set: result.mean for result in summary.results}
        return {
            f"{subset}/{name}".lstrip("/"): float(mean[name])
            for subset, mean in means.items()
            for name in self.metric_names
        }


@METRICS.register_module()
class LabelIdWriter(BaseMetric):
    """Saves each prediction with the dataset's original label ids, as evaluation servers require.

    Args:
        output_dir: The directory for the PNG files.
        file_ids: The label id to write for each class index.
        keep_results: Unused. mmseg's `test.py --out` passes it.
        overwrite: Also replace files that fineseg did not write, or that were edited.
    """

    default_prefix = ""

    def __init__(
        self,
        output_dir: str,
        file_ids: Sequence[int] = range(256),
        keep_results: bool = False,
        overwrite: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.file_ids, self.output_dir = np.array(file_ids, np.uint8), output_dir
        self.writer = OutputWriter(overwrite)

    def process(self, data_batch: Any, data_samples: Sequence[SampleDict]) -> None:
        for sample in data_samples:
            ids = self.file_ids[sample["pred_sem_seg"]["data"][0].long().cpu().numpy()]
            ids = ids + bool(sample.get("reduce_zero_label"))
            _save_prediction(self.writer, Path(self.output_dir), sample, ids)
            self.results.append(True)  # mmengine drops None when it gathers

    def compute_metrics(self, results: list[bool]) -> dict[str, float]:
        log_to_console(
            MMLogger.get_current_instance(),
            f"Wrote {len(results)} predictions to {self.output_dir}",
        )
        return {}


@METRICS.register_module()
class MapKeeper(BaseMetric):
    """Saves each prediction and target to a temporary directory, for `test` to visualize.

    After `evaluate` on rank 0, `maps` holds each prediction and its sample, and `scored_files` the
    prediction and target as they were scored. Both are keyed by subset, then name.

    Args:
        folder: The temporary directory.
        foreground: Whether the model is binary. If so, probability maps are saved.
    """

    default_prefix = ""

    def __init__(self, folder: str, foreground: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.directory, self.is_binary = Path(folder), foreground
        self.maps = defaultdict[str, dict[str, tuple[Path, Sample]]](dict)
        self.scored_files = defaultdict[str, dict[str, tuple[Path, Path]]](dict)

    def process(self, data_batch: Any, data_samples: Sequence[SampleDict]) -> None:
        for sample in data_samples:
            subset, name = _get_subset(sample, self.dataset_meta), _get_name(sample)
            prediction = _get_prediction(sample, self.is_binary)
            arrays = {"prediction": prediction}
            if "gt_sem_seg" in sample:
                arrays["target"] = _get_target(sample)
                if self.is_binary:
                    target, valid_mask = _split_binary_target(arrays["target"])
                    arrays["target"] = target * np.uint8(255)
                    if valid_mask is not None:
                        arrays["masked"] = prediction * valid_mask
            paths = {kind: self.directory / kind / subset / f"{name}.png" for kind in arrays}
            for kind, array in arrays.items():
                write_png(paths[kind], array)
            self.results.append((subset, name, Path(sample["img_path"]), paths))

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        for subset, name, image_path, paths in results:
            prediction, target = paths["prediction"], paths.get("target", Path())
            self.maps[subset][name] = prediction, Sample(image_path, target)
            self.scored_files[subset][name] = paths.get("masked", prediction), target
        return {}


class ScoringHook(Hook):
    """Collects a test's per-image scores. It reuses the config's `DISMetric`, if there is one.

    Args:
        metadata: The model's metadata. Its classes and palette are replaced by the dataset's.
        columns: The metrics to tabulate. Empty selects the defaults, and None disables scoring.
        keeper: A `MapKeeper` to add to the test's metrics.
    """

    def __init__(
        self, metadata: ModelMetadata, columns: Sequence[str] | None, keeper: MapKeeper | None
    ) -> None:
        self.description, self.columns, self.keeper = metadata, columns, keeper
        self.metric: EvaluatorMetric | None = None

    def before_test(self, runner: Runner) -> None:
        dataset_meta = runner.test_evaluator.dataset_meta or {}
        test_metrics = runner.test_evaluator.metrics
        self.description = replace(
            self.description,
            classes=dataset_meta.get("classes") or [],
            palette=dataset_meta.get("palette") or [],
        )
        if self.columns is not None:
            self.metric = self._configure_metric(test_metrics, self.columns)
        for metric in (self.metric, self.keeper):
            if metric and metric not in test_metrics:
                # As in the runner's `build_evaluator`.
                metric.dataset_meta, metric.collect_device = dataset_meta, "gpu"
                test_metrics.append(metric)

    def _configure_metric(self, test_metrics: list[Any], columns: Sequence[str]) -> EvaluatorMetric:
        metadata = self.description
        if not metadata.is_binary:
            self.evaluator = build_evaluator(
                LabelSchema.from_classes(metadata.classes, metadata.palette), metrics=columns
            )
            return EvaluatorMetric(self.evaluator)
        metric = next((metric for metric in test_metrics if isinstance(metric, DISMetric)), None)
        # If the metric reports IoU or Dice, the tables must agree with it.
        has_threshold = metric and {"IoU", "Dice"} & {*metric.metric_names}
        threshold = metric.threshold if metric and has_threshold else metadata.threshold
        self.evaluator = BinaryEvaluator(threshold, columns)
        if not metric:
            return EvaluatorMetric(self.evaluator)
        metric.evaluator = BinaryEvaluator(
            threshold, (*metric.metric_names, *self.evaluator.columns)
        )
        return metric

    def get_results(self, method: str, default_set_name: str) -> Results | None:
        """Return the scores, or None if nothing was scored or the rank is not 0."""
        if not (self.metric and self.metric.subset_results):
            return None
        for subset, result in self.metric.subset_results.items():
            result.method, result.set = method, subset or default_set_name
            if self.keeper:
                maps = self.keeper.maps[subset]
                result.files = self.keeper.scored_files[subset]
                result.image_paths = {name: sample.image_path for name, (_, sample) in maps.items()}
        results = list(self.metric.subset_results.values())
        return summarize_results(
            self.evaluator, results, self.description.preprocessing.value_range
        )


@METRICS.register_module()
class ValidationLoss(BaseMetric):
    """Reports the cross-entropy of the final prediction as `val_cross_entropy`.

    The key is not `loss`, because mmengine would smooth it.
    """

    default_prefix = ""

    def process(self, data_batch: Any, data_samples: Sequence[SampleDict]) -> None:
        for sample in data_samples:
            logits = sample["seg_logits"]["data"].float().nan_to_num()  # a hook reports NaN
            labels = sample["gt_sem_seg"]["data"].to(logits)
            labels = F.interpolate(labels[None], logits.shape[1:], mode="nearest-exact")[0]
            if len(logits) == 1:
                losses = F.binary_cross_entropy(
                    logits.clamp(1e-6, 1 - 1e-6), labels.clamp(max=1), reduction="none"
                )
            else:
                losses = F.cross_entropy(
                    logits[None], labels.long(), ignore_index=IGNORE_INDEX, reduction="none"
                )
            valid_mask = labels != IGNORE_INDEX
            self.results.append((losses[valid_mask].sum().item(), valid_mask.sum().item()))

    def compute_metrics(self, results: list[tuple[float, int]]) -> dict[str, float]:
        total_loss, pixel_count = np.sum(results, 0)
        return {"val_cross_entropy": float(total_loss / max(1, pixel_count))}


def _get_subset(sample: SampleDict, dataset_meta: dict[str, Any] | None) -> str:
    """Return the sample's subset name, or an empty string unless the dataset has several."""
    has_several = len((dataset_meta or {}).get("subsets", ())) > 1
    return Path(sample["img_path"]).parent.parent.name if has_several else ""


def _get_name(sample: SampleDict) -> str:
    return sample.get("name") or Path(sample["img_path"]).stem


def _get_prediction(sample: SampleDict, binary: bool) -> np.ndarray:
    if not binary:
        return sample["pred_sem_seg"]["data"][0].byte().cpu().numpy()
    require_finite(sample["seg_logits"]["data"], sample["img_path"])
    probability = compute_foreground_probability(sample["seg_logits"]["data"])
    return probability_to_uint8(probability).cpu().numpy()


def _get_target(sample: SampleDict) -> np.ndarray:
    if "gt_sem_seg" not in sample:
        raise UserError(
            f"{sample['img_path']} has no ground truth to score. Load it in the test pipeline."
        )
    return sample["gt_sem_seg"]["data"][0].byte().cpu().numpy()


def _split_binary_target(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the foreground and the `valid_mask`, which is None if no pixel is ignored."""
    if labels.max() != IGNORE_INDEX:
        return labels > 0, None
    valid_mask = labels != IGNORE_INDEX
    return (labels > 0) & valid_mask, valid_mask


def _save_prediction(
    writer: OutputWriter, directory: Path, sample: SampleDict, prediction: np.ndarray
) -> None:
    path = directory / f"{_get_name(sample)}.png"
    writer.check_replaceable([path], filter(None, map(sample.get, ("img_path", "seg_map_path"))))
    writer.write_png(path, prediction)
