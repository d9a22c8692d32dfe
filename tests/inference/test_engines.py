"""The CPU backends, backend selection, and the graph cache."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import fineseg as library
from fineseg.catalog import load_config
from fineseg.checkpoint.from_config import build_metadata
from fineseg.checkpoint.io import build_model, load_model, read_metadata, save_weights
from fineseg.errors import UserError
from fineseg.inference.backends import FP32_BACKEND, open_vino, selection
from fineseg.inference.backends.selection import BackendSelector
from fineseg.inference.onnx import graph as cache
from fineseg.inference.onnx import tracing
from fineseg.inference.onnx.graph import (
    compute_relative_error,
    generate_probe_image,
    translate_runtime_errors,
)
from fineseg.models.deploy import InferenceNetwork, fuse_segmentor
from tiny import build_tiny_network
from toys import ROOT, get_cli_error, read_array, run_subprocess

STORED = ROOT / "tests" / "stored" / "format_1"
MPDNET, IMAGE = STORED / "mpdnet.safetensors", read_array(STORED / "photo.png")
CPU_ENGINES = ["openvino", "onnxruntime", "torch"]


@pytest.fixture
def bfloat16(monkeypatch):
    core = open_vino.get_shared_core()
    if "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        pytest.skip("This processor has no bfloat16.")
    monkeypatch.setattr(open_vino, "MIN_BFLOAT16_GRAPH_BYTES", 0)


def save_modified_weights(weights, path, modify):
    model, description = load_model(weights)
    with torch.no_grad():
        modify(model)
    save_weights(path, model.state_dict(), description)
    return path


@pytest.mark.parametrize("engine", ["auto", *CPU_ENGINES])
@pytest.mark.parametrize("name", ["udun", "mpdnet"])
def test_format_1_weights_match_stored_predictions(name, engine):
    model = library.load(STORED / f"{name}.safetensors", engine=engine)
    runtimes = {"openvino": "OpenVINO", "onnxruntime": "ONNX Runtime", "torch": "PyTorch"}
    # In fp32, "auto" selects OpenVINO only for a fixed input size.
    runtime = runtimes.get(engine, {"udun": "OpenVINO", "mpdnet": "ONNX Runtime"}[name])
    assert model.engine.summary == f"{runtime} in fp32 on the CPU"
    assert np.abs(model(IMAGE).astype(int) - read_array(STORED / f"{name}.png")).mean() < 0.002


@pytest.mark.parametrize("name", ["udun", "mpdnet"])
def test_format_1_onnx_files_match_stored_predictions(name):
    predicted = library.load(STORED / f"{name}.onnx")(IMAGE).astype(int)
    assert np.abs(predicted - read_array(STORED / f"{name}.onnx.png")).mean() < 0.002


def test_fixed_size_format_1_onnx_resizes_logits_to_image(tmp_path):
    model = onnx.load(STORED / "mpdnet.onnx")
    dimensions = model.graph.input[0].type.tensor_type.shape.dim
    dimensions[1].dim_value, dimensions[2].dim_value = IMAGE.shape[:2]
    onnx.save(model, tmp_path / "fixed.onnx")
    dynamic, upscaled = library.load(STORED / "mpdnet.onnx"), IMAGE.repeat(3, 0).repeat(3, 1)
    expected = dynamic.engine.logits(IMAGE).to_prediction(upscaled.shape[:2], dynamic.description)
    np.testing.assert_array_equal(library.load(tmp_path / "fixed.onnx")(upscaled), expected)


def test_confidence_matches_across_backends():
    expected = (
        library.load(MPDNET, engine="torch").engine.predict_with_confidence(IMAGE)[1].astype(int)
    )
    assert expected.min() < 200 < expected.max()
    for weights in (MPDNET, STORED / "mpdnet.onnx"):
        assert (
            np.abs(library.load(weights).engine.predict_with_confidence(IMAGE)[1] - expected).mean()
            < 1
        )


def test_bfloat16_is_default_and_close_to_fp32(bfloat16, empty_cache):
    bfloat16_backend, fp32_backend = (
        library.load(MPDNET, engine=name).engine for name in ("auto", FP32_BACKEND)
    )
    assert (bfloat16_backend.precision, fp32_backend.precision) == ("bfloat16", "fp32")
    assert library.load(MPDNET).engine.precision == "bfloat16"  # from the cache
    for size in [(1, 1), (1, 90), (700, 3), (50, 50), (33, 71)]:
        image = generate_probe_image(size)
        assert (
            0
            < compute_relative_error(
                bfloat16_backend.logits(image).values, fp32_backend.logits(image).values
            )
            < 0.1
        )
    assert (bfloat16_backend(IMAGE) != fp32_backend(IMAGE)).mean() < 0.003


def test_bfloat16_parity_failure_falls_back_to_fp32(bfloat16):
    def get_selected_precision(offset):
        network = build_tiny_network(3)
        network.model.first.bias += offset  # the second layer cancels this offset
        network.model.last.bias -= offset * network.model.last.weight.sum((1, 2, 3))
        return BackendSelector().build_from_network(network).precision

    assert (get_selected_precision(0), get_selected_precision(300)) == ("bfloat16", "fp32")


@pytest.mark.parametrize("engine", CPU_ENGINES)
def test_backends_are_thread_safe(engine):
    model = library.load(MPDNET, expected_photos=99, engine=engine, parallel=True)
    images = [np.roll(IMAGE, 7 * index, 1)[: 40 + index] for index in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model, images))
    for image, result in zip(images, results, strict=True):
        np.testing.assert_array_equal(result, model(image))


@pytest.mark.parametrize(
    ("cpu_count", "threads", "image_count", "own_scale", "expected"),
    [
        (2, None, 1, False, (2, 1)),
        (2, None, 8, False, (2, 2)),
        (2, 99, 8, False, (2, 2)),
        (12, None, 999, False, (12, 6)),
        (64, None, 999, False, (64, 8)),
        (64, 3, 999, False, (3, 3)),
        (16, None, 999, True, (16, 2)),
        (4, None, 999, True, (4, 1)),
    ],
)
def test_thread_config(cpu_count, threads, image_count, own_scale, expected, monkeypatch):
    monkeypatch.setattr(selection, "get_cpu_count", lambda: cpu_count)
    description = read_metadata(STORED / "udun.safetensors")
    description = description.with_native_resolution() if own_scale else description
    assert (
        BackendSelector("auto", "cpu", threads, image_count).get_thread_config(description)
        == expected
    )


@pytest.mark.parametrize(
    ("missing_package", "runtime"), [("openvino", "ONNX Runtime"), ("onnxruntime", "PyTorch")]
)
def test_missing_package_falls_back_only_for_auto(missing_package, runtime, monkeypatch):
    monkeypatch.setattr(selection, "find_spec", lambda name: name != missing_package)
    assert library.load(MPDNET).engine.summary.startswith(runtime)
    with pytest.raises(UserError, match=f"pip install {missing_package}"):
        library.load(MPDNET, engine=missing_package)


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        (MPDNET, {"engine": "tensorrt"}, "Unknown engine 'tensorrt'"),
        (MPDNET, {"threads": 0}, "must be a positive integer"),
        (MPDNET, {"device": "cuda:99"}, "no device 'cuda:99'"),
        (STORED / "udun.onnx", {"engine": "torch"}, "Use the .safetensors"),
        (STORED / "udun.onnx", {"engine": "openvino"}, "Export it again"),
        (STORED / "udun.onnx", {"device": "cuda"}, "runs on the CPU"),
        (STORED / "udun.onnx", {"own_scale": True}, "resizes its input"),
    ],
)
def test_invalid_load_options_raise(weights, options, message):
    with pytest.raises(UserError, match=message):
        library.load(weights, **options)


def test_unexportable_model_falls_back_to_torch_with_warning(torchscript_exporter, caplog, capfd):
    network = build_tiny_network(3)
    network.model.last.register_forward_hook(lambda _, __, x: torch.special.bessel_j0(x))
    assert BackendSelector().build_from_network(network).summary.startswith("PyTorch")
    assert "bessel_j0" in caplog.text
    assert capfd.readouterr().out == ""
    with pytest.raises(UserError, match="Use --engine torch"):
        BackendSelector("openvino").build_from_network(network)


def test_size_dependent_graph_is_retraced_or_rejected(torchscript_exporter):
    network = build_tiny_network(3)
    network.model.last.register_forward_hook(lambda _, __, x: x + int(x.shape[2]))
    engine = BackendSelector().build_from_network(network)
    assert engine.summary.startswith("OpenVINO")
    assert engine.logits(IMAGE).values.mean() == pytest.approx(12, abs=1)
    preprocessing = replace(network.description.preprocessing, keep_ratio=True)
    network.description = replace(network.description, preprocessing=preprocessing)
    assert BackendSelector().build_from_network(network).summary.startswith("PyTorch")


def test_runtime_failing_parity_is_skipped(monkeypatch, caplog):
    network = build_tiny_network(3)
    network.model.last.bias += 0.01
    mismatched_graph = tracing.build_verified_graph(
        network, BackendSelector().get_thread_config(network.description)
    )
    monkeypatch.setattr(open_vino, "_optimize_for_openvino", lambda _: mismatched_graph.content)
    assert (
        BackendSelector()
        .build_from_network(build_tiny_network(3))
        .summary.startswith("ONNX Runtime")
    )
    assert "differs from ONNX Runtime" in caplog.text


@pytest.mark.parametrize(
    "name",
    [
        "pidnet-s_2xb6-120k_1024x1024-cityscapes",  # padded, with aligned corners
        "upernet_r18_4xb2-40k_cityscapes-512x1024",  # adaptive pooling
    ],
)
def test_zoo_model_matches_torch_with_low_resolution_logits(name, torchscript_exporter):
    overrides = {"model.decode_head.channels": 16, "model.decode_head.num_classes": 5}
    description = build_metadata(load_config(name, overrides)).with_input_size((139, 181))
    torch.manual_seed(0)
    network = InferenceNetwork(
        fuse_segmentor(build_model(description, None, Path(name))), description
    )
    onnx_backend, torch_backend = (
        BackendSelector(engine).build_from_network(network) for engine in ("onnxruntime", "torch")
    )
    assert max(onnx_backend.logits(IMAGE).values.shape[1:]) < 50
    assert (onnx_backend(IMAGE) != torch_backend(IMAGE)).mean() < 0.001


@pytest.mark.parametrize("engine", CPU_ENGINES)
@pytest.mark.parametrize("value", [float("nan"), 1e38])
def test_diverged_weights_raise(engine, value, tmp_path):
    path = save_modified_weights(
        MPDNET, tmp_path / "w.safetensors", lambda m: m.backbone.conv1.weight.fill_(value)
    )
    message = get_cli_error(
        "predict", path, STORED / "photo.png", "-o", tmp_path / "out", "--engine", engine
    )
    assert "not finite" in message
    assert not list(tmp_path.rglob("*.png"))


@pytest.mark.parametrize("engine", CPU_ENGINES)
def test_non_finite_output_for_one_image_raises(engine):
    network = build_tiny_network(1)
    network.model.first.register_forward_hook(lambda _, rgb, x: x * (2 - rgb[0].mean()).sqrt())
    backend = BackendSelector(engine).build_from_network(network)
    assert backend(IMAGE).std() > 0
    with pytest.raises(UserError, match="not finite"):
        backend(np.full_like(IMAGE, 255))


@pytest.mark.parametrize(("layer", "value"), [(0, np.nan), (-1, 3e38)])
def test_diverged_format_1_onnx_raises(layer, value, tmp_path):
    model = onnx.load(STORED / "mpdnet.onnx")
    name = [node for node in model.graph.node if node.op_type == "Conv"][layer].input[1]
    (weight,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    weight.CopyFrom(onnx.numpy_helper.from_array(np.full(weight.dims, value, np.float32), name))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(UserError, match="not finite"):
        library.load(tmp_path / "m.onnx")(IMAGE)


def test_allocation_failure_raises_memory_error():
    with pytest.raises(MemoryError), translate_runtime_errors():
        raise Exception("Failed to allocate memory for requested buffer of size 1")


def test_stale_or_corrupt_cache_entry_is_rebuilt(empty_cache, monkeypatch, tmp_path):
    weights = Path(shutil.copy(MPDNET, tmp_path))
    first = library.load(weights, engine="openvino")(IMAGE)
    files = list(empty_cache.glob("*/*"))
    assert len(files) == 3
    for path in files:
        path.write_bytes(path.read_bytes()[:1000])
        np.testing.assert_array_equal(library.load(weights, engine="openvino")(IMAGE), first)
        assert path.stat().st_size > 1000
    assert cache.GraphCacheEntry(weights, native_resolution=False).open()
    assert not cache.GraphCacheEntry(weights, native_resolution=True).open()
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_list_source_files", lambda: [STORED / "photo.png"])
        assert not cache.GraphCacheEntry(weights, native_resolution=False).open()

    monkeypatch.setattr(cache, "MAX_CACHED_GRAPHS", 1)
    (empty_cache / "notes.onnx").touch()
    save_modified_weights(
        weights, weights, lambda model: model.decode_head.conv_seg.bias[0].add_(99)
    )
    assert not library.load(weights)(IMAGE).any()
    assert not files[0].exists()
    assert (empty_cache / "notes.onnx").exists()


def test_unwritable_cache_is_ignored(monkeypatch):
    monkeypatch.setenv("FINESEG_CACHE", str(STORED / "photo.png"))
    assert library.load(STORED / "udun.safetensors").engine.summary.startswith("OpenVINO")


def test_dynamic_size_selects_openvino_with_bfloat16(monkeypatch):
    monkeypatch.setattr(open_vino, "get_candidate_precisions", lambda graph: ["f32", "bf16"])
    assert library.load(MPDNET).engine.summary.startswith("OpenVINO")


def test_prediction_does_not_export_or_compile(monkeypatch):
    model = library.load(MPDNET, engine="openvino")
    monkeypatch.delattr(tracing, "export_network")
    monkeypatch.delattr(open_vino.OpenVinoRuntime, "_compile_model")
    predictions = [model(np.roll(IMAGE, shift % 10, 0)) for shift in range(11)]
    np.testing.assert_array_equal(predictions[0], predictions[-1])


SIGNAL_SCRIPT = """
import gc, signal, sys, fineseg

models = [fineseg.load(sys.argv[1], engine="openvino") for _ in range(2)]
while models:
    del models[0]
    gc.collect()
signal.signal(signal.SIGINT, lambda *_: print("handled"))
signal.raise_signal(signal.SIGINT)
"""


def test_signal_is_handled_after_models_are_freed_in_load_order():
    library.load(MPDNET, engine="openvino")
    assert run_subprocess("python", "-c", SIGNAL_SCRIPT, MPDNET).stdout == "handled\n"


# Exits before any network access. ONNX Runtime sends telemetry from native code, which audit hooks
# do not see, so importing it without ORT_DISABLE_TELEMETRY also fails the test.
NETWORK_AUDIT_SCRIPT = """
import os, sys

def audit_hook(event, args):
    unsafe = event == "import" and (
        args[0] == "onnxruntime" and os.environ.get("ORT_DISABLE_TELEMETRY") != "1"
        or args[0].startswith("openvino_telemetry.")
    )
    if unsafe or event.startswith(("socket.connect", "socket.getaddr", "socket.send", "urllib.")):
        os.write(2, repr((event, args[0])).encode())
        os._exit(9)

sys.addaudithook(audit_hook)
from fineseg.cli import main

for engine in ("auto", "openvino", "onnxruntime"):
    main([*sys.argv[1:], "--engine", engine])
assert {"openvino", "onnxruntime"} <= {*sys.modules} and "torch" not in sys.modules
"""


def test_cached_run_has_no_torch_import_network_access_or_home_writes(tmp_path, monkeypatch):
    library.load(MPDNET)
    for name in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "XDG_CACHE_HOME", "CI"):
        monkeypatch.delenv(name, raising=False)
    (home := tmp_path / "home").mkdir()
    arguments = ("predict", MPDNET, STORED / "photo.png", "-o", tmp_path, "--save", "mask")
    run_subprocess("python", "-c", NETWORK_AUDIT_SCRIPT, *arguments, HOME=str(home))
    assert (read_array(tmp_path / "photo.png") != read_array(STORED / "mpdnet.png")).mean() < 0.001
    assert not list(home.iterdir())


def test_compile_backend_compiles_once_with_freezing(monkeypatch):
    from torch._inductor import config

    frozen = []

    def backend(graph, _):
        frozen.append(config.freezing)
        return graph

    original_compile = torch.compile  # Inductor itself takes a minute, and needs a compiler
    monkeypatch.setattr(
        torch, "compile", lambda f, **options: original_compile(f, backend=backend, **options)
    )
    engine = BackendSelector("compile").build_from_network(build_tiny_network(3))
    assert (engine.summary, frozen) == ("torch.compile in fp32 on the CPU", [True])
    np.testing.assert_array_equal(
        engine(IMAGE), BackendSelector("torch").build_from_network(build_tiny_network(3))(IMAGE)
    )
    assert frozen == [True]
