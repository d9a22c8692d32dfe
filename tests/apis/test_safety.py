"""Commands preserve existing files, and a run that cannot succeed fails early."""

import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from fineseg.checkpoint.io import read_checkpoint
from fineseg.checkpoint.work_dir import lock_work_dir
from fineseg.datasets import FolderDataset
from fineseg.engine.hooks.evaluation import FiniteOutputHook
from toys import (
    evaluate_with_cli,
    generate_sample,
    get_cli_error,
    interrupt_at_step,
    read_work_dir_files,
    run_cli,
    save_image,
    write_split,
)

TRAIN = ("train", "toy.py", "--data", "flat", "--work-dir", "run")
TRAINING_OPTIONS = ("--steps", 2, "--size", 64, "--batch", 2)


@pytest.fixture(autouse=True)
def write_dataset(write_toy_configs):
    write_split(Path("flat"), 6, classes=3)


def test_new_run_preserves_previous_weights_and_user_files():
    run_cli(*TRAIN, *TRAINING_OPTIONS)
    previous_files = read_work_dir_files("run")
    weights_bytes = len(previous_files["final.safetensors"])
    assert [name for name in previous_files if name.endswith(".pth")] == ["iter_2.pth"]
    optimizer_states = read_checkpoint("run/iter_2.pth")["optimizer"]["state"].values()
    optimizer_bytes = sum(tensor.nbytes for state in optimizer_states for tensor in state.values())
    assert optimizer_bytes < 1.05 * weights_bytes  # so a work directory is 4× the weights' size

    assert "--batch 2 or more" in get_cli_error(
        *TRAIN, *TRAINING_OPTIONS, "--batch", 1, "--size", 32
    )
    assert read_work_dir_files("run") == previous_files
    Path("run/last_checkpoint").unlink()
    Path("run/my.py").write_text(user_config := Path("toy.py").read_text())
    run_cli("train", "run/my.py", *TRAIN[2:], *TRAINING_OPTIONS, "--steps", 3)
    archived_files = read_work_dir_files(next(Path("run").glob("before_*")))
    assert (
        archived_files.items() <= previous_files.items()
        and {"best.safetensors", "iter_2.pth"} <= archived_files.keys()
    )
    assert Path("run/my.py").read_text() == user_config

    Path("run/final.safetensors").write_text("edited")
    run_cli("train", "run/my.py", *TRAIN[2:], "--resume", "--steps", 4)
    assert b"edited" in [path.read_bytes() for path in Path("run").glob("before_*/final.*")]


def test_test_outputs_require_overwrite_for_user_files(mpdnet_run):
    test_command = ("test", mpdnet_run.weights, "--data", mpdnet_run.data)
    shutil.copytree(mpdnet_run.data / "val/gt", "labels")
    Path("notes.json").write_text("mine")
    before = read_work_dir_files("labels")
    for arguments in ("--out", "labels"), ("--show-dir", "labels"), ("--json", "notes.json"):
        assert "--overwrite" in get_cli_error(*test_command, *arguments)
    config_command = ("test", mpdnet_run.work / "toy.py", mpdnet_run.weights, "--out", "labels")
    assert "--overwrite" in get_cli_error(*config_command)
    assert read_work_dir_files("labels") == before and Path("notes.json").read_text() == "mine"
    run_cli(*test_command, "--out", "labels", "--overwrite")
    run_cli(*config_command)
    assert read_work_dir_files("labels") != before


def test_work_dir_is_locked_and_group_sigterm_saves_checkpoint():
    arguments = (
        *TRAIN,
        *TRAINING_OPTIONS,
        "--steps",
        9999,
        "--cfg-options",
        "train_dataloader.num_workers=1",
    )
    command = [sys.executable, "-m", "fineseg", *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            while not Path("run/record.json").exists():
                assert process.poll() is None
                time.sleep(0.1)
            assert "Another run is training in" in get_cli_error(*TRAIN, "--resume")
        finally:
            os.killpg(process.pid, signal.SIGTERM)
        output = process.communicate(timeout=100)[0]
    step = int(re.search(r"saved after step (\d+)", output)[1])
    assert (
        process.returncode == 143
        and read_checkpoint(f"run/iter_{step}.pth")["meta"]["iter"] == step
    )
    with lock_work_dir(Path("run")):
        pass


def test_progress_log_has_step_loss_and_eta(monkeypatch, capsys):
    monkeypatch.setattr("fineseg.engine.hooks.logging.PROGRESS_INTERVAL_SECONDS", 0)
    run_cli(*TRAIN, *TRAINING_OPTIONS)
    output = capsys.readouterr().out
    losses = read_checkpoint("run/iter_2.pth")["message_hub"]["runtime_info"]["curves"]["loss"]
    assert f"Step 2 of 2: loss {losses[1][1]:.3f}, 0:00:00 left" in output
    assert "Running in fp32 on the CPU" in output or torch.cuda.is_available()


def test_small_size_non_finite_output_and_out_of_memory_errors(udun_run, monkeypatch):
    convnext = "dict(_delete_=True, type='TimmBackbone', model_name='convnext_atto')"
    Path("small.py").write_text(
        f"_base_ = 'toy_udun.py'\nmodel = dict(backbone=dict(backbone={convnext}))"
    )
    assert "--size 128 or more" in get_cli_error(
        "train", "small.py", "--data", udun_run.data, *TRAINING_OPTIONS
    )

    def corrupt_batch_norm(self, runner):
        runner.segmentor.backbone.bn1.running_var.fill_(-1)

    def raise_out_of_memory(*args, **kwargs):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(FiniteOutputHook, "before_val", corrupt_batch_norm)
    assert "not finite" in get_cli_error(*TRAIN, *TRAINING_OPTIONS)
    assert not Path("run/best.safetensors").exists()
    monkeypatch.setattr(FiniteOutputHook, "after_train_iter", raise_out_of_memory)
    assert re.search("out of memory.*--batch.*--size", get_cli_error(*TRAIN, *TRAINING_OPTIONS))


@pytest.mark.parametrize("seed", range(2))
def test_random_command_sequence_has_no_leakage_or_file_loss(seed, monkeypatch):
    rng, data_root, steps = random.Random(seed), Path("flat"), 0
    train_images, previous_weights = set(), []
    get_data_info = FolderDataset.get_data_info

    def record_train_images(self, index):
        info = get_data_info(self, index)
        if any("Flip" in type(step).__name__ for step in self.pipeline.transforms):
            train_images.update(
                Path(get_data_info(self, i)["img_path"]).read_bytes() for i in range(len(self))
            )
        return info

    def get_directories():
        return next(data_root.glob("im*")), data_root / "gt"

    def start_run():
        nonlocal steps
        if Path("run/best.safetensors").exists():
            previous_weights.append(Path("run/best.safetensors").read_bytes())
        train_images.clear()
        run_cli(*TRAIN, *TRAINING_OPTIONS, "--steps", steps := 1)

    def resume_run():
        nonlocal steps
        run_cli(*TRAIN, "--resume", "--steps", steps := steps + 1)

    def interrupt_run():
        nonlocal steps
        with interrupt_at_step(steps := steps + 1):
            run_cli(*TRAIN, "--resume", "--steps", steps + 5)

    def add_samples():
        for number in rng.sample(range(1000, 10**6), 7):
            for directory, array in zip(
                get_directories(), generate_sample(number, classes=3), strict=True
            ):
                save_image(directory / f"{number}.png", array)

    def rename_samples():
        image_directory, mask_directory = get_directories()
        for image_path in sorted(image_directory.iterdir()):
            stem = f"n{rng.random():.9f}".replace(".", "")
            (mask_directory / f"{image_path.stem}.png").rename(mask_directory / f"{stem}.png")
            image_path.rename(image_path.with_stem(stem))
        image_directory.rename(data_root / ("im" if image_directory.name == "images" else "images"))

    def assert_no_leakage():
        names = evaluate_with_cli("run/best.safetensors", "--data", data_root)["images"]
        scored_images = {
            path.read_bytes() for path in get_directories()[0].iterdir() if path.stem in names
        }
        assert scored_images and train_images and not scored_images & train_images

    monkeypatch.setattr(FolderDataset, "get_data_info", record_train_images)
    # Avoid an ONNX export for each evaluation.
    monkeypatch.setattr("fineseg.inference.backends.FP32_BACKEND", "torch")
    actions = [
        start_run,
        resume_run,
        interrupt_run,
        add_samples,
        add_samples,
        rename_samples,
        rename_samples,
        assert_no_leakage,
    ]
    for action in [start_run, *rng.sample(actions, len(actions)), resume_run, assert_no_leakage]:
        before = sorted(path.read_bytes() for path in data_root.glob("*/*"))
        action()
        assert (
            action is add_samples
            or sorted(path.read_bytes() for path in data_root.glob("*/*")) == before
        )
    assert set(previous_weights) == {
        path.read_bytes() for path in Path("run").glob("*/best.safetensors")
    }
