"""The scripts in `tools/` and mmseg's scripts, run as subprocesses."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mmseg
import numpy as np
import pytest
import torch
from mmseg.apis import inference_model, init_model

from fineseg.metrics import METRICS
from toys import (
    ROOT,
    find_free_port,
    read_array,
    read_logged_scores,
    run_cli,
    run_subprocess,
    write_dis5k,
)

TOOLS = ROOT / "tools"
MMSEG_TOOLS = Path(mmseg.__file__).parent / ".mim" / "tools"


@pytest.fixture(autouse=True)
def dis5k_cwd(tmp_path, monkeypatch):
    write_dis5k(tmp_path)
    monkeypatch.chdir(tmp_path)


def test_two_rank_training_resume_and_test_match_one_process():
    train = (TOOLS / "dist_train.sh", "toy.py")
    initial = run_subprocess(*train, 2, "--work-dir", "run", PORT=find_free_port())
    assert initial.stdout.count("Epoch(val)") == 2
    assert "Warning: The total batch size is 4" in initial.stderr
    assert torch.load("run/epoch_2.pth", weights_only=True)["meta"]["iter"] == 2

    # Resume on two nodes with one rank each.
    resume_options = ("--work-dir", "run", "--resume", "--cfg-options", "train_cfg.max_epochs=3")
    node_env = {"PORT": find_free_port(), "NNODES": "2"}
    with ThreadPoolExecutor() as pool:
        resumed, _ = pool.map(
            lambda rank: run_subprocess(*train, 1, *resume_options, NODE_RANK=rank, **node_env),
            "01",
        )
    assert "epoch_2.pth, after step 2" in resumed.stdout
    assert resumed.stdout.count("Epoch(val)") == 1
    assert torch.load("run/epoch_3.pth", weights_only=True)["meta"]["iter"] == 3

    # Nine images, so that the sampler pads one rank.
    test = ("toy.py", "run/epoch_3.pth")
    outputs = ("--work-dir", "two", "--out", "predictions", "--json", "all.json")
    run_subprocess(TOOLS / "dist_test.sh", *test, 2, *outputs, PORT=find_free_port())
    run_cli("test", *test, "--work-dir", "one")
    scores = read_logged_scores("two")
    assert scores == pytest.approx(read_logged_scores("one"), abs=1e-9)
    assert f"MAE: {scores['DIS-VD/MAE']:.4f}" in resumed.stdout
    subsets = ("DIS-VD", "DIS-TE1", "DIS-TE2", "DIS-TE3", "DIS-TE4")
    assert list(scores) == [f"{split}/{name}" for split in (*subsets, "DIS-TE") for name in METRICS]
    for subset in subsets:
        run_cli(
            "score", f"predictions/{subset}", f"data/DIS5K/{subset}/gt", "--json", f"{subset}.json"
        )
        mean = json.loads(Path(f"{subset}.json").read_text())["mean"]
        assert [scores[f"{subset}/{metric}"] for metric in METRICS] == pytest.approx(
            [mean[metric] for metric in METRICS]
        )
    overall = np.mean([scores[f"{subset}/maxF"] for subset in subsets[1:]])
    assert scores["DIS-TE/maxF"] == pytest.approx(overall)
    written = json.loads(Path("all.json").read_text())["results"][-1]
    assert (written["set"], written["mean"]["maxF"]) == ("DIS-TE", pytest.approx(overall))


def test_mmseg_scripts_and_apis_accept_fineseg_config():
    run_subprocess("python", MMSEG_TOOLS / "train.py", "toy.py", "--work-dir", "run")
    test = ("toy.py", "run/epoch_2.pth", "--tta")
    run_subprocess(
        "python", MMSEG_TOOLS / "test.py", *test, "--work-dir", "mmseg_run", "--out", "predictions"
    )
    run_cli("test", *test, "--work-dir", "fineseg_run", "--show-dir", "visualizations")
    assert read_logged_scores("mmseg_run") == pytest.approx(
        read_logged_scores("fineseg_run"), abs=2e-3
    )
    assert len(list(Path("visualizations").rglob("*.png"))) == 9

    image_path = "data/DIS5K/DIS-VD/im/1#Toy#0.jpg"
    result = inference_model(init_model("toy.py", "run/epoch_2.pth", device="cpu"), image_path)
    run_cli("predict", "run/final.safetensors", image_path, "-o", "soft", "--save", "soft")
    assert (
        np.abs(255 * result.seg_logits.data[0].numpy() - read_array("soft/1#Toy#0.png")).max() < 0.6
    )


@pytest.mark.parametrize(
    ("name", "arguments"), [("train", ["a b.py"]), ("test", ["a.py", "w.pth"])]
)
def test_slurm_scripts_pass_arguments_to_srun(name, arguments, tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    script = TOOLS / f"slurm_{name}.sh"
    stdout = run_subprocess(
        script, "gpu", "job", *arguments, PATH=f"{tmp_path}:/usr/bin:/bin", GPUS="8"
    ).stdout
    lines = stdout.splitlines()
    assert lines[:3] == ["--partition=gpu", "--job-name=job", "--ntasks=8"]
    assert lines[lines.index("-u") + 1 :] == [
        f"{TOOLS}/{name}.py",
        *arguments,
        "--launcher",
        "slurm",
    ]
