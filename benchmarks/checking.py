"""Measure how the time of `fineseg check` grows with the number of frames from a fixed camera.

python benchmarks/checking.py 3000 30000
"""

import argparse
import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

HEIGHT, WIDTH, OBJECT_SIZE = 96, 128, 8


def write_frames(data_root: Path, count: int) -> None:
    """Write one scene with sensor noise and a small moving object, labeled in every fifth frame."""
    rng = np.random.default_rng(0)
    coarse = Image.fromarray(rng.integers(40, 200, (6, 8), np.uint8))
    scene = np.array(coarse.resize((WIDTH, HEIGHT)))
    for kind in ("images", "masks"):
        (data_root / kind).mkdir(parents=True)
    for index in range(count):
        frame, mask = scene + rng.integers(0, 4, scene.shape, np.uint8), np.zeros_like(scene)
        top, left = rng.integers(0, (HEIGHT - OBJECT_SIZE, WIDTH - OBJECT_SIZE))
        object_slice = np.s_[top : top + OBJECT_SIZE, left : left + OBJECT_SIZE]
        frame[object_slice], mask[object_slice] = rng.integers(0, 256), 255 * (index % 5 == 0)
        Image.fromarray(frame).save(data_root / "images" / f"{index}.jpg", quality=90)
        Image.fromarray(mask).save(data_root / "masks" / f"{index}.png")


def measure_cpu_seconds(count: int) -> float:
    with TemporaryDirectory() as temporary_directory:
        write_frames(Path(temporary_directory, "frames"), count)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command = [sys.executable, "-m", "fineseg", "check", "frames"]
        process = subprocess.run(
            command, cwd=temporary_directory, capture_output=True, text=True, check=False
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if "Contact sheet" not in process.stdout:
        sys.exit(process.stderr)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="+")
    for frames in parser.parse_args().counts:
        print(f"{frames:,} frames: {measure_cpu_seconds(frames):.1f} s of CPU time", flush=True)
