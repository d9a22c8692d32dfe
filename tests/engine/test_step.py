"""A training step: its operator count, its deferred logging, and its compiled form."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from mmseg.models import EncoderDecoder

from fineseg.benchmark.context import BenchmarkContext, BenchmarkOptions
from fineseg.benchmark.training import (
    build_training_batch,
    build_training_model,
    count_training_step,
)
from fineseg.catalog import load_config
from fineseg.checkpoint.io import read_checkpoint
from fineseg.engine.acceleration import (
    TensorLoss,
    can_capture,
    compile_loss,
    stack_labels,
    uses_cuda_graph,
)
from fineseg.engine.hooks.evaluation import FiniteOutputHook
from toys import MPDNET, MPDNET_PLUS, UDUN_PLUS, get_cli_error, run_cli, write_split

TRAIN = ("train", "toy.py", "--data", "flat", "--size", 64, "--batch", 2, "--steps", 10)


@pytest.fixture(autouse=True)
def toy_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("toy.py").write_text(MPDNET_PLUS)
    write_split(Path("flat"), 6, classes=3)


def build_context(model, directory):
    options = BenchmarkOptions("cpu", image_size=(120, 160), train_size=(64, 64))
    return BenchmarkContext(load_config(model), options, directory)


@pytest.mark.parametrize(
    ("name", "limit"), [("udun_r50", 2050), ("udun_plus", 2700), ("mpdnet_plus", 1150)]
)
def test_step_operator_count_is_bounded_without_synchronization(name, limit, tmp_path):
    (entry,) = count_training_step(build_context(name, tmp_path)).entries
    assert limit / 2 < entry.measurements["operators"] <= limit
    assert entry.measurements["host_synchronizations"] == 0


def test_operator_counter_detects_synchronizing_loss(tmp_path):
    Path("toy.py").write_text(
        MPDNET + "model['decode_head']['loss_decode'] = dict(_delete_=True, type='LovaszLoss', "
        "reduction='none')"
    )
    (entry,) = count_training_step(build_context("toy.py", tmp_path)).entries
    assert entry.measurements["host_synchronizations"] > 0


def get_logging_options(deferred):
    hook = "default_hooks.runtime_info"
    options = (f"{hook}.type=LossLoggingHook", f"{hook}.deferred={deferred}")
    return "--cfg-options", *options, "default_hooks.logger.interval=5", "train_cfg.val_interval=7"


def test_deferred_logging_records_the_same_values():
    logs = []
    for deferred in (False, True):
        run_cli(*TRAIN, "--work-dir", deferred, *get_logging_options(deferred))
        lines = next(Path(str(deferred)).glob("2*/vis_data/scalars.json")).read_text().splitlines()
        rows = [row for row in map(json.loads, lines) if "loss" in row]
        state = read_checkpoint(f"{deferred}/iter_10.pth")["message_hub"]["runtime_info"]
        logs.append(([(row["loss"], row["grad_norm"]) for row in rows], state["curves"]["loss"]))
    assert logs[0] == logs[1]
    assert [len(values) for values in logs[0]] == [3, 10]


def test_deferred_non_finite_loss_stops_before_next_checkpoint(monkeypatch):
    def corrupt_weights(self, runner, **kwargs):
        if runner.iter == 2:
            runner.segmentor.decode_head.conv_seg.bias.data.fill_(torch.nan)

    monkeypatch.setattr(FiniteOutputHook, "before_train_iter", corrupt_weights)
    message = get_cli_error(*TRAIN, "--work-dir", "run", *get_logging_options(True))
    assert "stopped at step 3: the loss is not finite" in message
    assert [path.name for path in Path("run").glob("*.pth")] == ["iter_2.pth"]


@pytest.mark.parametrize("config", [UDUN_PLUS, MPDNET_PLUS], ids=["udun", "mpdnet"])
def test_compiled_loss_has_no_graph_break_and_matches_eager(config, tmp_path):
    Path("toy.py").write_text(config)
    context, results = build_context("toy.py", tmp_path), []
    for compiled in (False, True):
        model = build_training_model(context, baseline=False)
        data = model.data_preprocessor(build_training_batch(context), True)
        function = partial(EncoderDecoder.loss, model)
        inputs = data["inputs"], stack_labels(data["data_samples"])
        assert can_capture(TensorLoss(model, function, "cpu"), *inputs)
        if compiled:
            function = compile_loss(model, fullgraph=True, backend="aot_eager")
        loss = TensorLoss(model, function, "cpu")
        values = loss(*inputs)
        losses = dict(zip(loss.loss_names, values, strict=True))
        model.parse_losses(losses)[0].backward()
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        results.append((losses, gradients, dict(model.named_buffers())))
    assert all(gradient is not None for gradient in results[0][1].values())
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_train_compile_matches_eager_losses(capsys):
    curves = []
    for flags in ((), ("--compile", "--cfg-options", "compile.backend=eager")):
        run_cli(*TRAIN, "--work-dir", len(flags), *flags)
        state = read_checkpoint(f"{len(flags)}/iter_10.pth")["message_hub"]["runtime_info"]
        curves.append(torch.tensor(state["curves"]["loss"]))
    assert capsys.readouterr().out.count("Compiling the training step") == 1
    torch.testing.assert_close(*curves, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("max-autotune-no-cudagraphs", True), ("max-autotune", False), ("reduce-overhead", False)],
)
def test_cuda_graph_is_not_nested_in_a_compile_mode_that_captures(mode, expected):
    assert uses_cuda_graph(None, {"mode": mode}) is expected
