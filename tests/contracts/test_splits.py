"""Which images the train and val datasets of a run contain."""

import json
import shutil
from pathlib import Path

import pytest
from mmengine import Config
from mmengine.runner import Runner
from safetensors import safe_open

from contracts.helpers import (
    CLASS_OPTIONS,
    TRAINING_OPTIONS,
    RunnerAbortedError,
    assert_matches_snapshot,
    read_snapshot,
    write_samples,
)
from toys import MPDNET, UDUN, run_cli

WEIGHTS = "run/final.safetensors"


@pytest.fixture(autouse=True)
def write_configs(tmp_path):
    (tmp_path / "udun.py").write_text(UDUN)
    (tmp_path / "mpdnet.py").write_text(MPDNET)


def get_image_names(dataloader):
    dataset = dataloader.dataset
    paths = (dataset.get_data_info(index)["img_path"] for index in range(len(dataset)))
    return sorted(Path(path).stem for path in paths)


def capture_split(*arguments):
    """Run `train` up to its first iteration, and return the image names by split."""
    split = {}

    def record_split(runner):
        split["train"] = get_image_names(runner.train_dataloader)
        split["val"] = get_image_names(runner.val_dataloader)
        raise RunnerAbortedError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunnerAbortedError):
        patch.setattr(Runner, "train", record_split)
        run_cli("train", *arguments)
    return split


def read_digests(weights):
    with safe_open(weights, "numpy") as file:
        return json.loads(file.metadata()["fineseg"])["photos"]


def assert_split_matches_snapshot(name, config, *options, work_dir="run"):
    split = capture_split(config, "--data", "data", "--work-dir", work_dir, *options)
    assert_matches_snapshot(f"splits/{name}", split)
    return split


def get_evaluated_names(output_directory):
    run_cli("test", "udun.py", WEIGHTS, "--data", "data", "--out", output_directory)
    return sorted(path.stem for path in Path(output_directory).rglob("*.png"))


def test_flat_binary_split_persists_through_test_resume_and_fine_tuning():
    write_samples("data", range(20, 40))
    initial_split = assert_split_matches_snapshot("flat_binary", "udun.py", *TRAINING_OPTIONS)
    run_cli("train", "udun.py", "--data", "data", "--work-dir", "run", *TRAINING_OPTIONS)
    assert get_evaluated_names("val_maps") == initial_split["val"]

    write_samples("data", range(60))
    fresh = assert_split_matches_snapshot("fresh", "udun.py", *TRAINING_OPTIONS, work_dir="fresh")
    options = ("--from", WEIGHTS, *TRAINING_OPTIONS)
    fine_tuned = assert_split_matches_snapshot(
        "fine_tuned", "udun.py", *options, work_dir="fine_tuned"
    )
    assert set(initial_split["train"]).isdisjoint(fine_tuned["val"])

    resumed = assert_split_matches_snapshot("resumed", "udun.py", "--resume", "--steps", 3)
    assert set(initial_split["train"]) < set(resumed["train"])
    assert set(initial_split["val"]) < set(resumed["val"])
    assert fresh not in (fine_tuned, resumed)  # otherwise the earlier split has no effect here


def test_rare_class_is_in_both_splits():
    rare_indices = (4, 11, 17)
    write_samples("data", range(20), multiclass=True, rare_indices=rare_indices)
    split = assert_split_matches_snapshot(
        "rare_class", "mpdnet.py", *CLASS_OPTIONS, *TRAINING_OPTIONS
    )
    for names in split.values():
        assert set(map(int, names)) & set(rare_indices)


def test_val_directory_defines_the_split():
    write_samples("data/train", range(6))
    write_samples("data/val", range(6, 9))
    assert_split_matches_snapshot("val_directory", "udun.py", *TRAINING_OPTIONS)


@pytest.mark.parametrize("is_released_encoding", [False, True])
def test_dumped_config_reproduces_its_split(is_released_encoding):
    write_samples("data", range(20, 40))
    run_cli("train", "udun.py", "--data", "data", "--work-dir", "run", *TRAINING_OPTIONS)
    cfg, expected = Config.fromfile("run/udun.py"), read_snapshot("splits/flat_binary")
    trained_digests = read_digests(WEIGHTS)
    if is_released_encoding:
        cfg.photos = trained_digests
        for split, key in ("train", "without"), ("val", "only"), ("test", "only"):
            dataset = cfg[f"{split}_dataloader"].dataset
            dataset.pop("manifest", None)
            dataset.update({"split": ["train"], key: trained_digests["val"]})
    cfg.dump("dumped.py")
    shutil.rmtree("run")
    write_samples("data", [0])
    split = capture_split("dumped.py", "--work-dir", "again")
    assert split == {"train": ["00", *expected["train"]], "val": expected["val"]}

    run_cli("train", "dumped.py", "--work-dir", "run")
    digests = read_digests(WEIGHTS)
    assert digests["val"] == trained_digests["val"]
    assert len(digests["train"]) == len(trained_digests["train"]) + 16
