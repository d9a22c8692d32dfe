"""Benchmark `fineseg score` end to end against PySODMetrics (binary) and mmseg's IoUMetric.

    python benchmarks/scoring.py --objects DAVIS/val/gt --vessels HRF/full-size/gt \\
        --streets CamVid/val/gt [--rows ...]

The directories contain masks, from which seeded predictions are generated. CPU pinning needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
from scoring_baselines import REGION_METRICS

BASELINES_SCRIPT = Path(__file__).with_name("scoring_baselines.py")
FOUR_MEGAPIXELS = (2668, 1500)
# The source of the masks, their size, and the noise on the prediction's logits.
BINARY_CASES = {
    "objects": ("objects", FOUR_MEGAPIXELS, 0),
    "vessels": ("vessels", None, 0),
    "noisy": ("objects", FOUR_MEGAPIXELS, 4),
    "small": ("objects", (400, 300), 0),
    "huge": ("vessels", (8660, 5774), 0),
    "huge-noisy": ("vessels", (8660, 5774), 4),
}
MULTICLASS_CASES = {
    "streets": (480, 360),
    "large-streets": (2048, 1024),
}  # CamVid's size, and Cityscapes'
NUM_CLASSES = 11  # the next index is ignored
CASE_NAMES = (
    *("objects", "vessels", "noisy", "small", "workers", "start-up", "scaling", "memory"),
    *(*MULTICLASS_CASES, "detail", "report"),
)


def generate_binary_pair(
    source: Path, size: tuple[int, int] | None, noise: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Simulate a 1024² network: soft, displaced edges, false negatives and false positives."""
    from fineseg.io.binary_mask import read_binary_mask  # lazy: keeps this process small

    rng = np.random.default_rng(seed)
    target = read_binary_mask(source)
    if size:
        smooth = cv2.resize(cv2.GaussianBlur(target, (0, 0), 0.8), size)
        target = np.where(smooth > 127, np.uint8(255), np.uint8(0))

    def generate_noise(cells: int) -> np.ndarray:
        coarse = rng.standard_normal((cells, cells), np.float32)
        return cv2.resize(coarse, (1024, 1024), interpolation=cv2.INTER_CUBIC)

    resized = (
        cv2.resize(target, (1024, 1024), interpolation=cv2.INTER_AREA).astype(np.float32) / 255
    )
    y, x = np.indices(resized.shape, np.float32)
    resized = cv2.remap(
        resized, x + 0.8 * generate_noise(48), y + 0.8 * generate_noise(48), cv2.INTER_LINEAR
    )
    uncertainty = 1.5 + 8 * np.sqrt(np.abs(cv2.GaussianBlur(resized, (0, 0), 12) - resized))
    logits = (
        20 * cv2.GaussianBlur(resized, (0, 0), 1)
        - 10
        + uncertainty * (generate_noise(16) + generate_noise(64)) / 2
    )
    logits = cv2.resize(logits, target.shape[::-1])
    if noise:
        logits = logits / 3 + noise / 2 * rng.standard_normal(target.shape, np.float32)
    return np.rint(255 / (1 + np.exp(-logits))).astype(np.uint8), target


def generate_multiclass_pair(
    source: Path, size: tuple[int, int], seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a smoothed, shifted copy of the target as the prediction, and the target."""
    target = cv2.imread(str(source), cv2.IMREAD_GRAYSCALE)
    shifted = np.roll(target, np.random.default_rng(seed).integers(-4, 5, 2), (0, 1))
    coarse = cv2.medianBlur(shifted, 9) % NUM_CLASSES
    return tuple(cv2.resize(ids, size, interpolation=cv2.INTER_NEAREST) for ids in (coarse, target))


@dataclass
class Timing:
    wall: float
    cpu: float
    megabytes: float
    mean: dict[str, float]

    def __str__(self) -> str:
        return f"{self.wall:.2f} s ({self.cpu:.2f} s CPU, {self.megabytes:.0f} MB)"


@dataclass
class ScoringBenchmark:
    args: argparse.Namespace
    work_dir: Path

    @cached_property
    def cores(self) -> list[int]:
        return sorted(os.sched_getaffinity(0), reverse=True)

    def prepare_directory(self, kind: str, pair_count: int) -> Path:
        """Generate the pairs in a subprocess, since a child inherits its parent's peak RSS."""
        directory = self.work_dir / f"{kind}-{pair_count}"
        if not directory.exists():
            masks = getattr(
                self.args, "streets" if kind in MULTICLASS_CASES else BINARY_CASES[kind][0]
            )
            command = [sys.executable, __file__, "--make", kind, str(pair_count), masks, directory]
            subprocess.run(command, check=True)
        return directory

    def time_command(self, command: list[str | Path], workers: int = 1) -> Timing:
        output = self.work_dir / "scores.json"
        start = time.perf_counter()
        taskset = ["taskset", "-c", ",".join(map(str, self.cores[:workers]))]
        process = subprocess.Popen(
            [*taskset, sys.executable, *command, output], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
        if status:
            sys.exit(f"Command failed: {command}")
        mean = json.loads(output.read_text())["mean"]
        return Timing(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, mean)

    def time_fineseg(
        self, directory: Path, workers: int = 1, repeats: int = 3, options: tuple = ()
    ) -> Timing:
        """Return the run with the median wall time."""
        command = ["-m", "fineseg", "score", directory / "pred", directory / "gt"]
        command += [*options, "--overwrite", "--workers", str(workers), "--json"]
        runs = [self.time_command(command, workers) for _ in range(repeats)]
        return sorted(runs, key=lambda run: run.wall)[repeats // 2]

    def compare_with_sod(self, kind: str, pair_count: int) -> None:
        directory = self.prepare_directory(kind, pair_count)
        timing, baseline = (
            self.time_fineseg(directory),
            self.time_command([BASELINES_SCRIPT, "sod", directory]),
        )
        max_difference = max(
            abs(timing.mean[name] - baseline.mean[name]) for name in REGION_METRICS
        )
        print(
            f"{kind}, {pair_count} pairs: fineseg {timing}, PySODMetrics {baseline}: "
            f"{baseline.wall / timing.wall:.1f}× ({baseline.cpu / timing.cpu:.1f}× by CPU time); "
            f"wF {timing.mean['wF']:.3f}, HCE {timing.mean['HCE']:.0f}, "
            f"region metrics within {max_difference:.0e}"
        )

    def compare_with_mmseg(self, kind: str, pair_count: int) -> None:
        directory = self.prepare_directory(kind, pair_count)
        class_options = (
            "--classes",
            ",".join(map(str, range(NUM_CLASSES))),
            "--ignore",
            str(NUM_CLASSES),
        )
        timing, baseline = (
            self.time_fineseg(directory, options=class_options),
            self.time_command([BASELINES_SCRIPT, "mmseg", directory, str(NUM_CLASSES)]),
        )
        counting = self.time_command(
            [BASELINES_SCRIPT, "counting", directory, str(NUM_CLASSES)]
        ).mean["counting"]
        baseline_counting = baseline.mean["counting"]
        print(
            f"{kind}, {pair_count} pairs: fineseg {timing}, IoUMetric {baseline}: "
            f"{baseline.cpu / timing.cpu:.1f}×; without its imports {baseline.mean['loop']:.2f} s; "
            f"on decoded masks {counting:.3f} s against {baseline_counting:.3f} s: "
            f"{baseline_counting / counting:.1f}×; "
            f"mIoU {timing.mean['mIoU']:.2f} and {baseline.mean['mIoU']:.2f}"
        )

    def run_case(self, name: str) -> None:
        pair_count = self.args.pairs
        if name in BINARY_CASES:
            self.compare_with_sod(name, max(pair_count // 10, 1) if name == "noisy" else pair_count)
        elif name in MULTICLASS_CASES:
            self.compare_with_mmseg(name, pair_count)
        elif name == "detail":
            for kind in ("objects", "vessels"):
                command = [
                    sys.executable,
                    BASELINES_SCRIPT,
                    "detail",
                    self.prepare_directory(kind, pair_count),
                ]
                subprocess.run(command, check=True)
        elif name == "report":
            page = self.work_dir / "report.html"
            for times in (10, 100):
                repeated = repeat_dataset(self.prepare_directory("small", pair_count), times)
                timing = self.time_fineseg(repeated, repeats=1, options=("--report", page))
                print(
                    f"{times * pair_count} pairs: {timing}, "
                    f"report {page.stat().st_size / 1e6:.1f} MB"
                )
        elif name == "workers":
            for kind in ("objects", "vessels"):
                one, two = (
                    self.time_fineseg(self.prepare_directory(kind, pair_count), workers)
                    for workers in (1, 2)
                )
                print(
                    f"{kind}, {pair_count} pairs: 1 worker {one}, 2 {two}: "
                    f"{one.wall / two.wall:.2f}×"
                )
        elif name == "start-up":
            timing = self.time_fineseg(self.prepare_directory("small", 1), repeats=5)
            print(f"one 400×300 pair: {timing}")
        elif name == "scaling":
            original = self.prepare_directory("objects", pair_count)
            repeated = repeat_dataset(original, 10)
            print(
                f"{pair_count} pairs: {self.time_fineseg(original)}; "
                f"{10 * pair_count} pairs: {self.time_fineseg(repeated, repeats=1)}"
            )
        else:
            for kind in ("huge", "huge-noisy"):
                timing = self.time_fineseg(self.prepare_directory(kind, 1), repeats=1)
                print(f"{kind}, one 50-megapixel pair: {timing}")


def generate_dataset(kind: str, pair_count: str, masks: str, directory: str) -> None:
    sources = sorted(Path(masks).glob("*.png"))
    for index in range(int(pair_count)):
        source = sources[index * len(sources) // int(pair_count)]
        if kind in MULTICLASS_CASES:
            pair = generate_multiclass_pair(source, MULTICLASS_CASES[kind], index)
        else:
            pair = generate_binary_pair(source, *BINARY_CASES[kind][1:], index)
        for subdirectory, image in zip(("pred", "gt"), pair, strict=True):
            Path(directory, subdirectory).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(Path(directory, subdirectory, f"{index:04}.png")), image)


def repeat_dataset(directory: Path, times: int) -> Path:
    repeated = directory.with_name(f"{directory.name}-times-{times}")
    for path in directory.glob("*/*.png"):
        (repeated / path.parent.name).mkdir(parents=True, exist_ok=True)
        for copy in range(times):
            link = repeated / path.parent.name / f"{copy}-{path.name}"
            if not link.exists():
                link.symlink_to(path)
    return repeated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", required=True, help="masks of everyday objects, as DAVIS's")
    parser.add_argument("--vessels", required=True, help="full-size HRF masks")
    parser.add_argument("--streets", help="CamVid's masks, for the multi-class rows")
    parser.add_argument(
        "--pairs", type=int, default=100, help="pairs per row; the noisy row uses a tenth"
    )
    parser.add_argument("--rows", nargs="+", choices=CASE_NAMES, default=CASE_NAMES)
    parser.add_argument("--keep", type=Path, help="keep the generated pairs here, for another run")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as work_dir:
        benchmark = ScoringBenchmark(args, (args.keep or Path(work_dir)).absolute())
        benchmark.time_fineseg(benchmark.prepare_directory("small", 1), repeats=1)  # compile
        for name in args.rows:
            if args.streets or name not in MULTICLASS_CASES:
                benchmark.run_case(name)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--make"]:
        generate_dataset(*sys.argv[2:])
    else:
        main()
