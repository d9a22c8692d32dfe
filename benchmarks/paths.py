"""Time the command, the Python API and exported files on small, large and mixed-size images.

    python benchmarks/paths.py WEIGHTS [FILE.onnx ...] [--own-scale]

Each result is the time per image, from a JPEG to a saved mask. Each is measured in a new process,
since a runtime is slower on its first input of each size. Start-up is timed separately, as a whole
command on one small image with a warm cache.
"""

import argparse
import logging
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from logging.handlers import BufferingHandler
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from timeit import repeat

import numpy as np

import fineseg
from fineseg.benchmark.context import write_synthetic_image
from fineseg.inference.backends.onnx_runtime import OnnxSession
from fineseg.inference.batch import predict_files
from fineseg.inference.postprocess import to_class_indices
from fineseg.io.image import read_image, write_png
from fineseg.ops.masks import DEFAULT_THRESHOLD
from fineseg.utils.concurrency import get_cpu_count

IMAGE_COUNT = 16
SIZES = {
    "small": [(480, 640)] * IMAGE_COUNT,
    "large": [(3000, 4000)] * IMAGE_COUNT,
    "mixed": [(480 + 61 * index, 1500 - 47 * index) for index in range(IMAGE_COUNT)],
}


def time_command(weights: Path, own_scale: bool, image_paths: list[Path]) -> float:
    """Return the seconds from the log record that follows loading to the last written file."""
    logger, handler = logging.getLogger(predict_files.__module__), BufferingHandler(capacity=100)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    output_dir = image_paths[0].with_name("out")
    predict_files(weights, image_paths, output_dir, "mask", own_scale=own_scale, overwrite=True)
    logger.removeHandler(handler)
    return time.time() - handler.buffer[0].created


def time_python_api(weights: Path, own_scale: bool, image_paths: list[Path]) -> float:
    model = fineseg.load(weights, own_scale=own_scale)
    return time_serial_loop(
        lambda image_path: to_class_indices(model(image_path), model.description), image_paths
    )


def time_onnxruntime(onnx_path: Path, image_paths: list[Path]) -> float:
    session = OnnxSession(onnx_path, get_cpu_count())

    def predict_mask(image_path: Path) -> np.ndarray:
        result = session(read_image(image_path)[None])[0][0]
        return (result > DEFAULT_THRESHOLD if result.dtype.kind == "f" else result).astype(np.uint8)

    return time_serial_loop(predict_mask, image_paths)


def time_serial_loop(predict_mask: Callable[[Path], np.ndarray], image_paths: list[Path]) -> float:
    start = time.perf_counter()
    for image_path in image_paths:
        write_png(image_path.with_suffix(".png"), predict_mask(image_path))
    return time.perf_counter() - start


def time_start_up(weights: Path, own_scale: bool, image_path: Path) -> float:
    arguments = ["predict", weights, image_path, "-o", image_path.with_name("out"), "--overwrite"]
    if own_scale:
        arguments.append("--own-scale")
    command = [sys.executable, "-m", "fineseg", *map(str, arguments)]
    times = repeat(partial(subprocess.run, command, check=True, capture_output=True), number=1)
    return median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("exported", type=Path, nargs="*")
    parser.add_argument("--own-scale", action="store_true")
    parser.add_argument("--only", nargs="+", choices=SIZES, default=SIZES)
    args = parser.parse_args()
    cases = {
        "the command": partial(time_command, args.weights, args.own_scale),
        "a Python loop": partial(time_python_api, args.weights, args.own_scale),
    }
    for path in args.exported:
        cases[f"the command, {path.name}"] = partial(time_command, path, args.own_scale)
        cases[f"ONNX Runtime alone, {path.name}"] = partial(time_onnxruntime, path)
    with TemporaryDirectory() as temporary_directory:
        for kind in args.only:
            image_paths = [
                Path(temporary_directory, f"{kind}{index}.jpg") for index in range(IMAGE_COUNT)
            ]
            for path, size in zip(image_paths, SIZES[kind], strict=True):
                write_synthetic_image(path, size)
            for name, measure in cases.items():
                with ProcessPoolExecutor(1, get_context("spawn")) as executor:
                    seconds = executor.submit(measure, image_paths).result()
                print(f"{kind}, {name}: {1e3 * seconds / IMAGE_COUNT:.0f} ms", flush=True)
        write_synthetic_image(image_path := Path(temporary_directory, "one.jpg"), SIZES["small"][0])
        for path in (args.weights, *args.exported):
            print(f"start-up, {path.name}: {time_start_up(path, args.own_scale, image_path):.2f} s")


if __name__ == "__main__":
    main()
