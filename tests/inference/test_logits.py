"""Logits postprocessing, compared with torch's interpolation."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import fineseg as library
from fineseg.benchmark.context import postprocess_baseline_logits
from fineseg.checkpoint.metadata import ModelMetadata, Preprocessing
from fineseg.inference.backends.onnx_runtime import OnnxSession
from fineseg.inference.onnx import OUTPUT_NAME
from fineseg.inference.onnx.wrapping import add_pre_and_postprocessing
from fineseg.inference.postprocess import Logits
from fineseg.models import postprocess
from fineseg.ops.argmax import resize_and_argmax
from fineseg.ops.masks import predict_tiled
from toys import ROOT, generate_sample


def generate_case(seed, class_count):
    """Return the prediction for random logits with deferred steps, and torch's resized logits."""
    rng, align_corners = np.random.default_rng(seed), seed % 2 == 1
    source, size, *resize_sizes = rng.integers(1, 40, (2 + seed % 3, 2)).tolist()
    crop = [int(rng.integers(1, side + 1)) for side in resize_sizes[-1]] if resize_sizes else None
    values = rng.normal(size=(class_count, *source)).astype(np.float32)
    expected = torch.tensor(values)[None]
    for resize_size in resize_sizes:
        expected = F.interpolate(
            expected, resize_size, mode="bilinear", align_corners=align_corners
        )
    expected = expected[..., : crop[0], : crop[1]] if crop else expected
    expected = F.interpolate(expected, size, mode="bilinear", align_corners=align_corners)[0]
    preprocessing = Preprocessing(None, True, [0] * 3, [1] * 3)
    description = ModelMetadata({}, preprocessing, [], [], class_count == 1, align_corners)
    return Logits(values, resize_sizes, crop).to_prediction(size, description), expected


@pytest.mark.parametrize("seed", range(18))
def test_binary_prediction_is_sigmoid_of_resized_logits(seed):
    actual, expected = generate_case(seed, 1)
    error = np.abs(actual - 255 * expected[0].sigmoid().numpy())
    assert error.max() < (6 if seed % 2 else 0.502)  # OpenCV 4 rounds coordinates to 1/32 pixel


@pytest.mark.parametrize("seed", range(24))
def test_multiclass_prediction_is_argmax_of_resized_logits(seed):
    actual, expected = generate_case(seed, 300 if seed == 0 else 5)
    selected_logits = expected.gather(0, torch.tensor(actual).long()[None])[0]
    assert (expected.amax(0) - selected_logits).max() < 1e-5  # ties may differ


def run_onnx_postprocessing(values, size, description):
    """Wrap a graph whose logits are the constant `values`, and run it."""
    constant = onnx.numpy_helper.from_array(values[None])
    node = onnx.helper.make_node("Constant", [], [OUTPUT_NAME], value=constant)
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], "logits", [], []),
        opset_imports=[onnx.helper.make_opsetid("", 18)],
        ir_version=9,
    )
    session = OnnxSession(
        add_pre_and_postprocessing(model, description, None).SerializeToString(), threads=1
    )
    return session(np.zeros((1, *size, 3), np.uint8))[0][0]


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("class_count", [1, 2, 5])
@pytest.mark.parametrize("size", [(33, 45), (5, 23)])
def test_numpy_torch_and_onnx_postprocessing_agree(size, class_count, align_corners):
    values = np.random.default_rng(0).normal(size=(class_count, 9, 12)).astype(np.float32)
    preprocessing, is_binary = Preprocessing(None, True, [0] * 3, [1] * 3), class_count == 1
    description = ModelMetadata(
        {}, preprocessing, ["a"] * class_count, [], is_binary, align_corners
    )
    logits, tensor = Logits(values), torch.tensor(values)[None]
    expected = postprocess_baseline_logits(tensor, size, description)[0].numpy()
    onnx_output = run_onnx_postprocessing(values, size, description)
    for actual in (
        logits.to_prediction(size, description),
        postprocess.postprocess_logits(tensor, size, description)[0].numpy(),
        (255 * onnx_output).round() if is_binary else onnx_output,
    ):
        np.testing.assert_allclose(actual.astype(int), expected, atol=1 if is_binary else 0)

    probabilities = logits.to_probabilities(size, align_corners)
    resized = F.interpolate(tensor, size, mode="bilinear", align_corners=align_corners)
    np.testing.assert_allclose(probabilities, postprocess.to_probabilities(resized)[0], atol=1e-5)
    np.testing.assert_allclose(
        Logits.from_probabilities(probabilities).values,
        postprocess.to_logits_(torch.tensor(probabilities)),
        atol=1e-5,
    )
    if not is_binary:
        confidence = postprocess.compute_confidence(tensor, size, description)[0].int()
        np.testing.assert_allclose(
            logits.compute_confidence(size, align_corners), confidence, atol=1
        )


def test_confidence_is_max_softmax():
    values = np.log(np.array([[[1, 6]], [[3, 2]], [[1, 2]]], np.float32)) + 1000
    assert Logits(values).compute_confidence((2, 2), False).tolist() == [[153, 153]] * 2


@pytest.mark.parametrize("seed", range(10))
def test_tiling_covers_image_and_discards_margins(seed):
    rng = np.random.default_rng(seed)
    expected = rng.integers(0, 200, rng.integers(1, 2500, 2), np.uint8)

    def predict(window):
        assert all(span.start % 128 == 0 for span in window)
        assert expected[window].size <= 768**2
        tile = expected[window].copy()
        for axis, span in enumerate(window):  # corrupt the margins, which lack context
            np.moveaxis(tile, axis, 0)[: 100 * (span.start > 0)] = 255
            if span.stop < expected.shape[axis]:
                np.moveaxis(tile, axis, 0)[-100:] = 255
        return tile

    np.testing.assert_array_equal(
        predict_tiled(predict, expected.shape, seed % 2 == 0, tile_size=768), expected
    )


def test_tiled_prediction_matches_untiled():
    """Uses stored weights, since a trained model's effective receptive field varies by CPU."""
    model = library.load(ROOT / "tests/stored/format_1/udun.safetensors", own_scale=True)
    image = np.tile(generate_sample(200)[0], (13, 11, 1))
    tiled = predict_tiled(
        lambda window: model.engine(image[window]), image.shape[:2], True, tile_size=768
    )
    assert ((tiled > 127) != (model(image) > 127)).mean() < 0.002
    assert 0.05 < (tiled > 127).mean() < 0.5


@pytest.mark.parametrize("seed", range(12))
def test_argmax_of_smooth_logits_matches_torch(seed):
    rng = np.random.default_rng(seed)
    coarse = torch.tensor(rng.normal(size=(1, 7, 3, 4)), dtype=torch.float32)
    values = F.interpolate(coarse, (30, 41), mode="bicubic")
    resize_size, size = rng.integers(10, 200, (2, 2)).tolist()
    expected = F.interpolate(
        F.interpolate(values, resize_size, mode="bilinear"), size, mode="bilinear"
    )[0]
    actual = resize_and_argmax(values[0].numpy(), size, resize_sizes=[resize_size])
    selected_logits = expected.gather(0, torch.tensor(actual).long()[None])[0]
    assert (expected.amax(0) - selected_logits).max() < 1e-5
    assert len(np.unique(actual)) > 2


def test_argmax_interpolates_logits_and_breaks_ties_by_index():
    values = np.array([[[9, 0]], [[8, 8]], [[0, 9]], [[8, 8]]], np.float32)
    assert resize_and_argmax(values, (1, 8)).tolist() == [[0, 0, 1, 1, 1, 1, 2, 2]]
