"""Tests of `CudaBackend` on the CPU, with CUDA graph capture mocked."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from fineseg.errors import UserError
from fineseg.inference import batch
from fineseg.inference.backends import pytorch
from fineseg.inference.backends.selection import BackendSelector
from fineseg.inference.predictor import Predictor
from fineseg.models import postprocess
from fineseg.models.deploy import InferenceNetwork, fuse_segmentor
from tiny import build_tiny_network
from toys import generate_sample, read_array, save_image


@pytest.fixture
def captured_shapes(monkeypatch):
    shapes = []

    def fake_capture(function, example):
        shapes.append(tuple(example.shape))
        return function

    monkeypatch.setattr(pytorch, "CapturedGraph", fake_capture)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**30, 2**30))
    return shapes


def make_image(size=(21, 30)):
    return np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)


@pytest.mark.parametrize("triton", [False, True])
@pytest.mark.parametrize("classes", [1, 5])
def test_fp16_matches_cpu_backend(classes, triton, captured_shapes, request):
    if triton:
        request.getfixturevalue("interpreter")
    fp32_backend = BackendSelector("torch").build_from_network(build_tiny_network(classes))
    backend = pytorch.CudaBackend(build_tiny_network(classes), "cpu", compiled=False, triton=triton)
    actual, expected = backend(make_image()), fp32_backend(make_image())
    assert actual.dtype == np.uint8
    if classes == 1:
        np.testing.assert_allclose(actual.astype(int), expected, atol=1)
    else:
        assert (actual != expected).mean() < 0.01
        confidences = (
            candidate.predict_with_confidence(make_image())[1].astype(int)
            for candidate in (backend, fp32_backend)
        )
        np.testing.assert_allclose(*confidences, atol=1)
    probabilities = (
        candidate.compute_probabilities(make_image(), (21, 30))
        for candidate in (backend, fp32_backend)
    )
    np.testing.assert_allclose(*probabilities, atol=0.005)
    (function,) = backend.logits.graphs_by_shape.values()
    assert isinstance(function, torch.fx.GraphModule) == triton


def test_overflow_falls_back_to_fp32_and_nan_raises(captured_shapes):
    network = build_tiny_network(5)
    network.model.first.weight *= 1e6
    expected = BackendSelector("torch").build_from_network(network)(make_image())
    np.testing.assert_array_equal(
        pytorch.CudaBackend(network, "cpu", False, False)(make_image()), expected
    )
    network.model.first.bias[0] = float("nan")
    with pytest.raises(UserError, match="not finite"):
        pytorch.CudaBackend(network, "cpu", False, False)(make_image())


def test_batch_norm_statistics_beyond_fp16_range_are_kept():
    network = build_tiny_network(1)
    network.model.first = nn.Sequential(network.model.first, nn.BatchNorm2d(16).eval())
    network.model.first[0].weight *= 1e3
    network.model.first[1].running_var.fill_(1e6)
    pixels, fp16_network = (
        torch.tensor(make_image())[None],
        pytorch.convert_to_fp16(network, torch.device("cpu")),
    )
    torch.testing.assert_close(fp16_network(pixels), network(pixels).half(), atol=0.01, rtol=0)


def test_graph_input_is_not_an_inference_tensor(captured_shapes, monkeypatch):
    inputs = []
    monkeypatch.setattr(
        pytorch, "CapturedGraph", lambda function, x: inputs.append(x.clone()) or function
    )
    with torch.inference_mode():
        pytorch.CudaBackend(build_tiny_network(1), "cpu", False, False)(make_image())
    assert not inputs[0].is_inference()


def test_triton_requires_compute_capability_8(monkeypatch):
    pytest.importorskip("triton")
    assert not pytorch.is_triton_enabled("cuda:0")
    monkeypatch.setenv("FINESEG_TRITON", "1")
    monkeypatch.setattr(torch.cuda, "get_device_capability", {"new": (8, 6), "old": (7, 5)}.get)
    assert pytorch.is_triton_enabled("new")
    with pytest.raises(UserError, match="compute capability 8"):
        pytorch.is_triton_enabled("old")


def test_first_four_shapes_are_captured_once(captured_shapes):
    graph_cache = pytorch.CudaGraphCache(torch.neg)
    for length in [1, 2, 1, 3, 4, 5, 2]:
        assert graph_cache(torch.ones(length)).tolist() == [-1] * length
    assert captured_shapes == [(1,), (2,), (3,), (4,)]


@pytest.mark.parametrize(
    "function", [lambda x: x * x.sum().item(), lambda x: x[x > 0], lambda x: x + torch.tensor([1])]
)
def test_functions_with_host_sync_are_not_captured(function, captured_shapes):
    x = torch.tensor([1.0, -2.0, 3.0])
    assert torch.equal(pytorch.CudaGraphCache(function)(x), function(x))
    assert not captured_shapes


@pytest.mark.parametrize(("name", "mode"), [("udun_r18", "tiled"), ("mpdnet_r18", "whole")])
def test_builtin_networks_need_no_host_sync(name, mode):
    """Fake tensors have a device and a dtype but no values, so they need no GPU."""
    from fineseg.catalog import load_config
    from fineseg.checkpoint.from_config import build_metadata
    from fineseg.checkpoint.io import build_model

    metadata = build_metadata(load_config(name))
    metadata = replace(metadata, model={**metadata.model, "test_cfg": {"mode": mode}})
    network = InferenceNetwork(fuse_segmentor(build_model(metadata, None, Path(name))), metadata)
    fp16_network, gpu = (
        pytorch.convert_to_fp16(network, torch.device("cpu")),
        torch.device("cuda:0"),
    )
    with FakeTensorMode(), torch.no_grad():
        tensors = {**dict(fp16_network.named_parameters()), **dict(fp16_network.named_buffers())}
        fakes = {key: torch.empty(x.shape, dtype=x.dtype, device=gpu) for key, x in tensors.items()}
        pixels = torch.empty(1, 40, 50, 3, dtype=torch.uint8, device=gpu)
        run = partial(torch.func.functional_call, fp16_network, fakes)
        assert not pytorch.requires_host_sync(run, pixels)
        logits = run(pixels)
        outputs = [
            postprocess_function(logits, (90, 70), metadata)
            for postprocess_function in (
                postprocess.postprocess_logits,
                postprocess.compute_confidence,
            )
        ]
    assert logits.dtype == torch.float16
    assert {(x.device, x.dtype, x.shape) for x in outputs} == {(gpu, torch.uint8, (1, 90, 70))}


@pytest.fixture
def predictor(captured_shapes):
    backend = pytorch.CudaBackend(build_tiny_network(5), "cpu", compiled=False, triton=False)
    backend.batch_size = 3
    return Predictor(backend, backend.description)


def test_batch_matches_single_predictions_in_order(predictor, captured_shapes):
    images = [generate_sample(seed, (20 + seed, 30), classes=3)[0] for seed in range(7)]
    predictions = predictor.predict_batch(images)
    assert captured_shapes == [(3, 12, 16, 3), (1, 12, 16, 3)]
    for image, actual in zip(images, predictions, strict=True):
        expected = predictor.predict(image)
        assert np.array_equal(actual.image.rgb, image)
        assert (actual.map != expected.map).mean() < 0.005
        np.testing.assert_allclose(actual.confidence.astype(int), expected.confidence, atol=1)
    assert predictor.predict_batch([]) == []
    assert len(predictor.predict_batch(np.stack([images[0]] * 2))) == 2
    for one_image in (images[0], "a.png", Path("a.png")):
        with pytest.raises(UserError, match="takes a list of images"):
            predictor.predict_batch(one_image)


def test_tta_captures_one_graph_per_scale_and_matches_the_cpu(predictor, captured_shapes):
    backends = predictor.engine, BackendSelector("torch").build_from_network(build_tiny_network(5))
    actual, expected = (
        Predictor(backend, predictor.description, tta=True).predict_batch([make_image()] * 3)[2]
        for backend in backends
    )
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=0.005)
    assert (actual.map != expected.map).mean() < 0.01
    assert captured_shapes == [(1, 9, 12, 3), (1, 12, 16, 3), (1, 15, 20, 3)]


def test_only_overflowing_image_is_recomputed_in_fp32(predictor, monkeypatch):
    images = [generate_sample(seed, classes=3)[0] for seed in range(3)]
    fp32_backend, compute_logits = (
        BackendSelector("torch").build_from_network(build_tiny_network(5)),
        predictor.engine.logits,
    )
    overflow = torch.tensor([0, torch.inf, 0]).half()[:, None, None, None]
    monkeypatch.setattr(predictor.engine, "logits", lambda x: compute_logits(x) + overflow)
    fp32_batch_sizes = []
    predictor.engine.fp32_network.register_forward_pre_hook(
        lambda _, args: fp32_batch_sizes.append(len(*args))
    )
    predictions = predictor.predict_batch(images)
    assert fp32_batch_sizes == [1]
    assert (predictions[1].map != fp32_backend(images[1])).mean() < 0.001


def test_predict_files_batches_and_isolates_corrupt_file(
    predictor, captured_shapes, tmp_path, monkeypatch
):
    monkeypatch.setattr(batch, "load", lambda *args, **kwargs: predictor)
    images = [generate_sample(seed, classes=3)[0] for seed in range(7)]
    for index, image in enumerate(images):
        save_image(tmp_path / "in" / f"{index}.png", image)
    (tmp_path / "in" / "4.png").write_bytes(b"damaged")
    run = partial(batch.predict_files, __file__, [tmp_path / "in"], tmp_path / "out", "mask")
    result = run()
    assert len(result.problems) == 1 and "4.png" in result.problems[0]
    assert (3, 12, 16, 3) in captured_shapes
    for index in (0, 1, 2, 3, 5, 6):
        assert (
            read_array(tmp_path / "out" / f"{index}.png") != predictor(images[index])
        ).mean() < 0.005
    monkeypatch.setattr(predictor.engine, "logits", None)  # finished files are not predicted again
    assert len(run().skipped) == 6
