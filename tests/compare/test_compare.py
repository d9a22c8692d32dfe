import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import Config

from fineseg.catalog import find_config, load_config
from fineseg.checkpoint.from_config import build_metadata
from fineseg.checkpoint.io import build_model, read_checkpoint
from fineseg.demo import DATA_ROOT
from fineseg.engine import model_config
from fineseg.engine.config_builder import build_train_config
from fineseg.engine.hooks.evaluation import FiniteOutputHook
from fineseg.engine.run_manifest import TrainArguments, TrainingOptions
from fineseg.metrics import METRICS
from fineseg.models.deploy import encode_decode
from fineseg.utils.profiling import count_multiply_adds, measure_peak_bytes
from toys import (
    ROOT,
    UDUN,
    copy_format_1_run,
    get_cli_error,
    read_array,
    read_logged_scores,
    run_cli,
    write_dis5k,
)

COMPARE_OPTIONS = ("--steps", 5, "--size", 64, "--batch", 2, "-o", "out")
NARROW_ZOO_MODEL = f"""
_base_ = {str(find_config("fcn_r18-d8_4xb2-80k_cityscapes-512x1024"))!r}
model = dict(
    backbone=dict(stem_channels=4, base_channels=4),
    decode_head=dict(in_channels=32, channels=4),
    auxiliary_head=dict(in_channels=16, channels=4),
)
"""
FROM_SCRATCH = ("--cfg-options", "model.pretrained=None")


@pytest.fixture(autouse=True)
def write_zoo_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fcn.py").write_text(NARROW_ZOO_MODEL)


def read_table():
    with Path("out/comparison.csv").open(encoding="utf-8-sig") as file:
        return {row["model"]: row for row in csv.DictReader(file)}


def test_comparison_resumes_and_rejects_changed_options(mpdnet_run, monkeypatch, capsys):
    def interrupt_second_model(self, runner, **_):
        if "fcn" in runner.work_dir and runner.iter == 3:
            raise KeyboardInterrupt

    command = ("compare", mpdnet_run.config, "fcn.py", "--data", mpdnet_run.data, *COMPARE_OPTIONS)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(FiniteOutputHook, "after_train_iter", interrupt_second_model)
        run_cli(*command, *FROM_SCRATCH)
    first_mtime = Path("out/toy/seed_0/final.safetensors").stat().st_mtime_ns
    run_cli(*command, *FROM_SCRATCH)
    assert "fcn/seed_0/iter_3.pth, after step 3" in capsys.readouterr().out
    assert Path("out/toy/seed_0/final.safetensors").stat().st_mtime_ns == first_mtime
    for name, row in read_table().items():
        stored_scores = json.loads(Path(f"out/{name}/seed_0/run.json").read_text())["scores"]
        assert float(row["mIoU"]) == stored_scores["mIoU"]
    assert "5 steps, each on 2 inputs of 64×64" in Path("out/comparison.md").read_text()
    for color in (31, 119, 180), (255, 127, 14):  # a marker for each model
        assert (read_array("out/comparison.png")[..., :3] == color).all(2).sum() > 100
    assert "different config, training options or data" in get_cli_error(
        *command, "--steps", 6, *FROM_SCRATCH
    )


def test_binary_metrics_have_mean_and_half_range_over_seeds(udun_run):
    seeds = ("--seeds", 0, 1)
    command = ("compare", udun_run.config, "fcn.py", "--data", udun_run.data)
    for _ in range(2):  # the second call reuses every run
        run_cli(*command, *COMPARE_OPTIONS, *seeds, *FROM_SCRATCH)
    runs = [json.loads(path.read_text())["scores"] for path in Path("out/fcn").glob("*/run.json")]
    row = read_table()["fcn"]
    for name in ("IoU", *METRICS):
        assert float(row[name]) == pytest.approx((runs[0][name] + runs[1][name]) / 2)
        assert float(row[f"{name} ±"]) == pytest.approx(abs(runs[0][name] - runs[1][name]) / 2)


def test_config_data_with_same_optimizer_and_a_failing_model(tmp_path):
    write_dis5k(tmp_path)
    Path("broken.py").write_text("_base_ = 'toy.py'\nmodel = dict(neck=dict(colour=1))")
    options = ("--steps", 2, "--size", 96, "--same-optimiser", "-o", "out", *FROM_SCRATCH)
    assert "Failed models: broken" in get_cli_error(
        "compare", "toy.py", "broken.py", "fcn.py", *options
    )
    assert list(read_table()) == ["toy", "fcn"]
    assert "broken failed" in Path("out/comparison.md").read_text()
    run_cli("test", "toy.py", "out/toy/seed_0/final.safetensors", "--work-dir", "test")
    assert float(read_table()["toy"]["DIS-TE/wF"]) == read_logged_scores("test")["DIS-TE/wF"]
    zoo_cfg = Config.fromfile("out/fcn/seed_0/fcn.py")
    assert (zoo_cfg.optim_wrapper.optimizer.type, zoo_cfg.model.decode_head.num_classes) == (
        "Adam",
        2,
    )
    assert build_metadata(zoo_cfg).preprocessing.size == [96, 96]


def test_unavailable_pretrained_weights_require_from_scratch(mpdnet_run):
    command = ("compare", mpdnet_run.config, "fcn.py", "--data", mpdnet_run.data, *COMPARE_OPTIONS)
    assert "pass --from-scratch" in get_cli_error(*command)
    assert not Path("out").exists()
    run_cli(*command, "--from-scratch")
    assert "fcn: Trained from scratch" in Path("out/comparison.md").read_text()


def test_format_1_run_is_reused(mpdnet_run):
    data = copy_format_1_run(Path("out/toy/seed_0"))
    stored = json.loads(Path("out/toy/seed_0/run.json").read_text())
    command = (
        "compare",
        mpdnet_run.config,
        "--data",
        data,
        "--batch",
        2,
        "--size",
        64,
        "-o",
        "out",
    )
    run_cli(*command, "--steps", 2)
    assert float(read_table()["toy"]["mIoU"]) == stored["scores"]["mIoU"]
    assert "different config, training options or data" in get_cli_error(*command, "--steps", 3)
    assert "on a different val split" in get_cli_error(*command, "--steps", 2, "--seeds", 0, 1)


def test_format_2_run_is_reused():
    stored = (ROOT / "tests" / "stored" / "format_2" / "comparison_run.json").read_text()
    Path("out/toy/seed_0").mkdir(parents=True)
    Path("out/toy/seed_0/run.json").write_text(stored)
    Path("toy.py").write_text(UDUN)
    run_cli("compare", "toy.py", "--data", DATA_ROOT, *COMPARE_OPTIONS, "--steps", 2)
    assert float(read_table()["toy"]["HCE"]) == json.loads(stored)["scores"]["HCE"]
    assert not Path("out/toy/seed_0/final.safetensors").exists()


def test_only_costs_are_measured_without_data():
    run_cli("compare", "fcn.py", "--cost-size", "64x96", "-o", "out")
    row = read_table()["fcn"]
    assert list(row)[1:] == ["M parameters", "G multiply-adds", "latency, ms", "peak memory, MB"]
    assert 0.04 < float(row["M parameters"]) < 0.05


@pytest.mark.parametrize(
    ("name", "reachable", "weights"),
    [
        ("upernet_r18_4xb2-40k_cityscapes-512x1024", False, "timm/resnet18.tv_in1k"),
        ("pidnet-s_2xb6-120k_1024x1024-cityscapes", True, "pidnet-s_imagenet1k"),
        ("pidnet-s_2xb6-120k_1024x1024-cityscapes", False, None),
    ],
)
def test_zoo_config_gets_classes_and_available_pretrained_weights(
    mpdnet_run, monkeypatch, name, reachable, weights
):
    monkeypatch.setattr(model_config, "_is_reachable", lambda source: reachable)
    cfg, _, notes = build_train_config(
        name, TrainArguments(str(mpdnet_run.data), training_options=TrainingOptions(10, 2, 64))
    )
    text = Config({"model": cfg.model}).pretty_text
    assert cfg.model.decode_head.num_classes == 3
    assert "class_weight" not in text
    assert ("GenerateEdge" in str(cfg.train_pipeline)) == name.startswith("pidnet")
    assert weights in text if weights else "Pretrained" not in text and "from scratch" in notes[1]


def test_multiply_adds_and_peak_bytes():
    conv, x = torch.nn.Conv2d(4, 6, 3, padding=1, groups=2), torch.zeros(1, 4, 10, 10)
    assert count_multiply_adds(lambda: conv(x)) == 100 * 6 * 2 * 9
    assert (
        measure_peak_bytes(lambda: x.neg().neg().neg().neg_()[0], torch.device("cpu")) == 2 * 1600
    )


def test_zoo_model_fine_tuning_keeps_deep_stem(mpdnet_run):
    state_dict = build_model(build_metadata(load_config("fcn.py")), None, Path()).state_dict()
    torch.save(state_dict, "zoo.pth")
    zero_lr = ("--cfg-options", "optim_wrapper.optimizer.lr=0", "param_scheduler=None")
    run_cli(
        "train",
        "fcn.py",
        "--data",
        mpdnet_run.data,
        *COMPARE_OPTIONS[:6],
        "--from",
        "zoo.pth",
        *zero_lr,
    )
    fine_tuned = read_checkpoint("work_dirs/fcn_discs/final.safetensors")["state_dict"]
    assert torch.equal(fine_tuned["backbone.stem.0.weight"], state_dict["backbone.stem.0.weight"])


@torch.no_grad()
@pytest.mark.parametrize(
    "name", ["pidnet-s_2xb6-120k_1024x1024-cityscapes", "unet-s5-d16_fcn_4xb4-40k_drive-64x64"]
)
def test_zoo_model_input_is_padded_to_size_multiple(name):
    model = build_model(build_metadata(load_config(name)), None, Path())
    image = torch.randn(1, 3, 75, 90)
    padded = torch.from_numpy(np.pad(image.numpy(), ((0, 0), (0, 0), (0, 5), (0, 6)), "symmetric"))
    expected = encode_decode(model, padded)[..., :75, :90]
    torch.testing.assert_close(encode_decode(model, image), expected)
