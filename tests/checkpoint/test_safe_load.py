"""Loading a weights file or checkpoint executes no code from it."""

import json
import os
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import fineseg
from fineseg.checkpoint.metadata import read_metadata_json
from fineseg.checkpoint.safe_load import safe_torch_load, to_safe_types
from fineseg.errors import UserError
from toys import ROOT, generate_sample, get_cli_error, read_array, run_cli, run_subprocess


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.fixture(autouse=True)
def assert_payload_not_executed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not (tmp_path / "ran").exists()


def edit_metadata(weights, edit):
    fields = json.loads(read_metadata_json(weights))
    edit(fields)
    save_file(load_file(weights), "edited.safetensors", {"fineseg": json.dumps(fields)})
    return "edited.safetensors"


@pytest.mark.parametrize(
    ("component", "message"),
    [
        ({"type": "os.makedirs", "name": "ran"}, "os.makedirs"),
        ({"type": "mmpretrain.os.makedirs", "name": "ran"}, "mmpretrain.os.makedirs"),
        ({"type": "print"}, "'print'"),
        ({"type": "SoftBCELoss", "_scope_": "os"}, "_scope_"),
        ({"type": "CrossEntropyLoss", "class_weight": "weights.pkl"}, "class_weight"),
        ({"type": "ResNet", "depth": 18, "pretrained": "weights.pth"}, "pretrained"),
        ({"type": "ResNet", "init_cfg": {"type": "Pretrained"}}, "init_cfg"),
    ],
)
def test_unregistered_types_and_unsafe_keys_are_rejected(udun_run, component, message):
    path = edit_metadata(
        udun_run.weights,
        lambda fields: fields["model"]["decode_head"]["loss_decode"].append(component),
    )
    with pytest.raises(UserError, match=message):
        fineseg.load(path)


@pytest.mark.parametrize("use_zip", [True, False])
def test_pickled_call_is_rejected_by_every_command(udun_run, use_zip):
    shutil.copytree(udun_run.work, "run")
    checkpoint = {**safe_torch_load(udun_run.work / "iter_60.pth"), "extra": Payload()}
    torch.save(checkpoint, "run/iter_60.pth", _use_new_zipfile_serialization=use_zip)
    for arguments in (
        ("predict", "run/iter_60.pth", udun_run.data / "val" / "im", "-o", "out"),
        ("convert", "run/iter_60.pth", "-o", "w.safetensors"),
        ("test", "run/toy.py", "run/iter_60.pth", "--work-dir", "test"),
    ):
        assert "iter_60.pth contains posix.mkdir" in get_cli_error(*arguments)
    # A run writes only zip checkpoints, so resuming treats any other format as corrupt.
    message = get_cli_error("train", "run/toy.py", "--resume", "--work-dir", "run")
    assert f"iter_60.pth {'contains posix.mkdir' if use_zip else 'is corrupt'}" in message


def test_stored_config_is_not_executed_on_resume(udun_run, capsys):
    shutil.copytree(udun_run.work, "run")
    checkpoint = safe_torch_load(udun_run.work / "iter_60.pth")
    checkpoint["meta"]["config"] = checkpoint["meta"]["cfg"] = "import os\nos.mkdir('ran')"
    torch.save(checkpoint, "run/iter_60.pth")
    run_cli("train", "run/toy.py", "--resume", "--work-dir", "run")
    assert "after step 60" in capsys.readouterr().out


def test_torchscript_and_tar_files_are_rejected(tmp_path):
    torch.save({}, "script.pth")
    with zipfile.ZipFile("script.pth", "a") as archive:  # the record that marks TorchScript
        archive.writestr("script/constants.pkl", b"")
    with tarfile.open("tar.pth", "w") as archive:
        archive.add("script.pth", "pickle")
    for name, message in (("script.pth", "TorchScript"), ("tar.pth", "tar archive")):
        with pytest.raises(UserError, match=message):
            safe_torch_load(tmp_path / name)


@pytest.mark.parametrize("name", ["final.safetensors", "iter_60.pth"])
def test_truncated_file_error_names_the_file(udun_run, tmp_path, name):
    (tmp_path / name).write_bytes((udun_run.work / name).read_bytes()[:5000])
    with pytest.raises(UserError, match=f"{name} is not a valid"):
        fineseg.load(name)


def test_newer_format_and_missing_metadata_errors_give_hints(udun_run):
    with pytest.raises(UserError, match="from a newer fineseg"):
        fineseg.load(
            edit_metadata(udun_run.weights, lambda fields: fields.update(format_version=99))
        )
    torch.save(load_file(udun_run.weights), "bare.pth")
    with pytest.raises(UserError, match="--model CONFIG"):
        fineseg.load("bare.pth")
    run_cli("convert", "bare.pth", "--model", udun_run.work / "toy.py", "-o", "w.safetensors")
    image = generate_sample(0)[0]
    expected = fineseg.load(udun_run.weights)(image)
    np.testing.assert_array_equal(fineseg.load("w.safetensors")(image), expected)
    np.testing.assert_array_equal(fineseg.load(udun_run.work / "iter_60.pth")(image), expected)


def test_custom_components_require_import_option(udun_run, tmp_path):
    (tmp_path / "my_parts.py").write_text(
        "from mmseg.registry import MODELS\nfrom udun import TrunkDecoder\n"
        "@MODELS.register_module()\nclass MyTrunk(TrunkDecoder): ...\n"
    )
    path = edit_metadata(
        udun_run.weights,
        lambda fields: fields["model"]["decode_head"]["trunk_decoder"].update(type="MyTrunk"),
    )
    predict = ("predict", path, udun_run.data / "train" / "im", "-o", "out", "--save", "soft")
    assert "add `--import MODULE`" in get_cli_error(*predict)
    run_subprocess(
        "fineseg", *predict, "--import", "my_parts", FINESEG_CACHE=str(tmp_path / "cache")
    )
    expected = fineseg.load(udun_run.weights)(udun_run.data / "train" / "im" / "1#Toy#0.jpg")
    assert np.abs(read_array("out/1#Toy#0.png") - expected.astype(int)).max() <= 1
    assert not list(tmp_path.rglob("*.onnx"))


def test_safe_types_round_trip(tmp_path):
    value = {"a": (np.float32(0.5), [np.arange(2)]), 3: None, "path": tmp_path, "t": torch.ones(1)}
    torch.save(to_safe_types(value), "a.pth")
    assert safe_torch_load(tmp_path / "a.pth") == {
        **value,
        "a": (0.5, [[0, 1]]),
        "path": str(tmp_path),
    }


@pytest.mark.parametrize("name", ["udun.safetensors", "udun.pth", "mpdnet.safetensors"])
def test_format_1_predictions_are_unchanged(name):
    directory = ROOT / "tests" / "stored" / "format_1"
    prediction = fineseg.load(directory / name)(directory / "photo.png").astype(int)
    expected = read_array((directory / name).with_suffix(".png"))
    assert np.abs(prediction - expected).mean() < 0.002


@pytest.mark.parametrize("name", ["udun.safetensors", "iter_40.pth", "udun.onnx"])
def test_format_2_predictions_are_unchanged(name):
    directory = ROOT / "tests" / "stored" / "format_2"
    predictor = fineseg.load(directory / name, engine="onnxruntime" if "onnx" in name else "torch")
    prediction = predictor(directory.with_name("format_1") / "photo.png").astype(int)
    assert np.abs(prediction - read_array(directory / "udun.png")).max() <= 1
    assert predictor.description.threshold == 0.4
