"""Loading mmengine's default checkpoints, URLs, and weights with different classes."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.runner import Runner
from mmseg.registry import MODELS
from safetensors.torch import load_file

from fineseg.catalog import load_config
from fineseg.checkpoint.io import load_state_dict_strict, read_checkpoint, read_metadata
from fineseg.checkpoint.migrations import parse_config_literals
from fineseg.checkpoint.safe_load import safe_torch_load
from fineseg.errors import UserError
from toys import MPDNET, ROOT, get_cli_error, run_cli, write_dis5k

FORMAT_1_DIRECTORY = ROOT / "tests" / "stored" / "format_1"
MMENGINE_OVERRIDES = {
    "default_hooks.checkpoint": dict(_delete_=True, type="CheckpointHook", save_best="maxF"),
    "default_hooks.checkpoint.rule": "greater",
    "param_scheduler": [dict(type="MultiStepLR", milestones=[1])],
    "train_cfg.max_epochs": 1,
}


@pytest.fixture(autouse=True)
def temporary_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FINESEG_CACHE", str(tmp_path / "cache"))


def test_convert_mmengine_checkpoint_with_or_without_config(tmp_path):
    write_dis5k(tmp_path)
    runner = Runner.from_cfg(load_config("toy.py", {**MMENGINE_OVERRIDES, "work_dir": "stock"}))
    trained_state = runner.train().state_dict()
    assert b"HistoryBuffer" in Path("stock/epoch_1.pth").read_bytes()
    run_cli("convert", "stock/epoch_1.pth", "-o", "a.safetensors")
    run_cli("convert", "stock/epoch_1.pth", "-o", "b.safetensors", "--model", "toy.py")
    torch.testing.assert_close(load_file("a.safetensors"), dict(trained_state), rtol=0, atol=0)
    metadata = read_metadata(Path("a.safetensors"))
    assert metadata == read_metadata(Path("b.safetensors"))
    assert (metadata.preprocessing.size, metadata.classes[1]) == ([64, 64], "foreground")
    assert read_checkpoint("stock/epoch_1.pth")["param_schedulers"][0]["milestones"] == {1: 1}


def test_safe_load_keeps_numpy_scalars_and_skips_other_objects():
    scalars = {"best": np.float32(0.25), "step": np.int64(-3)}
    torch.save({**scalars, "log": np.ones(3), "palette": [np.zeros(3)], "at": Path()}, "a.pth")
    assert safe_torch_load(Path("a.pth")) == {"best": 0.25, "step": -3}


def test_safe_load_memoizes_shared_references():
    nested = [1]
    for _ in range(60):
        nested = [nested, nested]
    torch.save({"log": nested}, "a.pth")
    first, second = safe_torch_load(Path("a.pth"))["log"]
    assert first is second


def test_stored_config_is_parsed_without_execution():
    text = "import os\nos.mkdir('ran')\na = dict(b=[dict({'c.d': (1, -2.5)})], e=None)"
    assert parse_config_literals(text) == {"a": {"b": [{"c.d": (1, -2.5)}], "e": None}}
    state = load_file(FORMAT_1_DIRECTORY / "udun.safetensors")
    torch.save({"state_dict": state, "meta": {"cfg": "model = open('ran', 'w')"}}, "a.pth")
    assert "--model CONFIG" in get_cli_error("convert", "a.pth", "-o", "a.safetensors")
    assert not Path("ran").exists()


def test_convert_preserves_metadata_and_requires_overwrite(capsys):
    Path("w.safetensors").write_text("mine")
    command = (
        "convert",
        FORMAT_1_DIRECTORY / "udun.pth",
        "-o",
        "w.safetensors",
        "--model",
        "udun_r50",
    )
    assert "--overwrite" in get_cli_error(*command)
    assert Path("w.safetensors").read_text() == "mine"
    run_cli(*command, "--overwrite")
    run_cli(*command)
    assert read_metadata(Path("w.safetensors")) == read_metadata(FORMAT_1_DIRECTORY / "udun.pth")
    assert "--model was ignored" in capsys.readouterr().err


@pytest.fixture
def server(monkeypatch):
    class Handler(SimpleHTTPRequestHandler):
        def copyfile(self, source, output):
            requests.append(self.path)
            output.write(source.read(5000 if self.path.endswith("?truncated") else None))

        def log_message(self, *args):
            pass

    requests = []
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(Handler, directory=FORMAT_1_DIRECTORY)
    ) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{http_server.server_port}", requests
        http_server.shutdown()


@pytest.mark.parametrize("name", ["udun.pth", "udun.safetensors"])
def test_url_is_downloaded_once(server, name):
    url, requests = server
    expected = read_checkpoint(FORMAT_1_DIRECTORY / name)["state_dict"]
    for _ in range(2):
        torch.testing.assert_close(read_checkpoint(f"{url}/{name}?v=1")["state_dict"], expected)
    assert requests == [f"/{name}?v=1"]


def test_load_from_accepts_url(server, tmp_path):
    write_dis5k(tmp_path)
    url = f"{server[0]}/udun.safetensors"
    overrides = (f"load_from={url}", "optim_wrapper.optimizer.lr=0.0")
    run_cli("train", "toy.py", "--steps", 1, "--work-dir", "run", "--cfg-options", *overrides)
    name = "decode_head.conv_seg.weight"
    trained_state, stored = (
        load_file("run/final.safetensors"),
        load_file(FORMAT_1_DIRECTORY / "udun.safetensors"),
    )
    assert torch.equal(trained_state[name], stored[name])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.pth", "Cannot download .*absent.pth: HTTP Error 404"),
        ("udun.pth?truncated", "bytes early"),
        ("photo.png", "photo.png is not a valid PyTorch checkpoint"),
    ],
)
def test_failed_download_raises_and_is_not_cached(server, name, message):
    with pytest.raises(UserError, match=message):
        read_checkpoint(f"{server[0]}/{name}")
    assert not list(Path().glob("cache/downloads/*"))


@pytest.mark.parametrize("num_classes", [4, 5])
def test_reset_classifier_skips_only_per_class_parameters(num_classes):
    Path("toy.py").write_text(MPDNET)

    def build_model(class_count):
        model = load_config("toy.py", {"model.decode_head.num_classes": class_count}).model
        da_head = dict(
            type="DAHead", in_channels=32, channels=8, pam_channels=6, num_classes=class_count
        )
        model.auxiliary_head = [model.auxiliary_head, da_head]
        return MODELS.build(model)

    stored = {key: value + 1 for key, value in build_model(4).state_dict().items()}
    other_state = build_model(7).state_dict()
    expected = [key for key, value in stored.items() if value.shape != other_state[key].shape]
    model = build_model(num_classes)
    initial_state = {key: value.clone() for key, value in model.state_dict().items()}
    assert sorted(load_state_dict_strict(model, stored, "w", reset_classifier=True)) == sorted(
        expected
    )
    for key, value in model.state_dict().items():
        assert torch.equal(value, (initial_state if key in expected else stored)[key])
