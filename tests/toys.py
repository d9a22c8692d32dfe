"""Narrow models and easy data, so that real runs take seconds, and helpers that run the CLI."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from fineseg.catalog import find_config
from fineseg.cli import main

ROOT = Path(__file__).parents[1]
CLASS_COLORS = np.array([(40, 40, 40), (230, 200, 60), (60, 120, 240)])
BACKBONE = "depth=18, stem_channels=4, base_channels=4"

UDUN = f"""
_base_ = {str(find_config("udun_r18"))!r}
widths = dict(trunk_channels=6, structure_channels=6, detail_channels=4)
model = dict(
    pretrained=None,
    backbone=dict(backbone=dict({BACKBONE}, train_stem=True)),
    neck=widths,
    decode_head=widths,
)
optim_wrapper = dict(optimizer=dict(_delete_=True, type="Adam", lr=0.03))
randomness = dict(seed=0)
amp = False
"""

MPDNET = f"""
_base_ = {str(find_config("mpdnet_r18"))!r}
model = dict(
    pretrained=None,
    backbone=dict({BACKBONE}),
    neck=dict(paths=2, channels=6, aspp_channels=8),
    decode_head=dict(paths=2, channels=6),
    auxiliary_head=dict(channels=4),
)
optim_wrapper = dict(optimizer=dict(_delete_=True, type="Adam", lr=0.03))
randomness = dict(seed=0)
amp = False
"""

# The losses and optimizers of the recommended recipes, on the same narrow networks.
UDUN_PLUS = f"""
_base_ = {str(find_config("udun_plus"))!r}
widths = dict(trunk_channels=6, structure_channels=6, detail_channels=4)
model = dict(
    pretrained=None,
    backbone=dict(backbone=dict(_delete_=True, type="ResNetWithStem", {BACKBONE})),
    neck=widths,
    decode_head=widths,
)
randomness = dict(seed=0)
"""

MPDNET_PLUS = f"""
_base_ = {str(find_config("mpdnet_plus"))!r}
model = dict(
    pretrained=None,
    backbone=dict({BACKBONE}),
    neck=dict(paths=2, channels=6, aspp_channels=8),
    decode_head=dict(paths=2, channels=6, sampler=dict(min_kept=500)),
    auxiliary_head=dict(channels=4),
)
randomness = dict(seed=0)
"""

# UDUN on a DIS5K tree in the working directory, at 64×64.
UDUN_ON_DIS5K = (
    UDUN
    + """
train_pipeline = _base_.train_pipeline
train_pipeline[3]["scale"] = (64, 64)
test_pipeline = _base_.test_pipeline
test_pipeline[1]["scale"] = (64, 64)
scoring = [*test_pipeline[:-1], dict(type="LoadMask"), dict(type="PackInputs")]
tta_pipeline = _base_.tta_pipeline
tta_pipeline[1]["transforms"][0] = [dict(type="Resize", scale=(n, n)) for n in (64, 96)]
serial = dict(num_workers=0, persistent_workers=False)
train_dataloader = dict(serial, batch_size=2, dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(serial, dataset=dict(pipeline=scoring))
test_dataloader = val_dataloader
train_cfg = dict(max_epochs=2, val_interval=1)
param_scheduler = [dict(type="PolyLR", end=8, convert_to_iter_based=True)]
"""
)


def generate_sample(seed, size=(72, 96), classes=2):
    """Return a noisy image with one disc per non-background class, and its label map."""
    rng = np.random.default_rng(seed)
    label_map = np.zeros(size, np.uint8)
    for label in range(1, classes):
        center = (rng.uniform(0.2, 0.8, 2) * size[::-1]).astype(int).tolist()
        cv2.circle(label_map, center, int(min(size) * rng.uniform(0.2, 0.3)), label, -1)
    return (CLASS_COLORS[label_map] + rng.integers(-15, 15, (*size, 3))).astype(np.uint8), label_map


def save_image(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path)
    return path


def read_array(path):
    return np.array(Image.open(path))


def write_split(directory, count, classes=0, seed=0):
    """Write `count` samples to `im/` and `gt/`. With `classes=0`, masks hold 0 and 255."""
    for index in range(count):
        image, label_map = generate_sample(seed + index, classes=classes or 2)
        save_image(directory / "im" / f"1#Toy#{index}.jpg", image)
        save_image(
            directory / "gt" / f"1#Toy#{index}.png", label_map if classes else label_map * 255
        )


def write_dis5k(directory):
    counts = {"TR": 4, "VD": 3, "TE1": 1, "TE2": 2, "TE3": 1, "TE4": 2}
    for index, (subset, count) in enumerate(counts.items()):
        write_split(directory / "data" / "DIS5K" / f"DIS-{subset}", count, seed=10 * index)
    (directory / "toy.py").write_text(UDUN_ON_DIS5K)


def train_toy_model(directory, config, classes):
    data_root, work_dir = directory / "discs", directory / "run"
    write_split(data_root / "train", 8, classes)
    write_split(data_root / "val", 3, classes, seed=100)
    (directory / "toy.py").write_text(config)
    training_options = ("--steps", 60, "--size", 64, "--batch", 4)
    class_options = ("--classes", "ground,yellow,blue") if classes else ()
    with torch.enable_grad():  # the first test to request the fixture may have disabled it
        run_cli(
            "train",
            directory / "toy.py",
            "--data",
            data_root,
            *class_options,
            *training_options,
            "--work-dir",
            work_dir,
        )
    return SimpleNamespace(
        data=data_root,
        work=work_dir,
        config=directory / "toy.py",
        weights=work_dir / "final.safetensors",
    )


def copy_format_1_run(work_dir):
    """Copy the stored format 1 run to `work_dir`, and return the root of its dataset."""
    shutil.copytree(ROOT / "tests" / "stored" / "format_1" / "run", work_dir)
    data_root = Path("flat").absolute()
    write_split(data_root, 10, classes=3)
    (work_dir / "toy.py").write_text(
        (work_dir / "toy.py").read_text().replace("/data/flat", str(data_root))
    )
    return data_root


def run_cli(*arguments):
    main([str(argument) for argument in arguments])


def get_cli_error(*arguments):
    """Run a command that must fail, and return its error message."""
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*arguments)
    assert isinstance(exit_info.value.code, str)
    return exit_info.value.code


def run_subprocess(*arguments, cwd=None, check=True, **env):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "OMP_NUM_THREADS": "1", **env}
    process = subprocess.run(
        [str(argument) for argument in arguments],
        cwd=cwd,
        env=env,
        text=True,
        capture_output=True,
        timeout=400,
    )
    assert not check or process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def read_logged_scores(work_dir):
    """Return the scores that the latest test run in `work_dir` logged."""
    scores = json.loads(max(Path(work_dir).glob("2*/2*.json")).read_text())
    return {key: value for key, value in scores.items() if not key.endswith("time")}


def evaluate_with_cli(weights, *arguments):
    """Run `fineseg test`, and return its parsed JSON output."""
    run_cli("test", weights, *arguments, "--json", "scores.json")
    return json.loads(Path("scores.json").read_text())


def read_work_dir_files(directory):
    """Return the contents of the top-level files by name, which excludes the logs."""
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


@contextmanager
def interrupt_at_step(step, signal_number=signal.SIGINT, hook="after_train_iter"):
    """Send `signal_number` to the command in the block, from `hook` at training step `step`."""
    from fineseg.engine.hooks.evaluation import FiniteOutputHook

    def send_signal(self, runner, **_):
        if runner.iter + (hook == "after_train_iter") == step:
            signal.raise_signal(signal_number)

    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(SystemExit, match=str(128 + signal_number)),
    ):
        patch.setattr(FiniteOutputHook, hook, send_signal)
        yield
