"""Small datasets in the Cityscapes and ADE20K directory layouts."""

import numpy as np
import pytest
from mmseg.registry import DATASETS

from fineseg.catalog import find_config, load_config
from toys import MPDNET, generate_sample, read_array, read_logged_scores, run_cli, save_image

CITYSCAPES = "mpdnet_r50_4xb4-40k_cityscapes-512x512"
ADE20K = "mpdnet_r50_4xb4-125k_ade20k-480x480"
SMALL_INPUT_OVERRIDES = """
model["data_preprocessor"] = dict(size=(64, 64))
train_pipeline = _base_.train_pipeline
train_pipeline[2]["scale"], train_pipeline[3]["crop_size"] = (128, 64), (64, 64)
test_transforms = _base_.test_dataloader.dataset.pipeline
test_transforms[1]["scale"] = (128, 64)
tta_pipeline = _base_.tta_pipeline
tta_pipeline[1]["transforms"][0] = [dict(type="Resize", scale=(n, n)) for n in (64, 96)]
train_dataloader = dict(num_workers=0, dataset=dict(pipeline=train_pipeline))
test_dataloader = dict(num_workers=0, dataset=dict(pipeline=test_transforms))
val_dataloader = dict(num_workers=0, dataset=dict(pipeline=_base_.val_dataloader.dataset.pipeline))
val_dataloader["dataset"]["pipeline"][1]["scale"] = (128, 64)
"""


@pytest.fixture(autouse=True)
def chdir_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_toy_config(directory, base):
    text = MPDNET.replace(str(find_config("mpdnet_r18")), str(find_config(base)))
    (directory / f"toy_{base}.py").write_text(text + SMALL_INPUT_OVERRIDES)
    return directory / f"toy_{base}.py"


def make_stripes(*ids):
    return np.tile(np.uint8(ids).repeat(96 // len(ids)), (72, 1))


def load_labels(config):
    dataset = DATASETS.build(load_config(config).val_dataloader.dataset)
    return dataset[0]["data_samples"].gt_sem_seg.data[0].numpy()


def test_cityscapes_train_test_and_submission(tmp_path, capsys):
    root, name = tmp_path / "data" / "cityscapes", "ulm/ulm_000000_000019"
    for split in ("train", "val", "test"):
        save_image(root / "leftImg8bit" / split / f"{name}_leftImg8bit.png", generate_sample(0)[0])
        save_image(
            root / "gtFine" / split / f"{name}_gtFine_labelIds.png",
            make_stripes(0, 7, 9, 23, 26, 33),
        )
    config = write_toy_config(tmp_path, CITYSCAPES)
    # Unlabeled, road, parking, sky, car, bicycle.
    np.testing.assert_array_equal(load_labels(config), make_stripes(255, 0, 255, 10, 13, 18))

    run_cli("train", config, "--steps", 5, "--work-dir", "run")
    assert "The total batch size is 4, not the paper's 16" in capsys.readouterr().err
    run_cli("test", config, "run/final.safetensors", "--work-dir", "val", "--out", "val/ids")
    prediction, target = (
        read_array("val/ids/ulm_000000_000019_leftImg8bit.png"),
        load_labels(config),
    )
    accuracy = 100 * (prediction == target)[target != 255].mean()
    assert read_logged_scores("val")["aAcc"] == pytest.approx(accuracy, abs=0.01)

    submission = write_toy_config(tmp_path, CITYSCAPES.replace("r50", "r50-submission"))
    run_cli(
        "test", submission, "run/final.safetensors", "--work-dir", "test", "--out", "submission"
    )
    file_ids = np.array(load_config(CITYSCAPES).file_ids)
    np.testing.assert_array_equal(
        read_array("submission/ulm_000000_000019_leftImg8bit.png"), file_ids[prediction]
    )


def test_ade20k_ignores_label_zero_and_supports_tta(tmp_path, capsys):
    root = tmp_path / "data" / "ade" / "ADEChallengeData2016"
    for split in ("training", "validation"):
        save_image(root / "images" / split / "ADE_00000001.jpg", generate_sample(0)[0])
        save_image(root / "annotations" / split / "ADE_00000001.png", make_stripes(0, 1, 2, 150))
    config = write_toy_config(tmp_path, ADE20K)
    np.testing.assert_array_equal(load_labels(config), make_stripes(255, 0, 1, 149))

    run_cli("train", config, "--steps", 3, "--batch", 16, "--work-dir", "run")
    assert "total batch" not in capsys.readouterr().err
    run_cli("test", config, "run/iter_3.pth", "--tta", "--work-dir", "val", "--out", "val/ids")
    prediction, target = read_array("val/ids/ADE_00000001.png"), make_stripes(0, 1, 2, 150)
    accuracy = 100 * (prediction == target)[target != 0].mean()
    assert read_logged_scores("val")["aAcc"] == pytest.approx(accuracy, abs=0.01)
