from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import fineseg as library
from fineseg.checkpoint.io import load_model, save_weights
from fineseg.inference import export
from fineseg.inference.onnx import INPUT_NAME, tracing
from fineseg.inference.onnx.tracing import MatmulAdaptiveAvgPool2d
from fineseg.inference.onnx.wrapping import add_pre_and_postprocessing
from fineseg.models import deploy
from fineseg.ops import masks
from tiny import build_tiny_network
from toys import (
    ROOT,
    generate_sample,
    get_cli_error,
    read_array,
    run_cli,
    run_subprocess,
    save_image,
)

# Comparing two resize implementations requires stored weights: a freshly trained model differs
# between CPUs, and may amplify an input difference of less than 1/255.
STORED = ROOT / "tests" / "stored" / "format_1" / "mpdnet.safetensors"
STORED_UDUN = STORED.with_stem("udun")
SIZES = [(72, 96), (301, 150), (33, 500)]


def run_graph(path, images):
    return onnxruntime.InferenceSession(path).run(None, {"photo": np.stack(images)})[0]


def compute_agreement(result, expected, is_binary):
    return (np.abs(255 * result - expected) < 6 if is_binary else result == expected).mean()


@pytest.mark.parametrize("kind", ["udun", "mpdnet", "native_resolution"])
def test_export_uses_standard_operators_and_dynamic_shapes(kind, request, tmp_path):
    if kind != "mpdnet":
        request.getfixturevalue("torchscript_exporter")
    weights = STORED if kind == "mpdnet" else STORED_UDUN
    if kind == "native_resolution":
        model, description = load_model(weights, native_resolution=True)
        save_weights(weights := tmp_path / "w.safetensors", model.state_dict(), description)
    path = tmp_path / "out" / "model.onnx"
    run_cli("export", weights, "-o", path)
    assert list(path.parent.iterdir()) == [path]
    onnx.checker.check_model(path, full_check=True)
    assert onnx.load(path).opset_import[0].version == (18 if kind == "mpdnet" else 17)
    assert str(ROOT).encode() not in path.read_bytes()
    graph = onnx.load(path).graph
    assert {node.domain for node in graph.node} == {""}
    assert not any(
        "auxiliary" in tensor.name or "trunk_seg" in tensor.name for tensor in graph.initializer
    )

    predictor, exported = library.load(weights, engine="torch"), library.load(path)
    assert exported.description == predictor.description
    for size in SIZES:
        images = [generate_sample(seed, size, classes=3)[0] for seed in range(2)]
        expected = np.stack([predictor(image) for image in images])
        result = run_graph(path, images)
        assert compute_agreement(result, expected, predictor.description.is_binary) > 0.995
        assert np.abs(exported(images[0]).astype(int) - expected[0]).mean() < 0.002


def test_default_exporter_exports_udun(tmp_path):
    path = tmp_path / "model.onnx"
    run_cli("export", STORED_UDUN, "-o", path)
    assert onnx.load(path).opset_import[0].version == 18  # the fallback exporter writes 17
    predictor = library.load(STORED_UDUN, engine="torch")
    for size in SIZES:
        images = [generate_sample(seed, size, classes=3)[0] for seed in range(2)]
        expected = np.stack([predictor(image) for image in images])
        assert compute_agreement(run_graph(path, images), expected, is_binary=True) > 0.995


def test_predict_runs_onnx_without_torch(udun_run, tmp_path, torchscript_exporter):
    image = save_image(tmp_path / "a.png", generate_sample(3)[0])
    run_cli("export", udun_run.weights, "-o", tmp_path / "m.onnx")
    script = "import sys; from fineseg.cli import main; main(); assert 'torch' not in sys.modules"
    run_subprocess("python", "-c", script, "predict", "m.onnx", image, "-o", "out", cwd=tmp_path)
    expected = library.load(udun_run.weights)(image)
    assert (
        np.abs(read_array(tmp_path / "out" / "a.png")[..., 3] - expected.astype(int)).mean() < 0.5
    )


@pytest.mark.parametrize("weights", [STORED_UDUN, STORED], ids=["udun", "mpdnet"])
def test_fixed_size_export_has_static_shapes(weights, tmp_path, torchscript_exporter):
    path = tmp_path / "m.onnx"
    run_cli("export", weights, "-o", path, "--size", "144x192")
    session = onnxruntime.InferenceSession(path)
    assert session.get_inputs()[0].shape == [1, 144, 192, 3]
    assert session.get_outputs()[0].shape == [1, 144, 192]
    image = generate_sample(3, (216, 288))[0]
    fixed, dynamic = (library.load(source)(image).astype(int) for source in (path, weights))
    assert np.abs(fixed - dynamic).mean() < 0.002
    assert library.load(path)(image[:50]).shape == (50, 288)


def test_argmax_size_is_bounded(tmp_path, monkeypatch, torchscript_exporter):
    monkeypatch.setattr(masks, "MAX_LOGIT_ELEMENTS", 3 * 200 * 300)
    result = library.export(str(STORED), str(tmp_path / "m.onnx"))
    assert result.path == tmp_path / "m.onnx" and result.difference < export.PARITY_TOLERANCE
    image = generate_sample(3, (800, 1200), classes=3)[0]
    class_indices = run_graph(tmp_path / "m.onnx", [image])[0]
    np.testing.assert_array_equal(class_indices, class_indices[::4, ::4].repeat(4, 0).repeat(4, 1))
    assert (class_indices == library.load(STORED)(image)).mean() > 0.98


def test_graph_input_size_matches_preprocessing():
    network = build_tiny_network(1)
    preprocessing = replace(network.description.preprocessing, size=(37, 90), keep_ratio=True)
    model = tracing.export_network(network, tracing.export_with_torchscript, None)
    model = add_pre_and_postprocessing(
        model, replace(network.description, preprocessing=preprocessing), None
    )
    model.graph.output.add().name = INPUT_NAME
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for size in np.random.default_rng(0).integers(1, 400, (200, 2)).tolist():
        (images,) = session.run([INPUT_NAME], {"photo": np.zeros((1, *size, 3), np.uint8)})
        assert images.shape[1:3] == preprocessing.get_input_size(*size)


@pytest.mark.parametrize("seed", range(12))
def test_matmul_pooling_matches_adaptive_pooling(seed):
    height, width, *bins = np.random.default_rng(seed).integers(1, 14, 4).tolist()
    x = torch.randn(2, 3, height, width)
    torch.testing.assert_close(
        MatmulAdaptiveAvgPool2d(*bins)(x), torch.nn.AdaptiveAvgPool2d(bins)(x)
    )


def test_export_failing_parity_is_not_written(
    udun_run, tmp_path, monkeypatch, torchscript_exporter
):
    def fuse_incorrectly(model):
        model = original_fuse(model)
        model.decode_head.conv_seg.bias += 1
        return model

    original_fuse = deploy.fuse_segmentor
    monkeypatch.setattr(deploy, "fuse_segmentor", fuse_incorrectly)
    assert "differs from PyTorch" in get_cli_error(
        "export", udun_run.weights, "-o", tmp_path / "m.onnx"
    )
    assert not list(tmp_path.iterdir())


def test_user_file_requires_overwrite(tmp_path, torchscript_exporter):
    path = tmp_path / "m.onnx"
    path.write_text("user data")
    assert "--overwrite" in get_cli_error("export", STORED, "-o", path)
    assert path.read_text() == "user data"
    run_cli("export", STORED, "-o", path, "--overwrite")
    run_cli("export", STORED, "-o", path, "--size", 64)
    assert onnxruntime.InferenceSession(path).get_inputs()[0].shape == [1, 64, 64, 3]


def test_export_preserves_metadata(tmp_path, torchscript_exporter):
    model, description = load_model(STORED)
    preprocessing = replace(description.preprocessing, value_range=[100, 4000])
    fields = {"threshold": 0.3, "label_schema": {"a": 1}, "split_digests": {"train": "0f"}}
    description = replace(description, preprocessing=preprocessing, **fields)
    save_weights(tmp_path / "w.safetensors", model.state_dict(), description)
    export.export(tmp_path / "w.safetensors", tmp_path / "m.onnx", (40, 50))
    for _ in ("uncached", "cached"):
        assert library.load(tmp_path / "m.onnx").description == description


def test_diverged_weights_are_not_exported(tmp_path):
    model, description = load_model(STORED)
    model.backbone.conv1.weight.data[0] = float("nan")
    save_weights(tmp_path / "w.safetensors", model.state_dict(), description)
    assert "not finite" in get_cli_error(
        "export", tmp_path / "w.safetensors", "-o", tmp_path / "m.onnx"
    )
    assert not (tmp_path / "m.onnx").exists()


@pytest.mark.parametrize(
    "content", [b"", b"no model", STORED.with_suffix(".onnx").read_bytes()[:9999]]
)
def test_invalid_onnx_error_names_the_file(content, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    message = get_cli_error(
        "predict", tmp_path / "m.onnx", STORED.with_name("photo.png"), "-o", tmp_path
    )
    assert "m.onnx" in message
    assert "Export" in message
