"""Training on a real GPU. Without one, these are skipped."""

from pathlib import Path

import pytest
import torch

from fineseg.benchmark.context import BenchmarkContext, BenchmarkOptions
from fineseg.benchmark.training import build_training_batch, build_training_model
from fineseg.catalog import load_config
from fineseg.checkpoint.io import read_checkpoint
from fineseg.demo import DATA_ROOT
from fineseg.engine.acceleration import AcceleratedLoss, CapturedLoss
from fineseg.engine.hooks.evaluation import FiniteOutputHook
from toys import (
    MPDNET,
    MPDNET_PLUS,
    ROOT,
    UDUN_PLUS,
    evaluate_with_cli,
    find_free_port,
    interrupt_at_step,
    run_cli,
    run_subprocess,
    write_split,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TRAIN_OPTIONS = (
    "--data",
    "flat",
    "--steps",
    60,
    "--size",
    64,
    "--batch",
    4,
    "--amp",
    "--work-dir",
    "run",
)


@pytest.fixture(autouse=True)
def toy_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("toy.py").write_text(MPDNET)
    write_split(Path("flat"), 12, classes=3)


def test_mixed_precision_iou_matches_fp32():
    def train_and_get_iou(amp):
        options = ("--own-scale", "--steps", 200, "--size", 256, "--batch", 4)
        overrides = ("model.pretrained=None", "randomness.seed=0", f"amp={amp}")
        train = ("train", "udun_r18", "--data", DATA_ROOT, *options, "--work-dir", amp)
        run_cli(*train, "--cfg-options", *overrides)
        return evaluate_with_cli(f"{amp}/best.safetensors")["mean"]["IoU"]

    assert train_and_get_iou(True) > max(0.3, train_and_get_iou(False) - 0.05)


def test_resume_restores_loss_scale_and_converges(capsys):
    with interrupt_at_step(30):
        run_cli("train", "toy.py", *TRAIN_OPTIONS)
    before = read_checkpoint("run/iter_30.pth")["optimizer"]["loss_scaler"]
    run_cli("train", "toy.py", "--work-dir", "run", "--resume")
    assert capsys.readouterr().out.count("mixed precision on cuda:") == 2
    assert (
        read_checkpoint("run/iter_60.pth")["optimizer"]["loss_scaler"]["scale"] <= before["scale"]
    )
    assert evaluate_with_cli("run/best.safetensors")["mean"]["mIoU"] > 70


def test_nccl_on_one_rank():
    stdout = run_subprocess(
        ROOT / "tools/dist_train.sh", "toy.py", 1, *TRAIN_OPTIONS, PORT=find_free_port()
    ).stdout
    assert "on cuda:0" in stdout and "rank 0 of 1" in stdout
    assert evaluate_with_cli("run/best.safetensors", "--device", "cpu")["mean"]["mIoU"] > 70


@pytest.mark.parametrize("config", [UDUN_PLUS, MPDNET_PLUS], ids=["udun", "mpdnet"])
def test_cuda_graphs_match_eager_losses_buffers_and_gradients(config, gpu):
    Path("toy.py").write_text(config)
    options = BenchmarkOptions(gpu, image_size=(120, 160), train_size=(128, 128), train_batch=4)
    context, results = BenchmarkContext(load_config("toy.py"), options, Path.cwd()), []
    batch = build_training_batch(context)
    for cuda_graph in (False, True):
        model, losses = build_training_model(context, baseline=False), []
        model.loss_function = AcceleratedLoss(model, 4, None, cuda_graph)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            for divisor, count in ((1, 4), (2, 4), (3, 2), (4, 4)):
                data = model.data_preprocessor(
                    {key: values[:count] for key, values in batch.items()}, True
                )
                loss = model.parse_losses(
                    model.loss(data["inputs"] / divisor, data["data_samples"])
                )
                loss[0].backward()
                losses.append(loss[0].item())
        assert isinstance(model.loss_function.function, CapturedLoss) == cuda_graph
        gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        results.append((losses, dict(model.named_buffers()), gradients))
    torch.testing.assert_close(results[1][:2], results[0][:2], atol=1e-3, rtol=1e-3)
    assert (results[1][2] - results[0][2]).norm() < 0.02 * results[0][2].norm()


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_steps_between_log_lines_never_synchronize(cuda_graph, monkeypatch, capsys):
    def forbid_synchronization(self, runner, **kwargs):
        torch.cuda.set_sync_debug_mode("error" if 3 <= runner.iter < 10 else "default")

    Path("toy.py").write_text(MPDNET_PLUS)
    monkeypatch.setattr(FiniteOutputHook, "before_train_iter", forbid_synchronization)
    options = ("train_cfg.val_interval=60", f"cuda_graph={cuda_graph}")
    try:
        run_cli("train", "toy.py", *TRAIN_OPTIONS, "--cfg-options", *options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert ("replay as CUDA graphs" in capsys.readouterr().out) == cuda_graph
    assert evaluate_with_cli("run/best.safetensors")["mean"]["mIoU"] > 70
