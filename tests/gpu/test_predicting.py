"""Tests that need a real GPU: CUDA graph capture and replay, and the compiled kernels."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fineseg as library
from fineseg.benchmark.context import BenchmarkContext, BenchmarkOptions
from fineseg.catalog import load_config
from fineseg.inference.backends import pytorch
from fineseg.inference.backends.selection import BackendSelector
from fineseg.inference.onnx.graph import compute_relative_error
from fineseg.models import postprocess
from tiny import build_tiny_network
from toys import ROOT, generate_sample

STORED = ROOT / "tests" / "stored" / "format_1"


def compute_mismatch_rate(actual, expected, is_binary):
    return (np.abs(actual.astype(int) - expected) > (8 if is_binary else 0)).mean()


@pytest.mark.parametrize(
    ("name", "own_scale"), [("udun", False), ("udun", True), ("mpdnet", False)]
)
def test_concurrent_replay_with_many_input_sizes(name, own_scale, gpu):
    weights = STORED / f"{name}.safetensors"
    model = library.load(weights, own_scale=own_scale)
    reference = library.load(weights, "cpu", own_scale=own_scale, engine="torch")
    assert gpu in model.engine.summary
    sizes = [(72, 96 + 16 * index) for index in range(pytorch.MAX_GRAPHS + 3)] * 3
    images = [generate_sample(seed, size, classes=3)[0] for seed, size in enumerate(sizes)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(model, images))
    for image, result in zip(images, results, strict=True):
        assert compute_mismatch_rate(result, reference(image), name == "udun") < 0.01
        np.testing.assert_array_equal(result, model(image))
    assert {type(graph) for graph in model.engine.logits.graphs_by_shape.values()} == {
        pytorch.CapturedGraph
    }


def test_graph_captured_in_inference_mode_replays_outside_it():
    image = generate_sample(0)[0]
    with torch.inference_mode():
        model = library.load(STORED / "mpdnet.safetensors")
        inside = model(image)
    np.testing.assert_array_equal(model(image), inside)


def test_worker_threads_use_the_load_time_device():
    last_device = torch.cuda.device_count() - 1
    with torch.cuda.device(last_device):
        model = library.load(STORED / "mpdnet.safetensors")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model, generate_sample(0)[0]).result()
    assert {graph.input.device.index for graph in model.engine.logits.graphs_by_shape.values()} == {
        last_device
    }


def test_fp16_overflow_falls_back_to_fp32(gpu):
    network, image = build_tiny_network(5), generate_sample(0)[0]
    network.model.first.weight *= 1e6
    expected = BackendSelector("torch", "cpu").build_from_network(network)(image)
    assert (
        compute_mismatch_rate(
            BackendSelector("auto", gpu).build_from_network(network)(image), expected, False
        )
        < 0.01
    )


def test_compiled_network_matches_eager(gpu):
    backends = [
        BackendSelector(name, gpu).build_from_network(build_tiny_network(1))
        for name in ("compile", "torch")
    ]
    for seed in range(3):
        assert (
            compute_mismatch_rate(*(engine(generate_sample(seed)[0]) for engine in backends), True)
            == 0
        )


@pytest.mark.parametrize("name", ["udun_r18", "mpdnet_r18"])
def test_triton_kernels_match_torch(name, gpu, tmp_path):
    if not pytorch.can_use_triton(gpu):
        pytest.skip("The kernels need Triton and a newer GPU.")
    context = BenchmarkContext(load_config(name), BenchmarkOptions(gpu, size=(203, 277)), tmp_path)
    baseline, fused = (
        pytorch.CudaBackend(context.build_fused_network(), gpu, False, triton)
        for triton in (False, True)
    )
    pixels = context.build_input_batch(2).to(gpu)
    with torch.no_grad():
        expected, actual = (engine.logits(pixels).float() for engine in (baseline, fused))
    assert compute_relative_error(actual.cpu().numpy(), expected.cpu().numpy()) < 0.02
    predictions = [
        postprocess.postprocess_logits(actual, (300, 411), context.metadata, triton)
        for triton in (False, True)
    ]
    assert (predictions[0] != predictions[1]).float().mean() < 0.001


@pytest.mark.parametrize("name", ["udun", "mpdnet"])
def test_batches_match_single_images(name):
    model = library.load(STORED / f"{name}.safetensors")
    images = [generate_sample(seed, classes=3)[0] for seed in range(19)]
    for image, prediction in zip(images, model.predict_batch(images), strict=True):
        assert compute_mismatch_rate(prediction.map, model(image), name == "udun") < 0.01
    assert sorted(shape[0] for shape in model.engine.logits.graphs_by_shape) == [1, 8]


@pytest.mark.parametrize("name", ["udun", "mpdnet"])
def test_tta_of_cuda_tensor_matches_cpu(name, gpu):
    weights, image = STORED / f"{name}.safetensors", generate_sample(0, classes=3)[0]
    actual = library.load(weights, tta=True).predict(torch.tensor(image, device=gpu))
    expected = library.load(weights, "cpu", engine="torch", tta=True).predict(image)
    assert np.abs(actual.probabilities - expected.probabilities).mean() < 0.005
