import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import fineseg as library
from fineseg.errors import UserError
from fineseg.inference.backends.selection import BackendSelector
from fineseg.inference.onnx import quantization, tracing
from fineseg.inference.onnx.passes import build_inference_graph
from fineseg.inference.onnx.quantization import MaskAgreement
from tiny import build_tiny_network
from toys import ROOT, generate_sample, get_cli_error, run_cli, save_image

STORED = ROOT / "tests" / "stored" / "format_1"


@pytest.fixture
def image_paths(tmp_path):
    return [
        save_image(tmp_path / "im" / f"{n}.png", generate_sample(n, classes=3)[0]) for n in range(9)
    ]


def export_graph(network):
    return tracing.export_network(network, tracing.export_with_torchscript, None)


def quantize_network(network, image_paths):
    return quantization.quantize_to_int8(
        export_graph(network), network.description, None, image_paths
    )


@pytest.mark.parametrize("name", ["udun", "mpdnet"])
def test_int8_export_uses_standard_operators_and_matches_fp32(
    name, image_paths, tmp_path, capsys, torchscript_exporter, monkeypatch
):
    # The foregrounds have only a few hundred pixels.
    monkeypatch.setitem(quantization.MAX_AREA_DRIFT, True, 0.03)
    weights, path = STORED / f"{name}.safetensors", tmp_path / "m.onnx"
    run_cli("export", weights, "-o", path, "--int8", tmp_path / "im")
    assert "Calibrated on 3 images. On 6 others" in capsys.readouterr().out
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert {node.domain for node in graph.node} == {""}
    assert sum(tensor.data_type == onnx.TensorProto.INT8 for tensor in graph.initializer) > 20

    int8_model, fp32_model = library.load(path), library.load(weights, engine="torch")
    assert int8_model.engine.summary == "OpenVINO in INT8 on the CPU"
    image, tolerance = generate_sample(50, classes=3)[0], 40 if name == "udun" else 0
    direct = onnxruntime.InferenceSession(path).run(None, {"photo": image[None]})[0][0]
    for result in (int8_model(image), direct * 255 if name == "udun" else direct):
        assert (np.abs(result.astype(int) - fp32_model(image)) > tolerance).mean() < 0.02


def add_outlier_channel(network):
    """Add an unused channel that is so large that the other channels quantize to 0."""
    layers = [torch.nn.Conv2d(16, 16, 1).requires_grad_(False) for _ in range(2)]
    layers[1].bias[0], network.model.last.weight[:, 0] = 3000, 0
    network.model.first = torch.nn.Sequential(network.model.first, *layers)
    return network


@pytest.mark.parametrize(
    ("max_noise", "attempt_count"), [(quantization.MAX_QUANTIZATION_NOISE, 1), (1e9, 2)]
)
def test_sensitive_layer_stays_in_fp32(max_noise, attempt_count, image_paths, monkeypatch, caplog):
    monkeypatch.setattr(quantization, "MAX_QUANTIZATION_NOISE", max_noise)
    caplog.set_level("INFO", quantization.__name__)
    network = add_outlier_channel(build_tiny_network(3, (72, 96)))
    model = quantize_network(network, image_paths)
    messages = [record.message for record in caplog.records if record.name == quantization.__name__]
    assert len(messages) == 1 + attempt_count
    assert "with 2 of 4 layers" in messages[-1]
    assert "model.last.weight" in {tensor.name for tensor in model.graph.initializer}
    engine = BackendSelector().build_from_graph(
        build_inference_graph(model, network.description, None)
    )
    image = generate_sample(50, classes=3)[0]
    assert (
        engine(image) != BackendSelector("torch").build_from_network(network)(image)
    ).mean() < 0.02


def test_low_agreement_raises_with_hint(image_paths, monkeypatch):
    monkeypatch.setattr(quantization, "FLOAT_LAYER_FRACTIONS", (0,))
    monkeypatch.setattr(quantization, "MAX_QUANTIZATION_NOISE", 1e9)
    with pytest.raises(UserError, match="Export without --int8"):
        quantize_network(add_outlier_channel(build_tiny_network(3, (72, 96))), image_paths)


def test_calibration_without_foreground_raises(image_paths):
    network = build_tiny_network(1)
    network.model.last.bias -= 99
    with pytest.raises(UserError, match="no foreground"):
        quantize_network(network, image_paths)


def test_duplicate_calibration_images_count_once(image_paths, tmp_path):
    for path in image_paths[3:]:
        shutil.copy(image_paths[0], path)
    arguments = ("export", STORED / "udun.safetensors", "-o", tmp_path / "m.onnx", "--int8")
    assert "contains 3 distinct images" in get_cli_error(*arguments, tmp_path / "im")
    assert "is not a directory" in get_cli_error(*arguments, image_paths[0])


def test_calibration_applies_value_range(tmp_path):
    Image.fromarray(np.array([[1000, 1400, 3000]], np.uint16)).save(tmp_path / "a.png")
    description = build_tiny_network(1, None).description
    preprocessing = replace(description.preprocessing, value_range=(1000, 3000))
    pixels = quantization._load_calibration_input(
        tmp_path / "a.png", replace(description, preprocessing=preprocessing), 0
    )
    assert pixels[0, 0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("class_count", [1, 4])
def test_bias_correction_removes_logit_shift(class_count):
    rng = np.random.default_rng(0)
    expected = rng.normal(size=(class_count, 200, 200)).astype(np.float32)
    shift = rng.normal(0, 0.2, (class_count, 1, 1))
    residual = (
        quantization._compute_bias_correction(
            [expected - shift], [expected], build_tiny_network(class_count).description
        )
        - shift
    )
    assert (np.ptp(residual) if class_count > 1 else abs(residual.item())) < 0.4 * np.abs(
        shift
    ).max()


def test_mask_agreement_iou_and_area_drift():
    agreement = MaskAgreement(build_tiny_network(4).description)
    agreement.add(np.array([0, 0, 1, 1, 2]), np.array([0, 1, 1, 1, 255]))
    agreement.add(np.array([1, 1, 0]), np.array([0, 1, 1]))
    assert agreement.compute_iou() == pytest.approx((1 / 4 + 3 / 6) / 2)
    assert agreement.compute_area_drift() == pytest.approx((1 / 4 + 1 / 6) / 2)
