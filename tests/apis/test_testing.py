"""`fineseg test` selects the right samples, and uses the settings stored in the weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fineseg.checkpoint.io import read_checkpoint, read_metadata
from fineseg.checkpoint.metadata import read_metadata_json
from toys import (
    evaluate_with_cli,
    generate_sample,
    get_cli_error,
    read_array,
    run_cli,
    save_image,
    write_split,
)

TRAINING_OPTIONS = ("--steps", 2, "--size", 64, "--batch", 2, "--work-dir", "run")


def read_runtime_info(work_dir):
    last_checkpoint = Path(Path(work_dir, "last_checkpoint").read_text())
    return read_checkpoint(Path(work_dir, last_checkpoint.name))["message_hub"]["runtime_info"]


@pytest.mark.parametrize(("kind", "key"), [("udun_run", "IoU"), ("mpdnet_run", "mIoU")])
def test_validation_test_and_predict_then_score_agree(kind, key, request):
    toy = request.getfixturevalue(kind)
    runtime_info = read_runtime_info(toy.work)
    best_weights = shutil.copy(toy.work / "best.safetensors", "shared.safetensors")
    assert runtime_info["best_scores"][key] == max(
        value for _, value in runtime_info["curves"][key]
    )
    test_scores = evaluate_with_cli(best_weights, "--data", toy.data, "--show-dir", "shown")
    assert test_scores["mean"][key] == pytest.approx(runtime_info["best_scores"][key], rel=1e-3)
    runner_scores = evaluate_with_cli(toy.config, best_weights, "--data", toy.data)
    assert runner_scores["mean"] == pytest.approx(test_scores["mean"], rel=5e-3)
    assert list(runner_scores["images"]) == list(test_scores["images"])

    save_options = ("--save", "soft" if key == "IoU" else "mask", "--save", "overlay")
    run_cli(
        "predict",
        best_weights,
        toy.data / "val/im",
        "-o",
        "out",
        *save_options,
        "--engine",
        "torch",
    )
    class_options = ("--classes", "ground,yellow,blue") if key == "mIoU" else ()
    run_cli(
        "score",
        f"out/{save_options[1]}",
        toy.data / "val/gt",
        *class_options,
        "--json",
        "scored.json",
    )
    file_scores = json.loads(Path("scored.json").read_text())
    assert file_scores["mean"] == pytest.approx(test_scores["mean"], rel=5e-3)
    difference = read_array("shown/1#Toy#0.png").astype(int) - read_array("out/overlay/1#Toy#0.png")
    assert np.abs(difference).mean() < 0.1
    metadata_json = read_metadata_json(Path(best_weights))
    assert "Toy" not in metadata_json and str(toy.data.parent) not in metadata_json


def test_tta_needs_no_model(udun_run):
    mean = evaluate_with_cli(udun_run.weights, "--tta")["mean"]
    with_model = evaluate_with_cli(
        udun_run.config, udun_run.weights, "--data", udun_run.data, "--tta"
    )
    assert mean == with_model["mean"] and mean["IoU"] > 0.8


def test_sample_selection(udun_run, capsys):
    def count_scored_images(*arguments):
        return len(evaluate_with_cli(udun_run.weights, "--data", *arguments)["images"])

    write_split(Path("new"), 12, seed=200)
    assert count_scored_images("new") == 12 and "all 12 pairs" in capsys.readouterr().out
    for split, sample_count in ("train", 2), ("val", 3), ("test", 4):
        write_split(Path("other", split), sample_count, seed=300 + 10 * sample_count)
    assert [count_scored_images("other"), count_scored_images("other", "--split", "test")] == [3, 4]
    shutil.rmtree("other/val")
    assert count_scored_images("other") == 4 and "the 4 test pairs" in capsys.readouterr().out

    write_split(Path("new"), 2)  # replace two samples with training samples
    assert (
        count_scored_images("new") == 10
        and "2 that the weights were trained" in capsys.readouterr().out
    )
    assert count_scored_images("new", "--split", "all") == 12
    assert "trained on all" in get_cli_error(
        "test", udun_run.weights, "--data", udun_run.data / "train"
    )
    assert "has no test pairs" in get_cli_error(
        "test", udun_run.weights, "--data", "new", "--split", "test"
    )


def test_weights_store_ignored_indices_and_class_order():
    write_split(Path("flat"), 10, classes=3)
    run_cli(
        "train",
        "toy.py",
        "--data",
        "flat",
        "--classes",
        "none,a,b",
        "--ignore",
        0,
        *TRAINING_OPTIONS,
    )
    weights = shutil.copy("run/final.safetensors", "w.safetensors")
    expected = read_runtime_info("run")["last_scores"]["mIoU"]
    for arguments in (weights,), ("toy.py", weights):
        assert evaluate_with_cli(*arguments, "--data", "flat")["mean"]["mIoU"] == pytest.approx(
            expected, abs=0.05
        )
    message = get_cli_error("test", weights, "--data", "flat", "--classes", "none,b,a")
    assert "none,b,a here, but the run was trained with none,a,b" in message

    val_names = evaluate_with_cli("run/final.safetensors")["images"].keys()
    for image_path in Path("flat/im").iterdir():
        save_image(image_path, read_array(image_path))
    assert evaluate_with_cli("run/final.safetensors")["images"].keys() == val_names


def test_two_classes_with_ignore_index_are_multiclass():
    for index in range(6):
        image, label_map = generate_sample(index)
        label_map[:4] = 255
        save_image(Path(f"flat/im/{index}.png"), image)
        save_image(Path(f"flat/gt/{index}.png"), label_map)
    run_cli("train", "toy.py", "--data", "flat", "--ignore", 255, *TRAINING_OPTIONS, "--steps", 25)
    assert not read_metadata(Path("run/best.safetensors")).is_binary
    run_cli(
        "predict",
        "run/best.safetensors",
        "flat/im/0.png",
        "-o",
        "out",
        "--save",
        "mask",
        "--engine",
        "torch",
    )
    assert np.unique(read_array("out/0.png")).tolist() == [0, 1]


def test_rare_foreground_is_validated_and_false_positives_count(capsys):
    for index in range(50):
        image, label_map = generate_sample(index, (32, 32), classes=2 if index < 4 else 1)
        save_image(Path(f"flat/im/{index}.png"), image)
        save_image(Path(f"flat/gt/{index}.png"), label_map * 255)
    run_cli("train", "toy_udun.py", "--data", "flat", *TRAINING_OPTIONS)
    assert "Warning" not in "".join(capsys.readouterr())
    names = evaluate_with_cli("run/best.safetensors", "--out", "maps")["images"]
    assert len(names) == 5 and any(int(name) < 4 for name in names)
    predicted, target = (
        np.stack([read_array(f"{directory}/{name}.png") > 127 for name in names])
        for directory in ("maps", "flat/gt")
    )
    expected_iou = (predicted & target).sum() / (predicted | target).sum()
    assert read_runtime_info("run")["best_scores"]["IoU"] == pytest.approx(expected_iou, abs=1e-3)


def test_fine_tuning_keeps_classifier_only_for_same_classes(mpdnet_run):
    def is_classifier_kept(names):
        fine_tune_options = (
            "--from",
            mpdnet_run.weights,
            "--cfg-options",
            "optim_wrapper.optimizer.lr=0",
        )
        run_cli(
            "train",
            "toy.py",
            "--data",
            mpdnet_run.data,
            "--classes",
            names,
            *TRAINING_OPTIONS,
            *fine_tune_options,
        )
        state_dicts = (
            read_checkpoint(path)["state_dict"]
            for path in (mpdnet_run.weights, "run/final.safetensors")
        )
        return (
            len(
                {
                    str(state_dict["decode_head.conv_seg.weight"].tolist())
                    for state_dict in state_dicts
                }
            )
            == 1
        )

    assert is_classifier_kept("ground,yellow,blue") and not is_classifier_kept("ground,blue,yellow")
