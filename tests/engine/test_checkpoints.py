import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fineseg.engine.hooks.checkpoint import AtomicCheckpointHook
from toys import get_cli_error, read_logged_scores, run_cli, run_subprocess, write_dis5k

TRAIN = ("train", "toy.py", "--work-dir", "run")
OPTIONS = ("--cfg-options", "train_cfg.max_epochs=3", "default_hooks.checkpoint.max_keep_ckpts=1")


@pytest.fixture(autouse=True)
def dis5k_cwd(tmp_path, monkeypatch):
    write_dis5k(tmp_path)
    monkeypatch.chdir(tmp_path)


def test_last_and_best_checkpoints_are_always_intact(monkeypatch):
    """Files change only by `os.replace` and `os.unlink`, so check before and after each call."""
    epochs = []

    def check_files():
        if (pointer := Path("run/last_checkpoint")).exists():
            checkpoint = torch.load(pointer.read_text(), weights_only=True)
            if best := checkpoint["message_hub"]["runtime_info"].get("best_ckpt"):
                assert torch.load(best, weights_only=True)["state_dict"]
            epochs.append(checkpoint["meta"]["epoch"])

    for name in ("replace", "unlink"):
        original = getattr(os, name)
        monkeypatch.setattr(
            os,
            name,
            lambda *a, original=original, **k: (check_files(), original(*a, **k), check_files()),
        )
    run_cli(*TRAIN, *OPTIONS)
    assert epochs == sorted(epochs)
    assert set(epochs) == {1, 2, 3}
    assert [path.name for path in Path("run").glob("epoch_*")] == ["epoch_3.pth"]
    assert len(list(Path("run").glob("best_maxF_*.pth"))) == 1


KILL_DURING_SAVE_SCRIPT = """
import os, signal, sys
from mmengine.fileio import LocalBackend
from fineseg.cli import main

put = LocalBackend.put

def put_and_kill(self, data, path):
    if os.path.exists("run/epoch_1.pth"):
        put(self, data[: len(data) // 2], path)
        os.kill(os.getpid(), signal.SIGKILL)
    put(self, data, path)

LocalBackend.put = put_and_kill
main(sys.argv[1:])
"""


def test_resume_after_kill_during_save_in_moved_directory(capsys):
    assert (
        run_subprocess(
            "python", "-c", KILL_DURING_SAVE_SCRIPT, *TRAIN, *OPTIONS, check=False
        ).returncode
        == -9
    )
    assert list(Path("run").glob(".*partial*"))
    shutil.move("run", "moved")
    run_cli("train", "toy.py", "--work-dir", "moved", "--resume", *OPTIONS)
    assert "moved/epoch_1.pth, after step 2" in capsys.readouterr().out
    assert torch.load("moved/epoch_3.pth", weights_only=True)["meta"]["iter"] == 6
    assert not list(Path("moved").glob(".*partial*"))


def test_new_run_archives_previous_run_but_not_its_initial_weights():
    run_cli(*TRAIN)
    previous_weights = Path("run/final.safetensors").read_bytes()
    assert "would be moved" in get_cli_error(*TRAIN, "--from", "run/final.safetensors")
    run_cli(*TRAIN, "--cfg-options", "randomness.seed=1")
    assert next(Path("run").glob("before_*/final.safetensors")).read_bytes() == previous_weights
    assert Path("run/final.safetensors").read_bytes() != previous_weights


def test_non_finite_loss_stops_training():
    message = get_cli_error(*TRAIN, "--cfg-options", "model.decode_head.loss_side.loss_weight=1e39")
    assert "stopped at step 1: the loss is not finite" in message
    assert not list(Path("run").glob("*.pth"))


def test_ema_weights_are_saved_and_resumed():
    Path("toy.py").write_text(Path("toy.py").read_text() + "custom_hooks = [dict(type='EMAHook')]")
    run_cli(*TRAIN)
    run_cli(*TRAIN, "--resume", *OPTIONS)
    checkpoint, key = torch.load("run/epoch_3.pth", weights_only=True), "decode_head.conv_seg.bias"
    written = load_file("run/final.safetensors")[key]
    assert written == checkpoint["state_dict"][key] != checkpoint["ema_state_dict"][f"module.{key}"]
    assert checkpoint["ema_state_dict"]["steps"] == 6


def test_validation_does_not_affect_training():
    run_cli(*TRAIN)
    run_cli("train", "toy.py", "--work-dir", "other", "--cfg-options", "train_cfg.val_interval=9")
    weights = [load_file(f"{work_dir}/final.safetensors") for work_dir in ("run", "other")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_save_best_infers_comparison_rules():
    keys = ["maxF", "wF", "MAE", "S", "meanE", "DIS-VD/HCE", "mIoU", "val_loss"]
    lower_is_better = [
        key
        for key, rule in zip(keys, AtomicCheckpointHook(save_best=keys).rules, strict=True)
        if rule == "less"
    ]
    assert lower_is_better == ["MAE", "DIS-VD/HCE", "val_loss"]
    message = get_cli_error(*TRAIN, "--cfg-options", "default_hooks.checkpoint.save_best=mIoU")
    assert "Unknown save_best metric mIoU. Choose from maxF" in message


def test_resume_with_more_steps_follows_longer_schedule():
    def get_lr_at_step_6(work_dir):
        return torch.load(f"{work_dir}/iter_6.pth", weights_only=True)["optimizer"]["param_groups"][
            -1
        ]["lr"]

    Path("toy.py").write_text(
        Path("toy.py").read_text() + "param_scheduler = [dict(type='PolyLR')]"
    )
    options = ("--steps", 10, "--cfg-options", "default_hooks.checkpoint.max_keep_ckpts=9")
    run_cli(*TRAIN, "--steps", 4)
    run_cli(*TRAIN, "--resume", *options)
    run_cli("train", "toy.py", "--work-dir", "uninterrupted", *options)
    assert (
        get_lr_at_step_6("run") == get_lr_at_step_6("uninterrupted") == pytest.approx(0.03 * 3 / 9)
    )


def test_native_resolution_weights_are_tested_at_native_resolution(capsys):
    run_cli(*TRAIN, "--own-scale", "--size", 64)
    run_cli("test", "toy.py", "run/final.safetensors", "--work-dir", "test")
    assert (
        f"MAE: {read_logged_scores('test')['DIS-VD/MAE']:.4f}"
        in capsys.readouterr().out.split("Wrote")[0]
    )
