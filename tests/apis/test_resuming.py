"""Resuming and fine-tuning: stored options, splits, checkpoints and old formats."""

import json
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fineseg.catalog import find_config
from fineseg.checkpoint.io import read_checkpoint, read_metadata
from fineseg.demo import DATA_ROOT
from toys import (
    ROOT,
    UDUN,
    copy_format_1_run,
    evaluate_with_cli,
    get_cli_error,
    interrupt_at_step,
    read_work_dir_files,
    run_cli,
    write_dis5k,
    write_split,
)

TRAIN = ("train", "toy.py", "--data", "flat")
TRAINING_OPTIONS = ("--steps", 2, "--size", 64, "--batch", 2)
WORK_DIR = Path("work_dirs/toy_flat")


def read_runtime_info(checkpoint):
    return read_checkpoint(checkpoint)["message_hub"]["runtime_info"]


def test_resume_restores_options_and_rejects_conflicts(capsys):
    write_split(Path("flat"), 10, classes=3)
    initial_options = (
        "--steps",
        10,
        "--size",
        64,
        "--batch",
        2,
        "--classes",
        "none,a,b",
        "--ignore",
        0,
    )
    with interrupt_at_step(3, signal.SIGTERM):
        run_cli(*TRAIN, *initial_options, "--cfg-options", "model.neck.aspp_channels=4")
    command = capsys.readouterr().out.splitlines()[-1].strip()
    assert command == "fineseg train toy.py --data flat --resume"
    assert read_metadata(WORK_DIR / "best.safetensors").classes == ["none", "a", "b"]

    before = read_work_dir_files(WORK_DIR)
    write_split(Path("other/flat"), 10, classes=3, seed=50)
    for arguments, message in (
        (("--size", 96), "--size is 96 here, but the run was trained with 64"),
        (("--classes", "none,b,a"), "none,b,a here, but the run was trained with none,a,b"),
        (("--ignore", 2), "--ignore is 2 here, but the run was trained with 0"),
        (("--own-scale",), "native here, but the run was trained with resized images"),
        (("--data", "other/flat"), "contains 0 of the 10 samples"),
        (("--from", "toy.py"), "toy.py here, but the run was trained with none"),
        (("--steps", 2), "at step 3, past the 2"),
        (("--cfg-options", "model.data_preprocessor.std=[1,1,1]"), "The normalization is"),
    ):
        assert message in get_cli_error(*TRAIN, "--resume", *arguments)
    assert read_work_dir_files(WORK_DIR) == before

    run_cli(*shlex.split(command)[1:])
    output = capsys.readouterr().out
    assert "iter_3.pth, after step 3" in output and "10 steps, each on 2 inputs of 64×64" in output
    curves = read_runtime_info(WORK_DIR / "iter_10.pth")["curves"]
    assert [step for step, _ in curves["mIoU"]] == [2, 4, 6, 8, 10]
    assert [step for step, _ in curves["loss"]] == list(range(1, 11))
    run_cli(*shlex.split(output.splitlines()[-2])[1:])
    assert Path("report.html").is_file()

    final_files = read_work_dir_files(WORK_DIR)
    run_cli(*TRAIN, "--resume")
    assert read_work_dir_files(WORK_DIR) == final_files


def test_resume_accepts_new_steps_batch_and_optimizer():
    write_split(Path("flat"), 6, classes=3)
    run_cli(*TRAIN, *TRAINING_OPTIONS)
    before = load_file(WORK_DIR / "final.safetensors")["decode_head.conv_seg.weight"]
    zero_lr = ("--cfg-options", "optim_wrapper.optimizer.lr=0.0")
    run_cli(*TRAIN, "--resume", "--steps", 3, "--batch", 3, *zero_lr)
    assert torch.equal(
        load_file(WORK_DIR / "final.safetensors")["decode_head.conv_seg.weight"], before
    )
    sgd_overrides = ("optim_wrapper.optimizer.lr=0.5", "optim_wrapper.optimizer.type=SGD")
    run_cli(*TRAIN, "--resume", "--steps", 4, "--cfg-options", *sgd_overrides)
    group = read_checkpoint(WORK_DIR / "iter_4.pth")["optimizer"]["param_groups"][0]
    assert group["initial_lr"] == 0.5 and "betas" not in group
    assert json.loads((WORK_DIR / "record.json").read_text())["budget"]["batch"] == 3

    manifest_text = (WORK_DIR / "record.json").read_text()
    (WORK_DIR / "record.json").write_text(manifest_text.replace("type=SGD", "type=os.mkdir"))
    assert "can execute code" in get_cli_error(*TRAIN, "--resume", "--steps", 5)


def test_interrupted_validation_is_repeated():
    write_split(Path("flat"), 6, classes=3)
    with interrupt_at_step(2, hook="after_val_iter"):
        run_cli(*TRAIN, *TRAINING_OPTIONS)
    run_cli(*TRAIN, "--resume")
    assert [step for step, _ in read_runtime_info(WORK_DIR / "iter_2.pth")["curves"]["mIoU"]] == [
        1,
        2,
    ]
    assert (WORK_DIR / "final.safetensors").is_file()


@pytest.mark.parametrize("changed", [False, True])
def test_best_score_resets_if_val_split_changes(changed):
    write_split(Path("flat/train"), 6, classes=3)
    write_split(Path("flat/val"), 2, classes=3, seed=50)
    run_cli(*TRAIN, *TRAINING_OPTIONS)
    checkpoint = read_checkpoint(WORK_DIR / "iter_2.pth")
    checkpoint["message_hub"]["runtime_info"]["best_score"] = 101.0  # above any possible mIoU
    torch.save(checkpoint, WORK_DIR / "iter_2.pth")
    write_split(Path("flat/val"), 2 + changed, classes=3, seed=50)
    run_cli(*TRAIN, "--resume", "--steps", 3)
    after = read_runtime_info(WORK_DIR / "iter_3.pth")
    assert after["best_score"] == (after["last_scores"]["mIoU"] if changed else 101)


def test_resume_from_fallback_and_mid_epoch_checkpoints(capsys):
    write_dis5k(Path())
    train_arguments = ("train", "toy.py", "--work-dir", "run", "--size", 96)
    with interrupt_at_step(4):
        run_cli(
            *train_arguments, "--steps", 20, "--cfg-options", "default_hooks.checkpoint.minutes=0"
        )
    assert sorted(path.name for path in Path("run").glob("iter*")) == ["iter_3.pth", "iter_4.pth"]
    damaged = bytearray(Path("run/iter_4.pth").read_bytes())
    damaged[len(damaged) // 2 : len(damaged) // 2 + 999] = b"x" * 999
    Path("run/iter_4.pth").write_bytes(damaged)
    run_cli(*train_arguments[:4], "--resume", "--steps", 5)
    output = capsys.readouterr()
    assert "iter_4.pth is corrupt" in output.err and "iter_3.pth, after step 3" in output.out
    assert read_metadata(Path("run/final.safetensors")).preprocessing.size == [96, 96]

    with interrupt_at_step(3):
        run_cli("train", "toy.py", "--work-dir", "epochs")
    run_cli("train", "toy.py", "--work-dir", "epochs", "--resume")
    assert "epoch_1_iter_3.pth, after step 3" in capsys.readouterr().out
    assert read_checkpoint("epochs/epoch_2.pth")["meta"]["iter"] == 4


def test_native_resolution_config_is_kept_with_custom_data(udun_run):
    base = find_config("udun_plus-own-scale")
    config_text = UDUN.replace(str(find_config("udun_r18")), str(base))
    Path("own.py").write_text(
        config_text.replace("dict(depth", "dict(_delete_=True, type='ResNetWithStem', depth")
    )
    run_cli("train", "own.py", "--data", udun_run.data, *TRAINING_OPTIONS, "--work-dir", "run")
    metadata = read_metadata(Path("run/best.safetensors"))
    assert metadata.preprocessing.size is None and metadata.model["test_cfg"] == {"mode": "tiled"}
    val_scores = read_runtime_info("run/iter_2.pth")["last_scores"]
    test_scores = evaluate_with_cli("run/final.safetensors")["mean"]
    assert [test_scores[name] for name in ("MAE", "IoU")] == pytest.approx(
        [val_scores[name] for name in ("MAE", "IoU")], abs=1e-3
    )


def test_fine_tuning_keeps_val_split_and_archives_previous_config():
    data = copy_format_1_run(Path("run"))
    val_names = evaluate_with_cli("run/iter_2.pth", "--data", data)["images"].keys()
    config = Path("run/toy.py").read_text()
    run_cli(*TRAIN, *TRAINING_OPTIONS, "--steps", 1, "--from", "run/iter_2.pth")
    assert evaluate_with_cli(WORK_DIR / "best.safetensors")["images"].keys() == val_names

    for path in [*data.glob(f"*/{next(iter(val_names))}.*")]:
        path.unlink()
    train_arguments = (*TRAIN, "--work-dir", "run")
    run_cli(
        *train_arguments, *TRAINING_OPTIONS, "--steps", 1, "--from", WORK_DIR / "best.safetensors"
    )
    assert next(Path("run").glob("before_*/toy.py")).read_text() == config
    run_cli(*train_arguments, "--resume", "--steps", 2)
    assert read_runtime_info("run/iter_2.pth")["scored_step"] == 2


def test_format_1_run_keeps_its_size_labels_and_split(capsys):
    data = copy_format_1_run(Path("run"))
    stored_scores = json.loads(Path("run/run.json").read_text())["scores"]
    scores = evaluate_with_cli("run/iter_2.pth", "--data", data)
    assert scores["mean"]["mIoU"] == pytest.approx(stored_scores["mIoU"], abs=0.05)
    assert "--size is 96 here" in get_cli_error(
        *TRAIN, "--work-dir", "run", "--resume", "--size", 96
    )
    run_cli(*TRAIN, "--work-dir", "run", "--resume", "--steps", 4)
    output = capsys.readouterr().out
    assert "after step 2" in output and "4 steps, each on 2 inputs of 64×64" in output
    metadata = read_metadata(Path("run/final.safetensors"))
    assert metadata.classes == ["none", "a", "b"] and metadata.label_schema["ignored"] == [0]
    shutil.move("flat/im", "flat/images")
    assert evaluate_with_cli("run/final.safetensors")["images"].keys() == scores["images"].keys()


def test_format_2_run_resumes():
    shutil.copytree(ROOT / "tests" / "stored" / "format_2", "run")
    run_cli(
        "train", "toy_udun.py", "--data", DATA_ROOT, "--work-dir", "run", "--resume", "--steps", 41
    )
    before, after = (
        read_metadata(Path("run", name)) for name in ("udun.safetensors", "final.safetensors")
    )
    assert (after.split_digests, after.classes) == (before.split_digests, ["retina", "vessel"])
    assert [step for step, _ in read_runtime_info("run/iter_41.pth")["curves"]["IoU"]] == [
        8,
        16,
        24,
        32,
        40,
        41,
    ]
