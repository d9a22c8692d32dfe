"""`train_model` and `compare_models`, called from Python."""

import json
import logging
import signal
import sys
from pathlib import Path

import pytest

import fineseg
from fineseg.catalog import format_overrides, parse_overrides
from fineseg.engine.config_builder import build_train_config
from fineseg.engine.hooks.evaluation import FiniteOutputHook
from fineseg.engine.run_manifest import RunManifest, TrainArguments, TrainingOptions
from fineseg.errors import UserError
from toys import run_subprocess, write_split

OPTIONS = {"data": Path("flat"), "steps": 1, "size": 64, "batch": 2}


@pytest.fixture(autouse=True)
def write_dataset(write_toy_configs):
    write_split(Path("flat"), 6, classes=3)


def test_train_model_logs_returns_its_result_and_can_be_repeated(capsys, caplog):
    caplog.set_level(logging.INFO, "fineseg")
    options = {**OPTIONS, "seed": 0, "cfg_options": {"optim_wrapper.optimizer": {"lr": 0.002}}}
    first = fineseg.train_model("toy.py", **options)
    assert (
        repr(first) == f"TrainResult(work_dir={Path('work_dirs/toy_flat')!r}, steps=1, best_step=1)"
    )
    assert first.best_weights == first.work_dir / "best.safetensors"
    assert first.best_scores["mIoU"] == first.final_scores["mIoU"] > 0
    assert f"mIoU: {first.best_scores['mIoU']:.4f}" in caplog.text
    assert capsys.readouterr().out == ""

    second = fineseg.train_model(Path("toy.py"), work_dir=Path("second"), **options)
    assert second.final_weights.read_bytes() == first.final_weights.read_bytes()
    cfg = build_train_config("toy.py", TrainArguments(resume=True), work_dir="second").cfg
    assert (cfg.optim_wrapper.optimizer.lr, cfg.randomness.seed) == (0.002, 0)


def test_sigint_raises_keyboard_interrupt_after_saving(monkeypatch):
    def send_sigint(self, runner, **_):
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(FiniteOutputHook, "after_train_iter", send_sigint)
    with pytest.raises(KeyboardInterrupt):
        fineseg.train_model("toy.py", **OPTIONS | {"steps": 9}, work_dir="run")
    assert Path("run/iter_1.pth").is_file()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be a positive integer"),
        ({"cfg_options": ["amp"]}, "not KEY=VALUE"),
        ({"cfg_options": {"model.type": dict}}, "Cannot parse the override model.type"),
    ],
)
def test_invalid_options_raise_user_error(options, message):
    with pytest.raises(UserError, match=message):
        fineseg.train_model("toy.py", **options)


@pytest.mark.parametrize(
    "value",
    [1e-4, None, True, "AdamW", "7", "a b,c", (1, 2), [], [{"type": "EMAHook"}], {"a.b": 1}],
)
def test_override_values_round_trip_through_strings(value):
    assert parse_overrides(format_overrides({"key": value})) == {"key": value}


def test_stored_override_with_a_nested_import_path_is_rejected():
    overrides = format_overrides({"custom_hooks": [{"type": "my_hooks.MyHook"}]})
    Path("record.json").write_text(RunManifest(TrainingOptions(), overrides).to_json())
    with pytest.raises(UserError, match="can execute code"):
        build_train_config("toy.py", TrainArguments(resume=True), work_dir=".")


def test_compare_models_returns_scores_by_model(capsys):
    comparison = fineseg.compare_models(["toy.py"], output="out", device="cpu", **OPTIONS)
    expected = json.loads(Path("out/toy/seed_0/run.json").read_text())["scores"]["mIoU"]
    assert repr(comparison) == "Comparison(models=['toy'], failures=[])"
    assert comparison.scores["toy"]["mIoU"] == expected
    assert capsys.readouterr().out == ""


def test_accessing_the_functions_does_not_import_the_stack():
    script = "import sys; from fineseg import compare_models, train_model; print(*sys.modules)"
    modules = run_subprocess(sys.executable, "-c", script).stdout.split()
    assert not {"torch", "mmengine", "mmseg"} & set(modules)
