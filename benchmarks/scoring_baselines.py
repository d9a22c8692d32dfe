"""The baselines that `scoring.py` compares fineseg with. Each runs in its own process."""

import json
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

REGION_METRICS = ("maxF", "wF", "MAE", "S", "meanE")


def read_pairs(directory: str) -> Iterator[list[np.ndarray]]:
    for path in sorted(Path(directory, "gt").iterdir()):
        paths = Path(directory, "pred", path.name), path
        yield [cv2.imread(str(file), cv2.IMREAD_GRAYSCALE) for file in paths]


def measure_cpu_time(function: Callable[..., object], *arguments: object) -> float:
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def run_sod(directory: str, output: str) -> None:
    import py_sod_metrics as sod

    warnings.simplefilter("ignore")
    metrics = [sod.Fmeasure(), sod.WeightedFmeasure(), sod.MAE(), sod.Smeasure()]
    metrics += [sod.Emeasure(), sod.HumanCorrectionEffortMeasure()]
    for pair in read_pairs(directory):
        for metric in metrics:
            metric.step(*pair)
    results = {name: value for metric in metrics for name, value in metric.get_results().items()}
    values = results["fm"]["curve"].max(), results["wfm"], results["mae"], results["sm"]
    mean = dict(zip(REGION_METRICS, (*values, results["em"]["curve"].mean()), strict=True))
    Path(output).write_text(json.dumps({"mean": mean}))


def run_mmseg(directory: str, num_classes: str, output: str) -> None:
    """Run IoUMetric, and also record the CPU time of its file loop and of its counting."""
    import torch
    from mmseg.evaluation import IoUMetric

    metric = IoUMetric(ignore_index=int(num_classes))
    metric.dataset_meta = {"classes": list(map(str, range(int(num_classes))))}
    start, counting_time, count = time.process_time(), 0.0, 0
    for pair in read_pairs(directory):
        prediction, target = ({"data": torch.from_numpy(ids)} for ids in pair)
        counting_time += measure_cpu_time(
            metric.process, {}, [{"pred_sem_seg": prediction, "gt_sem_seg": target}]
        )
        count += 1
    mean = {"mIoU": float(metric.evaluate(count)["mIoU"]), "counting": counting_time}
    Path(output).write_text(json.dumps({"mean": mean | {"loop": time.process_time() - start}}))


def run_counting(directory: str, num_classes: str, output: str) -> None:
    """Time `count_confusion` on decoded masks."""
    from fineseg.metrics import count_confusion

    def score_pair(*pair: np.ndarray) -> None:
        count_confusion(*pair, int(num_classes)).mean()

    score_pair(*next(read_pairs(directory)))
    mean = {"counting": sum(measure_cpu_time(score_pair, *pair) for pair in read_pairs(directory))}
    Path(output).write_text(json.dumps({"mean": mean}))


def run_detail(directory: str) -> None:
    """Time BIoU, mBA and clDice from 8-bit arrays, against the tests' reference versions."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from fineseg.metrics.binary import OPTIONAL_METRIC_FUNCTIONS
    from fineseg.metrics.ground_truth import BinaryMask
    from metrics.reference_detail import REFERENCE_METRICS

    cv2.setNumThreads(1)
    np.empty(31 << 20, np.uint8)  # as in `evaluate_pairings`, for both implementations
    pairs = [pair for pair, _ in zip(read_pairs(directory), range(4), strict=False)]

    def score_pairs(score: Callable[..., float], prepare: Callable[..., object]) -> None:
        for pair in pairs:
            score(*(prepare(array > 128) for array in pair))

    for name, reference in REFERENCE_METRICS.items():
        duration = min(
            measure_cpu_time(score_pairs, OPTIONAL_METRIC_FUNCTIONS[name], BinaryMask)
            for _ in range(3)
        ) / len(pairs)
        reference_duration = min(
            measure_cpu_time(score_pairs, reference, np.asarray) for _ in range(2)
        ) / len(pairs)
        print(
            f"{Path(directory).name}, {name}: {duration * 1e3:.1f} ms, "
            f"reference {reference_duration * 1e3:.0f} ms: {reference_duration / duration:.0f}×"
        )


if __name__ == "__main__":
    cases = {"sod": run_sod, "mmseg": run_mmseg, "counting": run_counting, "detail": run_detail}
    cases[sys.argv[1]](*sys.argv[2:])
